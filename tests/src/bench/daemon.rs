//! What the daemon itself costs.

use std::time::{Duration, Instant};

use serde_json::json;

use super::{Table, load};
use crate::daemon::{Daemon, request};
use crate::guest::{self, Process, rates, sh};
use crate::load::spin;

pub fn run() {
    let table = Table::new(
        "The daemon, instruction-counted",
        &["Measure                                 ", "Figure"],
    );
    let figure = |name: &str, value: String| table.row(name, Some(vec![value]));

    let (began, starting) = (Instant::now(), Process::spawn("trimtab run 2>/dev/null"));
    while guest::scheduler().is_none() {
        std::thread::sleep(Duration::from_millis(5));
    }
    figure("From start to attached", format!("{:.2} s", began.elapsed().as_secs_f64()));
    drop(starting);
    guest::await_detached();

    let daemon = Daemon::adopt("trimtab run");
    figure("Idle CPU", format!("{:.3}%", 100.0 * rates(10.0, || [daemon.process.cpu_time()])[0]));
    let resident = daemon.process.kib("VmRSS") as f64;
    figure("Idle resident memory", format!("{:.1} MiB", resident / 1024.0));

    let handoff = || load::<f64>("handoff --seconds 3");
    let alone = handoff();
    sh("tmux new-session -d -x 120 -y 40 trimtab top").ok();
    guest::wait_until("top", || sh("tmux capture-pane -p").ok().contains("WAIT P50"));
    figure("Throughput lost to an open top", format!("{:.2}%", 100.0 * (1.0 - alone / handoff())));
    sh("tmux kill-server").ok();

    // Straight to the socket: starting `trimtab` on the only CPU would be a stall of its own.
    let witness = Process::ready("trimtab-load spin --burst-us 5");
    for policy in ["shinjuku", "fifo", "slo", "colocate", "tableau", "fair"].repeat(5) {
        std::thread::sleep(Duration::from_millis(20));
        request(
            &json!({ "request": "swap", "subsystem": "sched", "choice": { "policy": policy } }),
        )
        .expect("a swap");
    }
    figure(
        "Longest stall of a busy task in 30 swaps",
        format!("{:.2} ms", witness.finish::<spin::Report>().longest_gap_ms),
    );
    daemon.finish();
}
