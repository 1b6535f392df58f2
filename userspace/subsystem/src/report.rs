//! A subsystem's state, in each form that it is shown in. The JSON's fields are a contract.

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use trimtab_policy::{Span, Value};

use crate::samples::{Sample, Samples};
use crate::text::Table;

/// Who decides.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum EngineKind {
    /// A policy on this host, in the daemon or in a process of its own.
    Local,
    /// A policy on an agent.
    Remote,
    /// No policy.
    #[default]
    Fallback,
}

/// The policy that has a seat.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PolicyStatus {
    /// Its name.
    pub policy: String,
    /// The path of its program, if it is one.
    pub program: Option<String>,
    /// Its parameters.
    pub params: trimtab_policy::Table,
    /// Where it runs.
    pub engine: EngineKind,
    /// How often the host has covered for it.
    pub fallbacks: u64,
    /// Why it last did.
    pub last_fallback: Option<String>,
    /// Its decisions are not carried out.
    pub observing: bool,
}

impl PolicyStatus {
    /// One line for people.
    pub fn headline(&self) -> String {
        let program = self.program.as_ref().map_or(String::new(), |path| format!(" ({path})"));
        let cause = self.last_fallback.as_ref().filter(|_| self.engine == EngineKind::Fallback);
        let fallback = cause
            .map_or(String::new(), |cause| format!(", with the host covering for it: {cause}"));
        let observing = if self.observing { ", observing only" } else { "" };
        let remote = if self.engine == EngineKind::Remote { ", on the agent" } else { "" };
        format!("{}{program}{remote}{observing}{fallback}", self.policy)
    }

    /// The first rows of a subsystem's summary.
    pub fn facts(&self, subsystem: &str) -> Table {
        let mut facts = Table::default();
        facts.row([subsystem, &self.headline()]);
        facts.fact("parameters", &settings(&self.params));
        facts
    }

    /// A subsystem's box in `trimtab top`.
    pub fn pane(&self, subsystem: &str, table: Table, footer: String) -> Pane {
        Pane { title: format!("{subsystem}: {}", self.headline()), table, footer }
    }

    /// Adds the metrics that every policy has.
    pub fn sample(&self, samples: &mut Samples) {
        samples.gauge("policy", "The policy.", &[("policy", &self.policy)], 1.0);
        let covering = self.engine == EngineKind::Fallback;
        samples.flag("fallback_active", "Whether the host is covering for the policy.", covering);
        samples.counters([(
            "fallbacks",
            "Times that the host covered for the policy.",
            self.fallbacks,
        )]);
    }
}

/// A policy's parameters as a swap takes them, but for lists of tables.
pub fn settings(params: &trimtab_policy::Table) -> String {
    let word = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let each = params.iter().filter_map(|(key, value)| match value {
        Value::Array(all) if all.is_empty() || all[0].is_table() => None,
        Value::Array(all) => {
            Some(format!("{key}={}", all.iter().map(word).collect::<Vec<_>>().join(",")))
        }
        _ => Some(format!("{key}={}", word(value))),
    });
    each.collect::<Vec<_>>().join(" ")
}

/// A cgroup's id, what of it has changed, and the new value.
pub type Gauge = (u64, &'static str, f64);

/// As in `cpu.stat`: periods, those in which a cgroup ran out of quota, and the nanoseconds that it was out.
pub type Throttling = [u64; 3];

/// The failure of a subsystem that has a cause to be halted.
pub fn halted(subsystem: &str, cause: Option<&str>) -> Option<String> {
    cause.map(|cause| format!("{subsystem} is halted: {cause}"))
}

/// Its name, help and value.
pub type Counter = (&'static str, &'static str, u64);

/// The rates of the counters that have moved, for a pane's footer.
pub fn counter_rates(
    now: impl IntoIterator<Item = Counter>,
    before: impl IntoIterator<Item = Counter>,
    window: Span,
) -> String {
    let moved = now.into_iter().zip(before).filter(|(now, before)| now.2 > before.2);
    let rate = |((name, _, now), (.., before)): (Counter, Counter)| {
        format!("{} {:.0}/s", name.replace('_', " "), (now - before) as f64 * 1e9 / window.0 as f64)
    };
    moved.map(rate).collect::<Vec<_>>().join(", ")
}

/// One box of `trimtab top`.
#[derive(Serialize)]
pub struct Pane {
    /// On its top edge.
    pub title: String,
    /// Inside it.
    pub table: Table,
    /// On its bottom edge.
    pub footer: String,
}

/// One subsystem's part of the daemon's status.
pub trait Report: Serialize + DeserializeOwned + Send + 'static {
    /// For `trimtab status`.
    fn summary(&self) -> String;
    /// For `trimtab top`, with rates since an earlier reading.
    fn pane(&self, earlier: &Self, window: Span) -> Pane;
    /// For Prometheus.
    fn samples(&self) -> Vec<Sample>;
}
