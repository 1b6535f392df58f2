//! The daemon: one loop that owns the subsystems, fed by signals, BPF's notices and requests.

mod desk;
mod heap;
mod sockets;
mod stationed;

use std::os::fd::OwnedFd;
use std::sync::mpsc::{Receiver, SyncSender};

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use sd_notify::NotifyState;
use serde::{Deserialize, Serialize};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use tracing::{error, info, warn};
use trimtab_host::cgroups::Cgroup;
use trimtab_host::now;
use trimtab_policy::{Pattern, Time};

pub use desk::Desk;
use desk::Job;
pub use sockets::{Sockets, remove_leftovers};
pub use stationed::{Section, Stationed};

use crate::Catalogue;
use crate::args::{Run, Subsystem};
use crate::choice::Choice;
use crate::config::Config;
use crate::metrics::Endpoint;
use crate::offload::Offload;
use crate::sched::SchedService;
use crate::status::Status;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Enforce,
    /// Policies are started and their decisions reported, but the kernel is left alone.
    Observe,
    /// As `scx_trimtab`: an ejection ends the program, and sockets that cannot be made are done without.
    Scx,
}

/// One decision about a cgroup.
#[derive(Debug, Serialize, Deserialize)]
pub struct Note {
    pub subsystem: String,
    /// How long ago, if it was at one moment.
    pub age_ns: Option<u64>,
    pub decision: String,
    pub reason: String,
}

impl Note {
    pub fn new(subsystem: &str, at: Option<Time>, decision: String, reason: String) -> Self {
        Self {
            subsystem: subsystem.to_owned(),
            age_ns: at.map(|at| (now() - at).0),
            decision,
            reason,
        }
    }
}

/// A subsystem as the daemon sees it. Dropping it leaves the host as it was found.
pub trait Service {
    /// If the host lacks what the subsystem needs, takes its section out of a config and says why.
    fn screen(&self, config: &mut Config) -> Result<()>;
    /// Checks a config against this host, changing nothing.
    fn prepare(&mut self, config: &Config) -> Result<()>;
    /// Drops what it has prepared, since the config is refused.
    fn abandon(&mut self);
    /// Starts, changes or stops the subsystem, once every service has prepared this config.
    fn apply(&mut self, config: &Config) -> Result<()>;
    /// Starts anew each policy that is not where it should be, now that an agent has come or gone.
    fn relocate(&mut self) -> Result<()>;
    /// Readable when [`Self::tend`] has work.
    fn doorbell(&self) -> Option<OwnedFd>;
    /// Does its chores, and says when it next has some. An error ends the daemon.
    fn tend(&mut self) -> Result<Option<Time>>;
    /// Fills in its part of the status.
    fn report(&self, status: &mut Status);
    /// Replaces a policy and returns the old one, or changes nothing.
    fn swap(&mut self, enclave: Option<&str>, choice: &Choice) -> Result<Choice>;
    /// Briefs the policy afresh with its steps copied to a channel. Returns what ends the recording.
    fn record(
        &mut self,
        enclave: Option<&str>,
        frames: SyncSender<Vec<u8>>,
    ) -> Result<Box<dyn FnOnce() + Send>>;
    /// Its latest decisions about a cgroup.
    fn explain(&self, cgroup: &Cgroup) -> Vec<Note>;
}

/// In this order they stop, too: limits are lifted before the scheduler goes.
struct Services {
    limits: Stationed<crate::limits::Config>,
    memtier: Stationed<crate::memtier::Config>,
    wake: Stationed<crate::wake::Config>,
    shape: Stationed<crate::shape::Config>,
    sched: SchedService,
}

impl Services {
    /// In the order of [`Subsystem`].
    fn iter(&self) -> impl Iterator<Item = &dyn Service> {
        [&self.sched as &dyn Service, &self.limits, &self.memtier, &self.wake, &self.shape]
            .into_iter()
    }

    fn iter_mut(&mut self) -> impl Iterator<Item = &mut dyn Service> {
        [
            &mut self.sched as &mut dyn Service,
            &mut self.limits,
            &mut self.memtier,
            &mut self.wake,
            &mut self.shape,
        ]
        .into_iter()
    }
}

/// The one cgroup that an operator's path names.
fn find(path: &str) -> Result<Cgroup> {
    let pattern: Pattern = path.parse()?;
    let mut found = Cgroup::root()?.matching(&pattern);
    anyhow::ensure!(found.len() <= 1, "{pattern} matches {} cgroups; name one", found.len());
    found.pop().with_context(|| {
        format!("there is no cgroup {pattern}; give its path from the cgroup root")
    })
}

pub struct Daemon {
    services: Services,
    /// For each, why the host cannot run it although the config names it.
    lacks: Vec<Option<String>>,
    offload: Offload,
    run: Run,
    catalogue: Catalogue,
    desk: Desk,
    jobs: Receiver<Job>,
    metrics: Option<Endpoint>,
    /// The last borrower of the top-level policy, and the policy to go back to.
    loan: Option<(u64, Choice)>,
    loans: u64,
    stopping: bool,
    _sockets: Option<Sockets>,
}

fn tell_systemd(states: &[NotifyState<'_>]) {
    let _ = sd_notify::notify(false, states);
}

impl Daemon {
    /// Returns with every subsystem running.
    pub fn start(run: Run, mode: Mode, catalogue: Catalogue) -> Result<Self> {
        heap::stay_small();
        let (desk, jobs) = Desk::new()?;
        let mut signals = signal_hook::iterator::Signals::new([SIGINT, SIGTERM, SIGHUP])?;
        let config = Config::for_run(&run, catalogue)?;
        // Before the lock, so that an ordinary user hears all that is missing, and not only of /run.
        let is_fatal = !config.has_station() || !rustix::process::geteuid().is_root();
        if config.sched.is_some() && mode != Mode::Observe && is_fatal {
            trimtab_host::probe::require("sched")?;
        }
        let mut sockets = Sockets::claim(&desk, mode)?;
        let hints = sockets.as_mut().and_then(Sockets::take_hints);
        if sockets.is_some() {
            trimtab_host::remove_leftovers();
        }
        if mode != Mode::Scx
            && let restored @ 1.. = trimtab_host::journal::restore()?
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
        let told = desk.clone();
        let offload = Offload::open(config.link.as_ref(), move || told.post(Self::relocate))?;
        let services = Services {
            limits: Stationed::new(catalogue.limits, mode, offload.clone()),
            memtier: Stationed::new(catalogue.memtier, mode, offload.clone()),
            wake: Stationed::new(catalogue.wake, mode, offload.clone()),
            shape: Stationed::new(catalogue.shape, mode, offload.clone()),
            sched: SchedService::new(catalogue, mode, offload.clone(), hints),
        };
        let mut daemon = Self {
            services,
            lacks: Vec::new(),
            offload,
            run,
            catalogue,
            desk,
            jobs,
            metrics: None,
            loan: None,
            loans: 0,
            stopping: false,
            _sockets: sockets,
        };
        daemon.configure(config)?;
        daemon.offload.invite();
        tell_systemd(&[NotifyState::Ready]);
        Ok(daemon)
    }

    pub fn desk(&self) -> Desk {
        self.desk.clone()
    }

    /// Runs until SIGINT or SIGTERM.
    pub fn serve(mut self) -> Result<()> {
        loop {
            let mut due = None::<Time>;
            for service in self.services.iter_mut() {
                due = due.into_iter().chain(service.tend()?).min();
            }
            if let Ok(job) = self.jobs.try_recv() {
                job(&mut self);
                if self.stopping {
                    break;
                }
                continue;
            }
            let doorbells: Vec<OwnedFd> =
                self.services.iter().filter_map(|service| service.doorbell()).collect();
            let mut watched: Vec<PollFd<'_>> = doorbells
                .iter()
                .chain([self.desk.doorbell()])
                .map(|fd| PollFd::new(fd, PollFlags::IN))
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

    /// A subsystem that the host cannot run is left out while another can run. A reload may not add
    /// one, though.
    fn screen(&self, config: &mut Config) -> Result<Vec<Option<String>>> {
        let mut lacks = Vec::new();
        for (index, service) in self.services.iter().enumerate() {
            match service.screen(config) {
                Err(cause) if self.lacks.get(index).is_some_and(Option::is_none) => {
                    return Err(cause);
                }
                screened => lacks.push(screened.err().map(|cause| format!("{cause:#}"))),
            }
        }
        let mut causes: Vec<&str> = lacks.iter().flatten().map(String::as_str).collect();
        causes.dedup();
        anyhow::ensure!(causes.is_empty() || !config.is_empty(), "{}", causes.join("\n"));
        Ok(lacks)
    }

    fn failures(&self) -> Vec<String> {
        let named = <Subsystem as clap::ValueEnum>::value_variants().iter().zip(&self.lacks);
        let describe = |(subsystem, lack): (&Subsystem, &Option<String>)| {
            Some(format!("{} is off: {}", format!("{subsystem:?}").to_lowercase(), lack.as_ref()?))
        };
        named.filter_map(describe).collect()
    }

    fn configure(&mut self, mut config: Config) -> Result<()> {
        anyhow::ensure!(
            config.link.as_ref() == self.offload.config(),
            "[link] cannot change while Trimtab runs; restart it"
        );
        let lacks = self.screen(&mut config)?;
        let (config, desk) = (&config, self.desk());
        let wanted = config.metrics.map(|metrics| metrics.listen);
        let moved = wanted != self.metrics.as_ref().map(|endpoint| endpoint.address);
        let prepared = self.services.iter_mut().try_for_each(|service| service.prepare(config));
        let endpoint = prepared
            .and_then(|()| {
                wanted.filter(|_| moved).map(|address| Endpoint::open(address, desk)).transpose()
            })
            .inspect_err(|_| self.services.iter_mut().for_each(|service| service.abandon()))?;

        self.lacks = lacks;
        self.failures().iter().for_each(|failure| error!("{failure}"));
        self.loan = None;
        self.services.iter_mut().map(|service| service.apply(config)).fold(Ok(()), Result::and)?;
        if moved {
            self.metrics = endpoint;
        }
        heap::trim();
        if config.is_empty() {
            warn!(
                "the config names no subsystem, so nothing runs; add a [sched] section and reload"
            );
        }
        Ok(())
    }

    fn reload(&mut self) -> Result<()> {
        tell_systemd(&[
            NotifyState::Reloading,
            NotifyState::MonotonicUsec((now().0 / 1000).into()),
        ]);
        let result =
            Config::for_run(&self.run, self.catalogue).and_then(|config| self.configure(config));
        match &result {
            Ok(()) => info!("reloaded"),
            Err(cause) => error!(
                "the reload is refused: {}",
                crate::text::plain(&format!("{cause:#}").replace("\n   ", ":"))
            ),
        }
        tell_systemd(&[NotifyState::Ready]);
        result
    }

    fn relocate(&mut self) {
        for cause in self.services.iter_mut().filter_map(|service| service.relocate().err()) {
            error!("link: cannot move a policy: {}", crate::text::plain(&format!("{cause:#}")));
        }
    }

    fn service(&mut self, subsystem: Subsystem) -> &mut dyn Service {
        self.services.iter_mut().nth(subsystem as usize).expect("each subsystem has a service")
    }

    fn status(&self) -> Status {
        let mut status = Status {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            pid: std::process::id(),
            failures: self.failures(),
            ..Status::default()
        };
        self.offload.report(&mut status);
        self.services.iter().for_each(|service| service.report(&mut status));
        status
    }

    fn swap(
        &mut self,
        subsystem: Subsystem,
        enclave: Option<&str>,
        choice: &Choice,
    ) -> Result<Choice> {
        let old = self.service(subsystem).swap(enclave, choice)?;
        // An operator's word outlasts a borrower's.
        self.loan.take_if(|_| subsystem == Subsystem::Sched && enclave.is_none());
        Ok(old)
    }

    fn lend(&mut self, choice: &Choice) -> Result<u64> {
        let old = self.service(Subsystem::Sched).swap(None, choice)?;
        self.loans += 1;
        self.loan = Some((self.loans, self.loan.take().map_or(old, |(_, original)| original)));
        Ok(self.loans)
    }

    fn end_loan(&mut self, loan: u64) {
        if let Some((_, original)) = self.loan.take_if(|(latest, _)| *latest == loan)
            && let Err(cause) = self.service(Subsystem::Sched).swap(None, &original)
        {
            error!("cannot go back to {}: {cause:#}", original.policy);
        }
    }

    fn explain(&self, path: &str) -> Result<Vec<Note>> {
        let cgroup = find(path)?;
        Ok(self.services.iter().flat_map(|service| service.explain(&cgroup)).collect())
    }
}
