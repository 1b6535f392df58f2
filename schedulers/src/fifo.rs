//! First come, first served, with every decision made here by a transaction.

use std::collections::{BTreeMap, VecDeque};

use trimtab_policy::sched::{Class, Event, Order, Plan, SLICE_RANGE, Sched, Task, Txn};
use trimtab_policy::{CpuId, Decisions, Policy, Span, Time, params};

params! {
    /// Settings of [`Fifo`].
    pub struct Params {
        /// How long a task runs while others wait.
        slice: Span = Span::millis(3) => SLICE_RANGE,
        /// How many tasks to stage behind the one that runs, so that a CPU need not wait for us.
        prestage: usize = 4 => 0..=15,
    }
}

/// One queue for all CPUs.
#[derive(Default)]
pub struct Fifo {
    params: Params,
    queue: VecDeque<Task>,
    /// Whether each CPU is busy, and the tasks staged on it.
    cpus: BTreeMap<CpuId, (bool, Vec<Task>)>,
}

impl Policy for Fifo {
    type Subsystem = Sched;
    type Params = Params;
    const NAME: &str = "fifo";
    const PURPOSE: &str = "Runs tasks in the order of their arrival, deciding each in user space.";

    fn new(params: Params, _seed: u64) -> Self {
        Self { params, ..Self::default() }
    }

    fn event(&mut self, _now: Time, event: &Event, out: &mut Decisions<Sched>) {
        match event {
            Event::Start(cpus) => {
                self.cpus = cpus.iter().map(|cpu| (cpu.id, (true, Vec::new()))).collect();
                out.plan(Plan::new([Class::new("fifo", Order::Transactions, self.params.slice)]));
            }
            Event::Runnable(task) => self.queue.push_back(task.clone()),
            Event::Committed(ticket, cpu) | Event::Refused(ticket, cpu, _) => {
                let (busy, staged) = self.cpus.entry(*cpu).or_default();
                staged.retain(|task| task.ticket != *ticket);
                *busy = true;
            }
            Event::Idle(cpu) => {
                self.cpus.entry(*cpu).or_default().0 = false;
                // Take back a task that is staged behind another. The slower CPU finds it stale.
                let mut others = self.cpus.values_mut().filter(|(busy, _)| *busy);
                let spare = others.find_map(|(_, staged)| staged.pop_if(|t| t.may_run_on(*cpu)));
                spare.into_iter().for_each(|task| self.queue.push_front(task));
            }
            _ => {}
        }
    }

    fn decide(&mut self, _now: Time, out: &mut Decisions<Sched>) {
        // Idle CPUs first, then one more task to each CPU in turn.
        for depth in 0..self.queue.len().min(self.params.prestage) + 1 {
            for (cpu, (busy, staged)) in &mut self.cpus {
                if usize::from(*busy) + staged.len() <= depth
                    && let Some(first) = self.queue.iter().position(|t| t.may_run_on(*cpu))
                    && let Some(task) = self.queue.remove(first)
                {
                    out.run(Txn::next(&task, *cpu));
                    staged.push(task);
                }
            }
        }
    }
}
