//! Completion-to-run latency with unmodified perftest, and the hand-off between threads.

use super::{EEVDF, Table, load, under};
use crate::daemon::Daemon;
use crate::guest::Process;
use crate::load::{Latency, now, spin::Report};
use crate::wake::{Pair, SHIM, await_hooks, latency, send_lat, soft_roce, status};

const ROUNDS: u32 = 5000;

/// For each CPU, two spinners, and four tasks that work 150 µs after each 1 ms nap.
fn neighbours() -> [Process; 2] {
    let cpus = std::thread::available_parallelism().map_or(1, usize::from);
    [
        format!("--threads {}", 2 * cpus),
        format!("--threads {} --nap-us 1000 --burst-us 150", 4 * cpus),
    ]
    .map(|args| Process::ready(&format!("trimtab-load spin {args}")))
}

/// A scheduler, or `fair` beside a wake policy with `KEY=VALUE` words.
fn with<T>(subject: &str, measure: impl FnOnce() -> T) -> Option<T> {
    let Some(policy) = subject.strip_prefix("fair, ") else { return under(subject, measure) };
    let (name, params) = policy.split_once(' ').unwrap_or((policy, ""));
    let daemon = Daemon::with_config(&format!(
        "[sched]\n[wake]\npolicy = '{name}'\nparams = {{ {params} }}"
    ));
    await_hooks();
    let result = measure();
    daemon.finish();
    Some(result)
}

/// Each pair's report, with all of them running at once.
fn pairs(count: u32, line: &str) -> Vec<Latency> {
    let pairs: Vec<Pair> = (0..count).map(|_| Pair::listen(line)).collect();
    let clients: Vec<Process> = pairs.iter().map(Pair::start).collect();
    pairs.into_iter().zip(clients).map(|(pair, client)| latency(&pair.finish(client))).collect()
}

/// The neighbours' share of the CPU while a pair exchanges messages, and the nappers' lateness.
fn loaded(line: &str) -> (Latency, f64, f64) {
    let pair = Pair::listen(line);
    let [spinners, nappers] = neighbours();
    let mut client = pair.start();
    let switches = || {
        let stat = std::fs::read_to_string(format!("/proc/{}/schedstat", pair.server().pid()));
        stat.ok()?.split_whitespace().nth(2)?.parse::<u32>().ok()
    };
    // perftest spins to time the CPU before and after, so the exchange is told by its switches.
    let mut marks = Vec::new();
    while client.exited().is_none() {
        marks.push((switches().unwrap_or(0), now(), spinners.cpu_time() + nappers.cpu_time()));
        crate::load::sleep_until(now() + 50_000_000);
    }
    let total = marks.iter().map(|mark| mark.0).max().unwrap_or(0);
    marks.retain(|mark| (total / 5..total * 9 / 10).contains(&mark.0));
    let share = marks
        .first()
        .zip(marks.last())
        .map_or(f64::NAN, |(first, last)| (last.2 - first.2) * 1e9 / (last.1 - first.1) as f64);
    (latency(&pair.finish(client)), share, nappers.finish::<Report>().longest_gap_ms)
}

pub fn run() {
    soft_roce();
    let rivals = [EEVDF, "scx_bpfland", "fair"];
    let table = Table::new(
        "ib_send_lat -e over soft-RoCE, half a round trip in µs",
        &[
            "Scheduler and wake policy ",
            "Idle: p50",
            "p99",
            "16 servers: p50",
            "p99",
            "Loaded: p50",
            "p99",
            "Others' CPU",
            "Longest delay, ms",
            "Idle: same CPU",
        ],
    );
    let ours = ["fair, boost", "fair, poll"];
    let many_cpus = std::thread::available_parallelism().is_ok_and(|cpus| cpus.get() > 1);
    if many_cpus {
        let polled = pairs(1, &send_lat("", ROUNDS / 5).replace(" -e", ""))[0];
        let cells = [polled.p50, polled.p99].map(|us| format!("{us:.1}")).into_iter();
        table.row("EEVDF, busy polling", Some(cells.chain(["-"; 7].map(str::to_owned)).collect()));
    }
    // ONLY may name other parameters too, with semicolons between the rows.
    let only = std::env::var("ONLY").unwrap_or_default();
    let chosen: Vec<&str> = only.split_terminator(';').collect();
    let rounds = if many_cpus { ROUNDS / 5 } else { ROUNDS };
    for subject in if chosen.is_empty() { [&rivals[..], &ours].concat() } else { chosen } {
        let prefix = if subject.ends_with("poll") { SHIM } else { "" };
        let measure = || {
            let idle = pairs(1, &send_lat(prefix, rounds))[0];
            let counts = subject.contains(',').then(status);
            let same = counts
                .and_then(|it| Some(100.0 * it["same_cpu"].as_f64()? / it["wakeups"].as_f64()?));
            let many = pairs(16, &send_lat(prefix, rounds / 10));
            let middle = |field: fn(&Latency) -> f64| {
                let mut values: Vec<f64> = many.iter().map(field).collect();
                values.sort_by(f64::total_cmp);
                values[values.len() / 2]
            };
            let (busy, share, delay) = loaded(&send_lat(prefix, rounds));
            let times =
                [idle.p50, idle.p99, middle(|it| it.p50), middle(|it| it.p99), busy.p50, busy.p99];
            let costs = [
                format!("{:.0}%", 100.0 * share),
                format!("{delay:.0}"),
                same.map_or("-".to_owned(), |it| format!("{it:.0}%")),
            ];
            times.map(|us| format!("{us:.1}")).into_iter().chain(costs).collect()
        };
        table.row(subject, with(subject, measure));
    }
    if many_cpus || !only.is_empty() {
        return;
    }

    let table = Table::new(
        "A round trip between two threads in µs, instruction-counted",
        &["Scheduler and means", "Idle: p50", "p99", "Loaded: p50", "p99"],
    );
    let (handing, both) = ("fair, boost handoff='/'", ["futex", "pipe"]);
    let cases = rivals.into_iter().flat_map(|rival| both.map(|means| (rival, means)));
    for (subject, means) in cases.chain([(handing, "baton")]) {
        let measure = || {
            let idle: Latency = load(&format!("relay {means}"));
            let _neighbours = neighbours();
            let busy: Latency = load(&format!("relay {means} --rounds 1000"));
            [idle.p50, idle.p99, busy.p50, busy.p99].map(|us| format!("{us:.1}")).into()
        };
        let name = subject.split(',').next().unwrap_or(subject);
        table.row(&format!("{name}, {means}"), with(subject, measure));
    }
}
