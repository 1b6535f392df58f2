//! The cards in `status`, `top` and the metrics. The JSON's fields are a contract.

use serde::{Deserialize, Serialize};
use trimtab_link::window::Tally;
use trimtab_policy::Span;
use trimtab_subsystem::report::{Pane, Report};
use trimtab_subsystem::samples::{Sample, Samples};
use trimtab_subsystem::text::Table;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ServiceStatus {
    pub kind: String,
    pub name: String,
    pub state: String,
    pub failure: Option<String>,
    #[serde(flatten)]
    pub streams: Tally,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct CardStatus {
    pub name: String,
    pub connected: bool,
    pub last_loss: Option<String>,
    pub services: Vec<ServiceStatus>,
}

/// Every card's.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct CardsStatus(pub(crate) Vec<CardStatus>);

impl CardsStatus {
    /// What should be in force and is not.
    pub fn failures(&self) -> Vec<String> {
        let away = self.0.iter().filter(|card| !card.connected).map(|card| {
            let loss =
                card.last_loss.as_ref().map(|loss| format!("; the last was lost, as {loss}"));
            format!("the card {} has no agent{}", card.name, loss.unwrap_or_default())
        });
        let failed = self.services().filter_map(|(card, it)| {
            Some(format!("the card {card}: {} {}: {}", it.kind, it.name, it.failure.as_ref()?))
        });
        away.chain(failed).collect()
    }

    fn services(&self) -> impl Iterator<Item = (&str, &ServiceStatus)> {
        self.0.iter().flat_map(|card| card.services.iter().map(|it| (&*card.name, it)))
    }

    /// With the bytes since an earlier reading, divided by `seconds`.
    fn table(&self, earlier: &Self, [sent, received]: [&str; 2], seconds: f64) -> Table {
        let mut table = Table::new(&["CARD", "SERVICE", "STREAMS", sent, received, "STATE"]);
        for (card, it) in self.services() {
            let mut others =
                earlier.services().filter(|other| other.0 == card).map(|other| other.1);
            let before = others.find(|other| (&other.kind, &other.name) == (&it.kind, &it.name));
            let before = before.map(|it| it.streams).unwrap_or_default();
            let mib = |now: u64, before| {
                format!("{:.1}", now.saturating_sub(before) as f64 / f64::from(1 << 20) / seconds)
            };
            table.row([
                card.to_owned(),
                format!("{} {}", it.kind, it.name),
                it.streams.open.to_string(),
                mib(it.streams.sent_bytes, before.sent_bytes),
                mib(it.streams.received_bytes, before.received_bytes),
                it.state.clone(),
            ]);
        }
        table
    }
}

impl Report for CardsStatus {
    fn summary(&self) -> String {
        self.table(&Self::default(), ["MiB SENT", "MiB RECEIVED"], 1.0).to_string()
    }

    fn pane(&self, earlier: &Self, window: Span) -> Pane {
        Pane {
            title: "cards".to_owned(),
            table: self.table(earlier, ["SENT MiB/S", "RECEIVED MiB/S"], window.0 as f64 / 1e9),
            footer: self.failures().join("; "),
        }
    }

    fn samples(&self) -> Vec<Sample> {
        let mut samples = Samples::of("card");
        for card in &self.0 {
            let (help, connected) = ("Whether a card has an agent.", u8::from(card.connected));
            samples.gauge("connected", help, &[("card", &card.name)], connected.into());
        }
        for (card, it) in self.services() {
            let (labels, tally) =
                ([("card", card), ("kind", &it.kind), ("name", &it.name)], it.streams);
            let ready = u8::from(it.state == "ready");
            samples.gauge("ready", "Whether a service works.", &labels, ready.into());
            samples.gauge("open_streams", "Its streams that are open.", &labels, tally.open as f64);
            for (name, help, count) in [
                ("streams", "All that have been.", tally.opened),
                ("broken_streams", "Those that were refused, or ended in an error.", tally.broken),
                ("sent_bytes", "What they have carried to the card.", tally.sent_bytes),
                ("received_bytes", "What they have carried from it.", tally.received_bytes),
            ] {
                samples.counter(name, help, &labels, count as f64);
            }
        }
        samples.into()
    }
}
