//! On every sched_ext kernel, with one CPU and with four.

use trimtab_tests::daemon::Daemon;
use trimtab_tests::guest::{self, sh};

/// Each kind of stressor must finish its share of operations, which needs all of them to be run.
fn stress() {
    let report = sh(
        "stress-ng --cpu 2 --cpu-method int64 --fork 2 --switch 2 --timeout 4 --metrics-brief 2>&1",
    )
    .ok();
    for stressor in ["cpu", "fork", "switch"] {
        let operations = report.lines().find_map(|line| {
            line.split_once(&format!("] {stressor} "))?
                .1
                .split_whitespace()
                .next()?
                .parse::<u64>()
                .ok()
        });
        assert!(operations > Some(0), "{report}");
    }
}

#[test(STOCK, FOUR, FOUR_MORE, RACING)]
fn fair_stays_attached_under_stress_and_sends_no_events() {
    let daemon = Daemon::adopt("trimtab run");
    assert!(guest::scheduler().unwrap().starts_with("trimtab"));
    stress();
    let status = sh("trimtab status --json").json::<serde_json::Value>()["sched"].take();
    assert_eq!((&status["policy"], &status["engine"]), (&"fair".into(), &"local".into()));
    assert!(status["plan_dispatches"].as_u64() > Some(100), "{status}");
    assert_eq!(status["events"], 0);
    assert_eq!(status["enclaves"], serde_json::json!([]));
    daemon.finish();
}

#[test(STOCK, FOUR, FOUR_MORE)]
fn fifo_makes_its_own_decisions_under_stress() {
    let daemon = Daemon::start("fifo");
    let counts = || {
        let status = daemon.status();
        ["/transactions/committed", "/fallback_dispatches", "/plan_dispatches", "/rescues"]
            .map(|pointer| status.pointer(pointer).unwrap().as_f64().unwrap())
    };
    let before = counts();
    stress();
    let grown: Vec<f64> =
        counts().iter().zip(before).map(|(after, before)| after - before).collect();
    println!("committed, fallback, plan, rescued: {grown:?}");
    assert!(grown[0] > 100.0 && grown[0] >= 0.95 * grown.iter().sum::<f64>(), "{grown:?}");
    daemon.finish();
}

#[test(RACING)]
fn fifo_survives_cpus_that_race_and_stall() {
    let daemon = Daemon::start("fifo");
    stress();
    daemon.await_status("the engine", |status| status["engine"] == "local");
    daemon.await_count("/transactions/committed", 100);
    daemon.finish();
}
