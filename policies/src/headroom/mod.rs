//! The default: keeps each limit a little above its member's use, and moves it before it hurts.

mod cpu;
mod memory;

use std::collections::{BTreeMap, BTreeSet};

use trimtab_policy::limits::{AppId, Event, Limits, Member, MemberId, Reason};
use trimtab_policy::{Bytes, Cpus, Decisions, Policy, Span, Time, params};

params! {
    /// Settings of [`Headroom`].
    pub struct Params {
        /// The CPU that a member has above its recent peak, as a share of that peak.
        cpu_margin: f64 = 0.01 => 0.0..=10.0,
        /// The CPU that an idle member keeps.
        idle_cpu: Cpus = Cpus::millis(10),
        /// The memory that a member has above its use. One that is growing gets more.
        memory_margin: Bytes = Bytes::mib(24) => Bytes::mib(16)..=Bytes::mib(1 << 20),
        /// How long refaults protect a member's page cache, and how long idleness takes to expose it.
        patience: Span = Span::secs(30) => Span::secs(1)..=Span::secs(86400),
    }
}

/// How often to look at what no event announces: idleness, and growth that has stopped.
const TICK: Span = Span::millis(100);

/// CPU is decided member by member, and memory application by application.
pub struct Headroom {
    params: Params,
    members: BTreeMap<MemberId, (AppId, Option<cpu::Quota>)>,
    pools: BTreeMap<AppId, memory::Pool>,
    /// Those that have yet to be found idle.
    active: BTreeSet<MemberId>,
    tick_at: Time,
}

impl Headroom {
    fn hear(&mut self, now: Time, event: &Event, out: &mut Decisions<Limits>) -> Option<()> {
        let Self { params, members, pools, active, .. } = self;
        if let Event::Member(Member { id, .. })
        | Event::Period { member: id, .. }
        | Event::Exhausted(id, _) = *event
        {
            active.insert(id);
        }
        match *event {
            Event::Budget(app, _, memory) => pools.entry(app).or_default().set_budget(memory),
            Event::Member(member) => {
                let quota = cpu::Quota::new(&member, now);
                if let Some((before, _)) = members.insert(member.id, (member.app, quota)) {
                    // A new lease can number the apps anew.
                    if before != member.app {
                        pools.entry(before).or_default().admit(member.id, None);
                    }
                    // A wish of ours may have crossed this on its way, and would stand in its place.
                    member
                        .cpu
                        .iter()
                        .for_each(|share| out.cpu(member.id, share.limit, Reason::Slack));
                    member
                        .memory
                        .iter()
                        .for_each(|share| out.memory(member.id, share.limit, Reason::Slack));
                }
                pools.entry(member.app).or_default().admit(member.id, member.memory);
            }
            Event::Left(id) => pools.get_mut(&members.remove(&id)?.0)?.admit(id, None),
            Event::Period { member, used, throttled } => {
                members.get_mut(&member)?.1.as_mut()?.period(now, used, throttled, params, out)
            }
            Event::Exhausted(id, pace) => {
                members.get_mut(&id)?.1.as_mut()?.exhausted(now, pace, out)
            }
            Event::CpuLimit(id, limit) => members.get_mut(&id)?.1.as_mut()?.granted(limit),
            Event::Memory(id, usage) => {
                pools.get_mut(&members.get(&id)?.0)?.observe(now, id, usage)
            }
            _ => {}
        }
        Some(())
    }
}

impl Policy for Headroom {
    type Subsystem = Limits;
    type Params = Params;
    const NAME: &str = "headroom";
    const PURPOSE: &str =
        "Keeps limits just above use, and raises them within the period and ahead of need.";

    fn new(params: Params, _seed: u64) -> Self {
        let (members, pools, active) = Default::default();
        Self { params, members, pools, active, tick_at: Time(0) }
    }

    fn event(&mut self, now: Time, event: &Event, out: &mut Decisions<Limits>) {
        self.hear(now, event, out);
    }

    fn decide(&mut self, now: Time, out: &mut Decisions<Limits>) {
        let Self { params, members, pools, active, .. } = self;
        if self.tick_at <= now {
            self.tick_at = now + TICK;
            active.retain(|id| {
                let quota = members.get_mut(id).and_then(|(_, quota)| quota.as_mut());
                quota.is_some_and(|quota| !quota.notice_idleness(now, params, out))
            });
            let dormant = |id: MemberId| {
                let quota = members.get(&id).and_then(|(_, quota)| quota.as_ref());
                quota.is_some_and(|quota| quota.idle_for(now) > params.patience)
            };
            pools.values_mut().for_each(|pool| pool.tick(now, params, dormant));
        }
        pools.values_mut().for_each(|pool| pool.plan(now, params, out));
        out.wake_at(self.tick_at);
    }
}
