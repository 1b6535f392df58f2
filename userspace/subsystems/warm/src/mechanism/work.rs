//! Starts the targets' jobs, a few at a time, and takes in what they have done.

use std::sync::{Arc, mpsc};

use trimtab_machinery::station::bulk_nice;
use trimtab_machinery::{bell, crew, now};
use trimtab_policy::Time;
use trimtab_policy::warm::{Event, Refusal, TargetId};

use super::jobs::Job;
use super::target::Running;
use super::{Warmer, hooks};

/// Of fetches, which a call may be about to need, and of the rest.
const MOST_RUNNING: [usize; 2] = [4, 1];
/// Looking at a target's page tables takes at most one part in this many of a CPU.
const REST: u64 = 20;

fn kind(job: Job) -> usize {
    usize::from(!matches!(job, Job::Fetch(_)))
}

impl Warmer {
    pub(super) fn start_jobs(&mut self, began: Time) {
        let mut running = [0; 2];
        self.targets.values().flat_map(|it| &it.running).for_each(|it| running[kind(it.job)] += 1);
        for target in self.targets.values_mut().filter(|it| it.running.is_none()) {
            let has_room = |job: &mut Job| running[kind(*job)] < MOST_RUNNING[kind(*job)];
            let Some(job) = target.pending.take_if(has_room) else { continue };
            if matches!(job, Job::Rest | Job::Learn) {
                target.mark_level();
            }
            let (cgroup, most, bell) = (target.cgroup.clone(), target.most, Arc::clone(&self.bell));
            let (mut footprint, (done, outcome)) =
                (std::mem::take(&mut target.footprint), mpsc::channel());
            let work = move || {
                crew::set_nice(bulk_nice());
                crew::checkpoint();
                let outcome = job.run(&cgroup, &mut footprint, most);
                let _ = done.send((footprint, outcome));
                bell::ring(&bell);
            };
            match crew::spawn("trimtab-fetch", work) {
                Ok(_) => {
                    target.running = Some(Running { job, began, calls: target.calls, outcome })
                }
                Err(cause) => target.failure = Some(format!("cannot start a thread: {cause}")),
            }
            running[kind(job)] += 1;
        }
    }

    pub(super) fn finish_jobs(&mut self, at: Time) {
        let mut lacking = Vec::new();
        for (id, target) in &mut self.targets {
            let done = target.running.as_ref().and_then(|it| it.outcome.try_recv().ok());
            let Some((footprint, outcome)) = done else { continue };
            let Some(Running { job, began, calls, .. }) = target.running.take() else { continue };
            (target.known, target.resident) = (footprint.size(), Some(footprint.resident()));
            target.footprint = footprint;
            match job {
                Job::Rest | Job::Learn => {
                    target.rested_at = now() + (at - began) * REST;
                    target.is_called &= job == Job::Rest || calls != target.calls;
                    target.forecast.take_if(|_| !target.is_called && target.expectation.is_none());
                }
                Job::Retract => {
                    self.counters.wasted_bytes += outcome.bytes.0;
                    target.forecast = None;
                }
                Job::Fetch(_) => {
                    let no_room = || "its pages would take memory that others use".to_owned();
                    target.failure = outcome.failure.or(outcome.lacked_room.then(no_room));
                    (target.warmed, target.forecast) =
                        (Some((at, outcome.bytes)), outcome.forecast);
                    target.faults = target.count_faults();
                    self.counters.fetched_bytes += outcome.bytes.0;
                    lacking.extend(outcome.lacked_room.then_some(*id));
                    hooks::tell(&mut target.hooks);
                    self.news.push(Event::Warmed(TargetId(*id), at - began));
                }
            }
        }
        lacking.into_iter().for_each(|id| self.refuse(id, Refusal::Room));
    }
}
