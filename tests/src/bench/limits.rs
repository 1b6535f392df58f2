//! An application of three members under each way of limiting it.

use std::fmt::Write;
use std::os::unix::net::UnixDatagram;

use rand::{Rng, SeedableRng, rngs::SmallRng};
use rand_distr::Exp1;

use super::Table;
use crate::cgroup::Cgroup;
use crate::daemon::Daemon;
use crate::guest::{Process, wait_until, write};
use crate::limits::{App, MIB, config};
use crate::load::shop::{API_SOCKET, CACHE_SOCKET, REPORT};
use crate::load::{Latency, become_realtime, now, sleep_until};

const SECOND: u64 = 1_000_000_000;
const WARM_UP: usize = 2;
const SECONDS: usize = 8;
const READINGS_A_SECOND: usize = 10;

/// Requests a second, in each tenth of a second.
type Rates = fn(usize) -> f64;

/// The last has spikes that a static limit, sized by the second, does not hold. It is left out of the means.
const LOADS: [(&str, Rates); 4] = [
    ("fixed", |_| 2000.0),
    ("bursty", |tenth| if tenth / 10 % 4 == 1 { 3000.0 } else { 300.0 }),
    ("stepped", |tenth| [500.0, 1500.0, 3000.0, 1000.0][tenth / 20]),
    ("spiky", |tenth| if (10..13).contains(&(tenth % 20)) { 4000.0 } else { 300.0 }),
];
const AVERAGED: usize = 3;
/// The run with no limits comes first, since it gives the static limits their peaks.
const LIMITERS: [&str; 5] = ["no limits", "static", "percentile", "escra", "headroom"];

/// One member in one tenth of a second. CPU is in CPUs, and memory in MiB.
#[derive(Clone, Copy, Default)]
struct Reading {
    cpu: f64,
    cpu_limit: f64,
    memory: f64,
    memory_limit: f64,
}

struct Run {
    readings: Vec<[Reading; 3]>,
    latency: Latency,
    throttled_ms: f64,
    oom_kills: f64,
}

fn quantile(values: impl Iterator<Item = f64>, share: f64) -> f64 {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values[((values.len() - 1) as f64 * share).round() as usize]
}

impl Run {
    /// The median of the application's limits less its use: CPU, then memory.
    fn slack(&self) -> [f64; 2] {
        let slacks: [fn(&Reading) -> f64; 2] =
            [|r| r.cpu_limit - r.cpu, |r| r.memory_limit - r.memory];
        let total = |members: &[Reading; 3], of: fn(&Reading) -> f64| {
            members.iter().map(|r| of(r).max(0.0)).sum()
        };
        slacks.map(|of| quantile(self.readings.iter().map(|members| total(members, of)), 0.5))
    }

    /// A member's busiest second, and its most memory.
    fn peak(&self, member: usize) -> (f64, f64) {
        let mean = |second: &[[Reading; 3]]| {
            second.iter().map(|all| all[member].cpu).sum::<f64>() / second.len() as f64
        };
        let memory = self.readings.iter().map(|all| all[member].memory);
        (quantile(self.readings.windows(READINGS_A_SECOND).map(mean), 1.0), quantile(memory, 1.0))
    }
}

fn set(member: &Cgroup, cpus: f64, file: &str, mib: f64) {
    member.set("cpu.max", &format!("{:.0}", (cpus * 1e5).max(1e3)));
    member.set(file, &format!("{:.0}", mib * MIB));
}

/// The 95th percentile of the last ten seconds' CPU and their most memory, each with 15% more.
fn recommend(members: &[Cgroup; 3], readings: &[[Reading; 3]]) {
    let recent = &readings[readings.len().saturating_sub(10 * READINGS_A_SECOND)..];
    for (index, member) in members.iter().enumerate() {
        let cpu = quantile(recent.iter().map(|all| all[index].cpu), 0.95);
        set(
            member,
            1.15 * cpu,
            "memory.high",
            1.15 * quantile(recent.iter().map(|all| all[index].memory), 1.0),
        );
    }
}

/// Sends Poisson arrivals, and asks for a report when the warm-up and the load have ended.
fn generate(rates: Rates, start: u64) {
    become_realtime();
    let (socket, mut random) =
        (UnixDatagram::unbound().expect("a socket"), SmallRng::seed_from_u64(1));
    let send = |due: u64| _ = socket.send_to(&due.to_ne_bytes(), API_SOCKET).expect("the service");
    let mut due = start;
    for tenth in 0..(WARM_UP + SECONDS) * 10 {
        let rate = rates(tenth.saturating_sub(WARM_UP * 10));
        while due < start + (tenth as u64 + 1) * SECOND / 10 {
            sleep_until(due);
            send(due);
            due += (random.sample::<f64, _>(Exp1) * 1e9 / rate) as u64;
        }
        if [WARM_UP * 10, (WARM_UP + SECONDS) * 10].contains(&(tenth + 1)) {
            send(REPORT);
        }
    }
}

/// With a `history` of the same load to begin from, the recommender sets the limits.
fn measure(app: &App<3>, api: &mut Process, rates: Rates, history: Option<&Run>) -> Run {
    let members = &app.members;
    let throttled = || {
        members.iter().map(|member| member.number("cpu.stat", "throttled_usec")).sum::<f64>() / 1e3
    };
    let (start, kills) = (now(), app.parent.oom_kills());
    let (mut readings, mut before, mut throttled_before) =
        (Vec::new(), members.each_ref().map(Cgroup::usage), 0.0);
    std::thread::scope(|scope| {
        scope.spawn(|| generate(rates, start));
        for tick in 1..=(WARM_UP + SECONDS) * READINGS_A_SECOND {
            sleep_until(start + tick as u64 * SECOND / READINGS_A_SECOND as u64);
            readings.push(std::array::from_fn(|index| {
                let (member, usage) = (&members[index], members[index].usage());
                Reading {
                    cpu: (usage - std::mem::replace(&mut before[index], usage))
                        * READINGS_A_SECOND as f64,
                    cpu_limit: member.cpu_limit(),
                    memory: member.mib("memory.current"),
                    memory_limit: member.mib("memory.high").min(member.mib("memory.max")),
                }
            }));
            if let Some(history) = history.filter(|_| tick % READINGS_A_SECOND == 0) {
                recommend(members, &[&history.readings[..], &readings].concat());
            }
            if tick == WARM_UP * READINGS_A_SECOND {
                throttled_before = throttled();
            }
        }
    });
    api.line();
    Run {
        readings: readings.split_off(WARM_UP * READINGS_A_SECOND),
        latency: serde_json::from_str(&api.line()).expect("a report"),
        throttled_ms: throttled() - throttled_before,
        oom_kills: app.parent.oom_kills() - kills,
    }
}

/// A block for each limiter, with the application's sums, for scripts/limits.gnuplot.
fn plot(runs: &[Run]) {
    let mut data = String::new();
    for (name, run) in LIMITERS.iter().zip(runs) {
        let _ = writeln!(data, "# {name}");
        for (tick, all) in run.readings.iter().enumerate() {
            let sums: [fn(&Reading) -> f64; 4] =
                [|r| r.cpu, |r| r.cpu_limit, |r| r.memory, |r| r.memory_limit];
            let [a, b, c, d] = sums.map(|of| all.iter().map(of).sum::<f64>());
            let _ = writeln!(
                data,
                "{} {a:.3} {b:.3} {c:.0} {d:.0}",
                tick as f64 / READINGS_A_SECOND as f64
            );
        }
        data += "\n\n";
    }
    write("/host/out/limits.dat", &data);
}

pub fn run() {
    write("/proc/sys/net/unix/max_dgram_qlen", "100000");
    write("/proc/sys/net/core/wmem_default", "67108864");
    let app = App::new(["api", "memcached", "reports"]);
    let [api, memcached, reports] = &app.members;
    let _cache = Process::spawn(
        &memcached.enter(&format!("memcached -u root -t 2 -m 512 -s {CACHE_SOCKET}")),
    );
    wait_until("memcached", || std::os::unix::net::UnixStream::connect(CACHE_SOCKET).is_ok());
    let mut api = Process::ready(&api.enter("trimtab-load api 400"));
    let mut idle = reports.allocator("200");
    idle.allocate();

    let heading = [
        "Load, limits",
        "p99, ms",
        "p99 / no limits",
        "Throttled, ms",
        "OOM kills",
        "CPU slack",
        "Memory slack, MiB",
    ];
    let table = Table::new("A service, memcached and an idle member", &heading);
    let is_wanted = |(index, limiter): &(usize, &str)| *index < 2 || super::is_wanted(limiter);
    let mut means = [[0.0; 3]; LIMITERS.len()];
    for (number, (load, rates)) in LOADS.into_iter().enumerate() {
        let is_averaged = number < AVERAGED;
        let mut runs: Vec<Run> = Vec::new();
        for (index, limiter) in LIMITERS.into_iter().enumerate().filter(is_wanted) {
            for (number, member) in app.members.iter().enumerate() {
                ["cpu.max", "memory.high", "memory.max"]
                    .iter()
                    .for_each(|file| member.set(file, "max"));
                if limiter == "static" {
                    let (cpu, memory) = runs[0].peak(number);
                    set(member, 1.5 * cpu, "memory.max", 1.5 * memory);
                }
            }
            let daemon = (index > 2).then(|| {
                Daemon::with_config(&config(1.0, 2048, &format!("[limits]\npolicy = '{limiter}'")))
            });
            let run =
                measure(&app, &mut api, rates, runs.first().filter(|_| limiter == "percentile"));
            runs.push(run);
            daemon.into_iter().for_each(Daemon::stop);

            let (run, [cpu, memory]) = (&runs[runs.len() - 1], runs[runs.len() - 1].slack());
            let ratio = run.latency.p99 / runs[0].latency.p99;
            let finite = |value: f64, digits: usize| {
                if value.is_finite() { format!("{value:.digits$}") } else { "-".to_owned() }
            };
            let cells = [
                (run.latency.p99 / 1e3, 2),
                (ratio, 2),
                (run.throttled_ms, 0),
                (run.oom_kills, 0),
                (cpu, 3),
                (memory, 0),
            ];
            table.row(
                &format!("{load}, {limiter}"),
                Some(cells.map(|(value, digits)| finite(value, digits)).into()),
            );
            if let Some([static_cpu, static_memory]) =
                runs.get(1).filter(|_| is_averaged).map(Run::slack)
            {
                let figures = [
                    ratio,
                    100.0 * (1.0 - cpu / static_cpu),
                    100.0 * (1.0 - memory / static_memory),
                ];
                means[index]
                    .iter_mut()
                    .zip(figures)
                    .for_each(|(mean, figure)| *mean += figure / AVERAGED as f64);
            }
        }
        if load == "stepped" {
            plot(&runs);
        }
    }
    let heading =
        ["Limits", "p99 / no limits", "CPU slack below static", "Memory slack below static"];
    let table = Table::new("Averaged over the first three loads", &heading);
    for (limiter, [ratio, cpu, memory]) in
        LIMITERS.iter().zip(means).skip(1).filter(|(_, it)| it[0] > 0.0)
    {
        table.row(
            limiter,
            Some(vec![format!("{ratio:.2}"), format!("{cpu:.0}%"), format!("{memory:.0}%")]),
        );
    }
}
