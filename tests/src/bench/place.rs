//! Six workloads that come and go on four nodes with a CPU each.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use super::{Table, is_wanted};
use crate::cgroup::Cgroup;
use crate::daemon::Daemon;
use crate::guest::{Process, sh, wait_for, write};
use crate::limits::App;
use crate::place::{config, migrated_mib};

const NAMES: [&str; 6] = ["cache0", "cache1", "cache2", "batch0", "batch1", "batch2"];
/// Which are there in each phase.
const PHASES: [[bool; 6]; 3] = [
    [true, true, false, true, true, false],
    [true, true, true, true, true, true],
    [true, false, true, false, true, true],
];
const KEYS: usize = 400;
/// The last looks of a phase, five a second, say where each workload runs.
const LOOKS: (usize, usize) = (200, 50);

struct Workload {
    process: Process,
    stop: Arc<AtomicBool>,
}

impl Drop for Workload {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
    }
}

/// Stores 40 MB, and then reads it round and round.
fn use_cache(
    mut server: &UnixStream,
    stop: &AtomicBool,
    filled: &std::sync::mpsc::Sender<()>,
) -> std::io::Result<()> {
    for key in 0..KEYS {
        server.write_all(
            format!("set {key} 0 0 100000 noreply\r\n{}\r\n", "x".repeat(100_000)).as_bytes(),
        )?;
    }
    let (mut replies, _) = (BufReader::new(server), filled.send(()));
    for key in (0..KEYS).cycle().take_while(|_| !stop.load(Relaxed)) {
        server.write_all(format!("get {key}\r\n").as_bytes())?;
        (0..3).try_for_each(|_| replies.skip_until(b'\n').map(drop))?;
        std::thread::sleep(Duration::from_millis(20));
    }
    Ok(())
}

fn start(cgroup: &Cgroup, name: &str) -> Workload {
    let stop = Arc::new(AtomicBool::new(false));
    if name.starts_with("batch") {
        let line = "stress-ng --quiet --cpu 1 --cpu-load 10 --cpu-method loop & exec trimtab-load hotset 40 --stray --pause-ms 20";
        return Workload {
            process: Process::ready(&cgroup.enter(&format!("sh -c '{line}'"))),
            stop,
        };
    }
    let socket = format!("/tmp/{name}");
    sh(&format!("rm -f {socket}")).ok();
    let process =
        Process::spawn(&cgroup.enter(&format!("memcached -u root -t 1 -m 128 -s {socket}")));
    let (server, stopped) =
        (wait_for("memcached", || UnixStream::connect(&socket).ok()), Arc::clone(&stop));
    let (filled, full) = std::sync::mpsc::channel();
    std::thread::spawn(move || use_cache(&server, &stopped, &filled));
    full.recv().expect("a full cache");
    Workload { process, stop }
}

/// Adds, by node, the CPU time that a process's threads have had since the last look.
fn look(process: &Process, seen: &mut std::collections::HashMap<u32, f64>, times: &mut [f64; 4]) {
    for thread in process.threads() {
        let field = |file: &str, index: usize| {
            std::fs::read_to_string(format!("/proc/{thread}/task/{thread}/{file}"))
                .ok()?
                .split(' ')
                .nth(index)?
                .parse::<f64>()
                .ok()
        };
        if let (Some(total), Some(cpu)) = (field("schedstat", 0), field("stat", 38)) {
            times[cpu as usize] += total - seen.insert(thread, total).unwrap_or(total);
        }
    }
}

/// At the end of each phase, how local each workload is: the chance that a page is on the node that runs it.
fn measure(app: &App<6>) -> Vec<f64> {
    let (mut running, mut localities) = ([const { None::<Workload> }; 6], Vec::new());
    for phase in PHASES {
        for (index, is_there) in phase.into_iter().enumerate() {
            if is_there {
                running[index].get_or_insert_with(|| start(&app.members[index], NAMES[index]));
            } else if running[index].take().is_some() {
                app.members[index].set("cgroup.kill", "1");
            }
        }
        let (mut seen, mut times) = (std::collections::HashMap::new(), [[0.0; 4]; 6]);
        std::thread::sleep(Duration::from_millis(200 * (LOOKS.0 - LOOKS.1) as u64));
        for _ in 0..LOOKS.1 {
            std::thread::sleep(Duration::from_millis(200));
            for (workload, times) in running.iter().zip(&mut times) {
                workload.iter().for_each(|it| look(&it.process, &mut seen, times));
            }
        }
        for (member, times) in app
            .members
            .iter()
            .zip(times)
            .zip(phase)
            .filter_map(|(it, is_there)| is_there.then_some(it))
        {
            let local: f64 =
                member.spread().iter().zip(times).map(|(share, time)| share * time).sum();
            localities.push(100.0 * local / times.iter().sum::<f64>());
        }
    }
    localities
}

pub fn run() {
    let table = Table::new(
        "Memory on the node where a workload runs, 40 s after each of three changes; emulated",
        &["Placed by", "Worst, %", "Mean, %", "MiB moved"],
    );
    for way in ["NUMA balancing", "numad", "greedy"].into_iter().filter(|it| is_wanted(it)) {
        let app = App::new(NAMES);
        write("/proc/sys/kernel/numa_balancing", if way == "NUMA balancing" { "1" } else { "0" });
        let daemon = (way == "greedy").then(|| Daemon::with_config(&config("shop/*", "")));
        // It is told of each process, since its own scan passes over small ones.
        let numad = (way == "numad").then(|| {
            Process::spawn("sh -c 'numad; while sleep 2; do for pid in $(cat /sys/fs/cgroup/shop/*/cgroup.procs); do numad -p $pid; done; done' >/dev/null 2>&1")
        });
        let (before, all) = (migrated_mib(), measure(&app));
        let (worst, mean) =
            (all.iter().copied().fold(100.0, f64::min), all.iter().sum::<f64>() / all.len() as f64);
        table.row(
            way,
            Some([worst, mean, migrated_mib() - before].map(|it| format!("{it:.1}")).into()),
        );
        numad.into_iter().for_each(|it| (drop(it), _ = sh("pkill -x numad")).0);
        daemon.into_iter().for_each(Daemon::stop);
    }
}
