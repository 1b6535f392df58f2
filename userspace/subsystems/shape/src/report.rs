//! Shaping in `status`, `top` and the metrics. The JSON's fields are a contract.

use crate::mechanism::{ResourceStats, ShapeStats};
use serde::{Deserialize, Serialize};
use trimtab_policy::Span;

use trimtab_subsystem::report::{Pane, PolicyStatus, Report};
use trimtab_subsystem::samples::{Sample, Samples};
use trimtab_subsystem::text::{Table, rough};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ShapeStatus {
    #[serde(flatten)]
    pub policy: PolicyStatus,
    #[serde(flatten)]
    pub stats: ShapeStats,
}

fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

/// A variant as the JSON spells it.
fn word(variant: impl Serialize) -> String {
    serde_json::to_value(variant).unwrap_or_default().as_str().unwrap_or_default().replace('_', " ")
}

fn load(resource: &ResourceStats) -> String {
    let [promised, used, unshaped] =
        [resource.promised_share, resource.used_share, resource.unshaped_share].map(percent);
    format!("{promised} promised, {used} used, {unshaped} by traffic that is not shaped")
}

impl ShapeStatus {
    fn table(&self) -> Table {
        let mut table = Table::new(&[
            "FLOW", "RESOURCE", "CLASS", "ACHIEVED", "PROMISED", "USED", "ALLOWED", "P99", "STATE",
        ]);
        for resource in &self.stats.resources {
            for flow in &resource.flows {
                let names = [flow.name.clone(), resource.name.clone(), word(flow.class)];
                let is_in_force = flow.enforced || self.policy.observing;
                let state = if is_in_force { word(flow.reason) } else { "not enforced".to_owned() };
                let p99 = flow.latency_p99_ns.map_or("-".to_owned(), |ns| rough(Span(ns)));
                let shares = [percent(flow.used_share), percent(flow.allowed_share), p99, state];
                table.row(
                    names
                        .into_iter()
                        .chain(flow.against_promise(resource.is_interface))
                        .chain(shares),
                );
            }
        }
        table
    }
}

impl Report for ShapeStatus {
    fn summary(&self) -> String {
        let mut facts = self.policy.facts("shape");
        for resource in &self.stats.resources {
            facts.row([&resource.name, &load(resource)]);
            for flow in &resource.flows {
                flow.notes
                    .iter()
                    .for_each(|note| facts.row(["warning", &format!("{}: {note}", flow.name)]));
            }
        }
        format!("{facts}\n{}", self.table())
    }

    fn pane(&self, _earlier: &Self, _window: Span) -> Pane {
        let loads = self
            .stats
            .resources
            .iter()
            .map(|it| format!("{} {} used", it.name, percent(it.used_share)));
        let footer = trimtab_subsystem::text::plain(&loads.collect::<Vec<_>>().join(", "));
        self.policy.pane("shape", self.table(), footer)
    }

    fn samples(&self) -> Vec<Sample> {
        let (mut samples, stats) = (Samples::of("shape"), &self.stats);
        self.policy.sample(&mut samples);
        samples.flag(
            "halted",
            "Whether nothing is shaped, for want of a journal.",
            stats.halted.is_some(),
        );
        samples.counters([("writes", "Writes of io.max.", stats.writes)]);
        samples.refusals("Decisions that were not carried out as they stood.", &stats.refused);
        for resource in &stats.resources {
            for (kind, share) in [
                ("promised", resource.promised_share),
                ("used", resource.used_share),
                ("unshaped", resource.unshaped_share),
            ] {
                let labels = [("resource", &*resource.name), ("kind", kind)];
                samples.gauge("capacity_ratio", "Parts of a resource's capacity.", &labels, share);
            }
            for flow in &resource.flows {
                let name = ("flow", &*flow.name);
                for (metric, help, achieved, promised) in [
                    (
                        "iops",
                        "Requests or packets a second.",
                        flow.achieved_iops,
                        flow.promised_iops,
                    ),
                    ("bytes_per_second", "Bytes a second.", flow.achieved_rate, flow.promised_rate),
                ] {
                    samples.gauge(metric, help, &[name, ("kind", "achieved")], achieved);
                    promised.into_iter().for_each(|it| {
                        samples.gauge(metric, help, &[name, ("kind", "promised")], it as f64)
                    });
                }
                samples.gauge(
                    "enforced",
                    "Whether its limit is in force.",
                    &[name],
                    u8::from(flow.enforced).into(),
                );
                let help = "How long its requests take, or its TCP round trips.";
                samples.waits("latency_seconds", help, &[name], &flow.latencies, flow.latency_ns);
                samples.counter(
                    "violations",
                    "Times that it was waiting and short of its rate.",
                    &[name],
                    flow.violations as f64,
                );
                samples.counter(
                    "dropped",
                    "Packets that were too far ahead of its rate.",
                    &[name],
                    flow.dropped as f64,
                );
            }
        }
        samples.into()
    }
}
