//! The programs that versus.rs runs. All but the last four are Debian's, with Debian's clients.
//! Each run is short, since a CPU-second in lock step takes the host several seconds.

use serde_json::json;

use super::load;
use crate::cgroup::Cgroup;
use crate::guest::{sh, wait_until, write};
use crate::load::{Latency, mix};

pub struct Run {
    pub cpus: u64,
    pub seed: u64,
}

pub struct Program {
    pub name: &'static str,
    pub measures: &'static [&'static str],
    /// It also runs beside batch work.
    pub in_company: bool,
    /// A line that starts its server in the background, and one that succeeds once that answers.
    pub server: Option<[&'static str; 2]>,
    pub run: fn(&Run) -> Vec<f64>,
}

const REDIS: [&str; 2] = [
    "redis-server --daemonize yes --save '' --unixsocket /tmp/redis",
    "redis-cli -s /tmp/redis ping",
];
const NGINX: [&str; 2] = [
    "sed -i 's/access_log .*/access_log off;/' /etc/nginx/nginx.conf && nginx",
    "test -s /run/nginx.pid",
];
const POSTGRES: [&str; 2] = [
    "install -d -o postgres /run/postgresql && sed -i s/peer$/trust/ /etc/postgresql/*/main/pg_hba.conf && \
     setpriv --reuid postgres --regid postgres --init-groups /usr/lib/postgresql/*/bin/pg_ctl -s -l /tmp/pg.log \
     -D /etc/postgresql/*/main -o '-c fsync=off -c autovacuum=off -c ssl=off -h \"\"' start",
    "/usr/lib/postgresql/*/bin/pgbench -U postgres -q -i -I dtGp postgres",
];

const fn program(
    name: &'static str,
    measures: &'static [&'static str],
    run: fn(&Run) -> Vec<f64>,
) -> Program {
    Program { name, measures, in_company: true, server: None, run }
}

const fn lone(
    name: &'static str,
    measures: &'static [&'static str],
    run: fn(&Run) -> Vec<f64>,
) -> Program {
    Program { in_company: false, ..program(name, measures, run) }
}

const SERVED: &[&str] = &["requests/ms", "p99, µs"];

pub static PROGRAMS: &[Program] = &[
    program("hackbench, pipes", &["ms"], |run| hackbench(run, "-p")),
    lone("hackbench, sockets", &["ms"], |run| hackbench(run, "")),
    program("perf bench sched pipe", &["µs"], |_| {
        vec![before(&output("perf bench sched pipe -l 1500"), "usecs/op")]
    }),
    lone("stress-ng --switch", &["ops/ms"], |run| stress(run, "switch", 2000)),
    lone("stress-ng --fork", &["ops/ms"], |run| stress(run, "fork", 30)),
    program("make", &["ms"], make),
    program("cyclictest", &["p99, µs"], cyclictest),
    program("rt-app", &["p99, µs"], rt_app),
    Program { server: Some(REDIS), ..program("redis-benchmark", SERVED, redis) },
    Program { server: Some(NGINX), ..program("nginx and wrk", SERVED, nginx) },
    Program { server: Some(POSTGRES), ..program("pgbench", SERVED, postgres) },
    Program { server: Some(REDIS), ..program("redis, open loop", &["p99, µs"], open_loop) },
    lone("Wave's mix at 70%", &["short p99, µs", "long p50, ms", "long p99, ms"], wave),
    lone("futex pairs", &["µs"], |run| pairs(run.cpus, run.cpus / 2)),
    lone("crowded futex pairs", &["µs"], |run| pairs(4 * run.cpus, run.cpus)),
];

/// Starts their servers, and runs each program once so that its files are in memory.
pub fn start(programs: &[&Program], service: &Cgroup, cpus: u64) {
    for program in programs {
        if let Some([start, ready]) = program.server.filter(|[_, ready]| sh(ready).code != Some(0))
        {
            sh(&format!("echo $$ >{}/cgroup.procs && {start}", service.folder)).ok();
            wait_until(program.name, || sh(ready).code == Some(0));
        }
        eprintln!("Warming up {}", program.name);
        (program.run)(&Run { cpus, seed: 0 });
    }
}

/// A scheduler that starves a program fails it.
fn output(line: &str) -> String {
    sh(&format!("cd /tmp && exec timeout -s KILL 1.5 {line} 2>&1")).ok()
}

fn number(word: Option<&str>, text: &str) -> f64 {
    word.and_then(|word| word.parse().ok()).unwrap_or_else(|| panic!("no figure in {text}"))
}

fn before(text: &str, label: &str) -> f64 {
    number(text.split_once(label).and_then(|(head, _)| head.split_whitespace().last()), text)
}

fn after(text: &str, label: &str, skip: usize) -> f64 {
    number(text.rsplit_once(label).and_then(|(_, rest)| rest.split_whitespace().nth(skip)), text)
}

/// Of the lines that are nothing but numbers, each of which gives a time in µs.
fn p99(text: &str, time: fn(&[f64]) -> Option<f64>) -> f64 {
    let numbers = |line: &str| {
        let words = line.split([' ', ':']).filter(|word| !word.is_empty());
        words.map(|word| word.parse().ok()).collect::<Option<Vec<f64>>>()
    };
    let times = text.lines().filter_map(|line| time(&numbers(line)?));
    let latency: Latency = times.map(|micros| (micros * 1e3) as u64).collect();
    assert!(latency.count > 0, "no times in {text}");
    latency.p99
}

fn hackbench(run: &Run, how: &str) -> Vec<f64> {
    let (groups, loops) = (run.cpus.isqrt(), if run.cpus > 16 { 30 } else { 60 });
    vec![1e3 * after(&output(&format!("hackbench {how} -T -g {groups} -l {loops}")), "Time:", 0)]
}

fn stress(run: &Run, stressor: &str, each: u64) -> Vec<f64> {
    let (cpus, operations) = (run.cpus, each * run.cpus);
    let line =
        format!("stress-ng --{stressor} {cpus} --{stressor}-ops {operations} --metrics-brief");
    vec![after(&output(&line), &format!("] {stressor} "), 4) / 1e3]
}

fn make(run: &Run) -> Vec<f64> {
    let objects: String = (0..2 * run.cpus).map(|index| format!(" {index}.o")).collect();
    write("/tmp/one.c", "int main(int count, char **words) { return words[count - 1][0]; }\n");
    write("/tmp/Makefile", &format!("all:{objects}\n%.o: one.c\n\tgcc -c -o $@ $<\n"));
    let began = std::time::Instant::now();
    output(&format!("make -r -B -j {}", run.cpus));
    vec![began.elapsed().as_secs_f64() * 1e3]
}

fn cyclictest(run: &Run) -> Vec<f64> {
    let line = format!("cyclictest --policy other -t {} -i 1000 -d 7 -l 100 -v", run.cpus);
    vec![p99(&output(&line), |row| row.get(2).copied())]
}

/// A thread for each two CPUs does a fixed piece of work every 4 ms. The figure is from the time at
/// which one is due to the time at which it is done.
fn rt_app(run: &Run) -> Vec<f64> {
    let phase = json!({ "loop": 30, "run": 500, "timer": { "ref": "unique", "period": 4000 } });
    let config = json!({
        "global": { "calibration": 400, "logdir": "/tmp/rt-app", "lock_pages": false, "log_size": 1 },
        "tasks": { "beat": { "instance": run.cpus / 2, "loop": 1, "phases": { "only": phase } } },
    });
    write("/tmp/rt-app.json", &config.to_string());
    let log = output("sh -c 'mkdir -p rt-app && rt-app rt-app.json 2>/dev/null && cat rt-app/*'");
    vec![p99(&log, |row| Some(row.get(2)? + row.get(10)?))]
}

fn redis(_: &Run) -> Vec<f64> {
    let text = output("redis-benchmark -t get -n 2500 -c 8 --csv").replace(['"', ','], " ");
    vec![after(&text, "GET", 0) / 1e3, after(&text, "GET", 5) * 1e3]
}

fn nginx(run: &Run) -> Vec<f64> {
    // wrk counts in whole seconds, but an interrupt stops it at the next tenth of one.
    let (threads, connections) = (run.cpus.div_ceil(4), 2 * run.cpus);
    let wrk = format!("wrk -t {threads} -c {connections} --latency http://127.0.0.1/");
    let text = output(&format!("timeout --preserve-status -s INT 0.08 {wrk}"));
    let units = text.replace("us\n", "\n").replace("ms\n", "e3\n");
    vec![after(&text, "Requests/sec:", 0) / 1e3, after(&units, " 99% ", 0)]
}

fn postgres(run: &Run) -> Vec<f64> {
    let Run { cpus, seed } = run;
    let options = format!("-U postgres -n -S -M prepared -c {cpus} -t 150 -l --random-seed {seed}");
    let line = format!(
        "/usr/lib/postgresql/*/bin/pgbench {options} postgres && cat pgbench_log.* && rm pgbench_log.*"
    );
    let text = output(&format!("sh -c '{line}'"));
    vec![after(&text, "tps =", 0) / 1e3, p99(&text, |row| row.get(2).copied())]
}

fn open_loop(run: &Run) -> Vec<f64> {
    let args = format!("cache /tmp/redis --redis --rate 8000 --seconds 0.12 --seed {}", run.seed);
    vec![load::<Latency>(&args).p99]
}

fn wave(run: &Run) -> Vec<f64> {
    let (work, seconds) = (0.7 * run.cpus as f64, 1.2 / run.cpus as f64);
    let args = format!("mix --load {work} --seconds {seconds} --warm-up 0.03 --seed {}", run.seed);
    let report: mix::Report = load(&args);
    vec![report.short.p99, report.long.p50 / 1e3, report.long.p99 / 1e3]
}

/// What a hand-off takes, where so many can go on at once.
fn pairs(tasks: u64, at_once: u64) -> Vec<f64> {
    let args = format!("handoff --tasks {tasks} --warm-up 0.02 --seconds 0.02");
    vec![load::<f64>(&args) * at_once as f64]
}
