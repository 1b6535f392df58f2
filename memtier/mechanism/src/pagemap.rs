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
        self.0 >> 62 & 1 != 0
    }

    pub fn is_exclusive(self) -> bool {
        self.0 >> 56 & 1 != 0
    }

    pub fn frame(self) -> u64 {
        self.0 & ((1 << 55) - 1)
    }
}

pub struct Pagemap(File, Vec<[u64; 3]>);

impl Pagemap {
    pub fn open(pid: u32) -> io::Result<Self> {
        Ok(Self(File::open(format!("/proc/{pid}/pagemap"))?, vec![[0; 3]; 512]))
    }

    /// Shows `each` the runs of pages that are present (true) or in swap. Holes cost next to nothing.
    pub fn runs(
        &mut self,
        mut addresses: Addresses,
        mut each: impl FnMut(Addresses, bool),
    ) -> io::Result<()> {
        while !addresses.is_empty() {
            let mut args = ScanArgs {
                size: size_of::<ScanArgs>() as u64,
                start: addresses.start,
                end: addresses.end,
                vec: self.1.as_mut_ptr() as u64,
                vec_len: self.1.len() as u64,
                category_inverted: PAGE_IS_PFNZERO,
                category_mask: PAGE_IS_PFNZERO,
                category_anyof_mask: PAGE_IS_PRESENT | PAGE_IS_SWAPPED,
                return_mask: PAGE_IS_PRESENT | PAGE_IS_SWAPPED,
                ..ScanArgs::default()
            };
            // SAFETY: the kernel writes only `args` and at most `vec_len` regions of three words at `vec`.
            let count =
                unsafe { libc::ioctl(self.0.as_raw_fd(), PAGEMAP_SCAN as _, &raw mut args) };
            let runs = &self.1[..usize::try_from(count).map_err(|_| io::Error::last_os_error())?];
            runs.iter()
                .for_each(|[start, end, kind]| each(*start..*end, kind & PAGE_IS_PRESENT != 0));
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
        self.0.read_exact_at(&mut bytes, addresses.start / page * 8)?;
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
