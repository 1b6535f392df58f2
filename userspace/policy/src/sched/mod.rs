//! Scheduling. A policy has two ways to speak, and may use both.
//!
//! A [`Plan`] is a decision made ahead for many tasks, which BPF carries out with no round trip.
//! A [`Txn`] is one decision: run this task on that CPU. Every policy answers [`Event::Start`]
//! with a plan; the tasks of a class ordered by [`Order::Transactions`] are then its to place.

mod bench;
mod conditions;
mod plan;
mod share;
mod thread;
#[doc(hidden)]
pub mod wire;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

#[doc(hidden)]
pub use bench::machine;
pub use bench::{Bench, Job, JobId, Step};
pub use conditions::{Condition, List, Name, Names, Ports, User, Users};
pub use plan::{Class, DEFAULT_LOAN, MAX_CLASSES, Order, Plan, PlanError, SLICE_RANGE};
pub use share::Share;
pub use thread::{Discipline, Thread};

use crate::{CpuId, CpuSet, Decisions, Nested, Span, Subsystem};

/// How many transactions may be staged on one CPU for each [`When`].
pub const STAGE_DEPTH: usize = 32;

/// The scheduling subsystem.
#[derive(Debug, Clone, Copy)]
pub struct Sched;

impl Subsystem for Sched {
    const NAME: &'static str = "sched";
    type Event = Event;
    type Decision = Decision;
    const ENUMS: &[Nested] = &[
        Nested::of::<Refusal>(),
        Nested::of::<When>(),
        Nested::of::<Order>(),
        Nested::of::<PlanError>(),
        Nested::of::<Discipline>(),
    ];
    const VERSION_1: &str = include_str!("../version-1/sched.json");
}

/// A thread, by its id in the first pid namespace.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct TaskId(pub u32);

/// A cgroup that [`Plan::tenants`] matches. All other tasks together are one more tenant.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct TenantId(pub u32);

/// A cgroup, by the inode number of its folder.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct CgroupId(pub u64);

/// One wait of one task. It goes stale when the task runs or is queued anew.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Ticket {
    /// Who waits.
    pub task: TaskId,
    /// Which of its waits this is.
    pub seq: u32,
}

/// A task that waits for a CPU.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Task {
    /// What a transaction names.
    pub ticket: Ticket,
    /// Where it last ran or woke.
    pub cpu: CpuId,
    /// Where it may run, unless that is anywhere in the enclave. Tasks share their sets.
    pub cpus: Option<Arc<CpuSet>>,
    /// From its nice value: 100 at nice 0, and about a quarter more for each step down.
    pub weight: u32,
    /// The index of its class in the plan.
    pub class: u8,
    /// True if it has just woken, false if it was taken off a CPU.
    pub woke: bool,
    /// All the CPU time that it has ever had.
    pub runtime: Span,
    /// Its cgroup.
    pub cgroup: CgroupId,
    /// Its tenant.
    pub tenant: TenantId,
    /// Under [`Plan::threads`], who has just woken it. `None` for a timer or a device.
    #[serde(default)]
    pub waker: Option<TaskId>,
}

impl Task {
    /// Whether its affinity allows this CPU of the enclave.
    pub fn may_run_on(&self, cpu: CpuId) -> bool {
        self.cpus.as_ref().is_none_or(|cpus| cpus.contains(cpu))
    }
}

/// A CPU and where it sits in the machine.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Cpu {
    /// Its number.
    pub id: CpuId,
    /// The first CPU of its physical core.
    pub core: CpuId,
    /// Its cache domain: the CPUs that share a last-level cache.
    pub domain: u32,
    /// Its NUMA node.
    pub node: u32,
    /// How fast it is, where the host's fastest have 1,024. `None` if the kernel does not say, as in a
    /// recording of version 1.
    #[serde(default)]
    pub capacity: Option<u32>,
}

impl Cpu {
    /// The CPUs of a machine with one cache, numbered core by core.
    pub fn uniform(cores: u32, threads: u32) -> Vec<Self> {
        let cpu =
            |id: u32| Self { id: CpuId(id), core: CpuId(id - id % threads), ..Self::default() };
        (0..cores * threads).map(cpu).collect()
    }
}

/// What one class did in a window of [`Plan::feedback`].
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Load {
    /// How many times one of its tasks got a CPU.
    pub dispatches: u64,
    /// How long those tasks had waited, in all.
    pub waited: Span,
    /// The CPU time that it had.
    pub ran: Span,
    /// Under [`Plan::percentiles`], the median wait, unless there was none. This and the next two are
    /// at most a quarter too high.
    #[serde(default)]
    pub p50: Option<Span>,
    /// The wait that nine in ten stayed under.
    #[serde(default)]
    pub p90: Option<Span>,
    /// The wait that 99 in 100 stayed under.
    #[serde(default)]
    pub p99: Option<Span>,
}

impl Load {
    /// The mean queueing delay.
    pub fn delay(&self) -> Span {
        Span(self.waited.0.checked_div(self.dispatches).unwrap_or(0))
    }
}

/// Why a transaction was not carried out. After any but `Stale`, the task is still waiting.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Refusal {
    /// The task has moved on, or was never this policy's.
    Stale,
    /// The task or its class may not run on that CPU.
    Affinity,
    /// Another tenant has the CPU's core.
    CoreBusy,
    /// The CPU is not in the enclave.
    Foreign,
    /// The slice is outside [`SLICE_RANGE`].
    Slice,
    /// The CPU has [`STAGE_DEPTH`] transactions staged.
    Full,
    /// Another transaction of its group was refused.
    Group,
}

impl Refusal {
    /// Every refusal, in the order of their numbers.
    pub const ALL: &[Self] = &[
        Self::Stale,
        Self::Affinity,
        Self::CoreBusy,
        Self::Foreign,
        Self::Slice,
        Self::Full,
        Self::Group,
    ];

    /// As `status` and the metrics spell it.
    pub fn name(self) -> &'static str {
        ["stale", "affinity", "core_busy", "foreign", "slice", "full", "group"][self as usize]
    }
}

/// What the host tells a scheduling policy. It hears only of its own enclave.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Event {
    /// The first event, with the enclave's CPUs. The policy must answer with a plan.
    Start(Vec<Cpu>),
    /// A task waits for a transaction or, under [`Plan::watch`], in any class.
    Runnable(Task),
    /// A task has stopped waiting, other than by a transaction.
    Gone(Ticket),
    /// A transaction was carried out: the task runs on the CPU.
    Committed(Ticket, CpuId),
    /// A transaction was dropped.
    Refused(Ticket, CpuId, Refusal),
    /// The CPU has finished with its last transaction, and has none staged. This may be repeated.
    Idle(CpuId),
    /// The length of a window of [`Plan::feedback`], and each class's load in it.
    Load(Span, Vec<Load>),
    /// A revised plan was dropped, and the one before it stays in force.
    PlanRefused(Box<PlanError>),
    /// Under [`Plan::threads`], who a thread is. This comes when it first wants a CPU, ahead of any
    /// `Runnable`, and again after a rename, an exec or any other change.
    Thread(Box<Thread>),
    /// Such a thread has exited, or has left the enclave.
    Exited(TaskId),
}

/// When a transaction takes its CPU.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum When {
    /// After the present task and those staged earlier.
    Next,
    /// At once, preempting. Under [`Plan::exclusive`] it also clears the core of other tenants.
    Now,
}

/// Run this task on that CPU.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Txn {
    /// The task, and which of its waits.
    pub ticket: Ticket,
    /// Where.
    pub cpu: CpuId,
    /// When.
    pub when: When,
    /// For how long while others wait. `None` is the class's slice.
    pub slice: Option<Span>,
    /// Whether the following transaction is in the same group.
    pub linked: bool,
}

impl Txn {
    /// Stages the task to run when the CPU is free.
    pub fn next(task: &Task, cpu: CpuId) -> Self {
        Self { ticket: task.ticket, cpu, when: When::Next, slice: None, linked: false }
    }

    /// Runs the task at once.
    pub fn now(task: &Task, cpu: CpuId) -> Self {
        Self { when: When::Now, ..Self::next(task, cpu) }
    }

    /// Gives it a slice of its own.
    #[must_use]
    pub fn slice(self, slice: Span) -> Self {
        Self { slice: Some(slice), ..self }
    }
}

/// What a scheduling policy tells the host.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Decision {
    /// Replaces the enclave's plan, atomically.
    Plan(Box<Plan>),
    /// Gets exactly one [`Event::Committed`] or [`Event::Refused`] in return.
    Run(Txn),
}

impl Decisions<Sched> {
    /// Replaces the plan.
    pub fn plan(&mut self, plan: Plan) {
        self.push(Decision::Plan(Box::new(plan)));
    }

    /// Adds a transaction.
    pub fn run(&mut self, txn: Txn) {
        self.push(Decision::Run(txn));
    }

    /// Adds transactions that are validated together: all are staged, or none. Their CPUs still
    /// switch at their own moments.
    pub fn run_group(&mut self, txns: impl IntoIterator<Item = Txn>) {
        let mut txns = txns.into_iter().peekable();
        while let Some(txn) = txns.next() {
            self.run(Txn { linked: txns.peek().is_some(), ..txn });
        }
    }
}
