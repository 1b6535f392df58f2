//! A scheduling policy to copy and change: the task with the highest weight always goes next.

#![forbid(unsafe_code)]

use std::cmp::Reverse;
use std::collections::BTreeSet;

use trimtab_policy::sched::{Class, Event, Order, Plan, SLICE_RANGE, Sched, Task, Txn};
use trimtab_policy::{CpuId, Decisions, Policy, Span, Time, params};

params! {
    struct Params {
        /// How long a task runs before we choose again.
        slice: Span = Span::millis(5) => SLICE_RANGE,
    }
}

#[derive(Default)]
struct Strict {
    params: Params,
    /// In the order of their arrival.
    waiting: Vec<Task>,
    idle: BTreeSet<CpuId>,
}

impl Policy for Strict {
    type Subsystem = Sched;
    type Params = Params;
    const NAME: &str = "strict";
    const PURPOSE: &str = "Always runs the waiting task with the lowest nice value.";

    fn new(params: Params, _seed: u64) -> Self {
        Self { params, ..Self::default() }
    }

    fn event(&mut self, _now: Time, event: &Event, out: &mut Decisions<Sched>) {
        match event {
            // One class, whose tasks we place ourselves.
            Event::Start(_) => {
                out.plan(Plan::new([Class::new("all", Order::Transactions, self.params.slice)]));
            }
            Event::Runnable(task) => self.waiting.push(task.clone()),
            Event::Gone(ticket) => self.waiting.retain(|task| task.ticket != *ticket),
            Event::Idle(cpu) => _ = self.idle.insert(*cpu),
            // A CPU whose transaction is refused says that it is idle again, so we need not listen.
            _ => {}
        }
    }

    fn decide(&mut self, _now: Time, out: &mut Decisions<Sched>) {
        self.idle.retain(|cpu| {
            let allowed = self.waiting.iter().enumerate().filter(|(_, task)| task.may_run_on(*cpu));
            let Some((best, _)) = allowed.min_by_key(|(_, task)| Reverse(task.weight)) else {
                return true;
            };
            out.run(Txn::next(&self.waiting.remove(best), *cpu));
            false
        });
    }
}

fn main() -> std::process::ExitCode {
    trimtab_engine::serve::<Strict>()
}

#[cfg(test)]
mod tests {
    use trimtab_policy::sched::{Bench, Job};

    use super::*;

    #[test]
    fn the_heavier_task_finishes_first_though_it_came_later() {
        let mut bench = Bench::new::<Strict>(Params::default(), 1, 1);
        let light = bench.add(Job::new(Span::millis(20)));
        let heavy = bench.add(Job::new(Span::millis(20)).weight(200).after(Span::millis(1)));
        bench.run(Span::millis(30));
        assert!(bench.latency(heavy).is_some());
        assert_eq!(bench.latency(light), None);
    }
}
