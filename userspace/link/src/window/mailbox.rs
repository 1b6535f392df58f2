//! Messages of any length over a ring, from any number of threads.
//!
//! A message goes as entries of about 4 KiB, so that it needs no room for all of itself and a reader
//! can turn to something else in between. Each begins with a byte: its channel, and two flags.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::bus::Bus;
use super::layout::CHANNELS;
use super::lock;
use super::ring::{Consumer, Garbled, PAYLOAD, Producer, Ring};

const ENTRY: usize = 64 * PAYLOAD;
const BEGINS: u8 = 1 << 6;
const ENDS: u8 = 1 << 7;

struct Queue<B> {
    /// Entries, each after two bytes of length.
    waiting: Vec<u8>,
    /// With a buffer to change places with. `None` while a thread is writing.
    producer: Option<(Producer<B>, Vec<u8>)>,
}

/// Senders combine: whichever finds the ring unattended writes what all have queued, with one flush
/// and one ring of the bell, and the others go on at once.
pub struct Outbox<B> {
    bus: B,
    bell: usize,
    entry: usize,
    queue: Mutex<Queue<B>>,
    reads: AtomicU64,
    writes: AtomicU64,
}

impl<B: Bus + Clone> Outbox<B> {
    /// `bell` is the reader's.
    pub fn new(bus: B, ring: Ring, bell: usize, session: u64) -> Self {
        let producer = Some((Producer::new(bus.clone(), ring, session), Vec::new()));
        let (queue, entry) =
            (Mutex::new(Queue { waiting: Vec::new(), producer }), ENTRY.min(ring.longest_entry()));
        Self { bus, bell, entry, queue, reads: AtomicU64::new(0), writes: AtomicU64::new(0) }
    }

    /// The lines that it has read from the bus, and written.
    pub fn traffic(&self) -> (u64, u64) {
        (self.reads.load(Relaxed), self.writes.load(Relaxed))
    }

    /// While the ring is full it waits, for as long as `go_on` says. After it has given up, which it
    /// reports with false, nothing more gets through.
    pub fn send(&self, channel: usize, message: &[u8], go_on: impl Fn() -> bool) -> bool {
        let mut queue = lock(&self.queue);
        let count = message.len().div_ceil(self.entry - 1).max(1);
        for index in 0..count {
            let part = &message
                [index * (self.entry - 1)..message.len().min((index + 1) * (self.entry - 1))];
            queue.waiting.extend((part.len() as u16 + 1).to_le_bytes());
            queue.waiting.push(
                channel as u8
                    | if index == 0 { BEGINS } else { 0 }
                    | if index + 1 == count { ENDS } else { 0 },
            );
            queue.waiting.extend(part);
        }
        let Some((mut producer, mut batch)) = queue.producer.take() else { return true };
        while !queue.waiting.is_empty() {
            batch.clear();
            std::mem::swap(&mut batch, &mut queue.waiting);
            drop(queue);
            if !self.write(&mut producer, &batch, &go_on) {
                return false;
            }
            queue = lock(&self.queue);
        }
        queue.producer = Some((producer, batch));
        true
    }

    fn write(
        &self,
        producer: &mut Producer<B>,
        mut batch: &[u8],
        go_on: &impl Fn() -> bool,
    ) -> bool {
        let hand_over = || (self.bus.flush(), self.bus.ring(self.bell));
        while let Some((length, rest)) = batch.split_first_chunk() {
            let (entry, rest) = rest.split_at(u16::from_le_bytes(*length).into());
            let mut pause = Duration::from_micros(20);
            let reservation = loop {
                match producer.reserve(entry.len()) {
                    Some(reservation) => break reservation,
                    None if !go_on() => return false,
                    None => hand_over(),
                };
                std::thread::sleep(pause);
                pause = (pause * 2).min(Duration::from_millis(2));
            };
            producer.publish(reservation, entry);
            self.writes.fetch_add(entry.len().div_ceil(PAYLOAD) as u64, Relaxed);
            batch = rest;
        }
        hand_over();
        self.reads.store(producer.reads, Relaxed);
        true
    }
}

/// What one look at a ring found.
pub enum Arrival<'a> {
    Nothing,
    /// An entry, but not a message's last.
    Part,
    Message(usize, &'a [u8]),
}

/// Puts messages together again.
pub struct Inbox<B> {
    consumer: Consumer<B>,
    longest: usize,
    messages: [Vec<u8>; CHANNELS],
}

impl<B: Bus> Inbox<B> {
    /// A message that is longer than `longest` is garbled.
    pub fn new(bus: B, ring: Ring, session: u64, longest: usize) -> Self {
        Self { consumer: Consumer::new(bus, ring, session), longest, messages: Default::default() }
    }

    /// The lines that it has read from the bus.
    pub fn reads(&self) -> u64 {
        self.consumer.reads
    }

    pub(super) fn take_entry(&mut self) -> Result<Arrival<'_>, Garbled> {
        let Some(entry) = self.consumer.poll()? else { return Ok(Arrival::Nothing) };
        let (flags, part) = entry.split_first().ok_or(Garbled)?;
        let channel = usize::from(flags & !(BEGINS | ENDS));
        let message = self.messages.get_mut(channel).ok_or(Garbled)?;
        if flags & BEGINS != 0 {
            message.clear();
        }
        if message.len() + part.len() > self.longest {
            return Err(Garbled);
        }
        message.extend(part);
        Ok(if flags & ENDS != 0 { Arrival::Message(channel, message) } else { Arrival::Part })
    }

    /// The next whole message with its channel, if it has arrived.
    pub fn poll(&mut self) -> Result<Option<(usize, Vec<u8>)>, Garbled> {
        loop {
            match self.take_entry()? {
                Arrival::Nothing => return Ok(None),
                Arrival::Part => {}
                Arrival::Message(channel, message) => return Ok(Some((channel, message.to_vec()))),
            }
        }
    }
}
