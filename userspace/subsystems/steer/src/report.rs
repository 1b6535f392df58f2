//! Steer in `status`, `top` and the metrics. The JSON's fields are a contract.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use trimtab_policy::Span;
use trimtab_policy::steer::FULL_WEIGHT;
use trimtab_subsystem::report::{Pane, PolicyStatus, Report};
use trimtab_subsystem::samples::{Sample, Samples};
use trimtab_subsystem::text::Table;

use crate::mechanism::{BackendStats, ServiceStats, State, SteerStats};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SteerStatus {
    #[serde(flatten)]
    pub policy: PolicyStatus,
    #[serde(flatten)]
    pub stats: SteerStats,
}

fn backends(stats: &SteerStats) -> impl Iterator<Item = (&ServiceStats, &BackendStats)> {
    stats.services.iter().flat_map(|service| service.backends.iter().map(move |it| (service, it)))
}

impl SteerStatus {
    /// With the connections since an earlier reading, divided by `seconds`.
    fn table(&self, earlier: &SteerStats, title: &str, seconds: f64) -> Table {
        let mut table = Table::new(&[
            "SERVICE", "BACKEND", "ADDRESS", title, "OPEN", "QUEUED", "WEIGHT", "STATE",
        ]);
        let before: HashMap<u64, u64> =
            backends(earlier).map(|(_, it)| (it.id, it.connections)).collect();
        for (service, it) in backends(&self.stats) {
            let given = it.connections.saturating_sub(before.get(&it.id).copied().unwrap_or(0));
            table.row([
                service.name.clone(),
                it.cgroup.clone(),
                it.address.clone(),
                format!("{:.0}", given as f64 / seconds),
                it.open.to_string(),
                it.queued.to_string(),
                format!("{:.0}%", 100.0 * f64::from(it.weight) / f64::from(FULL_WEIGHT)),
                it.state.to_string(),
            ]);
        }
        table
    }
}

impl Report for SteerStatus {
    fn summary(&self) -> String {
        let mut facts = self.policy.facts("steer");
        for service in &self.stats.services {
            let fate = if service.outlives_daemon { "stays open" } else { "closes" };
            facts.row([
                format!("service {}", service.name),
                format!(
                    "{}, which {fate} if Trimtab stops; unserved: {}",
                    service.listen, service.unserved
                ),
            ]);
            service.notes.iter().for_each(|note| facts.row(["warning", note]));
        }
        facts.above(&self.table(&SteerStats::default(), "CONNECTIONS", 1.0))
    }

    fn pane(&self, earlier: &Self, window: Span) -> Pane {
        let failures = self
            .stats
            .services
            .iter()
            .filter_map(|it| Some(format!("{} {}", it.name, it.failure.as_ref()?)));
        let footer = failures.collect::<Vec<_>>().join("; ");
        self.policy.pane(
            "steer",
            self.table(&earlier.stats, "CONNECTIONS/S", window.0 as f64 / 1e9),
            footer,
        )
    }

    fn samples(&self) -> Vec<Sample> {
        let mut samples = Samples::of("steer");
        self.policy.sample(&mut samples);
        samples.refusals("Plans that were not carried out.", &self.stats.refused);
        for service in &self.stats.services {
            let labels = [("service", &*service.name)];
            let ready = service.backends.iter().filter(|it| it.state == State::Ready).count();
            let ready = if self.policy.observing { 0.0 } else { ready as f64 };
            samples.gauge("backends", "Backends that get connections.", &labels, ready);
            let help = "Connections for which there was no backend.";
            samples.counter("unserved", help, &labels, service.unserved as f64);
            // A cgroup may have several sockets, and the same labels may not come twice.
            for alike in service.backends.chunk_by(|a, b| a.cgroup == b.cgroup) {
                let labels = [labels[0], ("cgroup", &*alike[0].cgroup)];
                let sum = |of: fn(&BackendStats) -> u64| alike.iter().map(of).sum::<u64>() as f64;
                let help = "Connections that a backend was given.";
                samples.counter("connections", help, &labels, sum(|it| it.connections));
                samples.gauge("open", "Those that are open.", &labels, sum(|it| it.open));
                samples.gauge(
                    "queued",
                    "Those that it has yet to accept.",
                    &labels,
                    sum(|it| it.queued),
                );
            }
        }
        samples.into()
    }
}
