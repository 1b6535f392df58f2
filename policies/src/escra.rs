//! Escra's resource allocator, with the parameters of its evaluation.
//!
//! A member that ends a period throttled gains `upsilon` times its share of throttled periods times
//! the unallocated CPU, though never more than there is. One that leaves over `gamma` CPUs
//! unused loses `kappa` times its mean unused time. Memory is cut back to use plus a margin at an
//! interval, and granted in fixed steps at the limit, after such a cut if nothing is unallocated.
//!
//! Four things differ. Unused time is counted against the present quota: against each period's own, as
//! the paper writes it, one rise is taken back several times over, down to the floor. A breach of `memory.high` stands in for the paper's OOM hook. A period with
//! no report counts as unused, since the kernel sends none for an idle cgroup. And a member that is
//! throttled with nothing unallocated asks the host for its fair part, where the paper's would wait.

use std::collections::{BTreeMap, VecDeque};

use trimtab_policy::limits::{AppId, Event, Limits, Member, MemberId, Reason};
use trimtab_policy::{Bytes, Cpus, Decisions, Policy, Span, Time, params};

params! {
    /// Settings of [`Escra`].
    pub struct Params {
        /// How fast a throttled member's quota grows.
        upsilon: f64 = 20.0 => 0.0..=1000.0,
        /// The CPUs that a member may leave unused.
        gamma: f64 = 0.2 => 0.0..=1000.0,
        /// The share of its mean unused time that it then loses.
        kappa: f64 = 0.8 => 0.0..=1.0,
        /// The periods over which throttling and unused time are averaged.
        window: usize = 10 => 1..=1000,
        /// The memory that a member keeps above its use.
        margin: Bytes = Bytes::mib(50),
        /// How often memory is taken back.
        interval: Span = Span::secs(5) => Span::millis(100)..=Span::secs(3600),
        /// The memory that a member gains at its limit.
        step: Bytes = Bytes::mib(32),
    }
}

const IDLE_CHECK: Span = Span::millis(100);

struct Container {
    member: Member,
    /// Whether each of the last periods ended throttled, and what it used.
    periods: VecDeque<(bool, Cpus)>,
    heard: Time,
    used: Bytes,
}

#[derive(Default)]
struct Pool {
    cpu: Cpus,
    memory: Bytes,
}

/// The baseline that [`Headroom`](crate::headroom::Headroom) is measured against.
pub struct Escra {
    params: Params,
    budgets: BTreeMap<AppId, Pool>,
    containers: BTreeMap<MemberId, Container>,
    reclaim_at: Option<Time>,
    check_at: Time,
}

impl Escra {
    fn members(&self, app: AppId) -> impl Iterator<Item = &Member> {
        let all = self.containers.values().map(|container| &container.member);
        all.filter(move |member| member.app == app)
    }

    fn unallocated(&self, app: AppId) -> Pool {
        let Some(budget) = self.budgets.get(&app) else { return Pool::default() };
        let cpu = self.members(app).filter_map(|member| Some(member.cpu?.limit)).sum();
        let memory = self.members(app).filter_map(|member| Some(member.memory?.limit)).sum();
        Pool { cpu: budget.cpu - cpu, memory: budget.memory - memory }
    }

    fn period(
        &mut self,
        id: MemberId,
        used: Cpus,
        throttled: bool,
        out: &mut Decisions<Limits>,
    ) -> Option<()> {
        let container = self.containers.get_mut(&id)?;
        let (app, share) = (container.member.app, container.member.cpu?);
        let (quota, periods) = (share.limit, &mut container.periods);
        periods.truncate(self.params.window - 1);
        periods.push_front((throttled, used));
        let count = periods.len() as f64;
        let throttles = periods.iter().filter(|(throttled, _)| *throttled).count() as f64 / count;
        let unused = periods.iter().map(|(_, used)| quota - *used).sum::<Cpus>() * (1.0 / count);

        let (wanted, reason) = if throttled {
            let free = self.unallocated(app).cpu;
            let grown = quota + free * (throttles * self.params.upsilon).min(1.0);
            (
                if free < Cpus::millis(10) { self.budgets.get(&app)?.cpu } else { grown },
                Reason::Pressure,
            )
        } else if quota - used > Cpus::ONE * self.params.gamma {
            ((quota - unused * self.params.kappa).max(used), Reason::Slack)
        } else {
            return None;
        };
        let wanted = wanted.max(share.floor).min(share.ceiling);
        if wanted != quota {
            out.cpu(id, wanted, reason);
            // Until the host says what it granted, so that two members do not take the same time.
            self.containers.get_mut(&id)?.member.cpu.as_mut()?.limit = wanted;
        }
        Some(())
    }

    fn reclaim(&mut self, only: Option<AppId>, reason: Reason, out: &mut Decisions<Limits>) {
        for Container { member, used, .. } in self.containers.values_mut() {
            let Some(share) = &mut member.memory else { continue };
            let wanted = (*used + self.params.margin).max(share.floor);
            if share.limit > wanted && only.is_none_or(|app| app == member.app) {
                out.memory(member.id, wanted, reason);
                share.limit = wanted;
            }
        }
    }

    fn breach(&mut self, id: MemberId, out: &mut Decisions<Limits>) -> Option<()> {
        let app = self.containers.get(&id)?.member.app;
        if self.unallocated(app).memory < self.params.step {
            self.reclaim(Some(app), Reason::Demand, out);
        }
        let gain = self.unallocated(app).memory.min(self.params.step);
        let share = self.containers.get_mut(&id)?.member.memory.as_mut()?;
        let wanted = (share.limit + gain).min(share.ceiling);
        if wanted > share.limit {
            out.memory(id, wanted, Reason::Pressure);
            share.limit = wanted;
        }
        Some(())
    }

    fn hear(&mut self, now: Time, event: &Event, out: &mut Decisions<Limits>) -> Option<()> {
        match *event {
            Event::Budget(app, cpu, memory) => _ = self.budgets.insert(app, Pool { cpu, memory }),
            Event::Member(member) => {
                let new =
                    Container { member, periods: VecDeque::new(), heard: now, used: Bytes(0) };
                self.containers.entry(member.id).or_insert(new).member = member;
            }
            Event::Left(id) => _ = self.containers.remove(&id),
            Event::Period { member, used, throttled } => {
                self.containers.get_mut(&member)?.heard = now;
                self.period(member, used, throttled, out);
            }
            Event::Memory(id, usage) => {
                self.containers.get_mut(&id)?.used = usage.total;
                if usage.breached {
                    self.breach(id, out);
                }
            }
            Event::CpuLimit(id, limit) => {
                self.containers.get_mut(&id)?.member.cpu.as_mut()?.limit = limit
            }
            Event::MemoryLimit(id, limit) => {
                self.containers.get_mut(&id)?.member.memory.as_mut()?.limit = limit
            }
            _ => {}
        }
        Some(())
    }
}

impl Policy for Escra {
    type Subsystem = Limits;
    type Params = Params;
    const NAME: &str = "escra";
    const PURPOSE: &str =
        "Escra's allocator: grows a quota after a throttled period, and memory at the limit.";

    fn new(params: Params, _seed: u64) -> Self {
        let (budgets, containers) = Default::default();
        Self { params, budgets, containers, reclaim_at: None, check_at: Time(0) }
    }

    fn event(&mut self, now: Time, event: &Event, out: &mut Decisions<Limits>) {
        self.hear(now, event, out);
    }

    fn decide(&mut self, now: Time, out: &mut Decisions<Limits>) {
        if self.check_at <= now {
            self.check_at = now + IDLE_CHECK;
            let silent =
                |container: &&Container| now - container.heard > container.member.period * 2;
            let idle: Vec<MemberId> =
                self.containers.values().filter(silent).map(|idle| idle.member.id).collect();
            for id in idle {
                self.period(id, Cpus(0), false, out);
            }
        }
        if *self.reclaim_at.get_or_insert(now + self.params.interval) <= now {
            self.reclaim_at = Some(now + self.params.interval);
            self.reclaim(None, Reason::Slack, out);
        }
        out.wake_at(self.check_at);
    }
}
