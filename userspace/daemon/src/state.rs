//! What the daemon's loop owns, and what each request does to it.

use std::sync::Arc;

use anyhow::{Context, Result};
use sd_notify::NotifyState;
use tracing::{error, info, warn};
use trimtab_link::window::CHANNELS;
use trimtab_machinery::{Remark, now};
use trimtab_policy::did_you_mean;
use trimtab_subsystem::choice::Choice;
use trimtab_subsystem::control::{self, Note};
use trimtab_subsystem::text::plain;
use trimtab_subsystem::{Home, Mode, Policies, Seats};

use crate::catalogue::{Catalogue, DEFAULT, SUBSYSTEMS, Visitor};
use crate::config::{Config, Source};
use crate::desk::Desk;
use crate::heap;
use crate::metrics::Endpoint;
use crate::offload::Offload;
use crate::service::{Service, Surroundings};
use crate::status::Status;
use crate::supervisor::Supervisor;

pub struct State {
    /// In the order of the list.
    pub services: Vec<Box<dyn Service>>,
    pub stopping: bool,
    /// For each, why the host cannot run it although the config names it.
    lacks: Vec<Option<String>>,
    offload: Offload,
    source: Source,
    catalogue: Catalogue,
    desk: Desk<Self>,
    metrics: Option<Endpoint>,
    /// The last borrower of the top-level policy, and the policy to go back to.
    loan: Option<(u64, Choice)>,
    loans: u64,
}

pub fn tell_systemd(states: &[NotifyState<'_>]) {
    let _ = sd_notify::notify(false, states);
}

/// Gives each subsystem a supervisor, and its channels on the link.
struct Hiring(Surroundings, Vec<Result<Box<dyn Service>>>);

impl Visitor for Hiring {
    fn visit<H: Home>(&mut self, policies: Policies<H>) {
        let supervisor = Supervisor::<H>::new(policies, self.0.clone());
        self.1.push(supervisor.map(|supervisor| Box::new(supervisor) as _));
        self.0.channel += H::Mechanism::MOST;
        assert!(self.0.channel <= CHANNELS, "the link has no channel left for {}", H::NAME);
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.services.drain(..).rev().for_each(drop);
    }
}

impl State {
    /// Returns with every subsystem of the config running.
    pub fn start(
        (source, config): (Source, Config),
        catalogue: Catalogue,
        (mode, has_folder): (Mode, bool),
        desk: Desk<Self>,
    ) -> Result<Self> {
        let (told, alarmed) = (desk.clone(), desk.clone());
        let offload = Offload::open(config.link.as_ref(), move || told.post(Self::relocate))?;
        let alarm = Arc::new(move || alarmed.post(|_| {}));
        let around = Surroundings { mode, has_folder, offload: offload.clone(), channel: 0, alarm };
        let services =
            catalogue.each(Hiring(around, Vec::new())).1.into_iter().collect::<Result<_>>()?;
        let (stopping, lacks, metrics, loan, loans) = Default::default();
        let mut state = Self {
            services,
            stopping,
            lacks,
            offload,
            source,
            catalogue,
            desk,
            metrics,
            loan,
            loans,
        };
        state.configure(config)?;
        state.offload.invite();
        Ok(state)
    }

    /// A subsystem that the host cannot run is left out while another can run. A reload may not add
    /// one, though.
    fn screen(&mut self, config: &mut Config) -> Result<Vec<Option<String>>> {
        let mut lacks = Vec::new();
        for (index, service) in self.services.iter_mut().enumerate() {
            match service.screen(config) {
                Err(cause) if self.lacks.get(index).is_some_and(Option::is_none) => {
                    return Err(cause);
                }
                screened => lacks.push(screened.err().map(|cause| format!("{cause:#}"))),
            }
        }
        let mut causes: Vec<&str> = lacks.iter().flatten().map(String::as_str).collect();
        causes.dedup();
        anyhow::ensure!(causes.is_empty() || !config.names().is_empty(), "{}", causes.join("\n"));
        Ok(lacks)
    }

    fn failures(&self) -> Vec<String> {
        let describe = |(name, lack): (&&str, &Option<String>)| {
            Some(format!("{name} is off: {}", lack.as_ref()?))
        };
        SUBSYSTEMS.iter().zip(&self.lacks).filter_map(describe).collect()
    }

    fn configure(&mut self, mut config: Config) -> Result<()> {
        anyhow::ensure!(
            config.link.as_ref() == self.offload.config(),
            "[link] cannot change while Trimtab runs; restart it"
        );
        let lacks = self.screen(&mut config)?;
        let (config, desk) = (&config, self.desk.clone());
        let status = move || desk.call(|daemon| Ok(daemon.status()));
        let wanted = config.metrics.map(|metrics| metrics.listen);
        let moved = wanted != self.metrics.as_ref().map(|endpoint| endpoint.address);
        let prepared = self.services.iter_mut().try_for_each(|service| service.prepare(config));
        let endpoint = prepared
            .and_then(|()| {
                wanted.filter(|_| moved).map(|address| Endpoint::open(address, status)).transpose()
            })
            .inspect_err(|_| self.services.iter_mut().for_each(|service| service.abandon()))?;

        self.lacks = lacks;
        self.failures().iter().for_each(|failure| error!("{failure}"));
        self.loan = None;
        self.services.iter_mut().map(|service| service.apply()).fold(Ok(()), Result::and)?;
        if moved {
            self.metrics = endpoint;
        }
        heap::trim();
        if config.names().is_empty() {
            warn!(
                "the config names no subsystem, so nothing runs; add a [sched] section and reload"
            );
        }
        Ok(())
    }

    pub fn reload(&mut self) -> Result<()> {
        tell_systemd(&[
            NotifyState::Reloading,
            NotifyState::MonotonicUsec((now().0 / 1000).into()),
        ]);
        let result =
            Config::of(&self.source, self.catalogue).and_then(|config| self.configure(config));
        match &result {
            Ok(()) => info!("reloaded"),
            Err(cause) => error!(
                "the reload is refused: {}",
                plain(&format!("{cause:#}").replace("\n   ", ":"))
            ),
        }
        tell_systemd(&[NotifyState::Ready]);
        result
    }

    fn relocate(&mut self) {
        for cause in self.services.iter_mut().filter_map(|service| service.relocate().err()) {
            error!("link: cannot move a policy: {}", plain(&format!("{cause:#}")));
        }
    }

    pub fn service(&mut self, subsystem: &str) -> Result<&mut dyn Service> {
        let missing = || {
            format!("there is no subsystem `{subsystem}`; {}", did_you_mean(subsystem, SUBSYSTEMS))
        };
        Ok(&mut **self
            .services
            .iter_mut()
            .find(|it| it.name() == subsystem)
            .with_context(missing)?)
    }

    pub fn status(&mut self) -> Status {
        let mut status = Status::new(self.failures());
        self.offload.report(&mut status);
        self.services.iter_mut().for_each(|service| service.report(&mut status));
        status
    }

    pub fn swap(
        &mut self,
        subsystem: &str,
        enclave: Option<&str>,
        choice: &Choice,
    ) -> Result<Choice> {
        let old = self.service(subsystem)?.swap(enclave, choice)?;
        // An operator's word outlasts a borrower's.
        self.loan.take_if(|_| subsystem == DEFAULT && enclave.is_none());
        Ok(old)
    }

    pub fn lend(&mut self, choice: &Choice) -> Result<u64> {
        let old = self.service(DEFAULT)?.swap(None, choice)?;
        self.loans += 1;
        self.loan = Some((self.loans, self.loan.take().map_or(old, |(_, original)| original)));
        Ok(self.loans)
    }

    pub fn end_loan(&mut self, loan: u64) {
        if let Some((_, original)) = self.loan.take_if(|(latest, _)| *latest == loan)
            && let Err(cause) = self.service(DEFAULT).and_then(|it| it.swap(None, &original))
        {
            error!("cannot go back to {}: {cause:#}", original.policy);
        }
    }

    pub fn explain(&mut self, path: &str) -> Result<Vec<Note>> {
        let (cgroup, mut notes) = (control::find(path)?, Vec::new());
        for service in &mut self.services {
            for Remark { at, decision, reason } in service.explain(&cgroup)? {
                let (subsystem, age_ns) = (service.name().to_owned(), at.map(|at| (now() - at).0));
                notes.push(Note { subsystem, age_ns, decision, reason });
            }
        }
        Ok(notes)
    }

    /// The answer of the subsystem whose request this is, if it is one's.
    pub fn answer(&mut self, request: &serde_json::Value) -> Option<Result<String>> {
        self.services.iter_mut().find_map(|service| service.answer(request))
    }
}
