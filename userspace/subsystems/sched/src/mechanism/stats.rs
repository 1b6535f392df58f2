//! Reads BPF's counters. They start from zero each time that the scheduler attaches.

use std::collections::BTreeMap;
use std::mem::offset_of;

use serde::{Deserialize, Serialize};
use trimtab_machinery::Waits;
use trimtab_policy::CpuSet;
use trimtab_policy::sched::{Plan, Refusal};
use zerocopy::FromZeros;

use super::enclave::Enclave;
use super::kernel::Kernel;
use crate::abi::*;
use trimtab_machinery::bpf::c_text;
use trimtab_machinery::lock;

macro_rules! summed {
    ($(#[doc = $help:literal] $name:ident,)+) => {
        trimtab_machinery::counters! {
            /// What BPF has counted on every CPU. A dispatch gives an ordinary task a CPU; kernel
            /// threads and Trimtab's own are left out.
            pub struct Counters { $(#[doc = $help] $name,)+ }
        }

        impl Counters {
            pub(super) fn read(kernel: &Kernel, cpus: &CpuSet) -> Self {
                Self { $($name: sum(kernel, cpus, offset_of!(tt_stats, $name)),)+ }
            }
        }
    };
}

summed! {
    /// Dispatches by a policy's plan.
    plan_dispatches,
    /// Dispatches made in a policy's place, by the built-in plan or during a briefing.
    fallback_dispatches,
    /// Dispatches of tasks that had waited too long.
    rescues,
    /// Times that a runnable task lost its CPU to another.
    preemptions,
    /// Tasks taken from another cache domain.
    steals,
    /// Times that a task was held for its cgroup's cpu.max.
    throttled,
    /// Times that a task was put behind the others, for its cgroup's cpu.weight or its affinity.
    deferred,
    /// Events sent to policies.
    events,
    /// Events that found the ring full.
    events_dropped,
    /// Times that a hint named a class that its cgroup may not claim.
    hints_refused,
    /// Cgroups past the limit, which are billed to their parents.
    untracked_cgroups,
    /// Times that a lock's holder was lent the class of a task that waits for it.
    loans,
    /// Requests that threads took from sockets.
    requests,
}

pub(super) fn sum(kernel: &Kernel, cpus: &CpuSet, offset: usize) -> u64 {
    cpus.iter().map(|cpu| kernel.stats.read_at::<u64>(cpu.0 as usize, offset)).sum()
}

/// Each class's totals, with or without its histogram.
pub(super) fn totals(enclave: &Enclave, classes: usize, waits: bool) -> Vec<tt_class_stats> {
    let kernel = &enclave.shared.kernel;
    // What the top level's tasks do on CPUs that are lent is counted apart from their owners'.
    let elsewhere = enclave.shared.topology.online() - enclave.set;
    let lent = (enclave.index == 0).then_some((elsewhere, offset_of!(tt_stats, guests)));
    let total = |class: usize| {
        let mut total = tt_class_stats::new_zeroed();
        for (cpus, first) in [(enclave.set, offset_of!(tt_stats, classes))].into_iter().chain(lent)
        {
            let at = first + class * size_of::<tt_class_stats>();
            total.dispatches += sum(kernel, &cpus, at + offset_of!(tt_class_stats, dispatches));
            total.wait_ns += sum(kernel, &cpus, at + offset_of!(tt_class_stats, wait_ns));
            total.run_ns += sum(kernel, &cpus, at + offset_of!(tt_class_stats, run_ns));
            for cpu in cpus.iter().filter(|_| waits) {
                let counts: [u64; TT_WAIT_BUCKETS as usize] =
                    kernel.stats.read_at(cpu.0 as usize, at + offset_of!(tt_class_stats, waits));
                total.waits.iter_mut().zip(counts).for_each(|(total, count)| *total += count);
            }
        }
        total
    };
    (0..classes).map(total).collect()
}

/// A class of the plan in force.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ClassStats {
    /// Its name.
    pub name: String,
    /// Where it may run.
    pub cpus: CpuSet,
    /// How many times one of its tasks got a CPU.
    pub dispatches: u64,
    /// How long they had waited, in all.
    pub wait_ns: u64,
    /// The CPU time that it has had.
    pub run_ns: u64,
    /// The waits, one by one.
    pub waits: Waits,
}

/// What has happened in an enclave.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct EnclaveStats {
    /// Its online CPUs.
    pub cpus: CpuSet,
    /// How many times the built-in plan has taken over.
    pub fallbacks: u64,
    /// Why it last did.
    pub last_fallback: Option<String>,
    /// How many times a policy has been briefed.
    pub briefings: u64,
    /// How many plans have been put in force.
    pub plans: u64,
    /// How many were refused.
    pub plans_refused: u64,
    /// Transactions.
    pub transactions: Transactions,
    /// The classes, with their figures since the policy was briefed or last changed their names.
    pub classes: Vec<ClassStats>,
}

/// The outcomes of transactions.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Transactions {
    /// Carried out.
    pub committed: u64,
    /// Dropped, by reason.
    pub refused: BTreeMap<String, u64>,
}

impl Transactions {
    /// Adds another enclave's.
    pub fn add(&mut self, other: &Self) {
        self.committed += other.committed;
        for (reason, count) in &other.refused {
            *self.refused.entry(reason.clone()).or_default() += count;
        }
    }
}

impl ClassStats {
    fn add(&mut self, other: &Self) {
        self.cpus = self.cpus.iter().chain(other.cpus.iter()).collect();
        self.dispatches += other.dispatches;
        (self.wait_ns, self.run_ns) = (self.wait_ns + other.wait_ns, self.run_ns + other.run_ns);
        let mut waits = BTreeMap::new();
        for (bound, count) in self.waits.0.iter().chain(&other.waits.0) {
            *waits.entry(*bound).or_default() += count;
        }
        self.waits = Waits(waits.into_iter().collect());
    }
}

impl EnclaveStats {
    /// Adds the figures of another of the enclave's engines.
    pub(crate) fn add(&mut self, other: Self) {
        self.cpus = self.cpus.iter().chain(other.cpus.iter()).collect();
        self.fallbacks += other.fallbacks;
        self.last_fallback = self.last_fallback.take().or(other.last_fallback);
        self.briefings += other.briefings;
        self.plans += other.plans;
        self.plans_refused += other.plans_refused;
        self.transactions.add(&other.transactions);
        self.classes.iter_mut().zip(&other.classes).for_each(|(ours, theirs)| ours.add(theirs));
    }

    /// For a plan that is not in force.
    pub fn of_plan(cpus: CpuSet, plan: &Plan) -> Self {
        let classes = plan.classes.iter().map(|class| ClassStats {
            name: class.name.clone(),
            cpus: class.cpus.unwrap_or(cpus),
            ..ClassStats::default()
        });
        Self { cpus, classes: classes.collect(), ..Self::default() }
    }
}

impl Enclave {
    /// How often the built-in plan has taken over.
    pub fn fallbacks(&self) -> u64 {
        self.shared.kernel.enclaves.read(self.index).fallbacks
    }

    /// Reads the counters, and the plan that BPF has in force.
    pub fn stats(&self) -> EnclaveStats {
        let (kernel, plan) = (&self.shared.kernel, self.in_force());
        let class = |(total, class): (tt_class_stats, &tt_class)| ClassStats {
            name: c_text(zerocopy::IntoBytes::as_bytes(&class.name)),
            cpus: CpuSet::from_words(class.cpus),
            dispatches: total.dispatches,
            wait_ns: total.wait_ns,
            run_ns: total.run_ns,
            waits: Waits::from_buckets(&total.waits),
        };
        let state = lock(&self.state);
        let mut totals = totals(self, plan.nr_classes as usize, true);
        for (total, before) in totals.iter_mut().zip(&state.baseline) {
            total.dispatches -= before.dispatches;
            total.wait_ns -= before.wait_ns;
            total.run_ns -= before.run_ns;
            total.waits.iter_mut().zip(before.waits).for_each(|(total, before)| *total -= before);
        }
        let classes = totals.into_iter().zip(&plan.classes).map(class).collect();
        let stalled = (self.is_fallback() && state.plan.is_some())
            .then(|| "the engine has not answered".to_owned());
        EnclaveStats {
            cpus: self.set,
            fallbacks: self.fallbacks(),
            last_fallback: state.lapse.clone().or(stalled),
            briefings: state.briefings,
            plans: state.revision,
            plans_refused: state.plans_refused,
            transactions: Transactions {
                committed: sum(kernel, &self.set, offset_of!(tt_stats, committed)),
                refused: Refusal::ALL
                    .iter()
                    .map(|why| (why.name().to_owned(), state.refused[*why as usize]))
                    .collect(),
            },
            classes,
        }
    }
}

/// A cgroup of the cpu controller, as BPF has it.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct GroupStats {
    /// Its `cpu.weight`.
    pub weight: u32,
    /// The quota of its `cpu.max`.
    pub quota_ns: Option<u64>,
    /// The period of its `cpu.max`.
    pub period_ns: Option<u64>,
    /// The CPU time that it used in the last whole period.
    pub last_period_used_ns: u64,
    /// The periods in which it was active.
    pub periods: u64,
    /// Those in which it ran out of quota.
    pub throttled_periods: u64,
    /// How long it was out of quota, in all.
    pub throttled_ns: u64,
    /// How many of its tasks wait for quota now.
    pub held: u32,
    /// How far past `sched.lag` it is ahead of a waiting sibling.
    pub lead_ns: u64,
    /// How long it has been so, in all.
    pub ahead_ns: u64,
}

impl GroupStats {
    pub(super) fn of(group: &tt_group) -> Self {
        let capped = group.quota_ns != 0;
        Self {
            weight: group.weight,
            quota_ns: capped.then_some(group.quota_ns),
            period_ns: capped.then_some(group.period_ns),
            last_period_used_ns: group.last_period_used_ns,
            periods: group.nr_periods,
            throttled_periods: group.nr_throttled,
            throttled_ns: group.throttled_ns,
            held: group.held.max(0) as u32,
            lead_ns: group.lead_ns,
            ahead_ns: group.ahead_ns,
        }
    }
}
