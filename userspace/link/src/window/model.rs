//! A backing that behaves as a real bus may, for tests and benchmarks.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::bus::{Bus, Doorbell, Line, RawLine, to_words};
use super::lock;

/// What the Wave paper measured for a host's MMIO.
const READ: Duration = Duration::from_nanos(750);
const WRITE: Duration = Duration::from_nanos(50);

struct InFlight {
    /// Each write, with a bit for each of its words that has yet to arrive.
    writes: Vec<(usize, Line, u8)>,
    random: fastrand::Rng,
}

/// Counts and charges for each line that is read or written. Writes are held until a flush, and then
/// arrive in any order and in pieces; only those to one line keep their order.
pub struct Model<B> {
    inner: B,
    in_flight: Mutex<InFlight>,
    held: bool,
    reads: AtomicU64,
    writes: AtomicU64,
}

fn charge(began: Instant, cost: Duration) {
    while began.elapsed() < cost {}
}

impl<B: Bus> Model<B> {
    /// The seed decides the order of arrival.
    pub fn new(inner: B, seed: u64) -> Self {
        let in_flight =
            Mutex::new(InFlight { writes: Vec::new(), random: fastrand::Rng::with_seed(seed) });
        Self { inner, in_flight, held: false, reads: AtomicU64::new(0), writes: AtomicU64::new(0) }
    }

    /// One whose writes arrive only by [`Self::deliver`], however long after a flush.
    pub fn held(inner: B, seed: u64) -> Self {
        Self { held: true, ..Self::new(inner, seed) }
    }

    /// The lines read, and written.
    pub fn traffic(&self) -> (u64, u64) {
        (self.reads.load(Relaxed), self.writes.load(Relaxed))
    }

    /// Lets up to so many pieces arrive.
    pub fn deliver(&self, pieces: usize) {
        let InFlight { writes, random } = &mut *lock(&self.in_flight);
        for _ in 0..pieces {
            // From among the oldest, as a small buffer would.
            let Some(pick) = writes.get(random.usize(..writes.len().clamp(1, 16))) else { return };
            let index = writes.iter().position(|write| write.0 == pick.0).unwrap_or(0);
            let (line, words, waiting) = &mut writes[index];
            let arriving = if random.bool() { *waiting } else { *waiting & random.u8(..) };
            let before = self.inner.read(*line);
            self.inner.write(
                *line,
                &std::array::from_fn(|word| {
                    if arriving >> word & 1 != 0 { words[word] } else { before[word] }
                }),
            );
            *waiting &= !arriving;
            if *waiting == 0 {
                writes.remove(index);
            }
        }
    }
}

impl<B: Bus> Bus for Model<B> {
    fn read(&self, line: usize) -> Line {
        self.reads.fetch_add(1, Relaxed);
        (charge(Instant::now(), READ), self.inner.read(line)).1
    }

    fn write(&self, line: usize, words: &Line) {
        let began = Instant::now();
        self.writes.fetch_add(1, Relaxed);
        lock(&self.in_flight).writes.push((line, *words, u8::MAX));
        charge(began, WRITE);
    }

    /// One line of a run is held like any other write, which is enough to make the whole of it late.
    fn write_run(&self, first: usize, lines: &[RawLine]) {
        let (began, mut in_flight) = (Instant::now(), lock(&self.in_flight));
        let late = in_flight.random.usize(..lines.len().max(1));
        let Some((bytes, after)) = lines[late..].split_first() else { return };
        in_flight.writes.push((first + late, to_words(bytes), u8::MAX));
        drop(in_flight);
        self.writes.fetch_add(lines.len() as u64, Relaxed);
        self.inner.write_run(first, &lines[..late]);
        self.inner.write_run(first + late + 1, after);
        charge(began, WRITE * lines.len() as u32);
    }

    fn flush(&self) {
        if !self.held {
            self.deliver(usize::MAX);
        }
    }

    fn doorbell(&self) -> Doorbell {
        self.inner.doorbell()
    }

    fn ring(&self, bell: usize) {
        self.writes.fetch_add(1, Relaxed);
        charge(Instant::now(), WRITE);
        self.inner.ring(bell);
    }

    fn rung(&self, bell: usize) -> u32 {
        self.inner.rung(bell)
    }

    fn wait(&self, bell: usize, seen: u32, limit: Duration) {
        self.inner.wait(bell, seen, limit);
    }
}
