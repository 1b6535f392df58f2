//! Which class a thread is in, and when it moves.

use std::time::{Duration, Instant};

use serde_json::Value;
use trimtab_tests::cgroup::Cgroup;
use trimtab_tests::daemon::{Daemon, sched};
use trimtab_tests::guest::{AS_NOBODY, Process, rates, read, sh, wait_until, write};
use trimtab_tests::load::{Work, now};

use super::rules;
use crate::{as_realtime, assert_near, spin};

const HOG: (&str, &str) = ("hog", "threads = ['hog']");

/// The tests' own commands must get through whatever else runs.
fn with_tools(rest: &str, classes: &[(&str, &str)]) -> String {
    let tools = (
        "tools",
        "processes = ['guest-tests', 'sh', 'trimtab', 'setpriv']\nthreads = ['guest-tests', 'sh', 'trimtab', 'setpriv']",
    );
    rules(rest, &[&[tools], classes].concat())
}

/// The first's part of the CPU time that the two get.
fn share(first: &Process, second: &Process) -> f64 {
    let [first, second] = rates(0.3, || [first.cpu_time(), second.cpu_time()]);
    first / (first + second)
}

#[test(RULES)]
fn a_thread_is_in_the_first_class_whose_every_condition_it_meets() {
    let daemon = Daemon::shared(&sched("fair", ""));
    // Its threads are not weighed apart from the rival's.
    let (_all, rival) = (Cgroup::new("all"), spin("--name rival --burst-us 1000"));
    std::fs::create_dir("/sys/fs/cgroup/all/web").unwrap();
    let inside = format!("echo $$ >/sys/fs/cgroup/all/web/cgroup.procs && exec {AS_NOBODY}");
    let subject =
        Process::ready(&format!("{inside} trimtab-load spin --name wörker-12 --burst-us 1000"));
    write("/sys/fs/cgroup/all/cgroup.procs", &rival.pid().to_string());
    let all = "threads = ['w?rker-*']\nprocesses = ['trimtab-lo*']\nusers = ['nobody']\ncgroups = ['all/web']";
    for (keys, expected) in [
        (all.to_owned(), 1.0),
        (all.replace("'nobody'", "0, 65534"), 1.0),
        (all.replace("w?rker-*", "w?rker-?"), 0.5),
        (all.replace("trimtab-lo*", "wörker-12"), 0.5),
        (all.replace("nobody", "root"), 0.5),
        (all.replace("all/web", "all/db"), 0.5),
    ] {
        daemon.reload(&with_tools("", &[("first", &keys)])).ok();
        assert_near(&keys.replace('\n', " "), share(&subject, &rival), expected, 0.05);
    }
    // The first match wins, though a later class names its cgroup more closely.
    let classes =
        [("early", "threads = ['rival']\ncgroups = ['all']"), ("late", "cgroups = ['all/web']")];
    daemon.reload(&with_tools("", &classes)).ok();
    assert_near("behind an earlier class", share(&subject, &rival), 0.0, 0.05);
    assert!(sh("trimtab why all/web").ok().contains("if its thread name matches rival"));

    daemon.swap("fair").ok();
    assert_near("under fair", share(&subject, &rival), 0.5, 0.05);
    daemon.swap("rules").ok();
    assert_near("with the config's classes again", share(&subject, &rival), 0.0, 0.05);
    daemon.reload("[sched]").ok();
    drop((subject, rival));
    std::fs::remove_dir("/sys/fs/cgroup/all/web").unwrap();
    daemon.finish();
}

/// The milliseconds from a change until a thread that was starved gets the CPU.
fn delay_after(tid: u32, change: impl FnOnce() + Send) -> f64 {
    let turns = || read(&format!("/proc/{tid}/schedstat")).rsplit(' ').next().map(str::to_owned);
    as_realtime(|| {
        std::thread::sleep(Duration::from_millis(20));
        let before = turns();
        std::thread::sleep(Duration::from_millis(30));
        assert_eq!(turns(), before, "it is not starved");
        change();
        let began = Instant::now();
        while turns() == before {
            std::thread::sleep(Duration::from_micros(200));
        }
        began.elapsed().as_secs_f64() * 1e3
    })
}

#[test(RULES)]
fn a_waiting_thread_moves_at_once_when_another_renames_it_or_changes_its_cgroup() {
    let classes =
        [("first", "threads = ['worker-*']"), ("also", "cgroups = ['plain/chosen']"), HOG];
    let daemon = Daemon::shared(&sched("fair", ""));
    let (plain, hog) = (Cgroup::new("plain"), spin("--name hog --burst-us 1000"));
    // With no cpu controller there, the kernel tells a scheduler nothing of a move.
    std::fs::create_dir("/sys/fs/cgroup/plain/chosen").unwrap();
    let subject = plain.spin("--burst-us 1000");
    plain.set("cgroup.procs", &hog.pid().to_string());
    daemon.reload(&with_tools("max_wait = '10s'", &classes)).ok();
    let moved = delay_after(subject.threads()[1], || {
        write("/sys/fs/cgroup/plain/chosen/cgroup.procs", &subject.pid().to_string())
    });

    let (stop, (tell, tid)) =
        (&std::sync::atomic::AtomicBool::new(false), std::sync::mpsc::channel());
    plain.set("cgroup.procs", &subject.pid().to_string());
    plain.set("cgroup.procs", "0");
    let renamed = std::thread::scope(|scope| {
        scope.spawn(move || {
            tell.send(rustix::thread::gettid().as_raw_pid() as u32).unwrap();
            rustix::thread::set_name(c"nobody-yet").unwrap();
            while !stop.load(std::sync::atomic::Ordering::Relaxed) {
                trimtab_tests::load::nops();
            }
        });
        let tid = tid.recv().unwrap();
        let delay = std::panic::catch_unwind(|| {
            delay_after(tid, || write(&format!("/proc/self/task/{tid}/comm"), "worker-1"))
        });
        stop.store(true, std::sync::atomic::Ordering::Relaxed);
        delay
    });
    write("/sys/fs/cgroup/cgroup.procs", "0");
    println!("moved after {moved:.1} ms, renamed after {renamed:.1?} ms");
    assert!(moved < 10.0 && renamed.unwrap() < 10.0);
    daemon.reload("[sched]").ok();
    drop((subject, hog));
    std::fs::remove_dir("/sys/fs/cgroup/plain/chosen").unwrap();
    daemon.finish();
}

#[test(RULES)]
fn a_running_thread_moves_at_once_when_it_renames_itself_or_execs() {
    let daemon = Daemon::shared(&with_tools("max_wait = '10s'", &[HOG]));
    let (work, hog) = (Work::calibrate(), spin("--name hog --burst-us 1000"));
    let (lost, ran) = std::sync::mpsc::channel();
    let thread = std::thread::spawn(move || {
        rustix::thread::set_name(c"nobody-now").unwrap();
        let (began, mut last) = (now(), now());
        while now() - last < 50_000_000 && last - began < 1_000_000_000 {
            last = now();
            work.run(100_000);
        }
        lost.send((last - began) as f64 / 1e6).unwrap();
    });
    // The shell is a tool, and what it becomes is not.
    let execed = Process::spawn("sha256sum /dev/zero");
    wait_until("the exec", || read(&format!("/proc/{}/comm", execed.pid())) == "sha256sum");
    hog.await_cpu_time(0.2);
    let after_exec = execed.cpu_time() * 1e3;
    drop(hog);
    let after_rename = ran.recv().unwrap();
    thread.join().unwrap();
    println!("it ran for {after_rename:.1} ms after a rename, and {after_exec:.1} ms with an exec");
    assert!(after_rename < 10.0 && after_exec < 10.0);
    daemon.finish();
}

#[test(RULES)]
fn shares_hold_under_contention_and_weights_and_quotas_outrank_them() {
    let daemon = Daemon::shared(&sched("fair", ""));
    let tasks =
        ["first", "second"].map(|name| spin(&format!("--name {name} --threads 2 --burst-us 1000")));
    let first = |keys: &str| format!("threads = ['first']\n{keys}");
    for (ours, theirs, expected) in
        [("", "", 1.0), ("max_share = '80%'", "", 0.8), ("", "min_share = '30%'", 0.7)]
    {
        let second = format!("threads = ['second']\n{theirs}");
        daemon.reload(&with_tools("", &[("first", &first(ours)), ("second", &second)])).ok();
        // A class may first use up the share that it has saved.
        tasks[0].await_cpu_time(0.1);
        assert_near(&format!("{ours}{theirs}"), share(&tasks[0], &tasks[1]), expected, 0.03);
    }

    let groups = ["a", "b"].map(Cgroup::new);
    groups
        .iter()
        .zip(&tasks)
        .for_each(|(group, task)| group.set("cgroup.procs", &task.pid().to_string()));
    groups[1].set("cpu.weight", "300");
    daemon.reload(&with_tools("lag = '10ms'", &[("first", &first("min_share = '80%'"))])).ok();
    tasks[1].await_cpu_time(0.1);
    let [ours, theirs] = rates(1.5, || tasks.each_ref().map(Process::cpu_time));
    assert_near("a weight of a quarter", ours / (ours + theirs), 0.25, 0.03);
    groups[0].set("cpu.max", "10000 100000");
    groups[1].set("cpu.weight", "1");
    tasks[1].await_cpu_time(0.2);
    assert_near("a quota of a tenth", rates(1.0, || [tasks[0].cpu_time()])[0], 0.1, 0.02);
    daemon.reload("[sched]").ok();
    drop(tasks);
    daemon.finish();
}

#[test(RULES)]
fn a_pattern_that_matches_nothing_is_a_warning_until_it_does() {
    let (_batch, daemon) = (Cgroup::new("batch"), Daemon::shared(&sched("fair", "")));
    let slip = "class batch: the cgroup `bacth` matches nothing yet; did you mean `batch`?";
    let swapped = daemon.swap("slo batch=bacth");
    assert!(swapped.err.starts_with("warning: ") && swapped.err.contains(slip), "{swapped:?}");
    assert!(sh("trimtab status").ok().contains(slip));
    assert_eq!(daemon.swap("slo batch=batch").err, "");

    let keys = "threads = ['worker-*']\nusers = ['no-such']\nports = [7777]";
    let reloaded = daemon.reload(&rules("", &[("a", keys)]));
    assert!(
        ["`worker-*`", "`no-such`", "7777"].iter().all(|it| reloaded.err.contains(it)),
        "{reloaded:?}"
    );
    let _present =
        (spin("--name worker-1 --nap-us 100000"), std::net::TcpListener::bind("127.0.0.1:7777"));
    wait_until("the warnings to end", || {
        sh("trimtab status --json").json::<Value>()["warnings"].as_array().unwrap().len() == 1
    });
    daemon.reload(&rules("", &[("a", "users = [0]\ncpus = '5'")])).refused("has CPUs 5");
    daemon.finish();
}

#[test(ONE_MORE)]
fn the_example_puts_workers_first() {
    let daemon = Daemon::shared(&sched("fair", ""));
    let tasks = ["worker-1", "other"].map(|name| spin(&format!("--name {name} --burst-us 1000")));
    daemon.swap("/usr/local/bin/workers-first").ok();
    assert_near("the worker's share", share(&tasks[0], &tasks[1]), 0.9, 0.03);
    daemon.finish();
}
