//! The host's end: it accepts an agent, watches it, and carries each engine's steps there and back.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::bus::{Bus, Doorbell, unseal};
use super::layout::{
    self, AGENT_BEAT, AGENT_BELL, AGENT_HELLO, BULK, CHANNELS, Greeting, HOST_HELLO, Hello, URGENT,
};
use super::mailbox::{Arrival, Inbox, Outbox};
use super::streams::{Plug, Porter, Pump, Streams};
use super::{Garbled, lock, nonce};

type Shared = Arc<dyn Bus>;

/// An agent is lost when its beat has not moved at this many looks, which span the timeout.
const LOOKS: u32 = 5;
/// The looks without an offer after a first fault, and after many.
const PAUSES: (u32, u32) = (2 * LOOKS, 60 * LOOKS);
/// Losing two sessions within this many looks, apart from the pause, counts as a fault.
const STEADY: u64 = 20 * LOOKS as u64;
const LONGEST_REPLY: usize = 4 << 20;
const LONGEST_NAP: Duration = Duration::from_millis(5);
/// The kernel cannot sleep for less than this with any accuracy.
const SHORTEST_SLEEP: Duration = Duration::from_micros(10);

/// Why a step has no answer.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Lost {
    /// The session is over.
    #[error("the agent is lost: {0}")]
    Agent(String),
    /// Another engine has claimed the channel.
    #[error("the engine has been replaced")]
    Channel,
}

/// What the host has put on the bus. A read or a write is of one line.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
#[allow(missing_docs)]
pub struct Traffic {
    pub steps: u64,
    pub events: u64,
    pub decisions: u64,
    /// To see whether a ring has room for events.
    pub event_reads: u64,
    /// For answers, those that found nothing included.
    pub decision_reads: u64,
    /// Of events, and one for the bell at each step.
    pub writes: u64,
}

impl std::ops::Add for Traffic {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            steps: self.steps + other.steps,
            events: self.events + other.events,
            decisions: self.decisions + other.decisions,
            event_reads: self.event_reads + other.event_reads,
            decision_reads: self.decision_reads + other.decision_reads,
            writes: self.writes + other.writes,
        }
    }
}

struct Channel {
    inbox: Inbox<Shared>,
    serial: u16,
    request: Vec<u8>,
    /// With no doorbell: how long to leave the agent before the first read.
    expected: Duration,
}

/// The time that one agent has the link. Its rings start empty.
pub struct Session {
    id: u64,
    bus: Shared,
    woken: bool,
    /// Urgent, then bulk.
    lanes: [Outbox<Shared>; 2],
    channels: [Mutex<Channel>; CHANNELS],
    claims: Arc<[AtomicU64; CHANNELS]>,
    /// Steps, events, decisions and decision reads.
    counts: [AtomicU64; 4],
    /// Why it is over, and whether that is the agent's fault and not merely its absence.
    end: OnceLock<(String, bool)>,
    pump: Mutex<Option<Pump>>,
}

impl Session {
    fn new(bus: &Shared, agent: &Hello, claims: &Arc<[AtomicU64; CHANNELS]>) -> Self {
        let id = nonce();
        let channel = |index| {
            let inbox = Inbox::new(Arc::clone(bus), layout::replies(index), id, LONGEST_REPLY);
            Mutex::new(Channel { inbox, serial: 0, request: Vec::new(), expected: SHORTEST_SLEEP })
        };
        Self {
            id,
            bus: Arc::clone(bus),
            woken: agent.wakes(bus),
            lanes: [URGENT, BULK].map(|ring| Outbox::new(Arc::clone(bus), ring, AGENT_BELL, id)),
            channels: std::array::from_fn(channel),
            claims: Arc::clone(claims),
            counts: Default::default(),
            end: OnceLock::new(),
            pump: Mutex::new(None),
        }
    }

    /// Whether it still has its agent.
    pub fn is_open(&self) -> bool {
        self.end.get().is_none()
    }

    /// Ends it for something that the agent has done. The next is offered after a pause.
    pub fn distrust(&self, cause: &str) -> Lost {
        Lost::Agent(self.end.get_or_init(|| (cause.to_owned(), true)).0.clone())
    }

    /// Its streams, which the first call starts. They end with it.
    pub fn streams<P: Porter>(&self, porter: impl FnOnce() -> P) -> std::io::Result<Streams> {
        let (bus, session, woken) = (Arc::clone(&self.bus), self.id, self.woken);
        match &mut *lock(&self.pump) {
            _ if !self.is_open() => Err(std::io::Error::other("the agent is lost")),
            Some(pump) => Ok(pump.streams()),
            none => {
                let pump = Plug { bus, session, is_host: true, woken }.start(porter())?;
                Ok(none.insert(pump).streams())
            }
        }
    }

    /// Counts what a step carried.
    pub fn count(&self, events: usize, decisions: usize) {
        self.counts
            .iter()
            .zip([1, events, decisions])
            .for_each(|(count, more)| _ = count.fetch_add(more as u64, Relaxed));
    }

    fn traffic(&self) -> Traffic {
        let [steps, events, decisions, decision_reads] =
            self.counts.each_ref().map(|count| count.load(Relaxed));
        let [urgent, bulk] = self.lanes.each_ref().map(Outbox::traffic);
        Traffic {
            steps,
            events,
            decisions,
            event_reads: urgent.0 + bulk.0,
            decision_reads,
            writes: urgent.1 + bulk.1 + steps,
        }
    }

    /// Sends a request that `fill` appends to a buffer, and gives the answer to `take`. `claim` is from
    /// [`Relay::claim`]. Whatever the agent does, this returns within `patience`.
    pub fn exchange<T>(
        &self,
        (channel, claim): (usize, u64),
        bulk: bool,
        patience: Duration,
        fill: impl FnOnce(&mut Vec<u8>),
        take: impl FnOnce(&[u8]) -> T,
    ) -> Result<T, Lost> {
        let Channel { inbox, serial, request, expected } = &mut *lock(&self.channels[channel]);
        let began = Instant::now();
        let check = || match self.end.get() {
            Some((cause, _)) => Err(Lost::Agent(cause.clone())),
            None if began.elapsed() > patience => {
                Err(self.distrust(&format!("it has not answered in {patience:?}")))
            }
            None if self.claims[channel].load(SeqCst) != claim => Err(Lost::Channel),
            None => Ok(()),
        };
        check()?;
        *serial = serial.wrapping_add(1);
        request.clear();
        request.extend(serial.to_le_bytes());
        fill(request);
        let bell = layout::host_bell(channel);
        let (mut seen, lane) = (self.bus.rung(bell), &self.lanes[usize::from(bulk)]);
        if !lane.send(channel, request, || !matches!(check(), Err(Lost::Agent(_)))) {
            return Err(self.distrust("it does not read"));
        }

        // Every look is a bus read, so the first waits for the bell or for the usual time.
        let (mut nap, mut in_vain) = (*expected, false);
        loop {
            match self.woken {
                true => self.bus.wait(bell, seen, LONGEST_NAP),
                false if nap < SHORTEST_SLEEP => {
                    let until = Instant::now() + nap;
                    while Instant::now() < until {
                        std::hint::spin_loop();
                    }
                }
                false => std::thread::sleep(nap),
            }
            seen = self.bus.rung(bell);
            loop {
                let before = inbox.reads();
                let answer = match inbox
                    .take_entry()
                    .map_err(|garbled| self.distrust(&garbled.to_string()))?
                {
                    Arrival::Nothing => None,
                    // What has another serial number answers an engine that has been replaced.
                    Arrival::Message(_, message) if message.starts_with(&serial.to_le_bytes()) => {
                        let answer = take(&message[2..]);
                        self.counts[3].fetch_add(inbox.reads() - before, Relaxed);
                        // One early look in twenty or so keeps the wait near what it needs to be.
                        *expected = expected
                            .mul_f64(if in_vain { 1.2 } else { 0.99 })
                            .clamp(Duration::from_nanos(500), LONGEST_NAP);
                        return Ok(answer);
                    }
                    _ => Some(()),
                };
                self.counts[3].fetch_add(inbox.reads() - before, Relaxed);
                check()?;
                if answer.is_none() {
                    break;
                }
            }
            (nap, in_vain) = ((began.elapsed() / 2).min(LONGEST_NAP), true);
        }
    }
}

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
