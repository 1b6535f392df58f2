//! Warm in `status`, `top` and the metrics. The JSON's fields are a contract.

use serde::{Deserialize, Serialize};
use trimtab_policy::{Bytes, Span};
use trimtab_subsystem::report::{Pane, PolicyStatus, Report, counter_rates};
use trimtab_subsystem::samples::{Sample, Samples};
use trimtab_subsystem::text::Table;

use crate::mechanism::WarmStats;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct WarmStatus {
    #[serde(flatten)]
    pub policy: PolicyStatus,
    #[serde(flatten)]
    pub stats: WarmStats,
}

impl WarmStatus {
    fn table(&self) -> Table {
        let mut table = Table::new(&["TARGET", "CALLS", "EXPECTED", "WRONG", "KNOWN", "STATE"]);
        for it in &self.stats.targets {
            table.row([
                it.cgroup.clone(),
                it.calls.to_string(),
                it.expected.to_string(),
                it.wrong.to_string(),
                format!("{:.1}", Bytes(it.known_bytes)),
                it.state.clone(),
            ]);
        }
        table
    }
}

impl Report for WarmStatus {
    fn summary(&self) -> String {
        let mut facts = self.policy.facts("warm");
        for it in &self.stats.targets {
            it.failure
                .iter()
                .for_each(|cause| facts.row(["warning", &format!("{}: {cause}", it.cgroup)]));
        }
        facts.above(&self.table())
    }

    fn pane(&self, earlier: &Self, window: Span) -> Pane {
        let footer =
            counter_rates(self.stats.counters.each(), earlier.stats.counters.each(), window);
        self.policy.pane("warm", self.table(), footer)
    }

    fn samples(&self) -> Vec<Sample> {
        let mut samples = Samples::of("warm");
        self.policy.sample(&mut samples);
        samples.counters(self.stats.counters.each());
        samples.refusals("Guesses that were not acted on, or only in part.", &self.stats.refused);
        let all = &self.stats.targets;
        let given_up = all.iter().filter(|it| it.state == "unpredictable").count();
        samples.gauge("targets", "Services that are followed.", &[], all.len() as f64);
        samples.gauge(
            "unpredictable_targets",
            "Those whose guesses are stopped.",
            &[],
            given_up as f64,
        );
        samples.into()
    }
}
