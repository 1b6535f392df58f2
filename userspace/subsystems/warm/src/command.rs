//! `trimtab warm`: makes a service ready for a call that is known to be coming.

use std::time::Duration;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use trimtab_policy::{Bytes, Span};
use trimtab_subsystem::control;
use trimtab_subsystem::text::{plain, report};

use crate::mechanism::{Progress, visit};

const POLL: Duration = Duration::from_millis(10);

#[derive(clap::Subcommand)]
pub enum Command {
    /// Bring back the pages that a service's last calls touched, and wait until they are there
    Warm {
        /// The service's cgroup, or one above several
        cgroup: String,
        /// How soon the call will come. After that, the pages are sent away again
        #[arg(long, default_value = "10s")]
        within: Span,
    },
    /// Enter a cgroup and fetch the pages that standard input lists; the daemon starts this
    #[command(hide = true)]
    Visit,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "request", rename_all = "lowercase")]
pub enum Request {
    /// With no `within`, it only asks.
    Warm { cgroup: String, within: Option<Span> },
}

pub fn run(command: Command, json: bool) -> Result<()> {
    let Command::Warm { cgroup, within } = command else { return visit() };
    let ask = |within| control::ask::<Progress>(&Request::Warm { cgroup: cgroup.clone(), within });
    let (name, mut progress) = (plain(&cgroup), ask(Some(within))?);
    while progress.busy {
        std::thread::sleep(POLL);
        progress = ask(None)?;
    }
    if let Some(failure) = &progress.failure {
        bail!("{name} is not wholly warm: {failure}");
    }
    report(json, &progress, || match progress.known_bytes {
        0 => {
            format!("{name} has yet to be called while it was cold, so none of its pages are known")
        }
        _ => format!("{name} is warm; {:.1} came back", Bytes(progress.fetched_bytes)),
    })
}
