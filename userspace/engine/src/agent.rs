//! The engines of an agent: a thread for each channel, so that a slow policy delays no other.

use std::collections::HashMap;
use std::sync::mpsc::{self, Receiver, Sender};

use trimtab_link::window::{Desk, Reply};
use trimtab_link::{Closed, Link, Step};
use trimtab_policy::{Decisions, Entry, Subsystem};

use crate::Local;
use crate::remote::{Answer, Failure, Opening};

type Request = (Vec<u8>, Reply);
type Starter = Box<dyn Fn(&Opening, Receiver<Request>) -> Result<(), String>>;

fn answer<D: serde::Serialize>(reply: Reply, buffer: &mut Vec<u8>, answer: &Answer<D>) {
    reply.send(buffer, |buffer| _ = postcard::to_io(answer, buffer));
}

struct Channel {
    requests: Receiver<Request>,
    reply: Option<Reply>,
    buffer: Vec<u8>,
}

impl Channel {
    fn answer<D: serde::Serialize>(&mut self, what: &Answer<D>) -> Result<(), Closed> {
        answer(self.reply.take().ok_or(Closed)?, &mut self.buffer, what);
        Ok(())
    }
}

impl<S: Subsystem> Link<S> for Channel {
    fn receive(&mut self, events: &mut Vec<S::Event>) -> Result<Step, Closed> {
        loop {
            let (request, reply) = self.requests.recv().map_err(|_| Closed)?;
            self.reply = Some(reply);
            match postcard::from_bytes::<(Step, Vec<S::Event>)>(&request) {
                Ok((step, mut batch)) => {
                    events.append(&mut batch);
                    return Ok(step);
                }
                Err(_) => {
                    Link::<S>::fail(self, "the agent does not know these events; upgrade it")?
                }
            }
        }
    }

    fn send(&mut self, decisions: &Decisions<S>) -> Result<(), Closed> {
        self.answer(&Ok(decisions))
    }

    fn fail(&mut self, cause: &str) -> Result<(), Closed> {
        self.answer::<()>(&Err(Failure::Fault(cause.to_owned())))
    }
}

/// Runs the policies that a host asks for, from the catalogues that it has been given.
#[derive(Default)]
pub struct Engines {
    starters: HashMap<&'static str, Starter>,
    channels: HashMap<usize, Sender<Request>>,
}

impl Engines {
    /// Adds a subsystem's policies.
    #[must_use]
    pub fn with<S: Subsystem>(mut self, catalogue: &'static [Entry<S>]) -> Self {
        let start = move |opening: &Opening, requests| {
            let entry = catalogue.iter().find(|entry| entry.name == opening.policy);
            let entry = entry
                .ok_or_else(|| format!("it has no {} policy `{}`", S::NAME, opening.policy))?;
            let params = opening.params.parse().map_err(|_| "the parameters are damaged")?;
            let mut policy = Local::new(*entry, params).map_err(|error| error.to_string())?;
            let engine = move || {
                crate::run::<S>(
                    &mut Channel { requests, reply: None, buffer: Vec::new() },
                    &mut policy,
                )
            };
            std::thread::Builder::new()
                .name(entry.name.to_owned())
                .spawn(engine)
                .map(drop)
                .map_err(|error| error.to_string())
        };
        self.starters.insert(S::NAME, Box::new(start));
        self
    }

    fn route(
        &mut self,
        channel: usize,
        opening: Option<Opening>,
    ) -> Result<&Sender<Request>, String> {
        // A new thread for each briefing, since the last may hang.
        if let Some(opening) = opening {
            self.channels.remove(&channel);
            let start = self
                .starters
                .get(&*opening.subsystem)
                .ok_or_else(|| format!("it has no subsystem `{}`", opening.subsystem))?;
            let (sender, requests) = mpsc::channel();
            start(&opening, requests)?;
            self.channels.insert(channel, sender);
        }
        self.channels.get(&channel).ok_or_else(|| "it has not been briefed".to_owned())
    }
}

impl Desk for Engines {
    fn request(&mut self, channel: usize, request: &[u8], reply: Reply) {
        let parts =
            postcard::take_from_bytes(request).map_err(|_| "the request makes no sense".to_owned());
        match parts.and_then(|(opening, rest)| Ok((self.route(channel, opening)?, rest))) {
            // An engine that has gone never answers, which the host deals with.
            Ok((engine, rest)) => _ = engine.send((rest.to_vec(), reply)),
            Err(cause) => answer::<()>(reply, &mut Vec::new(), &Err(Failure::Unable(cause))),
        }
    }
}
