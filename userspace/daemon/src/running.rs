//! One subsystem while it is on: its mechanism, and the policies in its seats.

use std::sync::Arc;
use std::sync::mpsc::SyncSender;

use anyhow::{Context, Result, anyhow, ensure};
use tracing::error;
use trimtab_engine::Handle;
use trimtab_engine::recording::Recorder;
use trimtab_machinery::{crew, now};
use trimtab_policy::{Span, Time, did_you_mean};
use trimtab_subsystem::choice::Choice;
use trimtab_subsystem::report::{EngineKind, PolicyStatus};
use trimtab_subsystem::trial::{Program, Tried};
use trimtab_subsystem::{Home, Mode, Policies, Seats, Section};
use trimtab_watch::Timeline;

use crate::offload::{Offload, Placement};
use crate::service::Surroundings;
use crate::tap::Tap;

/// A hung policy is looked for this often.
const ROUND: Span = Span::secs(1);
/// Where none can hang, an idle host is left to sleep.
const DORMANT_ROUND: Span = Span::secs(60);
/// However often the status is read, looking for what patterns match takes one part in this many of a CPU.
const SEARCH_REST: u64 = 100;

type Frames = Option<SyncSender<Vec<u8>>>;

/// A policy that has a seat or, when observing, would have.
pub struct Seated {
    pub name: String,
    program: Program,
    pub placement: Placement,
}

/// The mechanism comes first, so that the host is restored before any policy's process is ended.
pub struct Running<H: Home> {
    pub mechanism: H::Mechanism,
    /// With swaps.
    pub config: H::Config,
    /// `None` where no policy has had a link.
    pub seats: Vec<Option<Seated>>,
    /// Of the mechanism's seatings, the one in which they were started.
    pub seating: Option<u64>,
    policies: Policies<H>,
    pub offload: Offload,
    /// That of the first seat.
    channel: usize,
    timeline: Arc<Timeline>,
    /// What matched nothing, and until when that answer serves.
    pub unmatched: (Vec<String>, Time),
}

impl<H: Home> Running<H> {
    /// With every seat empty.
    pub fn new(
        mechanism: H::Mechanism,
        config: H::Config,
        policies: Policies<H>,
        around: &Surroundings,
    ) -> Self {
        let Surroundings { offload, channel, timeline, .. } = around.clone();
        let (seats, seating, unmatched) = Default::default();
        Self { mechanism, config, seats, seating, policies, offload, channel, timeline, unmatched }
    }

    /// For the log.
    pub fn label(&self, seat: usize) -> String {
        match self.config.choices()[seat].0 {
            "" => H::NAME.to_owned(),
            name => format!("{}: {name}", H::NAME),
        }
    }

    pub fn choice(&self, seat: usize) -> Choice {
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
        let mut driver =
            Tap { inner: driver, timeline: Arc::clone(&self.timeline), gauge: H::gauge };
        self.timeline.note(format!("{}: {name} starts", self.label(seat)));
        // Whether or not it then starts, since a policy that fails is briefed again after a pause.
        let seated = Seated { name: name.clone(), program, placement };
        let _old = self.seats[seat].replace(seated);
        if let Some(mut link) = link {
            let engine = move || trimtab_engine::run(&mut link, &mut driver);
            crew::spawn(H::Mechanism::THREAD, engine)?;
            self.mechanism.await_start(seat).context(name)?;
        }
        Ok(())
    }

    /// If the new policy has passed its trial and then fails its real briefing, the old one comes back.
    pub fn replace(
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

    pub fn restart(&mut self, seat: usize, frames: Frames) -> Result<()> {
        self.replace(seat, self.try_out(seat, &self.choice(seat))?, frames).map(drop)
    }

    /// Whether a policy can go on as it is under a new config. A program may have been rebuilt, and
    /// one that has fallen back gets a fresh start.
    pub fn keeps(&self, next: &H::Config, seat: usize, choice: &Choice) -> bool {
        self.seating.is_some()
            && !self.config.unseats(next)
            && self.seats[seat].is_some()
            && self.choice(seat) == *choice
            && !choice.is_program()
            && !self.mechanism.standing(seat).fallback
            && !self.mechanism.is_outdated(seat)
    }

    /// Says whether the mechanism has emptied its seats since they were filled.
    pub fn follow_seating(&mut self) -> bool {
        let seating = self.mechanism.seating().ok();
        let emptied = std::mem::replace(&mut self.seating, seating) != seating;
        if emptied {
            self.seats.fill_with(|| None);
        }
        emptied
    }

    pub fn tend(&mut self) -> Result<Time> {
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
    pub fn locate(&self, enclave: Option<&str>) -> Result<(usize, Vec<usize>)> {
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
    pub fn swap(&mut self, seats: &[usize], choice: &Choice) -> Result<Choice> {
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

    pub fn warnings(&mut self) -> impl Iterator<Item = String> {
        let began = now();
        if self.unmatched.1 <= began {
            let found = H::unmatched(&self.mechanism, &self.config, self.policies);
            self.unmatched = (found, now() + (now() - began) * SEARCH_REST);
        }
        self.unmatched.0.iter().map(|warning| format!("{}: {warning}", H::NAME))
    }

    pub fn describe(&self, seat: usize, mode: Mode) -> PolicyStatus {
        let (choice, seated) = (self.choice(seat), self.seats[seat].as_ref());
        let standing = self.mechanism.standing(seat);
        let deciding = seated.filter(|_| !standing.fallback);
        PolicyStatus {
            policy: seated.map_or(&choice.policy, |seated| &seated.name).clone(),
            program: choice.is_program().then(|| choice.policy.clone()),
            params: choice.all_params(self.policies),
            engine: deciding.map_or(EngineKind::Fallback, |seated| seated.placement.engine()),
            fallbacks: standing.fallbacks,
            last_fallback: standing.last_fallback,
            observing: mode == Mode::Observe,
        }
    }
}
