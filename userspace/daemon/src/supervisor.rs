//! Keeps one subsystem running: starts, swaps, records and moves its policies, and after a panic in
//! its mechanism restores the host and starts it afresh.

use std::collections::HashMap;
use std::os::fd::BorrowedFd;
use std::sync::mpsc::SyncSender;

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;
use tracing::{error, info, warn};
use trimtab_machinery::cgroups::Cgroup;
use trimtab_machinery::crew::Crew;
use trimtab_machinery::{Backoff, Remark, now};
use trimtab_policy::{Patterns, Span, Time};
use trimtab_subsystem::choice::Choice;
use trimtab_subsystem::control::{Change, Preview};
use trimtab_subsystem::report::Throttling;
use trimtab_subsystem::text::plain;
use trimtab_subsystem::trial::Tried;
use trimtab_subsystem::{Home, Mode, Policies, Seats, Section};

use crate::config::Config;
use crate::running::Running;
use crate::service::{Footing, Service, Surroundings};
use crate::status::Status;

/// What a reload has checked and will apply.
struct Prepared<H: Home> {
    config: H::Config,
    mode: Mode,
    /// If there is none yet, or it is in another mode.
    mechanism: Option<H::Mechanism>,
    /// For each seat whose policy must start anew.
    tried: Vec<Option<Tried<H::Subsystem>>>,
}

/// A subsystem between a panic and its restart.
struct Down<H: Home> {
    config: H::Config,
    cause: String,
    until: Time,
}

pub struct Supervisor<H: Home> {
    running: Option<Running<H>>,
    prepared: Option<Prepared<H>>,
    down: Option<Down<H>>,
    home: H,
    policies: Policies<H>,
    around: Surroundings,
    /// That of the daemon, but for a swap to the kernel or a trial.
    mode: Mode,
    crew: Crew,
    backoff: Backoff,
    panics: u64,
}

impl<H: Home> Supervisor<H> {
    pub fn new(policies: Policies<H>, around: Surroundings) -> Result<Self> {
        let mut home = H::default();
        if around.has_folder {
            home.move_in(around.mode)?;
        }
        let (crew, backoff) = (around.new_crew(), Backoff::new(Span::secs(1), Span::secs(60)));
        let (running, prepared, down) = Default::default();
        Ok(Self {
            running,
            prepared,
            down,
            home,
            policies,
            mode: around.mode,
            around,
            crew,
            backoff,
            panics: 0,
        })
    }

    /// Every call into the subsystem goes through here.
    fn guarded<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.recover();
        let result = self.crew.clone().enter(|| work(self));
        match self.recover() {
            Some(cause) if result.is_err() => Err(anyhow!("{}: {cause}", H::NAME)),
            _ => result.expect("the crew knows of each panic"),
        }
    }

    /// After a panic on any of the crew's threads, drops the mechanism and says what happened.
    fn recover(&mut self) -> Option<String> {
        let cause = format!("its mechanism panicked: {}", plain(self.crew.panic()?));
        let config = self.running.as_ref().map(|running| running.config.clone());
        // A second panic here still drops the rest, and with that the journal.
        let _ = self.crew.enter(|| drop(self.running.take()));
        (self.crew, self.panics) = (self.around.new_crew(), self.panics + 1);
        config.into_iter().for_each(|config| self.go_down(config, cause.clone()));
        Some(cause)
    }

    fn go_down(&mut self, config: H::Config, cause: String) {
        let pause = self.backoff.next(now());
        error!(
            "{}: {cause}; its settings are back as they were, and it starts afresh in {pause}",
            H::NAME
        );
        self.down = Some(Down { config, cause, until: now() + pause });
    }

    fn come_back(&mut self) {
        let Some(Down { config, .. }) = self.down.take_if(|down| down.until <= now()) else {
            return;
        };
        let started = self.guarded(|this| {
            H::require(&config, this.mode, false)?;
            this.prepared = Some(this.check(&config, this.mode)?);
            this.enact()
        });
        match started {
            Ok(()) => {}
            Err(cause) if self.running.is_some() => error!("{}: {cause:#}", H::NAME),
            Err(_) if self.down.is_some() => {}
            Err(cause) => self.go_down(config, format!("it cannot start again: {cause:#}")),
        }
    }

    fn is_seated(&self) -> bool {
        self.running.as_ref().is_some_and(|running| running.seating.is_some())
    }

    fn on(&mut self) -> Result<&mut Running<H>> {
        let off = || match &self.down {
            Some(down) => format!("{} is restarting, because {}", H::NAME, down.cause),
            None => format!("{} is off; add its section to the config and reload", H::NAME),
        };
        self.running.as_mut().with_context(off)
    }

    /// Starts the subsystem afresh in another mode.
    fn restart_as(&mut self, config: &H::Config, mode: Mode) -> Result<()> {
        self.prepared = Some(self.check(config, mode)?);
        self.enact()
    }

    fn take_footing(&mut self, Footing { mode, choice }: &Footing, spare: &Config) -> Result<()> {
        let present = self.running.as_ref().map(|running| running.config.clone());
        let Some(mut choice) = choice.clone() else {
            (self.running, self.down, self.mode) = (None, None, *mode);
            return Ok(());
        };
        if self.is_seated() && self.mode == *mode {
            return self.swap_in(None, &choice).map(drop);
        }
        let mut config = (present.clone().or(self.down.as_ref().map(|down| down.config.clone())))
            .or_else(|| spare.section::<H>().cloned())
            .context("it has no config")?;
        choice.respell(self.policies);
        config.complete(0, &mut choice)?;
        *config.choice_mut(0) = choice;
        // It has been ejected or has panicked, and this is what it comes back with.
        let waiting = self.running.as_mut().map(|it| &mut it.config);
        if let Some(waiting) = waiting.or(self.down.as_mut().map(|it| &mut it.config))
            && self.mode == *mode
        {
            *waiting = config;
            return Ok(());
        }
        H::require(&config, *mode, self.is_seated() && self.mode != Mode::Observe)?;
        let (old, prepared) = (self.mode, self.check(&config, *mode)?);
        self.prepared = Some(prepared);
        self.enact().inspect_err(|_| {
            (self.running, self.mode) = (None, old);
            if let Err(cause) = present.iter().try_for_each(|config| self.restart_as(config, old)) {
                error!("{}: cannot go back: {cause:#}", H::NAME);
            }
        })
    }

    fn swap_in(&mut self, enclave: Option<&str>, choice: &Choice) -> Result<Choice> {
        let mut choice = choice.clone();
        choice.respell(self.policies);
        let running = self.on()?;
        let (seat, others) = running.locate(enclave)?;
        running.config.complete(seat, &mut choice)?;
        let old = running.swap(&[&[seat], &others[..]].concat(), &choice)?;
        info!("{} now runs {}", running.label(seat), choice.policy);
        Ok(old)
    }

    /// What the mechanism says, if it is on and does not panic.
    fn ask<T: Default>(&mut self, question: impl FnOnce(&Running<H>) -> T) -> T {
        self.guarded(|this| Ok(this.running.as_ref().map(question)))
            .ok()
            .flatten()
            .unwrap_or_default()
    }

    fn check(&mut self, config: &H::Config, mode: Mode) -> Result<Prepared<H>> {
        let (running, mut opened) = (self.running.as_ref().filter(|_| self.mode == mode), None);
        if self.is_seated() {
            H::require(config, mode, self.mode == mode)?;
        }
        let mechanism = match running {
            Some(running) => &running.mechanism,
            None => opened.insert(self.home.open(mode)?),
        };
        let each = config.choices().into_iter().enumerate().map(|(seat, (_, choice))| {
            let stays = running.is_some_and(|it| it.keeps(config, seat, choice));
            (!stays).then(|| H::try_out(mechanism, config, seat, choice, self.policies)).transpose()
        });
        let tried = each.collect::<Result<_>>()?;
        Ok(Prepared { config: config.clone(), mode, mechanism: opened, tried })
    }

    fn enact(&mut self) -> Result<()> {
        self.down = None;
        let Some(Prepared { config, mode, mechanism, tried }) = self.prepared.take() else {
            (self.running, self.mode) = (None, self.around.mode);
            return Ok(());
        };
        self.mode = mode;
        let is_new = mechanism.is_some();
        if let Some(mechanism) = mechanism {
            self.running =
                Some(Running::new(mechanism, config.clone(), self.policies, &self.around));
        }
        // It has panicked since it was prepared, and starts afresh with this config.
        let Some(running) = &mut self.running else {
            self.down =
                Some(Down { config, cause: "its mechanism panicked".to_owned(), until: now() });
            return Ok(());
        };
        let mut result = H::configure(&mut running.mechanism, &config);
        if running.mechanism.seating().is_err() {
            self.running.take_if(|_| is_new);
            return result;
        }
        // The seats are still the old config's.
        if result.is_err() && running.config.unseats(&config) {
            return result;
        }
        let old = std::mem::replace(&mut running.config, config);
        if running.follow_seating() || old.unseats(&running.config) {
            running.seats = tried.iter().map(|_| None).collect();
        }
        let verb = if self.mode == Mode::Observe { "would run" } else { "runs" };
        for (seat, tried) in tried.into_iter().enumerate() {
            let Some(tried) = tried else { continue };
            if running.seats[seat].is_some() {
                *running.config.choice_mut(seat) = old.choices()[seat].1.clone();
            }
            let line = format!("{} {verb} {}", running.label(seat), tried.choice.policy);
            result = result.and(running.replace(seat, tried, None).map(|_| info!("{line}")));
        }
        running.unmatched.1 = Time(0);
        running.warnings().for_each(|warning| warn!("{}", plain(&warning)));
        result
    }
}

impl<H: Home> Service for Supervisor<H> {
    fn name(&self) -> &'static str {
        H::NAME
    }

    fn screen(&mut self, config: &mut Config) -> Result<()> {
        let screened = self.guarded(|this| match config.section::<H>() {
            Some(section) if !this.is_seated() => H::require(section, this.around.mode, false),
            _ => Ok(()),
        });
        screened.inspect_err(|_| config.remove(H::NAME))
    }

    fn prepare(&mut self, config: &Config) -> Result<()> {
        self.abandon();
        self.prepared = self.guarded(|this| {
            config.section::<H>().map(|it| this.check(it, this.around.mode)).transpose()
        })?;
        Ok(())
    }

    fn abandon(&mut self) {
        let _ = self.guarded(|this| Ok(this.prepared.take().is_some()));
    }

    fn apply(&mut self) -> Result<()> {
        self.guarded(Self::enact)
    }

    fn relocate(&mut self) -> Result<()> {
        self.guarded(|this| {
            let Some(running) = this.running.as_mut().filter(|it| it.seating.is_some()) else {
                return Ok(());
            };
            let each = (0..running.seats.len()).map(|seat| {
                // An urgent policy falls back as soon as its agent is lost, and should not sit out a pause.
                let lost = H::Mechanism::URGENT
                    && !running.choice(seat).is_program()
                    && running.mechanism.standing(seat).fallback;
                let misplaced = running.seats[seat]
                    .as_ref()
                    .is_some_and(|it| running.offload.is_misplaced(&it.placement));
                if lost || misplaced { running.restart(seat, None) } else { Ok(()) }
            });
            each.collect::<Vec<_>>().into_iter().collect()
        })
    }

    fn doorbell(&self) -> Option<BorrowedFd<'_>> {
        self.running.as_ref()?.mechanism.doorbell()
    }

    fn tend(&mut self) -> Result<Option<Time>> {
        self.come_back();
        let tended = self.guarded(|this| Ok(this.running.as_mut().map(Running::tend)));
        let due = tended.ok().flatten().transpose()?;
        Ok(self.down.as_ref().map(|down| down.until).or(due))
    }

    fn report(&mut self, status: &mut Status) {
        let _ = self.guarded(|this| {
            let Some(running) = &mut this.running else { return Ok(()) };
            status.warnings.extend(running.warnings());
            running.seats.iter().flatten().for_each(|it| it.placement.report(&it.name, status));
            let seats = (0..running.seats.len()).map(|seat| running.describe(seat, this.mode));
            let section = H::status(
                &running.mechanism,
                &running.config,
                seats.collect(),
                &mut status.failures,
            );
            status.add(H::NAME, section);
            Ok(())
        });
        if let Some(Down { cause, .. }) = &self.down {
            status.failures.push(format!("{} is restarting, because {cause}", H::NAME));
        }
        status.note_panics(H::NAME, self.panics, self.down.is_some());
    }

    fn swap(&mut self, enclave: Option<&str>, choice: &Choice) -> Result<Choice> {
        self.guarded(|this| this.swap_in(enclave, choice))
    }

    fn footing(&self) -> Footing {
        let config =
            self.running.as_ref().map(|it| &it.config).or(self.down.as_ref().map(|it| &it.config));
        Footing { mode: self.mode, choice: config.map(|it| it.choice().clone()) }
    }

    fn stand(&mut self, footing: &Footing, spare: &Config) -> Result<()> {
        if self.footing() == *footing {
            return Ok(());
        }
        self.guarded(|this| this.take_footing(footing, spare))
    }

    fn foresee(&mut self, config: &Config, preview: &mut Preview) -> Result<serde_json::Value> {
        let present = self.running.as_ref().map(|it| it.config.clone());
        if let Some(next) = config.section::<H>() {
            let named = |warning| format!("{}: {warning}", H::NAME);
            let old = present.as_ref().map(H::ceilings).unwrap_or_default();
            preview.ceilings.extend(H::ceilings(next).into_iter().filter(|it| !old.contains(it)));
            preview
                .harms
                .extend(self.ask(|it| H::harms(&it.mechanism, next)).into_iter().map(named));
            preview
                .unmatched
                .extend(H::would_not_match(next, self.policies).into_iter().map(named));
        }
        if self.mode != self.around.mode {
            let [from, to] =
                [self.mode, self.around.mode].map(|mode| Some((mode == Mode::Observe).into()));
            preview.changes.push(Change { key: format!("{}.observing", H::NAME), from, to });
        }
        Ok(serde_json::to_value(present)?)
    }

    fn lapses(&self) -> [u64; 2] {
        let Some(Running { mechanism, seats, .. }) = &self.running else { return [0; 2] };
        [
            (0..seats.len()).map(|seat| mechanism.standing(seat).fallbacks).sum(),
            mechanism.ejections(),
        ]
    }

    fn app(&self, name: &str) -> Option<Patterns> {
        H::app(&self.running.as_ref()?.config, name)
    }

    fn delay(&mut self, cgroups: &[Cgroup]) -> Span {
        self.ask(|it| H::delay(&it.mechanism, cgroups))
    }

    fn throttling(&mut self) -> HashMap<u64, Throttling> {
        self.ask(|it| H::throttling(&it.mechanism))
    }

    fn record(
        &mut self,
        enclave: Option<&str>,
        frames: SyncSender<Vec<u8>>,
    ) -> Result<Box<dyn FnOnce() + Send>> {
        self.guarded(|this| {
            let running = this.on()?;
            let (seat, others) = running.locate(enclave)?;
            ensure!(
                others.is_empty(),
                "a recording is of one engine; set `engines = 1` and reload"
            );
            let end = running.mechanism.after_recording(seat)?;
            frames.send(running.choice(seat).header(H::NAME).encode()?)?;
            running.restart(seat, Some(frames)).map(|()| end)
        })
    }

    fn explain(&mut self, cgroup: &Cgroup) -> Result<Vec<Remark>> {
        self.guarded(|this| {
            let remarks =
                this.running.as_ref().map(|it| H::explain(&it.mechanism, &it.config, cgroup));
            Ok(remarks.unwrap_or_default())
        })
    }

    fn answer(&mut self, request: &serde_json::Value) -> Option<Result<String>> {
        let request = H::Request::deserialize(request).ok()?;
        Some(self.guarded(|this| H::answer(&this.on()?.mechanism, request)))
    }
}
