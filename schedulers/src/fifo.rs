//! First come, first served, with every decision made here by a transaction.

use std::collections::{BTreeMap, VecDeque};

use trimtab_policy::sched::{Class, Event, Order, Plan, Refusal, SLICE_RANGE, STAGE_DEPTH};
use trimtab_policy::sched::{Sched, Task, Ticket, Txn};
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

#[derive(Default)]
struct Cpu {
    idle: bool,
    staged: Vec<Task>,
    /// Transactions with no outcome yet. One whose task was taken back still fills its place.
    open: usize,
}

/// One queue for all CPUs.
#[derive(Default)]
pub struct Fifo {
    params: Params,
    queue: VecDeque<Task>,
    cpus: BTreeMap<CpuId, Cpu>,
}

impl Fifo {
    /// Returns the transaction's task, unless that has been taken back.
    fn settle(&mut self, ticket: Ticket, cpu: CpuId) -> Option<Task> {
        let cpu = self.cpus.entry(cpu).or_default();
        (cpu.idle, cpu.open) = (false, cpu.open.saturating_sub(1));
        cpu.staged.extract_if(.., |task| task.ticket == ticket).last()
    }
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
                self.cpus = cpus.iter().map(|cpu| (cpu.id, Cpu::default())).collect();
                out.plan(Plan::new([Class::new("fifo", Order::Transactions, self.params.slice)]));
            }
            Event::Runnable(task) => self.queue.push_back(task.clone()),
            Event::Committed(ticket, cpu) | Event::Refused(ticket, cpu, Refusal::Stale) => {
                self.settle(*ticket, *cpu);
            }
            // It is still waiting, and we shall not hear of it again.
            Event::Refused(ticket, cpu, _) => {
                self.settle(*ticket, *cpu).into_iter().for_each(|task| self.queue.push_front(task));
            }
            Event::Idle(cpu) => {
                self.cpus.entry(*cpu).or_default().idle = true;
                // Take back a task that is staged behind another. The slower CPU finds it stale.
                let mut others = self.cpus.values_mut().filter(|other| !other.idle);
                let spare = others.find_map(|other| other.staged.pop_if(|t| t.may_run_on(*cpu)));
                spare.into_iter().for_each(|task| self.queue.push_front(task));
            }
            _ => {}
        }
    }

    fn decide(&mut self, _now: Time, out: &mut Decisions<Sched>) {
        // Idle CPUs first, then one more task to each CPU in turn.
        for depth in 0..self.queue.len().min(self.params.prestage) + 1 {
            for (id, cpu) in &mut self.cpus {
                if usize::from(!cpu.idle) + cpu.staged.len() <= depth
                    && cpu.open < STAGE_DEPTH
                    && let Some(first) = self.queue.iter().position(|t| t.may_run_on(*id))
                    && let Some(task) = self.queue.remove(first)
                {
                    out.run(Txn::next(&task, *id));
                    cpu.staged.push(task);
                    cpu.open += 1;
                }
            }
        }
    }
}
