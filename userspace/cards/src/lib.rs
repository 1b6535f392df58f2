//! Serves the host's folders, ports and workers to cards, over the streams of their links.

mod config;
mod desk;
mod export;
mod report;
mod server;

use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use nix::unistd::User;
use trimtab_link::window::{Relay, Spec};
use trimtab_machinery::lock;
use trimtab_policy::Span;

use config::Service;
pub use config::{Config, Written, check};
use desk::{Clerk, Desk};
use report::CardStatus;
pub use report::CardsStatus;
pub use server::serve as serve_export;

/// For a card that is not the link's. It runs no policy, so nothing waits for it.
const TIMEOUT: Span = Span::secs(2);

fn find_user(user: &str) -> Result<User> {
    let found =
        user.parse::<u32>().map_or_else(|_| User::from_name(user), |id| User::from_uid(id.into()));
    found.ok().flatten().with_context(|| format!("this host has no user `{user}`"))
}

#[derive(Clone)]
struct Card {
    region: Spec,
    relay: Arc<Relay>,
    desk: Arc<Mutex<Desk>>,
}

/// A config that has been checked against this host, with each card's region open.
pub struct Prepared(Vec<(Config, Card)>);

/// The daemon's cards. Dropping it ends their streams.
pub struct Cards {
    /// It stays, since a session's streams can be started only once.
    link: Option<Card>,
    cards: Vec<(Config, Card)>,
    changed: Arc<dyn Fn() + Send + Sync>,
}

impl Cards {
    /// With the daemon's link, if it has one. `changed` is to have [`Self::follow`] called.
    pub fn new(
        link: Option<(Spec, Arc<Relay>)>,
        changed: impl Fn() + Send + Sync + 'static,
    ) -> Self {
        let link = link.map(|(region, relay)| Card { region, relay, desk: Arc::default() });
        Self { link, cards: Vec::new(), changed: Arc::new(changed) }
    }

    fn find_or_open(&self, config: &Config) -> Result<Card> {
        let Some(region) = &config.region else {
            return self.link.clone().context("give it a `region`, or add a [link] section");
        };
        let mut known = self.link.iter().chain(self.cards.iter().map(|it| &it.1));
        if let Some(card) = known.find(|it| it.region.is_same_as(region)) {
            return Ok(card.clone());
        }
        let changed = Arc::clone(&self.changed);
        let relay = Arc::new(Relay::start(region.open()?, TIMEOUT.into(), move |_| changed())?);
        Ok(Card { region: region.clone(), relay, desk: Arc::default() })
    }

    fn check(&self, config: &Config, earlier: &[(Config, Card)]) -> Result<Card> {
        for service in config.services() {
            let checked = match &service {
                Service::Export(export) => export::require(export),
                Service::Calls(calls) => find_user(&calls.user).map(drop),
                _ => Ok(()),
            };
            let (kind, name) = service.label();
            checked.with_context(|| format!("{kind} {name}"))?;
        }
        let region = config.region.as_ref().or(self.link.as_ref().map(|it| &it.region));
        let is_shared =
            earlier.iter().any(|it| region.is_some_and(|ours| it.1.region.is_same_as(ours)));
        ensure!(!is_shared, "another card has the same region");
        self.find_or_open(config)
    }

    /// Checks a config against this host, and changes nothing that is served.
    pub fn prepare(&self, configs: &[Config]) -> Result<Prepared> {
        let mut cards = Vec::new();
        for config in configs {
            let card =
                self.check(config, &cards).with_context(|| format!("card {}", config.name))?;
            cards.push((config.clone(), card));
        }
        Ok(Prepared(cards))
    }

    /// A service that stays as it is keeps its streams.
    pub fn apply(&mut self, Prepared(cards): Prepared) {
        // All go before any comes, since a socket's name may move from one card to another.
        for (_, old) in &self.cards {
            match cards.iter().find(|it| Arc::ptr_eq(&it.1.desk, &old.desk)) {
                Some((config, _)) => lock(&old.desk).keep_only(&config.name, &config.services()),
                None => lock(&old.desk).keep_only("", &[]),
            }
        }
        for (config, card) in &cards {
            let mut desk = lock(&card.desk);
            desk.card.clone_from(&config.name);
            desk.offer(config.services());
            if self.link.as_ref().is_none_or(|link| !Arc::ptr_eq(&link.desk, &card.desk)) {
                card.relay.invite();
            }
        }
        self.cards = cards;
        self.follow();
    }

    /// Makes its offers to each agent that has come.
    pub fn follow(&self) {
        for (config, Card { relay, desk, .. }) in &self.cards {
            let is_wanted = |desk: &Desk| !desk.is_attached() && !desk.is_empty();
            let Some(session) = relay.session().filter(|_| is_wanted(&lock(desk))) else {
                continue;
            };
            match session.streams(|| Clerk(Arc::clone(desk))) {
                Ok(streams) => lock(desk).attach(streams),
                Err(cause) => {
                    tracing::warn!("card {}: cannot start its streams: {cause}", config.name)
                }
            }
        }
    }

    /// The config in force.
    pub fn config(&self) -> Vec<&Config> {
        self.cards.iter().map(|it| &it.0).collect()
    }

    /// `None` if there are no cards.
    pub fn status(&self) -> Option<CardsStatus> {
        let describe = |(config, card): &(Config, Card)| {
            let standing = card.relay.standing();
            CardStatus {
                name: config.name.clone(),
                connected: standing.connected,
                last_loss: standing.refusal.or(standing.last_loss),
                services: lock(&card.desk).status(),
            }
        };
        (!self.cards.is_empty()).then(|| CardsStatus(self.cards.iter().map(describe).collect()))
    }
}

impl Drop for Cards {
    fn drop(&mut self) {
        self.apply(Prepared(Vec::new()));
    }
}
