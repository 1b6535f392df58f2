//! Every subsystem and a card on one host, under seeded random faults. `SOAK_SECONDS` is for both tests together.

mod faults;
mod footprint;
mod world;

use std::time::{Duration, Instant};

use faults::{FAULTS, Soak};
use footprint::Footprint;
use rand::SeedableRng;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use trimtab_tests::daemon::Daemon;
use trimtab_tests::guest::sh;
use world::World;

fn number(variable: &str) -> u64 {
    std::env::var(variable).expect("scripts/test.sh sets it").parse().expect("a number")
}

fn soak(linked: bool) {
    let (span, seed) = (Duration::from_secs(number("SOAK_SECONDS") / 2), number("SEED"));
    println!("\nSEED={seed}");
    let world = World::new();
    let originals = world.settings();
    sh("dmesg --clear").ok();
    let daemon = Daemon::testbed(&world::config(linked, world::ALL, 0));
    let random = SmallRng::seed_from_u64(seed + u64::from(linked));
    let card_agent = world.card.agent();
    let mut soak = Soak { world, daemon, linked, agent: None, card_agent, random };
    soak.calm();
    assert_ne!(soak.world.settings(), originals);

    // The first round has every fault once, so that whatever is made on first use exists.
    let (began, mut rounds, mut early) = (Instant::now(), 0, None);
    while rounds < 2 || began.elapsed() < span {
        let mut faults = FAULTS;
        faults.shuffle(&mut soak.random);
        for (name, fault) in faults {
            println!("{:6.1} s: {name}", began.elapsed().as_secs_f64());
            fault(&mut soak);
            soak.world.check(&soak.daemon);
        }
        rounds += 1;
        soak.calm();
        let footprint = Footprint::least(&soak.daemon);
        println!("{:6.1} s: {footprint:?}", began.elapsed().as_secs_f64());
        early.get_or_insert(footprint);
    }
    let (early, late) = (early.unwrap(), Footprint::await_within(&soak.daemon, early.unwrap()));
    println!(
        "{} faults.\nAfter the first {}: {early:?}\nAt the end: {late:?}",
        rounds * FAULTS.len(),
        FAULTS.len()
    );

    let Soak { world, daemon, .. } = soak;
    daemon.stop();
    assert_eq!(world.settings(), originals);
    // Before its commit 7e0ffb72de8a, Linux can warn there of stale state of its own, under any scheduler.
    let complaints = "dmesg | grep -E 'stall|runtime error|WARNING:|BUG:|Out of memory' | \
        grep -v 'WARNING: .* scx_dsq_insert_commit+'";
    assert_eq!(sh(complaints).out, "");
    world.finish();
}

#[test(SOAK)]
fn locally() {
    soak(false);
}

#[test(SOAK)]
fn over_the_link() {
    soak(true);
}
