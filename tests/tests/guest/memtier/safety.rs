//! The guard, full tiers, the rate, and failures.

use rustix::process::Signal;
use trimtab_tests::cgroup::Cgroup;
use trimtab_tests::daemon::{Daemon, sched};
use trimtab_tests::guest::{Process, rates, sh, wait_until};
use trimtab_tests::limits::blank_file;
use trimtab_tests::memtier::{Zram, config};

use super::{await_words, damon_is_as_found, mib, status};
use crate::assert_near;

#[test(TIERED)]
fn the_guard_stops_demotions_and_brings_pages_back_when_the_target_refaults() {
    let (_swap, db) = (Zram::new(256), Cgroup::new("db"));
    let mut process = db.hotset("50 --stray");
    let daemon = Daemon::testbed(&config("swap", "max_refaults = '128KiB'"));
    wait_until("pages to go", || db.mib("memory.swap.current") > 30.0);
    await_words("over the bound of 128KiB");
    sh("trimtab swap memtier puppet act=demote").ok();
    // A trip brings back a quarter of the 40 MiB. By itself it reads back half a MiB a second.
    // A second quarter follows only if its next reads miss the first, which is down to chance.
    wait_until("pages to be brought back", || mib("promoted_bytes") > 7.0);
    let away = process.placement().cold_away;
    assert!(away < 0.85, "{away} of the cold pages are away");
    wait_until("a refused demotion", || status()["refused"]["guard"].as_u64() > Some(0));
    assert!(sh("trimtab why db").ok().contains("has demotions stopped and pages brought back"));
    process.verify();
    daemon.stop();
}

#[test(TIERED)]
fn a_full_tier_harms_nothing_and_moves_keep_to_the_rate() {
    let (_swap, db) = (Zram::new(24), Cgroup::new("db"));
    let process = db.hotset("40");
    let daemon = Daemon::with_config(&config("swap", "rate = '8MiB'"));
    wait_until("pages to go", || db.mib("memory.swap.current") > 1.0);
    assert_near("MiB a second", rates(1.0, || [db.mib("memory.swap.current")])[0], 8.0, 1.5);
    await_words("swap has no room for more");
    assert!(status()["refused"]["full"].as_u64() > Some(0) && db.mib("memory.swap.current") < 17.0);

    // Here there is room, and the kernel still leaves the pages where they are.
    process.verify();
    db.set("memory.swap.max", "0");
    let process = db.hotset("10");
    wait_until("stuck pages", || status()["refused"]["stuck"].as_u64() > Some(20));
    process.verify();

    db.set("memory.swap.max", "max");
    db.set("memory.swap.high", "4M");
    let process = db.hotset("10");
    await_words("its memory.swap.high has no room");
    assert_eq!(db.number("memory.swap.events", "high"), 0.0);
    process.verify();

    daemon.reload(&config("node:1", "")).ok();
    let process = db.hotset("160 --pause-ms 5");
    await_words("node:1 has no room for more");
    process.verify();
    assert_eq!(db.oom_kills(), 0.0);
    daemon.stop();
}

#[test(TIERED)]
fn damon_is_given_back_when_the_daemon_hangs_or_dies_and_a_lost_policy_moves_nothing() {
    let (_swap, db) = (Zram::new(256), Cgroup::new("db"));
    let mut process = db.hotset("10");
    let daemon =
        Daemon::testbed(&config("swap", "[memtier]\npolicy = 'puppet'\nparams.act = 'panic'"));
    await_words("panicked");
    assert_eq!(db.mib("memory.swap.current"), 0.0);
    sh("trimtab swap memtier sol").ok();
    daemon.process.signal(Signal::STOP);
    wait_until("the guardian", damon_is_as_found);
    daemon.process.signal(Signal::CONT);
    process.await_placed();
    sh("trimtab status").ok();
    daemon.process.signal(Signal::KILL);
    wait_until("the guardian", damon_is_as_found);
    process.verify();
    wait_until("the guardian to finish", || sh("pgrep -x tt-guardian -r S,R,D").code == Some(1));
    sh("trimtab restore").ok();
}

#[test(TIERED)]
fn all_three_subsystems_run_on_one_cgroup() {
    let (_swap, db) = (Zram::new(256), Cgroup::new("db"));
    let mut process = db.hotset("60");
    let limits = "[[limits.app]]\nname = 'db'\ncgroups = ['db']\ncpu = 0.5\nmemory = '256MiB'\n";
    let daemon = Daemon::with_config(&config("swap", &(sched("fair", "") + limits)));
    process.await_placed();
    wait_until("the limit to follow", || db.mib("memory.high") < 90.0);

    // A backup in the same cgroup is held at its limit, and what that costs it is not memtier's doing.
    let backup = blank_file("backup", 300);
    let line =
        format!("sh -c 'while sleep 0.3; do dd if={backup} of=/dev/null bs=1M status=none; done'");
    let _reader = Process::spawn(&db.enter(&line));
    wait_until("refaults at the limit", || db.refaulted_mib() > 1500.0);
    assert_eq!(status()["targets"][0]["guard_trips"], 0);
    assert!(process.placement().cold_away > 0.9);
    process.verify();
    assert_eq!(db.oom_kills(), 0.0);
    daemon.finish();
}
