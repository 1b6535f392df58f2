//! On a machine with 512 possible CPUs.

use trimtab_tests::daemon::Daemon;
use trimtab_tests::guest::read;

use crate::{POLICIES, spin};

#[test(LARGE)]
fn every_policy_runs_with_512_possible_cpus() {
    assert_eq!(read("/sys/devices/system/cpu/possible"), "0-511");
    let daemon = Daemon::start("fair");
    let task = spin("--threads 3 --nap-us 1000");
    for policy in POLICIES {
        daemon.swap(policy).ok();
        task.await_cpu_time(0.05);
    }
    assert!(daemon.count("/transactions/committed") > 0 && daemon.count("/fallbacks") == 0);
    daemon.finish();
}
