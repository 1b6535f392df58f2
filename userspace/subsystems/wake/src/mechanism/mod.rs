//! The wake mechanism: follows completions, has the scheduler boost the threads that they wake,
//! moves interrupts, and tells the shim where to poll.

mod irqs;
mod kernel;
mod modules;
mod notice;
mod stats;

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};

use trimtab_policy::wake::{Activity, Decision, Event, Irq, Plan, QueueId, Refusal, Source, Wake};
use trimtab_policy::{CpuId, CpuSet, Span, Subsystem, Time};
use zerocopy::IntoBytes;

use irqs::Interrupts;
pub(crate) use irqs::interrupts_named;
use kernel::Kernel;
use modules::Modules;
use notice::Notice;
pub(crate) use notice::withdraw as withdraw_notice;
pub use stats::{Counters, IrqStats, QueueStats, WakeStats};

use crate::abi::*;
use trimtab_machinery::cgroups::{Cgroup, Watch};
use trimtab_machinery::journal::Custody;
use trimtab_machinery::station::Mechanism;
use trimtab_machinery::{Doing, Result};

const TICK: Span = Span::millis(100);
const CHORES: Span = Span::secs(1);
/// How long a quiet queue stays in the status.
const MEMORY: Span = Span::secs(60);

struct Queue {
    stats: QueueStats,
    cgroup: u64,
    active_at: Time,
}

/// See the module.
pub struct Waker {
    kernel: Kernel,
    modules: Modules,
    custody: Custody,
    cgroups: Watch,
    named: Vec<String>,
    plan: Plan,
    /// The plan is an earlier policy's, and goes unless the new one's first step has one.
    inherited: bool,
    notice: Option<Notice>,
    online: CpuSet,
    irqs: Interrupts,
    queues: BTreeMap<u64, Queue>,
    steerings: u64,
    refused: BTreeMap<Refusal, u64>,
    /// How many of the plan's cgroups BPF had no room for.
    unruled: usize,
    tick_at: Time,
    chores_at: Time,
}

fn cpus(which: &str) -> CpuSet {
    let list = std::fs::read_to_string(format!("/sys/devices/system/cpu/{which}"));
    list.unwrap_or_default().parse().unwrap_or_default()
}

fn source_of(queue: u64) -> Source {
    match (queue >> 56) as tt_source {
        TT_SOURCE_KERNEL => Source::Kernel,
        TT_SOURCE_IRQ => Source::Irq,
        TT_SOURCE_HANDOFF => Source::Handoff,
        _ => Source::User,
    }
}

impl Waker {
    /// Loads the BPF program and opens the journal. Nobody is favoured until there is a plan.
    pub fn open(observe: bool) -> Result<Self> {
        let kernel = Kernel::load()?;
        Ok(Self {
            modules: Modules::present(&kernel),
            custody: Custody::open(Wake::NAME, observe)?,
            kernel,
            cgroups: Watch::new(Cgroup::root().ok())?,
            named: Vec::new(),
            plan: Plan::default(),
            inherited: false,
            notice: None,
            online: cpus("online"),
            irqs: Interrupts::new(),
            queues: BTreeMap::new(),
            steerings: 0,
            refused: BTreeMap::new(),
            unruled: 0,
            tick_at: Time(0),
            chores_at: Time(0),
        })
    }

    /// From now on, whatever an interrupt with one of these names wakes has had a completion.
    /// Interrupts that others had moved are ours to move again.
    pub fn configure(&mut self, irqs: &[String]) -> Result<()> {
        self.named = irqs.to_vec();
        self.irqs.values_mut().for_each(|irq| irq.obstacle = None);
        self.follow_irqs()
    }

    fn follow_cgroups(&mut self) {
        let mut rules = BTreeMap::<u64, u32>::new();
        for (patterns, rule) in
            [(&self.plan.cgroups, TT_RULE_FAVOURED), (&self.plan.handoff, TT_RULE_HANDOFF)]
        {
            for pattern in &patterns.0 {
                // The root has this id even where the tree cannot be seen.
                let ids = match pattern.is_root() {
                    true => vec![1],
                    false => self.cgroups.matching(pattern).iter().map(|found| found.id).collect(),
                };
                ids.into_iter().for_each(|id| *rules.entry(id).or_default() |= rule);
            }
        }
        self.unruled = self.kernel.set_rules(rules);
    }

    fn enact(&mut self, plan: Plan) -> Result<()> {
        let old = std::mem::replace(&mut self.plan, plan);
        let Plan { cgroups, handoff, .. } = &self.plan;
        if (cgroups, handoff) != (&old.cgroups, &old.handoff) {
            self.cgroups.follow(cgroups.0.iter().chain(&handoff.0));
        }
        self.cgroups.refresh(trimtab_machinery::now());
        self.follow_cgroups();
        if self.custody.observing {
            return Ok(());
        }
        let Plan { slice, budget, period, workers, poll, .. } = self.plan;
        let [slice_ns, budget_ns, period_ns] = [slice, budget, period].map(|span| span.0 as u32);
        let (workers, words) = (workers.into(), poll.words());
        let plan = tt_wake_plan { slice_ns, budget_ns, period_ns, workers, poll: words };
        self.kernel.plan.write_at(0, 0, &plan);
        self.notice.take_if(|_| poll != old.poll);
        if self.notice.is_none() && !poll.is_empty() {
            self.notice = Some(Notice::post(&poll).doing("tell the shim where to poll")?);
        }
        Ok(())
    }

    fn hear(&mut self, report: &tt_activity, now: Time) -> Activity {
        // A lead of half the votes means that the candidate had at least three in four.
        let winner = |vote: tt_vote| {
            (vote.lead > 0 && u64::from(vote.lead) * 2 >= report.wakeups).then_some(vote.candidate)
        };
        let activity = Activity {
            queue: QueueId(report.queue),
            source: source_of(report.queue),
            wakeups: report.wakeups,
            same_cpu: report.same_cpu,
            latency: Span(report.latency_ns / report.wakeups.max(1)),
            thread_cpu: winner(report.cpu).map(CpuId),
            irq: winner(report.irq).and_then(|irq| irq.checked_sub(1)).map(Irq),
        };
        activity.irq.into_iter().for_each(|irq| _ = self.note_irq(irq));
        if self.queues.len() < TT_MAX_QUEUES as usize || self.queues.contains_key(&report.queue) {
            let new = || {
                let device = trimtab_machinery::bpf::c_text(report.device.as_bytes());
                let stats = QueueStats::new(activity.source, &device, report.queue as u32);
                Queue { stats, cgroup: 0, active_at: now }
            };
            let queue = self.queues.entry(report.queue).or_insert_with(new);
            queue.stats.add(report, activity.irq);
            queue.active_at = now;
            if report.cgroup != 0 {
                queue.cgroup = report.cgroup;
            }
        }
        activity
    }

    /// Boosts need no journal, and go on without one.
    fn halt(&mut self, cause: &trimtab_machinery::Error) {
        self.custody.halt(cause);
        self.irqs.values_mut().for_each(|irq| irq.steered = None);
    }

    fn turn(&mut self, now: Time, events: &mut Vec<Event>) -> Result<()> {
        self.tick_at = now + TICK;
        for report in self.kernel.take_reports() {
            events.push(Event::Activity(self.hear(&report, now)));
        }
        let chores = self.chores_at <= now;
        self.modules.follow(&self.kernel, chores);
        self.custody.renew(now)?;
        if chores || self.irqs.values().any(|irq| irq.steered.is_some()) {
            let online = cpus("online");
            if std::mem::replace(&mut self.online, online) != online {
                events.push(Event::Cpus(online));
                self.release_offline_irqs()?;
            }
        }
        if chores {
            self.chores_at = now + CHORES;
            self.queues.retain(|_, queue| now - queue.active_at < MEMORY);
            self.enact(self.plan.clone())?;
            self.follow_irqs()?;
        }
        Ok(())
    }

    fn take(&mut self, decision: &Decision, now: Time) -> Result<Option<(Refusal, Event)>> {
        Ok(match decision {
            Decision::Plan(plan) if plan.is_valid() => {
                self.inherited = false;
                self.enact((**plan).clone()).map(|()| None)?
            }
            Decision::Plan(_) => Some((Refusal::Bounds, Event::PlanRefused(Refusal::Bounds))),
            Decision::Steer(irq, cpu) if self.custody.halted().is_none() => {
                self.steer(*irq, *cpu, now)?.map(|why| (why, Event::Refused(*irq, why)))
            }
            _ => None,
        })
    }
}

impl Mechanism for Waker {
    type Subsystem = Wake;
    const DEADLINE: Span = Span::millis(500);
    const NICE: i32 = 0;

    fn doorbell(&self) -> Option<impl AsFd> {
        None::<OwnedFd>
    }

    fn tend(&mut self, now: Time, events: &mut Vec<Event>) -> Time {
        if self.tick_at <= now
            && let Err(cause) = self.turn(now, events)
            && self.custody.halted().is_none()
        {
            self.halt(&cause);
        }
        self.tick_at
    }

    fn brief(&mut self, _now: Time, events: &mut Vec<Event>) {
        self.inherited = true;
        events.push(Event::Cpus(self.online));
    }

    fn submit(&mut self, now: Time, decisions: &[Decision], events: &mut Vec<Event>) {
        for decision in decisions {
            match self.take(decision, now) {
                Ok(Some((refusal, event))) => {
                    *self.refused.entry(refusal).or_default() += 1;
                    events.push(event);
                }
                Ok(None) => {}
                Err(cause) => self.halt(&cause),
            }
        }
        if std::mem::take(&mut self.inherited) {
            // With no CPU to poll there is nothing that could fail.
            let _ = self.enact(Plan::default());
        }
    }

    /// The last plan is within bounds, and stands.
    fn cover(&mut self, _covering: bool) {}
}
