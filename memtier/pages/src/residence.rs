//! Which of a process's pages are in memory, and bringing chosen ones in, out or nearer.

use std::io;

use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::migrate::{advise, pages, touch};
use crate::pagemap::{Entry, Pagemap, move_pages};
use crate::{Addresses, Immovable, maps, page_size};

/// How much of an address space is looked at in one go. It is a whole number of huge pages.
const STRIDE: u64 = 2 << 20;

/// One look at a process. Each list is in order of address.
#[derive(Debug, Clone, Default)]
pub struct Residence {
    /// What it has mapped.
    pub present: Vec<Addresses>,
    /// What is in swap.
    pub swapped: Vec<Addresses>,
    /// Where files are mapped, whose pages leave no trace when they go.
    pub files: Vec<Addresses>,
}

/// Whether a list that is in order has an address.
pub fn includes(list: &[Addresses], address: u64) -> bool {
    list.get(list.partition_point(|it| it.end <= address)).is_some_and(|it| it.contains(&address))
}

impl Residence {
    /// Leaves out devices, locked pages and hugetlb.
    pub fn of(pid: u32) -> io::Result<Self> {
        let (mut pagemap, mut found) = (Pagemap::open(pid)?, Self::default());
        for mapping in maps::movable(pid, &mut Immovable::default())? {
            pagemap.runs(mapping.addresses.clone(), |run, is_present| {
                if is_present { &mut found.present } else { &mut found.swapped }.push(run);
            })?;
            found.files.extend(mapping.file.then_some(mapping.addresses));
        }
        Ok(found)
    }

    /// Whether a page could be brought back.
    pub fn is_away(&self, page: u64) -> bool {
        includes(&self.swapped, page)
            || includes(&self.files, page) && !includes(&self.present, page)
    }
}

fn advise_pages(pid: u32, pages: &[u64], advice: libc::c_int) -> io::Result<()> {
    let pid = Pid::from_raw(pid.cast_signed()).ok_or(io::ErrorKind::InvalidInput)?;
    let runs = pages.chunk_by(|a, b| a + page_size() == *b);
    let runs: Vec<Addresses> = runs.map(|run| run[0]..run[run.len() - 1] + page_size()).collect();
    advise(&pidfd_open(pid, PidfdFlags::empty())?, &runs, advice);
    Ok(())
}

/// Starts reading all of `cached` at once, and then maps those of them that are in `mapped`. A file's
/// pages are charged to the caller's cgroup.
pub fn fetch(pid: u32, cached: &[u64], mapped: &[u64]) -> io::Result<()> {
    advise_pages(pid, cached, libc::MADV_WILLNEED).map(|()| touch(pid, mapped))
}

/// Sends pages back to swap or to their files.
pub fn evict(pid: u32, pages: &[u64]) -> io::Result<()> {
    advise_pages(pid, pages, libc::MADV_PAGEOUT)
}

/// How far [`gather`] has come.
#[derive(Debug, Clone, Copy, Default)]
pub struct Gathered {
    /// In bytes.
    pub moved: u64,
    /// Where to go on, unless it has reached the end.
    pub next: Option<u64>,
}

/// Moves a process's pages to a node, from those nodes for which `is_astray` holds. It starts at an
/// address, and stops once it has moved `most` bytes or has looked at sixteen times that.
///
/// A file's pages that others map stay, since those may be another workload's.
pub fn gather(
    pid: u32,
    start: u64,
    to: u32,
    is_astray: impl Fn(u32) -> bool,
    most: u64,
) -> io::Result<Gathered> {
    let (mut pagemap, mut moved, mut seen) = (Pagemap::open(pid)?, 0, 0);
    for mapping in maps::movable(pid, &mut Immovable::default())? {
        let (mut rest, end) = (mapping.addresses.start.max(start), mapping.addresses.end);
        while let Some(first) = pagemap.first_present(rest..end)? {
            if moved >= most || seen / 16 >= most {
                return Ok(Gathered { moved, next: Some(first) });
            }
            rest = end.min((first / STRIDE + 1) * STRIDE);
            let is_ours = |it: Entry| it.is_present() && (!mapping.file || it.is_exclusive());
            let own = pages(&pagemap, std::slice::from_ref(&(first..rest)), is_ours)?;
            let own: Vec<u64> = own.into_iter().map(|(page, _)| page).collect();
            let placed = own.iter().zip(move_pages(pid, &own, None)?);
            let is_due = |node: i32| u32::try_from(node).is_ok_and(&is_astray);
            let due: Vec<u64> = placed.filter(|it| is_due(it.1)).map(|it| *it.0).collect();
            seen += rest - first;
            if !due.is_empty() {
                move_pages(pid, &due, Some(to))?;
                let arrived =
                    move_pages(pid, &due, None)?.into_iter().filter(|it| *it == to as i32);
                moved += arrived.count() as u64 * page_size();
            }
        }
    }
    Ok(Gathered { moved, next: None })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_is_away_if_it_is_in_swap_or_is_a_files_and_not_mapped() {
        let look = Residence {
            present: vec![0..2, 8..9],
            swapped: vec![2..3, 12..13],
            files: vec![6..7, 7..10],
        };
        assert!((0..14).filter(|page| look.is_away(*page)).eq([2, 6, 7, 9, 12]));
    }
}
