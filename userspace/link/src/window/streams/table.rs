//! One side's streams and listening sockets, and what each frame and each ready socket does to them.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};
use rustix::net::{SocketFlags, accept_with};
use serde::{Deserialize, Serialize};

use super::Direction;
use super::stream::{Flow, Stream};
use crate::window::area::{Batch, Head};
use crate::window::ring::Garbled;

/// How many streams a link can have at once. A connection past that is closed at once.
pub const MAX_STREAMS: usize = 1024;
/// A side that leaves this many frames unread, and goes on asking, has broken the rules.
const MOST_PENDING: usize = 64 * MAX_STREAMS;

/// The value is the service.
pub const OPEN: u8 = 1;
const DATA: u8 = 2;
/// The value is how many more bytes may be sent.
const CREDIT: u8 = 3;
const END: u8 = 4;
const RESET: u8 = 5;
pub const NOTE: u8 = 6;

/// For epoll. The streams' numbers are below this, and the listeners' above.
const BELL: u64 = 1 << 62;

/// What one service's streams have done in a session, as this side sees it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Tally {
    /// Those that are open.
    pub open: u64,
    /// All that have been.
    pub opened: u64,
    /// Those that were refused, or that ended in an error.
    pub broken: u64,
    /// To the other side.
    pub sent_bytes: u64,
    /// From it.
    pub received_bytes: u64,
}

pub struct Table {
    /// Out, and in.
    directions: [Direction; 2],
    waiter: OwnedFd,
    bell: OwnedFd,
    streams: HashMap<u64, Stream>,
    /// Each with its service.
    listeners: HashMap<u64, (u64, OwnedFd)>,
    tallies: HashMap<u64, Tally>,
    /// Frames that carry no stream's bytes.
    pending: Vec<(Head, Vec<u8>)>,
    count: u64,
    is_closed: bool,
}

impl Table {
    pub(super) fn new(directions: [Direction; 2]) -> io::Result<Self> {
        let waiter = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        epoll::add(&waiter, &bell, EventData::new_u64(BELL), EventFlags::IN)?;
        let (streams, listeners, tallies, pending, count, is_closed) = Default::default();
        Ok(Self {
            directions,
            waiter,
            bell,
            streams,
            listeners,
            tallies,
            pending,
            count,
            is_closed,
        })
    }

    /// Ready when [`Self::gather`] has work.
    pub fn waiter(&self) -> io::Result<OwnedFd> {
        self.waiter.try_clone()
    }

    fn ring(&self) {
        // It fails only when the counter is full, and then it is ringing already.
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }

    fn queue(&mut self, head: Head, body: Vec<u8>) {
        if self.pending.is_empty() {
            self.ring();
        }
        self.pending.extend((!self.is_closed).then_some((head, body)));
    }

    fn say(&mut self, kind: u8, stream: u64, value: u64) {
        self.queue(Head { kind, stream, value }, Vec::new());
    }

    pub fn note(&mut self, note: &[u8]) {
        self.queue(Head { kind: NOTE, stream: 0, value: 0 }, note.to_vec());
    }

    pub fn tally(&self, service: u64) -> Tally {
        self.tallies.get(&service).copied().unwrap_or_default()
    }

    pub fn listen(&mut self, service: u64, listener: OwnedFd) -> io::Result<()> {
        self.count += 1;
        rustix::io::ioctl_fionbio(&listener, true)?;
        epoll::add(&self.waiter, &listener, EventData::new_u64(BELL + self.count), EventFlags::IN)?;
        self.listeners.insert(BELL + self.count, (service, listener));
        Ok(())
    }

    pub fn unlisten(&mut self, service: u64) {
        for (_, (_, listener)) in self.listeners.extract_if(|_, it| it.0 == service) {
            let _ = epoll::delete(&self.waiter, listener);
        }
    }

    pub fn withdraw(&mut self, service: u64) {
        self.unlisten(service);
        let own = self.streams.iter().filter(|it| it.1.service == service).map(|it| *it.0);
        own.collect::<Vec<_>>().into_iter().for_each(|id| self.reset(id));
        self.tallies.remove(&service);
    }

    /// The bell rings from now on, so that no thread stays waiting.
    pub fn close(&mut self) {
        self.is_closed = true;
        self.listeners.clear();
        self.streams.drain().for_each(|(_, stream)| stream.close(&self.waiter));
        self.tallies.clear();
        self.ring();
    }

    fn insert(&mut self, id: u64, service: u64, socket: OwnedFd, is_connecting: bool) {
        let mut stream = Stream::new(socket, service, self.directions.map(|it| it.window));
        stream.is_connecting = is_connecting;
        let tally = self.tallies.entry(service).or_default();
        (tally.open, tally.opened) = (tally.open + 1, tally.opened + 1);
        self.streams.insert(id, stream);
        self.change(id, |_, _| Ok(()));
    }

    fn remove(&mut self, id: u64) {
        let Some(stream) = self.streams.remove(&id) else { return };
        let tally = self.tallies.entry(stream.service).or_default();
        (tally.open, tally.broken) = (tally.open - 1, tally.broken + u64::from(!stream.is_done()));
        stream.close(&self.waiter);
    }

    fn reset(&mut self, id: u64) {
        self.remove(id);
        self.say(RESET, id, 0);
    }

    /// Does something to a stream, unless that has gone, and then whatever follows from it.
    fn change(
        &mut self,
        id: u64,
        change: impl FnOnce(&mut Stream, &mut Tally) -> rustix::io::Result<()>,
    ) {
        let Some(stream) = self.streams.get_mut(&id) else { return };
        let changed = change(stream, self.tallies.entry(stream.service).or_default());
        if changed.and_then(|()| stream.watch(&self.waiter, id)).is_err() {
            self.reset(id);
        } else if stream.is_done() {
            self.remove(id);
        } else if stream.owed * 4 >= self.directions[1].window {
            let owed = std::mem::take(&mut stream.owed);
            stream.allowance += owed;
            self.say(CREDIT, id, owed);
        }
    }

    fn accept(&mut self, listener: u64) {
        let Some((service, listener)) = self.listeners.get(&listener) else { return };
        let Ok(socket) = accept_with(listener, SocketFlags::CLOEXEC) else { return };
        if self.streams.len() >= MAX_STREAMS {
            self.tallies.entry(*service).or_default().broken += 1;
            return;
        }
        self.count += 1;
        let (id, service) = (2 * self.count + self.directions[0].parity, *service);
        self.say(OPEN, id, service);
        self.insert(id, service, socket, false);
    }

    /// Makes frames of what these sockets have, and of all that is pending.
    pub fn gather(&mut self, ready: &[epoll::Event], batch: &mut Batch) {
        for event in ready {
            let (flags, token) = (event.flags, event.data.u64());
            if token > BELL {
                self.accept(token);
                continue;
            }
            self.change(token, |stream, tally| {
                stream.is_connecting &= flags == EventFlags::IN;
                if let Some(length) = stream.read(batch.room())? {
                    let kind = if length == 0 { END } else { DATA };
                    batch.push(Head { kind, stream: token, value: 0 }, length);
                    tally.sent_bytes += length as u64;
                }
                stream.flush()
            });
        }
        if !self.pending.is_empty() && !self.is_closed {
            let _ = rustix::io::read(&self.bell, &mut [0; 8]);
        }
        for (head, body) in self.pending.drain(..) {
            batch.room()[..body.len()].copy_from_slice(&body);
            batch.push(head, body.len());
        }
    }

    /// Whether there is room for the stream that a frame opens.
    pub fn admits(&self, Head { stream, .. }: Head) -> Result<bool, Garbled> {
        let is_theirs = stream < BELL && stream % 2 == self.directions[1].parity;
        match is_theirs && !self.streams.contains_key(&stream) && self.pending.len() < MOST_PENDING
        {
            true => Ok(self.streams.len() < MAX_STREAMS),
            false => Err(Garbled),
        }
    }

    /// Gives that stream its socket, or refuses it.
    pub fn join(&mut self, Head { stream, value: service, .. }: Head, socket: Option<OwnedFd>) {
        match socket.filter(|_| !self.is_closed) {
            Some(socket) => self.insert(stream, service, socket, true),
            None => {
                self.tallies.entry(service).and_modify(|tally| tally.broken += 1);
                self.say(RESET, stream, 0);
            }
        }
    }

    /// Any other frame. One for a stream that this side has just reset is dropped, and so is a later
    /// release's.
    pub fn take(&mut self, head: Head, body: &[u8]) -> Result<(), Garbled> {
        let Some(stream) = self.streams.get_mut(&head.stream) else { return Ok(()) };
        let length = body.len() as u64;
        match head.kind {
            DATA | END if stream.incoming != Flow::Open => return Err(Garbled),
            DATA => {
                stream.allowance = stream.allowance.checked_sub(length).ok_or(Garbled)?;
                self.change(head.stream, |stream, tally| {
                    tally.received_bytes += length;
                    stream.deliver(body)
                });
            }
            END => {
                stream.incoming = Flow::Ending;
                self.change(head.stream, |stream, _| stream.flush());
            }
            CREDIT if head.value > self.directions[0].window - stream.credit => {
                return Err(Garbled);
            }
            CREDIT => {
                stream.credit += head.value;
                self.change(head.stream, |_, _| Ok(()));
            }
            RESET => self.remove(head.stream),
            _ => {}
        }
        if self.pending.len() < MOST_PENDING { Ok(()) } else { Err(Garbled) }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::net::{TcpListener, TcpStream};
    use std::os::unix::net::UnixStream;

    use proptest::prelude::*;
    use rustix::process::{Resource, Rlimit};

    use super::super::{FROM_CARD, FROM_HOST};
    use super::*;

    #[test]
    fn a_card_cannot_make_the_host_keep_more_than_its_window() {
        let (mut table, (ours, _unread)) =
            (Table::new([FROM_HOST, FROM_CARD]).unwrap(), UnixStream::pair().unwrap());
        let head = |kind| Head { kind, stream: 2, value: 0 };
        table.join(head(OPEN), Some(ours.into()));
        let taken = (0..1000).take_while(|_| table.take(head(DATA), &[0; 4096]).is_ok()).count();
        let passed_on: u64 = table.pending.iter().map(|it| it.0.value).sum();
        assert_eq!(taken as u64 * 4096, FROM_CARD.window + passed_on);
    }

    #[test]
    fn a_stream_past_the_limit_is_refused_from_either_side_until_one_has_gone() {
        let mut table = Table::new([FROM_HOST, FROM_CARD]).unwrap();
        let limit = rustix::process::getrlimit(Resource::Nofile);
        rustix::process::setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })
            .unwrap();
        let (ours, _theirs) = UnixStream::pair().unwrap();
        let head = |kind, index: u64| Head { kind, stream: 2 * index, value: 0 };
        for index in 1..=1024 {
            assert_eq!(table.admits(head(OPEN, index)), Ok(true));
            table.join(head(OPEN, index), Some(ours.try_clone().unwrap().into()));
        }
        assert_eq!(table.admits(head(OPEN, 1025)), Ok(false));

        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        table.listeners.insert(BELL + 1, (0, listener.into()));
        table.accept(BELL + 1);
        assert_eq!(client.read(&mut [0]).unwrap(), 0);
        assert_eq!((table.tally(0).open, table.tally(0).broken), (1024, 1));

        table.take(head(RESET, 1), &[]).unwrap();
        assert_eq!(table.admits(head(OPEN, 1025)), Ok(true));
    }

    proptest! {
        #[test]
        fn no_frames_make_the_host_panic_or_miscount(
            frames in prop::collection::vec(
                (0..8u8, prop_oneof![0..6u64, any::<u64>()], prop_oneof![0..3u64, any::<u64>()], 0..6000usize),
                0..60,
            ),
        ) {
            let (mut table, mut peers) = (Table::new([FROM_HOST, FROM_CARD]).unwrap(), Vec::new());
            for (kind, stream, value, length) in frames {
                let head = Head { kind, stream, value };
                if kind != OPEN {
                    let _ = table.take(head, &vec![0; length]);
                } else if table.admits(head) == Ok(true) {
                    let (ours, theirs) = UnixStream::pair().unwrap();
                    peers.extend((length % 2 == 0).then_some(theirs));
                    table.join(head, (value < 2).then(|| ours.into()));
                }
                prop_assert_eq!(table.tally(0).open + table.tally(1).open, table.streams.len() as u64);
                prop_assert!(table.tallies.len() <= 2 && table.streams.keys().all(|id| id % 2 == 0));
            }
        }
    }
}
