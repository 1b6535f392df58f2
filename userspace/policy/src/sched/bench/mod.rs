//! A small machine on a virtual clock, for testing policies without a kernel.

mod job;
pub mod machine;

use std::collections::BTreeMap;

pub use job::{Job, JobId, Step};
use machine::{Control, Machine, Setup};

use super::{Cpu, Plan, Sched, TaskId};
use crate::{Instance, Policy, Span, Time};

/// Runs one policy over jobs. It panics if the policy's plan would be refused.
///
/// The decisions are those of the scheduler's own BPF source, so plans, transactions, quotas, weights,
/// the bound on waiting and the fallback all act as they do in the kernel. What is modelled is the
/// kernel around them: it ticks 1,000 times a second, switches cost nothing, and the policy hears from
/// a CPU after 5 µs.
///
/// That source is GPL-2.0-only, so it runs in a program of its own and no test links it. The first
/// test compiles the program with `cc`, in a few seconds. It needs neither clang nor root.
pub struct Bench {
    machine: Machine,
    arrivals: Vec<Time>,
    /// By name, each process's first thread.
    leaders: BTreeMap<String, TaskId>,
    controls: BTreeMap<u64, Control>,
}

#[track_caller]
fn sure<T>(result: Result<T, String>) -> T {
    result.unwrap_or_else(|cause| panic!("{cause}"))
}

impl Bench {
    /// Starts a policy on a machine of so many cores, each with so many CPUs.
    pub fn new<P: Policy<Subsystem = Sched>>(params: P::Params, cores: u32, threads: u32) -> Self {
        Self::on::<P>(params, Cpu::uniform(cores, threads))
    }

    /// Starts a policy on these CPUs, which are in order. They all have the same speed.
    pub fn on<P: Policy<Subsystem = Sched>>(params: P::Params, cpus: Vec<Cpu>) -> Self {
        let mut policy = P::new(params, 0);
        let decide: machine::Decide = Box::new(move |now, events, out| {
            policy.step(now, events, out);
            Ok(())
        });
        let machine = sure(Machine::start(sure(machine::command()), Setup::ideal(cpus), decide));
        let (arrivals, leaders, controls) = Default::default();
        Self { machine, arrivals, leaders, controls }
    }

    /// Adds a job.
    pub fn add(&mut self, job: Job) -> JobId {
        let leader = job.process.as_ref().and_then(|name| self.leaders.get(name)).copied();
        let task = job.enter(&mut self.machine, leader);
        self.leaders.extend(job.process.filter(|_| leader.is_none()).map(|name| (name, task)));
        self.arrivals.push(job.arrival);
        JobId(self.arrivals.len() - 1)
    }

    fn control(&mut self, cgroup: &str, change: impl FnOnce(&mut Control)) {
        let control = self.controls.entry(self.machine.cgroup(cgroup)).or_default();
        change(control);
        self.machine.control(cgroup, *control);
    }

    /// Sets a cgroup's `cpu.weight`, or with 0 its `cpu.idle`. Until one of a family has a weight or a
    /// quota, none has the cpu controller.
    pub fn set_weight(&mut self, cgroup: &str, weight: u32) {
        self.control(cgroup, |control| control.weight = weight);
    }

    /// Sets a cgroup's `cpu.max`.
    pub fn set_quota(&mut self, cgroup: &str, quota: Span, period: Span) {
        self.control(cgroup, |control| (control.quota, control.period) = (Some(quota), period));
    }

    /// Advances the clock.
    pub fn run(&mut self, span: Span) {
        self.machine.control_siblings();
        sure(self.machine.run(self.machine.now() + span));
    }

    /// From the job's arrival to its end, if it has ended.
    pub fn latency(&self, id: JobId) -> Option<Span> {
        Some(sure(self.machine.task(id.task())).1? - self.arrivals[id.0])
    }

    /// The CPU time that the job has had.
    pub fn received(&self, id: JobId) -> Span {
        sure(self.machine.task(id.task())).0
    }

    /// The longest of the job's finished waits for a CPU.
    pub fn longest_wait(&self, id: JobId) -> Span {
        sure(self.machine.task(id.task())).2
    }

    /// The job on each CPU.
    pub fn running(&self) -> Vec<Option<JobId>> {
        let tasks = sure(self.machine.running()).into_iter();
        tasks.map(|task| Some(JobId(task?.0 as usize - 1))).collect()
    }

    /// The policy's last plan, which is in force unless it has fallen back.
    pub fn plan(&self) -> &Plan {
        self.machine.plan()
    }

    /// Whether the policy has owed a decision for 20 ms, so that the built-in plan has taken over. On a
    /// bench it never comes back.
    pub fn has_fallen_back(&self) -> bool {
        self.machine.fell_back().is_some()
    }
}
