//! An enclave's standing state: its plan, who may revise it, and what has been decided in it.

use std::collections::{HashMap, VecDeque};
use std::mem::offset_of;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU8, AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use libbpf_rs::MapHandle;
use trimtab_policy::sched::wire::{self, Encoded, KEY_STEP, Membership};
use trimtab_policy::sched::{Cpu, Plan, PlanError, Refusal, TaskId, User};
use trimtab_policy::{CpuId, CpuSet, Span, Time};
use zerocopy::IntoBytes;

use super::Shared;
use crate::abi::*;
use crate::census::find_user;
use trimtab_machinery::lock;

const REMEMBERED: usize = 1024;

/// By name. A name service may be slow, so a policy's revisions do not ask it again.
type KnownUsers = HashMap<String, Option<u32>>;

/// A set of CPUs and cgroups with a policy of its own.
pub struct Enclave {
    pub(super) shared: Arc<Shared>,
    pub(super) index: usize,
    /// If this is a further engine of another enclave, that one's index. Otherwise its own.
    pub(super) head: usize,
    pub(super) cpus: Vec<Cpu>,
    pub(super) set: CpuSet,
    pub(super) ring: Arc<MapHandle>,
    pub(super) state: Mutex<State>,
    pub(super) settled: Condvar,
}

/// The fate of one transaction.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Verdict {
    /// When the host heard of it.
    pub at: Time,
    /// The task.
    pub task: TaskId,
    /// The CPU.
    pub cpu: CpuId,
    /// `None` if it was carried out.
    pub refusal: Option<Refusal>,
}

/// The session that decides here.
pub(super) struct Owner {
    pub id: u32,
    pub doorbell: Arc<OwnedFd>,
    pub thread: Option<rustix::process::Pid>,
    /// When its policy was handed the events that it has yet to answer.
    pub deciding: Option<Time>,
    pub demoted: bool,
    /// How its first step ended.
    pub started: Option<Result<(), String>>,
}

#[derive(Default)]
pub(super) struct State {
    pub owner: Option<Owner>,
    pub policy: String,
    /// The last plan that a policy committed, and when its classes' members last changed.
    pub plan: Option<(Plan, Time)>,
    pub epoch: u32,
    slot: u32,
    bank: u32,
    pub revision: u64,
    pub watch: bool,
    /// Why the policy was last lost.
    pub lapse: Option<String>,
    pub briefings: u64,
    pub refused: [u64; Refusal::ALL.len()],
    pub plans_refused: u64,
    pub verdicts: VecDeque<Verdict>,
    users: KnownUsers,
    /// By index, what BPF had counted before the present classes came.
    pub baseline: Vec<tt_class_stats>,
    /// The tracepoints that the plan needs.
    pub hooks: u32,
}

impl State {
    pub fn remember(&mut self, verdict: Verdict) {
        if self.verdicts.len() == REMEMBERED {
            self.verdicts.pop_front();
        }
        self.verdicts.push_back(verdict);
        if let Some(refusal) = verdict.refusal {
            probe::probe!(trimtab, refused, refusal as u32, verdict.task.0, verdict.cpu.0);
            self.refused[refusal as usize] += 1;
        }
    }
}

impl Enclave {
    fn encode(&self, policy: &str, plan: &Plan, users: &mut KnownUsers) -> Encoded {
        let find = |user: &User| *users.entry(user.to_string()).or_insert_with(|| find_user(user));
        let mut encoded = wire::encode_plan(plan, &self.set, &self.shared.topology.online(), find);
        wire::copy_text(policy, encoded.plan.policy.as_mut_bytes());
        encoded
    }

    /// The id that its policy's plans have for a user, if one has named it.
    pub fn user_id(&self, user: &User) -> Option<Option<u32>> {
        lock(&self.state).users.get(&user.to_string()).copied()
    }

    pub(super) fn flag(&self, offset: usize) -> &AtomicU32 {
        self.shared.kernel.enclaves.word(self.index, offset)
    }

    /// Whether the built-in plan is in force.
    pub fn is_fallback(&self) -> bool {
        self.shared.kernel.slot(self.index) == TT_FALLBACK_SLOT
    }

    fn next_key_base(&self) -> u64 {
        self.shared.key_base.fetch_add(KEY_STEP, SeqCst)
    }

    /// Writes the built-in plan for the enclave's CPUs and puts it in force.
    pub(super) fn install_fallback(&self) -> std::io::Result<()> {
        let mut plan = self.encode("fallback", &Plan::built_in(), &mut KnownUsers::new());
        plan.plan.key_base = self.next_key_base();
        self.flag(offset_of!(tt_enclave, briefing)).store(0, SeqCst);
        self.shared.kernel.commit(self.index, TT_FALLBACK_SLOT, &plan, None)
    }

    /// Does what BPF's watchdog does, for a policy that the host knows to be lost.
    pub(super) fn fall_back(&self) {
        if self.flag(offset_of!(tt_enclave, slot)).swap(TT_FALLBACK_SLOT, SeqCst)
            != TT_FALLBACK_SLOT
        {
            self.shared
                .kernel
                .enclaves
                .word::<std::sync::atomic::AtomicU64>(self.index, offset_of!(tt_enclave, fallbacks))
                .fetch_add(1, SeqCst);
            self.shared.kernel.new_generation();
            self.shared.kernel.regroup();
            self.shared.kernel.kick(&self.set);
        }
    }

    /// Checks a plan and puts it in force. Returns whether tasks may now wait for transactions
    /// without the policy having heard of them.
    pub(super) fn commit(
        &self,
        state: &mut State,
        plan: &Plan,
        first: bool,
        now: Time,
    ) -> Result<bool, PlanError> {
        plan.check(&self.set)?;
        let (kernel, old) = (&self.shared.kernel, state.plan.as_ref());
        let failed = |error: &dyn std::fmt::Display| PlanError::Kernel(error.to_string());
        let reordered = first || old.is_none_or(|(old, _)| wire::reorders(old, plan));
        let membership = Membership::of(plan);
        let regrouped = old.is_none_or(|(old, _)| Membership::of(old) != membership);

        if first || state.users.len() > REMEMBERED {
            state.users.clear();
        }
        let mut whole = self.encode(&state.policy, plan, &mut state.users);
        let encoded = &mut whole.plan;
        encoded.revision = state.revision + 1;
        encoded.epoch = if first { self.shared.next_id() } else { state.epoch };
        encoded.rule_bank = state.bank ^ u32::from(regrouped);
        encoded.watch |= u8::from(state.watch);
        encoded.lease_ns =
            plan.feedback.map_or(0, |interval| (interval + self.shared.deadline()).0);
        encoded.key_base = if reordered { self.next_key_base() } else { self.in_force().key_base };
        if regrouped {
            let mut rules = lock(&self.shared.rules);
            rules.set_bank(self.head, encoded.rule_bank, membership);
            rules.install(kernel).map_err(|error| failed(&error))?;
        }
        let unheard = reordered && plan.engine_class().is_some();
        if unheard {
            self.flag(offset_of!(tt_enclave, briefing)).store(1, SeqCst);
        }
        // A revision must not undo a fallback that happened while the policy was thinking.
        let slot = state.slot ^ 1;
        kernel
            .commit(self.index, slot, &whole, (!first).then_some(state.slot))
            .map_err(|error| failed(&error))?;
        // Otherwise a task of a class that is starved would wait on in it.
        if old.is_none_or(|(old, _)| wire::regroups(old, plan)) || (first && plan.classes.len() > 1)
        {
            kernel.regroup();
        }
        if reordered {
            kernel.set_key_base(self.index, TT_FALLBACK_SLOT, self.next_key_base());
        }

        let moved =
            old.filter(|_| !reordered).map(|(old, _)| wire::moved_cpus(old, plan, &self.set));
        kernel.kick(&moved.unwrap_or(self.set));
        let since = old.filter(|_| !regrouped && !first).map_or(now, |(_, since)| *since);
        let names = |plan: &Plan| plan.classes.iter().map(|it| it.name.clone()).collect::<Vec<_>>();
        if first || old.is_none_or(|(old, _)| names(old) != names(plan)) {
            state.baseline = super::stats::totals(self, plan.classes.len(), true);
        }
        state.plan = Some((plan.clone(), since));
        let encoded = &whole.plan;
        state.hooks = encoded.hooks.into();
        (state.slot, state.bank, state.epoch, state.revision) =
            (slot, encoded.rule_bank, encoded.epoch, encoded.revision);
        Ok(unheard)
    }

    pub(super) fn in_force(&self) -> tt_plan {
        let kernel = &self.shared.kernel;
        kernel.plans.read(super::Kernel::plan_index(self.index, kernel.slot(self.index)))
    }

    /// Ends the task events that a session was opened with, unless its plan asks for them.
    pub fn stop_watching(&self) {
        let mut state = lock(&self.state);
        state.watch = false;
        let wanted = state.plan.as_ref().is_some_and(|(plan, _)| plan.watch);
        let plan = super::Kernel::plan_index(self.index, state.slot);
        self.shared
            .kernel
            .plans
            .word::<AtomicU8>(plan, offset_of!(tt_plan, watch))
            .store(wanted.into(), SeqCst);
        self.shared.kernel.new_generation();
    }

    /// Waits until the newest session's first plan is in force.
    pub fn await_start(&self, limit: Span) -> trimtab_machinery::Result<()> {
        let waiting =
            |state: &mut State| state.owner.as_ref().is_some_and(|owner| owner.started.is_none());
        let (state, _) = self
            .settled
            .wait_timeout_while(lock(&self.state), Duration::from(limit), waiting)
            .unwrap_or_else(|poisoned| poisoned.into_inner());
        let started = state.owner.as_ref().and_then(|owner| owner.started.clone());
        started
            .unwrap_or_else(|| Err(format!("the policy made no plan within {limit}")))
            .map_err(trimtab_machinery::Error)
    }

    /// Closes the present session and hands the enclave to another, or to none.
    pub(super) fn hand_over(&self, state: &mut State, owner: Option<Owner>) {
        let Some(mut old) = std::mem::replace(&mut state.owner, owner) else { return };
        trimtab_machinery::bell::ring(&old.doorbell);
        if old.deciding.is_some() {
            self.demote(&mut old, true);
        }
    }

    /// A thread cannot be killed. One whose policy hangs at least loses its privileges.
    pub(super) fn demote(&self, owner: &mut Owner, demoted: bool) {
        owner.demoted = demoted;
        if let Some(thread) = owner.thread {
            let _ =
                rustix::process::setpriority_process(Some(thread), if demoted { 19 } else { 0 });
            let _ = self.shared.kernel.enlist(thread.as_raw_pid() as u32, !demoted);
        }
    }

    /// Whether its policy has finished a step, with a plan that asks for no events.
    pub(crate) fn is_silent(&self) -> bool {
        let state = lock(&self.state);
        let asks = |plan: &Plan| {
            plan.watch || plan.threads || plan.feedback.is_some() || plan.engine_class().is_some()
        };
        let rests = |owner: &Owner| owner.started.is_some() && owner.deciding.is_none();
        !(state.watch || self.is_fallback())
            && state.owner.as_ref().is_some_and(rests)
            && state.plan.as_ref().is_some_and(|(plan, _)| !asks(plan))
    }

    /// If the policy has been in one step for longer than the limit, gives up on it and says so once.
    pub fn abandon_if_hung(&self, limit: Span) -> bool {
        let mut state = lock(&self.state);
        let hung = |owner: &&mut Owner| {
            !owner.demoted
                && owner.deciding.is_some_and(|since| trimtab_machinery::now() - since > limit)
        };
        let Some(owner) = state.owner.as_mut().filter(hung) else { return false };
        self.demote(owner, true);
        self.fall_back();
        state.lapse = Some(format!("the policy has been in one step for over {limit}"));
        true
    }

    /// Lets a policy's own process run first, as the daemon's threads do.
    pub fn enlist(&self, pid: u32) {
        if let Err(error) = self.shared.kernel.enlist(pid, true) {
            tracing::debug!("cannot favour process {pid}: {error}");
        }
    }

    /// Ends that, for a thread that may hang.
    pub(crate) fn discharge(&self, pid: u32) {
        // It fails only if the thread has gone.
        let _ = self.shared.kernel.enlist(pid, false);
    }

    /// The enclave's online CPUs.
    pub fn cpus(&self) -> &[Cpu] {
        &self.cpus
    }
}
