//! The policy really decides, and the host does not need it.

use std::sync::{Arc, Condvar, Mutex};

use rustix::process::Signal;
use trimtab_tests::cgroup::Cgroup;
use trimtab_tests::daemon::{Daemon, sched};
use trimtab_tests::guest::{self, Process, rates, read, sh, wait_until};
use trimtab_tests::load::spin::Report;

use crate::{as_realtime, spin};

#[test(TWO)]
fn plans_in_fifo_and_deadline_order_ignore_nice_and_come_before_later_classes() {
    let (daemon, subjects) =
        (Daemon::testbed(&sched("fair", "lag = '10s'")), Cgroup::new("subjects"));
    let tasks = [
        subjects.spin("--cpus 1 --nice -10"),
        subjects.spin("--cpus 1 --nice 10"),
        spin("--cpus 1"),
    ];
    for act in ["fifo", "deadline"] {
        daemon.swap(&format!("puppet act={act} cgroups=subjects")).ok();
        let [keen, meek, other] = rates(2.0, || tasks.each_ref().map(Process::cpu_time));
        assert!((0.7..1.4).contains(&(keen / meek)) && other < 0.1, "{act}: {keen} {meek} {other}");
    }
    daemon.finish();
}

#[test(TWO)]
fn a_daemon_stopped_past_the_stall_timeout_harms_no_task_and_a_killed_one_leaves() {
    let mut daemon = Daemon::start("fifo");
    let tasks = [spin("--threads 3 --cpus 0"), spin("--nap-us 10000")];
    daemon.await_count("/transactions/committed", 20);
    daemon.process.signal(Signal::STOP);
    // The kernel's timeout is 30 s, and it looks every 15 s.
    let progress = rates(46.0, || tasks.each_ref().map(Process::cpu_time));
    assert!(progress[0] > 0.5, "{progress:?}");
    daemon.assert_stayed_attached();
    for task in tasks {
        assert!(task.finish::<Report>().longest_gap_ms < 1000.0);
    }

    daemon.process.signal(Signal::CONT);
    let status = daemon.await_status("the engine to return", |status| status["engine"] == "local");
    assert!(
        status["fallbacks"].as_u64() >= Some(1)
            && status["fallback_dispatches"].as_u64() > Some(1000),
        "{status}"
    );
    let task = spin("--nap-us 1000");
    daemon.await_count("/transactions/committed", 100);

    daemon.process.signal(Signal::KILL);
    daemon.process.wait();
    guest::await_detached();
    task.await_cpu_time(0.05);
    sh("trimtab status").refused("not running");
    // The next daemon clears what the killed one left.
    assert!(std::path::Path::new("/sys/fs/bpf/trimtab/sched_stats").exists());
    Daemon::start("fair").finish();
}

#[test(TWO)]
fn policies_that_panic_hang_or_stay_mute_are_replaced_by_the_fallback() {
    let daemon = Daemon::testbed("[sched]");
    let task = spin("--threads 2 --nap-us 2000");
    for (act, cause) in
        [("panic", "on purpose"), ("mute", "owed a decision"), ("hang", "in one step")]
    {
        daemon.swap(&format!("puppet act={act}")).ok();
        daemon.await_status(act, |status| {
            status["engine"] == "fallback"
                && status["last_fallback"].as_str().is_some_and(|text| text.contains(cause))
        });
        task.await_cpu_time(0.05);
        daemon.swap("fifo").ok();
        daemon.await_count("/transactions/committed", 50);
    }
    assert!(task.finish::<Report>().longest_gap_ms < 1000.0);
    daemon.finish();
}

#[test(TWO)]
fn repeated_fallback_backs_off() {
    let _task = spin("--nap-us 2000");
    let daemon = Daemon::testbed("[sched]\npolicy = 'puppet'\nparams = { act = 'mute' }");
    let pauses = || -> Vec<String> {
        daemon
            .log()
            .lines()
            .filter_map(|line| Some(line.split_once("afresh in ")?.1.to_owned()))
            .collect()
    };
    wait_until("five fallbacks", || pauses().len() >= 5);
    assert_eq!(pauses()[..5], ["100ms", "200ms", "400ms", "800ms", "1.6s"]);
    // The kernel side agrees: a briefing for each fallback, and no more.
    assert!(daemon.count("/fallbacks") <= 7 && daemon.count("/briefings") <= 7);
    daemon.finish();
}

#[test(TWO)]
fn a_stalled_feedback_policy_loses_its_lease() {
    let daemon = Daemon::start("colocate");
    daemon.process.signal(Signal::STOP);
    wait_until("the fallback slot", || {
        sh("bpftool map lookup pinned /sys/fs/bpf/trimtab/sched_enclaves key 0 0 0 0")
            .ok()
            .contains("TT_LAPSE_LEASE")
    });
    daemon.process.signal(Signal::CONT);
    daemon.await_status("the engine to return", |status| status["engine"] == "local");
    daemon.finish();
}

#[test(TWO)]
fn a_full_ring_loses_no_task() {
    // Too patient for the watchdog or the rescue to help: only a briefing can.
    let daemon =
        Daemon::with_config("[sched]\npolicy = 'fifo'\ndeadline = '10s'\nmax_wait = '10s'");
    // How many threads wait at the gate. None means that it is open.
    let (gate, count) = (Arc::new((Mutex::new(Some(0)), Condvar::new())), 2000);
    daemon.swap("fair").ok();
    let waiter = |_| {
        let gate = Arc::clone(&gate);
        trimtab_tests::load::small_thread(move || {
            // A pinned task's event has its mask, and the ring holds about 1,400 of those.
            crate::pin(0, &[0]).unwrap();
            let mut waiting = gate.0.lock().unwrap();
            *waiting = waiting.map(|others| others + 1);
            drop(gate.1.wait_while(waiting, |waiting| waiting.is_some()))
        })
    };
    let threads: Vec<_> = (0..count).map(waiter).collect();
    wait_until("every thread to wait", || *gate.0.lock().unwrap() == Some(count));
    daemon.swap("fifo").ok();
    let (briefings, committed) =
        (daemon.count("/briefings"), daemon.count("/transactions/committed"));

    // A real-time thread needs no policy to wake them all while the engine cannot read.
    let pid = daemon.process.pid();
    as_realtime(|| {
        // From another CPU the wake-ups could be queued, and be heard of after the daemon has resumed.
        crate::pin(0, &[0]).unwrap();
        let pid = rustix::process::Pid::from_raw(pid as i32).unwrap();
        rustix::process::kill_process(pid, Signal::STOP).unwrap();
        wait_until("the daemon to stop", || {
            read(&format!("/proc/{}/stat", pid.as_raw_pid())).contains(") T ")
        });
        *gate.0.lock().unwrap() = None;
        gate.1.notify_all();
        rustix::process::kill_process(pid, Signal::CONT).unwrap();
    });
    threads.into_iter().for_each(|thread| thread.join().unwrap());

    let status = daemon.status();
    assert!(
        status["events_dropped"].as_u64() > Some(0)
            && status["briefings"].as_u64() > Some(briefings),
        "{status}"
    );
    assert_eq!((&status["engine"], &status["fallbacks"]), (&"local".into(), &0.into()), "{status}");
    daemon.await_count("/transactions/committed", 1);
    assert!(daemon.count("/transactions/committed") > committed + 100);
    daemon.finish();
}

#[test(TWO)]
fn a_second_daemon_is_refused_and_no_kernel_config_is_needed() {
    sh("mv /boot/config-* /tmp/").ok();
    let daemon = Daemon::start("fair");
    sh("mv /tmp/config-* /boot/; trimtab run").refused("another Trimtab is running");
    sh("trimtab restore").refused("the daemon is running");
    sh("trimtab status").ok();
    daemon.finish();
}
