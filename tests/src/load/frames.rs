//! A piece of work that is due at a steady rate, and loops that fork a child for each piece.

use std::io::Write;

use serde::{Deserialize, Serialize};

use super::{Latency, Work, now, sleep_until};

#[derive(clap::Args)]
pub struct Args {
    pub work_us: u64,
    pub period_us: u64,
    pub count: u64,
    /// Also appends a line to this file in each frame.
    #[arg(long)]
    pub log: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    /// From the time at which a frame is due to its end.
    pub frames: Latency,
    /// Those that ended after the next was due.
    pub missed: usize,
}

pub fn run(args: &Args) -> Report {
    let open =
        |path| std::fs::File::options().append(true).create(true).open(path).expect("a file");
    let (work, mut log) = (Work::calibrate(), args.log.as_ref().map(open));
    let (period, start) = (args.period_us * 1000, now());
    let frame = |index| {
        let due = start + index * period;
        sleep_until(due);
        work.run(args.work_us * 1000);
        log.iter_mut().for_each(|log| log.write_all(b"a line\n").expect("room"));
        now() - due
    };
    let times: Vec<u64> = (1..=args.count).map(frame).collect();
    let missed = times.iter().filter(|time| **time > period).count();
    Report { frames: times.into_iter().collect(), missed }
}

/// Prints "ready", and goes on until it is killed.
pub fn forks(work_us: u64) -> ! {
    let work = Work::calibrate();
    println!("ready");
    loop {
        // SAFETY: this process has one thread, and the child only computes and exits.
        unsafe {
            if libc::fork() == 0 {
                work.run(work_us * 1000);
                libc::_exit(0);
            }
            libc::wait(std::ptr::null_mut());
        }
    }
}
