//! A policy on an agent, with the host's own copy to fall back on.
//!
//! A request is an optional [`Opening`], the step and its events. The answer is an [`Answer`].
//!
//! Before each briefing, an engine states its schema in an opening for the subsystem
//! [`GREETING`], and the answer has the agent's. An agent of version 1 says that it has no such
//! subsystem, and a host of version 1 never asks.

use std::cell::RefCell;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use trimtab_link::Step;
use trimtab_link::codec::{self, Codec};
use trimtab_link::window::{Lost, Relay, Session};
use trimtab_policy::{Decisions, Subsystem};

use crate::recording::Header;
use crate::{Driver, Fault};

/// An agent that is alive and takes longer than this over a step loses the link.
const PATIENCE: Duration = Duration::from_secs(2);
/// So does one whose policy has to be briefed again this often running, each time within a few steps.
const STRIKES: u32 = 2;
const FEW_STEPS: u64 = 3;
const LONGEST_CAUSE: usize = 300;
const NONSENSE: &str = "its answer makes no sense";

/// What stands for the subsystem in a greeting, whose `policy` is the real one and whose `params` are the schema.
pub const GREETING: &str = "?";

/// Which policy to run. It comes with each briefing.
pub type Opening = Header;

/// Why an agent has no decisions.
#[derive(Debug, Serialize, Deserialize)]
pub enum Failure {
    /// It has no such policy, or that does not take the parameters.
    Unable(String),
    /// See [`Fault`].
    Fault(String),
}

/// What an agent says to a step.
pub type Answer<D> = Result<D, Failure>;

/// `None` unless the bytes are exactly one answer, from an agent of this release.
pub fn decode<S: Subsystem>(bytes: &[u8]) -> Option<Answer<Decisions<S>>> {
    whole(bytes, |bytes| Codec::default().take_answer(bytes))
}

fn whole<T>(
    mut bytes: &[u8],
    take: impl FnOnce(&mut &[u8]) -> Option<Answer<T>>,
) -> Option<Answer<T>> {
    let answer = take(&mut bytes).filter(|_| bytes.is_empty())?;
    Some(answer.map_err(|failure| match failure {
        Failure::Unable(cause) => Failure::Unable(short(&cause)),
        Failure::Fault(cause) => Failure::Fault(short(&cause)),
    }))
}

fn short(cause: &str) -> String {
    cause.chars().take(LONGEST_CAUSE).collect()
}

#[derive(Default)]
struct Place {
    session: Option<Arc<Session>>,
    refusal: Option<String>,
}

/// Says from any thread where an [`Offloaded`] policy is running.
#[derive(Clone, Default)]
pub struct Whereabouts(Arc<Mutex<Place>>);

impl Whereabouts {
    fn lock(&self) -> std::sync::MutexGuard<'_, Place> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether it is on an agent that still has the link.
    pub fn is_remote(&self) -> bool {
        self.lock().session.as_ref().is_some_and(|session| session.is_open())
    }

    /// Whether it was last briefed on an agent that has since lost the link.
    pub fn is_stranded(&self) -> bool {
        self.lock().session.as_ref().is_some_and(|session| !session.is_open())
    }

    /// Why the agent would not run it, if it would not.
    pub fn refusal(&self) -> Option<String> {
        self.lock().refusal.clone()
    }
}

/// Each briefing goes to the agent if there is one, and otherwise to the host's own engine.
pub struct Offloaded<S: Subsystem> {
    local: Box<dyn Driver<S>>,
    relay: Arc<Relay>,
    channel: (usize, u64),
    bulk: bool,
    opening: Opening,
    session: Option<Arc<Session>>,
    /// For the agent of that session.
    codec: Codec<S>,
    whereabouts: Whereabouts,
    /// Since the last briefing.
    steps: u64,
    strikes: u32,
}

impl<S: Subsystem> Offloaded<S> {
    /// Takes the channel from whichever engine had it. With `bulk`, its steps never delay others'.
    pub fn new(
        local: Box<dyn Driver<S>>,
        relay: Arc<Relay>,
        channel: usize,
        bulk: bool,
        opening: Opening,
    ) -> Self {
        Self {
            local,
            channel: relay.claim(channel),
            relay,
            bulk,
            opening,
            session: None,
            codec: Codec::default(),
            whereabouts: Whereabouts::default(),
            steps: 0,
            strikes: 0,
        }
    }

    /// See [`Whereabouts`].
    pub fn whereabouts(&self) -> Whereabouts {
        self.whereabouts.clone()
    }

    fn greet(&self, session: &Session) -> Result<Answer<Codec<S>>, Lost> {
        let (subsystem, policy) = (GREETING.to_owned(), S::NAME.to_owned());
        let greeting = Opening { subsystem, policy, params: codec::schema::<S>().to_string() };
        let fill = |buffer: &mut Vec<u8>| codec::put(&Some(greeting), buffer);
        let take = |bytes: &[u8]| whole::<String>(bytes, codec::take);
        let answer = session.exchange(self.channel, self.bulk, PATIENCE, fill, take)?;
        let schema = answer.ok_or_else(|| session.distrust(NONSENSE))?.ok();
        Ok(Codec::new(schema.as_deref()).map_err(|it| Failure::Unable(short(&it.to_string()))))
    }

    fn ask(
        &mut self,
        session: &Session,
        step: Step,
        events: &[S::Event],
    ) -> Result<Answer<Decisions<S>>, Lost> {
        if step.briefing.is_some() {
            match self.greet(session)? {
                Ok(codec) => self.codec = codec,
                Err(failure) => return Ok(Err(failure)),
            }
        }
        let (head, codec) =
            ((step.briefing.map(|_| &self.opening), step), RefCell::new(&mut self.codec));
        let fill = |buffer: &mut Vec<u8>| {
            codec::put(&head, buffer);
            codec.borrow_mut().put_events(events, buffer);
        };
        let take = |bytes: &[u8]| whole(bytes, |bytes| codec.borrow_mut().take_answer(bytes));
        let answer = session.exchange(self.channel, self.bulk, PATIENCE, fill, take)?;
        let answer = answer.ok_or_else(|| session.distrust(NONSENSE))?;
        session.count(events.len(), answer.as_ref().map_or(0, |decisions| decisions.items().len()));
        Ok(answer)
    }
}

impl<S: Subsystem> Driver<S> for Offloaded<S> {
    fn step(
        &mut self,
        step: Step,
        events: &[S::Event],
        out: &mut Decisions<S>,
    ) -> Result<(), Fault> {
        let briefing = step.briefing.is_some();
        self.steps += 1;
        if briefing {
            let failed = self
                .session
                .as_ref()
                .filter(|session| session.is_open() && self.steps <= FEW_STEPS + 1);
            self.strikes = if failed.is_some() { self.strikes + 1 } else { 0 };
            if let Some(session) = failed.filter(|_| self.strikes >= STRIKES) {
                session.distrust("its decisions keep being useless or late");
            }
            self.steps = 0;
            self.session = self.relay.session();
            *self.whereabouts.lock() = Place::default();
        }
        let Some(session) = self.session.clone() else { return self.local.step(step, events, out) };
        match self.ask(&session, step, events) {
            Ok(Ok(decisions)) => {
                *out = decisions;
                if briefing {
                    self.whereabouts.lock().session = Some(session);
                }
                return Ok(());
            }
            Ok(Err(Failure::Unable(cause) | Failure::Fault(cause))) if briefing => {
                self.whereabouts.lock().refusal = Some(cause)
            }
            Err(Lost::Agent(_)) if briefing => {}
            Ok(Err(Failure::Unable(cause) | Failure::Fault(cause))) => return Err(Fault(cause)),
            Err(lost) => return Err(Fault(lost.to_string())),
        }
        self.session = None;
        self.local.step(step, events, out)
    }
}
