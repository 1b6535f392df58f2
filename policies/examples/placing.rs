//! Prints a table of how well and how fast the place policies pack workloads on 64 nodes.

use std::time::Instant;

use rand::{Rng, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;
use trimtab_policies::place::{Greedy, Solver};
use trimtab_policy::place::{Bench, Bond, Place};
use trimtab_policy::{Bytes, Cpus, Policy, Span};

const CPUS: f64 = 64.0 * 16.0;
const BYTES: f64 = 64.0 * (64u64 << 30) as f64;

/// Sizes are log-normal, and sum to this share of the host's CPUs and of its memory.
fn row<P: Policy<Subsystem = Place>>(count: usize, full: f64) {
    let mut bench = Bench::new::<P>(Default::default(), 64, Cpus::millis(16_000), Bytes(64 << 30));
    let mut random = Xoshiro256PlusPlus::seed_from_u64(1);
    let mut sizes = |total: f64| {
        let draw = |_| (0.8 * random.sample::<f64, _>(rand_distr::StandardNormal)).exp();
        let sizes: Vec<f64> = (0..count).map(draw).collect();
        let scale = total * full / sizes.iter().sum::<f64>();
        sizes.into_iter().map(move |size| size * scale)
    };
    let bond = |index: usize| {
        if index.is_multiple_of(10) { Bond::Apart(index as u32 / 100) } else { Bond::Free }
    };
    for (index, (cpu, memory)) in sizes(CPUS).zip(sizes(BYTES)).enumerate() {
        bench.add(Cpus::ONE * cpu, Bytes(memory as u64), bond(index));
    }
    let began = Instant::now();
    bench.run(Span::ZERO);
    let (took, (cpus, bytes)) = (began.elapsed(), bench.overload());
    let [cpus, bytes] = [f64::from(cpus) / CPUS, bytes.0 as f64 / BYTES].map(|share| 100.0 * share);
    println!(
        "| {} | {count} | {:.0}% | {cpus:.2} | {bytes:.2} | {} |",
        P::NAME,
        100.0 * full,
        took.as_millis()
    );
}

fn main() {
    println!("\nA first placement on 64 nodes. The loads are simulated, and the times native.\n");
    println!(
        "| Policy | Workloads | Host full to | CPU over, % | Memory over, % | Time, ms |\n|---|--:|--:|--:|--:|--:|"
    );
    for (count, full) in [(1000, 0.7), (1000, 0.9), (1000, 0.98), (10_000, 0.98)] {
        row::<Greedy>(count, full);
        row::<Solver>(count, full);
    }
}
