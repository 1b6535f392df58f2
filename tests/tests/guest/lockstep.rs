//! On CPUs that each run an instruction a nanosecond, where times between CPUs mean something.

use std::sync::Barrier;
use std::time::Instant;

use trimtab_tests::daemon::{Daemon, sched};
use trimtab_tests::guest::sh;
use trimtab_tests::load::{become_realtime, mix, nops};

use crate::{assert_near, pin};

/// The milliseconds that a fixed loop takes on each of these CPUs at once.
fn loops(cpus: &[usize]) -> Vec<f64> {
    let start = &Barrier::new(cpus.len());
    let timed = |cpu: usize| {
        pin(0, &[cpu]).unwrap();
        become_realtime();
        start.wait();
        let began = Instant::now();
        (0..400_000).for_each(|_| nops());
        began.elapsed().as_secs_f64() * 1e3
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = cpus.iter().map(|cpu| scope.spawn(move || timed(*cpu))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[test(LOCKSTEP)]
fn a_fixed_loop_takes_the_same_time_on_every_cpu_alone_or_together() {
    let times = [[0].as_slice(), &[1], &[2], &[3], &[0, 1, 2, 3]].map(loops).concat();
    assert_near("26 million instructions, in ms", times[0], 26.2, 1.0);
    times.iter().for_each(|time| assert_near("against the first", time / times[0], 1.0, 0.01));
}

#[test(LOCKSTEP)]
fn fifo_makes_its_own_decisions_for_waves_mix() {
    let daemon = Daemon::shared(&sched("fifo", ""));
    sh("trimtab-load mix --load 2 --seconds 0.4").json::<mix::Report>();
    let [fallbacks, transactions] =
        ["/fallback_dispatches", "/transactions/committed"].map(|pointer| daemon.count(pointer));
    assert!(fallbacks * 100 < transactions, "{fallbacks} against {transactions}");
    assert_eq!(daemon.count("/fallbacks"), 0);
    daemon.finish();
}
