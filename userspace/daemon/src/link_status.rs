//! The link to an agent in `status`, `top` and the metrics. The JSON's fields are a contract.

use serde::{Deserialize, Serialize};
use trimtab_link::window::Standing;
use trimtab_policy::Span;
use trimtab_subsystem::report::{Counter, Pane, Report, counter_rates};
use trimtab_subsystem::samples::{Sample, Samples};
use trimtab_subsystem::text::Table;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct LinkStatus {
    pub region: String,
    #[serde(flatten)]
    pub standing: Standing,
    pub warnings: Vec<String>,
}

impl LinkStatus {
    fn headline(&self) -> String {
        match (self.standing.connected, &self.standing.last_loss) {
            (true, _) => format!("{}, with an agent", self.region),
            (false, None) => format!("{}, waiting for an agent", self.region),
            (false, Some(loss)) => {
                format!("{}, waiting for an agent; the last was lost, as {loss}", self.region)
            }
        }
    }

    fn counters(&self) -> [Counter; 7] {
        let traffic = &self.standing.traffic;
        [
            ("connections", "Times that an agent has taken the link.", self.standing.connections),
            ("steps", "Steps that an agent has answered.", traffic.steps),
            ("events", "The events in them.", traffic.events),
            ("decisions", "The decisions in the answers.", traffic.decisions),
            ("event_reads", "Bus reads made to send events.", traffic.event_reads),
            ("decision_reads", "Bus reads made to fetch answers.", traffic.decision_reads),
            ("writes", "Bus writes made to send events.", traffic.writes),
        ]
    }
}

impl Report for LinkStatus {
    fn summary(&self) -> String {
        let mut facts = Table::default();
        facts.row(["link", &self.headline()]);
        self.warnings.iter().for_each(|warning| facts.row(["warning", warning]));
        facts.to_string()
    }

    fn pane(&self, earlier: &Self, window: Span) -> Pane {
        let footer = counter_rates(self.counters(), earlier.counters(), window);
        Pane { title: format!("link: {}", self.headline()), table: Table::default(), footer }
    }

    fn samples(&self) -> Vec<Sample> {
        let mut samples = Samples::of("link");
        samples.flag("connected", "Whether an agent has the link.", self.standing.connected);
        samples.counters(self.counters());
        samples.into()
    }
}
