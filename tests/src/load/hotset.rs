//! A buffer of which a fifth is in use. SIGUSR1 moves that fifth, and SIGUSR2 asks where the pages
//! are. SIGTERM checks every page's contents.

use std::fs::File;
use std::hint::black_box;
use std::path::Path;

use rand::{Rng, SeedableRng, rngs::SmallRng, seq::SliceRandom};
use rustix::mm::{MapFlags, ProtFlags, mlock, mmap, mmap_anonymous};
use serde::{Deserialize, Serialize};

use super::memory::{Flusher, HUGE_PAGE, PAGE, anonymous};
use super::now;

const BATCH: usize = 256 << 10;
const WORDS: usize = PAGE / 8;
const MADV_GUARD_INSTALL: libc::c_int = 102;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Kind {
    Anonymous,
    Shared,
    File,
}

#[derive(clap::Args)]
pub struct Args {
    pub mib: usize,
    #[arg(long, default_value = "anonymous")]
    pub kind: Kind,
    /// Scatters the hot set page by page, and not in whole batches.
    #[arg(long)]
    pub pages: bool,
    /// The pause between two passes over the hot set.
    #[arg(long, default_value_t = 8)]
    pub pause_ms: u64,
    /// Each pass also reads the next cold page, which is too seldom for a scan to see.
    #[arg(long)]
    pub stray: bool,
    /// Also holds this much locked memory.
    #[arg(long, default_value_t = 0)]
    pub locked_mib: usize,
    /// Also holds one hugetlb page.
    #[arg(long)]
    pub hugetlb: bool,
    /// Also holds this much in guard pages, on kernels that have them.
    #[arg(long, default_value_t = 0)]
    pub guard_mib: usize,
    /// A child shares the buffer, and sleeps.
    #[arg(long)]
    pub fork: bool,
    /// Leaves its TLB alone, as a real program does.
    #[arg(long)]
    pub no_flush: bool,
    /// Fills the buffer with what no compressor can shrink.
    #[arg(long)]
    pub noise: bool,
    /// Gives no MADV_RANDOM, under which the kernel's reclaim takes no notice of accesses.
    #[arg(long)]
    pub unadvised: bool,
}

/// A page is away if it is not mapped from the node of the process's CPU.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Report {
    pub hot_away: f64,
    pub cold_away: f64,
    pub passes: u64,
    /// The time that they took.
    pub busy_seconds: f64,
    /// Pages that do not hold what they should. Only SIGTERM counts them.
    pub corrupt: usize,
}

fn stamp(page: usize, word: usize) -> u64 {
    ((page * WORDS + word) as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

fn stamps() -> impl Iterator<Item = usize> {
    (0..WORDS).step_by(73)
}

/// Filled, and aligned to batches. It is never unmapped.
fn buffer(args: &Args) -> &'static [u64] {
    let (bytes, access) = (args.mib << 20, ProtFlags::READ | ProtFlags::WRITE);
    let (at, shared) =
        (anonymous(bytes, false).as_mut_ptr().cast(), MapFlags::SHARED | MapFlags::FIXED);
    let file = (args.kind == Kind::File).then(|| {
        let file = tempfile::tempfile_in("/var/tmp").expect("a file");
        file.set_len(bytes as u64).expect("room");
        file
    });
    // SAFETY: the new mapping replaces one of ours of the same size, which nothing else refers to.
    let words = unsafe {
        match (args.kind, &file) {
            (_, Some(file)) => mmap(at, bytes, access, shared, file, 0),
            (Kind::Shared, _) => mmap_anonymous(at, bytes, access, shared),
            _ => Ok(at),
        }
        .expect("a mapping");
        // Large folios have one accessed bit for many batches.
        if !args.unadvised {
            rustix::mm::madvise(at, bytes, rustix::mm::Advice::Random).expect("advice");
        }
        std::slice::from_raw_parts_mut(at.cast::<u64>(), bytes / 8)
    };
    for (page, words) in words.chunks_mut(WORDS).enumerate() {
        if args.noise {
            SmallRng::seed_from_u64(page as u64).fill(words);
        }
        stamps().for_each(|word| words[word] = stamp(page, word));
    }
    file.iter().try_for_each(File::sync_all).expect("a disk");
    words
}

fn hold_immovable(args: &Args) {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: all are new mappings of ours, which nothing reads or writes afterwards.
    unsafe {
        if args.locked_mib > 0 {
            let locked = anonymous(args.locked_mib << 20, false);
            mlock(locked.as_mut_ptr().cast(), locked.len()).expect("a lock");
        }
        if args.guard_mib > 0 {
            let guards = anonymous(args.guard_mib << 20, false);
            libc::madvise(guards.as_mut_ptr().cast(), guards.len(), MADV_GUARD_INSTALL);
        }
        if args.hugetlb {
            let flags = MapFlags::PRIVATE | MapFlags::HUGETLB | MapFlags::POPULATE;
            mmap_anonymous(std::ptr::null_mut(), HUGE_PAGE, access, flags).expect("a hugetlb page");
        }
    }
}

fn share_away(words: &[u64], pages: &[usize]) -> f64 {
    let addresses: Vec<*const u64> =
        pages.iter().map(|page| &raw const words[page * WORDS]).collect();
    let mut nodes = vec![0i32; pages.len()];
    // SAFETY: both arrays have an element for each page, and with no nodes given nothing moves.
    let status = unsafe {
        libc::syscall(
            libc::SYS_move_pages,
            0,
            pages.len(),
            addresses.as_ptr(),
            0,
            nodes.as_mut_ptr(),
            0,
        )
    };
    assert_eq!(status, 0);
    let cpu = rustix::thread::sched_getcpu();
    let is_home =
        |node: &&i32| Path::new(&format!("/sys/devices/system/cpu/cpu{cpu}/node{node}")).exists();
    let home = *[0, 1].iter().find(is_home).expect("a node");
    nodes.iter().filter(|node| **node != home).count() as f64 / pages.len() as f64
}

/// Waits for one of our three signals, which it keeps blocked.
fn signal_within(ms: u64) -> libc::c_int {
    let limit = libc::timespec { tv_sec: (ms / 1000) as _, tv_nsec: (ms % 1000 * 1_000_000) as _ };
    // SAFETY: the set is initialised before it is used, and the calls only read it and the limit.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sigemptyset(&raw mut set);
        for signal in [libc::SIGUSR1, libc::SIGUSR2, libc::SIGTERM] {
            libc::sigaddset(&raw mut set, signal);
        }
        libc::sigprocmask(libc::SIG_BLOCK, &raw const set, std::ptr::null_mut());
        libc::sigtimedwait(&raw const set, std::ptr::null_mut(), &raw const limit)
    }
}

pub fn run(args: &Args) -> Report {
    let (words, mut flusher) = (buffer(args), Flusher::default());
    hold_immovable(args);
    // SAFETY: this process has one thread, so its child may do anything.
    if args.fork && unsafe { libc::fork() } == 0 {
        loop {
            std::thread::park();
        }
    }
    let unit = if args.pages { 1 } else { BATCH / PAGE };
    let mut units: Vec<usize> = (0..words.len() / WORDS / unit).collect();
    units.shuffle(&mut SmallRng::seed_from_u64(1));
    let mut pages: Vec<usize> =
        units.iter().flat_map(|first| first * unit..(first + 1) * unit).collect();
    let fifth = units.len() / 5 * unit;
    signal_within(0);
    println!("ready");

    let (mut passes, mut busy) = (0, 0);
    loop {
        let began = now();
        pages[..fifth].iter().for_each(|page| _ = black_box(words[page * WORDS]));
        if args.stray {
            black_box(words[pages[fifth + passes as usize % (pages.len() - fifth)] * WORDS]);
        }
        (passes, busy) = (passes + 1, busy + now() - began);
        if !args.no_flush {
            flusher.flush();
        }
        let signal = signal_within(args.pause_ms);
        if signal == libc::SIGUSR1 {
            pages.rotate_left(fifth);
        } else if signal > 0 {
            let (hot_away, cold_away) =
                (share_away(words, &pages[..fifth]), share_away(words, &pages[fifth..]));
            let report =
                Report { hot_away, cold_away, passes, busy_seconds: busy as f64 / 1e9, corrupt: 0 };
            if signal == libc::SIGTERM {
                let wrong = |(page, words): &(usize, &[u64])| {
                    stamps().any(|word| words[word] != stamp(*page, word))
                };
                return Report {
                    corrupt: words.chunks(WORDS).enumerate().filter(wrong).count(),
                    ..report
                };
            }
            println!("{}", serde_json::json!(report));
        }
    }
}
