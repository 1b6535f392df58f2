//! The place mechanism: measures workloads and nodes, writes cpusets, and moves pages.
//!
//! `cpuset.cpus` does most of the work, since a page is taken from the node that first touches it. Writing
//! `cpuset.mems` moves every page at once, and can leave an allocation with nowhere to go. So that is narrowed
//! only once the pages are there, and only while the nodes have room for all that the workload may take.

mod host;
mod moves;
mod stats;
mod workload;

use std::collections::{BTreeMap, HashSet};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use trimtab_machinery::cgroups::{Cgroup, Watch};
use trimtab_machinery::journal::Custody;
use trimtab_machinery::station::Mechanism;
use trimtab_machinery::{Doing, Result, bell, now};
use trimtab_memtier_pages::node_memory;
use trimtab_policy::place::{
    Bond, Capacity, Decision, Event, Nodes, Place, Refusal, WorkloadId, check,
};
use trimtab_policy::{Bytes, Cpus, Span, Subsystem, Time};

use crate::config::Spec;
use host::Host;
pub use host::NODES;
use moves::Mover;
use stats::Counters;
pub use stats::PlaceStats;
use workload::{CPUS, MEMS, Workload};

const MOST_WORKLOADS: usize = 4096;
const TICK: Span = Span::secs(1);
/// Measuring takes at most one part in this many of a CPU.
const REST: u64 = 50;
/// The guardian must hear from us this often.
const HEARTBEAT: Span = Span::millis(400);
/// While any `cpuset.mems` is narrow, the room on its nodes is looked at this often.
const VIGIL: Span = Span::millis(50);
/// It is narrowed where the nodes have so many times the room that is needed, and widened below the second.
const MARGINS: (f64, f64) = (2.0, 1.5);
/// Files are written for this long in a turn. The rest follow in the next.
const WRITING: Span = Span::millis(100);

/// See the module.
pub struct Placer {
    custody: Custody,
    cgroups: Watch,
    specs: Vec<Spec>,
    host: Host,
    /// By cgroup id.
    workloads: BTreeMap<u64, Workload>,
    left_out: usize,
    mover: Mover,
    bell: Arc<OwnedFd>,
    /// Events for the next turn.
    news: Vec<Event>,
    counters: Counters,
    refused: BTreeMap<Refusal, u64>,
    /// Some file may not hold what it should.
    is_unsettled: bool,
    tick_at: Time,
}

impl Placer {
    /// Opens the journal. It changes nothing until it is configured.
    pub fn open(observing: bool) -> Result<Self> {
        let bell = bell::new().doing("make a doorbell")?;
        let bell = Arc::new(bell);
        Ok(Self {
            custody: Custody::open(Place::NAME, observing)?,
            cgroups: Watch::new(Some(Cgroup::root()?))?,
            specs: Vec::new(),
            host: Host::default(),
            workloads: BTreeMap::new(),
            left_out: 0,
            mover: Mover::start(Arc::clone(&bell)).doing("start a thread")?,
            bell,
            news: Vec::new(),
            counters: Counters::default(),
            refused: BTreeMap::new(),
            is_unsettled: false,
            tick_at: Time(0),
        })
    }

    /// A workload that stays keeps its nodes, and one that goes gets its files back.
    pub fn configure(&mut self, specs: &[Spec], rate: Bytes) -> Result<()> {
        (self.specs, self.mover.rate) = (specs.to_vec(), rate);
        self.cgroups.follow(specs.iter().flat_map(|it| &it.cgroups.0));
        self.take_roll()
    }

    fn take_roll(&mut self) -> Result<()> {
        let mut wanted = self.cgroups.outermost(self.specs.iter().map(|it| &it.cgroups));
        wanted.sort_by_key(|it| it.1.id);
        self.left_out = wanted.split_off(wanted.len().min(MOST_WORKLOADS)).len();
        let ids: HashSet<u64> = wanted.iter().map(|it| it.1.id).collect();
        for (id, mut gone) in self.workloads.extract_if(.., |id, _| !ids.contains(id)) {
            self.news.push(Event::Gone(WorkloadId(id)));
            gone.release(&mut self.custody.journal)?;
        }
        for (section, cgroup) in wanted {
            let workload = self.workloads.entry(cgroup.id).or_insert_with(|| Workload::new(cgroup));
            workload.demand.bond = match self.specs[section] {
                Spec { apart: true, .. } => Bond::Apart(section as u32),
                Spec { near: true, .. } => Bond::Near(section as u32),
                _ => Bond::Free,
            };
        }
        Ok(())
    }

    fn measure(&mut self, now: Time) -> Result<()> {
        self.host.read(now);
        let mut own = BTreeMap::<u32, (Cpus, Bytes)>::new();
        for (id, it) in &mut self.workloads {
            it.review(&mut self.host, &mut self.custody.journal)?;
            let is_known = it.measure(&self.host, now) && it.hindrance.is_none();
            if !is_known || !(it.demand.nodes - it.demand.allowed).is_empty() {
                it.release(&mut self.custody.journal)?;
            }
            if std::mem::replace(&mut it.is_told, is_known) && !is_known {
                self.news.push(Event::Gone(WorkloadId(*id)));
            }
            if is_known {
                let reach =
                    if it.written[CPUS].is_some() { it.demand.nodes } else { it.demand.allowed };
                for node in reach.iter() {
                    own.entry(node).or_default().0.0 += it.demand.running.0 / reach.len() as u64;
                }
                it.demand
                    .memory
                    .iter()
                    .for_each(|(node, bytes)| own.entry(*node).or_default().1.0 += bytes.0);
                self.news.push(Event::Demand(WorkloadId(*id), it.demand.clone()));
            }
        }
        for node in (self.host.slow | self.host.nodes.keys().copied().collect()).iter() {
            let (mut capacity, (running, held)) =
                (Capacity::default(), own.remove(&node).unwrap_or_default());
            if let Some(it) = self.host.nodes.get(&node) {
                (capacity.cpus, capacity.foreign) =
                    (Cpus(Cpus::ONE.0 * it.open.len() as u64), it.busy - running);
                capacity.memory = it.room + held;
            }
            self.news.push(Event::Node(node, capacity));
        }
        self.plan_passes(now);
        self.is_unsettled = true;
        Ok(())
    }

    /// Brings every file up to date. Says whether any `cpuset.mems` is narrow.
    fn settle(&mut self) -> Result<bool> {
        let Some(journal) = &mut self.custody.journal else { return Ok(false) };
        let narrow = self.workloads.values().filter(|it| it.written[MEMS].is_some());
        let watched = narrow.fold(Nodes(0), |all, it| all | it.demand.nodes);
        if watched.is_empty() && !self.is_unsettled {
            return Ok(false);
        }
        for (node, it) in self.host.nodes.iter_mut().filter(|it| watched.contains(*it.0)) {
            it.room = node_memory(*node);
        }
        // Each may take all that it is allowed from any one of its nodes.
        let mut claims = BTreeMap::<u32, Bytes>::new();
        for it in self.workloads.values() {
            let claim = it.allowance.unwrap_or_default();
            it.demand.nodes.iter().for_each(|node| {
                *claims.entry(node).or_default() =
                    claims.get(&node).copied().unwrap_or_default() + claim
            });
        }
        let (until, mut is_narrow) = (now() + WRITING, false);
        self.is_unsettled = false;
        for it in self.workloads.values_mut() {
            let (nodes, was_narrow) = (it.demand.nodes, it.written[MEMS].is_some());
            let claimed = nodes.iter().map(|node| claims[&node]).max().unwrap_or_default();
            let is_safe = it.allowance.is_some()
                && !self.host.has_hugetlb
                && self.host.room_on(nodes)
                    > claimed * if was_narrow { MARGINS.1 } else { MARGINS.0 };
            let mems = (nodes | self.host.slow).to_string();
            let is_ready =
                it.written[MEMS].as_ref() == Some(&mems) || !was_narrow && it.is_gathered();
            let mems = (is_safe && is_ready && it.written[CPUS].is_some()).then_some(mems);
            if now() > until && !(was_narrow && mems.is_none()) {
                self.is_unsettled = true;
            } else {
                it.set(MEMS, mems, journal)?;
                it.set(
                    CPUS,
                    (!nodes.is_empty()).then(|| self.host.cpus_of(nodes).to_string()),
                    journal,
                )?;
            }
            is_narrow |= it.written[MEMS].is_some();
        }
        Ok(is_narrow)
    }

    fn turn(&mut self, began: Time) -> Result<Time> {
        self.custody.renew(began)?;
        if self.cgroups.refresh(began) {
            self.take_roll()?;
        }
        if self.tick_at <= began {
            self.measure(began)?;
            self.tick_at = began + TICK.max((now() - began) * REST);
        }
        let pause = if self.settle()? || self.is_unsettled { VIGIL } else { HEARTBEAT };
        Ok(self.move_pages(began).into_iter().fold(self.tick_at.min(began + pause), Time::min))
    }
}

impl Mechanism for Placer {
    type Subsystem = Place;
    const DEADLINE: Span = Span::secs(5);
    const NICE: i32 = 0;

    fn doorbell(&self) -> Option<impl AsFd> {
        Some(&self.bell)
    }

    fn tend(&mut self, now: Time, events: &mut Vec<Event>) -> Time {
        let due = self.turn(now).unwrap_or_else(|cause| {
            self.custody.halt(&cause);
            self.workloads
                .values_mut()
                .for_each(|it| (it.written, it.demand.nodes) = Default::default());
            now + HEARTBEAT
        });
        events.append(&mut self.news);
        due
    }

    /// Each measurement tells everything, and the next is at most a tick away.
    fn brief(&mut self, _now: Time, _events: &mut Vec<Event>) {}

    fn submit(&mut self, now: Time, decisions: &[Decision], events: &mut Vec<Event>) {
        if decisions.is_empty() || self.custody.halted().is_some() {
            return;
        }
        let told = self.workloads.iter().filter(|it| it.1.is_told);
        let known = told.map(|(id, it)| (WorkloadId(*id), (&it.demand, it.changed_at))).collect();
        for (id, verdict) in check(&known, decisions, now) {
            match (verdict, self.workloads.get_mut(&id.0)) {
                (Ok(nodes), Some(it)) if nodes != it.demand.nodes => {
                    (it.demand.nodes, it.changed_at, it.rest) =
                        (nodes, Some(now), Default::default());
                    self.counters.changes += 1;
                    self.is_unsettled = true;
                }
                (Err(refusal), _) => {
                    *self.refused.entry(refusal).or_default() += 1;
                    events.push(Event::Refused(id, refusal));
                }
                _ => {}
            }
        }
    }

    /// A workload could not grow with no policy, so each may run anywhere. Its pages stay where they are.
    fn cover(&mut self, covering: bool) {
        self.workloads.values_mut().filter(|_| covering).for_each(|it| it.demand.nodes = Nodes(0));
        self.is_unsettled = true;
    }
}
