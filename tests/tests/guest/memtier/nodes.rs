//! With two nodes that have a CPU each, and a third that has none.

use rustix::process::Signal;
use rustix::thread::{CpuSet, sched_setaffinity};
use trimtab_tests::cgroup::Cgroup;
use trimtab_tests::daemon::Daemon;
use trimtab_tests::guest::{Process, read, wait_until, write};
use trimtab_tests::memtier::{Zram, config};

use super::{await_words, mib, status};

/// Starts a hot set on CPU 1, where nothing else comes to flush its TLB.
fn alone(db: &Cgroup, args: &str) -> Process {
    write("/proc/sys/kernel/numa_balancing", "0");
    let mut first = CpuSet::new();
    first.set(0);
    sched_setaffinity(None, &first).unwrap();
    Process::ready(&db.enter(&format!("taskset -c 1 trimtab-load hotset {args}")))
}

#[test(NODES)]
fn hot_pages_that_never_leave_the_tlb_are_not_demoted() {
    for slow in ["node:2", "swap"] {
        let (_swap, db) = (Zram::new(64), Cgroup::new("db"));
        let mut process = alone(&db, "5 --no-flush --pause-ms 3");
        let daemon = Daemon::with_config(&config(slow, ""));
        wait_until("a placement", || {
            // A busy host flushes TLBs by itself now and then, so this looks seldom.
            std::thread::sleep(std::time::Duration::from_millis(2300));
            mib("demoted_bytes") > 3.9
        });
        process.await_placed();
        // Of the hot MiB, none has had to come back. The stack's page that is moved does not count.
        assert!(mib("promoted_bytes") + mib("refaulted_bytes") < 0.2, "{}", status());
        process.verify();
        daemon.stop();
    }
}

#[test(NODES)]
fn a_batch_goes_back_to_its_own_node_and_a_cpuset_without_the_slow_one_is_named() {
    let db = Cgroup::new("db");
    let process = alone(&db, "10");
    // So the target as a whole has most on node 0.
    let _lock = db.hotset("2 --locked-mib 30");
    db.set("cpuset.mems", "0-1");
    let daemon = Daemon::with_config(&config("node:2", ""));
    await_words("the cpuset.mems of db lacks node:2");
    db.set("cpuset.mems", "0-2");
    let maps = format!("/proc/{}/numa_maps", process.pid());
    let on = |node: u32| {
        let (text, key) = (read(&maps), format!("N{node}="));
        let words =
            text.lines().filter(|line| !line.contains("file=")).flat_map(str::split_whitespace);
        words.filter_map(|word| word.strip_prefix(&key)?.parse::<f64>().ok()).sum::<f64>() / 256.0
    };
    wait_until("the cold pages to go", || on(2) > 7.5);
    let strays = on(0);
    process.signal(Signal::USR1);
    wait_until("the new hot set to come back", || mib("promoted_bytes") > 1.9);
    assert!(on(0) < strays + 0.3, "{}", read(&maps));
    process.verify();
    daemon.stop();
}
