//! Memtier in `status`, `top` and the metrics. The JSON's fields are a contract.

use crate::mechanism::{MemtierStats, Saving, TargetStats};
use serde::{Deserialize, Serialize};
use trimtab_policy::Span;

use trimtab_subsystem::report::{Pane, PolicyStatus, Report};
use trimtab_subsystem::samples::{Sample, Samples};
use trimtab_subsystem::text::{Table, size};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct MemtierStatus {
    #[serde(flatten)]
    pub policy: PolicyStatus,
    #[serde(flatten)]
    pub stats: MemtierStats,
    /// One for each of the targets.
    pub savings: Vec<Saving>,
}

fn traffic(target: &TargetStats) -> [u64; 3] {
    [target.counters.demoted_bytes, target.counters.promoted_bytes, target.counters.refaulted_bytes]
}

fn immovable(target: &TargetStats) -> [(&'static str, u64); 3] {
    [
        ("locked", target.locked_bytes),
        ("hugetlb", target.hugetlb_bytes),
        ("shared", target.shared_bytes),
    ]
}

impl MemtierStatus {
    /// With an earlier reading, what has moved is given as rates since then.
    fn table(&self, earlier: Option<(&Self, Span)>) -> Table {
        let per = if earlier.is_some() { "/S" } else { "" };
        let moved = ["DEMOTED", "PROMOTED", "REFAULTED"].map(|title| format!("{title}{per}"));
        let mut table = Table::new(&[
            "TARGET", "DRAM", "SLOW", "SAVED", "TIER", "COLD", &moved[0], &moved[1], &moved[2],
        ]);
        for (index, target) in self.stats.targets.iter().enumerate() {
            let mut amounts = traffic(target);
            if let Some((earlier, window)) = earlier {
                let before = earlier
                    .stats
                    .targets
                    .iter()
                    .find(|other| other.cgroup == target.cgroup)
                    .map_or(amounts, traffic);
                amounts = std::array::from_fn(|index| {
                    (amounts[index].saturating_sub(before[index]) as f64 * 1e9 / window.0 as f64)
                        as u64
                });
            }
            let state = [
                target.cgroup.clone(),
                size(target.fast_bytes),
                size(target.slow_bytes),
                self.savings
                    .get(index)
                    .map_or("-".to_owned(), |it| size(it.saved_bytes.max(0) as u64)),
                target.slow.clone(),
                size(target.cold_bytes),
            ];
            table.row(state.into_iter().chain(amounts.map(size)));
        }
        table
    }
}

impl Report for MemtierStatus {
    fn summary(&self) -> String {
        let mut facts = self.policy.facts("memtier");
        for target in &self.stats.targets {
            let stays: String = (immovable(target).into_iter().filter(|(_, bytes)| *bytes > 0))
                .map(|(why, bytes)| format!("; {} {why}, which cannot be demoted", size(bytes)))
                .collect();
            let line = format!(
                "processes: {}; {} batches of {}{stays}",
                target.processes,
                target.batches,
                trimtab_policy::Bytes(target.batch_bytes)
            );
            facts.row([format!("target {}", target.cgroup), line]);
            target
                .guard
                .iter()
                .for_each(|cause| facts.row(["guard", &format!("{}: {cause}", target.cgroup)]));
            target.warnings.iter().for_each(|warning| {
                facts.row(["warning", &format!("{}: {warning}", target.cgroup)])
            });
        }
        format!("{facts}\n{}", self.table(None))
    }

    fn pane(&self, earlier: &Self, window: Span) -> Pane {
        let guarded = self.stats.targets.iter().filter(|target| target.guard.is_some());
        let footer = guarded
            .map(|target| format!("the guard holds {}", target.cgroup))
            .collect::<Vec<_>>()
            .join(", ");
        self.policy.pane("memtier", self.table(Some((earlier, window))), footer)
    }

    fn samples(&self) -> Vec<Sample> {
        let (mut samples, stats) = (Samples::of("memtier"), &self.stats);
        self.policy.sample(&mut samples);
        samples.flag(
            "halted",
            "Whether nothing is scanned, for want of DAMON.",
            stats.halted.is_some(),
        );
        samples.counters([
            ("rounds", "Windows that have been through DAMON.", stats.rounds),
            ("events_dropped", "Samples that did not fit in the ring.", stats.events_dropped),
        ]);
        samples.refusals("Batches that were not moved, or not wholly.", &stats.refused);
        for target in &stats.targets {
            let name = ("target", &*target.cgroup);
            for (tier, bytes) in [("fast", target.fast_bytes), ("slow", target.slow_bytes)] {
                samples.gauge(
                    "bytes",
                    "A target's memory in each tier.",
                    &[name, ("tier", tier)],
                    bytes as f64,
                );
            }
            for (why, bytes) in immovable(target) {
                samples.gauge(
                    "immovable_bytes",
                    "What cannot be demoted.",
                    &[name, ("reason", why)],
                    bytes as f64,
                );
            }
            samples.gauge(
                "guard_active",
                "Whether the guard holds.",
                &[name],
                u8::from(target.guard.is_some()).into(),
            );
            for (counter, help, value) in target.counters.each() {
                samples.counter(counter, help, &[name], value as f64);
            }
        }
        for it in &self.savings {
            let name = ("target", &*it.cgroup);
            let help = "What is in the slow tier, less the DRAM that zram or zswap holds for it.";
            samples.gauge("saved_bytes", help, &[name], it.saved_bytes as f64);
            for (kind, bytes) in
                [("anonymous", it.reclaimed_anonymous_bytes), ("cache", it.reclaimed_cache_bytes)]
            {
                let help = "What the kernel has reclaimed on request.";
                samples.counter("reclaimed_bytes", help, &[name, ("kind", kind)], bytes as f64);
            }
        }
        samples.into()
    }
}
