//! The warm policies on their bench.

use rand::{Rng, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;
use trimtab_policies::freshen::Freshen;
use trimtab_policy::warm::{Bench, TargetId};
use trimtab_policy::{Span, Time};

fn at_random(seed: u64, mean_s: f64) -> Vec<Time> {
    let (mut random, mut at) = (Xoshiro256PlusPlus::seed_from_u64(seed), Time(0));
    let mut next = || {
        at = at
            + Span::millis(400)
            + Span((random.sample::<f64, _>(rand_distr::Exp1) * mean_s * 1e9) as u64);
        at
    };
    (0..100).map(|_| next()).collect()
}

fn counts(bench: &Bench, id: TargetId) -> [u64; 3] {
    let service = bench.service(id);
    [service.warm, service.cold, service.missed]
}

#[test]
fn a_period_is_learnt_in_four_calls_and_costs_one_wrong_guess_when_it_ends() {
    let mut bench = Bench::new::<Freshen>(Default::default());
    let id = bench
        .add((1..=20).map(|count| Time(0) + Span::secs(60 * count) + Span::millis(count % 2 * 90)));
    bench.run(Span::secs(3600));
    assert_eq!(counts(&bench, id), [16, 4, 1]);
}

#[test]
fn a_chain_that_starts_at_random_has_its_later_stages_warmed() {
    let (mut bench, starts) = (Bench::new::<Freshen>(Default::default()), at_random(1, 30.0));
    let [first, second, third] =
        [0, 150, 300].map(|delay| bench.add(starts.iter().map(|at| *at + Span::millis(delay))));
    bench.run(Span::secs(10_000));
    assert_eq!(counts(&bench, first), [0, 100, 0]);
    assert!(
        [second, third].iter().all(|id| counts(&bench, *id)[0] >= 95),
        "{:?}",
        counts(&bench, third)
    );
}

#[test]
fn a_periodic_chain_is_warmed_as_one_although_warming_its_head_shifts_the_rest() {
    let mut bench = Bench::new::<Freshen>(Default::default());
    let start = |count: u64| Time(0) + Span::secs(20 * count);
    let delay = |count: u64| Span::millis(if count <= 4 { 1900 } else { 30 });
    let first = bench.add((1..=20).map(start));
    let second = bench.add((1..=20).map(|count| start(count) + delay(count)));
    bench.run(Span::secs(401));
    assert_eq!(counts(&bench, first), [16, 4, 0]);
    assert!(counts(&bench, second)[0] >= 16, "{:?}", counts(&bench, second));
}

#[test]
fn services_that_are_called_at_random_are_left_alone() {
    for mean in [1.0, 5.0, 60.0] {
        let mut bench = Bench::new::<Freshen>(Default::default());
        let ids: Vec<TargetId> = (0..10).map(|seed| bench.add(at_random(seed, mean))).collect();
        bench.run(Span::secs(20_000));
        let missed: u64 = ids.iter().map(|id| counts(&bench, *id)[2]).sum();
        assert!(missed <= 20, "{missed} wrong guesses in 1,000 calls, {mean} s apart");
    }
}
