//! One workload: its demand, and its two cpuset files.

use std::collections::BTreeMap;

use trimtab_machinery::cgroups::{Cgroup, by_node};
use trimtab_machinery::journal::{Journal, is_gone, is_unset_cpuset};
use trimtab_machinery::{Result, waited};
use trimtab_policy::place::{Demand, Nodes};
use trimtab_policy::{Bytes, Cpus, Pattern, Span, Time};

use super::host::{Host, list, nodes};

pub const CPUS: usize = 0;
pub const MEMS: usize = 1;
const FILES: [&str; 2] = ["cpuset.cpus", "cpuset.mems"];

/// Why a workload is not placed.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Hindrance {
    Empty,
    Theirs,
    InEnclave,
    BesidePartition,
    NoController,
    NoWatch,
}

pub struct Workload {
    pub cgroup: Cgroup,
    pub demand: Demand,
    pub hindrance: Option<Hindrance>,
    /// What we have put in each file.
    pub written: [Option<String>; 2],
    pub failure: Option<String>,
    pub changed_at: Option<Time>,
    /// The policy knows of it.
    pub is_told: bool,
    /// How much more its `memory.max` lets it take, if it has one.
    pub allowance: Option<Bytes>,
    /// Its running and its waiting time, and when those were read.
    totals: Option<([Span; 2], Time)>,
    /// No pass over its pages starts before this, and the next pause is this long.
    pub rest: (Time, Span),
}

/// By node. Page cache that nobody maps is left out, since it cannot be moved.
fn mapped(numa_stat: &str) -> BTreeMap<u32, Bytes> {
    let mut found = BTreeMap::<u32, Bytes>::new();
    let all = by_node(numa_stat, "anon").chain(by_node(numa_stat, "file_mapped"));
    for (node, bytes) in all.filter(|it| it.1 > 0) {
        found.entry(node).or_default().0 += bytes;
    }
    found
}

impl Workload {
    pub fn new(cgroup: Cgroup) -> Self {
        let (demand, written, failure, changed_at, is_told, allowance, totals, rest) =
            Default::default();
        let hindrance = Some(Hindrance::Empty);
        Self {
            cgroup,
            demand,
            hindrance,
            written,
            failure,
            changed_at,
            is_told,
            allowance,
            totals,
            rest,
        }
    }

    pub fn memory(&self) -> Bytes {
        self.demand.memory.iter().map(|it| it.1).sum()
    }

    pub fn local(&self) -> Bytes {
        self.demand.memory.iter().filter(|it| self.demand.nodes.contains(it.0)).map(|it| it.1).sum()
    }

    /// Says whether it has a demand to tell of, which takes two readings.
    pub fn measure(&mut self, host: &Host, now: Time) -> bool {
        let cgroup = &self.cgroup;
        let totals = [Span::micros(cgroup.usage_usec().unwrap_or(0)), waited::by_cgroup(cgroup.id)];
        let Some((before, since)) = self.totals.replace((totals, now)) else { return false };
        let [running, waiting] =
            [0, 1].map(|at| Cpus::of(totals[at] - before[at], (now - since).max(Span(1))));
        // A wait for its own quota is no want of CPUs.
        let most = cgroup.quota().unwrap_or(Cpus(u64::MAX));
        (self.demand.running, self.demand.waiting) = (running, waiting.min(most - running));
        let memory = mapped(&cgroup.read("memory.numa_stat").unwrap_or_default());
        self.demand.memory =
            memory.into_iter().filter(|it| host.nodes.contains_key(&it.0)).collect();
        let held = cgroup.number("memory.max").map(Bytes);
        self.allowance = held.map(|most| most - self.local());

        let above = |file: &str| cgroup.read(&format!("../{file}"));
        let (cpus, mems) =
            (list(above("cpuset.cpus.effective")), nodes(above("cpuset.mems.effective")));
        let usable =
            host.nodes.iter().filter(|(_, it)| !(it.open & cpus).is_empty()).map(|it| *it.0);
        self.demand.allowed = usable.collect::<Nodes>() & mems;
        true
    }

    /// Looks at who has its files. One that someone else has written is no longer ours.
    pub fn review(&mut self, host: &mut Host, journal: &mut Option<Journal>) -> Result<()> {
        let cgroup = &self.cgroup;
        let found = FILES.map(|file| Some(cgroup.read(file)?.trim().to_owned()));
        let mut is_theirs = false;
        for ((file, found), written) in FILES.iter().zip(&found).zip(&mut self.written) {
            if written.take_if(|ours| Some(&*ours) != found.as_ref()).is_some() {
                journal.iter_mut().try_for_each(|it| it.forget(&cgroup.setting(file)))?;
            }
            is_theirs |=
                written.is_none() && found.as_ref().is_some_and(|it| !is_unset_cpuset(file, it));
        }
        // A child can have only what its parent has, so it would lose its own choice.
        let has_own = |child: &Cgroup, file: &str| {
            child.read(file).is_some_and(|it| !is_unset_cpuset(file, it.trim()))
        };
        is_theirs |=
            cgroup.descendants()[1..].iter().any(|it| FILES.iter().any(|file| has_own(it, file)));
        let is_claimed =
            |it: &Pattern| it.covers(&cgroup.path).is_some() || it.reaches_below(&cgroup.path);
        self.hindrance = match () {
            () if !cgroup.is_populated() => Some(Hindrance::Empty),
            () if host.enclaves.iter().flat_map(|it| &it.cgroups.0).any(is_claimed) => {
                Some(Hindrance::InEnclave)
            }
            () if found[CPUS].is_none() || cgroup.memory().is_none() => {
                Some(Hindrance::NoController)
            }
            () if is_theirs => Some(Hindrance::Theirs),
            () if host.is_beside_partition(cgroup) => Some(Hindrance::BesidePartition),
            () => (!waited::is_known()).then_some(Hindrance::NoWatch),
        };
        Ok(())
    }

    /// Puts a list in a file, or with `None` gives that back. The error is the journal's.
    pub fn set(
        &mut self,
        file: usize,
        wanted: Option<String>,
        journal: &mut Journal,
    ) -> Result<()> {
        if wanted == self.written[file] {
            return Ok(());
        }
        let setting = self.cgroup.setting(FILES[file]);
        let Some(wanted) = wanted else {
            self.written[file] = None;
            return journal.restore(&[&setting]);
        };
        let Ok(before) = setting.read() else { return Ok(()) };
        journal.intend(&setting, &before, &wanted)?;
        match setting.write(&wanted, true) {
            Ok(()) => (self.written[file], self.failure) = (Some(wanted), None),
            Err(error) if is_gone(&error) => {}
            Err(error) => self.failure = Some(format!("cannot write {}: {error}", FILES[file])),
        }
        if self.written[file].is_none() { journal.forget(&setting) } else { Ok(()) }
    }

    pub fn release(&mut self, journal: &mut Option<Journal>) -> Result<()> {
        (self.demand.nodes, self.failure) = (Nodes(0), None);
        journal.iter_mut().try_for_each(|it| {
            [MEMS, CPUS].into_iter().try_for_each(|file| self.set(file, None, it))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn anonymous_and_mapped_memory_count_by_node() {
        let text =
            "anon N0=10 N1=0 N12=5\nfile N0=99 N1=99\nfile_mapped N0=1 N1=0\nanon_thp N0=7\n";
        assert_eq!(mapped(text), [(0, Bytes(11)), (12, Bytes(5))].into());
    }
}
