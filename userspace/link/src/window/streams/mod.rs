//! Byte streams across the window. Each joins a socket on one side to a socket on the other.
//!
//! They have areas and threads of their own, so no step waits behind them. A side sends only what the
//! other has given it credit for, so a stream whose reader is slow holds up no other.

mod stream;
mod table;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::event::epoll;

use super::area::{Area, Batch, Reader, Writer};
use super::bus::Bus;
use super::layout::{TO_CARD, TO_HOST};
use super::lock;
use super::ring::Garbled;
pub use table::{MAX_STREAMS, Tally};
use table::{NOTE, OPEN, Table};

type Shared = Arc<dyn Bus>;

/// While a batch this large is written, another thread gathers the next.
const LARGE: usize = 8 << 10;
/// With no doorbell, a quiet side looks this often.
const LONGEST_NAP: Duration = Duration::from_millis(5);

/// One way across the window.
#[derive(Clone, Copy)]
struct Direction {
    area: Area,
    /// The bytes of one stream that may be under way.
    window: u64,
    /// Of the numbers of the streams that its writer opens.
    parity: u64,
}

/// The host keeps little for a card that it distrusts, and reads slowly anyway.
const FROM_HOST: Direction = Direction { area: TO_CARD, window: 256 << 10, parity: 1 };
const FROM_CARD: Direction = Direction { area: TO_HOST, window: 32 << 10, parity: 0 };

/// Answers the other side, on the thread that reads the bus. It is dropped when the session ends.
pub trait Porter: Send + 'static {
    /// The socket for a stream that the other side has opened to a service. It may still be connecting.
    fn connect(&mut self, service: u64) -> io::Result<OwnedFd>;
    /// Hears what the other side gave to [`Streams::note`].
    fn note(&mut self, streams: &Streams, note: &[u8]);
}

struct Inner {
    table: Mutex<Table>,
    closed: AtomicBool,
    garbled: AtomicBool,
}

/// One side's streams in one session. Once that is over, every call does nothing.
#[derive(Clone)]
pub struct Streams(Arc<Inner>);

impl Streams {
    /// Whether the session goes on.
    pub fn is_open(&self) -> bool {
        !self.0.closed.load(Relaxed)
    }

    /// Sends a message. Past 4 KiB it is cut short.
    pub fn note(&self, note: &[u8]) {
        lock(&self.0.table).note(&note[..note.len().min(4096)]);
    }

    /// Opens a stream to a service of the other side for each connection to a listening socket.
    pub fn listen(&self, service: u64, listener: OwnedFd) -> io::Result<()> {
        let mut table = lock(&self.0.table);
        if self.is_open() { table.listen(service, listener) } else { Ok(()) }
    }

    /// Closes a service's listening sockets. Its streams go on.
    pub fn unlisten(&self, service: u64) {
        lock(&self.0.table).unlisten(service);
    }

    /// The same, and breaks its streams off.
    pub fn withdraw(&self, service: u64) {
        lock(&self.0.table).withdraw(service);
    }

    /// What a service's streams have carried.
    pub fn tally(&self, service: u64) -> Tally {
        lock(&self.0.table).tally(service)
    }

    fn close(&self) {
        self.0.closed.store(true, Relaxed);
        lock(&self.0.table).close();
    }

    /// Two threads do this. One is idle unless there is much to send.
    fn send(&self, area: Area, waiter: &Mutex<OwnedFd>, writer: &Mutex<Writer<Shared>>) {
        let (mut batch, mut ready) = (Batch::new(area), Vec::with_capacity(16));
        while self.is_open() {
            let gathering = lock(waiter);
            ready.clear();
            // A signal ends the wait with nothing ready.
            let _ = epoll::wait(&*gathering, rustix::buffer::spare_capacity(&mut ready), None);
            lock(&self.0.table).gather(&ready, &mut batch);
            // Before the other thread may gather, so that batches keep their order.
            let mut writer = lock(writer);
            let _kept = (batch.bytes() < LARGE).then_some(gathering);
            writer.write(&mut batch, || self.is_open());
        }
    }

    fn receive(&self, plug: &Plug, mut porter: impl Porter) -> Result<(), Garbled> {
        let (bus, area) = (&plug.bus, plug.directions()[1].area);
        let (mut reader, mut busy_at) = (Reader::new(Arc::clone(bus), area, plug.session), None);
        while self.is_open() {
            let seen = bus.rung(area.bell);
            let Some((head, body)) = reader.poll()? else {
                let quiet = busy_at.get_or_insert_with(Instant::now).elapsed();
                match plug.woken && !reader.is_torn() {
                    // A bell may overtake its frame, so the first waits are short.
                    true => bus.wait(area.bell, seen, quiet.clamp(LONGEST_NAP, 10 * LONGEST_NAP)),
                    false => {
                        std::thread::sleep((quiet / 4 + Duration::from_micros(1)).min(LONGEST_NAP))
                    }
                }
                continue;
            };
            busy_at = None;
            match head.kind {
                NOTE => porter.note(self, body),
                OPEN => {
                    let has_room = lock(&self.0.table).admits(head)?;
                    let socket = has_room.then(|| porter.connect(head.value).ok()).flatten();
                    lock(&self.0.table).join(head, socket);
                }
                _ => lock(&self.0.table).take(head, body)?,
            }
        }
        Ok(())
    }
}

/// The right to start one side's streams in a session.
pub struct Plug {
    pub(super) bus: Shared,
    pub(super) session: u64,
    pub(super) is_host: bool,
    /// The other side can wake this one.
    pub(super) woken: bool,
}

impl Plug {
    /// Out, and in.
    fn directions(&self) -> [Direction; 2] {
        if self.is_host { [FROM_HOST, FROM_CARD] } else { [FROM_CARD, FROM_HOST] }
    }

    /// Starts their threads, which give way to the process's others.
    pub fn start(self, porter: impl Porter) -> io::Result<Pump> {
        let (table, [out, _]) = (Table::new(self.directions())?, self.directions());
        let writer = Writer::new(Arc::clone(&self.bus), out.area, self.session);
        let sending = Arc::new((Mutex::new(table.waiter()?), Mutex::new(writer)));
        let (closed, garbled) = Default::default();
        let streams = Streams(Arc::new(Inner { table: Mutex::new(table), closed, garbled }));
        let mut pump = Pump { streams, threads: Vec::new() };
        for sending in [Arc::clone(&sending), sending] {
            pump.spawn(move |streams| streams.send(out.area, &sending.0, &sending.1))?;
        }
        pump.spawn(move |streams| {
            streams.0.garbled.store(streams.receive(&self, porter).is_err(), Relaxed);
            streams.close();
        })?;
        Ok(pump)
    }
}

/// The threads that carry a session's streams. Dropping it breaks those off, and waits until nothing
/// more is written to the region.
pub struct Pump {
    streams: Streams,
    threads: Vec<JoinHandle<()>>,
}

impl Pump {
    fn spawn(&mut self, work: impl FnOnce(&Streams) + Send + 'static) -> io::Result<()> {
        use rustix::process::{getpid, getpriority_process, setpriority_process};

        let (streams, nice) = (self.streams(), getpriority_process(Some(getpid()))? + 1);
        let work = move || {
            let _ = setpriority_process(Some(rustix::thread::gettid()), nice);
            work(&streams);
        };
        self.threads.push(std::thread::Builder::new().name("trimtab-streams".into()).spawn(work)?);
        Ok(())
    }

    /// A handle on them.
    pub fn streams(&self) -> Streams {
        self.streams.clone()
    }

    /// Whether they have ended because the other side broke the rules.
    pub(super) fn is_garbled(&self) -> bool {
        self.streams.0.garbled.load(Relaxed)
    }
}

impl Drop for Pump {
    fn drop(&mut self) {
        self.streams.close();
        self.threads.drain(..).for_each(|thread| _ = thread.join());
    }
}
