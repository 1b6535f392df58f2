//! The window as lines of 64 bytes, and the validity word that each line ends with.

use std::sync::Arc;
use std::time::Duration;

/// Seven words of payload, and the validity word.
pub type Line = [u64; 8];

/// A line that is all payload.
pub type RawLine = [u8; 64];

#[inline]
pub fn to_words(line: &RawLine) -> Line {
    std::array::from_fn(|index| u64::from_le_bytes(line.as_chunks().0[index]))
}

/// How a side can be woken.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Doorbell {
    /// It must poll.
    None,
    /// By a side that maps the same file under the same kernel.
    Futex,
    /// By the device.
    Interrupt,
}

/// A backing. Only each word of a line is written whole.
pub trait Bus: Send + Sync {
    /// Later reads and writes are ordered after it.
    fn read(&self, line: usize) -> Line;
    /// It may stay on this side until [`Self::flush`].
    fn write(&self, line: usize, words: &Line);
    /// Sends the writes so far on their way.
    fn flush(&self);

    /// Reads lines that follow one another.
    fn read_run(&self, first: usize, lines: &mut [RawLine]) {
        for (line, bytes) in (first..).zip(lines) {
            bytes.copy_from_slice(self.read(line).map(u64::to_le_bytes).as_flattened());
        }
    }
    /// Writes such lines.
    fn write_run(&self, first: usize, lines: &[RawLine]) {
        (first..).zip(lines).for_each(|(line, bytes)| self.write(line, &to_words(bytes)));
    }

    /// What [`Self::wait`] waits for.
    fn doorbell(&self) -> Doorbell {
        Doorbell::None
    }
    /// Wakes the other side, if there is a way to. A bell has a line of its own.
    fn ring(&self, _bell: usize) {}
    /// A number that changes when a bell is rung. It costs no bus read.
    fn rung(&self, _bell: usize) -> u32 {
        0
    }
    /// Sleeps until the bell's number is no longer `seen`, or for as long as `limit` at most.
    fn wait(&self, _bell: usize, _seen: u32, limit: Duration) {
        std::thread::sleep(limit);
    }
}

impl<B: Bus + ?Sized> Bus for Arc<B> {
    fn read(&self, line: usize) -> Line {
        B::read(self, line)
    }

    fn write(&self, line: usize, words: &Line) {
        B::write(self, line, words);
    }

    fn flush(&self) {
        B::flush(self);
    }

    fn read_run(&self, first: usize, lines: &mut [RawLine]) {
        B::read_run(self, first, lines);
    }

    fn write_run(&self, first: usize, lines: &[RawLine]) {
        B::write_run(self, first, lines);
    }

    fn doorbell(&self) -> Doorbell {
        B::doorbell(self)
    }

    fn ring(&self, bell: usize) {
        B::ring(self, bell);
    }

    fn rung(&self, bell: usize) -> u32 {
        B::rung(self, bell)
    }

    fn wait(&self, bell: usize, seen: u32, limit: Duration) {
        B::wait(self, bell, seen, limit);
    }
}

/// From the top: 32 bits of checksum, the low 24 of the position, and a tag.
///
/// The position tells a line from the last lap's, and the checksum a whole line from one that has
/// only partly arrived or is of another session. So a line takes one write, with no fence inside it.
#[inline]
fn validity(line: &Line, session: u64, position: u64, tag: u8) -> u64 {
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    let fold = |a: u64, b: u64| {
        let product = u128::from(a) * u128::from(b);
        product as u64 ^ (product >> 64) as u64
    };
    let low = (position & 0xff_ffff) << 8 | u64::from(tag);
    let term = |(index, word): (u64, &u64)| fold(word ^ ODD.wrapping_mul(index), ODD ^ index << 1);
    let sum = (1..).zip(&line[..7]).map(term).fold(0, u64::wrapping_add);
    fold(sum ^ session ^ low, ODD) << 32 | low
}

#[inline]
pub fn seal(mut line: Line, session: u64, position: u64, tag: u8) -> Line {
    line[7] = validity(&line, session, position, tag);
    line
}

/// Its tag, if it is whole and belongs here.
#[inline]
pub fn unseal(line: &Line, session: u64, position: u64) -> Option<u8> {
    let tag = line[7] as u8;
    (line[7] >> 8 & 0xff_ffff == position & 0xff_ffff
        && line[7] == validity(line, session, position, tag))
    .then_some(tag)
}
