//! What scripts/test-files.sh built away from the checkout: the example policy, and `cargo install`.

use serde_json::Value;
use trimtab_tests::daemon::{Daemon, sched};
use trimtab_tests::guest::{Process, rates, sh, wait_for};
use trimtab_tests::load::spin::Report;
use trimtab_tests::trace::longest_wait_during;

use crate::spin;

const POLICY: &str = "/usr/local/bin/my-policy";

#[test(TWO_MORE)]
fn the_example_policy_schedules_from_a_process_of_its_own_and_can_be_lost() {
    let daemon = Daemon::start("fair");
    let tasks = [spin("--cpus 1 --nice 1 --threads 3"), spin("--cpus 1 --nice 2 --name second")];
    daemon.swap(&format!("{POLICY} slise=1ms")).refused("did you mean `slice`");
    daemon.swap(&format!("{POLICY} slice=10ms")).ok();
    assert_eq!(daemon.status()["policy"], "my-policy");
    // Under fair the second would get a fifth. Here it gets only the turns that bound its wait.
    let longest = longest_wait_during("second", || {
        let [first, second] = rates(2.0, || tasks.each_ref().map(Process::cpu_time));
        assert!(first > 20.0 * second, "{first} {second}");
        tasks[1].await_cpu_time(0.001);
    });
    assert!(longest < 1.5, "{longest}");
    assert_eq!(sh("ps -o uid= -C my-policy").ok().trim(), "65534");

    sh("trimtab record --duration 300ms /tmp/strict.rec").ok();
    sh("trimtab replay /tmp/strict.rec").refused("name that or another policy");
    assert_eq!(
        sh(&format!("trimtab replay --json /tmp/strict.rec {POLICY}")).json::<Value>()["differing_steps"],
        0
    );

    let pid = || sh("pidof my-policy").out;
    for signal in ["KILL", "STOP"] {
        let old = pid();
        sh(&format!("kill -{signal} {old}")).ok();
        wait_for("a new process", || Some(pid()).filter(|new| !new.is_empty() && *new != old));
        daemon.await_status("its return", |status| status["engine"] == "local");
        daemon.await_count("/transactions/committed", 10);
    }
    daemon.swap("fair").ok();
    assert_eq!(pid(), "");
    let [gap, _] = tasks.map(|task| task.finish::<Report>().longest_gap_ms);
    assert!(gap < 1500.0, "{gap}");
    daemon.finish();
}

#[test(CARGO)]
fn a_build_by_cargo_install_schedules() {
    let daemon = Daemon::launch("/usr/local/bin/by-cargo/trimtab run", &sched("fifo", ""));
    let _task = spin("--nap-us 1000");
    daemon.await_count("/transactions/committed", 100);
    daemon.finish();
}
