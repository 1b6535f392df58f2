//! The daemon's state, which `status`, `top` and the metrics all draw from.

use serde::{Deserialize, Serialize};
use trimtab_policy::Span;

use crate::limits::LimitsStatus;
use crate::memtier::MemtierStatus;
use crate::metrics::{Sample, Samples};
use crate::offload::LinkStatus;
use crate::sched::SchedStatus;
use crate::shape::ShapeStatus;
use crate::text::Table;
use crate::wake::WakeStatus;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    pub version: String,
    pub pid: u32,
    /// Empty when every subsystem that should run does.
    pub failures: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sched: Option<SchedStatus>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limits: Option<LimitsStatus>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memtier: Option<MemtierStatus>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wake: Option<WakeStatus>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shape: Option<ShapeStatus>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub link: Option<LinkStatus>,
}

impl Status {
    /// The subsystems that are on.
    pub fn reports(&self) -> Vec<&dyn Report> {
        let sched = self.sched.as_ref().map(|status| status as &dyn Report);
        let limits = self.limits.as_ref().map(|status| status as &dyn Report);
        let memtier = self.memtier.as_ref().map(|status| status as &dyn Report);
        let link = self.link.as_ref().map(|status| status as &dyn Report);
        let wake = self.wake.as_ref().map(|status| status as &dyn Report);
        let shape = self.shape.as_ref().map(|status| status as &dyn Report);
        [link, sched, limits, memtier, wake, shape].into_iter().flatten().collect()
    }

    /// Fails the status if a subsystem has a cause to be halted.
    pub fn note_halt(&mut self, subsystem: &str, cause: Option<&str>) {
        self.failures.extend(cause.map(|cause| format!("{subsystem} is halted: {cause}")));
    }
}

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

/// The policy of a subsystem that has one.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PolicyStatus {
    pub policy: String,
    pub program: Option<String>,
    pub params: trimtab_policy::Table,
    pub engine: EngineKind,
    pub fallbacks: u64,
    pub last_fallback: Option<String>,
    pub observing: bool,
}

impl PolicyStatus {
    pub fn headline(&self) -> String {
        let program = self.program.as_ref().map_or(String::new(), |path| format!(" ({path})"));
        let cause = self.last_fallback.as_ref().filter(|_| self.engine == EngineKind::Fallback);
        let fallback = cause
            .map_or(String::new(), |cause| format!(", with the host covering for it: {cause}"));
        let observing = if self.observing { ", observing only" } else { "" };
        let remote = if self.engine == EngineKind::Remote { ", on the agent" } else { "" };
        format!("{}{program}{remote}{observing}{fallback}", self.policy)
    }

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
    pub title: String,
    pub table: Table,
    pub footer: String,
}

/// One subsystem's state, in each form that it is shown in.
pub trait Report {
    /// For `trimtab status`.
    fn summary(&self) -> String;
    /// For `trimtab top`, with rates since an earlier reading.
    fn pane(&self, earlier: &Status, window: Span) -> Pane;
    /// For Prometheus.
    fn samples(&self) -> Vec<Sample>;
}
