//! The shim, by what an application sees and by the kernel's count of events.

use rustix::process::Signal;
use trimtab_tests::guest::{Process, sh, wait_until};
use trimtab_tests::wake::{Pair, SHIM, await_hooks, latency, send_lat, soft_roce};

use super::{start, wakeups_from};
use crate::spin;

#[track_caller]
fn every_completion_is_seen(prefix: &str) {
    for manner in ["block", "watch", "mixed"] {
        assert_eq!(sh(&format!("{prefix} verbs-burst 40 {manner}")).ok(), "900\n", "{manner}");
    }
}

#[test(DEVICES)]
fn bursts_and_completions_just_before_rearming_are_seen_with_or_without_the_daemon() {
    soft_roce();
    every_completion_is_seen("");
    every_completion_is_seen(SHIM);
    let mut daemon = start("fair", "policy = 'poll'");
    every_completion_is_seen(SHIM);
    // The dispatcher gets no time here.
    let spinner = spin("--realtime --nap-us 500 --burst-us 3000");
    every_completion_is_seen(SHIM);
    drop(spinner);

    let polls = |process: &Process| {
        sh(&format!("grep -qx tt-dispatcher /proc/{}/task/*/comm", process.pid())).code == Some(0)
    };
    let mut burst = Process::spawn(&format!("{SHIM} verbs-burst 400 block"));
    wait_until("a dispatcher", || polls(&burst));
    daemon.process.signal(Signal::KILL);
    daemon.process.wait();
    assert!(burst.rest() == "9000\n" && burst.wait().success());
    // The notice that it left counts for nothing.
    let mut burst = Process::spawn(&format!("{SHIM} verbs-burst 100 block"));
    while burst.exited().is_none() {
        assert!(!polls(&burst));
    }
    sh("test -e /run/trimtab/poll && trimtab restore && test ! -e /run/trimtab/poll").ok();
}

#[test(DEVICES)]
fn perftest_runs_with_its_interrupts_unarmed() {
    soft_roce();
    let daemon = start("fair", "policy = 'poll'");
    await_hooks();
    assert_eq!(latency(&Pair::listen(&send_lat(SHIM, 1000)).run()).count, 1000);
    wait_until("hand-offs", || wakeups_from("handoff") > 1000);
    assert!(wakeups_from("user") < 200, "{}", wakeups_from("user"));
    daemon.finish();
}
