//! The agent's end: it asks for the link, shows that it is alive, and hands requests to engines.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::bus::{Bus, Doorbell, Line, seal};
use super::layout::{
    self, AGENT_BEAT, AGENT_BELL, AGENT_HELLO, BULK, CHANNELS, Greeting, HOST_HELLO, Hello, URGENT,
};
use super::mailbox::{Arrival, Inbox, Outbox};
use super::nonce;
use super::streams::Plug;
use crate::frame::MAX_BODY;

type Shared = Arc<dyn Bus>;

const BEAT: Duration = Duration::from_millis(20);
/// With no doorbell it polls for this long after a request, and then naps for longer and longer.
const BUSY: Duration = Duration::from_micros(100);
const LONGEST_NAP: Duration = Duration::from_millis(1);

/// What serves one session's requests. It is dropped when the session ends.
pub trait Desk {
    /// This must not wait: other engines' requests are behind it.
    fn request(&mut self, channel: usize, request: &[u8], reply: Reply);

    /// Is offered the session's streams, once. A desk that starts them keeps their pump.
    fn plug(&mut self, _plug: Plug) {}
}

struct Answers {
    outboxes: [Outbox<Shared>; CHANNELS],
    over: AtomicBool,
}

/// The way to answer one request, from any thread.
pub struct Reply {
    answers: Arc<Answers>,
    channel: usize,
    serial: [u8; 2],
}

impl Reply {
    /// Sends what `fill` appends to the buffer.
    pub fn send(self, buffer: &mut Vec<u8>, fill: impl FnOnce(&mut Vec<u8>)) {
        buffer.clear();
        buffer.extend(self.serial);
        fill(buffer);
        let is_open = || !self.answers.over.load(Relaxed);
        if is_open() {
            self.answers.outboxes[self.channel].send(self.channel, buffer, is_open);
        }
    }
}

/// Why an agent stops.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Farewell {
    /// A newer agent has asked for the link.
    Replaced,
    /// A host that is running has another version.
    Mismatch(String),
    /// It was told to.
    Stopped,
}

struct Session<D> {
    id: u64,
    woken: bool,
    /// Urgent, then bulk.
    lanes: [Inbox<Shared>; 2],
    answers: Arc<Answers>,
    serials: [u16; CHANNELS],
    desk: D,
}

impl<D: Desk> Session<D> {
    fn new(bus: &Shared, host: &Hello, mut desk: D) -> Self {
        let (id, woken) = (host.session, host.wakes(bus));
        desk.plug(Plug { bus: Arc::clone(bus), session: id, is_host: false, woken });
        let outbox = |channel| {
            Outbox::new(Arc::clone(bus), layout::replies(channel), layout::host_bell(channel), id)
        };
        Self {
            id,
            woken,
            lanes: [URGENT, BULK].map(|ring| Inbox::new(Arc::clone(bus), ring, id, MAX_BODY)),
            answers: Arc::new(Answers {
                outboxes: std::array::from_fn(outbox),
                over: AtomicBool::new(false),
            }),
            serials: [0; CHANNELS],
            desk,
        }
    }

    /// Takes one entry, and one of the bulk only if nothing is urgent. Says whether there was any.
    /// A garbled ring is left alone, and the host gives up on the session.
    fn serve(&mut self) -> bool {
        for lane in &mut self.lanes {
            match lane.take_entry() {
                Ok(Arrival::Nothing) | Err(_) => continue,
                Ok(Arrival::Message(channel, [low, high, request @ ..])) => {
                    // A replaced engine's request can be overtaken on the other lane.
                    let serial = u16::from_le_bytes([*low, *high]);
                    if serial.wrapping_sub(self.serials[channel]).cast_signed() > 0 {
                        self.serials[channel] = serial;
                        self.desk.request(
                            channel,
                            request,
                            Reply {
                                answers: Arc::clone(&self.answers),
                                channel,
                                serial: [*low, *high],
                            },
                        );
                    }
                }
                Ok(_) => {}
            }
            return true;
        }
        false
    }
}

impl<D> Drop for Session<D> {
    fn drop(&mut self) {
        self.answers.over.store(true, Relaxed);
    }
}

/// Follows the count in a host's greeting, which grows at each of its looks.
struct Pulse {
    count: u64,
    changed_at: Instant,
    patience: Duration,
}

impl Pulse {
    /// A host chooses its own pace, so it is given ten of its pauses, within these bounds.
    const PATIENCE: (Duration, Duration) = (Duration::from_secs(10), Duration::from_secs(120));

    fn has_stopped(&mut self, count: u64, now: Instant) -> bool {
        if std::mem::replace(&mut self.count, count) != count {
            let pause = now - std::mem::replace(&mut self.changed_at, now);
            self.patience = (10 * pause).clamp(Self::PATIENCE.0, Self::PATIENCE.1);
        }
        now - self.changed_at > self.patience
    }
}

/// Serves whichever host is at the other end, with a new desk for each session, until `stop` is set.
pub fn attend<D: Desk>(
    bus: &Shared,
    stop: &AtomicBool,
    mut new_desk: impl FnMut() -> D,
) -> Farewell {
    let ours =
        Hello { agent: nonce(), session: 0, futex: bus.doorbell() == Doorbell::Futex, count: 0 };
    let (mut session, mut accepted, mut stranger) = (None::<Session<D>>, false, None::<Line>);
    let (mut beat_at, mut busy_at, mut beats) = (Instant::now(), Instant::now(), 0);
    let (mut pulse, mut abandoned) =
        (Pulse { count: 0, changed_at: beat_at, patience: Pulse::PATIENCE.1 }, None);
    while !stop.load(Relaxed) {
        let now = Instant::now();
        if beat_at <= now {
            beat_at = now + BEAT;
            // The newer of two agents insists until it is accepted, and the older gives way.
            match Hello::read(bus, AGENT_HELLO) {
                Greeting::Hello(hello) if hello == ours => {}
                Greeting::Hello(_) if accepted => return Farewell::Replaced,
                // One of another version is refused, so it is no successor.
                _ => ours.write(bus, AGENT_HELLO),
            }
            match Hello::read(bus, HOST_HELLO) {
                // Ending the session resets its streams. A host that wakes up offers another.
                Greeting::Hello(host) if pulse.has_stopped(host.count, now) => {
                    abandoned = session.take().map(|it| it.id).or(abandoned);
                }
                Greeting::Hello(host)
                    if host.agent != ours.agent || Some(host.session) == abandoned =>
                {
                    session = None;
                }
                Greeting::Hello(host)
                    if session.as_ref().is_none_or(|session| session.id != host.session) =>
                {
                    drop(session.take());
                    (session, accepted) = (Some(Session::new(bus, &host, new_desk())), true);
                }
                // Only if the line changes, since it may be what a host left before it was upgraded.
                Greeting::Version(version, line)
                    if stranger
                        .replace(line)
                        .is_some_and(|before| before != line && before[1] == version) =>
                {
                    return Farewell::Mismatch(layout::mismatch("host", version));
                }
                _ => {}
            }
            if let Some(session) = &session {
                beats += 1;
                bus.write(
                    AGENT_BEAT,
                    &seal([beats, 0, 0, 0, 0, 0, 0, 0], session.id, AGENT_BEAT as u64, 0),
                );
                bus.flush();
            }
        }
        let seen = bus.rung(AGENT_BELL);
        let Some(session) = &mut session else {
            std::thread::sleep(BEAT);
            continue;
        };
        if session.serve() {
            busy_at = now;
        } else if session.woken {
            bus.wait(AGENT_BELL, seen, beat_at - now);
        } else if now - busy_at < BUSY {
            std::thread::yield_now();
        } else {
            std::thread::sleep(((now - busy_at) / 4).min(LONGEST_NAP));
        }
    }
    Farewell::Stopped
}
