//! For every kernel.

use rustix::process::Signal;
use trimtab_tests::cgroup::Cgroup;
use trimtab_tests::daemon::{CONFIG, Daemon};
use trimtab_tests::guest::{read, sh, wait_until, write};
use trimtab_tests::memtier::{DAMON_STAT, KDAMONDS, Zram, config};

use super::{await_words, damon_is_as_found, mib, status};
use crate::assert_near;

#[test(KERNELS)]
fn cold_pages_of_every_kind_go_to_swap_as_processes_come_and_go() {
    let (_swap, db) = (Zram::new(256), Cgroup::new("db"));
    write("/proc/sys/vm/nr_hugepages", "2");
    let mut first = db.hotset("20 --locked-mib 4 --hugetlb --guard-mib 512");
    let daemon = Daemon::with_config(&config("swap", ""));
    let mut later = ["10 --kind shared", "10 --kind file"].map(|args| db.hotset(args));
    let mut forked = db.hotset("10 --fork");
    [&mut first].into_iter().chain(&mut later).for_each(|process| process.await_placed());
    wait_until("the status to agree with the kernel", || {
        (mib("slow_bytes") - db.mib("memory.swap.current")).abs() < 1.0
    });
    assert!(db.mib("memory.swap.current") > 22.0 && mib("demoted_bytes") > 30.0);
    assert_eq!([mib("locked_bytes"), mib("hugetlb_bytes")], [4.0, 2.0]);
    let tracked = status()["targets"][0]["batches"].as_f64().unwrap() * mib("batch_bytes");
    assert!(tracked < 256.0, "guard pages are no memory, yet {tracked} MiB is tracked");
    wait_until("shared pages to be reported", || mib("shared_bytes") > 8.0);
    assert!(
        forked.placement().cold_away < 0.05 && status()["refused"]["shared"].as_u64() > Some(0)
    );

    // The child, which nobody named, is left with the pages.
    forked.verify();
    first.signal(Signal::USR1);
    wait_until("the child's pages to go", || db.mib("memory.swap.current") > 32.0);
    first.await_placed();
    assert!(mib("refaulted_bytes") > 3.0 && status()["targets"][0]["guard_trips"] == 0);
    [first].into_iter().chain(later).for_each(|process| process.verify());
    db.set("cgroup.kill", "1");
    wait_until("no stale state", || status()["targets"][0]["batches"] == 0);
    daemon.stop();
    assert!(damon_is_as_found());
    write("/proc/sys/vm/nr_hugepages", "0");
}

#[test(KERNELS)]
fn cold_pages_go_to_a_node_of_drams_own_tier_and_hot_ones_come_back() {
    write("/proc/sys/kernel/numa_balancing", "0");
    assert_eq!(read("/sys/devices/virtual/memory_tiering/memory_tier4/nodelist"), "0-1");
    let db = Cgroup::new("db");
    let (mut alone, mut forked) = (db.hotset("20"), db.hotset("10 --fork"));
    let daemon = Daemon::with_config(&config("node:1", ""));
    alone.await_placed();
    // Its child uses none of the pages, which must not cost the parent its hot ones.
    forked.await_placed();
    alone.signal(Signal::USR1);
    alone.await_placed();
    assert_near("promoted", mib("promoted_bytes"), 4.0, 1.0);
    assert_eq!(forked.placement().hot_away, 0.0);

    let on_node_1 = |pid: u32| {
        let maps = read(&format!("/proc/{pid}/numa_maps"));
        // The pages of its program are in the page cache on another cgroup's account.
        maps.lines()
            .filter(|line| !line.contains("file="))
            .flat_map(str::split_whitespace)
            .filter_map(|word| word.strip_prefix("N1=")?.parse::<f64>().ok())
            .sum::<f64>()
            / 256.0
    };
    wait_until("the status to agree with numa_maps", || {
        (mib("slow_bytes") - on_node_1(alone.pid()) - on_node_1(forked.pid())).abs() < 1.5
    });
    [alone, forked].into_iter().for_each(|process| process.verify());
    daemon.stop();
}

#[test(KERNELS)]
fn another_user_of_damon_is_named_and_left_alone_and_so_is_a_missing_tier() {
    let run = |slow: &str| {
        write(CONFIG, &config(slow, ""));
        sh(&format!("trimtab run --config {CONFIG}"))
    };
    run("swap").refused("has no swap");
    run("node:7").refused("no NUMA node 7");
    run("node:0").refused("cannot be the slow tier");
    assert!(damon_is_as_found());

    // As damo does, this keeps the folders that are there already. The first time, a round is on.
    let db = Cgroup::new("db");
    let _process = db.hotset("2 --pause-ms 1000");
    let daemon = Daemon::with_config(&config("node:1", "").replace("'2s'", "'1h'"));
    let take_over = || {
        let start = "echo 1 >contexts/0/targets/nr_targets && echo 1 >contexts/0/targets/0/pid_target && echo on >state";
        wait_until("DAMON to be let go", || {
            sh(&format!("cd {KDAMONDS}/0 && {start}")).code == Some(0)
        });
        let theirs = read(&format!("{KDAMONDS}/0/pid"));
        await_words(&format!("its kdamond is process {theirs}"));
        theirs
    };
    wait_until("a round", || {
        std::fs::read_to_string(format!("{KDAMONDS}/0/state")).is_ok_and(|state| state == "on\n")
    });
    take_over();
    sh("trimtab status").refused("memtier is halted");
    sh(&format!("echo off >{KDAMONDS}/0/state && echo 0 >{KDAMONDS}/nr_kdamonds")).ok();
    wait_until("DAMON to be ours again", || status()["halted"].is_null());
    daemon.stop();
    assert!(damon_is_as_found());

    let daemon = Daemon::with_config(&config("node:1", ""));
    let theirs = take_over();
    daemon.stop();
    run("node:1").refused(&format!("process {theirs}"));
    assert_eq!(
        [read(&format!("{KDAMONDS}/0/state")), read(&format!("{KDAMONDS}/0/pid"))],
        ["on".to_owned(), theirs]
    );

    write(&format!("{KDAMONDS}/0/state"), "off");
    write(&format!("{KDAMONDS}/nr_kdamonds"), "0");
    let _ = std::fs::write(DAMON_STAT, "Y");
    assert!(damon_is_as_found());
}
