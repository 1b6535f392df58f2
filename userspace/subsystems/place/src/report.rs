//! Place in `status`, `top` and the metrics. The JSON's fields are a contract.

use serde::{Deserialize, Serialize};
use trimtab_policy::{Bytes, Span};
use trimtab_subsystem::report::{Pane, PolicyStatus, Report, counter_rates};
use trimtab_subsystem::samples::{Sample, Samples};
use trimtab_subsystem::text::Table;

use crate::mechanism::PlaceStats;

/// Only so many workloads have metrics of their own.
const LABELLED: usize = 256;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PlaceStatus {
    #[serde(flatten)]
    pub policy: PolicyStatus,
    #[serde(flatten)]
    pub stats: PlaceStats,
}

impl PlaceStatus {
    fn table(&self) -> Table {
        let mut table = Table::new(&["WORKLOAD", "NODES", "CPUS WANTED", "MEMORY", "LOCAL"]);
        for it in &self.stats.workloads {
            let local = it.local_bytes as f64 / it.memory_bytes.max(1) as f64;
            table.row([
                it.cgroup.clone(),
                if it.nodes.is_empty() { "any".to_owned() } else { it.nodes.clone() },
                format!("{:.2}", it.cpu_demand),
                format!("{:.1}", Bytes(it.memory_bytes)),
                if it.nodes.is_empty() { "-".to_owned() } else { format!("{:.0}%", 100.0 * local) },
            ]);
        }
        table
    }
}

impl Report for PlaceStatus {
    fn summary(&self) -> String {
        let mut facts = self.policy.facts("place");
        for it in &self.stats.workloads {
            it.left_alone
                .iter()
                .for_each(|cause| facts.row(["warning", &format!("{} {cause}", it.cgroup)]));
        }
        facts.above(&self.table())
    }

    fn pane(&self, earlier: &Self, window: Span) -> Pane {
        let footer =
            counter_rates(self.stats.counters.each(), earlier.stats.counters.each(), window);
        self.policy.pane("place", self.table(), footer)
    }

    fn samples(&self) -> Vec<Sample> {
        let mut samples = Samples::of("place");
        self.policy.sample(&mut samples);
        samples.counters(self.stats.counters.each());
        samples.refusals("Placements that were not carried out.", &self.stats.refused);
        let placed =
            self.stats.workloads.iter().filter(|it| !it.nodes.is_empty() && !self.policy.observing);
        for it in placed.take(LABELLED) {
            let labels = [("cgroup", &*it.cgroup)];
            samples.gauge(
                "memory_bytes",
                "What a placed workload has mapped.",
                &labels,
                it.memory_bytes as f64,
            );
            samples.gauge(
                "local_bytes",
                "The part of that on its own nodes.",
                &labels,
                it.local_bytes as f64,
            );
        }
        samples.into()
    }
}
