//! Watches each cgroup that has processes of its own, and changes nothing.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use serde::Serialize;
use trimtab_machinery::cgroups::Cgroup;
use trimtab_machinery::now;
use trimtab_machinery::procfs::{self, Socket};
use trimtab_policy::{Span, Time};
use trimtab_subsystem::control::WaitedFor;
use trimtab_watch::{Watcher, losses};

/// A peak is of about this long.
const INTERVAL: Span = Span::millis(500);
/// Reading takes one part in this many of a CPU at most.
const REST: u64 = 20;
/// The advice is about so many of the busiest.
const MOST: usize = 50;
/// Of each cgroup, so many processes have their sockets looked at.
const PROCESSES: usize = 16;
/// In CPUs. One that used less and has no client is left out.
const IDLE: f64 = 0.005;

/// What one cgroup and all below it did. Amounts of CPU are in CPUs.
#[derive(Debug, Default, Serialize)]
pub struct Evidence {
    pub cgroup: String,
    pub ports: BTreeSet<u16>,
    /// Connections to those ports, as the watch ended.
    pub clients: usize,
    pub wakeups_per_second: f64,
    pub cpu_mean: f64,
    /// With the time that it waited, as far as it has CPUs for that.
    pub cpu_peak_demand: f64,
    pub memory_peak: Option<u64>,
    pub wait_p99_ns: Option<u64>,
    pub throttled: bool,
    /// The operator has given it a low `cpu.weight`, or `cpu.idle`.
    pub demoted: bool,
    /// In the last minute of the watch.
    pub waited_for: Vec<WaitedFor>,
}

struct Track {
    cgroup: Cgroup,
    /// When, with its CPU time and its waiting so far.
    first: (Time, Span, Span),
    last: (Time, Span, Span),
    peak: f64,
    memory: Option<u64>,
}

/// The highest that have processes, but for the root.
fn occupied(root: &Cgroup) -> Vec<Cgroup> {
    let (mut pending, mut found): (Vec<Cgroup>, _) = (root.children().collect(), Vec::new());
    while let Some(cgroup) = pending.pop() {
        if cgroup.read("cgroup.procs").is_some_and(|list| !list.is_empty()) {
            found.push(cgroup);
        } else if cgroup.is_populated() {
            pending.extend(cgroup.children());
        }
    }
    found
}

/// Its ports and clients. `tables` has the sockets of each network namespace that has been read.
fn served(
    cgroup: &Cgroup,
    tables: &mut HashMap<Option<PathBuf>, Vec<Socket>>,
) -> (BTreeSet<u16>, usize) {
    let (mut ports, mut connections) = (BTreeSet::new(), BTreeMap::new());
    for id in cgroup.read("cgroup.procs").unwrap_or_default().lines().take(PROCESSES) {
        let process = Path::new("/proc").join(id);
        let held = procfs::socket_inodes(&process);
        if held.is_empty() {
            continue;
        }
        let namespace = procfs::network_of(&process);
        let table = tables.entry(namespace).or_insert_with(|| procfs::sockets(&process).collect());
        for socket in table.iter().filter(|it| held.contains(&it.inode)) {
            match socket.serves {
                true => _ = ports.insert(socket.port),
                false => _ = connections.insert(socket.inode, socket.port),
            }
        }
    }
    let clients = connections.values().filter(|port| ports.contains(port)).count();
    (ports, clients)
}

impl Track {
    fn mean(&self) -> f64 {
        (self.last.1 - self.first.1).0 as f64 / (self.last.0 - self.first.0).0.max(1) as f64
    }

    fn note(&mut self, reading: (Time, Span, Span), cpus: f64) {
        let (at, ran, waited) = std::mem::replace(&mut self.last, reading);
        let demand =
            ((reading.1 - ran) + (reading.2 - waited)).0 as f64 / (reading.0 - at).0.max(1) as f64;
        (self.peak, self.memory) =
            (self.peak.max(demand.min(cpus)), self.memory.max(self.cgroup.memory()));
    }
}

/// Of the cgroups that have been removed, only the busiest can be in the advice.
fn forget_departed(tracks: &mut HashMap<u64, Track>, round: Time) {
    let is_gone = |it: &&Track| it.last.0 < round && it.cgroup.read("cgroup.type").is_none();
    let mut gone: Vec<(f64, u64)> =
        tracks.values().filter(is_gone).map(|it| (it.mean(), it.cgroup.id)).collect();
    gone.sort_by(|a, b| b.0.total_cmp(&a.0));
    gone.iter().skip(MOST).for_each(|(_, id)| _ = tracks.remove(id));
}

/// Returns how long it watched, and the busiest cgroups, the busiest first.
pub fn run(duration: Span, cpus: f64, stop: &AtomicBool) -> Result<(Span, Vec<Evidence>)> {
    let (watcher, root) = (Watcher::start()?, Cgroup::root()?);
    let (began, mut tracks) = (now(), HashMap::<u64, Track>::new());
    loop {
        let round = now();
        for cgroup in occupied(&root) {
            let Some(ran) = cgroup.usage_usec().map(Span::micros) else { continue };
            let reading = (now(), ran, Span(watcher.cgroup(cgroup.id).waited_ns));
            let new = || Track {
                cgroup: cgroup.clone(),
                first: reading,
                last: reading,
                peak: 0.0,
                memory: None,
            };
            tracks.entry(cgroup.id).or_insert_with(new).note(reading, cpus);
        }
        forget_departed(&mut tracks, round);
        if now() - began >= duration || stop.load(Ordering::SeqCst) {
            break;
        }
        std::thread::sleep(INTERVAL.max((now() - round) * REST).min(duration).into());
    }
    let (watched, mut tracks, mut tables) =
        (now() - began, Vec::from_iter(tracks.into_values()), HashMap::new());
    tracks.sort_by(|a, b| b.mean().total_cmp(&a.mean()));
    let each = tracks.iter().filter(|it| it.last.1 > it.first.1).filter_map(|track| {
        let (cgroup, (ports, clients)) = (&track.cgroup, served(&track.cgroup, &mut tables));
        if track.mean() < IDLE && clients == 0 {
            return None;
        }
        let (tally, losses) =
            (watcher.cgroup(cgroup.id), losses::of(&watcher, &root, std::slice::from_ref(cgroup)));
        Some(Evidence {
            cgroup: format!("/{}", cgroup.path),
            ports,
            clients,
            wakeups_per_second: tally.wakeups as f64 * 1e9 / watched.0 as f64,
            cpu_mean: track.mean(),
            cpu_peak_demand: track.peak,
            memory_peak: track.memory,
            wait_p99_ns: tally.waits.quantile(0.99).map(|it| it.0),
            throttled: losses.lost.quota > 0.0,
            demoted: cgroup.lineage().iter().any(|it| {
                it.number::<u32>("cpu.idle") == Some(1)
                    || it.number::<u32>("cpu.weight").is_some_and(|weight| weight <= 20)
            }),
            waited_for: losses.waited_for,
        })
    });
    Ok((watched, each.take(MOST).collect()))
}
