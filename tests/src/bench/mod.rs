//! Benchmarks. Each suite measures every scheduler in one boot and prints Markdown tables.

pub mod cards;
mod cores;
mod cost;
mod daemon;
mod inputs;
mod latency;
mod limits;
mod members;
mod offload;
mod place;
mod predict;
mod programs;
mod proof;
mod requests;
mod shape;
mod sizes;
mod steer;
mod switching;
mod tails;
mod tiering;
mod versus;
mod wake;
mod warm;

use rustix::process::Signal;
use serde::de::DeserializeOwned;

use crate::daemon::{Daemon, sched};
use crate::guest::{self, Process, sh, wait_until};

const EEVDF: &str = "EEVDF";
const PEERS: [&str; 5] = ["scx_bpfland", "scx_lavd", "scx_cosmos", "scx_rustland", "scx_layered"];
/// scx_layered has no default. With this, all else preempts the cgroup `batch`.
const LAYERS: &str = r#"'[
    {"name": "batch", "matches": [[{"CgroupPrefix": "batch/"}]], "kind": {"Open": {}}},
    {"name": "rest", "matches": [[]], "kind": {"Open": {"preempt": true}}}]'"#;

/// The variable ONLY may name some of a table's rows, for a quicker look.
fn is_wanted(row: &str) -> bool {
    std::env::var("ONLY").map_or(true, |rows| rows.split(',').any(|it| it == row))
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Suite {
    /// Other people's programs, alone and beside batch work, in a guest with CPUs in lock step.
    Versus,
    /// The cost of a switch, with pre-staging and with many tasks.
    Switching,
    /// Wave's mix at the loads that have targets, other mixes, and overload.
    Latency,
    /// Wave's mix at each load, into /host/out/curve.dat.
    Curve,
    /// Wave's mix over TCP, with and without hints.
    Requests,
    /// A mutex that a batch thread holds.
    Locks,
    /// `trimtab predict` against what then happens, in a guest with CPUs in lock step.
    Predict,
    /// What blame and the flight recorder add to a switch.
    Watching,
    /// How often `trimtab trial` is right about redis.
    Trials,
    /// memcached beside a batch job.
    Memcached,
    /// Start-up, swaps, the idle daemon and `top`.
    Daemon,
    /// `colocate` and `tableau`, in a guest with two cores of two CPUs.
    Cores,
    /// An application under each way of limiting it, with a plot in /host/out/limits.dat.
    Limits,
    /// How fast limits are raised.
    Answers,
    /// The cost of many members.
    Members,
    /// Tiering a hot set that is scattered in batches, and that moves.
    Batches,
    /// Tiering one that is scattered page by page.
    Pages,
    /// Tiering cold page cache.
    Cache,
    /// Tiering memcached under skewed reads.
    Store,
    /// Latency under shaping, on a disk and on a link.
    Tails,
    /// Tenants of a crypto engine, in a guest that has one.
    Accelerator,
    /// Servers that share a port, in a guest with four CPUs in lock step.
    Steer,
    /// Reading an export, in a guest with ten CPUs in lock step and two network cards on a hub.
    Files,
    /// gRPC with its front end on the host and on a card, with seven CPUs in lock step.
    Calls,
    /// A chain of services that go cold, in a guest with servers.
    Warm,
    /// Locality beside the kernel's balancing and numad, in a guest with servers and four nodes.
    Place,
    /// Policies on an agent, behind a bus with Wave's costs.
    Offload,
    /// `ib_send_lat -e` over soft-RoCE, idle and under load, and the hand-off between threads.
    Wake,
    /// Promises on a disk beside a greedy tenant.
    Disk,
    /// The same on a link, and the pacer's cost.
    Link,
    /// Configs, recordings and journals, large and too large.
    Inputs,
    /// Commands and subsystems with 30 services, and with 300.
    Sizes,
    /// A short tour.
    Demo,
}

#[derive(clap::Args)]
pub struct Args {
    #[arg(required = true)]
    suites: Vec<Suite>,
    #[command(flatten)]
    versus: versus::Args,
}

pub fn run(args: &Args) {
    for suite in &args.suites {
        match suite {
            Suite::Versus => versus::run(&args.versus),
            Suite::Switching => switching::run(),
            Suite::Latency => latency::targets(),
            Suite::Curve => latency::curve(),
            Suite::Requests => requests::requests(),
            Suite::Locks => requests::locks(),
            Suite::Predict => predict::run(),
            Suite::Watching => proof::watching(),
            Suite::Trials => proof::trials(),
            Suite::Memcached => latency::memcached(),
            Suite::Daemon => daemon::run(),
            Suite::Cores => cores::run(),
            Suite::Limits => limits::run(),
            Suite::Answers => members::answers(),
            Suite::Members => members::cost(),
            Suite::Batches => tiering::batches(),
            Suite::Pages => tiering::pages(),
            Suite::Cache => tiering::cache(),
            Suite::Tails => tails::run(),
            Suite::Steer => steer::run(),
            Suite::Files => cards::files(),
            Suite::Calls => cards::calls(),
            Suite::Warm => warm::run(),
            Suite::Place => place::run(),
            Suite::Accelerator => tails::accelerator(),
            Suite::Store => tiering::store(),
            Suite::Offload => offload::run(),
            Suite::Wake => wake::run(),
            Suite::Disk => shape::disk(),
            Suite::Link => shape::link(),
            Suite::Inputs => inputs::run(),
            Suite::Sizes => sizes::run(),
            Suite::Demo => latency::demo(),
        }
    }
}

/// The kernel's scheduler, the peers that are installed, and then these of ours.
fn field(ours: &[&'static str]) -> Vec<&'static str> {
    let peers =
        PEERS.into_iter().filter(|peer| std::path::Path::new("/usr/local/bin").join(peer).exists());
    [EEVDF].into_iter().chain(peers).chain(ours.iter().copied()).collect()
}

/// Runs a measurement under a scheduler at its defaults: a peer, or a policy with `KEY=VALUE` words.
/// It is `None` if the scheduler did not last.
fn under<T>(scheduler: &str, measure: impl FnOnce() -> T) -> Option<T> {
    if scheduler == EEVDF {
        return Some(measure());
    }
    if PEERS.contains(&scheduler) {
        let layers = if scheduler == "scx_layered" { LAYERS } else { "" };
        let mut peer = Process::spawn(&format!("{scheduler} {layers} >/dev/null 2>&1"));
        wait_until(scheduler, || guest::scheduler().is_some() || peer.exited().is_some());
        // Some go on setting themselves up after they attach.
        wait_until("the peer to settle", || {
            peer.exited().is_some() || guest::rates(0.2, || [peer.cpu_time()])[0] < 0.05
        });
        let (attachment, result) = (guest::enable_seq(), measure());
        let lasted = guest::scheduler().is_some() && guest::enable_seq() == attachment;
        if peer.exited().is_none() {
            peer.signal(Signal::KILL);
        }
        guest::await_detached();
        return lasted.then_some(result);
    }
    let daemon = match scheduler.split_once(" engines=") {
        Some((policy, count)) => Daemon::with_config(&sched(policy, &format!("engines = {count}"))),
        None => {
            Daemon::adopt(&format!("trimtab run --sched {}", scheduler.replace(' ', " --set ")))
        }
    };
    under_daemon(daemon, measure)
}

fn under_config<T>(config: &str, measure: impl FnOnce() -> T) -> Option<T> {
    under_daemon(Daemon::with_config(config), measure)
}

fn under_daemon<T>(daemon: Daemon, measure: impl FnOnce() -> T) -> Option<T> {
    let result = measure();
    let lasted = daemon.count("/fallbacks") == 0;
    daemon.finish();
    lasted.then_some(result)
}

fn load<T: DeserializeOwned>(args: &str) -> T {
    sh(&format!("trimtab-load {args}")).json()
}

/// Prints each row as soon as it is measured.
struct Table(Vec<usize>);

impl Table {
    fn new(title: &str, heading: &[&str]) -> Self {
        let table = Self(
            heading
                .iter()
                .enumerate()
                .map(|(index, title)| title.chars().count().max(if index == 0 { 19 } else { 7 }))
                .collect(),
        );
        println!("\n{title}\n");
        table.row(heading[0], Some(heading[1..].iter().map(|title| (*title).to_owned()).collect()));
        table.row(
            &"-".repeat(table.0[0]),
            Some(table.0[1..].iter().map(|width| "-".repeat(width - 1) + ":").collect()),
        );
        table
    }

    fn row(&self, name: &str, cells: Option<Vec<String>>) {
        let cells = cells.unwrap_or_else(|| vec!["failed".to_owned(); self.0.len() - 1]);
        let cells: String = cells
            .iter()
            .zip(&self.0[1..])
            .map(|(cell, width)| format!(" {cell:>width$} |"))
            .collect();
        println!("| {name:0$} |{cells}", self.0[0]);
    }
}
