//! Records what a host's tasks do, and replays that on the scheduler's own source under any policy.

trimtab_machinery::abi!();
mod capture;
pub mod format;
mod predict;
mod unmatched;
mod workload;

pub use capture::{Capture, Ending};
pub use predict::{Outcome, Standing, Trial};
pub use workload::Workload;

unsafe extern "C" {
    /// `bpf/bench/machine.c`.
    fn trimtab_machine() -> std::ffi::c_int;
}

/// Is the bench's machine on standard input and output, and then ends the process.
pub fn serve_machine() -> ! {
    static ONCE: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _alone = ONCE.lock();
    // SAFETY: it takes nothing from Rust, and no other thread can be in it. Its state is static, and
    // nothing runs after it.
    std::process::exit(unsafe { trimtab_machine() })
}
