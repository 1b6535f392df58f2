//! The host's end of one engine's link to one enclave.
//!
//! It briefs the engine, relays events and decisions, and after a fallback decides when the engine
//! may return. The enclave's lock is never held while a policy runs, so one that hangs blocks nothing.

use std::mem::offset_of;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{Arc, MutexGuard};

use trimtab_link::{Closed, Link, Step};
use trimtab_policy::sched::{Decision, Event, PlanError, Sched, Txn, wire};
use trimtab_policy::{CpuId, Decisions, Span, Time};

use super::enclave::{Enclave, Owner, State, Verdict};
use super::inbox::Inbox;
use super::stage::{self, Stager};
use super::stats;
use crate::abi::*;
use trimtab_machinery::{Backoff, Result, lock, now};

/// A policy that asks to run again at once still lets others run, though its thread is favoured.
const LEAST_PAUSE: Span = Span::micros(20);
/// How long after a transaction an engine that has a CPU to itself looks out for the next event.
const POLL_LIMIT: Span = Span::micros(30);
/// A plan is dear to put in force, so a step's further ones are refused unread.
const PLANS_PER_STEP: u32 = 8;

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// A briefing begins at this time.
    Resting(Time),
    /// The policy has heard the start, and owes its first plan.
    Starting,
    /// The policy has yet to hear of the waiting tasks.
    Listing,
    /// It has heard. BPF runs them until it answers, since its own process may be one of them.
    Listed,
    Running,
}

/// See [`Enclave::open`].
pub struct Session {
    enclave: Arc<Enclave>,
    id: u32,
    inbox: Inbox,
    phase: Phase,
    backoff: Backoff,
    /// When the last step began.
    stepped: Time,
    /// When the next must, whether or not anything happens.
    wake: Option<Time>,
    watching: bool,
    /// When the policy last made a transaction.
    transacted: Time,
    feedback: Option<(Time, Vec<tt_class_stats>)>,
    /// The host's own refusals, for the next step.
    replies: Vec<Event>,
    group: Vec<Txn>,
}

impl Enclave {
    /// Gives the enclave to a new engine and closes the old one's link. The plan in force stays
    /// until the new policy answers with its own. With `watch`, it hears of every task.
    pub fn open(self: &Arc<Self>, policy: &str, watch: bool) -> Result<Session> {
        let (id, inbox) = (self.shared.next_id(), Inbox::new(self)?);
        let owner = Owner {
            id,
            doorbell: Arc::clone(&inbox.doorbell),
            thread: None,
            deciding: None,
            demoted: false,
            started: None,
        };
        let mut state = lock(&self.state);
        self.hand_over(&mut state, Some(owner));
        // Nobody decides until then, and the new policy's own process may be among those that wait.
        if state.plan.as_ref().is_some_and(|(plan, _)| plan.engine_class().is_some()) {
            self.flag(offset_of!(tt_enclave, briefing)).store(1, SeqCst);
            self.shared.kernel.kick(&self.set);
        }
        (state.policy, state.watch, state.lapse) = (policy.to_owned(), watch, None);
        Ok(Session {
            enclave: Arc::clone(self),
            id,
            inbox,
            phase: Phase::Resting(Time(0)),
            backoff: Backoff::new(Span::millis(100), Span::secs(30)),
            stepped: Time(0),
            wake: None,
            watching: false,
            transacted: Time(0),
            feedback: None,
            replies: Vec::new(),
            group: Vec::new(),
        })
    }
}

impl Session {
    fn enter<'a>(
        &self,
        enclave: &'a Enclave,
        deciding: Option<Time>,
    ) -> std::result::Result<MutexGuard<'a, State>, Closed> {
        let mut state = lock(&enclave.state);
        let owner = state.owner.as_mut().filter(|owner| owner.id == self.id).ok_or(Closed)?;
        owner.deciding = deciding;
        owner.thread.get_or_insert_with(rustix::thread::gettid);
        if owner.demoted {
            enclave.demote(owner, false);
        }
        Ok(state)
    }

    fn report_start(&self, state: &mut State, result: std::result::Result<(), String>) {
        if let Some(owner) = &mut state.owner {
            owner.started.get_or_insert(result);
            self.enclave.settled.notify_all();
        }
    }

    /// Leaves the enclave to the built-in plan, for longer each time that this keeps happening.
    fn rest(&mut self, state: &mut State, cause: String, now: Time) {
        self.enclave.fall_back();
        let pause = self.backoff.next(now);
        tracing::warn!(
            "{}: {}; the built-in plan runs, and the policy starts afresh in {pause}",
            state.policy,
            cause.escape_debug()
        );
        self.report_start(state, Err(cause.clone()));
        state.lapse = Some(cause);
        self.phase = Phase::Resting(now + pause);
    }

    fn begin_briefing(&mut self, state: &mut State, events: &mut Vec<Event>, now: Time) -> Step {
        self.inbox.read(&self.enclave, events);
        events.clear();
        events.push(Event::Start(self.enclave.cpus.clone()));
        self.enclave.flag(offset_of!(tt_enclave, overflowed)).store(0, SeqCst);
        self.replies.clear();
        (self.phase, self.feedback) = (Phase::Starting, None);
        state.briefings += 1;
        Step { now, briefing: Some(now.0) }
    }

    /// Whether waiting awake, which is quicker than being woken, keeps no task from a CPU.
    fn may_poll(&self, now: Time) -> bool {
        let enclave = &*self.enclave;
        now - self.transacted < POLL_LIMIT && {
            let here = CpuId(rustix::thread::sched_getcpu() as u32);
            let spare = |cpu| cpu != here && enclave.shared.kernel.is_idle(cpu);
            stage::is_empty(enclave, here) && enclave.set.iter().any(spare)
        }
    }

    fn collect(&mut self, state: &mut State, events: &mut Vec<Event>, now: Time) {
        let enclave = &*self.enclave;
        self.inbox.read(enclave, events);
        for event in &*events {
            let (ticket, cpu, refusal) = match *event {
                Event::Committed(ticket, cpu) => (ticket, cpu, None),
                Event::Refused(ticket, cpu, refusal) => (ticket, cpu, Some(refusal)),
                _ => continue,
            };
            state.remember(Verdict { at: now, task: ticket.task, cpu, refusal });
        }
        events.append(&mut self.replies);
        let Some((plan, _)) = &state.plan else { return };

        // The CPU that we run on is free as soon as we sleep, and saying so saves it a round trip.
        if plan.engine_class().is_some() && !events.is_empty() && !self.may_poll(now) {
            let here = CpuId(rustix::thread::sched_getcpu() as u32);
            if enclave.set.contains(here) && stage::is_empty(enclave, here) {
                events.push(Event::Idle(here));
            }
        }
        if let Some((since, before)) = &mut self.feedback
            && plan.feedback.is_some_and(|interval| now - *since >= interval)
        {
            let totals = stats::totals(enclave, plan.classes.len(), plan.percentiles);
            // A plan that has only just asked for percentiles has no histogram to start from.
            let load = |(now, before): (_, &tt_class_stats)| {
                let counted = before.dispatches == 0 || before.waits.iter().any(|it| *it > 0);
                wire::load_since(now, before, plan.percentiles && counted)
            };
            events.push(Event::Load(now - *since, totals.iter().zip(&*before).map(load).collect()));
            (*since, *before) = (now, totals);
        }
    }

    fn lapse(&self) -> Option<String> {
        let deadline = self.enclave.shared.deadline();
        self.enclave.is_fallback().then(|| {
            match self.enclave.flag(offset_of!(tt_enclave, lapse)).load(SeqCst) {
                TT_LAPSE_LEASE => format!("the engine was over {deadline} late for its feedback"),
                _ => format!("the engine owed a decision for {deadline}"),
            }
        })
    }

    fn submit(
        &mut self,
        state: &mut State,
        decisions: &[Decision],
        now: Time,
    ) -> std::result::Result<(), PlanError> {
        let enclave = &*self.enclave;
        let (mut kicks, mut plans) = (None, 0..PLANS_PER_STEP);
        for (index, decision) in decisions.iter().enumerate() {
            let first = self.phase == Phase::Starting;
            match decision {
                Decision::Plan(_) if plans.next().is_none() => state.plans_refused += 1,
                Decision::Plan(plan) => match enclave.commit(state, plan, first, now) {
                    Ok(unheard) if unheard => self.phase = Phase::Listing,
                    Ok(_) if first => self.phase = Phase::Running,
                    Ok(_) => {}
                    Err(error) => {
                        state.plans_refused += 1;
                        if first {
                            return Err(error);
                        }
                        self.replies.push(Event::PlanRefused(Box::new(error)));
                    }
                },
                Decision::Run(txn) => {
                    self.group.push(*txn);
                    self.transacted = now;
                    if txn.linked && matches!(decisions.get(index + 1), Some(Decision::Run(_))) {
                        continue;
                    }
                    let (plan, _) =
                        state.plan.as_ref().filter(|_| !first).ok_or(PlanError::Missing)?;
                    let earlier = self.replies.len();
                    let refuse = |txn: &Txn, refusal| {
                        self.replies.push(Event::Refused(txn.ticket, txn.cpu, refusal))
                    };
                    Stager::new(enclave, plan, state.epoch, &mut kicks).submit(&self.group, refuse);
                    self.group.clear();
                    for reply in &self.replies[earlier..] {
                        if let Event::Refused(ticket, cpu, refusal) = *reply {
                            state.remember(Verdict {
                                at: now,
                                task: ticket.task,
                                cpu,
                                refusal: Some(refusal),
                            });
                        }
                    }
                }
                _ => {}
            }
        }
        if self.phase == Phase::Listed {
            enclave.flag(offset_of!(tt_enclave, briefing)).store(0, SeqCst);
            (self.phase, kicks) = (Phase::Running, Some(enclave.set));
        }
        if let Some(cpus) = kicks {
            enclave.shared.kernel.kick(&cpus);
        }
        if self.phase == Phase::Starting { Err(PlanError::Missing) } else { Ok(()) }
    }

    /// Works out when the next step is due.
    fn schedule(&mut self, state: &State, asked: Option<Time>, now: Time) {
        let Some((plan, _)) = &state.plan else { return };
        self.watching = plan.watch || state.watch;
        self.feedback
            .take_if(|(_, before)| plan.feedback.is_none() || before.len() != plan.classes.len());
        let feedback = plan.feedback.map(|interval| {
            self.feedback
                .get_or_insert_with(|| {
                    (now, stats::totals(&self.enclave, plan.classes.len(), plan.percentiles))
                })
                .0
                + interval
        });
        let replies = (!self.replies.is_empty()).then_some(now);
        self.wake = [asked, feedback, replies].into_iter().flatten().min();
    }
}

impl Link<Sched> for Session {
    fn receive(&mut self, events: &mut Vec<Event>) -> std::result::Result<Step, Closed> {
        let enclave = Arc::clone(&self.enclave);
        loop {
            let until = match self.phase {
                Phase::Resting(until) => Some(until),
                Phase::Starting | Phase::Listing => Some(Time(0)),
                Phase::Listed | Phase::Running if self.watching => {
                    Some(self.wake.unwrap_or(Time(u64::MAX)).min(now() + wire::WATCH_INTERVAL))
                }
                Phase::Listed | Phase::Running => self.wake,
            };
            let polled =
                self.may_poll(self.stepped) && self.inbox.poll(&enclave, || self.may_poll(now()));
            if !polled
                && !matches!(self.phase, Phase::Starting | Phase::Listing | Phase::Resting(Time(0)))
            {
                self.inbox.wait(&enclave, until.map(|until| (until - now()).max(LEAST_PAUSE)));
            }

            let now = now();
            let mut state = self.enter(&enclave, Some(now))?;
            self.stepped = now;
            match self.phase {
                Phase::Resting(until) if now < until => {
                    self.inbox.read(&enclave, events);
                    events.clear();
                }
                Phase::Resting(_) | Phase::Starting => {
                    return Ok(self.begin_briefing(&mut state, events, now));
                }
                _ if enclave.is_fallback() => {
                    self.rest(&mut state, self.lapse().unwrap_or_default(), now)
                }
                Phase::Listing => match self.inbox.brief(&enclave, events) {
                    Ok(()) => {
                        self.phase = Phase::Listed;
                        return Ok(Step { now, briefing: None });
                    }
                    Err(error) => self.rest(&mut state, error.to_string(), now),
                },
                Phase::Running
                    if enclave.flag(offset_of!(tt_enclave, overflowed)).load(Relaxed) != 0 =>
                {
                    tracing::debug!("{}: the event ring overflowed; briefing afresh", state.policy);
                    return Ok(self.begin_briefing(&mut state, events, now));
                }
                Phase::Listed | Phase::Running => {
                    self.collect(&mut state, events, now);
                    if !events.is_empty() || self.wake.is_some_and(|wake| wake <= now) {
                        return Ok(Step { now, briefing: None });
                    }
                }
            }
            if let Some(owner) = &mut state.owner {
                owner.deciding = None;
            }
        }
    }

    fn send(&mut self, decisions: &Decisions<Sched>) -> std::result::Result<(), Closed> {
        let enclave = Arc::clone(&self.enclave);
        let mut state = self.enter(&enclave, None)?;
        let starting = self.phase == Phase::Starting;
        if !starting && let Some(cause) = self.lapse() {
            self.rest(&mut state, cause, now());
            return Ok(());
        }
        match self.submit(&mut state, decisions.items(), self.stepped) {
            Ok(()) => {
                enclave
                    .shared
                    .kernel
                    .enclaves
                    .word::<AtomicU64>(enclave.index, offset_of!(tt_enclave, heartbeat))
                    .fetch_add(1, Relaxed);
                self.schedule(&state, decisions.wake(), self.stepped);
                if starting {
                    self.report_start(&mut state, Ok(()));
                }
            }
            Err(error) => {
                self.group.clear();
                self.rest(&mut state, error.to_string(), now());
            }
        }
        Ok(())
    }

    fn fail(&mut self, cause: &str) -> std::result::Result<(), Closed> {
        let enclave = Arc::clone(&self.enclave);
        let mut state = self.enter(&enclave, None)?;
        self.rest(&mut state, cause.to_owned(), now());
        Ok(())
    }
}
