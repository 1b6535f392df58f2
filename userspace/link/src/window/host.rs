//! The host's end: it accepts an agent, and watches it.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::bus::{Bus, Doorbell, unseal};
use super::layout::{self, AGENT_BEAT, AGENT_HELLO, CHANNELS, Greeting, HOST_HELLO, Hello};
use super::session::{Session, Shared, Traffic};
use super::streams::Pump;
use super::{Garbled, lock};

/// An agent is lost when its beat has not moved at this many looks, which span the timeout.
const LOOKS: u32 = 5;
/// The looks without an offer after a first fault, and after many.
const PAUSES: (u32, u32) = (2 * LOOKS, 60 * LOOKS);
/// Losing two sessions within this many looks, apart from the pause, counts as a fault.
const STEADY: u64 = 20 * LOOKS as u64;

/// How the link is doing.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Standing {
    /// An agent has it.
    pub connected: bool,
    /// How many times one has taken it.
    pub connections: u64,
    /// Why the last was lost.
    pub last_loss: Option<String>,
    /// Why the one that is there now is not accepted.
    pub refusal: Option<String>,
    /// Over all sessions.
    #[serde(flatten)]
    pub traffic: Traffic,
}

#[derive(Default)]
struct State {
    session: Option<Arc<Session>>,
    standing: Standing,
    inviting: bool,
}

/// Watches the region on a thread of its own, until it is dropped.
pub struct Relay {
    state: Arc<Mutex<State>>,
    claims: Arc<[AtomicU64; CHANNELS]>,
    _stop: mpsc::Sender<()>,
}

struct Watch {
    bus: Shared,
    state: Arc<Mutex<State>>,
    claims: Arc<[AtomicU64; CHANNELS]>,
    hello: Hello,
    offered: Option<Arc<Session>>,
    /// The agent's last beat, and the looks since it moved.
    beat: (u64, u32),
    /// The looks before another offer, and how many that will be after the next fault.
    pause: (u32, u32),
    /// The look at which a session was last lost.
    lost_at: Option<u64>,
}

impl Watch {
    fn withdraw(&mut self, cause: &str) {
        let Some(session) = self.offered.take() else { return };
        let (cause, at_fault) = session.end.get_or_init(|| (cause.to_owned(), false));
        drop(lock(&session.pump).take());
        let mut state = lock(&self.state);
        if state.session.take().is_some() {
            let flapping = self
                .lost_at
                .replace(self.hello.count)
                .is_some_and(|at| self.hello.count - at < STEADY + u64::from(self.pause.1));
            if !flapping {
                self.pause.1 = PAUSES.0;
            }
            if *at_fault || flapping {
                self.pause = (self.pause.1, (self.pause.1 * 2).min(PAUSES.1));
            }
            state.standing.traffic = state.standing.traffic + session.traffic();
            (state.standing.connected, state.standing.last_loss) = (false, Some(cause.clone()));
        }
        (self.hello.agent, self.hello.session) = (0, 0);
    }

    fn look(&mut self) {
        let greeting = Hello::read(&self.bus, AGENT_HELLO);
        lock(&self.state).standing.refusal = match greeting {
            Greeting::Version(version, _) => Some(layout::mismatch("agent", version)),
            _ => None,
        };
        if let Some(session) = self.offered.clone() {
            if lock(&session.pump).as_ref().is_some_and(Pump::is_garbled) {
                session.distrust(&Garbled.to_string());
            }
            let line = self.bus.read(AGENT_BEAT);
            let beats =
                unseal(&line, session.id, AGENT_BEAT as u64).is_some() && line[0] != self.beat.0;
            self.beat =
                if beats { (line[0], 0) } else { (self.beat.0, self.beat.1.saturating_add(1)) };
            let connected = lock(&self.state).session.is_some();
            match greeting {
                Greeting::Hello(agent) if agent.agent != self.hello.agent => {
                    self.withdraw("another agent has started")
                }
                _ if !session.is_open() || (connected && self.beat.1 >= LOOKS) => {
                    self.withdraw("it has gone silent")
                }
                _ if beats && !connected => {
                    let mut state = lock(&self.state);
                    (state.session, state.standing.connected) = (Some(session), true);
                    state.standing.connections += 1;
                }
                _ => {}
            }
        }
        self.pause.0 = self.pause.0.saturating_sub(1);
        if let (Greeting::Hello(agent), None, 0) = (greeting, &self.offered, self.pause.0)
            && lock(&self.state).inviting
        {
            let session = Session::new(&self.bus, &agent, &self.claims);
            (self.hello.agent, self.hello.session, self.beat) = (agent.agent, session.id, (0, 0));
            self.offered = Some(Arc::new(session));
        }
        self.hello.count += 1;
        self.hello.write(&self.bus, HOST_HELLO);
    }
}

impl Relay {
    /// An agent is lost once it has been silent for `timeout`. `changed` hears when one comes, goes or
    /// is refused.
    pub fn start(
        bus: Shared,
        timeout: Duration,
        changed: impl Fn(&Standing) + Send + 'static,
    ) -> std::io::Result<Self> {
        let (stop, stopped) = mpsc::channel();
        let relay = Self { state: Arc::default(), claims: Arc::default(), _stop: stop };
        let mut watch = Watch {
            hello: Hello {
                agent: 0,
                session: 0,
                futex: bus.doorbell() == Doorbell::Futex,
                count: 0,
            },
            bus,
            state: Arc::clone(&relay.state),
            claims: Arc::clone(&relay.claims),
            offered: None,
            beat: (0, 0),
            pause: (0, PAUSES.0),
            lost_at: None,
        };
        let work = move || {
            let mut before = Standing::default();
            loop {
                watch.look();
                let now = lock(&watch.state).standing.clone();
                if (now.connected, &now.refusal) != (before.connected, &before.refusal) {
                    changed(&now);
                }
                before = now;
                if stopped.recv_timeout(timeout / LOOKS) != Err(RecvTimeoutError::Timeout) {
                    return watch.withdraw("the host is stopping");
                }
            }
        };
        std::thread::Builder::new().name("trimtab-relay".into()).spawn(work)?;
        Ok(relay)
    }

    /// Until this is called, no agent is accepted.
    pub fn invite(&self) {
        lock(&self.state).inviting = true;
    }

    /// The session, while an agent has the link.
    pub fn session(&self) -> Option<Arc<Session>> {
        lock(&self.state).session.clone().filter(|session| session.is_open())
    }

    /// Gives a channel to a new engine, in this and later sessions. The last one's steps fail.
    pub fn claim(&self, channel: usize) -> (usize, u64) {
        (channel, self.claims[channel].fetch_add(1, SeqCst) + 1)
    }

    /// How the link is doing.
    pub fn standing(&self) -> Standing {
        let state = lock(&self.state);
        let traffic = state
            .session
            .iter()
            .fold(state.standing.traffic, |sum, session| sum + session.traffic());
        Standing { traffic, ..state.standing.clone() }
    }
}
