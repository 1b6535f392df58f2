//! Turns BPF's reports into events.

use std::collections::BTreeMap;

use trimtab_policy::limits::{Event, MemberId, Usage};
use trimtab_policy::{Bytes, Cpus, Span, Time};

use super::kernel::CHARGE_HOOK;
use super::member::Resource;
use super::{Limiter, files};
use crate::abi::*;
use trimtab_machinery::Result;

/// Reading `memory.stat` is dear, so changes that are in no hurry take turns.
const MEASURED_PER_TICK: usize = 16;
/// So is reading `cpu.stat` when observing: each member adds this to the time between readings.
const POLL_COST: Span = Span::micros(800);
/// With no hook to tell of breaches, a member that is this near its limit has had one.
const AT_LIMIT: u64 = 1 << 20;

impl Limiter {
    pub(super) fn sample(&mut self, now: Time, events: &mut Vec<Event>) {
        self.kernel.sample_next();
        for _ in 0..MEASURED_PER_TICK.min(self.unmeasured.len()) {
            // From where the last left off, or low ids that keep changing would starve the rest.
            let next =
                self.unmeasured.range(self.last_measured + 1..).chain(&self.unmeasured).next();
            let Some(id) = next.copied() else { break };
            self.last_measured = id;
            self.measure(id, false, now, events);
        }
        if self.custody.observing || self.unreported {
            self.poll_periods(now, events);
        }
    }

    /// Where nothing reports periods, as when no quota is written, they are made from `cpu.stat`.
    fn poll_periods(&mut self, now: Time, events: &mut Vec<Event>) {
        let (interval, mut ended) = (POLL_COST * self.members.len() as u64, Vec::new());
        for (id, member) in &mut self.members {
            if member.polled.is_some_and(|(at, _)| now - at < interval) {
                continue;
            }
            let Some(total) = member.cgroup.usage_usec().map(Span::micros) else { continue };
            if let Some((at, before)) =
                member.polled.replace((now, total)).filter(|(_, before)| total > *before)
            {
                ended.push((*id, Cpus::of(total - before, now - at), now - at));
            }
        }
        // Under a quota that is enforced, use can only come near it.
        let share = if self.custody.observing { 1.0 } else { 0.9 };
        for (id, used, length) in ended {
            self.count_cpu(id, used, length, now);
            let limit = self.limit_of(&self.members[&id], Resource::Cpu);
            self.end_period(
                id,
                used,
                limit.is_some_and(|limit| used > Cpus(limit) * share),
                now,
                events,
            );
        }
    }

    fn count_cpu(&mut self, id: u64, demand: Cpus, length: Span, now: Time) {
        let Some(member) = self.members.get_mut(&id) else { return };
        member.meter.add_cpu(demand, length, now);
        self.accounts[member.app].meter.add_cpu(demand, length, now);
    }

    pub(super) fn count_memory(&mut self, id: u64, refaulted: Bytes) {
        let Some(member) = self.members.get_mut(&id) else { return };
        let (old, new) = (member.meter.memory, member.memory_demand(refaulted));
        member.meter.replace_memory(old, new);
        self.accounts[member.app].meter.replace_memory(old, new);
    }

    fn end_period(
        &mut self,
        id: u64,
        used: Cpus,
        throttled: bool,
        now: Time,
        events: &mut Vec<Event>,
    ) {
        self.bill_opening(id, used, throttled, now);
        let Some(member) = self.members.get_mut(&id) else { return };
        member.period = (now, used);
        member.periods += 1;
        member.throttled_periods += u64::from(throttled);
        self.counters.periods += 1;
        self.counters.throttled_periods += u64::from(throttled);
        let ledger = &mut self.accounts[member.app].ledgers[Resource::Cpu as usize];
        if (throttled || ledger.unsettled)
            && let Some(seat) = ledger.seats.get_mut(&id)
        {
            seat.ripe = seat.limit.is_some_and(|limit| limit < seat.wish || ledger.covering);
            ledger.stale |= seat.ripe;
            if member.reweigh(now) {
                member.furnish(Resource::Cpu, seat);
                ledger.stale = true;
            }
        }
        events.push(Event::Period { member: MemberId(id), used, throttled });
    }

    pub(super) fn measure(&mut self, id: u64, breached: bool, now: Time, events: &mut Vec<Event>) {
        self.unmeasured.remove(&id);
        let Some(member) = self.members.get_mut(&id) else { return };
        let Some(usage) = files::usage(&member.cgroup) else { return };
        let refaulted = usage.refaulted - member.usage.refaulted;
        if member.take_usage(usage, now) {
            self.unmeasured.insert(id);
        }
        let usage = member.usage;
        let ledger = &mut self.accounts[member.app].ledgers[Resource::Memory as usize];
        let Some(seat) = ledger.seat(id) else { return self.count_memory(id, refaulted) };
        let limit = seat.limit.unwrap_or(u64::MAX);
        let unheard =
            !breached && self.kernel.lacks(CHARGE_HOOK) && usage.total.0 + AT_LIMIT > limit;
        if unheard && !self.custody.observing {
            // Its use can stay level there, and then nothing else would have it measured.
            self.unmeasured.insert(id);
            self.breached.push(id);
        }
        let breached = breached || unheard || (self.custody.observing && usage.total.0 > limit);
        member.starving = match usage.pinned.0 >= limit {
            true => member.starving.or(breached.then_some(now)),
            false => None,
        };
        member.stuck &= member.starving.is_some();
        member.growth.note(usage.pinned, breached && member.starving.is_some(), now);
        member.breaches += u64::from(breached);
        self.counters.breaches += u64::from(breached);
        member.furnish(Resource::Memory, seat);
        events.push(Event::Memory(MemberId(id), Usage { refaulted, breached, ..usage }));
        self.count_memory(id, refaulted);
    }

    /// Says whether there were any.
    pub(super) fn read_reports(&mut self, now: Time, events: &mut Vec<Event>) -> Result<bool> {
        let reports = self.kernel.take_reports();
        let (observing, mut urgent) = (self.custody.observing, BTreeMap::new());
        for &tt_report { kind, id, amount, span_ns, pace } in &reports {
            let rate = Cpus::of(Span(amount), Span(span_ns));
            if matches!(kind, TT_REPORT_PERIOD | TT_REPORT_THROTTLED_PERIOD) && !observing {
                self.count_cpu(id, rate.max(Cpus(pace.into())), Span(span_ns), now);
                self.end_period(id, rate, kind == TT_REPORT_THROTTLED_PERIOD, now, events);
                continue;
            }
            let Some(member) = self.members.get_mut(&id) else { continue };
            match kind {
                TT_REPORT_EXHAUSTED if !observing => {
                    member.exhaustions += 1;
                    self.counters.exhaustions += 1;
                    events.push(Event::Exhausted(MemberId(id), rate));
                }
                TT_REPORT_REFILL if !observing && member.shown(Resource::Cpu).is_none() => {
                    self.counters.refill_ns += amount;
                    self.accounts[member.app].ledgers[Resource::Cpu as usize]
                        .charge(Span(amount), now);
                }
                TT_REPORT_USAGE => _ = self.unmeasured.insert(id),
                TT_REPORT_GROWTH | TT_REPORT_BREACH => {
                    *urgent.entry(id).or_default() |= kind == TT_REPORT_BREACH && !observing;
                }
                TT_REPORT_KILL => {
                    member.oom_kills += 1;
                    self.counters.oom_kills += 1;
                    tracing::warn!(
                        "limits: the kernel killed a process of {:?} for want of memory",
                        member.cgroup.path
                    );
                    events.push(Event::Killed(MemberId(id)));
                }
                TT_REPORT_START => self.open_for(id, amount as u32, now)?,
                TT_REPORT_FILES => self.reconcile(id, now)?,
                _ => {}
            }
        }
        for (id, breached) in urgent {
            self.measure(id, breached, now, events);
            self.breached.extend(breached.then_some(id));
        }
        Ok(!reports.is_empty())
    }
}
