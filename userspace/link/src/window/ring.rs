//! A ring of entries of any size, with one side writing and the other reading.
//!
//! The producer's tail never crosses the bus: a line is there when its validity word says so. The
//! consumer's head crosses once in a quarter of the ring, and the producer reads it only when its own
//! copy says that the ring is full.

use super::bus::{Bus, seal, to_words, unseal};

/// The bytes that a line carries.
pub const PAYLOAD: usize = 56;
/// A line's tag has its length, and these.
const FIRST: u8 = 1 << 6;
const MORE: u8 = 1 << 7;

/// Where a ring is, in lines.
#[derive(Debug, Clone, Copy)]
pub struct Ring {
    /// The line on which the consumer says how far it has read.
    pub head: usize,
    /// The first slot.
    pub first: usize,
    /// How many there are: a power of two.
    pub lines: usize,
}

impl Ring {
    /// The longest entry. It fits even while the consumer has yet to tell of a quarter of the ring.
    pub const fn longest_entry(&self) -> usize {
        self.lines / 2 * PAYLOAD
    }

    fn slot(&self, position: u64) -> usize {
        self.first + (position as usize & (self.lines - 1))
    }
}

/// Room for one entry. The consumer sees nothing after it until it has been published.
#[derive(Debug)]
#[must_use]
pub struct Reservation {
    position: u64,
    length: usize,
}

/// The writing end.
pub struct Producer<B> {
    bus: B,
    ring: Ring,
    session: u64,
    tail: u64,
    head: u64,
    /// The bus reads that it has made.
    pub reads: u64,
}

impl<B: Bus> Producer<B> {
    /// A ring starts empty in each session, whatever its lines hold.
    pub fn new(bus: B, ring: Ring, session: u64) -> Self {
        Self { bus, ring, session, tail: 0, head: 0, reads: 0 }
    }

    /// Reads the consumer's head. One that has gone back, or past the tail, is ignored.
    pub fn refresh(&mut self) {
        let line = self.bus.read(self.ring.head);
        self.reads += 1;
        if unseal(&line, self.session, self.ring.head as u64).is_some()
            && (self.head..=self.tail).contains(&line[0])
        {
            self.head = line[0];
        }
    }

    /// `None` while the ring is full.
    #[inline]
    pub fn reserve(&mut self, length: usize) -> Option<Reservation> {
        assert!(length <= self.ring.longest_entry());
        let (position, end) = (self.tail, self.tail + length.div_ceil(PAYLOAD).max(1) as u64);
        if end - self.head > self.ring.lines as u64 {
            self.refresh();
        }
        (end - self.head <= self.ring.lines as u64).then(|| {
            self.tail = end;
            Reservation { position, length }
        })
    }

    /// Reservations may be published in any order. The bus must be flushed afterwards.
    #[inline]
    pub fn publish(&self, Reservation { position: start, length }: Reservation, mut entry: &[u8]) {
        assert_eq!(entry.len(), length);
        for position in start.. {
            let (part, mut bytes) =
                (entry.split_off(..entry.len().min(PAYLOAD)).unwrap_or_default(), [0; 64]);
            bytes[..part.len()].copy_from_slice(part);
            let words = to_words(&bytes);
            let tag = part.len() as u8
                | if position == start { FIRST } else { 0 }
                | if entry.is_empty() { 0 } else { MORE };
            self.bus.write(self.ring.slot(position), &seal(words, self.session, position, tag));
            if entry.is_empty() {
                return;
            }
        }
    }
}

/// The other side has sealed something that no producer would write.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("what it wrote makes no sense")]
pub struct Garbled;

/// The reading end.
pub struct Consumer<B> {
    bus: B,
    ring: Ring,
    session: u64,
    head: u64,
    told: u64,
    entry: Vec<u8>,
    /// The entry's other lines have yet to arrive.
    partial: bool,
    /// The bus reads that it has made.
    pub reads: u64,
}

impl<B: Bus> Consumer<B> {
    /// See [`Producer::new`].
    pub fn new(bus: B, ring: Ring, session: u64) -> Self {
        Self { bus, ring, session, head: 0, told: 0, entry: Vec::new(), partial: false, reads: 0 }
    }

    /// Writes its head for the producer.
    pub fn tell(&mut self) {
        self.told = self.head;
        self.bus.write(
            self.ring.head,
            &seal([self.head, 0, 0, 0, 0, 0, 0, 0], self.session, self.ring.head as u64, 0),
        );
        self.bus.flush();
    }

    /// The next entry, if all of it has arrived.
    #[inline]
    pub fn poll(&mut self) -> Result<Option<&[u8]>, Garbled> {
        loop {
            let line = self.bus.read(self.ring.slot(self.head));
            self.reads += 1;
            let Some(tag) = unseal(&line, self.session, self.head) else { return Ok(None) };
            if !self.partial {
                self.entry.clear();
            }
            let length = usize::from(tag & !(FIRST | MORE));
            let is_whole = length == PAYLOAD || (length < PAYLOAD && tag & MORE == 0);
            if (tag & FIRST != 0) == self.partial
                || !is_whole
                || self.entry.len() + length > self.ring.longest_entry()
            {
                return Err(Garbled);
            }
            self.entry.extend_from_slice(&line.map(u64::to_le_bytes).as_flattened()[..length]);
            (self.head, self.partial) = (self.head + 1, tag & MORE != 0);
            if (self.head - self.told) * 4 >= self.ring.lines as u64 {
                self.tell();
            }
            if !self.partial {
                return Ok(Some(&self.entry));
            }
        }
    }
}
