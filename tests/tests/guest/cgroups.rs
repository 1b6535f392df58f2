//! cpu.weight and cpu.max, which the kernel leaves to the sched_ext scheduler.

use std::os::unix::fs::MetadataExt;
use std::time::Instant;

use serde_json::Value;
use trimtab_tests::cgroup::Cgroup;
use trimtab_tests::daemon::{Daemon, sched};
use trimtab_tests::guest::{rates, read, sh, wait_until};

use crate::{POLICIES, assert_near};

/// One CPU is contended, and the others are left to the test.
const BUSY: &str = "--cpus 1 --burst-us 500";

/// A slot of the pinned map of cgroups.
fn group_in(slot: u8) -> Value {
    let line =
        format!("bpftool -j map lookup pinned /sys/fs/bpf/trimtab/sched_groups key {slot} 0 0 0");
    sh(&line).json::<Value>()["formatted"]["value"].take()
}

#[test(CGROUPS)]
fn weights_and_a_cap_hold_under_every_policy_and_across_swaps() {
    let (light, heavy) = (
        Cgroup::new("light").with("cpu.weight", "100"),
        Cgroup::new("heavy").with("cpu.weight", "300"),
    );
    let daemon = Daemon::start("fair");
    let capped = Cgroup::new("capped").with("cpu.max", "20000 100000");
    // The lighter group has more threads, so that sharing by task would get it wrong.
    let _tasks = [
        light.spin(&format!("{BUSY} --threads 3")),
        heavy.spin(BUSY),
        capped.spin("--cpus 0 --threads 2"),
    ];
    for policy in POLICIES {
        daemon.swap(policy).ok();
        let [light, heavy, capped] = rates(3.0, || [&light, &heavy, &capped].map(Cgroup::usage));
        assert_near(
            &format!("the heavy group's share under {policy}"),
            heavy / (light + heavy),
            0.75,
            0.06,
        );
        assert_near(&format!("the capped group's use under {policy}"), capped, 0.2, 0.03);
        assert!(light + heavy > 0.6, "weights left the CPU idle under {policy}: {light} + {heavy}");
    }
    let why = sh("trimtab why capped; trimtab why light").ok();
    assert!(
        why.contains("cpu.max of capped allows 20ms in 100ms")
            && why.contains("its cpu.weight of 100"),
        "{why}"
    );
    assert!(daemon.count("/throttled") > 0 && daemon.count("/deferred") > 0);

    // The periods' figures, which stand in for those that cpu.stat stops counting.
    let group = (0..32).map(group_in).find(|group| group["quota_ns"] == 20_000_000).unwrap();
    assert!(
        group["nr_throttled"].as_u64() > Some(100)
            && group["throttled_ns"].as_u64() > Some(5_000_000_000),
        "{group}"
    );
    daemon.finish();
}

#[test(CGROUPS)]
fn nested_weights_and_caps_hold_and_follow_changes() {
    let daemon = Daemon::shared(&sched("fair", ""));
    let (parent, other) = (Cgroup::new("parent"), Cgroup::new("other"));
    let (small, big) = (
        Cgroup::new("parent/small").with("cpu.weight", "50"),
        Cgroup::new("parent/big").with("cpu.weight", "150"),
    );
    let tasks = [small.spin(&format!("{BUSY} --threads 2")), big.spin(BUSY), other.spin(BUSY)];
    let shares = |seconds| rates(seconds, || [&small, &big, &other].map(Cgroup::usage));

    // Long enough for the lag, which each level may take at the start, to count for little.
    let [a, b, c] = shares(8.0);
    assert_near("the parent's share", (a + b) / (a + b + c), 0.5, 0.06);
    assert_near("the big child's part of it", b / (a + b), 0.75, 0.08);

    // The parent's cap binds before the children's.
    parent.set("cpu.max", "20000 100000");
    big.set("cpu.max", "90000 100000");
    let [a, b, c] = shares(4.0);
    assert_near("the capped parent's use", a + b, 0.2, 0.03);
    assert!(c > 0.6, "{c}");
    assert!(sh("trimtab why parent/big").ok().contains("cpu.max of parent allows"));

    parent.set("cpu.max", "max");
    big.set("cpu.max", "5000 50000");
    assert_near("the capped child's use", shares(3.0)[1], 0.1, 0.025);

    big.set("cpu.max", "max");
    other.set("cpu.weight", "900");
    let [a, b, c] = shares(4.0);
    assert_near("the reweighted group's share", c / (a + b + c), 0.9, 0.06);
    drop(tasks);
    daemon.finish();
}

#[test(CGROUPS)]
fn weights_divide_a_capped_parents_quota() {
    let daemon = Daemon::shared(&sched("fair", ""));
    let _parent = Cgroup::new("parent").with("cpu.max", "40000 100000");
    let (small, big) = (
        Cgroup::new("parent/small").with("cpu.weight", "100"),
        Cgroup::new("parent/big").with("cpu.weight", "300"),
    );
    let _tasks = [small.spin(&format!("{BUSY} --threads 3")), big.spin(BUSY)];
    let [a, b] = rates(6.0, || [&small, &big].map(Cgroup::usage));
    assert_near("the parent's use", a + b, 0.4, 0.04);
    assert_near("the big child's part of it", b / (a + b), 0.75, 0.1);
    daemon.finish();
}

#[test(CGROUPS)]
fn groups_within_their_shares_are_not_put_behind_beside_a_light_hog() {
    let daemon = Daemon::shared(&sched("shinjuku", ""));
    let (hog, first, second) =
        (Cgroup::new("hog").with("cpu.weight", "1"), Cgroup::new("first"), Cgroup::new("second"));
    let napping = "--cpus 1 --threads 2 --burst-us 1000 --nap-us 10000";
    let tasks =
        [first.spin(napping), second.spin(napping), hog.spin(&format!("{BUSY} --threads 2"))];
    // Starting up may have put them behind, rightly.
    tasks[2].await_cpu_time(1.0);
    let slots = [&first, &second, &hog].map(|group| {
        let id = std::fs::metadata(&group.folder).unwrap().ino();
        (0..32).find(|slot| group_in(*slot)["id"] == id).expect("its slot")
    });
    let behind = |slot| group_in(slot)["ahead_ns"].as_f64().unwrap() / 1e9;
    let shares = rates(3.0, || [behind(slots[0]), behind(slots[1])]);
    println!("the shares of the time spent behind: {shares:?}");
    assert!(shares.iter().all(|share| *share < 0.15), "{shares:?}");
    // The figure does move, and `why` has it, once the hog keeps another group waiting.
    let (before, _rival) = (behind(slots[2]), first.spin(BUSY));
    wait_until("the hog to be put behind", || behind(slots[2]) > before + 0.1);
    assert!(sh("trimtab why hog").ok().contains("behind other cgroups for"));
    daemon.finish();
}

#[test(CGROUPS)]
fn two_hundred_spinners_under_one_percent_freeze_thaw_and_die_promptly() {
    let daemon = Daemon::shared(&sched("fair", ""));
    let crowd = Cgroup::new("crowd");
    let mut task = crowd.spin("--threads 200");
    crowd.set("cpu.max", "1000 100000");
    daemon.await_count("/throttled", 200);

    // Every one gets a turn, well inside the kernel's stall timeout.
    let turns = || {
        task.threads()[1..]
            .iter()
            .map(|tid| read(&format!("/proc/{tid}/schedstat")))
            .collect::<Vec<_>>()
    };
    let (before, used, began) = (turns(), crowd.usage(), Instant::now());
    wait_until("a turn for each", || {
        turns().iter().zip(&before).all(|(now, before)| now != before)
    });
    let share = (crowd.usage() - used) / began.elapsed().as_secs_f64();
    assert!(began.elapsed().as_secs() < 20 && share < 0.1, "{:?}, {share}", began.elapsed());

    let promptly = |file: &str, value: &str, event: &str| {
        let began = Instant::now();
        crowd.set(file, value);
        wait_until(event, || crowd.get("cgroup.events").contains(event));
        assert!(began.elapsed().as_secs_f64() < 3.0, "{event} took {:?}", began.elapsed());
    };
    promptly("cgroup.freeze", "1", "frozen 1");
    promptly("cgroup.freeze", "0", "frozen 0");
    daemon.await_count("/throttled", 100);
    promptly("cgroup.kill", "1", "populated 0");
    task.wait();
    daemon.finish();
}

#[test(CGROUPS)]
fn the_daemon_is_never_limited_itself() {
    let tight = Cgroup::new("tight");
    let daemon = Daemon::adopt(&tight.enter("trimtab run --sched fifo"));
    tight.set("cpu.max", "1000 1000000");
    let _task = crate::spin("--nap-us 200");
    daemon.await_count("/transactions/committed", 2000);
    assert_eq!(daemon.count("/throttled"), 0);
    tight.set("cpu.max", "max");
    daemon.finish();
}
