//! The words of the wake subsystem: threads that wait for completions run at once.
//!
//! No wake-up can wait for a policy, so a policy speaks ahead, in a [`Plan`]. It hears what each
//! queue has done about ten times a second, and may move interrupts.

mod bench;

use serde::{Deserialize, Serialize};

use crate::{CpuId, CpuSet, Decisions, Nested, Patterns, Span, Subsystem};
pub use bench::{Bench, Load, Outcome};

/// Wake-ups by RDMA completions.
#[derive(Debug, Clone, Copy)]
pub struct Wake;

impl Subsystem for Wake {
    const NAME: &str = "wake";
    type Event = Event;
    type Decision = Decision;
    const ENUMS: &[Nested] = &[Nested::of::<Refusal>(), Nested::of::<Source>()];
    const VERSION_1: &str = include_str!("../version-1/wake.json");
}

/// A queue, or another source of wake-ups.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct QueueId(pub u64);

/// An interrupt, as the kernel numbers it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Irq(pub u32);

/// What kind of thing a queue is.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Source {
    /// An application's completion queue.
    #[default]
    User,
    /// One of the kernel's own, such as NVMe's.
    Kernel,
    /// An interrupt that the config names.
    Irq,
    /// The hand-offs to one process's threads, a polling dispatcher's among them.
    Handoff,
}

/// What a queue has done since its last report.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Activity {
    /// Which.
    pub queue: QueueId,
    /// Its kind.
    pub source: Source,
    /// How often a thread has run for it.
    pub wakeups: u64,
    /// How often that was on the CPU that took the completion.
    pub same_cpu: u64,
    /// The mean time from a completion until the thread ran.
    pub latency: Span,
    /// Where its threads nearly always ran, if there is such a CPU.
    pub thread_cpu: Option<CpuId>,
    /// The interrupt that nearly always carried its completions, if there is one.
    pub irq: Option<Irq>,
}

/// What the host tells a policy. A briefing is the CPUs.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Event {
    /// The CPUs that are online.
    Cpus(CpuSet),
    /// A queue has been active. All of one tick's come in one batch.
    Activity(Activity),
    /// A plan was refused, and the one before it stands.
    PlanRefused(Refusal),
    /// An interrupt was not moved.
    Refused(Irq, Refusal),
}

/// What stood in a decision's way.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Refusal {
    /// The plan fails [`Plan::is_valid`].
    Bounds,
    /// The interrupt has carried no completions.
    Unknown,
    /// The CPU is not online.
    Offline,
    /// The interrupt was moved less than half a second ago.
    TooSoon,
    /// The kernel does not let the interrupt move.
    Fixed,
    /// Someone else has moved the interrupt since we did, and it is theirs.
    Taken,
    /// A network device receives its packets by the same interrupt.
    Shared,
}

/// Whom to favour, and how far. The default favours nobody.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    /// A thread in these that a completion wakes is boosted.
    pub cgroups: Patterns,
    /// So is a thread in these to which another hands off.
    pub handoff: Patterns,
    /// So are the kernel's workers that serve its own queues, and soft-RoCE's.
    pub workers: bool,
    /// How long a boost lasts, from 10 µs to 1 ms.
    pub slice: Span,
    /// How much of each period each CPU may spend on boosts: at most nine tenths.
    pub budget: Span,
    /// At most 200 ms.
    pub period: Span,
    /// The CPUs on which the shim polls for threads that sleep.
    pub poll: CpuSet,
}

impl Plan {
    /// Whether it is within the bounds that keep other tasks running.
    pub fn is_valid(&self) -> bool {
        let boosts = (Span::micros(10)..=Span::millis(1)).contains(&self.slice)
            && self.period <= Span::millis(200)
            && self.budget * 10 <= self.period * 9;
        (self.budget == Span::ZERO || boosts) && self.cgroups.0.len() + self.handoff.0.len() <= 1024
    }
}

/// What a policy wants.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Decision {
    /// Replaces the plan.
    Plan(Box<Plan>),
    /// Has this CPU take an interrupt.
    Steer(Irq, CpuId),
}

impl Decisions<Wake> {
    /// Replaces the plan.
    pub fn plan(&mut self, plan: Plan) {
        self.push(Decision::Plan(plan.into()));
    }

    /// Moves an interrupt.
    pub fn steer(&mut self, irq: Irq, cpu: CpuId) {
        self.push(Decision::Steer(irq, cpu));
    }
}
