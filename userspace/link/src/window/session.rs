//! One agent's time on the link, as the host has it: each engine's steps go there and come back.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::bus::Bus;
use super::layout::{self, AGENT_BELL, BULK, CHANNELS, Hello, URGENT};
use super::mailbox::{Arrival, Inbox, Outbox};
use super::streams::{Plug, Porter, Pump, Streams};
use super::{lock, nonce};

pub(super) type Shared = Arc<dyn Bus>;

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
    pub(super) id: u64,
    bus: Shared,
    woken: bool,
    /// Urgent, then bulk.
    lanes: [Outbox<Shared>; 2],
    channels: [Mutex<Channel>; CHANNELS],
    claims: Arc<[AtomicU64; CHANNELS]>,
    /// Steps, events, decisions and decision reads.
    counts: [AtomicU64; 4],
    /// Why it is over, and whether that is the agent's fault and not merely its absence.
    pub(super) end: OnceLock<(String, bool)>,
    pub(super) pump: Mutex<Option<Pump>>,
}

impl Session {
    pub(super) fn new(bus: &Shared, agent: &Hello, claims: &Arc<[AtomicU64; CHANNELS]>) -> Self {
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

    pub(super) fn traffic(&self) -> Traffic {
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
    /// [`super::Relay::claim`]. Whatever the agent does, this returns within `patience`.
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
