//! What swap costs in DRAM where it is zram, and which pages it would save nothing on.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use crate::pagemap::Pagemap;
use crate::{Addresses, page_size, read};

const SAMPLES: usize = 4;
/// In bits a byte. No compressor gains on more, and encrypted or compressed data has over 7.9.
const MOST_ENTROPY: f64 = 7.5;

/// The host's swap, in bytes.
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct Swap {
    /// On all devices.
    pub used: u64,
    /// The DRAM that zram takes for its part of that.
    pub in_dram: u64,
    /// The device that is filled first is a zram.
    pub compresses: bool,
}

impl Swap {
    /// As it is now.
    pub fn read() -> Self {
        let (mut swap, mut first) = (Self::default(), i64::MIN);
        for line in read("/proc/swaps").unwrap_or_default().lines().skip(1) {
            let words: Vec<&str> = line.split_whitespace().collect();
            let number =
                |index: usize| words.get(index).and_then(|it| it.parse().ok()).unwrap_or(0i64);
            let zram =
                line.strip_prefix("/dev/zram").and_then(|rest| rest.split_whitespace().next());
            let stat = zram.and_then(|it| read(format!("/sys/block/zram{it}/mm_stat")).ok());
            swap.used += number(3) as u64 * 1024;
            swap.in_dram +=
                stat.and_then(|it| it.split_whitespace().nth(2)?.parse().ok()).unwrap_or(0);
            if number(4) > first {
                (first, swap.compresses) = (number(4), zram.is_some());
            }
        }
        swap
    }

    /// The DRAM that so much of it takes, at the mean.
    pub fn cost_of(&self, bytes: u64) -> u64 {
        (bytes as f64 * self.in_dram as f64 / self.used.max(1) as f64) as u64
    }
}

fn entropy(bytes: &[u8]) -> f64 {
    let mut counts = [0u32; 256];
    bytes.iter().for_each(|byte| counts[usize::from(*byte)] += 1);
    let shares = counts.iter().filter(|it| **it > 0).map(|it| f64::from(*it) / bytes.len() as f64);
    shares.map(|share| -share * share.log2()).sum()
}

/// For each batch of a process, how many pages it has in DRAM if a few samples of them would not shrink.
pub fn incompressible(pid: u32, batches: &[Vec<Addresses>]) -> io::Result<Vec<Option<u32>>> {
    let (pagemap, memory) = (Pagemap::open(pid)?, File::open(format!("/proc/{pid}/mem"))?);
    let mut page = vec![0; page_size() as usize];
    let judge = |parts: &Vec<Addresses>| {
        let present = crate::migrate::pages(&pagemap, parts, |it| it.is_present())?;
        let mut samples = present.iter().step_by(present.len().div_ceil(SAMPLES).max(1));
        let is_noise = samples.all(|(at, _)| {
            memory.read_exact_at(&mut page, *at).is_ok() && entropy(&page) > MOST_ENTROPY
        });
        Ok((is_noise && !present.is_empty()).then_some(present.len() as u32))
    };
    batches.iter().map(judge).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn noise_is_told_from_text() {
        let mut noise = vec![0; 8 * page_size() as usize];
        io::Read::read_exact(&mut File::open("/dev/urandom").unwrap(), &mut noise).unwrap();
        let text = "a cold page of text ".repeat(noise.len() / 20).into_bytes();
        let inside = |bytes: &[u8]| {
            let start = (bytes.as_ptr() as u64).next_multiple_of(page_size());
            Vec::from_iter(Some(start..start + 6 * page_size()))
        };
        let found = incompressible(std::process::id(), &[inside(&noise), inside(&text)]);
        assert_eq!(found.unwrap(), [Some(6), None]);
    }
}
