//! A bulk area: frames of bytes that go one way, each a sealed line and then its body as it is.
//!
//! A body has one checksum, in the frame's first line, so that all 64 bytes of its lines are payload.
//! Until that fits, some of the frame has yet to arrive.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::bus::{Bus, RawLine, seal, unseal};
use super::ring::Garbled;

/// A body that has not arrived this long after its first line never will.
const LATEST: Duration = Duration::from_secs(2);

/// Where an area is, in lines.
#[derive(Debug, Clone, Copy)]
pub struct Area {
    /// The line on which the reader says how far it has read.
    pub head: usize,
    /// The reader's.
    pub bell: usize,
    pub first: usize,
    pub lines: usize,
}

impl Area {
    /// The longest body. It fits even while the reader has yet to tell of a quarter of the area.
    pub const fn longest(&self) -> usize {
        self.lines / 4 * 64
    }

    fn slot(&self, position: u64) -> usize {
        self.first + (position % self.lines as u64) as usize
    }

    /// The parts of a body before and after the area's end, each with the line where it starts.
    fn runs(&self, position: u64, lines: usize) -> [(usize, Range<usize>); 2] {
        let slot = self.slot(position);
        let before = lines.min(self.first + self.lines - slot);
        [(slot, 0..before), (self.first, before..lines)]
    }
}

/// What a frame says beside its body.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Head {
    pub kind: u8,
    pub stream: u64,
    pub value: u64,
}

fn checksum(body: &[u8]) -> u64 {
    rapidhash::v3::rapidhash_v3(body)
}

/// Frames that are ready for the bus.
pub struct Batch {
    longest: usize,
    /// Each with its body's length and checksum.
    frames: Vec<(Head, usize, u64)>,
    lines: Vec<RawLine>,
    used: usize,
}

impl Batch {
    pub fn new(area: Area) -> Self {
        Self { longest: area.longest(), frames: Vec::new(), lines: Vec::new(), used: 0 }
    }

    /// Where the next frame's body goes.
    pub fn room(&mut self) -> &mut [u8] {
        let end = self.used + self.longest / 64;
        self.lines.resize(end.max(self.lines.len()), [0; 64]);
        self.lines[self.used..end].as_flattened_mut()
    }

    /// Adds a frame whose body is the first bytes of [`Self::room`].
    pub fn push(&mut self, head: Head, length: usize) {
        let sum = checksum(&self.room()[..length]);
        self.frames.push((head, length, sum));
        self.used += length.div_ceil(64);
    }

    pub fn bytes(&self) -> usize {
        self.used * 64
    }
}

/// The writing end.
pub struct Writer<B> {
    bus: B,
    area: Area,
    session: u64,
    tail: u64,
    head: u64,
}

impl<B: Bus> Writer<B> {
    pub fn new(bus: B, area: Area, session: u64) -> Self {
        Self { bus, area, session, tail: 0, head: 0 }
    }

    fn has_room(&mut self, lines: usize) -> bool {
        let end = self.tail + lines as u64;
        if end - self.head > self.area.lines as u64 {
            let line = self.bus.read(self.area.head);
            if unseal(&line, self.session, self.area.head as u64).is_some()
                && (self.head..=self.tail).contains(&line[0])
            {
                self.head = line[0];
            }
        }
        end - self.head <= self.area.lines as u64
    }

    /// Empties the batch. While the area is full it waits, for as long as `go_on` says.
    pub fn write(&mut self, batch: &mut Batch, go_on: impl Fn() -> bool) {
        let mut rest = &batch.lines[..std::mem::take(&mut batch.used)];
        let mut unannounced = false;
        for (head, length, sum) in batch.frames.drain(..) {
            let body = rest.split_off(..length.div_ceil(64)).unwrap_or_default();
            let mut full_since = None;
            while !self.has_room(1 + body.len()) {
                if std::mem::take(&mut unannounced) {
                    self.announce();
                }
                match full_since.get_or_insert_with(Instant::now).elapsed() {
                    _ if !go_on() => return,
                    waited if waited < Duration::from_micros(30) => std::thread::yield_now(),
                    waited => std::thread::sleep((waited / 2).min(Duration::from_millis(5))),
                }
            }
            for (line, run) in self.area.runs(self.tail + 1, body.len()) {
                self.bus.write_run(line, &body[run]);
            }
            let words = [head.stream, head.value, length as u64, sum, 0, 0, 0, 0];
            let first = seal(words, self.session, self.tail, head.kind);
            self.bus.write(self.area.slot(self.tail), &first);
            (self.tail, unannounced) = (self.tail + 1 + body.len() as u64, true);
        }
        if unannounced {
            self.announce();
        }
    }

    fn announce(&self) {
        self.bus.flush();
        self.bus.ring(self.area.bell);
    }
}

/// The reading end.
pub struct Reader<B> {
    bus: B,
    area: Area,
    session: u64,
    head: u64,
    told: u64,
    body: Vec<RawLine>,
    torn_since: Option<Instant>,
}

impl<B: Bus> Reader<B> {
    pub fn new(bus: B, area: Area, session: u64) -> Self {
        let body = vec![[0; 64]; area.longest() / 64];
        Self { bus, area, session, head: 0, told: 0, body, torn_since: None }
    }

    /// Whether a frame has arrived in part. Its bell may have rung already.
    pub fn is_torn(&self) -> bool {
        self.torn_since.is_some()
    }

    /// The next frame, if all of it has arrived.
    pub fn poll(&mut self) -> Result<Option<(Head, &[u8])>, Garbled> {
        let line = self.bus.read(self.area.slot(self.head));
        let Some(kind) = unseal(&line, self.session, self.head) else { return Ok(None) };
        let [stream, value, length, sum, ..] = line;
        let length = usize::try_from(length).ok().filter(|it| *it <= self.area.longest());
        let length = length.ok_or(Garbled)?;
        for (line, run) in self.area.runs(self.head + 1, length.div_ceil(64)) {
            self.bus.read_run(line, &mut self.body[run]);
        }
        let body = &self.body.as_flattened()[..length];
        if checksum(body) != sum {
            let is_late = self.torn_since.get_or_insert_with(Instant::now).elapsed() > LATEST;
            return if is_late { Err(Garbled) } else { Ok(None) };
        }
        (self.head, self.torn_since) = (self.head + 1 + length.div_ceil(64) as u64, None);
        if (self.head - self.told) * 4 >= self.area.lines as u64 {
            self.told = self.head;
            let words = [self.head, 0, 0, 0, 0, 0, 0, 0];
            self.bus.write(self.area.head, &seal(words, self.session, self.area.head as u64, 0));
            self.bus.flush();
        }
        Ok(Some((Head { kind, stream, value }, body)))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::{Mapped, Model};
    use super::*;

    const AREA: Area = Area { head: 6, bell: 8, first: 64, lines: 20 };

    proptest! {
        #[test]
        fn frames_arrive_whole_and_in_order_however_their_lines_do(
            bodies in prop::collection::vec(prop::collection::vec(any::<u8>(), 0..=AREA.longest()), 1..20),
            seed: u64,
        ) {
            let folder = tempfile::tempdir().unwrap();
            let map = || Mapped::file(&folder.path().join("region")).unwrap();
            let bus = std::sync::Arc::new(Model::held(map(), seed));
            let (mut writer, mut batch) = (Writer::new(bus.clone(), AREA, 7), Batch::new(AREA));
            let mut reader = Reader::new(map(), AREA, 7);
            for (stream, body) in (0..).zip(&bodies) {
                let head = Head { kind: 1, stream, value: seed };
                batch.room()[..body.len()].copy_from_slice(body);
                batch.push(head, body.len());
                writer.write(&mut batch, || false);
                let arrived = (0..1000).find_map(|_| {
                    bus.deliver(1);
                    reader.poll().unwrap().map(|(head, body)| (head, body.to_vec()))
                });
                prop_assert_eq!(arrived, Some((head, body.clone())));
                bus.deliver(usize::MAX);
            }
        }
    }
}
