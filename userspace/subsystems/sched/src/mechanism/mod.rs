//! The scheduling mechanism: the attached sched_ext program, divided into enclaves.

mod enclave;
mod hints;
mod hooks;
mod inbox;
mod kernel;
pub(crate) mod layout;
mod rules;
mod session;
mod stage;
mod stats;

use std::collections::HashMap;
use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex};

use libbpf_rs::{MapCore, MapFlags, MapHandle, RingBuffer, RingBufferBuilder};
use rustix::event::epoll;
use trimtab_policy::sched::Plan;
use trimtab_policy::{CpuSet, Patterns, Span, Time};
use zerocopy::IntoBytes;

pub use enclave::{Enclave, Verdict};
pub use hints::HintPages;
pub use kernel::Exit;
use kernel::Kernel;
pub(crate) use kernel::Program;
use rules::Rules;
pub use session::Session;
pub use stats::{ClassStats, Counters, EnclaveStats, GroupStats, Transactions};
pub use trimtab_machinery::Waits;

use crate::abi::*;
use trimtab_machinery::cgroups::{Cgroup, Watch};
use trimtab_machinery::topology::Topology;
use trimtab_machinery::{Doing, Result, bpf, cpufreq, lock};

/// The most enclaves, the top level among them.
pub const MAX_ENCLAVES: usize = TT_MAX_ENCLAVES as usize;

const _: () = assert!(trimtab_machinery::topology::MAX_DOMAINS == TT_MAX_DOMAINS);

/// The CPUs as the scheduler divides them among its queues.
pub fn queue_topology() -> Result<Topology> {
    Ok(layout::for_queues(&Topology::read()?))
}

/// The bounds that hold under every policy.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Bounds {
    /// How long an engine may owe a decision.
    pub deadline: Span,
    /// How long a runnable task may wait before it is given a turn.
    pub max_wait: Span,
    /// How much more CPU time than its share a cgroup may have while a sibling waits.
    pub lag: Span,
}

/// An enclave's CPUs and cgroups.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Territory {
    /// Some may be offline.
    pub cpus: CpuSet,
    /// Whose tasks belong to it.
    pub cgroups: Patterns,
}

impl Territory {
    /// Puts the top level, which has all that the enclaves leave, in front of them.
    pub fn with_top(enclaves: &[Self], online: CpuSet) -> Vec<Self> {
        let cpus = enclaves.iter().fold(online, |left, enclave| left - enclave.cpus);
        [&[Self { cpus, cgroups: Patterns::default() }], enclaves].concat()
    }
}

struct Shared {
    kernel: Kernel,
    topology: Topology,
    rules: Mutex<Rules>,
    ids: AtomicU32,
    key_base: AtomicU64,
}

impl Shared {
    /// For sessions and epochs. Never 0.
    fn next_id(&self) -> u32 {
        self.ids.fetch_add(1, SeqCst) + 1
    }

    fn deadline(&self) -> Span {
        Span(self.kernel.settings.read_at(0, offset_of!(tt_settings, deadline_ns)))
    }
}

/// The attached scheduler. Dropping it hands every task back to the kernel's.
pub struct Scheduler {
    program: Program,
    shared: Arc<Shared>,
    enclaves: Vec<Arc<Enclave>>,
    rings: Vec<Arc<MapHandle>>,
    notices: RingBuffer<'static>,
    /// An epoll descriptor, over that ring and the doorbell of the rules' cgroups.
    doorbell: OwnedFd,
}

impl Scheduler {
    /// Attaches with the built-in plan in every enclave. The calling process becomes Trimtab's own.
    pub fn attach(
        bounds: Bounds,
        enclaves: &[Territory],
        hints: Option<&HintPages>,
    ) -> Result<Self> {
        crate::checks::require()?;
        let (program, kernel, topology) = Program::load(hints.map(|pages| &pages.0))?;
        let mut notices = RingBufferBuilder::new();
        notices.add(&kernel.notices, |_: &[u8]| 0).doing("open the notice ring")?;
        let notices = notices.build().doing("open the notice ring")?;
        kernel.enlist(0, true).doing("mark Trimtab's threads")?;

        let cgroups = Watch::new(Cgroup::root().ok())?;
        let doorbell = epoll::create(epoll::CreateFlags::CLOEXEC).doing("make a doorbell")?;
        for source in [kernel.notices.as_fd(), cgroups.doorbell()] {
            epoll::add(&doorbell, source, epoll::EventData::new_u64(0), epoll::EventFlags::IN)
                .doing("make a doorbell")?;
        }
        let rules = Mutex::new(Rules::new(cgroups));
        let shared = Arc::new(Shared {
            kernel,
            topology,
            rules,
            ids: AtomicU32::new(0),
            key_base: AtomicU64::new(0),
        });
        let mut scheduler =
            Self { program, shared, enclaves: Vec::new(), rings: Vec::new(), notices, doorbell };
        scheduler.set_bounds(bounds);
        scheduler.divide(enclaves)?;
        scheduler.program.attach()?;
        Ok(scheduler)
    }

    /// Takes effect at once.
    pub fn set_bounds(&self, bounds: Bounds) {
        let settings = &self.shared.kernel.settings;
        settings.write_at(0, offset_of!(tt_settings, deadline_ns), &bounds.deadline.0);
        settings.write_at(0, offset_of!(tt_settings, max_wait_ns), &bounds.max_wait.0);
        settings.write_at(0, offset_of!(tt_settings, lag_ns), &bounds.lag.0);
    }

    /// Has these enclaves, and no others, lend their idle CPUs to the top level.
    pub(crate) fn set_lenders(&self, heads: &[usize]) {
        let parts = self.enclaves.iter().filter(|enclave| heads.contains(&enclave.head));
        let (kernel, lenders) = (&self.shared.kernel, parts.map(|it| 1 << it.index).sum());
        if kernel.setting(offset_of!(tt_settings, lenders)).swap(lenders, SeqCst) != lenders {
            kernel.new_generation();
            kernel.kick(&self.shared.topology.online());
        }
    }

    fn follow_hooks(&self) {
        let moves = if self.enclaves.iter().any(|it| it.head != 0) { TT_HOOK_MOVES } else { 0 };
        let each = self.enclaves.iter().map(|enclave| lock(&enclave.state).hooks);
        self.program.follow_hooks(each.fold(moves, |all, hooks| all | hooks));
    }

    fn close_sessions(&self) {
        for enclave in &self.enclaves {
            enclave.hand_over(&mut lock(&enclave.state), None);
        }
    }

    /// Closes every session and divides the machine anew, each part under the built-in plan.
    pub fn divide(&mut self, enclaves: &[Territory]) -> Result<()> {
        self.divide_among(enclaves, &[])
    }

    /// The same, with as many engines for each as [`layout::parts`] takes.
    pub(crate) fn divide_among(&mut self, enclaves: &[Territory], engines: &[usize]) -> Result<()> {
        let (kernel, topology) = (&self.shared.kernel, &self.shared.topology);
        let parts = layout::parts(enclaves, engines, topology).into_iter();
        let (heads, territories): (Vec<_>, Vec<_>) =
            parts.map(|part| (part.head, part.territory)).unzip();
        for index in self.rings.len() as u32..territories.len() as u32 {
            let ring = bpf::ring("sched_ring", TT_EVENT_RING_BYTES).doing("make an event ring")?;
            kernel
                .events
                .update(index.as_bytes(), ring.as_fd().as_raw_fd().as_bytes(), MapFlags::ANY)
                .doing("install an event ring")?;
            self.rings.push(Arc::new(ring));
        }
        self.close_sessions();
        let attached = !self.enclaves.is_empty();

        // Enclaves that are no longer used get no CPUs, so that their last tasks go to the top level.
        let slots = self.enclaves.len().max(territories.len());
        self.enclaves.clear();
        for index in 0..slots {
            let set = territories
                .get(index)
                .map_or(CpuSet::default(), |territory| territory.cpus & topology.online());
            let head = heads.get(index).copied().unwrap_or(index);
            let enclave = Enclave {
                shared: Arc::clone(&self.shared),
                index,
                head,
                cpus: topology.within(&set),
                set,
                ring: Arc::clone(&self.rings[index]),
                state: Mutex::default(),
                settled: Condvar::new(),
            };
            let fellows = (0..heads.len()).filter(|other| heads[*other] == head);
            let parts: u32 = fellows.map(|part| 1 << part).sum();
            let parts = if parts.count_ones() > 1 { parts } else { 0 };
            enclave.flag(offset_of!(tt_enclave, parts)).store(parts, SeqCst);
            enclave.flag(offset_of!(tt_enclave, hooks)).store(0, SeqCst);
            enclave.install_fallback().doing("install the built-in plan")?;
            for cpu in set.iter() {
                kernel
                    .mailboxes
                    .word::<AtomicU32>(cpu.0 as usize, offset_of!(tt_mailbox, enclave))
                    .store(index as u32, SeqCst);
            }
            self.enclaves.push(Arc::new(enclave));
        }
        self.enclaves.truncate(territories.len());

        let mut rules = lock(&self.shared.rules);
        rules.set_enclaves(territories.into_iter().map(|territory| territory.cgroups).collect());
        rules.install(kernel)?;
        kernel.setting(offset_of!(tt_settings, rules_revision)).fetch_add(1, SeqCst);
        kernel.new_generation();
        if attached {
            kernel.kick(&topology.online());
        }
        drop(rules);
        self.follow_hooks();
        Ok(())
    }

    /// The top level, then the enclaves in the order given.
    pub fn enclaves(&self) -> &[Arc<Enclave>] {
        &self.enclaves
    }

    /// The CPUs as they were when the scheduler attached. The kernel detaches it when they change.
    pub fn topology(&self) -> &Topology {
        &self.shared.topology
    }

    /// The pages through which applications give hints.
    pub fn hint_pages(&self) -> Result<HintPages> {
        MapHandle::try_from(&self.shared.kernel.hints).map(HintPages).doing("share the hint pages")
    }

    /// Becomes readable when [`Self::take_notices`] is due, or [`Self::cgroups_changed`] has news.
    pub fn notices(&self) -> BorrowedFd<'_> {
        self.doorbell.as_fd()
    }

    /// Passes BPF's notices on to the engines.
    pub fn take_notices(&self) {
        if self.notices.consume_raw() > 0 {
            let is_set = |offset| self.shared.kernel.setting(offset).load(SeqCst) != 0;
            if is_set(offset_of!(tt_settings, has_quotas)) {
                self.program.watch_preemptions();
            }
            if is_set(offset_of!(tt_settings, has_overruns)) {
                self.program.watch_system_calls();
            }
            self.follow_hooks();
            for enclave in &self.enclaves {
                lock(&enclave.state)
                    .owner
                    .iter()
                    .for_each(|owner| trimtab_machinery::bell::ring(&owner.doorbell));
            }
        }
    }

    /// Whether cgroups that a pattern could match have come or gone since [`Self::follow_cgroups`].
    pub fn cgroups_changed(&self) -> bool {
        self.follow_at().is_some()
    }

    /// If so, when following them again keeps to its share of a CPU.
    pub fn follow_at(&self) -> Option<Time> {
        lock(&self.shared.rules).cgroups.due()
    }

    /// Matches the patterns against the tree as it is now.
    pub fn follow_cgroups(&self) -> Result<()> {
        if lock(&self.shared.rules).install(&self.shared.kernel)? {
            self.shared.kernel.regroup();
        }
        Ok(())
    }

    /// Why the kernel has taken the scheduler off, if it has.
    pub fn exit(&self) -> Option<Exit> {
        self.program.exit()
    }

    /// What it does less well on this host than it should.
    pub(crate) fn warnings(&self) -> Vec<String> {
        let bounds_speed = |enclave: &Arc<Enclave>| {
            let plan = enclave.in_force();
            plan.least_speeds.iter().chain(&plan.most_speeds).any(|bound| *bound != 0)
        };
        let is_heeded = || cpufreq::governors().iter().eq(["schedutil"]);
        let unheeded = (self.enclaves.iter().any(bounds_speed) && !is_heeded()).then_some(
            "min_speed and max_speed hold only on CPUs whose cpufreq governor is schedutil",
        );
        let blind = self.program.misses_preemptions().then_some(kernel::NO_QUOTA_HOOK);
        let lacks = self.program.hooks.borrow().warnings();
        [unheeded, blind].into_iter().flatten().map(str::to_owned).chain(lacks).collect()
    }

    /// The counters of every CPU.
    pub fn counters(&self) -> Counters {
        Counters::read(&self.shared.kernel, &self.shared.topology.online())
    }

    /// Every cgroup of the cpu controller, by id.
    pub fn groups(&self) -> HashMap<u64, GroupStats> {
        let groups = &self.shared.kernel.groups;
        let slots = self.shared.kernel.setting(offset_of!(tt_settings, cgroup_slots)).load(SeqCst);
        let used =
            (0..TT_MAX_GROUPS.min(TT_FIRST_CGROUP + slots) as usize).map(|slot| groups.read(slot));
        used.filter(|group| group.id != 0).map(|group| (group.id, GroupStats::of(&group))).collect()
    }
}

impl Drop for Scheduler {
    fn drop(&mut self) {
        self.close_sessions();
    }
}

impl Enclave {
    /// The policy's last plan, and since when its classes have had their members.
    pub fn plan(&self) -> Option<(Plan, Time)> {
        lock(&self.state).plan.clone()
    }

    /// The latest transactions, oldest first.
    pub fn verdicts(&self) -> Vec<Verdict> {
        lock(&self.state).verdicts.iter().copied().collect()
    }
}
