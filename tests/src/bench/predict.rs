//! `trimtab predict` against what then happens.

use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::Value;

use super::Table;
use super::programs::{self, PROGRAMS, Program, Run};
use crate::cgroup::Cgroup;
use crate::daemon::Daemon;
use crate::guest::{Process, sh, write};

const POLICIES: [&str; 4] = ["fair", "fifo", "shinjuku", "slo latency=service batch=batch"];
const WORKLOADS: [&str; 4] = ["Wave's mix at 70%", "redis, open loop", "nginx and wrk", "make"];

/// Runs a program beside batch work, and returns the recording's path.
fn record(program: &Program, run: &Run, service: &Cgroup, name: &str) -> String {
    let path = format!("/tmp/{name}.tasks");
    let mut recorder = Process::spawn(&format!("trimtab record --tasks {path} 2>&1"));
    assert!(recorder.line().starts_with("Recording"));
    service.set("cgroup.procs", "0");
    // A p99 needs more waits than most of them have in one run.
    let began = Instant::now();
    while began.elapsed() < Duration::from_millis(400) {
        (program.run)(run);
    }
    write("/sys/fs/cgroup/cgroup.procs", "0");
    recorder.signal(Signal::INT);
    assert!(recorder.wait().success(), "{}", recorder.rest());
    sh(&format!("cp {path} /host/out/")).ok();
    path
}

fn predict(path: &str, policies: &[&str]) -> Value {
    sh(&format!("trimtab predict --json {path} '{}'", policies.join("' '"))).json()
}

/// The service's p99 wait in µs, and its share of the CPUs in percent.
fn figures(outcome: &Value) -> [f64; 2] {
    let mut cgroups = outcome["cgroups"].as_array().expect("a list").iter();
    let it = cgroups.find(|it| it["cgroup"] == "/service").expect("the service");
    [("wait_p99_ns", 1e-3), ("cpu_share", 100.0)]
        .map(|(key, scale)| it[key].as_f64().unwrap_or(0.0) * scale)
}

pub fn run() {
    let cpus = std::thread::available_parallelism().expect("CPUs").get() as u64;
    let (service, batch) = (Cgroup::new("service"), Cgroup::new("batch").with("cpu.weight", "10"));
    let chosen: Vec<&Program> = PROGRAMS.iter().filter(|it| WORKLOADS.contains(&it.name)).collect();
    programs::start(&chosen, &service, cpus);
    let (daemon, run) = (Daemon::start("fair"), Run { cpus, seed: 1 });
    for (number, program) in chosen.into_iter().enumerate() {
        let spinners = batch.spin(&format!("--threads {cpus} --burst-us 1000"));
        let paths = POLICIES.map(|policy| {
            daemon.swap(policy).ok();
            record(
                program,
                &run,
                &service,
                &format!("{number}-{}", policy.split(' ').next().unwrap_or("")),
            )
        });
        drop(spinners);
        daemon.swap("fair").ok();
        let table = Table::new(
            &format!(
                "{} beside batch work: measured in lock step, and simulated from the recording under fair",
                program.name
            ),
            &["Policy", "p99 wait, µs", "predicted", "CPU share, %", "predicted"],
        );
        let predicted = predict(&paths[0], &POLICIES);
        for (index, (policy, path)) in POLICIES.into_iter().zip(&paths).enumerate() {
            let real = figures(&predict(path, &["fair"])["recorded"]);
            let said = figures(&predicted["predictions"][index]);
            let cells = [real[0], said[0], real[1], said[1]].map(|figure| format!("{figure:.0}"));
            table.row(policy.split(' ').next().unwrap_or(policy), Some(cells.to_vec()));
        }
    }
    daemon.finish();
}
