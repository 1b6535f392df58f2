//! Swapping, observing, and the commands that show it.

use serde_json::Value;
use trimtab_tests::cgroup::Cgroup;
use trimtab_tests::daemon::Daemon;
use trimtab_tests::guest::{rates, sh, wait_until};
use trimtab_tests::memtier::{Zram, config};

use super::{mib, status};

#[test(TIERED)]
fn both_policies_place_pages_and_it_shows_in_every_tool() {
    let (_swap, db) = (Zram::new(256), Cgroup::new("db"));
    let mut process = db.hotset("20");
    let daemon = Daemon::with_config(&config("swap", "[memtier]\npolicy = 'age'\n[metrics]"));
    process.await_placed();
    sh("trimtab swap memtier sol threshold=2").refused("out of range");
    sh("trimtab swap memtier sol").ok();
    sh("rm -f /tmp/memtier.rec; trimtab record --subsystem memtier --duration 2.5s /tmp/memtier.rec").ok();
    let replay: Value = sh("trimtab replay --json /tmp/memtier.rec").json();
    assert!(replay["decisions"].as_u64() > Some(0) && replay["differing_steps"] == 0, "{replay}");
    let target = || status()["targets"][0].take();
    let [scans] = rates(2.0, || [target()["scans"].as_f64().unwrap()]);
    assert!(scans > 0.0 && scans < target()["batches"].as_f64().unwrap() * 64.0 / 2.0, "{scans}");
    process.await_placed();

    for (command, words) in [
        ("trimtab status", "batches of 256KiB"),
        ("trimtab top --once --interval 200ms", "DEMOTED/S"),
        ("trimtab why db", "demoted in all"),
        ("trimtab heatmap db | grep ' now '", "▒"),
        ("trimtab heatmap db | grep ' now '", "___"),
        ("trimtab doctor", "this host can run: sched, limits, memtier"),
        ("bpftool map lookup pinned /sys/fs/bpf/trimtab/memtier_plans key 0 0 0 0", "batch_bytes"),
        (
            r#"bash -c 'exec 3<>/dev/tcp/127.0.0.1/9477; printf "GET /metrics HTTP/1.1\r\n\r\n" >&3; cat <&3'"#,
            r#"trimtab_memtier_bytes{target="db",tier="slow"}"#,
        ),
    ] {
        let said = sh(command).ok();
        assert!(said.contains(words), "{command}: {said}");
    }
    sh("trimtab heatmap db --pid 1").refused("no process 1");
    process.verify();
    daemon.stop();
}

#[test(TIERED)]
fn observing_finds_the_cold_pages_and_moves_none() {
    let (_swap, db) = (Zram::new(256), Cgroup::new("db"));
    let mut process = db.hotset("20");
    let daemon = Daemon::launch("trimtab run --observe", &config("swap", ""));
    wait_until("cold pages", || mib("cold_bytes") > 15.0);
    assert!(sh("trimtab why db").ok().contains("would have"));
    assert_eq!([process.placement().cold_away, db.mib("memory.swap.current")], [0.0; 2]);
    daemon.stop();
}
