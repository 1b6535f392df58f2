//! What depends on the kernel's internals, for every kernel.

use rustix::process::Signal;
use trimtab_tests::daemon::{Daemon, sched};
use trimtab_tests::guest::{sh, wait_until, write};
use trimtab_tests::limits::{App, config};

use super::{await_warning, is_untouched, status, use_of};
use crate::assert_near;

fn follows_need_within_the_budget(daemon_config: &str) -> (Daemon, App<2>) {
    let app = App::new(["a", "b"]);
    let [a, b] = &app.members;
    a.set("cpu.max", "40000 50000");
    a.set("cpu.max.burst", "20000");
    let daemon = Daemon::with_config(&config(0.4, 512, daemon_config));
    app.await_shrunk();
    assert!(a.get("cpu.max").ends_with(" 50000"));

    // From its idle quota to the budget in less time than a quota that doubled each period needs.
    let first = b.spin("");
    first.signal(Signal::STOP);
    b.await_own_limits();
    app.await_shrunk();
    first.signal(Signal::CONT);
    // So short a window can be over the budget, by refills that were saved up or are paid for later.
    let [at_once] = use_of(0.5, [b]);
    assert_near("its use at once", at_once, 0.45, 0.2);
    wait_until("the whole budget", || (0.3..=0.4).contains(&b.cpu_limit()));

    let second = a.spin_within_limits("");
    wait_until("a fair split", || a.cpu_limit().min(b.cpu_limit()) > 0.18);
    use_of(1.5, [a, b]).into_iter().for_each(|used| assert_near("each of two", used, 0.2, 0.07));
    drop((first, second));
    app.await_shrunk();
    let counters = status();
    assert!(
        ["periods", "throttled_periods", "exhaustions"]
            .iter()
            .all(|name| counters[name].as_u64() > Some(0))
    );
    (daemon, app)
}

#[test(KERNELS)]
fn cpu_follows_need_and_every_file_is_put_back() {
    let (daemon, app) = follows_need_within_the_budget("");
    assert!(status()["refill_ns"].as_u64() > Some(0));
    daemon.stop();
    let [a, b] = &app.members;
    assert_eq!([a.get("cpu.max"), a.get("cpu.max.burst")], ["40000 50000", "20000"]);
    assert!(is_untouched(b));
}

#[test(KERNELS, NO_SCHED_EXT)]
fn trimtabs_scheduler_reports_periods_or_a_host_without_it_runs_the_rest() {
    if !std::path::Path::new("/sys/kernel/sched_ext").exists() {
        let app = App::new(["a"]);
        let daemon = Daemon::with_config(&config(0.4, 512, "[sched]"));
        app.await_shrunk();
        sh("trimtab status").refused("sched is off").refused("has no sched_ext");
        return daemon.stop();
    }
    let (daemon, app) = follows_need_within_the_budget(&sched("fair", ""));
    let (member, _task) = (&app.members[1], app.members[1].spin_within_limits(""));
    wait_until("the whole budget", || member.cpu_limit() > 0.35);
    write("/proc/sysrq-trigger", "S");
    trimtab_tests::guest::await_detached();
    assert_near("use after an ejection", use_of(1.0, [member])[0], 0.4, 0.15);

    sh("bpftool struct_ops register /usr/local/bin/other-scheduler.o /sys/fs/bpf/other").ok();
    await_warning("CPU limits are not enforced");
    assert_eq!(status()["cpu_enforced"], false);
    sh("rm -r /sys/fs/bpf/other").ok();
    wait_until("the warning to end", || status()["cpu_enforced"] == true);
    daemon.stop();
}

#[test(KERNELS)]
fn memory_is_granted_ahead_of_need_and_a_member_that_outgrows_it_all_is_killed() {
    let app = App::new(["a", "b"]);
    let [a, b] = &app.members;
    let daemon = Daemon::with_config(&config(1.0, 320, "").replace("cpu = 1\n", ""));
    wait_until("limits", || a.slack_mib() <= 128.0 && b.slack_mib() <= 128.0);
    let (mut modest, mut greedy) = (b.allocator("40"), a.allocator("240"));
    modest.allocate().unwrap();
    greedy.allocate().unwrap();
    assert_eq!(a.number("memory.events", "high"), 0.0, "it never reached its limit");
    wait_until("the sum to hold", || a.mib("memory.high") + b.mib("memory.high") <= 320.0);
    assert_eq!([a.get("memory.max"), a.get("cpu.max")], ["max", "max 100000"]);

    // The member that is starved is not the one that the kernel is to take first.
    write(&format!("/proc/{}/oom_score_adj", greedy.pid()), "500");
    let mut latecomer = b.allocator("60 --small");
    // While it is shown its allowance it may be through before any limit holds it.
    wait_until("its start to be over", || b.mib("memory.high") < 90.0);
    latecomer.allocate().expect("the modest member lives");
    drop(latecomer);
    assert!(!greedy.wait().success() && modest.exited().is_none());
    assert!(a.allocator("500").allocate().is_none());
    assert_eq!([a.oom_kills(), b.oom_kills()], [2.0, 0.0]);
    wait_until("the kills to be counted", || {
        status()["oom_kills"] == 2 && a.get("memory.max") == "max"
    });
    assert!(status()["hard_limits"].as_u64() >= Some(2) && status()["breaches"].as_u64() > Some(0));
    daemon.stop();
}
