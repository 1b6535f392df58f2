//! Timer interrupts, on an idle host and for a lone task on CPU 1, which is of nohz_full.

use trimtab_tests::cgroup::Cgroup;
use trimtab_tests::daemon::{Daemon, sched};
use trimtab_tests::guest::{Process, rates, read, wait_until};
use trimtab_tests::load::spin::Report;
use trimtab_tests::memtier::DAMON_STAT;

use crate::{assert_near, spin};

/// In a second, on each CPU.
fn interrupts<const N: usize>(seconds: f64) -> [f64; N] {
    rates(seconds, || {
        let all = read("/proc/interrupts");
        let mut counts = all.split_once("LOC:").unwrap().1.split_whitespace();
        std::array::from_fn(|_| counts.next().unwrap().parse().unwrap())
    })
}

#[test(AT_REST)]
fn an_idle_host_is_left_to_sleep() {
    // Its sampling speeds up and slows down by itself.
    let was = std::fs::read_to_string(DAMON_STAT);
    let _ = std::fs::write(DAMON_STAT, "N");
    // The quietest window, since what went before leaves work for RCU and the file systems.
    let quietest = || (0..4).map(|_| interrupts::<2>(20.0).iter().sum()).fold(f64::MAX, f64::min);
    let daemon = Daemon::start("fair");
    let ours = quietest();
    daemon.finish();
    let kernel = quietest();
    let _ = was.map(|was| std::fs::write(DAMON_STAT, was));
    println!("{ours:.1} timer interrupts a second, against the kernel's {kernel:.1}");
    assert!(ours <= kernel + 2.0);
}

#[test(NOHZ_FULL)]
fn a_lone_task_has_no_tick_until_it_has_company_or_a_quota() {
    let group = Cgroup::new("lone");
    let lone = group.spin("--cpus 1 --burst-us 1000");
    let [_, kernel] = interrupts(1.0);
    let daemon = Daemon::shared(&sched("fair", ""));
    let is_tickless = |when: &str| {
        lone.await_cpu_time(0.1);
        let billed = || daemon.count("/classes/0/run_ns") as f64 / 1e9;
        let (before, [_, ours]) = (billed(), interrupts(1.0));
        println!("{when}: {ours:.0} timer interrupts a second, against the kernel's {kernel:.0}");
        assert!(ours <= 10.0 && billed() - before > 0.9);
    };
    is_tickless("alone");
    for policy in ["fair", "shinjuku", "fifo"] {
        daemon.swap(policy).ok();
        let other = spin("--cpus 1 --burst-us 1000");
        other.await_cpu_time(0.1);
        let shares = rates(1.0, || [&lone, &other].map(Process::cpu_time));
        shares.into_iter().for_each(|share| assert_near(policy, share, 0.5, 0.12));
        drop(other);
        is_tickless(policy);
    }
    daemon.swap("fair").ok();
    // A quota that it cannot use up only brings the tick back.
    group.set("cpu.max", "200000 100000");
    wait_until("the tick", || interrupts::<2>(0.2)[1] > 100.0);
    println!("with a loose quota: {:.0} timer interrupts a second", interrupts::<2>(1.0)[1]);
    group.set("cpu.max", "20000 100000");
    wait_until("the quota", || rates(0.2, || [group.usage()])[0] < 0.5);
    assert_near("use under a quota", rates(1.0, || [group.usage()])[0], 0.2, 0.03);
    group.set("cpu.max", "max");
    is_tickless("with the quota lifted");
    daemon.finish();
}

#[test(ONE)]
fn a_task_that_runs_out_of_quota_on_an_idle_host_goes_on_in_the_next_period() {
    let group = Cgroup::new("small").with("cpu.max", "2000 20000");
    let daemon = Daemon::shared(&sched("fair", ""));
    // Each nap is long enough for the scheduler to rest, and each burst needs three periods.
    let task = group.spin("--nap-us 2300000 --burst-us 5000");
    assert!(rates(12.0, || [task.cpu_time()])[0] * 12.0 > 0.01);
    let longest = task.finish::<Report>().longest_gap_ms;
    println!("the longest burst took {longest:.0} ms");
    assert!(longest < 100.0);
    daemon.finish();
}
