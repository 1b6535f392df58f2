//! One target on a virtual clock, for testing tiering policies without a kernel.
//!
//! It scans what is due in the host's window, moves batches at the target's rate, surveys four times
//! an epoch, and has the host's guard against refaults.
//!
//! It leaves out single pages: a batch is 256 KiB, is all in one tier, and refaults whole. So it has
//! no huge pages, mapped files or swap cache. Nor has it memory pressure, a cgroup's own limits or a
//! DRAM that fills, and DAMON is never lost.

use std::collections::BTreeMap;

use super::{Batches, Decision, Event, Memtier, Pace, Refusal, Segment, SegmentId, TargetId};
use crate::stepper::{Host, Stepper, transcript};
use crate::{Bytes, Policy, Rate, Span, Time};

const BATCH: Bytes = Bytes::kib(256);
const ALL: Batches = Batches(u64::MAX);
/// The most batches that one round scans.
const WINDOW: usize = 2048;
const ROUNDS_PER_SURVEY: u64 = 32;
/// Moves may run this far ahead of the rate.
const BURST: Span = Span::millis(100);
const BAD_READINGS: u32 = 3;

/// Where demoted batches go.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Tier {
    /// A batch there is not scanned. It comes back when it is used, as the next survey tells.
    Swap,
    /// A batch there is scanned, and stays until it is promoted.
    Node,
}

/// A target's settings. The default is swap without end, and otherwise as in the config.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Target {
    /// Its slow tier.
    pub slow: Tier,
    /// How much that tier takes.
    pub room: Bytes,
    /// How often its memory should be placed: from a second to an hour.
    pub epoch: Span,
    /// How fast batches move.
    pub rate: Rate,
    /// The guard's bound.
    pub max_refaults: Rate,
}

impl Default for Target {
    fn default() -> Self {
        Self {
            slow: Tier::Swap,
            room: Bytes(u64::MAX),
            epoch: Span::millis(38_400),
            rate: Rate(256 << 20),
            max_refaults: Rate(16 << 20),
        }
    }
}

/// How a segment is used. The default is not at all.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Load {
    /// The batches that are in use.
    pub hot: Batches,
    /// The chance that each of those is used in a 128th of the epoch, which is how long a scan looks.
    pub chance: f64,
    /// Those that other processes map, and so are not demoted.
    pub shared: Batches,
    /// Those that the kernel will not move either way.
    pub stuck: Batches,
}

impl Load {
    /// These batches are in use all the time, and the others never.
    pub fn hot(hot: Batches) -> Self {
        Self { hot, chance: 1.0, ..Self::default() }
    }
}

/// What happened in the last run. All but the last are counts of batches.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Outcome {
    /// Scanned.
    pub scans: usize,
    /// Moved to the slow tier.
    pub demoted: usize,
    /// Brought back, by the policy or the guard.
    pub promoted: usize,
    /// Used while in the slow tier, in each 128th of the epoch. Under swap, these are the refaults.
    pub slow_uses: usize,
    /// How often the guard began to hold.
    pub guard_trips: usize,
}

struct Region {
    load: Load,
    /// What is in the slow tier, and what the host believes is. They differ from a refault until a survey.
    away: Batches,
    slow: Batches,
    demote: Batches,
    promote: Batches,
    watched: Batches,
    paces: [Pace; Batches::PER_SEGMENT],
    /// The round of each batch's last scan.
    scanned: [Option<u64>; Batches::PER_SEGMENT],
    demoted_at: [Time; Batches::PER_SEGMENT],
}

impl Region {
    fn describe(&self, id: SegmentId) -> Event {
        let (fast, slow) = (ALL - self.slow, self.slow);
        Event::Segment(Segment { id, target: TargetId(0), batch: BATCH, fast, slow })
    }

    /// The host rounds down to a grid of half the period, so that slow batches share rounds.
    fn is_due(&self, index: usize, round: u64) -> bool {
        let period = 1 << self.paces[index].0;
        let grid = u64::max(period / 2, 1);
        self.scanned[index].is_none_or(|last| (last + period) / grid * grid <= round)
    }
}

#[derive(Default)]
struct Guard {
    read_at: Time,
    /// Batches, since then.
    refaults: usize,
    bad_readings: u32,
    until: Time,
    /// When the last hold was first due to end, and its length.
    last: Option<(Time, Span)>,
}

#[derive(Default)]
struct Ward {
    target: Target,
    regions: BTreeMap<SegmentId, Region>,
    /// The next round, and the segment with which its window begins.
    round: u64,
    cursor: u64,
    move_at: Time,
    guard: Guard,
    draws: u64,
    outcome: Outcome,
}

/// From 0 to 1, by SplitMix64. The seed is fixed, so a test that passes once always does.
fn draw(state: &mut u64) -> f64 {
    *state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let mixed = (*state ^ *state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    ((mixed ^ mixed >> 31) >> 11) as f64 / (1u64 << 53) as f64
}

fn refuse(id: SegmentId, batches: Batches, refusal: Refusal, events: &mut Vec<Event>) {
    events.extend((!batches.is_empty()).then_some(Event::Refused(id, batches, refusal)));
}

impl Ward {
    fn round_at(&self) -> Time {
        Time(0) + Pace::FASTEST.period(self.target.epoch) * self.round
    }

    fn reading_at(&self) -> Time {
        self.guard.read_at + Span(self.target.epoch.0 / 16).clamp(Span::secs(1), Span::secs(5))
    }

    fn end_round(&mut self, events: &mut Vec<Event>) {
        for (&segment, region) in &mut self.regions {
            let Load { hot, chance, .. } = region.load;
            let used: Batches = hot.iter().filter(|_| draw(&mut self.draws) < chance).collect();
            self.outcome.slow_uses += (used & region.away).len();
            if self.target.slow == Tier::Swap {
                self.guard.refaults += (used & region.away).len();
                region.away = region.away - used;
            }
            let looked = std::mem::take(&mut region.watched);
            if !looked.is_empty() {
                let hit = looked & used;
                // A demotion that is still waiting was decided on older news.
                region.demote = region.demote - hit;
                self.outcome.scans += looked.len();
                events.push(Event::Scanned { segment, looked, hit });
            }
            if self.round.is_multiple_of(ROUNDS_PER_SURVEY) && region.slow != region.away {
                (region.slow, region.promote) = (region.away, region.promote & region.away);
                events.push(region.describe(segment));
            }
        }
    }

    fn fill_window(&mut self) {
        let (first, mut room) = (SegmentId(self.cursor), WINDOW);
        let turns = self.regions.range(first..).chain(self.regions.range(..first));
        for id in turns.map(|(id, _)| *id).collect::<Vec<_>>() {
            let Some(region) = self.regions.get_mut(&id).filter(|_| room > 0) else { break };
            let visible = if self.target.slow == Tier::Swap { ALL - region.slow } else { ALL };
            let due: Batches = visible.iter().filter(|at| region.is_due(*at, self.round)).collect();
            region.watched = due.iter().take(room).collect();
            region.watched.iter().for_each(|index| region.scanned[index] = Some(self.round));
            room -= region.watched.len();
            self.cursor = id.0 + u64::from(region.watched == due);
        }
    }

    fn take_reading(&mut self, now: Time, events: &mut Vec<Event>) {
        let (guard, epoch) = (&mut self.guard, self.target.epoch);
        let seconds = (now - std::mem::replace(&mut guard.read_at, now)).0 as f64 / 1e9;
        let refaulted = BATCH * std::mem::take(&mut guard.refaults) as f64;
        let bad = refaulted.0 as f64 / seconds > self.target.max_refaults.0 as f64;
        guard.bad_readings = if bad { guard.bad_readings + 1 } else { 0 };
        if guard.bad_readings < BAD_READINGS {
            return;
        }
        if now < guard.until {
            guard.until = guard.until.max(now + epoch);
        } else {
            let recent = guard.last.filter(|(ended, _)| now - *ended < epoch * 8);
            let hold = recent.map_or(epoch, |(_, hold)| (hold * 2).min(epoch * 8));
            (guard.until, guard.last) = (now + hold, Some((now + hold, hold)));
            self.outcome.guard_trips += 1;
        }
        self.cancel_demotions(Refusal::Guard, events);
        let mut away = Vec::new();
        for (id, region) in &self.regions {
            let batches = (region.slow - region.promote).iter();
            away.extend(batches.map(|index| (region.demoted_at[index], *id, index)));
        }
        away.sort_unstable();
        for (_, id, index) in &away[away.len() * 3 / 4..] {
            self.regions.entry(*id).and_modify(|region| region.promote.insert(*index));
        }
    }

    fn cancel_demotions(&mut self, refusal: Refusal, events: &mut Vec<Event>) {
        for (id, region) in &mut self.regions {
            refuse(*id, std::mem::take(&mut region.demote), refusal, events);
        }
    }

    /// Moves some of one segment's batches, promotions first. Says whether any were waiting.
    fn make_move(&mut self, now: Time, events: &mut Vec<Event>) -> bool {
        let taken: usize = self.regions.values().map(|region| region.away.len()).sum();
        let room = ((self.target.room.0 / BATCH.0) as usize).saturating_sub(taken);
        let waiting =
            self.regions.iter_mut().filter(|(_, it)| !(it.demote | it.promote).is_empty());
        let Some((&id, region)) = waiting.min_by_key(|(_, it)| it.promote.is_empty()) else {
            return false;
        };
        let cost = Span(BATCH.0 * Span::secs(1).0 / self.target.rate.0.max(1));
        let most = (BURST.0 / cost.0.max(1)).max(1) as usize;
        let (before, stuck) = (region.slow, region.load.stuck);
        let (batches, shared, moved);
        if !region.promote.is_empty() {
            (batches, shared) = (region.promote.iter().take(most).collect::<Batches>(), Batches(0));
            moved = (batches - stuck) & region.away;
            (region.away, region.slow) = (region.away - moved, region.slow - (batches - stuck));
            self.outcome.promoted += moved.len();
        } else if room > 0 {
            batches = region.demote.iter().take(most.min(room)).collect();
            shared = batches & region.load.shared;
            moved = batches - stuck - shared;
            (region.away, region.slow) = (region.away | moved, region.slow | moved);
            moved.iter().for_each(|index| region.demoted_at[index] = now);
            self.outcome.demoted += moved.len();
        } else {
            self.cancel_demotions(Refusal::Full, events);
            return true;
        }
        (region.demote, region.promote) = (region.demote - batches, region.promote - batches);
        self.move_at = self.move_at.max(now) + cost * moved.len() as u64;
        events.extend((region.slow != before).then(|| region.describe(id)));
        refuse(id, shared, Refusal::Shared, events);
        refuse(id, (batches & stuck) - shared, Refusal::Stuck, events);
        true
    }
}

impl Host<Memtier> for Ward {
    fn tend(&mut self, now: Time, events: &mut Vec<Event>) -> Time {
        if self.round_at() <= now {
            self.end_round(events);
            self.fill_window();
            self.round += 1;
        }
        if self.reading_at() <= now {
            self.take_reading(now, events);
        }
        while self.move_at < now + BURST && self.make_move(now, events) {}
        let due = self.round_at().min(self.reading_at());
        if self.move_at > now { due.min(self.move_at) } else { due }
    }

    fn take(&mut self, now: Time, decision: &Decision, events: &mut Vec<Event>) {
        let (Decision::Scan(id, batches, _)
        | Decision::Demote(id, batches)
        | Decision::Promote(id, batches)) = *decision
        else {
            return;
        };
        let Some(region) = self.regions.get_mut(&id) else {
            return refuse(id, batches, Refusal::Unknown, events);
        };
        match *decision {
            // It gives no readings, so no request has anything to take.
            Decision::Reclaim { .. } => {}
            Decision::Scan(_, _, pace) => {
                batches.iter().for_each(|index| region.paces[index] = pace.min(Pace::SLOWEST));
            }
            Decision::Demote(..) if now < self.guard.until => {
                refuse(id, batches, Refusal::Guard, events);
            }
            Decision::Demote(..) => {
                region.demote = region.demote | (batches - region.slow);
                region.promote = region.promote - batches;
                refuse(id, batches & region.slow, Refusal::Unknown, events);
            }
            Decision::Promote(..) => {
                region.promote = region.promote | (batches & region.slow);
                region.demote = region.demote - batches;
                refuse(id, batches - region.slow, Refusal::Unknown, events);
            }
        }
    }
}

/// Runs one policy over the segments of one target. The first run begins with the briefing.
///
/// A batch is all in one tier, and the guard goes by refaults alone. A method that is given a segment
/// which is not there panics.
pub struct Bench {
    stepper: Stepper<Memtier>,
    ward: Ward,
    last_id: u64,
}

impl Bench {
    /// Starts a policy on a target with no memory yet. Panics at an epoch that the config refuses.
    pub fn new<P: Policy<Subsystem = Memtier>>(params: P::Params, target: Target) -> Self {
        let (epoch, epochs) = (target.epoch, Span::secs(1)..=Span::secs(3600));
        assert!(
            epochs.contains(&epoch),
            "an epoch of {epoch} is out of range; choose from 1s to 1h"
        );
        let mut stepper = Stepper::new::<P>(params);
        stepper.pending.push(Event::Target(TargetId(0), epoch));
        Self { stepper, ward: Ward { target, ..Ward::default() }, last_id: 0 }
    }

    /// Maps a segment, with all 64 of its batches in DRAM.
    pub fn add(&mut self, load: Load) -> SegmentId {
        self.last_id += 1;
        let [away, slow, demote, promote, watched] = [Batches(0); 5];
        let region = Region {
            load,
            away,
            slow,
            demote,
            promote,
            watched,
            paces: [Pace::FASTEST; _],
            scanned: [None; _],
            demoted_at: [Time(0); _],
        };
        let id = SegmentId(self.last_id);
        self.stepper.pending.push(region.describe(id));
        self.ward.regions.insert(id, region);
        id
    }

    /// Unmaps a segment.
    pub fn remove(&mut self, id: SegmentId) {
        self.ward.regions.remove(&id).expect("no such segment");
        self.stepper.pending.push(Event::Gone(id));
    }

    /// A segment's load, to change between runs.
    pub fn load(&mut self, id: SegmentId) -> &mut Load {
        &mut self.ward.regions.get_mut(&id).expect("no such segment").load
    }

    /// Advances the clock.
    pub fn run(&mut self, span: Span) {
        self.ward.outcome = Outcome::default();
        self.stepper.run(&mut self.ward, span);
    }

    /// A segment's batches that are in the slow tier now.
    pub fn slow(&self, id: SegmentId) -> Batches {
        self.ward.regions.get(&id).expect("no such segment").away
    }

    /// What happened in the last run.
    pub fn outcome(&self) -> Outcome {
        self.ward.outcome
    }

    transcript!(Event::Refused(_, _, refusal) => refusal);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stepper::tests::Mute;

    const ROUND: Span = Span::millis(300);

    fn one(target: Target, load: Load) -> (Bench, SegmentId) {
        let mut bench = Bench::new::<Mute<Memtier>>((), target);
        let id = bench.add(load);
        (bench, id)
    }

    fn refused(bench: &mut Bench, decision: Decision) -> Vec<(u64, Refusal)> {
        let refusal = |event| match event {
            Event::Refused(_, batches, refusal) => Some((batches.0, refusal)),
            _ => None,
        };
        bench.stepper.say(&mut bench.ward, decision).into_iter().filter_map(refusal).collect()
    }

    #[test]
    fn batches_that_stay_come_back_with_the_reason() {
        let load = Load { shared: Batches(0b1), stuck: Batches(0b10), ..Load::default() };
        let (mut bench, id) = one(Target { room: BATCH * 4.0, ..Target::default() }, load);
        assert_eq!(
            refused(&mut bench, Decision::Demote(id, Batches(0xff))),
            [(0b1, Refusal::Shared), (0b10, Refusal::Stuck), (0xc0, Refusal::Full)]
        );
        assert_eq!(bench.slow(id), Batches(0b11_1100));
        let again = Decision::Demote(id, Batches(0b100));
        assert_eq!(refused(&mut bench, again), [(0b100, Refusal::Unknown)]);
        let back = Decision::Promote(id, Batches(0b101));
        assert_eq!(refused(&mut bench, back), [(0b1, Refusal::Unknown)]);
        assert_eq!(bench.slow(id), Batches(0b11_1000));
        bench.remove(id);
        assert_eq!(refused(&mut bench, back), [(0b101, Refusal::Unknown)]);
    }

    #[test]
    fn scans_keep_to_their_paces_and_take_turns_at_the_window() {
        let (mut bench, id) = one(Target::default(), Load::default());
        refused(&mut bench, Decision::Scan(id, ALL - Batches(1), Pace(200)));
        bench.run(ROUND * 128);
        assert_eq!(bench.outcome().scans, 128 + 63 * 4);

        let (mut bench, _) = one(Target::default(), Load::default());
        let last = (1..64).map(|_| bench.add(Load::hot(ALL))).last().unwrap();
        bench.run(ROUND * 2);
        assert_eq!(bench.outcome().scans, 2 * WINDOW);
        assert_eq!(
            bench.heard().last(),
            Some(&Event::Scanned { segment: last, looked: ALL, hit: ALL })
        );
    }

    #[test]
    fn moves_keep_to_the_rate_and_a_hit_cancels_one_that_waits() {
        let target = Target { rate: Rate(BATCH.0 * 10), ..Target::default() };
        let (mut bench, id) = one(target, Load::hot(Batches(1 << 63)));
        refused(&mut bench, Decision::Demote(id, ALL));
        bench.run(Span::secs(2));
        assert_eq!(bench.outcome().demoted, 20);
        bench.run(Span::secs(9));
        assert_eq!((bench.slow(id).len(), bench.outcome().slow_uses), (63, 0));
    }

    #[test]
    fn a_used_batch_stays_on_a_node_and_comes_back_from_swap_by_the_next_survey() {
        for (slow, uses, left) in [(Tier::Node, 31, ALL), (Tier::Swap, 1, ALL - Batches(1))] {
            let (mut bench, id) = one(Target { slow, ..Target::default() }, Load::hot(Batches(1)));
            refused(&mut bench, Decision::Demote(id, ALL));
            let told =
                |bench: &Bench| bench.heard().iter().any(|it| matches!(it, Event::Segment(_)));
            bench.run(ROUND * 31);
            assert_eq!(
                (bench.outcome().slow_uses, bench.slow(id), told(&bench)),
                (uses, left, false)
            );
            bench.run(ROUND);
            assert_eq!(told(&bench), slow == Tier::Swap);
        }
    }

    #[test]
    fn the_guard_lets_a_burst_pass_and_holds_for_an_epoch_after_three_bad_readings() {
        let target = Target { max_refaults: Rate(4096), ..Target::default() };
        let (mut bench, id) = one(target, Load::hot(Batches(0)));
        refused(&mut bench, Decision::Demote(id, ALL));
        let trips = [0b1, 0b1, 0b11, 0b111, 0b1111].map(|hot| {
            bench.load(id).hot = Batches(hot);
            bench.run(ROUND * 8);
            bench.outcome().guard_trips
        });
        assert_eq!((trips, bench.outcome().promoted), ([0, 0, 0, 0, 1], 16));
        let demote = Decision::Demote(id, Batches(1 << 63));
        assert_eq!(refused(&mut bench, demote), [(1 << 63, Refusal::Guard)]);
        bench.run(target.epoch);
        assert_eq!(refused(&mut bench, demote), []);
    }
}
