//! Moves batches between the tiers, and looks at where their pages really are afterwards.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;

use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::pagemap::{Entry, Pagemap, move_pages};
use crate::{Addresses, Tier};

/// The kernel takes no more vectors in one call.
const IOV_MAX: usize = 1024;
const MOST_VOTES: usize = 1 << 22;

/// Which way.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    /// Out of DRAM.
    Demote,
    /// Into it. From a node, they go to this one.
    Promote(u32),
}

/// Some batches of one process.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub struct Order {
    pub pid: u32,
    pub tier: Tier,
    pub direction: Direction,
    /// Each batch's movable parts.
    pub batches: Vec<Vec<Addresses>>,
    /// For each, whether a file is mapped there.
    pub files: Vec<bool>,
}

/// What became of a batch, in pages.
#[derive(Debug, Clone, Copy, Default)]
pub struct Moved {
    /// They went where they should.
    pub moved: u32,
    /// They stayed, because another process maps them.
    pub shared: u32,
    /// They stayed for another reason: they are pinned or dirty, say, or there was no room.
    pub stuck: u32,
}

fn vectors(ranges: impl Iterator<Item = Addresses>) -> Vec<libc::iovec> {
    ranges
        .map(|range| libc::iovec {
            iov_base: range.start as _,
            iov_len: (range.end - range.start) as usize,
        })
        .collect()
}

/// A range that has changed since the survey fails alone, and shows as stuck.
pub(crate) fn advise(process: &OwnedFd, parts: &[Addresses], advice: libc::c_int) {
    for vector in vectors(parts.iter().cloned()) {
        // SAFETY: the vector is valid, and its addresses are followed only in the other process,
        // whose contents these two kinds of advice leave as they are.
        unsafe {
            libc::syscall(
                libc::SYS_process_madvise,
                process.as_raw_fd(),
                &raw const vector,
                1,
                advice,
                0,
            )
        };
    }
}

/// Reads a byte of each page, which maps it. Advice alone would leave it in the swap cache.
pub(crate) fn touch(pid: u32, pages: &[u64]) {
    for pages in pages.chunks(IOV_MAX) {
        let (mut sink, remote) =
            ([0u8; IOV_MAX], vectors(pages.iter().map(|page| *page..page + 1)));
        let local = libc::iovec { iov_base: sink.as_mut_ptr().cast(), iov_len: pages.len() };
        // SAFETY: the kernel writes at most `iov_len` bytes, which `sink` has.
        unsafe {
            libc::process_vm_readv(
                pid as _,
                &raw const local,
                1,
                remote.as_ptr(),
                remote.len() as _,
                0,
            )
        };
    }
}

pub(crate) fn pages(
    pagemap: &Pagemap,
    parts: &[Addresses],
    wanted: impl Fn(Entry) -> bool,
) -> io::Result<Vec<(u64, Entry)>> {
    let mut found = Vec::new();
    for part in parts {
        found.extend(pagemap.entries(part)?.into_iter().filter(|(_, entry)| wanted(*entry)));
    }
    Ok(found)
}

fn addresses(pages: &[(u64, Entry)]) -> Vec<u64> {
    pages.iter().map(|(address, _)| *address).collect()
}

/// For each batch of a process, the node other than the slow one that has its first or last page.
pub fn origins(pid: u32, batches: &[Vec<Addresses>], slow: u32) -> io::Result<Vec<Option<u32>>> {
    let pagemap = Pagemap::open(pid)?;
    let origin = |parts: &Vec<Addresses>| {
        let present = addresses(&pages(&pagemap, parts, Entry::is_present)?);
        let ends: Vec<u64> = present.first().into_iter().chain(present.last()).copied().collect();
        let nodes = move_pages(pid, &ends, None)?.into_iter();
        Ok(nodes.filter_map(|node| u32::try_from(node).ok()).find(|node| *node != slow))
    };
    batches.iter().map(origin).collect()
}

/// Carries out one target's orders.
#[derive(Default)]
pub struct Mover {
    /// For each frame that several processes map, how many of them have had it demoted. It moves to
    /// a slow node once all have, so no process has a page moved that it is using.
    votes: HashMap<u64, u64>,
    /// The batches that have voted, by process and first address.
    voters: HashSet<(u32, u64)>,
}

impl Mover {
    /// Says what became of each batch.
    pub fn run(&mut self, order: &Order) -> io::Result<Vec<Moved>> {
        let pid = Pid::from_raw(order.pid as i32).ok_or(io::ErrorKind::InvalidInput)?;
        let (process, pagemap) = (pidfd_open(pid, PidfdFlags::empty())?, Pagemap::open(order.pid)?);
        let batches = order.batches.iter();
        match (order.tier, order.direction) {
            (Tier::Swap, Direction::Demote) => {
                batches.map(|parts| page_out(&process, &pagemap, parts)).collect()
            }
            (Tier::Swap, _) => (batches.zip(&order.files))
                .map(|(parts, file)| {
                    page_in((!file).then_some(&process), order.pid, &pagemap, parts)
                })
                .collect(),
            (Tier::Node(slow), _) => self.migrate(order, &pagemap, slow),
        }
    }

    fn is_unanimous(&mut self, counts: &File, frame: u64, voting: bool) -> io::Result<bool> {
        let mut mappers = [0; 8];
        counts.read_exact_at(&mut mappers, frame * 8)?;
        if self.votes.len() >= MOST_VOTES && !self.votes.contains_key(&frame) {
            return Ok(false);
        }
        let votes = self.votes.entry(frame).or_default();
        *votes += u64::from(voting);
        Ok(*votes >= u64::from_ne_bytes(mappers))
    }

    /// In one call, since each interrupts every CPU, and a huge page takes several batches with it.
    fn migrate(&mut self, order: &Order, pagemap: &Pagemap, slow: u32) -> io::Result<Vec<Moved>> {
        let (pid, demoting) = (order.pid, order.direction == Direction::Demote);
        let (counts, mut outcomes) =
            (File::open("/proc/kpagecount")?, vec![Moved::default(); order.batches.len()]);
        let (mut due, mut owners) = (Vec::new(), Vec::new());
        for (batch, parts) in order.batches.iter().enumerate() {
            let present = pages(pagemap, parts, Entry::is_present)?;
            let shares = demoting && present.iter().any(|(_, entry)| !entry.is_exclusive());
            let voting = shares
                && self.voters.len() < MOST_VOTES
                && self.voters.insert((pid, parts[0].start));
            for ((address, entry), node) in
                present.iter().zip(move_pages(pid, &addresses(&present), None)?)
            {
                if node < 0 || (node == slow as i32) == demoting {
                    continue;
                }
                if !demoting
                    || entry.is_exclusive()
                    || self.is_unanimous(&counts, entry.frame(), voting)?
                {
                    due.push(*address);
                    owners.push(batch);
                } else {
                    outcomes[batch].shared += 1;
                }
            }
        }
        let to = if let Direction::Promote(node) = order.direction { node } else { slow };
        if !due.is_empty()
            && let Err(error) = move_pages(pid, &due, Some(to))
            && error.raw_os_error() != Some(libc::ENOMEM)
        {
            return Err(error);
        }
        for (batch, node) in owners.into_iter().zip(move_pages(pid, &due, None)?) {
            *if node == to as i32 {
                &mut outcomes[batch].moved
            } else {
                &mut outcomes[batch].stuck
            } += 1;
        }
        Ok(outcomes)
    }
}

/// The kernel reports success whether or not it freed anything.
fn page_out(process: &OwnedFd, pagemap: &Pagemap, parts: &[Addresses]) -> io::Result<Moved> {
    let mut left = pages(pagemap, parts, Entry::is_present)?;
    let before = left.len() as u32;
    if left.iter().any(|(_, entry)| entry.is_exclusive()) {
        advise(process, parts, libc::MADV_PAGEOUT);
        left = pages(pagemap, parts, Entry::is_present)?;
    }
    let stuck = left.iter().filter(|(_, entry)| entry.is_exclusive()).count() as u32;
    Ok(Moved {
        moved: before.saturating_sub(left.len() as u32),
        shared: left.len() as u32 - stuck,
        stuck,
    })
}

/// Shared memory comes back to the page cache, which is not counted. A file gets no advice, and so no
/// `process`: the kernel would charge its pages and their reading to our own cgroup.
fn page_in(
    process: Option<&OwnedFd>,
    pid: u32,
    pagemap: &Pagemap,
    parts: &[Addresses],
) -> io::Result<Moved> {
    let swapped = addresses(&pages(pagemap, parts, Entry::is_swapped)?);
    process.inspect(|process| advise(process, parts, libc::MADV_WILLNEED));
    touch(pid, &swapped);
    let stuck = pages(pagemap, parts, Entry::is_swapped)?.len() as u32;
    Ok(Moved { moved: (swapped.len() as u32).saturating_sub(stuck), shared: 0, stuck })
}
