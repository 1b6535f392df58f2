//! `trimtab drain`: gives a server no new connection, and waits for the end of those that it has.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use trimtab_policy::Span;
use trimtab_subsystem::control;
use trimtab_subsystem::text::{plain, report};

use crate::mechanism::Progress;

const POLL: Duration = Duration::from_millis(100);
const LONGEST: Span = Span::secs(24 * 3600);

#[derive(clap::Subcommand)]
pub enum Command {
    /// Give a steered server no new connection until it restarts, and wait for its open ones to end
    Drain {
        /// The server's cgroup, or one above it, or card:NAME for the servers on a card
        cgroup: String,
        /// How long to wait. It stays drained afterwards
        #[arg(long, default_value = "30s")]
        timeout: Span,
        /// Give it connections again
        #[arg(long, conflicts_with = "timeout")]
        undo: bool,
    },
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "request", rename_all = "lowercase")]
pub enum Request {
    /// With no `drained`, it only asks.
    Drain { cgroup: String, drained: Option<bool> },
}

pub fn run(Command::Drain { cgroup, timeout, undo }: Command, json: bool) -> Result<()> {
    ensure!(timeout <= LONGEST, "the timeout can be at most a day");
    let ask =
        |drained| control::ask::<Progress>(&Request::Drain { cgroup: cgroup.clone(), drained });
    let (began, name, mut progress) = (Instant::now(), plain(&cgroup), ask(Some(!undo))?);
    if undo {
        return report(json, &progress, || format!("{name} gets connections again"));
    }
    for service in &progress.last_of {
        eprintln!("warning: the service {service} has no other backend");
    }
    // At least once more, for a handshake that had begun.
    loop {
        std::thread::sleep(POLL);
        progress.open = ask(None)?.open;
        if progress.open == 0 {
            return report(json, &progress, || format!("{name} is drained, and can be stopped"));
        }
        let open = progress.open;
        ensure!(
            began.elapsed() < timeout.into(),
            "{name} gets no new connection, but still has {open} open after {timeout}"
        );
    }
}
