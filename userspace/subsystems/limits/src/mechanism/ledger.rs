//! One budget and the limits that are drawn on it. This is where the sum is held; it does no I/O.
//!
//! Limits that fall are written first, and others rise only into what that has freed. Memory is not
//! free until it has been given up, and the CPU time that a write of `cpu.max` gives away is paid
//! for out of budget that nobody had, before or after.

use std::collections::BTreeMap;

use trimtab_policy::limits::Split;
use trimtab_policy::{Cpus, Span, Time};

/// Unallocated CPU saves up this long to pay for refills, and debt may run as deep.
const ALLOWANCE: Span = Span::millis(100);
/// Debt holds back what would repay it in this time.
const REPAYMENT: Span = Span::millis(500);
/// A write can give a period's quota away, which as a debt holds back a fifth of that limit. So in debt,
/// smaller steps than this part of a limit would renew the debt as fast as it is repaid.
const STEPS_IN_DEBT: u64 = 5;

/// A member's place in a ledger. Amounts are bytes, or millionths of a CPU.
#[derive(Debug, Clone, Default)]
pub struct Seat {
    /// The least that the kernel takes.
    pub minimum: u64,
    pub floor: u64,
    pub ceiling: u64,
    /// What it cannot do without, whatever the policy says.
    pub need: u64,
    /// What it holds, which may be over its limit. CPU is never held.
    pub held: u64,
    /// The part of that which it is using.
    pub warm: u64,
    pub wish: u64,
    /// What it is to have for a call that is expected, if nobody else wants that.
    pub lift: u64,
    /// What is left above the floors is split in proportion to this. Zero counts as one.
    pub weight: u64,
    /// `None` while it has none.
    pub limit: Option<u64>,
    /// Its fair part of the budget, as of the last settlement.
    pub target: u64,
    /// A rise that had to wait is written only as a period begins, when the refill is smallest.
    pub ripe: bool,
    /// Zero for memory.
    pub period: Span,
    pub written_at: Time,
    /// Its part in the ledger's sums: its claim, and its limit.
    pub booked: (u64, u64),
}

impl Seat {
    fn wanted(&self, covering: bool) -> u64 {
        self.wished(covering).max(self.lift.min(self.ceiling))
    }

    fn wished(&self, covering: bool) -> u64 {
        let wish = if covering { u64::MAX } else { self.wish };
        wish.max(self.need).max(self.floor).min(self.ceiling).max(self.minimum)
    }

    /// The most of the budget that it can take up before it is next touched.
    fn claim(&self, covering: bool) -> u64 {
        self.wanted(covering).max(self.limit.unwrap_or(0)).max(self.held)
    }
}

#[derive(Debug, Default)]
pub struct Ledger {
    pub budget: u64,
    pub seats: BTreeMap<u64, Seat>,
    /// With no policy, every member wishes for everything.
    pub covering: bool,
    /// Something has changed since the last settlement, apart from the seats in `touched`.
    pub stale: bool,
    touched: Vec<u64>,
    /// The sum of the claims as of then.
    claimed: u128,
    /// As of then, a member had less than its target, or more, or the budget was in debt.
    pub unsettled: bool,
    /// Changes smaller than this are not worth a write. Limits are multiples of `unit`.
    grain: u64,
    unit: u64,
    /// Nanoseconds of CPU time. Below zero, refills have given away more than was saved.
    credit: i64,
    /// The sum of the limits, and since when.
    drawn: (u64, Time),
}

impl Ledger {
    pub fn new(grain: u64, unit: u64) -> Self {
        Self { grain, unit, stale: true, ..Self::default() }
    }

    pub fn seat(&mut self, id: u64) -> Option<&mut Seat> {
        self.touched.push(id);
        self.seats.get_mut(&id)
    }

    pub fn has_news(&self) -> bool {
        self.stale || !self.touched.is_empty()
    }

    pub fn total(&self) -> u64 {
        self.seats.values().filter_map(|seat| seat.limit).fold(0, u64::saturating_add)
    }

    fn allowance(&self) -> i64 {
        Cpus(self.budget).over(ALLOWANCE).0 as i64
    }

    pub fn is_overdrawn(&self) -> bool {
        self.credit < -self.allowance()
    }

    fn accrue(&mut self, now: Time) {
        let (total, since) = self.drawn;
        let saved = Cpus(self.budget.saturating_sub(total)).over((now - since).min(Span::secs(60)));
        self.credit = self.credit.saturating_add(saved.0 as i64).min(self.allowance());
        self.drawn.1 = now;
    }

    /// Counts what a write of `cpu.max` gave away.
    pub fn charge(&mut self, gift: Span, now: Time) {
        self.accrue(now);
        self.credit = self.credit.saturating_sub(gift.0 as i64);
        self.stale |= self.is_overdrawn();
    }

    fn aim(&mut self, spendable: u64) {
        let (covering, unit) = (self.covering, self.unit);
        let mut sum = 0u64;
        for seat in self.seats.values_mut() {
            seat.target = (seat.wanted(covering) / unit * unit).max(seat.minimum);
            sum = sum.saturating_add(seat.target);
        }
        if sum <= spendable {
            return;
        }
        let rounds: [fn(&Seat) -> u64; 6] = [
            |seat| seat.minimum,
            |seat| seat.need.min(seat.limit.unwrap_or(seat.held)),
            |seat| seat.floor,
            |seat| seat.need,
            |seat| seat.warm,
            |seat| seat.held,
        ];
        let mut split = Split::new(spendable, self.seats.len());
        for claim in rounds {
            split.raise_to(self.seats.values().map(|seat| claim(seat).min(seat.target)));
        }
        let wished = |seat: &Seat| (seat.target.min(seat.wished(covering)), seat.weight);
        split.raise_by_weight(self.seats.values().map(wished));
        split.raise_to(self.seats.values().map(|seat| seat.target));
        for (seat, given) in self.seats.values_mut().zip(split.given()) {
            seat.target = (given / unit * unit).max(seat.minimum);
        }
    }

    /// Moves limits towards their targets. `write` says whether the new one is in force.
    pub fn settle(&mut self, now: Time, write: impl FnMut(u64, u64) -> bool) {
        self.accrue(now);
        let touched =
            self.touched.drain(..).filter_map(|id| Some((id, self.seats.get(&id)?.clone())));
        let few: BTreeMap<u64, Seat> = touched.collect();
        let sum =
            |of: &dyn Fn(&Seat) -> u64| few.values().map(|seat| u128::from(of(seat))).sum::<u128>();
        let claimed = self.claimed.saturating_sub(sum(&|seat| seat.booked.0));
        let roomy = claimed + sum(&|seat| seat.claim(self.covering)) <= self.budget.into();
        if self.stale || self.unsettled || self.credit < 0 || !roomy {
            return self.settle_all(now, write);
        }
        // With room for everyone, seats that have not changed need no look, however many they are.
        let drawn = self.drawn.0 - sum(&|seat| seat.booked.1) as u64;
        let (others, budget) = (std::mem::replace(&mut self.seats, few), self.budget);
        self.budget -= claimed as u64;
        self.settle_all(now, write);
        let few = std::mem::replace(&mut self.seats, others);
        self.seats.extend(few);
        (self.budget, self.claimed, self.drawn.0) =
            (budget, self.claimed + claimed, self.drawn.0 + drawn);
    }

    fn settle_all(&mut self, now: Time, mut write: impl FnMut(u64, u64) -> bool) {
        let debt = Span(self.credit.min(0).unsigned_abs());
        let overdrawn = self.is_overdrawn();
        let spendable = self.budget.saturating_sub(Cpus::of(debt, REPAYMENT).0);
        self.aim(spendable);

        let (covering, grain, unit) = (self.covering, self.grain, self.unit);
        let grain_at =
            |seat: &Seat, limit: u64| if seat.period.0 > 0 { grain.max(limit / 64) } else { grain };
        let is_short = |seat: &Seat| {
            seat.limit.is_some_and(|limit| {
                limit + grain_at(seat, limit) <= seat.target || limit < seat.floor.min(seat.target)
            })
        };
        let may_rise = |seat: &Seat| is_short(seat) && (seat.ripe || seat.period.0 == 0);
        // Such a rise waits until the debt is repaid.
        let creeps = |seat: &Seat, to: u64| {
            let is_small = |limit| limit >= seat.floor && to < limit + limit / STEPS_IN_DEBT;
            debt.0 > 0
                && seat.limit.is_some_and(is_small)
                && to < seat.wanted(covering) / unit * unit
        };
        let mut place = |id: u64, seat: &mut Seat, limit: u64| {
            let placed = write(id, limit);
            if placed {
                (seat.limit, seat.written_at) = (Some(limit), now);
            }
            placed
        };

        // Taking from a member that wants its limit costs a refill, so that waits for a reason.
        let urgent =
            self.total() > self.budget || self.seats.values().any(|seat| seat.limit.is_none());
        let repaying = self.total() < self.budget - self.budget / 64;
        let contends = |seat: &Seat| may_rise(seat) && !(repaying && creeps(seat, seat.target));
        let contended = self.seats.values().any(contends);
        let mut unsettled = false;
        for (id, seat) in &mut self.seats {
            let Some(limit) = seat.limit.filter(|limit| *limit > seat.target) else { continue };
            let (step, highest) = match () {
                () if urgent || limit > seat.ceiling => (1, seat.target),
                () if contended => (grain_at(seat, limit), seat.target),
                () if overdrawn => (limit / STEPS_IN_DEBT, seat.target),
                () => (grain_at(seat, limit), seat.wanted(covering)),
            };
            if highest.saturating_add(step) <= limit {
                let rested = !overdrawn || now - seat.written_at >= seat.period;
                unsettled |= !(rested && place(*id, seat, seat.target));
            }
        }

        let mut room = self.budget.saturating_sub(self.total());
        for (id, seat) in self.seats.iter_mut().filter(|(_, seat)| seat.limit.is_none()) {
            let limit = seat.target.min(room / unit * unit).max(seat.minimum);
            // With nothing more to be freed, the least limit is nearer the budget than none.
            let enough = room >= seat.target.min(seat.need.max(seat.floor).max(seat.minimum));
            if (enough || !unsettled) && place(*id, seat, limit) {
                room = room.saturating_sub(limit);
            } else {
                unsettled = true;
            }
        }

        let reserved = |seat: &Seat| match seat.limit {
            Some(limit) if is_short(seat) => limit,
            Some(limit) => limit.max(seat.held),
            None => seat.target,
        };
        if self.seats.values().any(may_rise) {
            let reserved = self.seats.values().map(reserved).fold(0, u64::saturating_add);
            let mut gains = Split::new(spendable.saturating_sub(reserved), self.seats.len());
            gains.raise_to(self.seats.values().map(|seat| match seat.limit {
                Some(limit) if may_rise(seat) => seat.target - limit,
                _ => 0,
            }));
            for ((id, seat), gain) in self.seats.iter_mut().zip(gains.given()) {
                let Some(limit) = seat.limit.filter(|_| *gain > 0) else { continue };
                let raised = (limit + gain) / unit * unit;
                let counts = raised == seat.target || raised >= limit + grain_at(seat, limit);
                if counts && !creeps(seat, raised) {
                    place(*id, seat, raised);
                }
            }
        }
        self.claimed = 0;
        for seat in self.seats.values_mut() {
            unsettled |= is_short(seat);
            (seat.ripe, seat.booked) = (false, (seat.claim(covering), seat.limit.unwrap_or(0)));
            self.claimed += u128::from(seat.booked.0);
        }
        (self.stale, self.unsettled) = (false, unsettled || overdrawn);
        self.drawn = (self.total(), now);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const PERIOD: Span = Span::millis(100);
    const CPU: u64 = Cpus::ONE.0;

    fn cpu_ledger(budget: u64, members: u64) -> Ledger {
        let seat = Seat {
            minimum: 10_000,
            ceiling: u64::MAX,
            period: PERIOD,
            ripe: true,
            ..Seat::default()
        };
        let seats = (0..members).map(|id| (id, seat.clone())).collect();
        Ledger { budget, seats, ..Ledger::new(1000, 10) }
    }

    fn limits(ledger: &Ledger) -> Vec<u64> {
        ledger.seats.values().map(|seat| seat.limit.unwrap()).collect()
    }

    #[test]
    fn a_budget_that_runs_out_is_split_fairly_above_the_floors() {
        let mut ledger = cpu_ledger(2 * CPU, 4);
        for (id, wish) in (0..).zip([9 * CPU, 9 * CPU, 100_000, 9 * CPU]) {
            ledger.seat(id).unwrap().wish = wish;
        }
        ledger.seat(0).unwrap().floor = 310_000;
        ledger.seat(3).unwrap().ceiling = 200_000;
        ledger.settle(Time(0), |_, _| true);
        assert_eq!(limits(&ledger), [CPU, 700_000, 100_000, 200_000]);
    }

    #[test]
    fn a_need_that_the_policy_has_yet_to_hear_of_is_met_from_cold_cache() {
        let seat = |held, warm, need| Seat {
            ceiling: u64::MAX,
            held,
            warm,
            need,
            wish: held,
            limit: Some(held),
            ..Seat::default()
        };
        let seats = (0..).zip([seat(160, 160, 0), seat(140, 0, 0), seat(100, 100, 130)]).collect();
        let mut ledger = Ledger { budget: 400, seats, ..Ledger::new(1, 1) };
        ledger.settle(Time(0), |_, _| true);
        assert_eq!(limits(&ledger)[..2], [160, 110]);
    }

    #[test]
    fn memory_is_handed_on_only_once_it_is_given_up() {
        let seat = |held, wish| Seat {
            ceiling: u64::MAX,
            held,
            wish,
            limit: Some(held),
            ..Seat::default()
        };
        let seats = [(0, seat(90, 40)), (1, seat(10, 60))].into();
        let mut ledger = Ledger { budget: 100, seats, ..Ledger::new(1, 1) };
        ledger.settle(Time(0), |_, _| true);
        assert_eq!(limits(&ledger), [40, 10]);
        ledger.seat(0).unwrap().held = 70;
        ledger.settle(Time(0), |_, _| true);
        assert_eq!(limits(&ledger), [40, 30]);
    }

    proptest! {
        /// Members that take all they can at once, under a kernel that refills at every write, and
        /// a policy that says anything as often as it likes.
        #[test]
        fn members_never_get_more_cpu_time_than_the_budget(
            budget in 100_000..4 * CPU,
            members in 1..6u64,
            script in prop::collection::vec((0..6u64, 0..5 * CPU, 1..30u64, any::<bool>()), 1..40),
        ) {
            let mut ledger = cpu_ledger(budget, members);
            let (mut now, mut had) = (0, 0);
            for (id, wish, pause, fails) in script.iter().cycle().take(3000) {
                let before = now;
                now += pause * 1_000_000;
                if now / PERIOD.0 > before / PERIOD.0 {
                    had += Cpus(ledger.total()).over(PERIOD).0;
                    ledger.seats.values_mut().for_each(|seat| seat.ripe = true);
                }
                let seat = ledger.seat(id % members).unwrap();
                (seat.wish, seat.ripe) = ((wish + now / 7) % (5 * CPU), true);

                let mut files: BTreeMap<u64, u64> =
                    ledger.seats.iter().filter_map(|(id, seat)| Some((*id, seat.limit?))).collect();
                let mut gifts = 0;
                ledger.settle(Time(now), |written, limit| {
                    if *fails && written == *id {
                        return false;
                    }
                    let old = files.insert(written, limit).unwrap_or(limit);
                    assert!(files.values().sum::<u64>() <= budget, "{files:?}");
                    had += Cpus(limit).over(PERIOD).0;
                    gifts += Cpus(old).over(PERIOD).0 + Cpus(limit.saturating_sub(old)).over(Span(now % PERIOD.0)).0;
                    true
                });
                ledger.charge(Span(gifts), Time(now));
                prop_assert!(had <= Cpus(budget).over(Span(now) + Span::secs(1)).0, "{had} by {now}");
            }
        }

        /// Members that want everything, and that have used their quotas up whenever one is written.
        #[test]
        fn a_debt_is_repaid_and_then_the_limits_rest(
            budget in 200_000..4 * CPU,
            weights in prop::collection::vec(1..5u64, 1..6),
            reserved in 0..60u64,
            debt in 0..500u64,
        ) {
            let mut ledger = cpu_ledger(budget, weights.len() as u64 + 1);
            let floor = (budget * reserved / 1000 * 10).max(10_000);
            ledger.seat(0).unwrap().floor = floor;
            for (seat, weight) in ledger.seats.values_mut().skip(1).zip(weights) {
                (seat.wish, seat.weight) = (u64::MAX, weight);
            }
            ledger.settle(Time(0), |_, _| true);
            let due = limits(&ledger);
            ledger.charge(Cpus(budget).over(Span::millis(debt)), Time(0));
            let mut rewritten = 0;
            for period in 1..300 {
                let (now, before, mut gifts) = (Time(period * PERIOD.0), limits(&ledger), Span(0));
                ledger.seats.values_mut().for_each(|seat| seat.ripe = true);
                ledger.settle(now, |id, _| {
                    gifts += Cpus(before[id as usize]).over(PERIOD);
                    true
                });
                ledger.charge(gifts, now);
                rewritten += u32::from(gifts > Span(0));
            }
            prop_assert!(rewritten < 50, "{rewritten} periods had writes");
            for (limit, due) in limits(&ledger).into_iter().zip(due) {
                prop_assert!(limit.abs_diff(due) <= (due / 32).max(2000), "{limit} of {due}");
            }
        }

        #[test]
        fn memory_limits_never_sum_past_the_budget_or_cut_into_need(
            script in prop::collection::vec((0..5u64, prop_oneof![3 => 0..200u64, 1 => 0..2000u64], 0..100u64, 0..10u8), 1..200),
        ) {
            let mut ledger = Ledger { budget: 1000, ..Ledger::new(4, 2) };
            let mut files = BTreeMap::new();
            for (id, wish, share, act) in script {
                let new = Seat { ceiling: 300 + 200 * id, floor: 40 * id, ..Seat::default() };
                ledger.stale |= !ledger.seats.contains_key(&id) || act < 2;
                ledger.seats.entry(id).or_insert(new);
                let seat = ledger.seat(id).unwrap();
                seat.wish = wish;
                seat.held = seat.limit.unwrap_or(0) * share / 100;
                seat.need = seat.held / 4 * 2;
                match act {
                    0 => _ = (ledger.seats.remove(&id), files.remove(&id)),
                    1 => ledger.covering ^= true,
                    _ => {}
                }
                ledger.settle(Time(0), |written, limit| {
                    if act == 2 && written != id {
                        return false;
                    }
                    files.insert(written, limit);
                    assert!(files.values().sum::<u64>() <= 1000, "{files:?}");
                    true
                });
                for seat in ledger.seats.values() {
                    prop_assert!(seat.limit.is_none_or(|limit| (seat.need..=seat.ceiling).contains(&limit)), "{seat:?}");
                }
            }
        }
    }
}
