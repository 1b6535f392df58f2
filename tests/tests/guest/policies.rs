//! What each policy is for, on one CPU whose clock counts instructions. The margins are wide:
//! these show that a policy acts, and `make bench` measures how well.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc;

use serde_json::json;
use trimtab_tests::cgroup::Cgroup;
use trimtab_tests::daemon::{Daemon, request, sched};
use trimtab_tests::guest::{AS_NOBODY, Process, rates, read, sh, wait_until, write};
use trimtab_tests::load::{mix, spin::Report};

use crate::{as_realtime, spin};

fn mix(args: &str) -> mix::Report {
    sh(&format!("trimtab-load mix --seconds 0.5 {args}")).json()
}

/// Wakes five threads one after another, and returns the place in which each found itself running.
fn places_under(act: &str) -> [usize; 5] {
    let swap = |choice| {
        request(&json!({ "request": "swap", "subsystem": "sched", "choice": choice })).unwrap()
    };
    let (next, (tell, tids)) = (&AtomicUsize::new(0), mpsc::channel());
    std::thread::scope(|scope| {
        let waiters = [(); 5].map(|()| {
            let ((open, gate), tell) = (mpsc::channel(), tell.clone());
            let waiter = scope.spawn(move || {
                tell.send(rustix::thread::gettid().as_raw_pid()).unwrap();
                gate.recv().map(|()| next.fetch_add(1, SeqCst)).unwrap()
            });
            let tid = tids.recv().unwrap();
            wait_until("a waiter to sleep", || {
                read(&format!("/proc/{tid}/wchan")).contains("futex")
            });
            (open, waiter)
        });
        swap(
            json!({ "policy": "puppet", "params": { "act": act, "number": 5, "cgroups": "subjects" } }),
        );
        waiters.iter().for_each(|(open, _)| open.send(()).unwrap());
        wait_until("all five to run", || next.load(SeqCst) == 5);
        assert_eq!(request(&json!({ "request": "status" })).unwrap()["sched"]["fallbacks"], 0);
        swap(json!({ "policy": "fair" }));
        waiters.map(|(_, waiter)| waiter.join().unwrap())
    })
}

#[test(ONE)]
fn a_policy_that_orders_tasks_backwards_makes_them_run_backwards() {
    let (daemon, subjects) =
        (Daemon::shared(&sched("fair", "max_wait = '5s'")), Cgroup::new("subjects"));
    // The waker is real-time, so the five are the only tasks of the cgroup that the policy sees.
    subjects.set("cgroup.procs", "0");
    let places =
        std::panic::catch_unwind(|| as_realtime(|| ["forwards", "backwards"].map(places_under)));
    write("/sys/fs/cgroup/cgroup.procs", "0");
    assert_eq!(places.unwrap(), [[0, 1, 2, 3, 4], [4, 3, 2, 1, 0]]);
    daemon.finish();
}

#[test(ONE)]
fn fair_favours_a_task_that_sleeps() {
    let daemon = Daemon::shared(&sched("fair", ""));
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

#[test(ONE)]
fn short_requests_do_not_wait_behind_long_ones_and_long_ones_finish_in_overload() {
    let daemon = Daemon::shared(&sched("fifo", ""));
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

#[test(ONE)]
fn shinjuku_preempts_between_ticks() {
    // Each of two fresh tasks needs 1 ms, which is less than a tick. Only a timer can interleave them.
    let daemon = Daemon::shared(&sched("shinjuku", ""));
    let stays = trimtab_tests::trace::stays_during(|| {
        spin("--threads 2 --burst-us 1000 --nap-us 500 --name pair").await_cpu_time(0.1)
    });
    let brief =
        stays.iter().filter(|stay| stay.name == "pair" && stay.to - stay.from < 80e-6).count();
    assert!(brief > 20 && daemon.count("/preemptions") > 20, "{brief}");
    daemon.finish();
}

#[test(ONE)]
fn an_unprivileged_hint_counts_as_far_as_its_cgroup_may_claim() {
    let (api, plain) = (Cgroup::new("api"), Cgroup::new("plain"));
    let daemon = Daemon::shared(&sched("slo", "params = { may_claim_latency = 'api' }"));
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
    wait_until("the pages to be taken back", || {
        sh("bpftool -j map dump name sched_hints").ok().trim() == "[]"
    });
    daemon.finish();
}
