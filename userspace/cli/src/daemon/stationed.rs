//! The service of a subsystem that has one policy, and a mechanism in a [`Station`].

use std::os::fd::OwnedFd;
use std::sync::mpsc::SyncSender;

use anyhow::{Context, Result, ensure};
use tracing::{error, info};
use trimtab_engine::Handle;
use trimtab_engine::recording::Recorder;
use trimtab_host::cgroups::Cgroup;
use trimtab_host::station::{Mechanism, Station};
use trimtab_host::{Remark, now};
use trimtab_policy::{Entry, Span, Subsystem, Time};

use super::{Mode, Note, Service};
use crate::choice::Choice;
use crate::config::Config;
use crate::offload::{Channel, Offload, Placement};
use crate::status::{EngineKind, PolicyStatus, Status};
use crate::trial::{Program, Tried};

/// What such a subsystem supplies: its section of the config.
pub trait Section: Clone + PartialEq + 'static {
    type Mechanism: Mechanism;
    const CHANNEL: Channel;

    fn of(config: &mut Config) -> &mut Option<Self>;
    fn choice(&self) -> &Choice;
    /// Fails if the host lacks what the subsystem needs.
    fn require(&self, running: bool) -> Result<()>;
    /// Changes nothing until it is configured.
    fn open(&self, observe: bool) -> Result<Self::Mechanism>;
    /// Says whether the policy must be briefed afresh.
    fn configure(&self, mechanism: &mut Self::Mechanism) -> Result<bool>;
    fn report(mechanism: &Self::Mechanism, policy: PolicyStatus, status: &mut Status);
    fn explain(mechanism: &Self::Mechanism, cgroup: &Cgroup) -> Vec<Remark>;
}

type Of<C> = <<C as Section>::Mechanism as Mechanism>::Subsystem;

/// What a reload has checked: the section, its policy if that must start anew, and a mechanism if
/// there is none yet.
type Prepared<C> = (C, Option<Tried<Of<C>>>, Option<<C as Section>::Mechanism>);

struct Running<C: Section> {
    station: Station<C::Mechanism>,
    /// With swaps.
    choice: Choice,
    name: String,
    program: Program,
    offload: Offload,
    placement: Placement,
}

pub struct Stationed<C: Section> {
    catalogue: &'static [Entry<Of<C>>],
    observe: bool,
    offload: Offload,
    running: Option<Running<C>>,
    prepared: Option<Prepared<C>>,
}

impl<C: Section> Running<C> {
    fn start(
        &mut self,
        choice: &Choice,
        tried: Tried<Of<C>>,
        recording: Option<SyncSender<Vec<u8>>>,
    ) -> Result<()> {
        let Tried { name, driver, program, .. } = tried;
        let mut port = self.station.open(&name);
        let (mut driver, placement) = self.offload.place(driver, choice, C::CHANNEL);
        if let Some(frames) = recording {
            driver = Box::new(Recorder::new(driver, frames));
        }
        (self.name, self.program, self.placement) = (name, program, placement);
        let engine = move || trimtab_engine::run(&mut port, &mut *driver);
        std::thread::Builder::new().name("trimtab-engine".into()).spawn(engine)?;
        self.station.await_start().with_context(|| self.name.clone())
    }
}

impl<C: Section> Stationed<C> {
    const NAME: &str = <Of<C>>::NAME;

    pub fn new(catalogue: &'static [Entry<Of<C>>], mode: Mode, offload: Offload) -> Self {
        Self { catalogue, observe: mode == Mode::Observe, offload, running: None, prepared: None }
    }

    fn locate(&mut self, enclave: Option<&str>) -> Result<&mut Running<C>> {
        ensure!(enclave.is_none(), "only sched has enclaves");
        self.running.as_mut().with_context(Self::off)
    }

    fn off() -> String {
        format!("{} is off; add its section to the config and reload", Self::NAME)
    }

    pub fn look<T>(&self, look: impl FnOnce(&C::Mechanism) -> T) -> Result<T> {
        Ok(self
            .running
            .as_ref()
            .with_context(Self::off)?
            .station
            .look(|mechanism, _| look(mechanism)))
    }

    /// Changes the mechanism in a way that it tells the policy of by itself.
    pub fn adjust(
        &self,
        change: impl FnOnce(&mut C::Mechanism) -> trimtab_host::Result<()>,
    ) -> Result<()> {
        let station = &self.running.as_ref().with_context(Self::off)?.station;
        Ok(station.change(|mechanism| change(mechanism).map(|()| false))?)
    }

    /// If the new policy has passed its trial and then fails its real briefing, the old one comes back.
    fn replace(
        &mut self,
        choice: &Choice,
        tried: Tried<Of<C>>,
        recording: Option<SyncSender<Vec<u8>>>,
    ) -> Result<Choice> {
        let catalogue = self.catalogue;
        let running = self.locate(None)?;
        if let Err(refusal) = running.start(choice, tried, recording) {
            let old = (!running.choice.policy.is_empty())
                .then(|| Tried::new(&running.choice, catalogue, Vec::new()));
            if let Some(Err(cause)) =
                old.map(|old| running.start(&running.choice.clone(), old?, None))
            {
                error!("cannot bring the earlier policy back: {cause:#}");
            }
            return Err(refusal);
        }
        Ok(std::mem::replace(&mut running.choice, choice.clone()))
    }

    fn try_out(&self, choice: &Choice) -> Result<Tried<Of<C>>> {
        Tried::new(choice, self.catalogue, Vec::new())
    }
}

impl<C: Section> Service for Stationed<C> {
    fn screen(&self, config: &mut Config) -> Result<()> {
        let section = C::of(config);
        let Some(wanted) = section.as_ref().filter(|_| self.running.is_none()) else {
            return Ok(());
        };
        wanted.require(false).inspect_err(|_| *section = None)
    }

    fn prepare(&mut self, config: &Config) -> Result<()> {
        self.prepared = None;
        let Some(section) = C::of(&mut config.clone()).take() else { return Ok(()) };
        let choice = section.choice();
        // A program may have been rebuilt, and a policy that has fallen back gets a fresh start.
        let same = self.running.as_ref().is_some_and(|running| {
            running.choice == *choice
                && !choice.is_program()
                && !running.station.look(|_, standing| standing.fallback)
        });
        let tried = (!same).then(|| self.try_out(choice)).transpose()?;
        let mechanism = match self.running {
            Some(_) => section.require(true).map(|()| None)?,
            None => Some(section.open(self.observe)?),
        };
        self.prepared = Some((section, tried, mechanism));
        Ok(())
    }

    fn abandon(&mut self) {
        self.prepared = None;
    }

    fn apply(&mut self, _config: &Config) -> Result<()> {
        let Some((section, tried, mechanism)) = self.prepared.take() else {
            self.running = None;
            return Ok(());
        };
        if let Some(mechanism) = mechanism {
            let (choice, name, program, placement) = Default::default();
            self.running = Some(Running {
                station: Station::start(mechanism)?,
                choice,
                name,
                program,
                offload: self.offload.clone(),
                placement,
            });
        }
        let verb = if self.observe { "would run" } else { "runs" };
        let running = self.locate(None)?;
        let configured = running.station.change(|mechanism| section.configure(mechanism));
        if let Some(tried) = tried {
            self.replace(section.choice(), tried, None)?;
            info!("{} {verb} {}", Self::NAME, section.choice().policy);
        }
        configured
    }

    fn relocate(&mut self) -> Result<()> {
        let misplaced =
            self.running.as_ref().filter(|running| self.offload.is_misplaced(&running.placement));
        let Some(choice) = misplaced.map(|running| running.choice.clone()) else { return Ok(()) };
        self.replace(&choice, self.try_out(&choice)?, None).map(drop)
    }

    fn doorbell(&self) -> Option<OwnedFd> {
        None
    }

    fn tend(&mut self) -> Result<Option<Time>> {
        let Some(running) = &self.running else { return Ok(None) };
        ensure!(!running.station.has_failed(), "the {} mechanism has panicked", Self::NAME);
        if running.station.look(|_, standing| standing.hung) {
            running.program.handle().into_iter().for_each(Handle::interrupt);
        }
        Ok(Some(now() + Span::secs(1)))
    }

    fn report(&self, status: &mut Status) {
        let Some(Running { station, choice, name, placement, .. }) = &self.running else { return };
        placement.report(name, status);
        station.look(|mechanism, standing| {
            let policy = PolicyStatus {
                policy: name.clone(),
                program: choice.is_program().then(|| choice.policy.clone()),
                params: choice.params.clone(),
                engine: if standing.fallback { EngineKind::Fallback } else { placement.engine() },
                fallbacks: standing.fallbacks,
                last_fallback: standing.last_fallback.clone(),
                observing: self.observe,
            };
            C::report(mechanism, policy, status);
        });
    }

    fn swap(&mut self, enclave: Option<&str>, choice: &Choice) -> Result<Choice> {
        self.locate(enclave)?;
        let old = self.replace(choice, self.try_out(choice)?, None)?;
        info!("{} now runs {}", Self::NAME, choice.policy);
        Ok(old)
    }

    fn record(
        &mut self,
        enclave: Option<&str>,
        frames: SyncSender<Vec<u8>>,
    ) -> Result<Box<dyn FnOnce() + Send>> {
        let choice = self.locate(enclave)?.choice.clone();
        frames.send(choice.header(Self::NAME).encode()?)?;
        self.replace(&choice, self.try_out(&choice)?, Some(frames))?;
        Ok(Box::new(|| {}))
    }

    fn explain(&self, cgroup: &Cgroup) -> Vec<Note> {
        let remarks = self
            .running
            .iter()
            .flat_map(|running| running.station.look(|mechanism, _| C::explain(mechanism, cgroup)));
        remarks
            .map(|Remark { at, decision, reason }| Note::new(Self::NAME, at, decision, reason))
            .collect()
    }
}
