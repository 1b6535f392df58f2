//! The daemon's state, which `status`, `top` and the metrics all draw from.

use serde::{Deserialize, Serialize};
use trimtab_policy::Span;

use crate::metrics::Sample;
use crate::sched::SchedStatus;
use crate::text::Table;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    pub version: String,
    pub pid: u32,
    /// Empty when every subsystem that should run does.
    pub failures: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sched: Option<SchedStatus>,
}

impl Status {
    /// The subsystems that are on.
    pub fn reports(&self) -> Vec<&dyn Report> {
        self.sched.iter().map(|sched| sched as &dyn Report).collect()
    }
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
