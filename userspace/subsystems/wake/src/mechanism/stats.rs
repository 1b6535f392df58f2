//! What the wake mechanism has seen and done. The JSON's fields are a contract.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use trimtab_policy::wake::{Irq, Refusal, Source};
use trimtab_policy::{CpuSet, Span};

use super::Waker;
use crate::abi::*;
use trimtab_machinery::Remark;
use trimtab_machinery::Waits;
use trimtab_machinery::cgroups::Cgroup;
use trimtab_machinery::feed::{self, Partner};

const LISTED: usize = 64;

trimtab_machinery::counters! {
    /// Since the subsystem started.
    pub struct Counters {
        /// Times that a thread has run for a completion or a hand-off.
        wakeups,
        /// Those of them on the CPU that took the completion.
        same_cpu,
        /// Wake-ups that went ahead of every queue, the kernel's workers' included.
        boosted,
        /// Wake-ups that were not boosted because the CPU's budget was spent.
        over_budget,
        /// Those that were not for a quota, a weight, a core's owner or a real-time task.
        passed_over,
        /// Completions on queues past the limit.
        untracked,
        /// Times that an interrupt was moved.
        steerings,
    }
}

/// One source of wake-ups, since it became active.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct QueueStats {
    pub name: String,
    pub source: Source,
    /// The last thread that it woke.
    pub pid: u32,
    pub irq: Option<Irq>,
    pub completions: u64,
    pub wakeups: u64,
    pub same_cpu: u64,
    /// The sum over its wake-ups.
    pub latency_ns: u64,
}

impl QueueStats {
    pub(super) fn new(source: Source, device: &str, number: u32) -> Self {
        let name = match source {
            Source::Irq => format!("irq {number}"),
            Source::Handoff => format!("process {number}"),
            _ => format!("{device} cq {number}"),
        };
        Self { name, source, ..Self::default() }
    }

    pub(super) fn add(&mut self, report: &tt_activity, irq: Option<Irq>) {
        self.pid = if report.pid == 0 { self.pid } else { report.pid };
        self.irq = irq.or(self.irq);
        self.completions += report.completions;
        self.wakeups += report.wakeups;
        self.same_cpu += report.same_cpu;
        self.latency_ns += report.latency_ns;
    }
}

/// An interrupt that carries completions.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct IrqStats {
    pub irq: u32,
    pub name: String,
    /// Where it has been moved.
    pub cpu: Option<u32>,
    /// Why it cannot be.
    pub obstacle: Option<Refusal>,
}

/// The whole subsystem.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct WakeStats {
    /// The RDMA modules that are hooked.
    pub modules: Vec<String>,
    /// Whether there is a plan that boosts, and a scheduler to carry it out.
    pub boosting: bool,
    pub poll_cpus: CpuSet,
    #[serde(flatten)]
    pub counters: Counters,
    /// From a completion until its thread ran.
    pub latencies: Waits,
    /// Their sum.
    pub latency_ns: u64,
    pub refused: BTreeMap<Refusal, u64>,
    /// The busiest of those that were active in the last minute.
    pub queues: Vec<QueueStats>,
    pub irqs: Vec<IrqStats>,
    pub halted: Option<String>,
    pub warnings: Vec<String>,
}

impl Waker {
    fn is_boosting(&self) -> bool {
        self.plan.budget > Span::ZERO && !self.custody.observing && feed::is_joined(Partner::Wake)
    }

    /// For `status`.
    pub fn stats(&self) -> WakeStats {
        let each: Vec<tt_wake_cpu> = super::cpus("possible")
            .iter()
            .map(|cpu| self.kernel.cpus.read(cpu.0 as usize))
            .collect();
        let sum = |field: &dyn Fn(&tt_wake_cpu) -> u64| each.iter().map(field).sum::<u64>();
        let buckets: Vec<u64> =
            (0..TT_WAIT_BUCKETS as usize).map(|at| sum(&|cpu| cpu.latencies[at])).collect();
        let mut queues: Vec<&QueueStats> = self.queues.values().map(|queue| &queue.stats).collect();
        queues.sort_by_key(|queue| Reverse(queue.completions));

        let mut warnings: Vec<String> = self.modules.warnings().collect();
        if !self.custody.observing && !feed::is_joined(Partner::Wake) {
            warnings.push(
                "no thread is boosted without Trimtab's scheduler; add a [sched] section".into(),
            );
        }
        if self.unruled > 0 {
            warnings.push(format!("{} cgroups are past the limit, and not favoured", self.unruled));
        }
        if let count @ 1.. = self.irqs.values().filter(|it| it.is_left_out).count() {
            warnings.push(format!(
                "{count} interrupts are past the limit of {TT_MAX_IRQS}, and not followed"
            ));
        }
        if !self.kernel.sees_polls {
            warnings.push("this kernel lacks a hook, so an interrupt that a network device shares may be moved".into());
        }
        let describe = |(irq, it): (&Irq, &super::irqs::Interrupt)| IrqStats {
            irq: irq.0,
            name: it.name.clone(),
            cpu: it.steered.map(|(cpu, _)| cpu.0),
            obstacle: it.obstacle,
        };
        WakeStats {
            modules: self.modules.hooked(),
            boosting: self.is_boosting(),
            poll_cpus: self.plan.poll,
            counters: Counters {
                wakeups: sum(&|cpu| cpu.wakeups),
                same_cpu: sum(&|cpu| cpu.same_cpu),
                boosted: sum(&|cpu| cpu.boosted),
                over_budget: sum(&|cpu| cpu.over_budget),
                passed_over: sum(&|cpu| cpu.passed_over),
                untracked: sum(&|cpu| cpu.untracked),
                steerings: self.steerings,
            },
            latencies: Waits::from_buckets(&buckets),
            latency_ns: sum(&|cpu| cpu.latency_ns),
            refused: self.refused.clone(),
            queues: queues.into_iter().take(LISTED).cloned().collect(),
            irqs: self.irqs.iter().map(describe).collect(),
            halted: self.custody.halted(),
            warnings,
        }
    }

    /// For `why`.
    pub fn explain(&self, cgroup: &Cgroup) -> Vec<Remark> {
        let has = if self.is_boosting() { "has" } else { "would have" };
        let mut remarks = vec![match self.plan.cgroups.closest(&cgroup.path) {
            Some((_, pattern)) => Remark::new(
                None,
                format!("{has} the threads that completions wake boosted for {}", self.plan.slice),
                format!(
                    "the plan favours {pattern}, for {} in {}",
                    self.plan.budget, self.plan.period
                ),
            ),
            None => Remark::new(None, "is not boosted", "the plan does not favour it"),
        }];
        remarks.extend(self.plan.handoff.closest(&cgroup.path).map(|(_, pattern)| {
            Remark::new(None, "may hand CPUs over", format!("the plan allows that to {pattern}"))
        }));
        let ids: Vec<u64> = cgroup.descendants().iter().map(|cgroup| cgroup.id).collect();
        for queue in self.queues.values().filter(|queue| ids.contains(&queue.cgroup)) {
            let Some((irq, it)) = queue.stats.irq.and_then(|irq| self.irqs.get_key_value(&irq))
            else {
                continue;
            };
            let verb = if self.custody.observing { "would have had" } else { "had" };
            remarks.extend(it.steered.map(|(cpu, at)| {
                Remark::new(
                    Some(at),
                    format!("{verb} interrupt {} ({}) moved to CPU {}", irq.0, it.name, cpu.0),
                    format!("the threads that {} wakes kept running there", queue.stats.name),
                )
            }));
        }
        remarks
    }
}
