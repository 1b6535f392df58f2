//! The link to an agent, in the daemon and the commands.

use std::sync::Arc;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use toml::Spanned;
use trimtab_engine::Driver;
use trimtab_engine::remote::{Offloaded, Whereabouts};
use trimtab_host::sched::MAX_ENCLAVES;
use trimtab_link::window::{Relay, Spec, Standing};
use trimtab_policy::{Span, Subsystem};

use crate::choice::Choice;
use crate::config::{Mistake, within};
use crate::metrics::{Sample, Samples};
use crate::status::{Counter, EngineKind, Pane, Report, Status, counter_rates};
use crate::text::{Table, plain};

const TIMEOUT: Span = Span::millis(500);

/// The `[link]` section.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Config {
    region: Spec,
    timeout: Span,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [link] section")]
pub struct Written {
    region: Spec,
    timeout: Option<Spanned<Span>>,
}

impl Written {
    pub fn check(self) -> Result<Config, Mistake> {
        Ok(Config {
            region: self.region,
            timeout: within(self.timeout, Span::millis(100)..=Span::secs(60))?.unwrap_or(TIMEOUT),
        })
    }
}

impl Config {
    /// With the region that a flag names.
    pub fn overridden(config: Option<Self>, region: &Spec) -> Self {
        Self { region: region.clone(), timeout: config.map_or(TIMEOUT, |config| config.timeout) }
    }
}

/// An engine's place on the link.
#[derive(Clone, Copy)]
pub enum Channel {
    Enclave(usize),
    Limits,
    Memtier,
    Wake,
    Shape,
}

/// The daemon's link, or its lack of one.
#[derive(Clone, Default)]
pub struct Offload(Option<(Config, Arc<Relay>)>);

impl Offload {
    /// `changed` is called when an agent comes or goes.
    pub fn open(config: Option<&Config>, changed: impl Fn() + Send + 'static) -> Result<Self> {
        let Some(config) = config else { return Ok(Self(None)) };
        let announce = move |standing: &Standing| {
            match (&standing.refusal, &standing.last_loss) {
                _ if standing.connected => tracing::info!("link: an agent takes over"),
                (Some(refusal), _) => tracing::error!("link: {refusal}"),
                (None, Some(loss)) => tracing::warn!(
                    "link: the agent is lost, as {loss}; the host's own engines take over"
                ),
                (None, None) => {}
            }
            changed();
        };
        let relay = Relay::start(config.region.open()?, config.timeout.into(), announce)
            .context("cannot start the relay")?;
        Ok(Self(Some((config.clone(), Arc::new(relay)))))
    }

    /// Once the subsystems have started on the host, so that no agent can keep them from it.
    pub fn invite(&self) {
        self.0.iter().for_each(|(_, relay)| relay.invite());
    }

    pub fn config(&self) -> Option<&Config> {
        self.0.as_ref().map(|(config, _)| config)
    }

    /// Has a policy run on the agent whenever there is one. A policy's own program stays on the host.
    pub fn place<S: Subsystem>(
        &self,
        local: Box<dyn Driver<S>>,
        choice: &Choice,
        channel: Channel,
    ) -> (Box<dyn Driver<S>>, Placement) {
        let Some((_, relay)) = self.0.as_ref().filter(|_| !choice.is_program()) else {
            return (local, Placement::default());
        };
        let (number, bulk) = match channel {
            Channel::Enclave(index) => (index, false),
            Channel::Limits => (MAX_ENCLAVES, true),
            Channel::Memtier => (MAX_ENCLAVES + 1, true),
            Channel::Wake => (MAX_ENCLAVES + 2, true),
            Channel::Shape => (MAX_ENCLAVES + 3, true),
        };
        let driver = Offloaded::new(local, Arc::clone(relay), number, bulk, choice.header(S::NAME));
        let placement = Placement(Some(driver.whereabouts()));
        (Box::new(driver), placement)
    }

    /// Whether a policy should start anew, to move to an agent or away from one that is lost.
    pub fn is_misplaced(&self, placement: &Placement) -> bool {
        let (Some((_, relay)), Some(whereabouts)) = (&self.0, &placement.0) else { return false };
        !whereabouts.is_remote() && (relay.session().is_some() || whereabouts.is_stranded())
    }

    pub fn report(&self, status: &mut Status) {
        let Some((config, relay)) = &self.0 else { return };
        let standing = relay.standing();
        status.failures.extend(standing.refusal.clone());
        status.link =
            Some(LinkStatus { region: config.region.to_string(), standing, warnings: Vec::new() });
    }
}

/// Where one policy runs.
#[derive(Default)]
pub struct Placement(Option<Whereabouts>);

impl Placement {
    pub fn engine(&self) -> EngineKind {
        if self.0.as_ref().is_some_and(Whereabouts::is_remote) {
            EngineKind::Remote
        } else {
            EngineKind::Local
        }
    }

    pub fn report(&self, policy: &str, status: &mut Status) {
        if let (Some(link), Some(refusal)) =
            (&mut status.link, self.0.as_ref().and_then(Whereabouts::refusal))
        {
            link.warnings.push(format!(
                "{policy} runs on the host, because the agent says that {}",
                plain(&refusal)
            ));
        }
    }
}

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

    fn pane(&self, earlier: &Status, window: Span) -> Pane {
        let footer = counter_rates(
            self.counters(),
            earlier.link.as_ref().unwrap_or(self).counters(),
            window,
        );
        Pane { title: format!("link: {}", self.headline()), table: Table::default(), footer }
    }

    fn samples(&self) -> Vec<Sample> {
        let mut samples = Samples::of("link");
        samples.flag("connected", "Whether an agent has the link.", self.standing.connected);
        samples.counters(self.counters());
        samples.into()
    }
}
