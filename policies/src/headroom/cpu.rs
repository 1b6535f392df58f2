//! One member's CPU quota.
//!
//! Running out is answered within the period, so it costs the member a round trip and not the rest
//! of the period. That is what lets the quota sit close to the recent peak.

use trimtab_policy::limits::{Limits, Member, MemberId, Reason, Share};
use trimtab_policy::{Cpus, Decisions, Span, Time};

use super::Params;

const PERIODS_KEPT: usize = 4;
/// Each write of `cpu.max` walks every cgroup of the host, so small savings are not worth one.
const WORTH_LOWERING: f64 = 0.95;
const LEAST_SAVING: Cpus = Cpus::millis(5);
/// The kernel hands quota to each CPU 5 ms at a time, so threads on several CPUs can run out with
/// quota unused. Such a member gets one of these more, which it keeps for some seconds.
const KERNEL_SLICE: Span = Span::millis(5);
const CUSHION_KEPT: f64 = 0.98;
/// What a member gains when it runs out after a silence, or for a second time in a period.
const WAKING: Cpus = Cpus::millis(100);
/// Less than this is housekeeping.
const BUSY: Cpus = Cpus::millis(10);

pub(super) struct Quota {
    id: MemberId,
    period: Span,
    share: Share<Cpus>,
    asked: Cpus,
    /// Its use in the last periods, newest first.
    recent: [Cpus; PERIODS_KEPT],
    cushion: Cpus,
    /// The limit at which it first ran out in this period.
    ran_out_at: Option<Cpus>,
    /// It did that after a silence, and may well fall silent again.
    woke: bool,
    heard: Time,
    busy_at: Time,
}

impl Quota {
    pub fn new(member: &Member, now: Time) -> Option<Self> {
        member.cpu.map(|share| Self {
            id: member.id,
            period: member.period,
            share,
            asked: share.limit,
            recent: [share.limit; PERIODS_KEPT],
            cushion: Cpus(0),
            ran_out_at: None,
            woke: false,
            heard: now,
            busy_at: now,
        })
    }

    pub fn granted(&mut self, limit: Cpus) {
        self.share.limit = limit;
    }

    pub fn idle_for(&self, now: Time) -> Span {
        now - self.busy_at
    }

    fn ask(&mut self, limit: Cpus, reason: Reason, out: &mut Decisions<Limits>) {
        let limit = limit.max(self.share.floor).min(self.share.ceiling);
        if limit != self.asked {
            self.asked = limit;
            out.cpu(self.id, limit, reason);
        }
    }

    pub fn exhausted(&mut self, now: Time, pace: Cpus, out: &mut Decisions<Limits>) {
        let limit = self.share.limit;
        // A pace taken late in the period understates work that has only just begun.
        let least = match self.ran_out_at {
            Some(_) => limit * 2.0 + WAKING,
            None if now - self.heard > self.period * 3 => limit + WAKING,
            None => limit * 1.1,
        };
        self.woke |= now - self.heard > self.period * 3;
        self.ran_out_at.get_or_insert(limit);
        self.heard = now;
        // One taken early overstates a short burst.
        let wanted = (pace * 1.1).clamp(least, limit * 2.0 + Cpus::millis(200));
        self.ask(wanted.max(self.asked), Reason::Pressure, out);
    }

    pub fn period(
        &mut self,
        now: Time,
        used: Cpus,
        throttled: bool,
        params: &Params,
        out: &mut Decisions<Limits>,
    ) {
        self.heard = now;
        if used > BUSY {
            self.busy_at = now;
        }
        self.recent.rotate_right(1);
        self.recent[0] = used;
        self.cushion = self.cushion * CUSHION_KEPT;
        if self.ran_out_at.take().is_some_and(|limit| used < limit) {
            self.cushion = self.cushion + Cpus::of(KERNEL_SLICE, self.period);
        }
        if throttled {
            let wanted = self.share.limit * 2.0 + Cpus::millis(200);
            return self.ask(wanted.max(self.asked), Reason::Pressure, out);
        }
        if std::mem::take(&mut self.woke) {
            return;
        }
        let peak = self.recent.iter().copied().max().unwrap_or_default();
        let wanted = (peak * (1.0 + params.cpu_margin) + self.cushion).max(params.idle_cpu);
        if wanted < self.asked * WORTH_LOWERING && self.asked - wanted >= LEAST_SAVING {
            self.ask(wanted, Reason::Slack, out);
        } else if used > self.asked {
            self.ask(wanted, Reason::Growth, out);
        }
    }

    /// Says whether it is idle.
    pub fn notice_idleness(
        &mut self,
        now: Time,
        params: &Params,
        out: &mut Decisions<Limits>,
    ) -> bool {
        let is_idle = now - self.heard > self.period * 3;
        if is_idle && self.asked > params.idle_cpu {
            self.recent = Default::default();
            self.ask(params.idle_cpu, Reason::Idle, out);
        }
        is_idle
    }
}
