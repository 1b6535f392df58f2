//! Tail latency.

use std::fmt::Write;

use super::{EEVDF, Table, field, load, under};
use crate::cgroup::Cgroup;
use crate::daemon::Daemon;
use crate::guest::{self, Process, sh, wait_until};
use crate::load::{Latency, mix::Report};

/// The workers are in the root cgroup.
const SLO: &str = "slo may_claim_latency=/";

fn mix(scheduler: &str, args: &str) -> Report {
    load(&format!("mix {args} {}", if scheduler == SLO { "--hints" } else { "" }))
}

fn label(scheduler: &str) -> &str {
    if scheduler == SLO {
        "slo with hints"
    } else {
        scheduler.split(' ').next().unwrap_or(scheduler)
    }
}

/// The short requests' p99 in µs, and the long requests' median and p99 in ms.
fn tails(report: &Report) -> [String; 3] {
    [
        format!("{:.0}", report.short.p99),
        format!("{:.1}", report.long.p50 / 1e3),
        format!("{:.1}", report.long.p99 / 1e3),
    ]
}

pub fn targets() {
    let heading = [
        "Scheduler",
        "50%: short p99, µs",
        "long p50, ms",
        "long p99, ms",
        "70%: short p99, µs",
        "long p50, ms",
        "long p99, ms",
    ];
    let table = Table::new("Wave's mix at 50% and 70% load, instruction-counted", &heading);
    for scheduler in field(&["fair", "shinjuku", SLO]) {
        let reports =
            under(scheduler, || ["--load 0.5", "--load 0.7"].map(|args| mix(scheduler, args)));
        table
            .row(label(scheduler), reports.map(|reports| reports.iter().flat_map(tails).collect()));
    }

    let mixes = [
        "--short-us 100 --long-us 5000 --long-share 0.02",
        "--short-us 20 --long-us 200 --long-share 0.5",
        "--short-us 500 --long-us 50000 --long-share 0.01",
    ];
    let table = Table::new(
        "Other mixes at 60% load: short p99 in µs, instruction-counted",
        &["Scheduler", "100 µs, 2% 5 ms", "20 µs, 50% 200 µs", "500 µs, 1% 50 ms"],
    );
    for scheduler in field(&["fair", "shinjuku", SLO]) {
        let p99 = |args| {
            format!("{:.0}", mix(scheduler, &format!("--load 0.6 --seconds 2 {args}")).short.p99)
        };
        table.row(label(scheduler), under(scheduler, || mixes.map(p99).to_vec()));
    }

    let table = Table::new(
        "Wave's mix at 150% load, instruction-counted",
        &["Scheduler", "Requests/s", "Against EEVDF", "Long ones finished"],
    );
    // The warm-up lets the workers fill with long requests, as they then stay.
    let mut kernel = None;
    for scheduler in [EEVDF, "fair", "shinjuku", SLO, "fifo"] {
        let cells = |report: Report| {
            let change =
                100.0 * (report.throughput / *kernel.get_or_insert(report.throughput) - 1.0);
            vec![
                format!("{:.0}", report.throughput),
                format!("{change:+.1}%"),
                report.long_finished.to_string(),
            ]
        };
        table.row(
            label(scheduler),
            under(scheduler, || mix(scheduler, "--load 1.5 --warm-up 1.5")).map(cells),
        );
    }
}

pub fn curve() {
    const LOADS: [u32; 6] = [10, 30, 50, 70, 80, 90];
    let table = Table::new(
        "Wave's mix: short p99 in µs by load, instruction-counted",
        &["Scheduler", "10%", "30%", "50%", "70%", "80%", "90%"],
    );
    let (mut data, mut all) = (String::new(), Vec::new());
    for scheduler in field(&["fair", "shinjuku", SLO]) {
        let reports = under(scheduler, || {
            LOADS.map(|load| mix(scheduler, &format!("--load 0.{load} --seconds 2")))
        });
        let tails = reports.as_ref().map(|reports| reports.each_ref().map(|it| it.short.p99));
        all.push((label(scheduler), reports));
        table.row(
            label(scheduler),
            tails.map(|tails| tails.map(|p99| format!("{p99:.0}")).to_vec()),
        );
        // gnuplot's form: a block to each line, under its title.
        let points: String = LOADS
            .iter()
            .zip(tails.iter().flatten())
            .map(|(load, p99)| format!("{load} {p99}\n"))
            .collect();
        let _ = write!(data, "load \"{}\"\n{points}\n\n", label(scheduler));
    }
    guest::write("/host/out/curve.dat", &data);

    let heading = ["Scheduler", "70%: p50", "p99", "80%: p50", "p99", "90%: p50", "p99"];
    let table = Table::new("The long requests of those runs, in ms", &heading);
    for (scheduler, reports) in all {
        let long = |report: &Report| tails(report).into_iter().skip(1);
        table.row(scheduler, reports.map(|reports| reports[3..].iter().flat_map(long).collect()));
    }
}

pub fn memcached() {
    let table = Table::new(
        "memcached at 5,000 gets/s beside four spinners, instruction-counted",
        &["Scheduler", "p50, µs", "p99, µs", "Batch CPU"],
    );
    let (service, batch) = (Cgroup::new("service"), Cgroup::new("batch"));
    let _server = Process::spawn(
        &service.enter("memcached --user root --threads 1 --unix-socket /tmp/memcached"),
    );
    wait_until("memcached", || std::os::unix::net::UnixStream::connect("/tmp/memcached").is_ok());
    for scheduler in
        field(&["fair", "shinjuku", "slo latency=service batch=batch", "colocate batch=batch"])
    {
        let measure = || {
            let _spinners = batch.spin("--threads 4 --burst-us 1000");
            let (before, began) = (batch.usage(), std::time::Instant::now());
            let latency: Latency = load("cache /tmp/memcached");
            let share = 100.0 * (batch.usage() - before) / began.elapsed().as_secs_f64();
            vec![
                format!("{:.0}", latency.p50),
                format!("{:.0}", latency.p99),
                format!("{share:.0}%"),
            ]
        };
        table.row(label(scheduler), under(scheduler, measure));
    }
}

pub fn demo() {
    const ARGS: &str = "--load 0.5 --seconds 1.5";
    println!(
        "A server on one CPU at 50% load: 99.5% of its requests take 10 µs and the rest 10 ms."
    );
    println!(
        "The guest's clock counts instructions, so the figures do not depend on this machine."
    );
    let table = Table::new(
        "The same requests under each scheduler:",
        &["Scheduler", "Short p99, µs", "Long p50, ms", "Long p99, ms"],
    );
    for scheduler in field(&[]) {
        table.row(scheduler, under(scheduler, || tails(&mix(scheduler, ARGS)).to_vec()));
    }
    let daemon = Daemon::adopt("trimtab run");
    for scheduler in ["fair", "shinjuku", SLO] {
        daemon.swap(scheduler).ok();
        table.row(label(scheduler), Some(tails(&mix(scheduler, ARGS)).to_vec()));
    }

    println!(
        "\nThe last three rows are one daemon. Here is one more live swap, beside a busy task:\n"
    );
    let _busy = Process::ready("trimtab-load spin --burst-us 1000");
    for command in [
        "cat /sys/kernel/sched_ext/enable_seq",
        "trimtab swap sched fifo",
        "trimtab status",
        "cat /sys/kernel/sched_ext/enable_seq",
    ] {
        print!("$ {command}\n{}", sh(command).ok());
    }
    println!("\nThe kernel's count of attachments has not moved: the scheduler never came off.");
    daemon.finish();
}
