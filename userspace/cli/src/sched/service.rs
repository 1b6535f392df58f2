//! Keeps the scheduler attached and each enclave's policy running.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::sync::mpsc::SyncSender;

use anyhow::{Context, Result, anyhow, bail, ensure};
use tracing::{error, info, warn};
use trimtab_host::cgroups::Cgroup;
use trimtab_host::sched::{Enclave, EnclaveStats, Exit, HintPages, Scheduler, Territory};
use trimtab_host::topology::Topology;
use trimtab_host::{Backoff, now, probe};
use trimtab_policy::sched::Sched;
use trimtab_policy::{Span, Subsystem, Time, did_you_mean};

use super::config::Config;
use super::launch::{Candidate, Running};
use super::report::{EnclaveStatus, SchedStatus, State};
use crate::Catalogue;
use crate::choice::Choice;
use crate::daemon::{Mode, Note, Service};
use crate::offload::{Channel, Offload};
use crate::status::{EngineKind, Status};
use crate::trial::PATIENCE;

pub struct SchedService {
    catalogue: Catalogue,
    mode: Mode,
    offload: Offload,
    /// What is running, swaps included. `None` while the subsystem is off.
    config: Option<Config>,
    /// What a reload has checked and will apply, with a candidate wherever the policy must restart.
    prepared: Vec<Option<Candidate>>,
    scheduler: Option<Scheduler>,
    /// The top level's policy, then the enclaves'. `None` where one could not start.
    policies: Vec<Option<Running>>,
    hint_socket: Option<UnixListener>,
    hints: Option<HintPages>,
    attachments: u64,
    ejections: u64,
    /// Why the scheduler was last taken off or could not come back.
    last_exit: Option<String>,
    backoff: Backoff,
    retry_at: Option<Time>,
    follow_at: Time,
}

impl SchedService {
    pub fn new(
        catalogue: Catalogue,
        mode: Mode,
        offload: Offload,
        hint_socket: Option<UnixListener>,
    ) -> Self {
        Self {
            catalogue,
            mode,
            offload,
            config: None,
            prepared: Vec::new(),
            scheduler: None,
            policies: Vec::new(),
            hint_socket,
            hints: None,
            attachments: 0,
            ejections: 0,
            last_exit: None,
            backoff: Backoff::new(Span::secs(1), Span::secs(60)),
            retry_at: None,
            follow_at: Time(0),
        }
    }

    fn enclave(&self, index: usize) -> Option<&Arc<Enclave>> {
        self.scheduler.as_ref()?.enclaves().get(index)
    }

    fn topology(&self) -> Result<Topology> {
        Ok(self
            .scheduler
            .as_ref()
            .map_or_else(Topology::read, |scheduler| Ok(scheduler.topology().clone()))?)
    }

    fn try_out(&self, config: &Config, index: usize, choice: &Choice) -> Result<Candidate> {
        let topology = self.topology()?;
        let territory = &Territory::with_top(&config.territories(), topology.online())[index];
        Candidate::try_out(choice, self.catalogue, &topology.within(&territory.cpus))
    }

    /// The old policy's process, if it had one, ends once the new policy has the enclave.
    fn start(
        &mut self,
        index: usize,
        candidate: Candidate,
        recording: Option<SyncSender<Vec<u8>>>,
    ) -> Result<()> {
        let names_cgroups = !candidate.plan.tenants.0.is_empty()
            || candidate.plan.classes.iter().any(|class| !class.cgroups.0.is_empty());
        if let (true, Err(error)) = (names_cgroups || index > 0, Cgroup::root()) {
            warn!("rules that name cgroups match nothing: {error}");
        }
        self.policies[index] = Some(candidate.start(
            self.enclave(index),
            (&self.offload, Channel::Enclave(index)),
            recording,
        )?);
        Ok(())
    }

    fn attach(&mut self, config: &Config) -> Result<()> {
        let scheduler =
            Scheduler::attach(config.bounds(), &config.territories(), self.hints.as_ref())?;
        if self.hints.is_none() {
            let pages = scheduler.hint_pages()?;
            if let Some(socket) = self.hint_socket.take() {
                let pages = pages.try_clone()?;
                std::thread::Builder::new()
                    .name("trimtab-hints".into())
                    .spawn(move || pages.serve(&socket))?;
            }
            self.hints = Some(pages);
        }
        (self.scheduler, self.retry_at) = (Some(scheduler), None);
        self.attachments += 1;
        Ok(())
    }

    fn detach(&mut self) {
        self.scheduler = None;
        self.policies.iter_mut().for_each(|policy| *policy = None);
    }

    fn reattach(&mut self, config: &Config) {
        if let Err(cause) = self.attach(config) {
            let pause = self.backoff.next(now());
            warn!("{cause:#}; trying again in {pause}");
            (self.last_exit, self.retry_at) = (Some(format!("{cause:#}")), Some(now() + pause));
            return;
        }
        info!("the scheduler is attached again");
        for (index, (name, choice)) in config.choices().into_iter().enumerate() {
            if let Err(cause) = self
                .try_out(config, index, choice)
                .and_then(|candidate| self.start(index, candidate, None))
            {
                error!("{name}: {cause:#}; the built-in plan runs until a swap or a reload");
            }
        }
    }

    fn on_exit(&mut self, exit: &Exit) -> Result<()> {
        self.detach();
        self.last_exit = Some(exit.reason.clone());
        if exit.restart {
            info!("the kernel detached the scheduler: {}", exit.reason);
            self.retry_at = Some(now());
            return Ok(());
        }
        self.ejections += 1;
        exit.dump
            .lines()
            .take(200)
            .filter(|line| !line.is_empty())
            .for_each(|line| warn!("  {}", crate::text::plain(line)));
        let ejected =
            format!("the kernel ejected the scheduler: {}", crate::text::plain(&exit.reason));
        if self.mode == Mode::Scx {
            bail!(ejected);
        } else if exit.fault {
            let pause = self.backoff.next(now());
            error!("{ejected}; attaching again in {pause}");
            self.retry_at = Some(now() + pause);
        } else {
            error!("{ejected}; someone asked for that, so it stays off until `trimtab reload`");
        }
        Ok(())
    }

    fn locate(&self, enclave: Option<&str>) -> Result<(Config, usize)> {
        let config = self
            .config
            .clone()
            .context("sched is off; add a [sched] section to the config and reload")?;
        ensure!(
            self.scheduler.is_some() || self.mode == Mode::Observe,
            "the scheduler is not attached; see `trimtab status`"
        );
        let names: Vec<&str> = config.choices().into_iter().map(|(name, _)| name).collect();
        let find = |wanted: &str| {
            names.iter().position(|name| *name == wanted).ok_or_else(|| {
                anyhow!("there is no enclave `{wanted}`; {}", did_you_mean(wanted, &names))
            })
        };
        let index = enclave.map_or(Ok(0), find)?;
        Ok((config, index))
    }

    /// If the new policy passes its trial and then fails to start, the old one comes back.
    fn replace(
        &mut self,
        config: &Config,
        index: usize,
        choice: &Choice,
        recording: Option<SyncSender<Vec<u8>>>,
    ) -> Result<()> {
        let candidate = self.try_out(config, index, choice)?;
        self.start(index, candidate, recording).inspect_err(|_| {
            if let Err(cause) = self
                .try_out(config, index, config.choices()[index].1)
                .and_then(|old| self.start(index, old, None))
            {
                error!("cannot bring the earlier policy back: {cause:#}");
            }
        })
    }

    fn describe(
        &self,
        index: usize,
        name: &str,
        choice: &Choice,
        territory: &Territory,
    ) -> EnclaveStatus {
        let running = self.policies.get(index).and_then(Option::as_ref);
        let enclave = self.enclave(index);
        let planned =
            || running.map(|running| EnclaveStats::of_plan(territory.cpus, &running.first_plan));
        EnclaveStatus {
            name: name.to_owned(),
            cgroups: territory.cgroups.clone(),
            policy: running.map_or(&choice.policy, |running| &running.name).clone(),
            program: choice.is_program().then(|| choice.policy.clone()),
            params: choice.params.clone(),
            engine: (running.filter(|_| !enclave.is_some_and(|enclave| enclave.is_fallback())))
                .map_or(EngineKind::Fallback, |running| running.placement.engine()),
            stats: enclave.map(|enclave| enclave.stats()).or_else(planned).unwrap_or_default(),
        }
    }

    /// Whether every policy must start anew, because the machine is divided differently or was lost.
    fn needs_division(&self, config: &Config) -> bool {
        let lost = self.scheduler.is_none() && self.mode != Mode::Observe;
        lost || self.config.as_ref().is_none_or(|old| old.territories() != config.territories())
    }
}

impl Service for SchedService {
    fn screen(&self, config: &mut crate::config::Config) -> Result<()> {
        if config.sched.is_none() || self.scheduler.is_some() || self.mode == Mode::Observe {
            return Ok(());
        }
        Ok(probe::require("sched").inspect_err(|_| config.sched = None)?)
    }

    fn abandon(&mut self) {
        self.prepared.clear();
    }

    fn prepare(&mut self, config: &crate::config::Config) -> Result<()> {
        self.prepared.clear();
        let Some(config) = &config.sched else { return Ok(()) };
        let topology = self.topology()?;
        for enclave in &config.enclaves {
            let missing = enclave.territory().cpus - topology.possible;
            ensure!(
                missing.is_empty(),
                "the enclave `{}` has CPUs {missing}, but this host has {}",
                enclave.name,
                topology.online()
            );
        }
        let mut prepared = Vec::new();
        for (index, (_, choice)) in config.choices().into_iter().enumerate() {
            // A program may have been rebuilt, and a policy that has fallen back gets a fresh start.
            let healthy = !choice.is_program()
                && !self.enclave(index).is_some_and(|enclave| enclave.is_fallback());
            let same = !self.needs_division(config)
                && self.config.as_ref().is_some_and(|old| old.choices()[index].1 == choice);
            prepared.push(if healthy && same {
                None
            } else {
                Some(self.try_out(config, index, choice)?)
            });
        }
        self.prepared = prepared;
        Ok(())
    }

    fn apply(&mut self, config: &crate::config::Config) -> Result<()> {
        let Some(config) = &config.sched else {
            self.detach();
            (self.config, self.retry_at) = (None, None);
            return Ok(());
        };
        let divide = self.needs_division(config);
        match &mut self.scheduler {
            Some(scheduler) if divide => scheduler.divide(&config.territories())?,
            None if self.mode != Mode::Observe => self.attach(config)?,
            _ => {}
        }
        self.scheduler.iter().for_each(|scheduler| scheduler.set_bounds(config.bounds()));
        self.config = Some(config.clone());
        self.policies.resize_with(self.prepared.len(), || None);
        let mut result = Ok(());
        for (index, candidate) in std::mem::take(&mut self.prepared).into_iter().enumerate() {
            let Some(candidate) = candidate else { continue };
            result = result.and(self.start(index, candidate, None));
            let (name, choice) = config.choices()[index];
            info!(
                "sched: {name} {} {}",
                if self.mode == Mode::Observe { "would run" } else { "runs" },
                choice.policy
            );
        }
        result
    }

    fn relocate(&mut self) -> Result<()> {
        let Some(config) = self.config.clone().filter(|_| self.scheduler.is_some()) else {
            return Ok(());
        };
        let mut result = Ok(());
        for (index, (_, choice)) in config.choices().into_iter().enumerate() {
            let lost = !choice.is_program()
                && self.enclave(index).is_some_and(|enclave| enclave.is_fallback());
            if lost
                || self.policies[index]
                    .as_ref()
                    .is_some_and(|running| self.offload.is_misplaced(&running.placement))
            {
                result = result.and(self.replace(&config, index, choice, None));
            }
        }
        result
    }

    fn doorbell(&self) -> Option<OwnedFd> {
        self.scheduler.as_ref()?.notices().as_fd().try_clone_to_owned().ok()
    }

    fn tend(&mut self) -> Result<Option<Time>> {
        self.scheduler.iter().for_each(Scheduler::take_notices);
        if let Some(exit) = self.scheduler.as_ref().and_then(Scheduler::exit) {
            self.on_exit(&exit)?;
        }
        if let Some(config) =
            self.config.clone().filter(|_| self.retry_at.is_some_and(|at| at <= now()))
        {
            self.reattach(&config);
        }
        let Some(scheduler) = &self.scheduler else { return Ok(self.retry_at) };

        for (enclave, running) in scheduler.enclaves().iter().zip(&self.policies) {
            if let Some(running) = running.as_ref().filter(|_| enclave.abandon_if_hung(PATIENCE)) {
                warn!("{}: the policy hangs; the built-in plan runs", running.name);
                running.program.handle().into_iter().for_each(trimtab_engine::Handle::interrupt);
            }
        }
        if scheduler.cgroups_changed() && self.follow_at <= now() {
            let began = now();
            if let Err(cause) = scheduler.follow_cgroups() {
                warn!("{cause}");
            }
            // However fast cgroups come and go, following them takes a twentieth of a CPU at most.
            self.follow_at = now() + ((now() - began) * 20).max(Span::millis(10));
        }
        Ok(Some(if scheduler.cgroups_changed() { self.follow_at } else { now() + Span::secs(1) }))
    }

    fn report(&self, status: &mut Status) {
        let Some(config) = &self.config else { return };
        let territories = Territory::with_top(
            &config.territories(),
            self.topology().map(|topology| topology.online()).unwrap_or_default(),
        );
        let mut parts =
            config.choices().into_iter().enumerate().map(|(index, (name, choice))| {
                self.describe(index, name, choice, &territories[index])
            });
        let mut top = parts.next().unwrap_or_default();
        let enclaves: Vec<EnclaveStatus> = parts.collect();
        enclaves.iter().for_each(|enclave| top.stats.transactions.add(&enclave.stats.transactions));

        self.policies
            .iter()
            .flatten()
            .for_each(|running| running.placement.report(&running.name, status));
        let attached = self.scheduler.as_ref().is_some_and(|scheduler| scheduler.exit().is_none())
            && probe::sched_ext_enabled();
        if !attached && self.mode != Mode::Observe {
            status.failures.push(format!(
                "the scheduler is not attached: {}",
                self.last_exit.as_deref().unwrap_or("the kernel is taking it off")
            ));
        }
        status.sched = Some(SchedStatus {
            state: match self.mode {
                Mode::Observe => State::Observing,
                _ if attached => State::Attached,
                _ => State::Detached,
            },
            kernel_scheduler: probe::attached_scheduler(),
            attachments: self.attachments,
            ejections: self.ejections,
            last_exit: self.last_exit.clone(),
            top,
            counters: self.scheduler.as_ref().map(Scheduler::counters).unwrap_or_default(),
            enclaves,
        });
    }

    fn swap(&mut self, enclave: Option<&str>, choice: &Choice) -> Result<Choice> {
        let (mut config, index) = self.locate(enclave)?;
        self.replace(&config, index, choice, None)?;
        info!("sched: {} now runs {}", config.choices()[index].0, choice.policy);
        let old = std::mem::replace(config.choice_mut(index), choice.clone());
        self.config = Some(config);
        Ok(old)
    }

    fn record(
        &mut self,
        enclave: Option<&str>,
        frames: SyncSender<Vec<u8>>,
    ) -> Result<Box<dyn FnOnce() + Send>> {
        let (config, index) = self.locate(enclave)?;
        let enclave = Arc::downgrade(
            self.enclave(index).context("there is nothing to record while observing")?,
        );
        let choice = config.choices()[index].1;
        frames.send(choice.header(Sched::NAME).encode()?)?;
        self.replace(&config, index, choice, Some(frames))?;
        Ok(Box::new(move || enclave.upgrade().iter().for_each(|enclave| enclave.stop_watching())))
    }

    fn explain(&self, cgroup: &Cgroup) -> Vec<Note> {
        let Some(config) = &self.config else { return Vec::new() };
        super::explain::explain(config, self.scheduler.as_ref(), &self.policies, cgroup)
    }
}
