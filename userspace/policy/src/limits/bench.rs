//! One application on a virtual clock, for testing limits policies without a kernel.
//!
//! Wishes meet the host's floors, ceilings and budget, and reports come when the host's would.
//!
//! It leaves out the refill that a write of `cpu.max` gives and the debt for it, the 5 ms slices in
//! which the kernel hands out quota, the time that reclaim takes, swap, kills, other writers, and the
//! grace for an application that starts over its budget. Every period is 100 ms and all begin
//! together. Work that is throttled is lost, not queued. A member that outgrows what can be had
//! stalls for ever.

use std::collections::BTreeMap;

use super::{AppId, Decision, Event, Limits, Member, MemberId, Refusal, Share, Split, Usage};
use crate::stepper::{Host, Stepper, transcript};
use crate::{Bytes, Cpus, Policy, Span, Time};

const TICK: Span = Span::millis(1);
/// Of quotas, of the host's samples of memory, and of repeated breaches.
const PERIOD: Span = Span::millis(100);
/// On a host, samples are not in step with periods or with a policy's own timers.
const SAMPLE_PHASE: Span = Span::millis(50);
/// What a member allocates in a tick, and what it reads.
const PAGES: Bytes = Bytes::mib(1);
const FIRST_HEADROOM: Bytes = Bytes::mib(64);
/// What a member always has above its pinned memory, and what it gets once that is at its limit.
const MARGIN: Bytes = Bytes::mib(4);
const RELIEF: Bytes = Bytes::mib(32);

/// These index the arrays that have an element for each.
const CPU: usize = 0;
const MEMORY: usize = 1;
/// The least limit that the kernel takes.
const LEAST: [u64; 2] = [Cpus::millis(10).0, Bytes::mib(1).0];
/// Limits are multiples of this.
const UNIT: [u64; 2] = [10, Bytes::kib(64).0];

/// What a member would do if it had no limits. It allocates and reads at about 1 GiB a second.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Load {
    /// The CPU that it would use, evenly through each period.
    pub cpu: Cpus,
    /// The anonymous memory that it grows to, or shrinks to at once.
    pub pinned: Bytes,
    /// The files that it reads over and over. What is evicted of them refaults.
    pub files: Bytes,
    /// It also reads new files without end, each once, as a backup does.
    pub stream: bool,
}

/// How a member stands, and how it fared in the last run.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Outcome {
    /// Its `cpu.max`.
    pub cpu_limit: Cpus,
    /// Its `memory.high`.
    pub memory_limit: Bytes,
    /// The memory that it holds, page cache included.
    pub memory: Bytes,
    /// The CPU time that it had.
    pub cpu_time: Span,
    /// How long it was out of quota.
    pub throttled: Span,
    /// How long it could not allocate, being at its limit with no cache to drop.
    pub stalled: Span,
    /// The evicted page cache that it read back.
    pub refaulted: Bytes,
}

/// A member's place in one budget.
#[derive(Default)]
struct Seat {
    floor: u64,
    ceiling: u64,
    /// What it cannot do without and what it holds, as last measured. Both are zero for CPU.
    need: u64,
    held: u64,
    wish: u64,
    limit: Option<u64>,
    target: u64,
}

impl Seat {
    fn new(resource: usize, floor: u64, ceiling: u64, limit: Option<u64>) -> Self {
        let ceiling = ceiling.max(LEAST[resource]);
        Self { floor: floor.clamp(LEAST[resource], ceiling), ceiling, limit, ..Self::default() }
    }

    fn limit(&self) -> u64 {
        self.limit.unwrap_or(u64::MAX)
    }

    fn share<T>(&self, unit: fn(u64) -> T) -> Option<Share<T>> {
        let [floor, ceiling, limit] = [self.floor, self.ceiling, self.limit()].map(unit);
        Some(Share { floor, ceiling, limit })
    }
}

#[derive(Default)]
struct Cgroup {
    load: Load,
    seats: [Seat; 2],
    announced: bool,
    /// In this period.
    used: Span,
    /// The limit at which running out was last reported.
    exhausted: Option<u64>,
    pinned: Bytes,
    /// The page cache of its `files`, and that which it will not read again.
    kept: Bytes,
    cold: Bytes,
    /// How much of its `files` it has read at least once.
    seen: Bytes,
    /// Its total at the last report, and what it has been charged and has refaulted since.
    reported: Bytes,
    charged: Bytes,
    refaulted: Bytes,
    breach_at: Time,
    starving: bool,
    outcome: Outcome,
}

impl Cgroup {
    fn total(&self) -> Bytes {
        self.pinned + self.kept + self.cold
    }

    fn compute(&mut self, id: MemberId, now: Time, events: &mut Vec<Event>) {
        let (limit, wanted) = (self.seats[CPU].limit(), self.load.cpu.over(TICK));
        let had = wanted.min(Cpus(limit).over(PERIOD) - self.used);
        self.used += had;
        self.outcome.cpu_time += had;
        let (throttled, elapsed) = (had < wanted, Span((now.0 - 1) % PERIOD.0 + 1));
        if throttled {
            self.outcome.throttled += Span(TICK.0 - TICK.0 * had.0 / wanted.0);
            if self.exhausted.replace(limit) != Some(limit) {
                events.push(Event::Exhausted(id, Cpus::of(self.used, elapsed)));
            }
        }
        if elapsed == PERIOD {
            let used = Cpus::of(std::mem::take(&mut self.used), PERIOD);
            self.exhausted.take_if(|_| !throttled);
            if used > Cpus(0) || throttled {
                events.push(Event::Period { member: id, used, throttled });
            }
        }
    }

    fn evict(&mut self) {
        let excess = self.total() - Bytes(self.seats[MEMORY].limit());
        (self.cold, self.kept) = (self.cold - excess, self.kept - (excess - self.cold));
    }

    /// Returns what it has been charged.
    fn allocate_and_read(&mut self) -> Bytes {
        let Load { pinned, files, stream, .. } = self.load;
        (self.cold, self.kept) = (self.cold + (self.kept - files), self.kept.min(files));
        let grown = (pinned - self.pinned).min(PAGES);
        self.pinned = self.pinned.min(pinned) + grown;
        let read = (files - self.kept).min(PAGES);
        if self.seen >= files {
            self.refaulted = self.refaulted + read;
            self.outcome.refaulted = self.outcome.refaulted + read;
        }
        (self.kept, self.seen) = (self.kept + read, (self.seen + read).min(files));
        let streamed = if stream { PAGES } else { Bytes(0) };
        self.cold = self.cold + streamed;
        grown + read + streamed
    }

    /// Returns whether a report is due and, if so, whether it is of a breach.
    fn use_memory(&mut self, now: Time) -> Option<bool> {
        let (limit, before) = (Bytes(self.seats[MEMORY].limit()), self.pinned);
        let charged = self.allocate_and_read();
        let breached = charged > Bytes(0) && self.total() > limit;
        if self.pinned > limit.max(before) {
            self.pinned = limit.max(before);
            self.outcome.stalled += TICK;
        } else {
            self.charged = self.charged + charged;
        }
        self.evict();

        let total = self.total();
        if breached && (self.charged >= Bytes::mib(16) || self.breach_at <= now) {
            self.breach_at = now + PERIOD;
            return Some(true);
        }
        let grown = total - self.reported >= Bytes((limit - self.reported).0 / 4).max(MARGIN);
        let drifted = total.0.abs_diff(self.reported.0) > Bytes::mib(2).0;
        // The host also measures each second, since what memory is made of can change in the same sum.
        let sampled = now.0 % if drifted { PERIOD.0 } else { Span::secs(1).0 } == SAMPLE_PHASE.0;
        ((grown && !breached) || sampled).then_some(false)
    }

    fn measure(&mut self, breached: bool) -> Usage {
        let (total, pinned, seat) = (self.total(), self.pinned, &mut self.seats[MEMORY]);
        self.starving = pinned.0 >= seat.limit() && (self.starving || breached);
        seat.need = (pinned + if self.starving { RELIEF } else { MARGIN }).0;
        (seat.held, self.reported, self.charged) = (total.0, total, Bytes(0));
        let warm = if self.seen >= self.load.files { self.kept } else { Bytes(0) };
        Usage { total, pinned, warm, refaulted: std::mem::take(&mut self.refaulted), breached }
    }
}

#[derive(Default)]
struct App {
    budgets: [u64; 2],
    announced: Option<[u64; 2]>,
    members: BTreeMap<MemberId, Cgroup>,
    /// Those of the last step, to be answered if the budget has no room for them.
    wishes: Vec<(MemberId, usize)>,
    stale: bool,
    ticked_at: Time,
}

impl App {
    fn aim(&mut self, resource: usize) {
        let (least, unit, count) = (LEAST[resource], UNIT[resource], self.members.len());
        let rounds: [&dyn Fn(&Seat) -> u64; 6] = [
            &|_| least,
            &|seat| seat.need.min(seat.limit.unwrap_or(seat.held)),
            &|seat| seat.floor,
            &|seat| seat.need,
            &|seat| seat.held,
            &|_| u64::MAX,
        ];
        let wanted =
            |seat: &Seat| seat.wish.max(seat.need).clamp(seat.floor, seat.ceiling) / unit * unit;
        let mut split = Split::new(self.budgets[resource], count);
        for claim in rounds {
            let seats = self.members.values().map(|member| &member.seats[resource]);
            split.raise_to(seats.map(|seat| claim(seat).min(wanted(seat))));
        }
        for (member, given) in self.members.values_mut().zip(split.given()) {
            member.seats[resource].target = (given / unit * unit).max(least);
        }
    }

    fn settle(&mut self, resource: usize, events: &mut Vec<Event>) {
        self.aim(resource);
        // A small change is not worth a write, unless a bound or the budget needs it.
        let stays = |seat: &Seat| {
            let limit = seat.limit();
            let grain = [Cpus::millis(1).0.max(limit / 64), Bytes::mib(1).0][resource];
            limit.abs_diff(seat.target) < grain && (seat.floor..=seat.ceiling).contains(&limit)
        };
        let seats = self.members.values().map(|member| &member.seats[resource]);
        let lazy = seats.map(|seat| if stays(seat) { seat.limit() } else { seat.target });
        let fits = lazy.fold(0, u64::saturating_add) <= self.budgets[resource];
        for (id, member) in &mut self.members {
            let seat = &mut member.seats[resource];
            if seat.limit == Some(seat.target) || (stays(seat) && fits) {
                continue;
            }
            let (limit, before) = (*seat.limit.insert(seat.target), member.total());
            member.evict();
            if member.announced {
                let written =
                    [Event::CpuLimit(*id, Cpus(limit)), Event::MemoryLimit(*id, Bytes(limit))];
                events.push(written[resource].clone());
                if member.total() < before {
                    events.push(Event::Memory(*id, member.measure(false)));
                }
            }
        }
    }

    fn seat_newcomers(&mut self) {
        let equal = self.budgets[CPU] / self.members.len().max(1) as u64;
        for member in self.members.values_mut().filter(|member| !member.announced) {
            let first = [equal, (member.measure(false).total + FIRST_HEADROOM).0];
            for (seat, first) in member.seats.iter_mut().zip(first) {
                seat.wish = seat.limit.unwrap_or(first);
            }
        }
    }

    fn announce(&mut self, events: &mut Vec<Event>) {
        let (app, [cpu, memory]) = (AppId(0), self.budgets);
        if self.announced.replace(self.budgets) != Some(self.budgets) {
            events.push(Event::Budget(app, Cpus(cpu), Bytes(memory)));
        }
        for (&id, member) in self.members.iter_mut().filter(|(_, member)| !member.announced) {
            member.announced = true;
            member.seats.iter_mut().for_each(|seat| seat.wish = seat.limit());
            let (cpu, memory) = (member.seats[CPU].share(Cpus), member.seats[MEMORY].share(Bytes));
            events.push(Event::Member(Member { id, app, period: PERIOD, cpu, memory }));
            events.push(Event::Memory(id, member.measure(false)));
        }
    }
}

impl Host<Limits> for App {
    fn tend(&mut self, now: Time, events: &mut Vec<Event>) -> Time {
        if self.ticked_at + TICK <= now {
            self.ticked_at = now;
            for (id, member) in &mut self.members {
                member.compute(*id, now, events);
                if let Some(breached) = member.use_memory(now) {
                    events.push(Event::Memory(*id, member.measure(breached)));
                    self.stale = true;
                }
            }
        }
        if std::mem::take(&mut self.stale) {
            self.seat_newcomers();
            self.settle(MEMORY, events);
            self.settle(CPU, events);
            for (id, resource) in self.wishes.drain(..) {
                let seat = &self.members[&id].seats[resource];
                if seat.target < seat.wish - seat.wish / 64 {
                    events.push(Event::Refused(id, Refusal::Budget));
                }
            }
            self.announce(events);
        }
        self.ticked_at + TICK
    }

    fn take(&mut self, _now: Time, decision: &Decision, events: &mut Vec<Event>) {
        let (id, resource, wish) = match *decision {
            Decision::Cpu(id, limit, _) => (id, CPU, limit.0),
            Decision::Memory(id, limit, _) => (id, MEMORY, limit.0),
        };
        let Some(seat) = self.members.get_mut(&id).map(|member| &mut member.seats[resource]) else {
            return events.push(Event::Refused(id, Refusal::Unknown));
        };
        (seat.wish, self.stale) = (wish, true);
        let refusal = match () {
            () if wish > seat.ceiling => Refusal::Ceiling,
            () if wish < seat.floor => Refusal::Floor,
            () if wish < seat.need.min(seat.ceiling) => Refusal::InUse,
            () => return self.wishes.push((id, resource)),
        };
        events.push(Event::Refused(id, refusal));
    }
}

/// Runs one policy over the members of one application. The first run begins with the briefing.
///
/// It has no refills of quota, swap or kills, and reclaim takes no time. A method that is given a
/// member which is not there panics.
pub struct Bench {
    stepper: Stepper<Limits>,
    app: App,
    last_id: u64,
}

impl Bench {
    /// Starts a policy on an application with this budget.
    pub fn new<P: Policy<Subsystem = Limits>>(params: P::Params, cpu: Cpus, memory: Bytes) -> Self {
        let mut bench =
            Self { stepper: Stepper::new::<P>(params), app: App::default(), last_id: 0 };
        bench.set_budget(cpu, memory);
        bench
    }

    /// Changes the budget.
    pub fn set_budget(&mut self, cpu: Cpus, memory: Bytes) {
        (self.app.budgets, self.app.stale) = ([cpu.0, memory.0], true);
    }

    /// Adds a member that has its pinned memory already, and no cache. As on a host, it starts with
    /// an equal share of the CPU, and 64 MiB above its use.
    pub fn add(&mut self, load: Load) -> MemberId {
        self.enrol(load, [CPU, MEMORY].map(|resource| Seat::new(resource, 0, u64::MAX, None)))
    }

    /// Adds a member with floors, ceilings and starting limits of its own.
    pub fn add_with(&mut self, load: Load, cpu: Share<Cpus>, memory: Share<Bytes>) -> MemberId {
        let cpu = Seat::new(CPU, cpu.floor.0, cpu.ceiling.0, Some(cpu.limit.0));
        let memory = Seat::new(MEMORY, memory.floor.0, memory.ceiling.0, Some(memory.limit.0));
        self.enrol(load, [cpu, memory])
    }

    fn enrol(&mut self, load: Load, seats: [Seat; 2]) -> MemberId {
        (self.last_id, self.app.stale) = (self.last_id + 1, true);
        let member = Cgroup { load, seats, pinned: load.pinned, ..Cgroup::default() };
        self.app.members.insert(MemberId(self.last_id), member);
        MemberId(self.last_id)
    }

    /// Takes a member away.
    pub fn remove(&mut self, id: MemberId) {
        if self.app.members.remove(&id).expect("no such member").announced {
            self.stepper.pending.push(Event::Left(id));
        }
        self.app.stale = true;
    }

    /// A member's load, to change between runs.
    pub fn load(&mut self, id: MemberId) -> &mut Load {
        &mut self.app.members.get_mut(&id).expect("no such member").load
    }

    /// Advances the clock.
    pub fn run(&mut self, span: Span) {
        self.app.members.values_mut().for_each(|member| member.outcome = Outcome::default());
        self.stepper.run(&mut self.app, span);
    }

    /// How a member stands after the last run.
    pub fn outcome(&self, id: MemberId) -> Outcome {
        let member = self.app.members.get(&id).expect("no such member");
        Outcome {
            cpu_limit: Cpus(member.seats[CPU].limit()),
            memory_limit: Bytes(member.seats[MEMORY].limit()),
            memory: member.total(),
            ..member.outcome
        }
    }

    transcript!(Event::Refused(_, refusal) => refusal);
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::limits::Reason;
    use crate::stepper::tests::Mute;

    /// They share 2 CPUs and 1,000 MiB, and each has 100 MiB pinned.
    fn pair() -> (Bench, [MemberId; 2]) {
        let mut bench = Bench::new::<Mute<Limits>>((), Cpus::millis(2000), Bytes::mib(1000));
        let load = Load { pinned: Bytes::mib(100), ..Load::default() };
        let [floor, ceiling, limit] = [100, 1500, 500].map(Cpus::millis);
        let memory = Share { floor: Bytes(0), ceiling: Bytes::mib(300), limit: Bytes::mib(200) };
        let ids = [bench.add_with(load, Share { floor, ceiling, limit }, memory), bench.add(load)];
        bench.run(Span::ZERO);
        (bench, ids)
    }

    fn cpu(bench: &mut Bench, id: MemberId, millis: u64) -> Vec<Event> {
        bench.stepper.say(&mut bench.app, Decision::Cpu(id, Cpus::millis(millis), Reason::Slack))
    }

    fn memory(bench: &mut Bench, id: MemberId, mib: u64) -> Vec<Event> {
        bench.stepper.say(&mut bench.app, Decision::Memory(id, Bytes::mib(mib), Reason::Slack))
    }

    #[test]
    fn a_briefing_is_the_budget_and_then_each_member_with_its_memory() {
        let (bench, [_, plain]) = pair();
        let [
            Event::Budget(..),
            Event::Member(_),
            Event::Memory(..),
            Event::Member(member),
            Event::Memory(_, usage),
        ] = bench.heard()
        else {
            panic!("{:?}", bench.heard());
        };
        assert_eq!((member.id, usage.pinned), (plain, Bytes::mib(100)));
        assert_eq!(member.cpu.unwrap().limit, Cpus::ONE);
        assert_eq!(member.memory.unwrap().limit, Bytes::mib(164));
    }

    #[test]
    fn a_wish_out_of_bounds_is_refused_and_gets_the_nearest_limit() {
        let (mut bench, [id, other]) = pair();
        bench.remove(other);
        assert_eq!(cpu(&mut bench, other, 1), [Event::Refused(other, Refusal::Unknown)]);
        for (wish, refusal, limit) in [(50, Refusal::Floor, 100), (1600, Refusal::Ceiling, 1500)] {
            let expected = [Event::Refused(id, refusal), Event::CpuLimit(id, Cpus::millis(limit))];
            assert_eq!(cpu(&mut bench, id, wish), expected);
        }
        let expected =
            [Event::Refused(id, Refusal::InUse), Event::MemoryLimit(id, Bytes::mib(104))];
        assert_eq!(memory(&mut bench, id, 50), expected);
        assert_eq!(cpu(&mut bench, id, 1490), [], "too small a change for a write");
    }

    #[test]
    fn a_wish_over_the_budget_stands_and_is_granted_as_room_appears() {
        let (mut bench, [other, id]) = pair();
        let expected =
            [Event::CpuLimit(id, Cpus::millis(1500)), Event::Refused(id, Refusal::Budget)];
        assert_eq!(cpu(&mut bench, id, 1800), expected);
        bench.remove(other);
        bench.run(Span::ZERO);
        assert_eq!(bench.heard(), [Event::Left(other), Event::CpuLimit(id, Cpus::millis(1800))]);
    }

    #[test]
    fn running_out_is_told_once_for_each_limit_and_an_idle_member_has_no_periods() {
        let (mut bench, [id, _]) = pair();
        bench.run(PERIOD);
        bench.load(id).cpu = Cpus::ONE;
        bench.run(PERIOD * 2);
        let period = Event::Period { member: id, used: Cpus::millis(500), throttled: true };
        assert!(matches!(bench.heard()[0], Event::Exhausted(_, pace) if pace > Cpus::millis(950)));
        assert_eq!(bench.heard()[1..], [period.clone(), period]);
        assert_eq!((bench.outcome(id).cpu_time, bench.outcome(id).throttled), (PERIOD, PERIOD));
    }

    #[test]
    fn evicted_files_refault_and_a_stream_does_not() {
        let (mut bench, [reader, backup]) = pair();
        (bench.load(reader).files, bench.load(backup).stream) = (Bytes::mib(80), true);
        bench.run(Span::secs(1));
        assert_eq!([reader, backup].map(|id| bench.outcome(id).refaulted), [Bytes(0); 2]);
        assert_eq!([reader, backup].map(|id| bench.outcome(id).memory), [180, 164].map(Bytes::mib));
        memory(&mut bench, reader, 150);
        assert_eq!(bench.outcome(reader).memory, Bytes::mib(150));
        bench.run(PERIOD);
        assert_eq!(bench.outcome(reader).refaulted, Bytes::mib(100));
    }

    #[test]
    fn pinned_memory_grows_under_any_policy_and_stalls_at_a_ceiling() {
        let (mut bench, ids) = pair();
        ids.into_iter().for_each(|id| bench.load(id).pinned = Bytes::mib(400));
        bench.run(Span::secs(2));
        bench.run(PERIOD);
        assert_eq!(ids.map(|id| bench.outcome(id).memory), [300, 400].map(Bytes::mib));
        assert_eq!(ids.map(|id| bench.outcome(id).stalled), [PERIOD, Span::ZERO]);
    }

    proptest! {
        #[test]
        fn limits_never_sum_past_the_budget(wishes in prop::collection::vec((0..2usize, 0..2500u64), 0..20)) {
            let (mut bench, ids) = pair();
            for (index, wish) in wishes {
                cpu(&mut bench, ids[index], wish);
                memory(&mut bench, ids[index], wish / 2);
                let [one, other] = ids.map(|id| bench.outcome(id));
                prop_assert!(one.cpu_limit + other.cpu_limit <= Cpus::millis(2000));
                prop_assert!(one.memory_limit + other.memory_limit <= Bytes::mib(1000));
            }
        }
    }
}
