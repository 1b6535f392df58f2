//! The daemon dying, hanging, and failing to write.

use std::time::Instant;

use rustix::process::Signal;
use serde_json::Value;
use trimtab_tests::daemon::{CONFIG, Daemon};
use trimtab_tests::guest::{sh, wait_until};
use trimtab_tests::limits::{App, config};

use super::{await_warning, is_untouched, status};

const JOURNAL: &str = "/run/trimtab/journal/limits";

#[test(BUDGETS)]
fn the_guardian_restores_for_a_daemon_that_is_stopped_or_killed() {
    let app = App::new(["a", "b"]);
    let [a, b] = &app.members;
    let mut daemon = Daemon::with_config(&config(1.0, 512, ""));
    wait_until("a guardian to kill", || sh("pkill -KILL -x tt-guardian -r S,R").code == Some(0));
    wait_until("another guardian", || daemon.log().contains("started another"));
    sh("rm -r /run/trimtab/journal").ok();
    wait_until("the journal to be written again", || std::path::Path::new(JOURNAL).exists());
    for signal in [Signal::STOP, Signal::KILL] {
        let mut member = a.allocator("300");
        app.await_shrunk();
        let began = Instant::now();
        daemon.process.signal(signal);
        member.signal(Signal::USR1);
        wait_until("the original values", || is_untouched(a) && is_untouched(b));
        // The clock counts instructions, so this is the design's bound and no race.
        assert!(began.elapsed().as_secs_f64() < 2.0);
        assert!(member.line().contains("longest_stall_ms") && a.oom_kills() == 0.0);
        if signal == Signal::STOP {
            daemon.process.signal(Signal::CONT);
        }
    }
    daemon.process.wait();
    wait_until("the guardian to finish", || sh("pgrep -x tt-guardian -r S,R").code == Some(1));
    assert_eq!(sh("trimtab restore --json").json::<Value>()["settings"], 0);
}

#[test(BUDGETS)]
fn a_node_that_is_starved_keeps_the_quotas_that_a_cluster_has_lent_it() {
    let app = App::new(["pod"]);
    let (pod, daemon) = (&app.members[0], Daemon::with_config("[limits]"));
    let share = serde_json::json!({ "name": "shop/web", "members": [{ "cgroups": ["shop/pod"] }], "cpu": "400m", "memory": "256MiB" });
    trimtab_tests::limits::lend(&[&share], "1h");
    app.await_shrunk();
    daemon.process.signal(Signal::STOP);
    wait_until("the guardian", || pod.get("memory.high") == "max");
    assert!(pod.cpu_limit() <= 0.4);
    daemon.process.signal(Signal::KILL);
    wait_until("it to undo the rest at a death", || pod.get("cpu.max").starts_with("max"));
}

#[test(BUDGETS)]
fn a_torn_journal_is_undone_by_restore_or_by_the_next_start() {
    let app = App::new(["a", "b"]);
    let [a, b] = &app.members;
    a.set("cpu.max", "30000 100000");
    for by_restart in [false, true] {
        let mut daemon = Daemon::with_config(&config(1.0, 512, ""));
        app.await_shrunk();
        wait_until("the guardian", || sh("pgrep -x tt-guardian -r S").code == Some(0));
        daemon.process.signal(Signal::STOP);
        sh("pkill -KILL -x tt-guardian").ok();
        daemon.process.signal(Signal::KILL);
        daemon.process.wait();
        sh(&format!("tail -n 1 {JOURNAL} | head -c 40 >>{JOURNAL}")).ok();
        b.set("cpu.max", "77000");
        assert!(a.cpu_limit() <= 0.1);
        if by_restart {
            let daemon = Daemon::with_config("");
            assert!(sh("trimtab status").ok().contains("cut short"));
            daemon.stop();
            sh("trimtab restore").refused("cut short");
            sh(&format!("rm {JOURNAL}.damaged")).ok();
        } else {
            sh(&format!("rm {CONFIG} && trimtab restore"))
                .refused("put back: 3")
                .refused("shop/b/cpu.max");
            sh("trimtab restore").refused("cut short");
            sh(&format!("rm {JOURNAL} && trimtab restore")).ok();
        }
        assert_eq!(
            [a.get("cpu.max"), a.get("memory.high"), b.get("cpu.max")],
            ["30000 100000", "max", "77000 100000"]
        );
    }
}

#[test(BUDGETS)]
fn with_a_full_disk_nothing_is_changed_and_nothing_is_left_shrunk() {
    let app = App::new(["a"]);
    let member = &app.members[0];
    let fill = || sh("cat /dev/zero >/run/trimtab/filler").refused("No space");
    sh("mkdir -p /run/trimtab && mount -t tmpfs -o size=64k tmpfs /run/trimtab").ok();
    fill();
    trimtab_tests::guest::write(CONFIG, &config(0.5, 512, ""));
    sh(&format!("trimtab run --config {CONFIG}"))
        .refused("cannot write the journal")
        .refused("No space");
    assert!(is_untouched(member));

    sh("rm /run/trimtab/filler").ok();
    let daemon = Daemon::with_config(&config(0.5, 512, ""));
    app.await_shrunk();
    fill();
    let task = member.spin("--nap-us 600000 --burst-us 30000");
    await_warning("No space");
    assert!(is_untouched(member));
    sh("trimtab status").refused("limits is halted");
    drop(task);
    sh("rm /run/trimtab/filler").ok();
    app.await_shrunk();
    assert!(status()["halted"].is_null());
    daemon.stop();
    assert!(is_untouched(member));
    sh("umount /run/trimtab").ok();
}

#[test(BUDGETS)]
fn observing_reports_limits_and_writes_none() {
    let app = App::new(["busy", "idle"]);
    let daemon = Daemon::launch("trimtab run --observe", &config(0.8, 512, ""));
    let _task = app.members[0].spin("--nap-us 8000 --burst-us 2000");
    wait_until("limits that follow use", || {
        let limit = |index: usize| {
            status()["apps"][0]["members"][index]["cpu_limit"].as_f64().unwrap_or(9.0)
        };
        (0.18..0.3).contains(&limit(0)) && limit(1) <= 0.1
    });
    assert!(sh("trimtab why shop/busy").ok().contains("would have had cpu.max set to"));
    assert!(app.members.iter().all(is_untouched) && !std::path::Path::new(JOURNAL).exists());
    daemon.stop();
}
