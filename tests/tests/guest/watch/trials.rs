//! `trimtab trial`.

use rustix::process::Signal;
use serde_json::Value;
use trimtab_tests::cgroup::Cgroup;
use trimtab_tests::daemon::{Daemon, sched};
use trimtab_tests::guest::{self, Process, sh, wait_until};

use super::number;

/// Under this a thread that wakes waits for the end of another's slice.
const SLUGGISH: &str = "params = { preempt = false }\n[metrics]\ncgroups = ['web']";

fn trial(args: &str) -> Value {
    let report: Value = sh(&format!("trimtab trial --json {args}")).json();
    println!("{args}: {report}");
    report
}

#[test(TRIALS)]
fn a_win_is_kept_only_on_request_and_a_clear_loss_ends_the_trial_early() {
    let (web, batch) = (Cgroup::new("web"), Cgroup::new("batch"));
    let daemon = Daemon::with_config(&sched("fair", SLUGGISH));
    let _tasks = [web.spin("--nap-us 1000"), batch.spin("")];
    let page = "'http://127.0.0.1:9477/metrics#trimtab_cgroup_wait_seconds{cgroup=\"/web\"}'";
    let won = trial(&format!("slo latency=web --metric {page} --duration 6s"));
    assert!(won["verdict"] == "better" && number(&won["interval_percent"][1]) < -50.0);
    assert_eq!(
        (&won["kept"], &daemon.status()["params"]["preempt"]),
        (&false.into(), &false.into())
    );
    assert_eq!(trial("slo latency=web --metric waits:web --duration 2s --keep")["kept"], true);
    assert_eq!(daemon.status()["policy"], "slo");

    let lost = trial("fair preempt=false --metric waits:web --duration 1h --slice 250ms --keep");
    assert!(lost["verdict"] == "worse" && lost["stopped_early"] == true && lost["kept"] == false);
    assert_eq!(daemon.status()["policy"], "slo");
    daemon.finish();
}

#[test(TRIALS)]
fn the_policy_comes_back_however_a_trial_ends_but_an_operators_swap_stands() {
    let (daemon, _task) = (Daemon::testbed(&sched("fair", "")), crate::spin("--nap-us 1000"));
    let start = || {
        let trial = Process::spawn("trimtab trial shinjuku --slice 300ms -- echo 1 2>&1");
        daemon.await_status("the new policy", |it| it["policy"] == "shinjuku");
        trial
    };
    let mut interrupted = start();
    sh("trimtab trial slo -- echo 1").refused("another trial");
    interrupted.signal(Signal::INT);
    assert!(interrupted.wait().code() == Some(1) && daemon.status()["policy"] == "fair");
    start().signal(Signal::KILL);
    daemon.await_status("the old policy", |it| it["policy"] == "fair");

    sh("trimtab trial slo --duration 1s -- false").refused("the command failed");
    sh("trimtab-testbed trial puppet act=panic --duration 1s -- echo 1")
        .refused("puppet has failed");
    sh("trimtab trial slo --duration 2h --slice 250ms -- echo 1").refused("at most 25000 slices");
    sh("trimtab trial slo --metric waits:nowhere").refused("no cgroup nowhere");
    assert_eq!(daemon.status()["policy"], "fair");
    let mut overruled = start();
    daemon.swap("slo").ok();
    assert!(overruled.rest().contains("that stands") && daemon.status()["policy"] == "slo");
    daemon.finish();
}

#[test(TRIALS)]
fn a_command_that_hangs_or_an_ejection_does_not_leave_the_new_policy_in_charge() {
    let daemon = Daemon::with_config(&sched("fair", ""));
    let hangs = "sh -c 'trimtab status | grep -q shinjuku && sleep 1234; echo 1'";
    sh(&format!("trimtab trial shinjuku --duration 1s -- {hangs}")).refused("has not ended in 10s");
    wait_until("the command to go", || sh("pgrep -fx 'sleep 1234'").code == Some(1));
    assert_eq!(daemon.status()["policy"], "fair");

    let ejects = "sh -c 'trimtab status | grep -q shinjuku && echo S >/proc/sysrq-trigger; \
                  while grep -q disabling /sys/kernel/sched_ext/state; do :; done; echo 1'";
    sh(&format!("trimtab trial shinjuku --duration 1s -- {ejects}")).refused("has failed");
    assert!(sh("trimtab reload --dry-run").ok().lines().all(|line| !line.contains("shinjuku")));
    daemon.stop();
}

#[test(TRIALS)]
fn the_kernels_scheduler_can_be_either_side() {
    // The kernel itself says who is in charge in each slice.
    let command = "-- sh -c 'grep -q enabled /sys/kernel/sched_ext/state && echo took 900us || echo took 2.1ms'";
    let daemon = Daemon::launch("trimtab run --observe", "");
    let won = trial(&format!("fair --metric took --duration 1s --keep {command}"));
    assert!(
        won["present"]["policy"] == "kernel" && (number(&won["change_percent"]) + 57.1).abs() < 0.1
    );
    assert!(guest::scheduler().is_some());
    let lost = trial(&format!("kernel --metric took --duration 1s {command}"));
    assert!(lost["verdict"] == "worse" && guest::scheduler().is_some());
    sh("trimtab reload").ok();
    wait_until("the kernel's scheduler", || guest::scheduler().is_none());
    daemon.stop();
}
