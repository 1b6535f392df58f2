//! FastWake's power-saving approach: a woken thread preempts on the CPU that took its completion.
//!
//! A thread that may not run there stays where it is, and its interrupt is brought to it.

use std::collections::BTreeMap;

use trimtab_policy::wake::{Event, Irq, Plan, Refusal, Wake};
use trimtab_policy::{CpuId, Decisions, Patterns, Policy, Span, Time, params};

params! {
    /// See the module.
    pub struct Params {
        /// The cgroups whose threads are boosted when a completion wakes them.
        cgroups: Patterns = crate::everyone(),
        /// The cgroups whose threads may hand a CPU to one another.
        handoff: Patterns = Patterns::default(),
        /// Whether the kernel's RDMA workers are boosted too.
        workers: bool = true,
        /// How long a boost lasts.
        slice: Span = Span::micros(200) => Span::micros(10)..=Span::millis(1),
        /// The percentage of each period that a CPU may spend on boosts.
        budget: u64 = 66 => 0..=90,
        /// The budget's period.
        period: Span = Span::millis(18) => Span::millis(1)..=Span::millis(200),
        /// How long an interrupt's threads must keep to another CPU before it follows them.
        patience: Span = Span::millis(500) => Span::ZERO..=Span::secs(3600),
        /// Whether interrupts follow their threads.
        steer: bool = true,
    }
}

impl Params {
    pub(crate) fn plan(&self) -> Plan {
        Plan {
            cgroups: self.cgroups.clone(),
            handoff: self.handoff.clone(),
            workers: self.workers,
            slice: self.slice,
            budget: Span(self.period.0 * self.budget / 100),
            period: self.period,
            ..Plan::default()
        }
    }
}

/// How long an interrupt that cannot be moved is left alone.
const REST: Span = Span::secs(60);

/// One tick's wake-ups through an interrupt.
#[derive(Default)]
struct Tally {
    all: u64,
    /// Those that crossed CPUs, by where the thread ran.
    crossed: BTreeMap<CpuId, u64>,
}

/// See the module.
pub struct Boost {
    params: Params,
    tallies: BTreeMap<Irq, Tally>,
    /// The CPU that each interrupt leans to, and when it moves there unless that changes.
    leanings: BTreeMap<Irq, (CpuId, Time)>,
    resting: BTreeMap<Irq, Time>,
}

impl Policy for Boost {
    type Subsystem = Wake;
    type Params = Params;
    const NAME: &str = "boost";
    const PURPOSE: &str =
        "Runs the thread that a completion wakes at once, and has interrupts follow their threads.";

    fn new(params: Params, _seed: u64) -> Self {
        let (tallies, leanings, resting) = Default::default();
        Self { params, tallies, leanings, resting }
    }

    fn event(&mut self, now: Time, event: &Event, out: &mut Decisions<Wake>) {
        match event {
            Event::Cpus(_) => out.plan(self.params.plan()),
            Event::Activity(activity) if self.params.steer => {
                let Some(irq) = activity.irq else { return };
                let tally = self.tallies.entry(irq).or_default();
                tally.all += activity.wakeups;
                if let Some(cpu) = activity.thread_cpu {
                    *tally.crossed.entry(cpu).or_default() +=
                        activity.wakeups.saturating_sub(activity.same_cpu);
                }
            }
            Event::Refused(irq, Refusal::Fixed | Refusal::Taken | Refusal::Shared) => {
                self.resting.insert(*irq, now + REST);
            }
            _ => {}
        }
    }

    fn decide(&mut self, now: Time, out: &mut Decisions<Wake>) {
        self.resting.retain(|_, until| now < *until);
        for (irq, Tally { all, crossed }) in std::mem::take(&mut self.tallies) {
            // Two thirds, so that an interrupt which two CPUs' threads share stays where it is.
            let wanted = crossed.into_iter().find(|(_, count)| count * 3 > all * 2);
            let earlier = self.leanings.remove(&irq);
            let Some((cpu, _)) = wanted.filter(|_| !self.resting.contains_key(&irq)) else {
                continue;
            };
            let due = earlier
                .filter(|(leaning, _)| *leaning == cpu)
                .map_or(now + self.params.patience, |(_, due)| due);
            if due <= now {
                out.steer(irq, cpu);
            } else {
                self.leanings.insert(irq, (cpu, due));
            }
        }
    }
}
