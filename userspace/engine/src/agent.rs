//! The engines of an agent: a thread for each channel, so that a slow policy delays no other.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};

use trimtab_link::codec::{self, Codec};
use trimtab_link::window::{Desk, Reply};
use trimtab_link::{Closed, Link, Step};
use trimtab_policy::{Decisions, Entry, Subsystem};

use crate::Local;
use crate::remote::{Answer, Failure, GREETING, Opening};
use crate::stranded::{self, Thread};

type Request = (Vec<u8>, Reply);
/// Starts an engine for a host that has stated this schema, if it has.
type Starter = Box<dyn Fn(&Opening, Option<&str>, Receiver<Request>) -> Result<Thread, String>>;

struct Channel<S> {
    requests: Receiver<Request>,
    reply: Option<Reply>,
    buffer: Vec<u8>,
    codec: Codec<S>,
}

impl<S: Subsystem> Channel<S> {
    fn answer(&mut self, answer: Answer<&Decisions<S>>) -> Result<(), Closed> {
        let reply = self.reply.take().ok_or(Closed)?;
        reply.send(&mut self.buffer, |buffer| self.codec.put_answer(answer, buffer));
        Ok(())
    }
}

impl<S: Subsystem> Link<S> for Channel<S> {
    fn receive(&mut self, events: &mut Vec<S::Event>) -> Result<Step, Closed> {
        loop {
            let (request, reply) = self.requests.recv().map_err(|_| Closed)?;
            self.reply = Some(reply);
            let bytes = &mut &request[..];
            match codec::take(bytes).zip(self.codec.take_events(bytes)) {
                Some((step, mut batch)) => {
                    events.append(&mut batch);
                    return Ok(step);
                }
                None => self.fail("the agent cannot read these events")?,
            }
        }
    }

    fn send(&mut self, decisions: &Decisions<S>) -> Result<(), Closed> {
        self.answer(Ok(decisions))
    }

    fn fail(&mut self, cause: &str) -> Result<(), Closed> {
        self.answer(Err(Failure::Fault(cause.to_owned())))
    }
}

/// Runs the policies that a host asks for, from the catalogues that it has been given.
#[derive(Default)]
pub struct Engines {
    /// Each with its subsystem's schema.
    starters: HashMap<&'static str, (Starter, Arc<str>)>,
    /// The host's schemas, by subsystem.
    stated: HashMap<String, String>,
    channels: HashMap<usize, (Sender<Request>, Thread)>,
}

impl Engines {
    /// Adds a subsystem's policies.
    #[must_use]
    pub fn with<S: Subsystem>(mut self, catalogue: &'static [Entry<S>]) -> Self {
        let start = move |opening: &Opening, stated: Option<&str>, requests| {
            let entry = catalogue.iter().find(|entry| entry.name == opening.policy);
            let entry = entry
                .ok_or_else(|| format!("it has no {} policy `{}`", S::NAME, opening.policy))?;
            let params = opening.params.parse().map_err(|_| "the parameters are damaged")?;
            let mut policy = Local::new(*entry, params).map_err(|error| error.to_string())?;
            let codec = Codec::new(stated)
                .map_err(|misfit| format!("it cannot follow this host: {misfit}"))?;
            let engine = move || {
                crate::run::<S>(
                    &mut Channel { requests, reply: None, buffer: Vec::new(), codec },
                    &mut policy,
                )
            };
            stranded::spawn(S::NAME, entry.name, engine)
        };
        self.starters.insert(S::NAME, (Box::new(start), codec::schema::<S>()));
        self
    }

    fn starter(&self, subsystem: &str) -> Result<&(Starter, Arc<str>), String> {
        self.starters.get(subsystem).ok_or_else(|| format!("it has no subsystem `{subsystem}`"))
    }

    /// Notes the host's schema, and gives ours.
    fn greet(
        &mut self,
        Opening { policy: subsystem, params: schema, .. }: Opening,
    ) -> Answer<&str> {
        if self.starters.contains_key(&*subsystem) {
            self.stated.insert(subsystem.clone(), schema);
        }
        Ok(&self.starter(&subsystem).map_err(Failure::Unable)?.1)
    }

    fn route(
        &mut self,
        channel: usize,
        opening: Option<Opening>,
    ) -> Result<&Sender<Request>, String> {
        // A new thread for each briefing, since the last may hang.
        if let Some(opening) = opening {
            self.channels.remove(&channel);
            let (start, _) = self.starter(&opening.subsystem)?;
            let (sender, requests) = mpsc::channel();
            let stated = self.stated.get(&opening.subsystem).map(String::as_str);
            let thread = start(&opening, stated, requests)?;
            self.channels.insert(channel, (sender, thread));
        }
        Ok(&self.channels.get(&channel).ok_or("it has not been briefed")?.0)
    }
}

impl Desk for Engines {
    fn request(&mut self, channel: usize, mut request: &[u8], reply: Reply) {
        let answer = match codec::take::<Option<Opening>>(&mut request) {
            None => Err(Failure::Unable("the request makes no sense".to_owned())),
            Some(Some(greeting)) if greeting.subsystem == GREETING => self.greet(greeting),
            Some(opening) => match self.route(channel, opening) {
                // An engine that has gone never answers, which the host deals with.
                Ok(engine) => return engine.send((request.to_vec(), reply)).unwrap_or(()),
                Err(cause) => Err(Failure::Unable(cause)),
            },
        };
        reply.send(&mut Vec::new(), |buffer| codec::put(&answer, buffer));
    }
}
