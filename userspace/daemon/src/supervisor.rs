//! Keeps one subsystem running: starts, swaps, records and moves its policies, and after a panic in
//! its mechanism restores the host and starts it afresh.

use std::os::fd::BorrowedFd;
use std::sync::mpsc::SyncSender;

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;
use tracing::{error, info, warn};
use trimtab_engine::Handle;
use trimtab_engine::recording::Recorder;
use trimtab_machinery::cgroups::Cgroup;
use trimtab_machinery::crew::{self, Crew};
use trimtab_machinery::{Backoff, Remark, now};
use trimtab_policy::{Span, Time, did_you_mean};
use trimtab_subsystem::choice::Choice;
use trimtab_subsystem::report::{EngineKind, PolicyStatus};
use trimtab_subsystem::text::plain;
use trimtab_subsystem::trial::{Program, Tried};
use trimtab_subsystem::{Home, Mode, Policies, Seats, Section};

use crate::config::Config;
use crate::offload::{Offload, Placement};
use crate::service::{Service, Surroundings};
use crate::status::Status;

/// A hung policy is looked for this often.
const ROUND: Span = Span::secs(1);
/// Where none can hang, an idle host is left to sleep.
const DORMANT_ROUND: Span = Span::secs(60);
/// However often the status is read, looking for what patterns match takes one part in this many of a CPU.
const SEARCH_REST: u64 = 100;

type Frames = Option<SyncSender<Vec<u8>>>;

/// A policy that has a seat or, when observing, would have.
struct Seated {
    name: String,
    program: Program,
    placement: Placement,
}

/// The mechanism comes first, so that the host is restored before any policy's process is ended.
struct Running<H: Home> {
    mechanism: H::Mechanism,
    /// With swaps.
    config: H::Config,
    /// `None` where no policy has had a link.
    seats: Vec<Option<Seated>>,
    /// Of the mechanism's seatings, the one in which they were started.
    seating: Option<u64>,
    policies: Policies<H>,
    offload: Offload,
    /// That of the first seat.
    channel: usize,
    /// What matched nothing, and until when that answer serves.
    unmatched: (Vec<String>, Time),
}

/// What a reload has checked and will apply.
struct Prepared<H: Home> {
    config: H::Config,
    /// If there is none yet.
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
    crew: Crew,
    backoff: Backoff,
    panics: u64,
}

impl<H: Home> Running<H> {
    /// For the log.
    fn label(&self, seat: usize) -> String {
        match self.config.choices()[seat].0 {
            "" => H::NAME.to_owned(),
            name => format!("{}: {name}", H::NAME),
        }
    }

    fn choice(&self, seat: usize) -> Choice {
        self.config.choices()[seat].1.clone()
    }

    fn try_out(&self, seat: usize, choice: &Choice) -> Result<Tried<H::Subsystem>> {
        H::try_out(&self.mechanism, &self.config, seat, choice, self.policies)
    }

    /// The old policy's process, if it had one, ends once the new policy has the seat.
    fn start(&mut self, seat: usize, tried: Tried<H::Subsystem>, frames: Frames) -> Result<()> {
        // The old engine is closed before it loses its channel, or it would count that as a fault.
        let link = self.mechanism.open(seat, &tried, frames.is_some())?;
        self.unmatched.1 = Time(0);
        let Tried { name, choice, driver, program, .. } = tried;
        let (mut driver, placement) =
            self.offload.place(driver, &choice, self.channel + seat, !H::Mechanism::URGENT);
        if let Some(frames) = frames {
            driver = Box::new(Recorder::new(driver, frames));
        }
        // Whether or not it then starts, since a policy that fails is briefed again after a pause.
        let seated = Seated { name: name.clone(), program, placement };
        let _old = self.seats[seat].replace(seated);
        if let Some(mut link) = link {
            let engine = move || trimtab_engine::run(&mut link, &mut *driver);
            crew::spawn(H::Mechanism::THREAD, engine)?;
            self.mechanism.await_start(seat).context(name)?;
        }
        Ok(())
    }

    /// If the new policy has passed its trial and then fails its real briefing, the old one comes back.
    fn replace(
        &mut self,
        seat: usize,
        tried: Tried<H::Subsystem>,
        frames: Frames,
    ) -> Result<Choice> {
        let (old, new) = (self.choice(seat), tried.choice.clone());
        let was_taken = self.seats[seat].is_some();
        if let Err(refusal) = self.start(seat, tried, frames) {
            if was_taken
                && let Err(cause) =
                    self.try_out(seat, &old).and_then(|it| self.start(seat, it, None))
            {
                error!("cannot bring the earlier policy back: {cause:#}");
            }
            return Err(refusal);
        }
        *self.config.choice_mut(seat) = new;
        Ok(old)
    }

    fn restart(&mut self, seat: usize, frames: Frames) -> Result<()> {
        self.replace(seat, self.try_out(seat, &self.choice(seat))?, frames).map(drop)
    }

    /// Whether a policy can go on as it is under a new config. A program may have been rebuilt, and
    /// one that has fallen back gets a fresh start.
    fn keeps(&self, next: &H::Config, seat: usize, choice: &Choice) -> bool {
        self.seating.is_some()
            && !self.config.unseats(next)
            && self.seats[seat].is_some()
            && self.choice(seat) == *choice
            && !choice.is_program()
            && !self.mechanism.standing(seat).fallback
            && !self.mechanism.is_outdated(seat)
    }

    /// Says whether the mechanism has emptied its seats since they were filled.
    fn follow_seating(&mut self) -> bool {
        let seating = self.mechanism.seating().ok();
        let emptied = std::mem::replace(&mut self.seating, seating) != seating;
        if emptied {
            self.seats.fill_with(|| None);
        }
        emptied
    }

    fn tend(&mut self) -> Result<Time> {
        let due = self.mechanism.tend()?;
        if self.follow_seating() && self.seating.is_some() {
            for seat in 0..self.seats.len() {
                if let Err(cause) = self.restart(seat, None) {
                    error!(
                        "{}: {cause:#}; the host covers until a swap or a reload",
                        self.label(seat)
                    );
                }
            }
        }
        for (seat, seated) in self.seats.iter().enumerate() {
            if let Some(seated) = seated.as_ref().filter(|_| self.mechanism.gives_up_on(seat)) {
                seated.program.handle().into_iter().for_each(Handle::interrupt);
            }
        }
        let round = if self.mechanism.is_dormant() { DORMANT_ROUND } else { ROUND };
        Ok(due.into_iter().fold(now() + round, Time::min))
    }

    /// An enclave's first seat, and its others if it has several engines.
    fn locate(&self, enclave: Option<&str>) -> Result<(usize, Vec<usize>)> {
        ensure!(enclave.is_none() || H::Mechanism::MOST > 1, "only sched has enclaves");
        self.mechanism.seating().map_err(|cause| anyhow!("{cause}; see `trimtab status`"))?;
        let names: Vec<&str> = self.config.choices().into_iter().map(|(name, _)| name).collect();
        let wanted = enclave.unwrap_or(names[0]);
        let missing =
            || format!("there is no enclave `{wanted}`; {}", did_you_mean(wanted, &names));
        let mut seats = (0..names.len()).filter(|seat| names[*seat] == wanted);
        Ok((seats.next().with_context(missing)?, seats.collect()))
    }

    /// Gives all of an enclave's seats to a policy, or leaves them to the one that has them.
    fn swap(&mut self, seats: &[usize], choice: &Choice) -> Result<Choice> {
        let old = self.choice(seats[0]);
        let each = seats.iter().map(|seat| self.try_out(*seat, choice));
        for (done, tried) in each.collect::<Result<Vec<_>>>()?.into_iter().enumerate() {
            // The seats have one choice in the config, and a refused one must find the old there.
            *self.config.choice_mut(seats[0]) = old.clone();
            if let Err(refusal) = self.replace(seats[done], tried, None) {
                seats[..done].iter().try_for_each(|seat| self.restart(*seat, None))?;
                return Err(refusal);
            }
        }
        Ok(old)
    }

    fn warnings(&mut self) -> impl Iterator<Item = String> {
        let began = now();
        if self.unmatched.1 <= began {
            let found = H::unmatched(&self.mechanism, &self.config, self.policies);
            self.unmatched = (found, now() + (now() - began) * SEARCH_REST);
        }
        self.unmatched.0.iter().map(|warning| format!("{}: {warning}", H::NAME))
    }

    fn describe(&self, seat: usize, mode: Mode) -> PolicyStatus {
        let (choice, seated) = (self.choice(seat), self.seats[seat].as_ref());
        let standing = self.mechanism.standing(seat);
        let deciding = seated.filter(|_| !standing.fallback);
        PolicyStatus {
            policy: seated.map_or(&choice.policy, |seated| &seated.name).clone(),
            program: choice.is_program().then(|| choice.policy.clone()),
            params: choice.params,
            engine: deciding.map_or(EngineKind::Fallback, |seated| seated.placement.engine()),
            fallbacks: standing.fallbacks,
            last_fallback: standing.last_fallback,
            observing: mode == Mode::Observe,
        }
    }
}

impl<H: Home> Supervisor<H> {
    pub fn new(policies: Policies<H>, around: Surroundings) -> Result<Self> {
        let mut home = H::default();
        if around.has_folder {
            home.move_in(around.mode)?;
        }
        let (crew, backoff) = (around.new_crew(), Backoff::new(Span::secs(1), Span::secs(60)));
        let (running, prepared, down) = Default::default();
        Ok(Self { running, prepared, down, home, policies, around, crew, backoff, panics: 0 })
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
            H::require(&config, this.around.mode, false)?;
            this.prepared = Some(this.check(&config)?);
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

    fn check(&mut self, config: &H::Config) -> Result<Prepared<H>> {
        let (mode, mut opened) = (self.around.mode, None);
        if self.is_seated() {
            H::require(config, mode, true)?;
        }
        let mechanism = match &self.running {
            Some(running) => &running.mechanism,
            None => opened.insert(self.home.open(mode)?),
        };
        let each = config.choices().into_iter().enumerate().map(|(seat, (_, choice))| {
            let stays = self.running.as_ref().is_some_and(|it| it.keeps(config, seat, choice));
            (!stays).then(|| H::try_out(mechanism, config, seat, choice, self.policies)).transpose()
        });
        let tried = each.collect::<Result<_>>()?;
        Ok(Prepared { config: config.clone(), mechanism: opened, tried })
    }

    fn enact(&mut self) -> Result<()> {
        self.down = None;
        let Some(Prepared { config, mechanism, tried }) = self.prepared.take() else {
            self.running = None;
            return Ok(());
        };
        let is_new = mechanism.is_some();
        if let Some(mechanism) = mechanism {
            let Surroundings { offload, channel, .. } = self.around.clone();
            let (config, seats, policies) = (config.clone(), Vec::new(), self.policies);
            self.running = Some(Running {
                mechanism,
                config,
                seats,
                seating: None,
                policies,
                offload,
                channel,
                unmatched: Default::default(),
            });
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
        let verb = if self.around.mode == Mode::Observe { "would run" } else { "runs" };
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
        self.prepared =
            self.guarded(|this| config.section::<H>().map(|it| this.check(it)).transpose())?;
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
            let seats =
                (0..running.seats.len()).map(|seat| running.describe(seat, this.around.mode));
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
        self.guarded(|this| {
            let running = this.on()?;
            let (seat, others) = running.locate(enclave)?;
            let mut choice = choice.clone();
            running.config.complete(seat, &mut choice)?;
            let old = running.swap(&[&[seat], &others[..]].concat(), &choice)?;
            info!("{} now runs {}", running.label(seat), choice.policy);
            Ok(old)
        })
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
