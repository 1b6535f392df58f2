//! What each policy is for, on one CPU whose clock counts instructions. The margins are wide:
//! these show that a policy acts, and `make bench` measures how well.

use trimtab_tests::cgroup::Cgroup;
use trimtab_tests::daemon::{Daemon, sched};
use trimtab_tests::guest::{AS_NOBODY, Process, rates, sh};
use trimtab_tests::load::{mix, spin::Report};

use crate::spin;

fn mix(args: &str) -> mix::Report {
    sh(&format!("trimtab-load mix --seconds 0.5 {args}")).json()
}

#[test]
fn fair_favours_a_task_that_sleeps() {
    let daemon = Daemon::start("fair");
    let _hogs = spin("--threads 3 --burst-us 1000");
    let lateness = || {
        let sleeper = spin("--nap-us 10000");
        sleeper.await_cpu_time(0.002);
        sleeper.finish::<Report>().mean_gap_ms
    };
    let favoured = lateness();
    daemon.swap("fifo").ok();
    let in_turn = lateness();
    assert!(favoured * 5.0 < in_turn, "{favoured} ms against {in_turn} ms");
    daemon.finish();
}

#[test]
fn short_requests_do_not_wait_behind_long_ones_and_long_ones_finish_in_overload() {
    let daemon = Daemon::start("fifo");
    let in_turn = mix("--load 0.5").short.p99;
    for (policy, args) in [("shinjuku", ""), ("slo may_claim_latency=/", "--hints")] {
        daemon.swap(policy).ok();
        let p99 = mix(&format!("--load 0.5 {args}")).short.p99;
        assert!(p99 * 10.0 < in_turn, "{policy}: {p99} µs against {in_turn} µs");
        assert!(
            mix(&format!("--load 1.5 --long-us 2000 --long-share 0.025 {args}")).long_finished > 50,
            "{policy}"
        );
    }
    daemon.finish();
}

#[test]
fn shinjuku_preempts_between_ticks() {
    // Each of two fresh tasks needs 1 ms, which is less than a tick. Only a timer can interleave them.
    let daemon = Daemon::start("shinjuku");
    let stays = trimtab_tests::trace::stays_during(|| {
        spin("--threads 2 --burst-us 1000 --nap-us 500 --name pair").await_cpu_time(0.1)
    });
    let brief =
        stays.iter().filter(|stay| stay.name == "pair" && stay.to - stay.from < 80e-6).count();
    assert!(brief > 20 && daemon.count("/preemptions") > 20, "{brief}");
    daemon.finish();
}

#[test]
fn an_unprivileged_hint_counts_as_far_as_its_cgroup_may_claim() {
    let (api, plain) = (Cgroup::new("api"), Cgroup::new("plain"));
    let daemon = Daemon::with_config(&sched("slo", "params = { may_claim_latency = 'api' }"));
    let start = |group: &Cgroup, command: &str| {
        Process::ready(&group.enter(&format!("{AS_NOBODY} {command}")))
    };
    let share = |group: &Cgroup, command: &str| {
        let tasks = [start(group, "trimtab-load spin --burst-us 1000"), start(group, command)];
        let [rival, hinted] = rates(0.5, || tasks.each_ref().map(Process::cpu_time));
        hinted / (hinted + rival)
    };
    let hinting = |urgent: bool| format!("trimtab-load spin --burst-us 1000 --urgent {urgent}");
    assert!(share(&api, &hinting(true)) > 0.9);
    assert!(share(&plain, &hinting(false)) < 0.1);
    assert!(share(&plain, "hint-batch") < 0.1, "through the C header");
    assert_eq!(daemon.count("/hints_refused"), 0);
    assert!(
        (0.4..0.6).contains(&share(&plain, &hinting(true))) && daemon.count("/hints_refused") > 0
    );

    // In a pid namespace a thread knows itself by another id.
    let tasks = [
        plain.spin("--burst-us 1000"),
        Process::ready(&plain.enter("unshare --pid --kill-child hint-batch")),
    ];
    assert!(rates(0.5, || [tasks[0].cpu_time()])[0] > 0.9);
    drop(tasks);
    trimtab_tests::guest::wait_until("the pages to be taken back", || {
        sh("bpftool -j map dump name sched_hints").ok().trim() == "[]"
    });
    daemon.finish();
}
