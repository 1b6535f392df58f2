//! Keeps the segments true to the targets' processes, through forks, exits and changes of mappings.

use std::collections::BTreeMap;
use std::io;

use trimtab_memtier_pages::{Immovable, Survey, page_size};
use trimtab_policy::memtier::{Batches, Event, SegmentId};
use trimtab_policy::{Span, Time};

use super::segment::Segment;
use super::{Key, Tierer};
use trimtab_machinery::cgroups::Cgroup;

/// Batches grow until the targets' pages fill no more than this many, so that the window can scan
/// each of them eight times in an epoch.
const MOST_BATCHES: u64 = 32768;
const SURVEYS_PER_EPOCH: u64 = 4;
/// However large the targets are, surveys take one part in this many of a CPU at most.
const REST: u64 = 50;

pub struct Process {
    pub target: usize,
    /// The id of the target's match that it is in.
    pub cgroup: u64,
    pub immovable: Immovable,
    /// In both tiers.
    pub bytes: u64,
    /// Those that found no room among the segments.
    pub uncovered: u64,
    /// Why it could not be surveyed.
    pub trouble: Option<String>,
}

#[derive(Default)]
pub struct Census {
    pub processes: BTreeMap<u32, Process>,
    /// The processes that this cycle has yet to survey.
    queue: Vec<u32>,
    began: Option<Time>,
    cost: Span,
}

fn thread_time() -> Time {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime);
    Time(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
}

/// Each process with the first target that has it, and the id of that one's match. Trimtab's own are left out.
fn list(targets: &[Vec<Cgroup>]) -> BTreeMap<u32, (usize, u64)> {
    let mut found = BTreeMap::new();
    let guardable = |cgroup: &&Cgroup| cgroup.read("memory.current").is_some();
    for (index, cgroups) in targets.iter().enumerate() {
        let below = |top: &Cgroup| top.descendants().into_iter().zip(std::iter::repeat(top.id));
        for (cgroup, top) in cgroups.iter().filter(guardable).flat_map(below) {
            for pid in cgroup
                .read("cgroup.procs")
                .unwrap_or_default()
                .lines()
                .filter_map(|pid| pid.parse().ok())
            {
                found.entry(pid).or_insert((index, top));
            }
        }
    }
    let own = std::process::id();
    let threads = std::fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
    let children: Vec<String> = threads
        .filter_map(|thread| std::fs::read_to_string(thread.path().join("children")).ok())
        .collect();
    let ours: Vec<u32> = children
        .iter()
        .flat_map(|list| list.split_whitespace())
        .filter_map(|pid| pid.parse().ok())
        .collect();
    found.retain(|pid, _| *pid != own && !ours.contains(pid));
    found
}

/// Whether an error says no more than that the process has ended.
pub fn has_exited(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::NotFound
        || error.kind() == io::ErrorKind::UnexpectedEof
        || error.raw_os_error() == Some(libc::ESRCH)
}

impl Tierer {
    fn keys_of(&self, pid: u32) -> Vec<Key> {
        self.segments.range((pid, 0)..=(pid, u64::MAX)).map(|(key, _)| *key).collect()
    }

    /// Gives the worker the next part of a cycle, or says when the next cycle begins.
    pub(super) fn survey(&mut self, now: Time) -> Option<Time> {
        let Some(pid) = self.census.queue.pop() else {
            let interval =
                Span(self.wards.iter().map(|ward| ward.config.epoch.0).min()? / SURVEYS_PER_EPOCH);
            let due = self
                .census
                .began
                .map_or(now, |began| began + interval.max(self.census.cost * REST));
            if now < due {
                return Some(due);
            }
            (self.census.began, self.census.cost) = (Some(now), Span::ZERO);
            let matched = self.wards.iter().map(|ward| self.cgroups.matching(&ward.config.cgroup));
            let targets: Vec<_> = matched.map(<[Cgroup]>::to_vec).collect();
            self.delegate(
                move |_| list(&targets),
                |tierer, listed, _, events| tierer.take_list(&listed, events),
            );
            return None;
        };
        let ward = &self.wards[self.census.processes.get(&pid)?.target];
        let (batch, tier) = (ward.batch, ward.config.slow);
        let known: Vec<u64> = self
            .keys_of(pid)
            .into_iter()
            .filter(|key| !self.segments[key].slow.is_empty())
            .map(|(_, base)| base)
            .collect();
        let job = move |_: &mut _| {
            let began = thread_time();
            (trimtab_memtier_pages::survey(pid, batch, tier, &known), thread_time() - began)
        };
        self.delegate(job, move |tierer, (survey, cost), _, events| {
            tierer.census.cost += cost;
            tierer.take_survey(pid, survey, events);
        });
        None
    }

    fn take_list(&mut self, listed: &BTreeMap<u32, (usize, u64)>, events: &mut Vec<Event>) {
        let target_of = |pid: &u32| listed.get(pid).map(|(target, _)| *target);
        self.forget(|segment| target_of(&segment.pid) != Some(segment.target), events);
        self.census.processes.retain(|pid, process| target_of(pid) == Some(process.target));
        for (pid, (target, cgroup)) in listed {
            let new = Process {
                target: *target,
                cgroup: *cgroup,
                immovable: Immovable::default(),
                bytes: 0,
                uncovered: 0,
                trouble: None,
            };
            self.census.processes.entry(*pid).or_insert(new).cgroup = *cgroup;
        }
        self.census.queue = listed.keys().rev().copied().collect();
        self.resize_batches(events);
    }

    /// Says whether any changed, which starts that target's learning afresh.
    fn resize_batches(&mut self, events: &mut Vec<Event>) -> bool {
        let bytes: u64 = self.census.processes.values().map(|process| process.bytes).sum();
        let (needed, mut changed) = (bytes.div_ceil(MOST_BATCHES).next_power_of_two(), false);
        for index in 0..self.wards.len() {
            let ward = &mut self.wards[index];
            let least = ward.config.batch.0.max(2 * page_size());
            // They shrink only once they are four times too large, so that a size on the edge is kept.
            let batch =
                if ward.batch / 4 >= needed { needed } else { ward.batch.max(needed) }.max(least);
            if std::mem::replace(&mut ward.batch, batch) != batch {
                self.forget(|segment| segment.target == index, events);
                self.census.queue = self.census.processes.keys().rev().copied().collect();
                changed = true;
            }
        }
        changed
    }

    fn take_survey(&mut self, pid: u32, survey: io::Result<Survey>, events: &mut Vec<Event>) {
        let Some(process) = self.census.processes.get_mut(&pid) else { return };
        process.trouble = survey
            .as_ref()
            .err()
            .filter(|error| !has_exited(error))
            .map(|error| format!("cannot survey process {pid}: {error}"));
        let Survey { segments, immovable } = survey.unwrap_or_default();
        let bytes_in = |layout: &trimtab_memtier_pages::Layout| {
            layout.batches.iter().map(|census| u64::from(census.fast + census.slow)).sum::<u64>()
                * page_size()
        };
        let (target, before) = (process.target, process.bytes);
        (process.immovable, process.bytes) = (immovable, segments.values().map(bytes_in).sum());
        if process.bytes > before && self.resize_batches(events) {
            return;
        }
        for key in self.keys_of(pid).into_iter().filter(|(_, base)| !segments.contains_key(base)) {
            self.drop_segment(key, events);
        }
        let (batch, tier, mut uncovered) =
            (self.wards[target].batch, self.wards[target].config.slow, 0);
        for (base, layout) in segments {
            let key = (pid, base);
            if !self.segments.contains_key(&key) {
                let Some(slot) = self.kernel.take_slot() else {
                    uncovered += bytes_in(&layout);
                    continue;
                };
                self.last_id += 1;
                self.keys.insert(SegmentId(self.last_id), key);
                self.segments
                    .insert(key, Segment::new(SegmentId(self.last_id), slot, target, key, batch));
            }
            let Some(segment) = self.segments.get_mut(&key) else { continue };
            if segment.resurvey(layout, tier) {
                self.kernel.publish(segment.slot, &segment.plan());
                events.push(Event::Segment(segment.describe()));
            }
            if segment.fast | segment.slow == Batches(0) {
                self.drop_segment(key, events);
            }
        }
        self.census.processes.entry(pid).and_modify(|process| process.uncovered = uncovered);
    }
}
