//! The warm mechanism: hears of calls, learns their pages, and brings those back when a call is expected.
//!
//! It changes no setting, so it needs no journal. Limits are raised by `limits`, within their budget.

mod footprint;
mod hooks;
mod jobs;
mod kernel;
mod stats;
mod target;
mod visitor;
mod work;

use std::collections::{BTreeMap, HashSet};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::event::epoll;
use trimtab_machinery::cgroups::{Cgroup, Watch};
use trimtab_machinery::station::Mechanism;
use trimtab_machinery::{Doing, Error, Result, bell, now};
use trimtab_policy::warm::{Decision, Event, LONGEST_WAIT, Refusal, TargetId, Warm};
use trimtab_policy::{Span, Time};

use crate::abi::{TT_MAX_TARGETS, tt_call};
use crate::config::Spec;
use hooks::Door;
use jobs::Job;
use kernel::Kernel;
use stats::Counters;
pub use stats::{Progress, WarmStats};
use target::{Expectation, Target};
pub use visitor::visit;

const TICK: Span = Span::millis(200);
/// Looking at the targets takes at most one part in this many of a CPU.
const REST: u64 = 100;

/// See the module.
pub struct Warmer {
    /// By cgroup id.
    targets: BTreeMap<u64, Target>,
    kernel: Kernel,
    observing: bool,
    cgroups: Watch,
    specs: Vec<Spec>,
    door: Option<Door>,
    /// Ready at a call, a hook or the end of a job.
    waiter: OwnedFd,
    bell: Arc<OwnedFd>,
    left_out: Vec<String>,
    /// Events for the next turn.
    news: Vec<Event>,
    counters: Counters,
    refused: BTreeMap<Refusal, u64>,
    tick_at: Time,
}

impl Warmer {
    /// Loads the BPF programs, which are attached to no cgroup yet.
    pub fn open(observing: bool) -> Result<Self> {
        let bell = bell::new().doing("make a doorbell")?;
        let warmer = Self {
            targets: BTreeMap::new(),
            kernel: Kernel::load()?,
            observing,
            cgroups: Watch::new(Some(Cgroup::root()?))?,
            specs: Vec::new(),
            door: None,
            waiter: epoll::create(epoll::CreateFlags::CLOEXEC).doing("make a doorbell")?,
            bell: Arc::new(bell),
            left_out: Vec::new(),
            news: Vec::new(),
            counters: Counters::default(),
            refused: BTreeMap::new(),
            tick_at: Time(0),
        };
        warmer.wake_for(&warmer.bell)?;
        warmer.wake_for(warmer.kernel.doorbell()).map(|()| warmer)
    }

    fn wake_for(&self, source: impl AsFd) -> Result<()> {
        let nothing = epoll::EventData::new_u64(0);
        epoll::add(&self.waiter, source, nothing, epoll::EventFlags::IN).doing("make a doorbell")
    }

    /// A target that stays keeps what has been learnt of it.
    pub fn configure(&mut self, specs: &[Spec]) -> Result<()> {
        if self.door.is_none() && !self.observing {
            let door = Door::open().doing("listen for hooks")?;
            self.wake_for(door.doorbell())?;
            self.door = Some(door);
        }
        self.specs = specs.to_vec();
        self.cgroups.follow(specs.iter().flat_map(|it| &it.cgroups.0));
        self.take_roll();
        Ok(())
    }

    fn take_roll(&mut self) {
        let wanted = self.cgroups.outermost(self.specs.iter().map(|it| &it.cgroups));
        let ids: HashSet<u64> = wanted.iter().map(|it| it.1.id).collect();
        let gone = self.targets.extract_if(.., |id, _| !ids.contains(id));
        for (id, target) in gone {
            self.kernel.vacate(target.slot);
            self.news.push(Event::Gone(TargetId(id)));
        }
        let taken: HashSet<u32> = self.targets.values().map(|it| it.slot).collect();
        let (mut free, mut excess) = ((0..TT_MAX_TARGETS).filter(|it| !taken.contains(it)), 0);
        self.left_out.clear();
        for (spec, cgroup) in wanted {
            let most = self.specs[spec].most;
            if let Some(target) = self.targets.get_mut(&cgroup.id) {
                target.most = most;
            } else if let Some(slot) = free.next() {
                match self.kernel.attach(&cgroup, slot) {
                    Ok(links) => {
                        self.news.push(Event::Target(TargetId(cgroup.id)));
                        self.targets.insert(cgroup.id, Target::new(cgroup, slot, most, links));
                    }
                    Err(_) if cgroup.read("cgroup.type").is_none() => {}
                    Err(cause) => {
                        self.left_out.push(format!("cannot follow /{}: {cause}", cgroup.path))
                    }
                }
            } else {
                excess += 1;
            }
        }
        self.left_out.extend((excess > 0).then(|| {
            format!(
                "{excess} cgroups are left out, since there can be at most {TT_MAX_TARGETS} targets"
            )
        }));
    }

    fn hear(&mut self, tt_call { id, at_ns }: tt_call, now: Time) {
        let Some(target) = self.targets.get_mut(&id) else { return };
        (target.is_called, target.calls) = (true, target.calls + 1);
        // Too late to help, and the call brings back just what it needs.
        target.pending = None;
        self.counters.calls += 1;
        if let Some(Expectation { is_guess, .. }) = target.expectation.take() {
            is_guess.then(|| target.credit.note(true, now));
            target.expected += 1;
            self.counters.expected_calls += 1;
            // The call's own connections are yet to be made.
            if !self.observing {
                self.kernel.expect(target.slot, now + Span::secs(2));
            }
        }
        self.news.push(Event::Called(TargetId(id), Time(at_ns)));
    }

    fn expect(&mut self, id: u64, expectation: Expectation) {
        let Some(target) = self.targets.get_mut(&id) else { return };
        if !self.observing {
            target.pending = Some(Job::Fetch(expectation.until));
            self.kernel.expect(target.slot, expectation.until);
        }
        target.expectation = Some(expectation);
    }

    /// Says when the next ends.
    fn end_expectations(&mut self, now: Time) -> Option<Time> {
        for (id, target) in &mut self.targets {
            // Whoever has asked is waiting to hear that the pages are there.
            let is_fetching = target.is_fetching();
            let is_over = |it: &mut Expectation| it.until <= now && (it.is_guess || !is_fetching);
            let Some(ended) = target.expectation.take_if(is_over) else { continue };
            // A platform may call in ways that BPF does not hear.
            target.is_called |= !ended.is_guess && target.has_used_pages();
            // A target that has been busy throughout has had no new call, and needs its pages.
            if target.is_called {
                continue;
            }
            (target.pending, target.forecast) = ((!self.observing).then_some(Job::Retract), None);
            if ended.is_guess {
                target.credit.note(false, now);
                target.wrong += 1;
                self.counters.wrong_guesses += 1;
                self.news.push(Event::Missed(TargetId(*id)));
            }
        }
        self.targets
            .values()
            .filter_map(|it| Some(it.expectation.as_ref()?.until))
            .filter(|it| now < *it)
            .min()
    }

    /// Warms the targets in or above a cgroup, or with `None` only looks.
    pub fn request(&mut self, cgroup: &Cgroup, within: Option<Span>) -> Result<Progress> {
        if self.cgroups.refresh(now()) {
            self.take_roll();
        }
        let is_near = |it: &Cgroup| cgroup.holds(&it.path) || it.holds(&cgroup.path);
        let ids: Vec<u64> = self
            .targets
            .values()
            .map(|it| &it.cgroup)
            .filter(|it| is_near(it))
            .map(|it| it.id)
            .collect();
        let refusal = match within {
            _ if self.observing => "the daemon only observes, and warms nothing".to_owned(),
            _ if ids.is_empty() => format!("/{} is in no [[warm.target]]", cgroup.path),
            Some(within) if within > LONGEST_WAIT => {
                format!("a call can be expected for at most {LONGEST_WAIT}")
            }
            _ => String::new(),
        };
        if !refusal.is_empty() {
            return Err(Error(refusal));
        }
        for (id, within) in ids.iter().filter_map(|id| Some((*id, within?))) {
            self.expect(id, Expectation { until: now() + within, is_guess: false });
        }
        Ok(Progress::of(ids.iter().map(|id| &self.targets[id])))
    }

    fn refuse(&mut self, id: u64, refusal: Refusal) {
        *self.refused.entry(refusal).or_default() += 1;
        self.news.push(Event::Refused(TargetId(id), refusal));
    }
}

impl Mechanism for Warmer {
    type Subsystem = Warm;
    const DEADLINE: Span = Span::secs(1);
    const NICE: i32 = 0;

    fn doorbell(&self) -> Option<impl AsFd> {
        Some(&self.waiter)
    }

    fn cgroups(&self) -> Option<&Watch> {
        Some(&self.cgroups)
    }

    fn tend(&mut self, began: Time, events: &mut Vec<Event>) -> Time {
        bell::silence(&self.bell);
        if self.cgroups.refresh(began) {
            self.take_roll();
            self.cgroups.rest_after(began);
        }
        self.kernel.calls.take().into_iter().for_each(|call| self.hear(call, began));
        for (path, hook) in self.door.iter().flat_map(Door::admit) {
            let target = self.targets.values_mut().find(|it| it.cgroup.holds(&path));
            target.into_iter().zip([hook]).for_each(|(it, hook)| hooks::add(&mut it.hooks, hook));
        }
        self.finish_jobs(began);
        let ends = self.end_expectations(began);
        if self.tick_at <= began {
            let looking = now();
            for target in self.targets.values_mut() {
                target.look(Time(self.kernel.targets.read(target.slot as usize).heard_ns), began);
            }
            self.tick_at = began + TICK.max((now() - looking) * REST);
        }
        self.start_jobs(began);
        events.append(&mut self.news);
        [ends, self.cgroups.due()].into_iter().flatten().fold(self.tick_at, Time::min)
    }

    fn brief(&mut self, _now: Time, events: &mut Vec<Event>) {
        events.extend(self.targets.keys().map(|id| Event::Target(TargetId(*id))));
    }

    fn submit(&mut self, now: Time, decisions: &[Decision], _events: &mut Vec<Event>) {
        for decision in decisions {
            let &Decision::Expect(TargetId(id), within) = decision else { continue };
            match self.targets.get(&id).map(|it| (it.credit.refusal(within, now), it)) {
                None => self.refuse(id, Refusal::Unknown),
                Some((Some(refusal), _)) => self.refuse(id, refusal),
                Some((None, target)) if target.expectation.is_some() => {}
                Some(_) => {
                    self.counters.guesses += 1;
                    self.expect(id, Expectation { until: now + within, is_guess: true });
                }
            }
        }
    }

    /// With no policy there are no guesses, which is as if it were off.
    fn cover(&mut self, _covering: bool) {}
}
