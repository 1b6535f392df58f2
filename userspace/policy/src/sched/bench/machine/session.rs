//! What the daemon does between a policy and BPF, for a machine: briefing, plans, stages and feedback.

use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::link::words;
use super::{Decide, LONGEST, Machine, ORIGIN};
use crate::sched::wire::abi::{TT_FALLBACK_SLOT, tt_class_stats, tt_rule};
use crate::sched::wire::{self, Decoder, Membership};
use crate::sched::{Cpu, Decision, Event, Plan, PlanError, Refusal, Sched, Txn, When};
use crate::{CpuId, CpuSet, Decisions, Span, Time};

const EPOCH: u32 = 1;
/// The least time between two steps that the policy has asked for.
const LEAST_PAUSE: Span = Span::micros(5);
/// In the reply to `run`: why it stopped, and how many numbers come before the stages.
const TO_DECIDE: u64 = 1;
const FLAGGED: u64 = 2;
const HEAD: usize = 4;

pub struct Session {
    policy: Decide,
    pub plan: Plan,
    pub fell_back: Option<Time>,
    membership: Membership,
    decoder: Decoder,
    deadline: Span,
    revision: u64,
    key_base: u64,
    events: Vec<Event>,
    /// By CPU, how many transactions wait on its two stages.
    staged: Vec<u64>,
    asked: Option<Time>,
    stepped: Time,
    feedback: Option<(Time, Vec<tt_class_stats>)>,
}

impl Session {
    pub fn new(policy: Decide, cpus: CpuSet, deadline: Span) -> Self {
        Self {
            policy,
            plan: Plan::new([]),
            fell_back: None,
            membership: Membership::default(),
            decoder: Decoder::new(cpus),
            deadline,
            revision: 0,
            key_base: 0,
            events: Vec::new(),
            staged: Vec::new(),
            asked: None,
            stepped: Time(0),
            feedback: None,
        }
    }

    fn feedback_due(&self) -> Option<Time> {
        Some(self.feedback.as_ref()?.0 + self.plan.feedback?)
    }

    /// When the next step must come, whether or not BPF calls for one.
    fn due(&self) -> Option<Time> {
        let watch = self.plan.watch.then_some(self.stepped + wire::WATCH_INTERVAL);
        let replies = (!self.events.is_empty()).then_some(self.stepped);
        let due = [self.asked, self.feedback_due(), watch, replies].into_iter().flatten().min();
        due.filter(|_| self.fell_back.is_none()).map(|due| due.max(self.stepped + LEAST_PAUSE))
    }
}

fn stage_of(txn: &Txn) -> usize {
    2 * txn.cpu.0 as usize + usize::from(txn.when == When::Now)
}

impl Machine {
    pub(super) fn send_rule(&self, id: u64) {
        let (membership, mut rule) = (&self.session.membership, tt_rule::new_zeroed());
        let path = &self.cgroups[id as usize - 1].0;
        membership.fill(&mut rule, 0, path, |path| self.ids.get(path).copied());
        if membership.patterns().next().is_some() || self.session.revision > 1 {
            self.tell("rule", [id].into_iter().chain(words(&rule)));
        }
    }

    fn send_plan(&mut self, slot: u64, plan: &Plan, key_base: u64) {
        let cpus = self.cpus;
        let mut it =
            wire::encode_plan(plan, &cpus, &cpus, |user| Some(self.user(&user.to_string())));
        (it.plan.epoch, it.plan.revision, it.plan.key_base) =
            (EPOCH, self.session.revision, key_base);
        it.plan.lease_ns = plan.feedback.map_or(0, |interval| (interval + self.session.deadline).0);
        self.tell("plan", [slot].into_iter().chain(words(&it.plan)).chain(words(&*it.matches)));
    }

    fn commit(&mut self, plan: Plan) -> Result<(), PlanError> {
        plan.check(&self.cpus)?;
        let (session, membership) = (&mut self.session, Membership::of(&plan));
        let reordered = wire::reorders(&session.plan, &plan);
        let moved =
            if reordered { self.cpus } else { wire::moved_cpus(&session.plan, &plan, &self.cpus) };
        session.revision += 1;
        if std::mem::replace(&mut session.membership, membership) != session.membership {
            (1..=self.cgroups.len() as u64).for_each(|id| self.send_rule(id));
        }
        if reordered {
            let base = self.session.key_base.wrapping_add(2 * wire::KEY_STEP);
            self.session.key_base = base;
            self.send_plan(
                TT_FALLBACK_SLOT.into(),
                &Plan::built_in(),
                base.wrapping_add(wire::KEY_STEP),
            );
        }
        self.send_plan(self.session.revision % 2, &plan, self.session.key_base);
        if wire::regroups(&self.session.plan, &plan) {
            self.tell("regroup", []);
        }
        if reordered && plan.engine_class().is_some() && self.tasks > 0 {
            self.tell("list", []);
        }
        self.tell("kick", moved.words());
        self.session.plan = plan;
        Ok(())
    }

    fn stage(&mut self, group: &[Txn]) {
        let validate = |txn: &Txn| {
            let txn: Vec<u64> = words(&wire::encode_txn(txn, EPOCH)).collect();
            let outcome = self.ask("validate", &txn, 1);
            outcome.map_or(Some(Refusal::Stale), |outcome| wire::refusal(outcome[0] as _))
        };
        let staged = |txn: &Txn| self.session.staged[stage_of(txn)] as usize;
        let refused = wire::judge(group, (&self.session.plan, &self.cpus), staged, validate);
        for (index, txn) in group.iter().enumerate() {
            if let Some((culprit, refusal)) = refused {
                let refusal = if index == culprit { refusal } else { Refusal::Group };
                self.session.events.push(Event::Refused(txn.ticket, txn.cpu, refusal));
            } else {
                let (now, encoded) = (txn.when == When::Now, wire::encode_txn(txn, EPOCH));
                self.tell("stage", [now.into()].into_iter().chain(words(&encoded)));
                self.session.staged[stage_of(txn)] += 1;
            }
        }
    }

    fn totals(&self) -> Result<Vec<tt_class_stats>, String> {
        let reply = self.ask("classes", &[self.session.plan.classes.len() as u64], 1)?;
        let each = reply.as_bytes().chunks(size_of::<tt_class_stats>());
        Ok(each.filter_map(|bytes| FromBytes::read_from_bytes(bytes).ok()).collect())
    }

    /// Fails if the policy does, or if the daemon would refuse its plan.
    fn step(&mut self) -> Result<(), String> {
        let (events, mut out) =
            (std::mem::take(&mut self.session.events), Decisions::<Sched>::default());
        (self.session.policy)(self.now, &events, &mut out)?;
        self.session.asked = out.wake();
        let (decisions, mut group) = (out.items(), Vec::new());
        for (index, decision) in decisions.iter().enumerate() {
            match decision {
                Decision::Plan(plan) => {
                    self.commit((**plan).clone()).map_err(|it| it.to_string())?
                }
                Decision::Run(txn) => group.push(*txn),
            }
            let goes_on = matches!(decisions.get(index + 1), Some(Decision::Run(_)));
            if group.last().is_some_and(|txn| !txn.linked || !goes_on) {
                self.stage(&std::mem::take(&mut group));
            }
        }
        let Session { plan, feedback, .. } = &mut self.session;
        feedback
            .take_if(|(_, before)| plan.feedback.is_none() || before.len() != plan.classes.len());
        if feedback.is_none() && plan.feedback.is_some() {
            self.session.feedback = Some((self.now, self.totals()?));
        }
        Ok(())
    }

    pub(super) fn brief(&mut self, cpus: Vec<Cpu>) -> Result<(), String> {
        self.session.staged = vec![0; 2 * self.limit()];
        self.session.events.push(Event::Start(cpus));
        self.step()?;
        if self.session.plan.classes.is_empty() {
            return Err(PlanError::Missing.to_string());
        }
        self.run(Time(0)).map(drop)
    }

    /// Takes in the stages and the ring, from a reply to `run`.
    fn hear(&mut self, reply: &[u64]) -> Result<(), String> {
        let cut = || "the bench's machine sent a damaged ring".to_owned();
        let (staged, mut ring) =
            reply[HEAD..].split_at_checked(2 * self.limit()).ok_or_else(cut)?;
        let (replies, session) = (std::mem::take(&mut self.session.events), &mut self.session);
        session.staged.copy_from_slice(staged);
        while let Some((size, rest)) = ring.split_first() {
            let (record, rest) = rest.split_at_checked(*size as usize / 8).ok_or_else(cut)?;
            let mut event = session.decoder.decode(record.as_bytes());
            if let Some(Event::Thread(it)) = &mut event {
                it.cgroup_path = self.cgroups.get(it.cgroup.0 as usize - 1).map(|it| it.0.clone());
            }
            session.events.extend(event);
            ring = rest;
        }
        session.events.extend(replies);
        // The CPU of the engine's thread is free as soon as that sleeps.
        let here =
            (reply[3] as usize).checked_sub(1).filter(|cpu| staged[2 * cpu..][..2] == [0, 0]);
        if session.plan.engine_class().is_some() && !session.events.is_empty() {
            session.events.extend(here.map(|cpu| Event::Idle(CpuId(cpu as u32))));
        }
        if session.feedback_due().is_some_and(|due| due <= self.now) {
            let (totals, session) = (self.totals()?, &mut self.session);
            let (since, before) =
                session.feedback.replace((self.now, totals.clone())).expect("it is due");
            let load = |(now, before)| wire::load_since(now, before, session.plan.percentiles);
            let loads = totals.iter().zip(&before).map(load).collect();
            session.events.push(Event::Load(self.now - since, loads));
        }
        Ok(())
    }

    /// Advances the clock to a time. Returns true if a task's script has ended the run sooner.
    pub fn run(&mut self, end: Time) -> Result<bool, String> {
        loop {
            let on_clock = |time: Time| time.0.min(LONGEST) + ORIGIN;
            let due = self.session.due().map_or(u64::MAX, on_clock);
            let reply = self.ask("run", &[on_clock(end), due], HEAD)?;
            self.now = Time(reply[0].saturating_sub(ORIGIN));
            if reply[2] != 0 {
                self.session.fell_back.get_or_insert(self.now);
            }
            if reply[1] & TO_DECIDE != 0 && self.session.fell_back.is_none() {
                self.hear(&reply)?;
                self.session.stepped = self.now;
                if !self.session.events.is_empty()
                    || self.session.asked.is_some_and(|it| it <= self.now)
                {
                    self.step()?;
                }
            }
            if reply[1] != TO_DECIDE {
                return Ok(reply[1] & FLAGGED != 0);
            }
        }
    }
}
