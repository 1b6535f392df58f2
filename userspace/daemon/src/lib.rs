//! Trimtab's daemon: one loop that owns the subsystems, fed by signals, doorbells and requests.
//!
//! `catalogue.rs` has the one list of subsystems. The rest knows each only as a
//! [`trimtab_subsystem::Home`].

#[cfg(test)]
mod bad_input;
mod catalogue;
mod cgroup_status;
mod changes;
mod config;
mod desk;
pub mod doctor;
mod link_config;
mod link_status;
mod lock;
mod metrics;
mod offload;
mod recorder;
mod running;
mod service;
mod sockets;
mod state;
mod status;
mod supervisor;
mod tap;
mod watch_config;

use std::os::fd::AsFd;
use std::sync::mpsc::Receiver;

use anyhow::Result;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use sd_notify::NotifyState;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use tracing::info;
use trimtab_machinery::now;
use trimtab_subsystem::Mode;

pub use catalogue::{Catalogue, DEFAULT, SUBSYSTEMS, Visitor};
pub use config::{Config, Source};
use desk::{Desk, Job};
use lock::Lock;
pub use lock::{remove_leftovers, restore};
use state::{State, tell_systemd};
pub use status::Status;
pub use trimtab_cards::serve_export;

/// Dropping it leaves the host as it was found.
pub struct Daemon {
    state: State,
    desk: Desk<State>,
    jobs: Receiver<Job<State>>,
    _lock: Option<Lock>,
}

impl Daemon {
    /// Returns with every subsystem running.
    pub fn start(source: Source, mode: Mode, catalogue: Catalogue) -> Result<Self> {
        trimtab_machinery::heap::stay_small();
        trimtab_machinery::raise_descriptor_limit();
        let (desk, jobs) = Desk::<State>::new()?;
        let mut signals = signal_hook::iterator::Signals::new([SIGINT, SIGTERM, SIGHUP])?;
        let config = Config::of(&source, catalogue)?;
        // Before the lock, so that an ordinary user hears all that is missing, and not only of /run.
        let names = config.names();
        let is_fatal = names.len() == 1 || !rustix::process::geteuid().is_root();
        if names.contains(&DEFAULT) && mode != Mode::Observe && is_fatal {
            doctor::require(DEFAULT)?;
        }
        let lock = Lock::claim(mode)?;
        if lock.is_some() {
            remove_leftovers();
            sockets::listen(desk.clone())?;
        }
        if mode != Mode::Scx
            && let restored @ 1.. = trimtab_machinery::journal::inherit()?
        {
            info!("restored {restored} settings that an earlier daemon had left");
        }

        let signalled = desk.clone();
        std::thread::Builder::new().name("trimtab-signals".into()).spawn(move || {
            for signal in &mut signals {
                signalled.post(move |daemon| match signal {
                    SIGHUP if mode != Mode::Scx => _ = daemon.reload(),
                    _ => daemon.stopping = true,
                });
            }
        })?;
        let state =
            State::start((source, config), catalogue, (mode, lock.is_some()), desk.clone())?;
        tell_systemd(&[NotifyState::Ready]);
        Ok(Self { state, desk, jobs, _lock: lock })
    }

    /// What reads its status from any thread, while it serves.
    pub fn monitor(&self) -> impl Fn() -> Result<Status> + Send + Sync + use<> {
        let desk = self.desk.clone();
        move || desk.call(|daemon| Ok(daemon.status()))
    }

    /// Runs until SIGINT or SIGTERM.
    pub fn serve(mut self) -> Result<()> {
        loop {
            let due = self.state.tend()?;
            if let Ok(job) = self.jobs.try_recv() {
                job(&mut self.state);
                if self.state.stopping {
                    break;
                }
                continue;
            }
            let doorbells = self.state.doorbells();
            let mut watched: Vec<PollFd<'_>> = (doorbells.chain([self.desk.doorbell().as_fd()]))
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN))
                .collect();
            let limit =
                due.and_then(|due| Timespec::try_from(std::time::Duration::from(due - now())).ok());
            // Whatever ends the wait, a signal included, the loop looks at everything again.
            let _ = poll(&mut watched, limit.as_ref());
            self.desk.silence();
        }
        tell_systemd(&[NotifyState::Stopping]);
        drop(self);
        info!("stopped, with everything as it was found");
        Ok(())
    }
}
