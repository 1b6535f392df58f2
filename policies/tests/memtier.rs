//! The tiering policies on their bench.

use trimtab_policies::memtier::age::{self, Age};
use trimtab_policies::memtier::sol::Sol;
use trimtab_policy::memtier::{Batches, Bench, Load, Memtier, SegmentId, Target, Tier};
use trimtab_policy::{Policy, Rate, Span};

const EPOCH: Span = Span::millis(38_400);
const SEGMENTS: usize = 32;
const BATCHES: usize = SEGMENTS * 64;

struct Heap {
    bench: Bench,
    segments: [SegmentId; SEGMENTS],
}

/// Of every fifth batch of the heap, from this one, those in a segment.
fn fifth_of(segment: usize, fifth: usize) -> Batches {
    (0..64).filter(|index| (segment * 64 + index) % 5 == fifth).collect()
}

impl Heap {
    /// Moves take no time, so that a placement can be judged as its epoch ends.
    fn new<P: Policy<Subsystem = Memtier>>(params: P::Params, slow: Tier) -> Self {
        let target = Target { slow, epoch: EPOCH, rate: Rate(1 << 40), ..Target::default() };
        let mut bench = Bench::new::<P>(params, target);
        Self { segments: std::array::from_fn(|_| bench.add(Load::default())), bench }
    }

    fn on_a_node<P: Policy<Subsystem = Memtier>>() -> Self {
        Self::new::<P>(Default::default(), Tier::Node)
    }

    /// Uses one fifth. Returns the share of all possible scans that were made.
    fn run(&mut self, epochs: f64, fifth: usize, chance: f64) -> f64 {
        for (index, id) in self.segments.into_iter().enumerate() {
            *self.bench.load(id) = Load { chance, ..Load::hot(fifth_of(index, fifth)) };
        }
        self.bench.run(Span((EPOCH.0 as f64 * epochs) as u64));
        self.bench.outcome().scans as f64 / (epochs * 128.0 * BATCHES as f64)
    }

    /// The share of a fifth that is in the slow tier.
    fn slow_share(&self, fifth: usize) -> f64 {
        let slow = |(index, id)| (self.bench.slow(id) & fifth_of(index, fifth)).len();
        let slow: usize = self.segments.into_iter().enumerate().map(slow).sum();
        slow as f64 / (fifth..BATCHES).step_by(5).count() as f64
    }
}

#[test]
fn both_find_the_cold_and_follow_a_move_within_two_epochs_whenever_it_comes() {
    for settled in [3.0, 3.25, 3.5, 3.75] {
        for (name, mut heap) in
            [("sol", Heap::on_a_node::<Sol>()), ("age", Heap::on_a_node::<Age>())]
        {
            heap.run(settled, 0, 0.95);
            assert_eq!([0, 1, 4].map(|fifth| heap.slow_share(fifth)), [0.0, 1.0, 1.0], "{name}");
            heap.run(2.0, 1, 0.95);
            let [old, new] = [0, 1].map(|fifth| heap.slow_share(fifth));
            assert!(old > 0.97 && new < 0.01, "{name} at {settled}: {old} {new}");
        }
    }
}

#[test]
fn sol_scans_little_once_it_has_settled_and_age_goes_on() {
    let [sol, age] = [Heap::on_a_node::<Sol>(), Heap::on_a_node::<Age>()].map(|mut heap| {
        heap.run(3.0, 0, 0.95);
        heap.run(2.0, 0, 0.95)
    });
    assert!(sol < 0.08 && age > 0.24, "{sol} {age}");
}

#[test]
fn sol_keeps_lukewarm_batches_in_dram() {
    let mut heap = Heap::on_a_node::<Sol>();
    heap.run(4.0, 0, 0.2);
    for _ in 0..4 {
        heap.run(1.0, 0, 0.2);
        assert!(heap.slow_share(0) < 0.03, "{}", heap.slow_share(0));
    }
}

#[test]
fn a_hasty_threshold_sends_lukewarm_batches_to_swap_and_back_and_sol_does_not() {
    let hasty = Heap::new::<Age>(age::Params { idle: 0.05, ..Default::default() }, Tier::Swap);
    let [sol, hasty] = [Heap::new::<Sol>(Default::default(), Tier::Swap), hasty].map(|mut heap| {
        heap.run(6.0, 0, 0.2);
        assert_eq!(heap.slow_share(1), 1.0);
        heap.bench.outcome().slow_uses
    });
    assert!(hasty > 1000 && sol < hasty / 20, "{sol} {hasty}");
}
