//! The tiering policies against a simulated slow node, whose batches stay mapped and are scanned.

use rand::{Rng, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;
use trimtab_policy::memtier::{
    Batches, Decision, Event, Memtier, Pace, Segment, SegmentId, TargetId,
};
use trimtab_policy::{Bytes, Decisions, Instance, Span, Table, Time};

const EPOCH: Span = Span::millis(38_400);
const SEGMENTS: usize = 32;
const BATCHES: usize = SEGMENTS * 64;

struct Bench {
    policy: Box<dyn Instance<Memtier>>,
    random: Xoshiro256PlusPlus,
    round: u64,
    slow: [Batches; SEGMENTS],
    /// Each batch's pace, and the round of its last scan.
    scans: Vec<(Pace, u64)>,
    pending: Vec<Event>,
}

impl Bench {
    fn new(name: &str) -> Self {
        let entry =
            trimtab_policies::memtier::CATALOGUE.iter().find(|entry| entry.name == name).unwrap();
        let mut bench = Self {
            policy: entry.build(&Table::new(), 1).unwrap(),
            random: Xoshiro256PlusPlus::seed_from_u64(2),
            round: 0,
            slow: Default::default(),
            scans: vec![Default::default(); BATCHES],
            pending: vec![Event::Target(TargetId(0), EPOCH)],
        };
        (0..SEGMENTS).for_each(|index| bench.announce(index));
        bench.step();
        bench
    }

    fn announce(&mut self, index: usize) {
        let (id, slow) = (SegmentId(index as u64), self.slow[index]);
        let segment = Segment {
            id,
            target: TargetId(0),
            batch: Bytes::kib(256),
            fast: Batches(!slow.0),
            slow,
        };
        self.pending.push(Event::Segment(segment));
    }

    fn step(&mut self) {
        let (mut out, now) =
            (Decisions::default(), Time(0) + Pace::FASTEST.period(EPOCH) * self.round);
        self.policy.step(now, &std::mem::take(&mut self.pending), &mut out);
        for decision in out.items() {
            let (index, slow) = match *decision {
                Decision::Scan(id, batches, pace) => {
                    batches
                        .iter()
                        .for_each(|index| self.scans[id.0 as usize * 64 + index].0 = pace);
                    continue;
                }
                Decision::Demote(id, batches) => {
                    (id.0 as usize, self.slow[id.0 as usize] | batches)
                }
                Decision::Promote(id, batches) => {
                    (id.0 as usize, self.slow[id.0 as usize] - batches)
                }
                _ => unreachable!(),
            };
            self.slow[index] = slow;
            self.announce(index);
        }
    }

    /// Returns the share of all possible scans that were made.
    fn run(&mut self, epochs: f64, chance: impl Fn(usize) -> f64) -> f64 {
        let (rounds, mut scans) = ((epochs * 128.0) as usize, 0);
        for _ in 0..rounds {
            self.round += 1;
            for segment in 0..SEGMENTS {
                let (mut looked, mut hit) = (Batches(0), Batches(0));
                for (index, (pace, last)) in self.scans[segment * 64..][..64].iter_mut().enumerate()
                {
                    if self.round - *last >= 1 << pace.0 {
                        *last = self.round;
                        looked.insert(index);
                        hit.0 |= u64::from(self.random.random_bool(chance(segment * 64 + index)))
                            << index;
                    }
                }
                scans += looked.len();
                self.pending.push(Event::Scanned {
                    segment: SegmentId(segment as u64),
                    looked,
                    hit,
                });
            }
            self.step();
        }
        scans as f64 / (rounds * BATCHES) as f64
    }

    /// The share of every fifth batch, from this one, that is in the slow tier.
    fn slow_share(&self, fifth: usize) -> f64 {
        let batches = (fifth..BATCHES).step_by(5);
        batches.clone().filter(|batch| self.slow[batch / 64].contains(batch % 64)).count() as f64
            / batches.count() as f64
    }
}

fn hot(fifth: usize, chance: f64) -> impl Fn(usize) -> f64 {
    move |batch| if batch % 5 == fifth { chance } else { 0.0 }
}

#[test]
fn both_find_the_cold_and_follow_a_move_within_two_epochs_whenever_it_comes() {
    for name in ["sol", "age"] {
        for settled in [3.0, 3.25, 3.5, 3.75] {
            let mut bench = Bench::new(name);
            bench.run(settled, hot(0, 0.95));
            assert_eq!([0, 1, 4].map(|fifth| bench.slow_share(fifth)), [0.0, 1.0, 1.0], "{name}");
            bench.run(2.0, hot(1, 0.95));
            let [old, new] = [0, 1].map(|fifth| bench.slow_share(fifth));
            assert!(old > 0.97 && new < 0.01, "{name} at {settled}: {old} {new}");
        }
    }
}

#[test]
fn sol_scans_little_once_it_has_settled() {
    let mut bench = Bench::new("sol");
    bench.run(3.0, hot(0, 0.95));
    let share = bench.run(2.0, hot(0, 0.95));
    assert!(share < 0.08, "{share}");
}

#[test]
fn sol_keeps_lukewarm_batches_in_dram() {
    let mut bench = Bench::new("sol");
    bench.run(4.0, hot(0, 0.2));
    for _ in 0..4 {
        bench.run(1.0, hot(0, 0.2));
        assert!(bench.slow_share(0) < 0.03, "{}", bench.slow_share(0));
    }
}
