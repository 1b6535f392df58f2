//! What a policy hears of threads.

use std::ffi::CString;

use rustix::process::Signal;
use serde_json::Value;
use trimtab_tests::cgroup::Cgroup;
use trimtab_tests::daemon::{Daemon, sched};
use trimtab_tests::guest::{AS_NOBODY, Process, sh, wait_until};

/// The events that the policy hears meanwhile.
fn heard_during(work: impl FnOnce()) -> Vec<Value> {
    let mut recorder = Process::spawn("rm -f /tmp/heard; exec trimtab record /tmp/heard 2>&1");
    assert!(recorder.line().starts_with("Recording"));
    work();
    let size = || std::fs::metadata("/tmp/heard").unwrap().len();
    for _ in 0..2 {
        let before = size();
        wait_until("another step", || size() > before);
    }
    recorder.signal(Signal::INT);
    assert!(recorder.wait().success());
    let steps = sh("trimtab-testbed replay --trace --json /tmp/heard").ok();
    let events = |line| serde_json::from_str::<Value>(line).unwrap()["events"].as_array().cloned();
    steps.lines().filter_map(events).flatten().collect()
}

/// Wakes a thread that then renames itself and exits, and runs a command. Returns their ids.
fn act(group: &Cgroup) -> [u32; 2] {
    let ((tell, told), (open, gate)) = (std::sync::mpsc::channel(), std::sync::mpsc::channel());
    let thread = std::thread::Builder::new().name("before".into()).spawn(move || {
        tell.send(rustix::thread::gettid().as_raw_pid() as u32).unwrap();
        gate.recv().unwrap_or(());
        rustix::thread::set_name(&CString::new("after").unwrap()).unwrap();
    });
    let tid = told.recv().unwrap();
    wait_until("it to sleep", || {
        trimtab_tests::guest::read(&format!("/proc/{tid}/wchan")).contains("futex")
    });
    open.send(()).unwrap();
    thread.unwrap().join().unwrap();
    let mut command =
        Process::spawn(&group.enter(&format!("chrt --batch 0 {AS_NOBODY} sleep 0.05")));
    command.wait();
    [tid, command.pid()]
}

#[test(RULES)]
fn a_policy_that_asks_hears_who_threads_are_who_wakes_them_and_when_they_exit() {
    let (daemon, group) = (
        Daemon::shared(&sched("puppet", "params = { act = 'curious' }")),
        Cgroup::new("some where"),
    );
    let mut ids = [0; 2];
    let events = heard_during(|| ids = act(&group));
    let described = |id: u32| -> Vec<&Value> {
        events.iter().map(|event| &event["Thread"]).filter(|thread| thread["id"] == id).collect()
    };
    let thread = described(ids[0]);
    assert!(
        thread
            .iter()
            .map(|it| &it["name"])
            .skip_while(|name| *name != "before")
            .eq(["before", "after"]),
        "{thread:?}"
    );
    assert!(
        thread[0]["process"] == std::process::id() && thread[0]["process_name"] == "guest-tests"
    );
    let last = *described(ids[1]).last().unwrap();
    let facts = ["name", "user", "discipline", "cgroup_path"].map(|key| last[key].to_string());
    assert_eq!(facts, ["\"sleep\"", "65534", "\"Batch\"", "\"some where\""]);

    let wakers = |id: u32| -> Vec<Value> {
        let tasks = events.iter().map(|event| &event["Runnable"]);
        tasks
            .filter(|it| it["ticket"]["task"] == id && it["woke"] == true)
            .map(|it| it["waker"].clone())
            .collect()
    };
    assert_eq!(*wakers(ids[0]).last().unwrap(), rustix::thread::gettid().as_raw_pid());
    assert_eq!(*wakers(ids[1]).last().unwrap(), Value::Null);
    assert!(ids.iter().all(|id| events.iter().filter(|event| event["Exited"] == *id).count() == 1));
    let mut loads = events
        .iter()
        .map(|event| &event["Load"][1][0])
        .filter(|load| load["dispatches"].as_u64() > Some(0));
    assert!(
        loads.clone().count() > 0
            && loads.all(|load| load["p50"].is_string() && load["p99"].is_string())
    );

    daemon.swap("colocate").ok();
    let unasked = serde_json::to_string(&heard_during(|| _ = act(&group))).unwrap();
    assert!(
        unasked.contains("\"p99\":null")
            && !unasked.contains("Thread")
            && !unasked.contains("Exited")
    );
    daemon.finish();
}
