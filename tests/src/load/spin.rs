//! Threads that spin, nap or sync until SIGTERM, and note how long they were kept off the CPU.

use std::io::Write;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant};

use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};
use serde::{Deserialize, Serialize};
use trimtab_hint::{Class, Hints};

use super::{Work, become_realtime, now, sleep_until, small_thread};

#[derive(clap::Args, Clone)]
pub struct Args {
    #[arg(long, default_value_t = 1)]
    pub threads: usize,
    /// Pins the threads.
    #[arg(long, value_delimiter = ',')]
    pub cpus: Vec<usize>,
    #[arg(long, default_value_t = 0, allow_negative_numbers = true)]
    pub nice: i32,
    #[arg(long)]
    pub realtime: bool,
    /// Spends nearly all its time in the kernel, with migration disabled.
    #[arg(long)]
    pub anchored: bool,
    /// Sleeps this long after each burst.
    #[arg(long)]
    pub nap_us: Option<u64>,
    #[arg(long, default_value_t = 50)]
    pub burst_us: u64,
    /// Writes to this file and syncs it after each burst.
    #[arg(long)]
    pub fsync: Option<String>,
    /// Claims the latency class, or with false the batch class.
    #[arg(long)]
    pub urgent: Option<bool>,
    /// Says before each burst that it is due this long from then.
    #[arg(long)]
    pub due_us: Option<u64>,
    /// What the threads are called.
    #[arg(long, default_value = "spinner")]
    pub name: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    /// The longest that any thread took over a burst, or was late from a nap.
    pub longest_gap_ms: f64,
    /// The same, on average.
    pub mean_gap_ms: f64,
    /// Of the first 64, those that a thread found itself on.
    pub cpus: Vec<u32>,
}

static STOP: AtomicBool = AtomicBool::new(false);
static STARTED: AtomicU64 = AtomicU64::new(0);
static CPUS: AtomicU64 = AtomicU64::new(0);

extern "C" fn on_term(_: libc::c_int) {
    STOP.store(true, Relaxed);
}

/// The kernel runs seccomp filters with migration disabled. These add up an argument, and allow all.
fn add_long_filters() {
    let step = |code: u32, k| libc::sock_filter { code: code as u16, jt: 0, jf: 0, k };
    let mut steps = vec![step(libc::BPF_LD | libc::BPF_ABS, 16)];
    steps.resize(4000, step(libc::BPF_ALU | libc::BPF_ADD, 1));
    steps.push(step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW));
    let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    for _ in 0..7 {
        // SAFETY: the filter and its steps outlive the call, which copies them.
        let status =
            unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &filter) };
        assert_eq!(status, 0, "a seccomp filter");
    }
}

/// Returns the longest gap, their sum and their count.
fn spin(args: &Args, work: Work, hints: Option<&Hints>, all_made: &Barrier) -> [u64; 3] {
    rustix::thread::set_name(&std::ffi::CString::new(args.name.as_str()).expect("a name"))
        .expect("a name");
    let hint = hints.map(|hints| hints.thread().expect("a slot"));
    if let Some((hint, urgent)) = hint.as_ref().zip(args.urgent) {
        hint.set(if urgent { Class::Latency } else { Class::Batch });
    }
    let mut file = args.fsync.as_ref().map(|path| std::fs::File::create(path).expect("a file"));
    if !args.cpus.is_empty() {
        let mut set = CpuSet::new();
        args.cpus.iter().for_each(|cpu| set.set(*cpu));
        sched_setaffinity(None, &set).expect("online CPUs");
    }
    rustix::process::setpriority_process(Some(rustix::thread::gettid()), args.nice)
        .expect("a nice value");
    all_made.wait();
    if STARTED.fetch_add(1, Relaxed) + 1 == args.threads as u64 {
        println!("ready");
    }
    if args.realtime {
        become_realtime();
    }

    if args.anchored {
        add_long_filters();
    }

    let (mut last, mut gaps) = (now(), [0; 3]);
    while !STOP.load(Relaxed) {
        if let Some((hint, due)) = hint.as_ref().zip(args.due_us) {
            hint.set_deadline(Instant::now() + Duration::from_micros(due));
        }
        match args.anchored {
            true => _ = rustix::process::getppid(),
            false => work.run(args.burst_us * 1000),
        }
        CPUS.fetch_or(1 << (sched_getcpu() % 64), Relaxed);
        let gap = now() - last;
        gaps = [gaps[0].max(gap), gaps[1] + gap, gaps[2] + 1];
        last += gap;
        if let Some(file) = &mut file {
            file.write_all(b"x").and_then(|()| file.sync_all()).expect("a disk");
            last = now();
        }
        if let Some(nap) = args.nap_us {
            last += nap * 1000;
            sleep_until(last);
        }
    }
    gaps
}

/// Prints "ready" once every thread has begun.
pub fn run(args: &Args) -> Report {
    // SAFETY: the handler only stores to an atomic.
    unsafe { libc::signal(libc::SIGTERM, on_term as *const () as libc::sighandler_t) };
    let hints = (args.urgent.is_some() || args.due_us.is_some())
        .then(|| Arc::new(Hints::connect().expect("a daemon")));
    let (work, all_made) = (Work::calibrate(), Arc::new(Barrier::new(args.threads + 1)));
    let start = |_| {
        let (args, hints, all_made) = (args.clone(), hints.clone(), Arc::clone(&all_made));
        small_thread(move || spin(&args, work, hints.as_deref(), &all_made))
    };
    let threads: Vec<_> = (0..args.threads).map(start).collect();
    all_made.wait();
    let gaps: Vec<[u64; 3]> =
        threads.into_iter().map(|thread| thread.join().expect("no panic")).collect();
    let total = |field: usize| gaps.iter().map(|gap| gap[field]).sum::<u64>() as f64;
    Report {
        longest_gap_ms: gaps.iter().map(|gap| gap[0]).max().unwrap_or(0) as f64 / 1e6,
        mean_gap_ms: total(1) / total(2).max(1.0) / 1e6,
        cpus: (0..64).filter(|cpu| CPUS.load(Relaxed) >> cpu & 1 == 1).collect(),
    }
}
