//! A thread that waits for a mutex lends its class to the holder.

use trimtab_tests::daemon::{Daemon, sched};
use trimtab_tests::guest::sh;
use trimtab_tests::load::Latency;

use super::rules;
use crate::spin;

const CLASSES: &[(&str, &str)] = &[
    ("urgent", "threads = ['urgent', 'guest-tests', 'sh', 'unshare', 'trimtab*']"),
    ("middle", "threads = ['spinner']"),
];
/// The holder takes the mutex only in the turns that bound its wait.
const SOON: &str = "max_wait = '20ms'";

/// The urgent thread's longest wait, in critical sections.
fn longest(prefix: &str, args: &str) -> f64 {
    let waits: Latency = sh(&format!("{prefix} trimtab-load locker --hold-us 2000 {args}")).json();
    println!("{prefix} {args}: {waits:?}");
    waits.max / 2000.0
}

#[test(RULES)]
fn an_urgent_thread_waits_for_a_batch_threads_critical_section_and_no_more() {
    let daemon = Daemon::shared(&rules(&format!("{SOON}\nparams = {{ loan = '0s' }}"), CLASSES));
    let spinners = spin("--threads 2 --burst-us 1000");
    assert!(longest("", "--waits 3") > 10.0);

    daemon.reload(&rules(SOON, CLASSES)).ok();
    for kind in ["plain", "robust", "inheriting"] {
        assert!(longest("", &format!("--waits 10 --kind {kind}")) < 2.0);
    }
    // The mutex goes first to the other holders, which were waiting before.
    assert!(longest("", "--waits 10 --holders 3") < 6.0);
    if !trimtab_machinery::probe::kernel_release().starts_with("6.12") {
        assert!(longest("unshare --pid --fork", "--waits 10") < 2.0);
    }
    assert!(daemon.count("/loans") >= 40);

    // A loan has an end, however long the mutex is held.
    daemon.reload(&rules(&format!("{SOON}\nparams = {{ loan = '10ms' }}"), CLASSES)).ok();
    let _long = trimtab_tests::guest::Process::spawn("trimtab-load locker --hold-us 10000000");
    daemon.await_count("/loans", 1);
    assert!(trimtab_tests::guest::rates(0.5, || [spinners.cpu_time()])[0] > 0.9);
    daemon.reload("[sched]").ok();
    daemon.finish();
}

#[test(LOCKSTEP)]
fn a_holder_is_found_on_any_cpu() {
    let daemon = Daemon::shared(&rules(SOON, CLASSES));
    let _spinners = spin("--threads 6 --burst-us 1000");
    assert!(longest("", "--waits 10") < 2.0);
    daemon.finish();
}

#[test(ONE_MORE)]
fn the_example_favours_a_locks_holder() {
    let daemon = Daemon::shared(&sched("/usr/local/bin/lock-holders", SOON));
    let _spinners = spin("--threads 2 --burst-us 1000");
    assert!(longest("", "--waits 10") < 2.0);
    daemon.swap("/usr/local/bin/lock-holders loan=0s").ok();
    assert!(longest("", "--waits 3") > 10.0);
    daemon.finish();
}
