//! One service: what is expected of it, and which job it needs next.

use std::os::unix::net::UnixStream;

use libbpf_rs::Link;
use trimtab_machinery::board::{Forecast, Notice};
use trimtab_machinery::cgroups::{Cgroup, field};
use trimtab_policy::warm::Credit;
use trimtab_policy::{Bytes, Span, Time};

use super::footprint::Footprint;
use super::jobs::{Job, Outcome};
use crate::abi::TT_QUIET_NS;

/// Memory that moves by less than this is noise.
const NOTICEABLE: u64 = 256 << 10;
/// Fewer page faults than this may be a timer's or a hook's.
const FEW_FAULTS: u64 = 64;

pub struct Expectation {
    pub until: Time,
    /// It is a policy's, and not an operator's.
    pub is_guess: bool,
}

pub struct Running {
    pub job: Job,
    pub began: Time,
    /// The calls until then.
    pub calls: u64,
    pub outcome: std::sync::mpsc::Receiver<(Footprint, Outcome)>,
}

pub struct Target {
    pub cgroup: Cgroup,
    pub slot: u32,
    pub most: Bytes,
    _links: [Link; 2],
    pub hooks: Vec<UnixStream>,
    /// A running job has it meanwhile.
    pub footprint: Footprint,
    pub known: Bytes,
    pub resident: Option<Bytes>,
    pub running: Option<Running>,
    pub pending: Option<Job>,
    /// No job that can wait starts before this.
    pub rested_at: Time,
    pub expectation: Option<Expectation>,
    pub forecast: Option<Notice<Forecast>>,
    pub credit: Credit,
    /// It has been called, and has yet to learn from that.
    pub is_called: bool,
    /// Its memory at the last look, and the most that it has had since its pages were last looked at.
    memory: [u64; 2],
    pub calls: u64,
    pub expected: u64,
    pub wrong: u64,
    /// When it was last warmed, and what came back.
    pub warmed: Option<(Time, Bytes)>,
    /// Its page faults until then.
    pub faults: u64,
    pub failure: Option<String>,
}

impl Target {
    pub fn new(cgroup: Cgroup, slot: u32, most: Bytes, links: [Link; 2]) -> Self {
        Self {
            cgroup,
            slot,
            most,
            _links: links,
            hooks: Vec::new(),
            footprint: Footprint::default(),
            known: Bytes(0),
            resident: None,
            running: None,
            pending: Some(Job::Rest),
            rested_at: Time(0),
            expectation: None,
            forecast: None,
            credit: Credit::default(),
            is_called: false,
            memory: [0; 2],
            calls: 0,
            expected: 0,
            wrong: 0,
            warmed: None,
            faults: 0,
            failure: None,
        }
    }

    pub fn count_faults(&self) -> u64 {
        field(&self.cgroup.read("memory.stat").unwrap_or_default(), "pgfault")
    }

    /// Since it was warmed. The first write to a page that came back is a fault too.
    pub fn has_used_pages(&self) -> bool {
        self.count_faults() >= self.faults + FEW_FAULTS
    }

    pub fn is_fetching(&self) -> bool {
        let jobs = self.pending.iter().chain(self.running.as_ref().map(|it| &it.job));
        jobs.into_iter().any(|job| matches!(job, Job::Fetch(_)))
    }

    /// A call has ended once nothing more arrives and no more pages come back. After that, each loss of
    /// memory is a reason to look at what is left.
    pub fn look(&mut self, heard_at: Time, now: Time) {
        let is_free = self.running.is_none() && self.pending.is_none() && self.rested_at <= now;
        if !is_free || now - heard_at < Span(TT_QUIET_NS.into()) {
            return;
        }
        let (memory, [before, most]) = (self.cgroup.memory().unwrap_or(0), self.memory);
        self.pending = match self.is_called {
            true => (memory < before + NOTICEABLE / 8).then_some(Job::Learn),
            false => {
                (memory + NOTICEABLE < most && self.expectation.is_none()).then_some(Job::Rest)
            }
        };
        self.memory = [memory, most.max(memory)];
    }

    /// For a look at its pages that is about to begin. Whatever it loses from now on calls for another.
    pub fn mark_level(&mut self) {
        self.memory = [self.cgroup.memory().unwrap_or(0); 2];
    }
}
