//! A panic in one subsystem's mechanism costs only that subsystem, and only for a moment.

use rustix::process::Signal;
use trimtab_tests::cgroup::Cgroup;
use trimtab_tests::daemon::{Daemon, sched};
use trimtab_tests::guest::{self, read, sh, wait_until, write};
use trimtab_tests::limits::{self, App};
use trimtab_tests::memtier::{self, KDAMONDS, Zram};
use trimtab_tests::offload::status;
use trimtab_tests::saboteur::VICTIM;

use crate::{metrics, spin};

/// Has the daemon's thread of this name panic in its mechanism, and waits until that is reported.
#[track_caller]
fn sabotage(daemon: &Daemon, thread: &str, subsystem: &str) {
    write(VICTIM, thread);
    daemon.process.signal(Signal::USR1);
    wait_until("the restart to be due", || status()["mechanisms"][subsystem]["restarting"] == true);
}

fn await_recovery() {
    wait_until("every subsystem to be in force", || status()["failures"] == serde_json::json!([]));
}

#[test(TWO)]
fn a_mechanism_that_panics_is_restored_and_restarted_while_the_others_run() {
    let (_swap, db, app) = (Zram::new(64), Cgroup::new("db"), App::new(["web"]));
    let ([web], _store) = (&app.members, db.hotset("20 --pause-ms 20"));
    let rest = memtier::config("swap", &sched("fifo", "[metrics]"));
    let daemon = Daemon::testbed(&limits::config(0.5, 256, &rest));
    let (task, kdamonds) = (spin("--nap-us 2000"), || read(&format!("{KDAMONDS}/nr_kdamonds")));
    let is_limited = || web.cpu_limit() <= 0.5 && web.mib("memory.high") <= 256.0;
    sh("trimtab swap limits escra").ok();
    wait_until("limits", is_limited);

    sabotage(&daemon, "trimtab-limits", "limits");
    assert_eq!([web.get("cpu.max"), web.get("memory.high")], ["max 100000", "max"]);
    assert_eq!(kdamonds(), "1");
    sh("trimtab status").refused("limits is restarting, because its mechanism panicked: sabotage");
    assert!(metrics().contains("trimtab_mechanism_restarting{subsystem=\"limits\"} 1"));
    daemon.await_count("/transactions/committed", 20);
    await_recovery();
    wait_until("limits to return", is_limited);
    assert_eq!(status()["limits"]["policy"], "escra", "a swap outlasts a restart");

    // A helper's thread, and not the station's.
    sabotage(&daemon, "trimtab-pages", "memtier");
    assert!(kdamonds() == "0" && is_limited());
    await_recovery();
    assert_eq!(kdamonds(), "1");
    daemon.assert_stayed_attached();

    // An engine's thread, and then the daemon's own.
    for thread in ["trimtab-sched", "trimtab-testbed"] {
        let attachments = guest::enable_seq();
        sabotage(&daemon, thread, "sched");
        guest::await_detached();
        assert!(kdamonds() == "1" && is_limited());
        await_recovery();
        assert!(guest::scheduler().is_some() && guest::enable_seq() == attachments + 1);
        daemon.await_count("/transactions/committed", 20);
        task.await_cpu_time(0.01);
    }
    let panics = ["sched", "limits", "memtier", "wake"]
        .map(|it| status()["mechanisms"][it]["panics"].take());
    assert_eq!(panics, [2, 1, 1, 0]);
    daemon.stop();
    assert_eq!([web.get("cpu.max"), kdamonds()], ["max 100000", "0"]);
}
