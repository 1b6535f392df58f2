//! The wake subsystem. All but `smp` run on the instruction-counted clock.

mod bounds;
mod kernels;
mod shim;
mod smp;

use trimtab_tests::daemon::{Daemon, sched};
use trimtab_tests::wake::status;

/// The scheduler, and a `[wake]` section with this in it.
fn start(policy: &str, wake: &str) -> Daemon {
    Daemon::testbed(&sched(policy, &format!("[wake]\n{wake}")))
}

fn count(field: &str) -> u64 {
    status()[field].as_u64().unwrap()
}

/// The wake-ups of the listed queues of one kind.
fn wakeups_from(source: &str) -> u64 {
    let status = status();
    let queues = status["queues"].as_array().unwrap().iter();
    queues
        .filter(|queue| queue["source"] == source)
        .map(|queue| queue["wakeups"].as_u64().unwrap())
        .sum()
}
