//! What watching costs, and how often a trial is right.

use serde_json::Value;

use super::programs::{self, PROGRAMS};
use super::{Table, load};
use crate::cgroup::Cgroup;
use crate::daemon::{Daemon, sched};
use crate::guest::{Process, sh};
use crate::load::Latency;

const TRIALS: usize = 20;
/// With no preemption a request waits for the rest of a slice, so half the slice is half the wait.
const SLOW: &str = "fifo slice=1ms";
const TWICE_AS_FAST: &str = "fifo slice=500us";

pub fn watching() {
    let table = Table::new(
        "A futex hand-off between two threads while Trimtab watches, instruction-counted",
        &["Scheduler", "No daemon, µs", "With blame", "With the recorder too"],
    );
    let handoff = || load::<f64>("handoff --seconds 0.3");
    for (name, command, bare) in
        [("EEVDF", "trimtab run --observe", Some(handoff())), ("fair", "trimtab run", None)]
    {
        let daemon = Daemon::launch(command, &sched("fair", ""));
        let blamed = handoff();
        daemon.reload(&sched("fair", "[trace]")).ok();
        let cell = |time: Option<f64>| time.map_or("-".to_owned(), |time| format!("{time:.2}"));
        table.row(name, Some([bare, Some(blamed), Some(handoff())].map(cell).to_vec()));
        daemon.stop();
    }
}

pub fn trials() {
    let (service, batch) = (Cgroup::new("service"), Cgroup::new("batch"));
    programs::start(
        &Vec::from_iter(PROGRAMS.iter().filter(|it| it.name == "redis-benchmark")),
        &service,
        1,
    );
    let (daemon, _hog) = (Daemon::start("fair"), batch.spin(""));
    let client = "cache /tmp/redis --redis --rate 200 --seconds";
    let [slow, fast] = [SLOW, TWICE_AS_FAST].map(|policy| {
        daemon.swap(policy).ok();
        load::<Latency>(&format!("{client} 4")).p99
    });
    let table = Table::new(
        &format!(
            "Trials of 4 s on redis beside batch work, instruction-counted. By the client's own count, the gain in p99 is {:.2}x",
            slow / fast
        ),
        &["Trial, and its metric        ", "Trials", "Better", "Worse", "Median change"],
    );
    let (waits, own) =
        ("--metric waits:service", "--metric p99 -- redis-benchmark -t get -n 1500 -c 4");
    for (name, [present, new], metric, count) in [
        ("The gain, by waits", [SLOW, TWICE_AS_FAST], waits, TRIALS / 4),
        ("fair itself, by waits", ["fair"; 2], waits, TRIALS),
        ("fair after the kernel, by that", ["kernel", "fair"], own, 1),
    ] {
        daemon.swap(present).ok();
        let _traffic =
            (metric == waits).then(|| Process::spawn(&format!("trimtab-load {client} 1000")));
        let each = (0..count)
            .map(|_| sh(&format!("trimtab trial --json --duration 4s {new} {metric}")).json());
        let reports: Vec<Value> = each.collect();
        let mut changes: Vec<f64> =
            reports.iter().filter_map(|it| it["change_percent"].as_f64()).collect();
        changes.sort_by(f64::total_cmp);
        let [better, worse] = ["better", "worse"]
            .map(|word| reports.iter().filter(|it| it["verdict"] == word).count().to_string());
        table.row(
            name,
            Some(vec![count.to_string(), better, worse, format!("{:+.0}%", changes[count / 2])]),
        );
    }
    daemon.stop();
}
