//! Loads and attaches the BPF program, and gives every thread a handle on its maps.

use std::cell::{OnceCell, RefCell};
use std::mem::offset_of;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};
use std::{io, ptr};

use libbpf_rs::skel::OpenSkel;
use libbpf_rs::{Link, MapHandle, libbpf_sys};
use trimtab_policy::sched::wire::Encoded;
use trimtab_policy::{CpuId, CpuSet};
use zerocopy::IntoBytes;

use self::skeleton::{OpenSchedSkel, SchedSkel, SchedSkelBuilder};
use super::hooks::{self, Hooks};
use crate::abi::*;
use trimtab_machinery::bpf::{self, Pins, c_text, call};
use trimtab_machinery::feed::{Feed, Partner, Side};
use trimtab_machinery::mapped::Mapped;
use trimtab_machinery::topology::{self, Topology};
use trimtab_machinery::{Doing, Error, Result};

#[allow(missing_docs, clippy::all, clippy::undocumented_unsafe_blocks)]
mod skeleton {
    include!(concat!(env!("OUT_DIR"), "/sched_skel.rs"));
}

pub const NO_QUOTA_HOOK: &str = "this kernel lacks a hook, so a task that is out of quota may be held while it has a kernel lock";

fn attach_for_quotas(program: &libbpf_rs::ProgramMut<'_>) -> Option<Link> {
    program.attach().inspect_err(|error| tracing::warn!("{NO_QUOTA_HOOK}: {error}")).ok()
}

/// Leaves out what this kernel lacks, and asks for what only some kernels offer.
fn fit_to_kernel(skel: &mut OpenSchedSkel<'_>) -> anyhow::Result<()> {
    use scx_utils::compat::{self, ksym_exists};

    let progs = &mut skel.progs;
    let has_tracepoint = ksym_exists("__traceiter_sched_entry_tp")?;
    progs.scx_lib_init_probe.set_autoload(false);
    progs.trimtab_entry.set_autoload(has_tracepoint);
    progs.trimtab_note.set_autoload(!has_tracepoint && ksym_exists("rcu_note_context_switch")?);
    let optional = [
        &mut progs.trimtab_receive,
        &mut progs.trimtab_rename,
        &mut progs.trimtab_waking,
        &mut progs.trimtab_attach,
    ];
    for (program, (_, name, _)) in optional.into_iter().zip(hooks::ALL) {
        program.set_autoload(ksym_exists(&format!("__traceiter_{name}"))?);
    }
    let ops = skel.struct_ops.trimtab_ops_mut();
    ops.flags |= *compat::SCX_OPS_ALLOW_QUEUED_WAKEUP | *compat::SCX_OPS_ENQ_MIGRATION_DISABLED;
    if ksym_exists("scx_bpf_dsq_reenq")? {
        // Kernels that can empty another CPU's local queue deprecate this callback.
        ops.cpu_release = ptr::null_mut();
    }
    Ok(())
}

/// What the scheduler's threads share with BPF.
pub struct Kernel {
    pub settings: Mapped<tt_settings>,
    pub enclaves: Mapped<tt_enclave>,
    pub plans: Mapped<tt_plan>,
    matches: Mapped<tt_matches>,
    pub mailboxes: Mapped<tt_mailbox>,
    pub stats: Mapped<tt_stats>,
    pub groups: Mapped<tt_group>,
    pub rules: MapHandle,
    pub events: MapHandle,
    pub notices: MapHandle,
    pub hints: MapHandle,
    pub briefing: Link,
    commit: OwnedFd,
    kick: OwnedFd,
    regroup: OwnedFd,
    validate: OwnedFd,
    enlist: OwnedFd,
}

impl Kernel {
    pub fn setting(&self, offset: usize) -> &AtomicU32 {
        self.settings.word(0, offset)
    }

    /// Makes every task look at its plan and its rule again.
    pub fn new_generation(&self) {
        self.settings
            .word::<AtomicU64>(0, offset_of!(tt_settings, generation))
            .fetch_add(1, SeqCst);
    }

    pub fn slot(&self, enclave: usize) -> u32 {
        self.enclaves.word::<AtomicU32>(enclave, offset_of!(tt_enclave, slot)).load(SeqCst)
    }

    pub fn plan_index(enclave: usize, slot: u32) -> usize {
        enclave * TT_PLAN_SLOTS as usize + slot as usize
    }

    /// Writes a plan and puts it in force. With `expected`, it fails if BPF has left that slot.
    pub fn commit(
        &self,
        enclave: usize,
        slot: u32,
        encoded: &Encoded,
        expected: Option<u32>,
    ) -> io::Result<()> {
        let index = Self::plan_index(enclave, slot);
        self.plans.write_at(index, 0, &encoded.plan);
        for (place, it) in encoded.matches.iter().enumerate() {
            self.matches.write_at(index, place * size_of::<tt_match>(), it);
        }
        call(
            &self.commit,
            tt_commit_args {
                enclave: enclave as u32,
                slot,
                expected: expected.unwrap_or(TT_PLAN_SLOTS),
            },
        )
        .map(drop)
    }

    pub fn set_key_base(&self, enclave: usize, slot: u32, base: u64) {
        self.plans
            .word::<AtomicU64>(Self::plan_index(enclave, slot), offset_of!(tt_plan, key_base))
            .store(base, SeqCst);
        self.new_generation();
    }

    /// A lost kick costs a tick or a periodic pass, so a failure is not worth more than a note.
    pub fn kick(&self, cpus: &CpuSet) {
        if let Err(error) = call(&self.kick, tt_kick_args { cpus: cpus.words() }) {
            tracing::debug!("cannot kick CPUs {cpus}: {error}");
        }
    }

    /// Has waiting tasks moved to the classes that they now belong in. Otherwise they move as they run.
    pub fn regroup(&self) {
        if let Err(error) = call(&self.regroup, 0u64) {
            tracing::debug!("cannot move waiting tasks: {error}");
        }
    }

    pub fn validate(&self, enclave: usize, txn: tt_txn) -> tt_outcome {
        call(&self.validate, tt_validate_args { enclave: enclave as u32, pad: 0, txn })
            .unwrap_or(TT_REFUSED_STALE)
    }

    /// Marks a thread as Trimtab's own, which runs first and is never limited, or unmarks it.
    pub fn enlist(&self, pid: u32, own: bool) -> io::Result<()> {
        call(&self.enlist, tt_enlist_args { pid, own: own.into() }).map(drop)
    }

    pub fn is_idle(&self, cpu: CpuId) -> bool {
        self.mailboxes.word::<AtomicU32>(cpu.0 as usize, offset_of!(tt_mailbox, idle)).load(SeqCst)
            != 0
    }
}

/// Why the kernel took the scheduler off.
#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Exit {
    /// In the kernel's words.
    pub reason: String,
    /// A CPU came or went, and the scheduler should attach again at once.
    pub restart: bool,
    /// The kernel found fault, as opposed to being asked, with SysRq-S for one.
    pub fault: bool,
    /// The kernel's dump of its runqueues, after a fault.
    #[serde(skip)]
    pub dump: String,
}

/// The loaded program. Dropping it detaches the scheduler; no link is ever pinned.
pub struct Program {
    link: Option<Link>,
    /// To the tracepoint that tells where a task can be held for its quota.
    entry: OnceCell<Option<Link>>,
    returns: OnceCell<Option<Link>>,
    pub hooks: RefCell<Hooks>,
    skel: bpf::Loaded<SchedSkel<'static>>,
    exit: Mapped<tt_exit>,
    pins: Option<Pins>,
    feeds: Vec<Feed>,
}

fn describe_machine(skel: &mut OpenSchedSkel<'_>, topology: &Topology) -> libbpf_rs::Result<()> {
    let topology = &super::layout::for_queues(topology);
    let (cpus, domains) = (topology.id_limit(), topology.domains());
    let constants = skel.maps.rodata_data.as_deref_mut().expect("the program has constants");
    (constants.nr_cpus, constants.nr_domains) = (cpus, domains);
    constants.nr_online = topology.cpus.len() as u32;
    for (id, place) in (0..).zip(&mut constants.places) {
        (place.core, place.next) = (id, id);
    }
    for domain in 0..domains {
        let members: Vec<_> = topology.members(domain).collect();
        constants.domain_cpus[domain as usize] = members.len() as u32;
        constants.domain_first[domain as usize] = members.first().map_or(0, |cpu| cpu.id.0);
        for (slot, other) in
            constants.neighbours[domain as usize].iter_mut().zip(topology.neighbours(domain))
        {
            *slot = other as u8;
        }
        for (cpu, next) in members.iter().zip(members.iter().cycle().skip(1)) {
            let place = &mut constants.places[cpu.id.0 as usize];
            (place.online, place.domain, place.next, place.core) =
                (1, domain, next.id.0, cpu.core.0);
            for (slot, sibling) in place.siblings.iter_mut().zip(topology.siblings(cpu)) {
                *slot = sibling.0;
                place.nr_siblings += 1;
            }
        }
    }
    let (ranked, nohz_full) = (super::layout::by_speed(topology), topology::nohz_full());
    for (slot, (cpu, capacity)) in constants.ranked.iter_mut().zip(&ranked) {
        let place = &mut constants.places[cpu.0 as usize];
        (*slot, place.capacity) = (cpu.0 as u16, *capacity);
        place.nohz_full = nohz_full.contains(*cpu).into();
    }
    constants.has_little = ranked.iter().any(|(_, capacity)| *capacity != ranked[0].1);
    constants.has_nohz_full = !nohz_full.is_empty();
    constants.housekeeper = (topology.online() - nohz_full).iter().next().map_or(0, |cpu| cpu.0);
    let maps = &mut skel.maps;
    for map in [&mut maps.sched_mailboxes, &mut maps.sched_stats, &mut maps.sched_alarms] {
        map.set_max_entries(cpus)?;
    }
    maps.sched_tallies.set_max_entries(domains * TT_MAX_GROUPS)
}

impl Program {
    /// `hints` is an earlier load's map of hint pages, so that applications keep theirs.
    pub fn load(hints: Option<&MapHandle>) -> Result<(Self, Kernel, Topology)> {
        Self::try_load(hints).doing("load the scheduler")
    }

    fn try_load(hints: Option<&MapHandle>) -> anyhow::Result<(Self, Kernel, Topology)> {
        let storage = bpf::storage();
        // Supplying the options that the scx headers declare keeps libbpf from needing a config file.
        let options = libbpf_sys::bpf_object_open_opts {
            sz: size_of::<libbpf_sys::bpf_object_open_opts>() as _,
            kconfig:
                c"CONFIG_CC_VERSION_TEXT=\"\"\nCONFIG_LOCALVERSION=\"\"\nCONFIG_PREEMPT_RCU=y\n"
                    .as_ptr(),
            ..Default::default()
        };
        let builder = SchedSkelBuilder::default();
        // This notes the kernel's hotplug count, so a topology read after it cannot go stale unseen.
        let mut skel = scx_utils::scx_ops_open!(builder, storage, trimtab_ops, Some(options))?;
        let topology = Topology::read()?;
        describe_machine(&mut skel, &topology)?;
        fit_to_kernel(&mut skel)?;
        if let Some(hints) = hints {
            skel.maps.sched_hints.reuse_fd(hints.as_fd())?;
        }
        skel.maps.held_tasks.reuse_fd(bpf::held_tasks()?)?;
        let skel = skel.load()?;

        let (maps, progs) = (&skel.maps, &skel.progs);
        let kernel = Kernel {
            settings: Mapped::new(&maps.sched_settings)?,
            enclaves: Mapped::new(&maps.sched_enclaves)?,
            plans: Mapped::new(&maps.sched_plans)?,
            matches: Mapped::new(&maps.sched_matches)?,
            mailboxes: Mapped::new(&maps.sched_mailboxes)?,
            stats: Mapped::new(&maps.sched_stats)?,
            groups: Mapped::new(&maps.sched_groups)?,
            rules: MapHandle::try_from(&maps.sched_rules)?,
            events: MapHandle::try_from(&maps.sched_events)?,
            notices: MapHandle::try_from(&maps.sched_notices)?,
            hints: MapHandle::try_from(&maps.sched_hints)?,
            briefing: progs.trimtab_brief.attach()?,
            commit: progs.trimtab_commit.as_fd().try_clone_to_owned()?,
            kick: progs.trimtab_kick.as_fd().try_clone_to_owned()?,
            regroup: progs.trimtab_regroup.as_fd().try_clone_to_owned()?,
            validate: progs.trimtab_validate.as_fd().try_clone_to_owned()?,
            enlist: progs.trimtab_enlist.as_fd().try_clone_to_owned()?,
        };
        kernel.setting(offset_of!(tt_settings, abi_version)).store(TT_ABI_VERSION, SeqCst);
        Ok((
            Self {
                link: None,
                entry: OnceCell::new(),
                returns: OnceCell::new(),
                hooks: RefCell::default(),
                exit: Mapped::new(&maps.sched_exit)?,
                skel: skel.into(),
                pins: None,
                feeds: Vec::new(),
            },
            kernel,
            topology,
        ))
    }

    pub fn attach(&mut self) -> Result<()> {
        match self.skel.maps.trimtab_ops.attach_struct_ops() {
            Ok(link) => self.link = Some(link),
            Err(error) => {
                crate::checks::require()?;
                let cause = self.exit().map_or(format!("{error:#}"), |exit| exit.reason);
                return Err(Error(format!("cannot attach the scheduler: {cause}")));
            }
        }
        // Only one scheduler can be attached, so any pins there now are a dead daemon's.
        let maps = &mut self.skel.maps;
        self.pins = Some(Pins::new(
            "sched",
            [
                &mut maps.sched_stats,
                &mut maps.sched_plans,
                &mut maps.sched_enclaves,
                &mut maps.sched_settings,
                &mut maps.sched_groups,
                &mut maps.sched_rules,
            ],
        ));
        for (partner, slots) in [
            (Partner::Limits, &[&maps.sched_members, &maps.sched_reports][..]),
            (Partner::Wake, &[&maps.sched_marks]),
        ] {
            self.feeds.push(Feed::join(partner, Side::Sched, slots).doing("share maps")?);
        }
        self.feeds[0].offer_nudge(&self.skel.progs.trimtab_nudge).doing("share a program")
    }

    /// From now on every switch pays for a tracepoint, so this waits until a cgroup has a quota.
    pub fn watch_preemptions(&self) {
        let (usual, other) = (&self.skel.progs.trimtab_entry, &self.skel.progs.trimtab_note);
        self.entry.get_or_init(|| attach_for_quotas(if other.autoload() { other } else { usual }));
    }

    /// Whether that was called for, and failed.
    pub fn misses_preemptions(&self) -> bool {
        self.entry.get().is_some_and(Option::is_none)
    }

    /// Likewise every system call, so this waits until a task overruns its quota inside them.
    pub fn watch_system_calls(&self) {
        self.returns.get_or_init(|| attach_for_quotas(&self.skel.progs.trimtab_return));
    }

    /// Has exactly these of the tracepoints that plans need attached.
    pub fn follow_hooks(&self, wanted: u32) {
        let it = &self.skel.progs;
        let programs =
            [&it.trimtab_receive, &it.trimtab_rename, &it.trimtab_waking, &it.trimtab_attach];
        self.hooks.borrow_mut().follow(wanted, programs);
    }

    pub fn exit(&self) -> Option<Exit> {
        let kind = self.exit.word::<AtomicU32>(0, offset_of!(tt_exit, kind)).load(SeqCst);
        let exit = (kind != 0).then(|| self.exit.read(0))?;
        let (reason, message) = (c_text(exit.reason.as_bytes()), c_text(exit.message.as_bytes()));
        Some(Exit {
            reason: if message.is_empty() { reason } else { format!("{reason} ({message})") },
            restart: exit.restart != 0,
            fault: kind >= scx_utils::ScxExitKind::Error as u32,
            dump: c_text(exit.dump.as_bytes()),
        })
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        (self.pins, self.feeds) = (None, Vec::new());
        self.hooks.take();
        (self.link, self.entry, self.returns) = (None, OnceCell::new(), OnceCell::new());
    }
}
