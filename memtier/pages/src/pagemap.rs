//! Where a process's pages are, by /proc/PID/pagemap and `move_pages`.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use crate::{Addresses, page_size};

/// `_IOWR('f', 16, struct pm_scan_arg)`, from Linux 6.7.
const PAGEMAP_SCAN: u32 = 0xc060_6610;
const PAGE_IS_PRESENT: u64 = 1 << 3;
const PAGE_IS_SWAPPED: u64 = 1 << 4;
const PAGE_IS_PFNZERO: u64 = 1 << 5;
/// From Linux 6.15. A guard page, such as glibc puts in a thread's stack, also counts as swapped.
const PAGE_IS_GUARD: u64 = 1 << 8;
const MPOL_MF_MOVE_ALL: libc::c_int = 1 << 2;

#[repr(C)]
#[derive(Default)]
struct ScanArgs {
    size: u64,
    flags: u64,
    start: u64,
    end: u64,
    walk_end: u64,
    vec: u64,
    vec_len: u64,
    max_pages: u64,
    category_inverted: u64,
    category_mask: u64,
    category_anyof_mask: u64,
    return_mask: u64,
}

/// One page's word in the file.
#[derive(Clone, Copy)]
pub struct Entry(u64);

impl Entry {
    pub fn is_present(self) -> bool {
        self.0 >> 63 != 0
    }

    pub fn is_swapped(self) -> bool {
        let is_guard = self.0 >> 58 & 1 != 0;
        self.0 >> 62 & 1 != 0 && !is_guard
    }

    pub fn is_exclusive(self) -> bool {
        self.0 >> 56 & 1 != 0
    }

    pub fn frame(self) -> u64 {
        self.0 & ((1 << 55) - 1)
    }
}

pub struct Pagemap {
    file: File,
    regions: Vec<[u64; 3]>,
    /// The categories that a scan leaves out.
    ignored: u64,
}

impl Pagemap {
    pub fn open(pid: u32) -> io::Result<Self> {
        let file = File::open(format!("/proc/{pid}/pagemap"))?;
        // Older kernels open it for a process that has exited, and then oops on a scan. This fails there.
        file.read_exact_at(&mut [0; 8], 0)?;
        Ok(Self { file, regions: vec![[0; 3]; 512], ignored: PAGE_IS_PFNZERO | PAGE_IS_GUARD })
    }

    /// Shows `each` the runs of pages that are present (true) or in swap. Holes cost next to nothing.
    pub fn runs(
        &mut self,
        addresses: Addresses,
        each: impl FnMut(Addresses, bool),
    ) -> io::Result<()> {
        self.scan(addresses, false, each)
    }

    /// The first page there that is present.
    pub fn first_present(&mut self, addresses: Addresses) -> io::Result<Option<u64>> {
        let mut first = None;
        self.scan(addresses, true, |run, _| first = Some(run.start)).map(|()| first)
    }

    fn scan(
        &mut self,
        mut addresses: Addresses,
        only_first: bool,
        mut each: impl FnMut(Addresses, bool),
    ) -> io::Result<()> {
        while !addresses.is_empty() {
            let mut args = ScanArgs {
                size: size_of::<ScanArgs>() as u64,
                start: addresses.start,
                end: addresses.end,
                vec: self.regions.as_mut_ptr() as u64,
                vec_len: self.regions.len() as u64,
                category_inverted: self.ignored,
                category_mask: self.ignored,
                max_pages: only_first.into(),
                category_anyof_mask: PAGE_IS_PRESENT | if only_first { 0 } else { PAGE_IS_SWAPPED },
                return_mask: PAGE_IS_PRESENT | PAGE_IS_SWAPPED,
                ..ScanArgs::default()
            };
            // SAFETY: the kernel writes only `args` and at most `vec_len` regions of three words at `vec`.
            let count =
                unsafe { libc::ioctl(self.file.as_raw_fd(), PAGEMAP_SCAN as _, &raw mut args) };
            let runs = match usize::try_from(count).map_err(|_| io::Error::last_os_error()) {
                Err(error)
                    if error.raw_os_error() == Some(libc::EINVAL)
                        && self.ignored & PAGE_IS_GUARD != 0 =>
                {
                    self.ignored &= !PAGE_IS_GUARD;
                    continue;
                }
                count => &self.regions[..count?],
            };
            runs.iter()
                .for_each(|[start, end, kind]| each(*start..*end, kind & PAGE_IS_PRESENT != 0));
            if only_first {
                break;
            }
            // Some kernels leave `walk_end` behind the last run that they return.
            let reached = runs.last().map_or(args.walk_end, |[_, end, _]| args.walk_end.max(*end));
            addresses.start = if reached > addresses.start { reached } else { addresses.end };
        }
        Ok(())
    }

    /// Each page's address and entry.
    pub fn entries(&self, addresses: &Addresses) -> io::Result<Vec<(u64, Entry)>> {
        let page = page_size();
        let mut bytes = vec![0; ((addresses.end - addresses.start) / page * 8) as usize];
        self.file.read_exact_at(&mut bytes, addresses.start / page * 8)?;
        let entries = bytes.as_chunks::<8>().0.iter().map(|word| Entry(u64::from_ne_bytes(*word)));
        Ok(addresses.clone().step_by(page as usize).zip(entries).collect())
    }
}

/// Each page's node, or a negative errno. With `to`, it moves them there instead, and what it returns
/// is not to be relied on.
pub fn move_pages(pid: u32, pages: &[u64], to: Option<u32>) -> io::Result<Vec<i32>> {
    let mut status = vec![-libc::ENOENT; pages.len()];
    let nodes = to.map(|node| vec![node as libc::c_int; pages.len()]);
    let nodes_at = nodes.as_ref().map_or(std::ptr::null(), |nodes| nodes.as_ptr());
    let flags = if to.is_some() { MPOL_MF_MOVE_ALL } else { 0 };
    // SAFETY: each array has an element for every page, and the addresses are not followed in this process.
    let result = unsafe {
        libc::syscall(
            libc::SYS_move_pages,
            pid,
            pages.len(),
            pages.as_ptr(),
            nodes_at,
            status.as_mut_ptr(),
            flags,
        )
    };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(status) }
}

#[cfg(test)]
mod tests {
    use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};

    use super::*;

    #[test]
    fn a_process_that_has_exited_is_never_scanned() {
        let mut child = std::process::Command::new("true").spawn().unwrap();
        let unreaped = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        waitid(WaitId::Pid(Pid::from_child(&child)), unreaped).unwrap();
        assert!(Pagemap::open(child.id()).is_err());
        assert!(Pagemap::open(std::process::id()).is_ok());
        child.wait().unwrap();
    }
}
