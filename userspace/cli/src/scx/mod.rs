//! `scx_trimtab`: the scheduler with the manners of the scx family, for scx_loader and its kin.

mod stats;

use std::io::Read;
use std::net::Shutdown;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use trimtab_daemon::Catalogue;
use trimtab_daemon::{Daemon, Source};
use trimtab_subsystem::Mode;
use trimtab_subsystem::choice::{Choice, Setting};
use trimtab_subsystem::control::{self, NotRunning, Request};

/// The modes of scx_loader.
#[derive(Debug, Clone, Copy, ValueEnum)]
pub enum LoaderMode {
    /// fair
    Auto,
    /// shinjuku, with a slice of 1ms
    Gaming,
    /// shinjuku
    Lowlatency,
    /// fair, on the fewest CPUs at up to half speed, with a slice of 20ms and no preemption by wake-ups
    Powersave,
    /// slo, which heeds applications' hints
    Server,
}

impl LoaderMode {
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    fn policy(self) -> (&'static str, &'static [&'static str]) {
        match self {
            Self::Auto => ("fair", &[]),
            Self::Gaming => ("shinjuku", &["slice=1ms"]),
            Self::Lowlatency => ("shinjuku", &[]),
            Self::Powersave => {
                ("fair", &["slice=20ms", "preempt=false", "pack=true", "max_speed=50"])
            }
            Self::Server => ("slo", &[]),
        }
    }
}

fn seconds(text: &str) -> Result<Duration, String> {
    let seconds = text
        .parse()
        .ok()
        .filter(|seconds| *seconds >= 0.01)
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.ok_or_else(|| "give a number of seconds, at least 0.01".to_owned())
}

/// Trimtab's scheduler, until interrupted. If the Trimtab daemon is running, this swaps the daemon's
/// policy instead, and the daemon goes back to its own when this exits
#[derive(Parser)]
#[command(name = "scx_trimtab", version)]
pub struct Cli {
    /// Choose the policy by scx_loader's mode
    #[arg(long, short, default_value = "auto", ignore_case = true)]
    mode: LoaderMode,
    /// Choose it by name or path instead; see `trimtab policies`
    #[arg(long, short, conflicts_with = "mode")]
    policy: Option<String>,
    /// A parameter of the policy; repeatable
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<Setting>,
    /// Print statistics at this interval while scheduling
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    stats: Option<Duration>,
    /// Only print the statistics of a scheduler that is running, at this interval
    #[arg(long, value_name = "SECONDS", value_parser = seconds, conflicts_with = "stats")]
    monitor: Option<Duration>,
    /// Describe the statistics
    #[arg(long)]
    help_stats: bool,
    /// Log more
    #[arg(long, short)]
    verbose: bool,
}

pub fn run(cli: &Cli, catalogue: Catalogue) -> Result<()> {
    if cli.help_stats {
        return stats::describe();
    }
    crate::logging::start(cli.verbose);
    let mut signals = signal_hook::iterator::Signals::new([SIGINT, SIGTERM, SIGHUP])?;
    if let Some(interval) = cli.monitor {
        std::thread::spawn(move || {
            signals.forever().next();
            std::process::exit(0)
        });
        return stats::monitor(interval);
    }

    let (policy, presets) = cli.policy.as_deref().map_or(cli.mode.policy(), |policy| (policy, &[]));
    let set: Vec<Setting> =
        presets.iter().filter_map(|preset| preset.parse().ok()).chain(cli.set.clone()).collect();
    match control::open::<u64>(&Request::Borrow { choice: Choice::new(policy, &set)? }) {
        Err(error) if error.is::<NotRunning>() || !rustix::process::geteuid().is_root() => {
            let (file, policy) = (Some("/dev/null".into()), Some(policy.to_owned()));
            let source = Source { file, policy, settings: set, link: None };
            let daemon = Daemon::start(source, Mode::Scx, catalogue)?;
            let _server = stats::serve(Arc::new(daemon.monitor()), cli.stats);
            if signals.pending().next().is_some() { Ok(()) } else { daemon.serve() }
        }
        Err(error) => Err(error),
        Ok((_, mut connection)) => {
            tracing::info!("the Trimtab daemon runs {policy} until this exits");
            let _server = stats::serve(Arc::new(|| control::ask(&Request::Status)), cli.stats);
            let (socket, asked) =
                (connection.get_ref().try_clone()?, Arc::new(AtomicBool::new(false)));
            let stopping = Arc::clone(&asked);
            std::thread::spawn(move || {
                signals.forever().next();
                stopping.store(true, Ordering::SeqCst);
                socket.shutdown(Shutdown::Write)
            });
            // The daemon closes its side once it has its own policy back.
            let _ = connection.read_to_end(&mut Vec::new());
            ensure!(asked.load(Ordering::SeqCst), "the Trimtab daemon has stopped");
            Ok(())
        }
    }
}
