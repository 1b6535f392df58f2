//! The link to an agent, and which policies run there.

use std::sync::Arc;

use anyhow::{Context, Result};
use trimtab_engine::Driver;
use trimtab_engine::remote::{Offloaded, Whereabouts};
use trimtab_link::window::{Relay, Spec, Standing};
use trimtab_machinery::local_agent;
use trimtab_policy::Subsystem;
use trimtab_subsystem::choice::Choice;
use trimtab_subsystem::report::EngineKind;
use trimtab_subsystem::text::plain;

use crate::link_config::Config;
use crate::link_status::LinkStatus;
use crate::status::Status;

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
        local_agent::expect_at(self.config().and_then(|config| config.region.file()));
        self.0.iter().for_each(|(_, relay)| relay.invite());
    }

    pub fn relay(&self) -> Option<(Spec, Arc<Relay>)> {
        self.0.as_ref().map(|(config, relay)| (config.region.clone(), Arc::clone(relay)))
    }

    pub fn config(&self) -> Option<&Config> {
        self.0.as_ref().map(|(config, _)| config)
    }

    /// Has a policy run on the agent whenever there is one. A policy's own program stays on the host.
    pub fn place<S: Subsystem>(
        &self,
        local: Box<dyn Driver<S>>,
        choice: &Choice,
        channel: usize,
        bulk: bool,
    ) -> (Box<dyn Driver<S>>, Placement) {
        let Some((_, relay)) = self.0.as_ref().filter(|_| !choice.is_program()) else {
            return (local, Placement::default());
        };
        let driver =
            Offloaded::new(local, Arc::clone(relay), channel, bulk, choice.header(S::NAME));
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
        status.add_link(LinkStatus {
            region: config.region.to_string(),
            standing,
            warnings: local_agent::warnings(),
        });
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
            (status.link_mut(), self.0.as_ref().and_then(Whereabouts::refusal))
        {
            link.warnings.push(format!(
                "{policy} runs on the host, because the agent says that {}",
                plain(&refusal)
            ));
        }
    }
}
