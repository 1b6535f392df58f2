//! Has `trimtab-testbed` say how much it has allocated, which tells a leak from memory that is only kept.

use rustix::process::Signal;

use crate::guest::{Process, wait_for};

const ANSWER: &str = "/tmp/trimtab.heap";

/// Only in the daemon, and not in the helpers that it starts.
pub fn install() {
    if std::env::args().nth(1).is_none_or(|command| command != "run") {
        return;
    }
    let mut signals = signal_hook::iterator::Signals::new([libc::SIGUSR2]).expect("a handler");
    std::thread::spawn(move || {
        for _ in &mut signals {
            // SAFETY: it takes nothing, and only reads the allocator's counts under its locks.
            let counts = unsafe { libc::mallinfo2() };
            let _ = std::fs::write(ANSWER, format!("{}\n", counts.uordblks + counts.hblkhd));
        }
    });
}

/// In bytes.
pub fn ask(daemon: &Process) -> usize {
    let _ = std::fs::remove_file(ANSWER);
    daemon.signal(Signal::USR2);
    wait_for("the heap's size", || {
        std::fs::read_to_string(ANSWER).ok()?.strip_suffix('\n')?.parse().ok()
    })
}
