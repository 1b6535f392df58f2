//! Makes a mechanism of `trimtab-testbed` panic on request.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};

/// After SIGUSR1, the thread that this file names panics at its next checkpoint.
pub const VICTIM: &str = "/tmp/trimtab.victim";

static ARMED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

pub fn install() {
    signal_hook::flag::register(libc::SIGUSR1, Arc::clone(&ARMED)).expect("a handler");
    trimtab_machinery::crew::sabotage(|| {
        let is_victim = || {
            rustix::thread::name()
                .is_ok_and(|name| name.to_string_lossy() == crate::guest::read(VICTIM))
        };
        assert!(!(ARMED.load(SeqCst) && is_victim() && ARMED.swap(false, SeqCst)), "sabotage");
    });
}
