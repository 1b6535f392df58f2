//! `trimtab profile`: measures what a disk or an interface can do, and stores that for admission.

mod disk;
mod network;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::mechanism::{Place, Profile};
use anyhow::{Context, Result, anyhow, ensure};
use indicatif::ProgressBar;
use serde_json::json;
use signal_hook::consts::{SIGINT, SIGTERM};
use trimtab_policy::{Bytes, Span};

use crate::report::ShapeStatus;
use trimtab_subsystem::control::{self, Request};
use trimtab_subsystem::text::{Table, plain, report, size};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Measure what a disk or an interface can do, and store that for shaping
    Profile(Args),
}

#[derive(clap::Args)]
pub struct Args {
    /// A block device's path, or an interface's name. It is kept fully busy meanwhile
    #[arg(required_unless_present = "listen")]
    resource: Option<String>,
    /// Also measure writes. The device must be unused and all zeros, which is checked by reading it all
    #[arg(long)]
    write: bool,
    /// For an interface: where to send. Something there must read and discard, as --listen does
    #[arg(long, value_name = "HOST:PORT")]
    peer: Option<String>,
    /// Be the peer for another host's measurement
    #[arg(long, value_name = "ADDRESS:PORT", conflicts_with_all = ["resource", "write", "peer"])]
    listen: Option<std::net::SocketAddr>,
    /// How long to measure each size and mix
    #[arg(long, default_value = "2s")]
    time: Span,
    /// How many requests to keep in flight on a disk
    #[arg(long, default_value_t = 64, value_parser = clap::value_parser!(u32).range(1..=1024))]
    depth: u32,
}

/// What the threads of one measurement share.
struct Trial<'a> {
    done: AtomicU64,
    over: AtomicBool,
    interrupted: &'a AtomicBool,
}

impl Trial<'_> {
    fn goes_on(&self) -> bool {
        !self.over.load(Relaxed) && !self.interrupted.load(Relaxed)
    }
}

struct Gauge {
    time: Duration,
    interrupted: Arc<AtomicBool>,
    progress: ProgressBar,
}

impl Gauge {
    fn check(&self) -> Result<()> {
        ensure!(!self.interrupted.load(Relaxed), "interrupted; nothing is stored");
        Ok(())
    }

    /// How fast these threads add to `done`, after a warm-up.
    fn rate(
        &self,
        threads: u32,
        work: impl Fn(u32, &Trial<'_>) -> std::io::Result<()> + Sync,
    ) -> Result<f64> {
        let trial = Trial { done: 0.into(), over: false.into(), interrupted: &self.interrupted };
        let reading = |after: Duration| {
            let began = Instant::now();
            while trial.goes_on() && began.elapsed() < after {
                std::thread::sleep(
                    (after.saturating_sub(began.elapsed())).min(Duration::from_millis(50)),
                );
            }
            (Instant::now(), trial.done.load(Relaxed))
        };
        let (before, after) = std::thread::scope(|scope| {
            let (work, trial) = (&work, &trial);
            let run =
                |index| move || work(index, trial).inspect_err(|_| trial.over.store(true, Relaxed));
            let workers: Vec<_> = (0..threads).map(|index| scope.spawn(run(index))).collect();
            let readings = (reading(self.time / 4), reading(self.time));
            trial.over.store(true, Relaxed);
            workers
                .into_iter()
                .try_for_each(|worker| worker.join().expect("no panic"))
                .map(|()| readings)
        })?;
        self.check()?;
        self.progress.inc(1);
        ensure!(after.1 > before.1, "nothing got through in {:?}; give a longer --time", self.time);
        Ok((after.1 - before.1) as f64 / (after.0 - before.0).as_secs_f64())
    }
}

/// The part of the daemon's status that matters here.
#[derive(serde::Deserialize)]
struct Shaped {
    shape: Option<ShapeStatus>,
}

/// Measuring takes all of a resource, which would break the promises made on it.
fn refuse_if_shaped(place: &Place) -> Result<()> {
    let status = control::ask::<Shaped>(&Request::Status).ok().and_then(|status| status.shape);
    let shaped = status
        .iter()
        .filter(|status| !status.policy.observing)
        .flat_map(|status| &status.stats.resources);
    for resource in shaped {
        ensure!(
            named(&resource.name).canonical().ok() != place.canonical().ok(),
            "{place} has flows, which measuring it would starve; take them out of the config and reload first"
        );
    }
    Ok(())
}

fn named(name: &str) -> Place {
    if name.contains('/') { Place::Device(name.into()) } else { Place::Interface(name.to_owned()) }
}

pub fn run(args: &Args, json: bool) -> Result<()> {
    if let Some(address) = args.listen {
        return network::discard(address);
    }
    let place = named(args.resource.as_deref().unwrap_or_default());
    ensure!(
        (Span::millis(100)..=Span::secs(3600)).contains(&args.time),
        "choose a --time from 100ms to 1h"
    );
    let path = Profile::path(&place)?;
    ensure!(
        rustix::process::geteuid().is_root(),
        "the profile goes to {}; run it with sudo",
        path.display()
    );
    refuse_if_shaped(&place)?;
    let gauge = Gauge {
        time: args.time.into(),
        interrupted: Arc::default(),
        progress: ProgressBar::new(0),
    };
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, Arc::clone(&gauge.interrupted))?;
    }
    let points = match &place {
        Place::Device(device) => disk::measure(device, args, &gauge),
        Place::Interface(name) => network::measure(name, args, &gauge),
    };
    gauge.progress.finish_and_clear();
    let points = points.with_context(|| format!("cannot profile {place}"))?;
    let profile = Profile::new(points).map_err(|cause| anyhow!(cause))?;
    profile.write(&path)?;
    report(json, &json!({ "path": path, "profile": profile }), || {
        let mut table = Table::new(&["SIZE", "READS", "A SECOND", "BYTES A SECOND"]);
        for point in profile.points() {
            let (count, bytes) = (point.per_second, point.per_second * point.size as f64);
            table.row([
                Bytes(point.size).to_string(),
                format!("{}%", point.reads),
                format!("{count:.0}"),
                size(bytes as u64),
            ]);
        }
        let caveat = match (&place, args.write) {
            (Place::Device(_), false) => {
                "\nwrites were not measured, and are taken to cost as reads do; --write measures them on a blank device"
            }
            _ => "",
        };
        format!("{table}\n{}{caveat}", plain(&format!("stored in {}", path.display())))
    })
}
