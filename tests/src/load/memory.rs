//! Workloads that take memory: an allocator, and a loop over a mapped file.

use std::fs::File;
use std::hint::black_box;
use std::io::Write;

use rustix::mm::{
    Advice, MapFlags, MprotectFlags, ProtFlags, madvise, mmap, mmap_anonymous, mprotect,
};
use serde::{Deserialize, Serialize};

use super::{now, sleep_until};

pub const PAGE: usize = 4096;
pub const HUGE_PAGE: usize = 2 << 20;

/// Anonymous memory that is never unmapped, aligned for huge pages and using them or not.
pub fn anonymous(bytes: usize, huge: bool) -> &'static mut [u8] {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: a new mapping overlaps nothing, and the slice lies within it and is its only user.
    unsafe {
        let base =
            mmap_anonymous(std::ptr::null_mut(), bytes + HUGE_PAGE, access, MapFlags::PRIVATE);
        let base = base.expect("memory").cast::<u8>();
        let start = base.add(base.align_offset(HUGE_PAGE));
        let advice = if huge { Advice::LinuxHugepage } else { Advice::LinuxNoHugepage };
        madvise(start.cast(), bytes, advice).expect("transparent huge pages");
        std::slice::from_raw_parts_mut(start, bytes)
    }
}

/// A whole file, for reading. Nothing may write it meanwhile.
pub fn mapped(path: &str) -> &'static [u8] {
    let file = File::open(path).expect("the file");
    let bytes = file.metadata().expect("its size").len() as usize;
    // SAFETY: a new mapping overlaps nothing and is never unmapped, and tests leave the file alone.
    unsafe {
        let base = mmap(std::ptr::null_mut(), bytes, ProtFlags::READ, MapFlags::SHARED, &file, 0);
        std::slice::from_raw_parts(base.expect("a mapping").cast(), bytes)
    }
}

/// Says "ready", and waits for SIGUSR1.
fn await_go() {
    // SAFETY: the set is initialised before it is used, and the calls only read it.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sigemptyset(&raw mut set);
        libc::sigaddset(&raw mut set, libc::SIGUSR1);
        libc::sigprocmask(libc::SIG_BLOCK, &raw const set, std::ptr::null_mut());
        println!("ready");
        libc::sigwait(&raw const set, &mut 0);
    }
}

#[derive(clap::Args)]
pub struct Allocate {
    pub mib: usize,
    /// Uses no huge pages.
    #[arg(long)]
    pub small: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    /// The longest that 2 MiB took.
    pub longest_stall_ms: f64,
    pub total_ms: f64,
}

/// On SIGUSR1, touches the memory at full speed and reports. It keeps the memory until it is killed.
pub fn allocate(args: &Allocate) -> ! {
    let memory = anonymous(args.mib << 20, !args.small);
    await_go();
    let (began, mut longest) = (now(), 0);
    for chunk in memory.chunks_mut(HUGE_PAGE) {
        let start = now();
        chunk.iter_mut().step_by(PAGE).for_each(|byte| *byte = 1);
        black_box(chunk);
        longest = longest.max(now() - start);
    }
    let report =
        Report { longest_stall_ms: longest as f64 / 1e6, total_ms: (now() - began) as f64 / 1e6 };
    let _ = writeln!(std::io::stdout(), "{}", serde_json::json!(report));
    loop {
        std::thread::park();
    }
}

/// Reads a page in every four of a mapped file, five times a second. It is ready after one pass.
pub fn reread(path: &str) -> ! {
    let (file, mut ready) = (mapped(path), false);
    loop {
        file.iter().step_by(4 * PAGE).for_each(|byte| _ = black_box(*byte));
        if !std::mem::replace(&mut ready, true) {
            println!("ready");
        }
        sleep_until(now() + 200_000_000);
    }
}

/// An emulated TLB is large, and hides accesses from the page tables until it is flushed.
pub struct Flusher(&'static mut [u8]);

impl Default for Flusher {
    fn default() -> Self {
        Self(anonymous(64 * PAGE, false))
    }
}

impl Flusher {
    pub fn flush(&mut self) {
        self.0.iter_mut().step_by(PAGE).for_each(|byte| *byte = 1);
        for access in [MprotectFlags::READ, MprotectFlags::READ | MprotectFlags::WRITE] {
            // SAFETY: the pages are ours, and are writable again before they are next written.
            unsafe { mprotect(self.0.as_mut_ptr().cast(), self.0.len(), access) }
                .expect("our pages");
        }
    }
}
