//! The budget under any policy, and policies that fail.

use serde_json::Value;
use trimtab_tests::daemon::Daemon;
use trimtab_tests::guest::{sh, wait_until};
use trimtab_tests::limits::{App, config};

use super::{await_warning, status, use_of};
use crate::assert_near;

#[test(BUDGETS)]
fn floors_and_ceilings_hold_under_both_policies() {
    let app = App::new(["floored", "capped", "plain"]);
    let [floored, capped, plain] = &app.members;
    let bounds = "[[limits.app.member]]\ncgroups = ['shop/floored']\ncpu_floor = 0.15\nmemory_floor = '200Mi'\n\
                  [[limits.app.member]]\ncgroups = ['shop/capped']\ncpu_ceiling = '50m'";
    capped.set("memory.max", "40M");
    let daemon = Daemon::with_config(&config(0.4, 512, bounds));
    let _tasks = [capped.spin(""), plain.spin_within_limits("")];
    for policy in ["escra", "headroom"] {
        sh(&format!("trimtab swap limits {policy}")).ok();
        wait_until("the plain member to have the rest", || plain.cpu_limit() > 0.18);
        let [capped_use, plain_use] = use_of(1.0, [capped, plain]);
        assert_near("the capped member", capped_use, 0.05, 0.025);
        assert_near("the plain member", plain_use, 0.2, 0.07);
        assert!(floored.cpu_limit() >= 0.15 && floored.mib("memory.high") >= 200.0);
        assert!(capped.mib("memory.high") <= 40.0 && status()["policy"] == policy);
    }
    sh("trimtab swap limits escra kappa=7").refused("out of range");
    sh("trimtab swap limits escra --enclave web").refused("only sched");
    assert_eq!(status()["policy"], "headroom");
    daemon.stop();
}

#[test(BUDGETS)]
fn a_policy_that_rewrites_quotas_all_the_time_gets_no_more_than_the_budget() {
    let app = App::new(["a", "b"]);
    let [a, b] = &app.members;
    let bounds = "[[limits.app.member]]\ncgroups = ['shop/b']\nmemory_ceiling = '200Mi'\n";
    let daemon = Daemon::testbed(&config(0.2, 256, bounds));
    let (_tasks, mut holder) = ([a.spin(""), b.spin("")], a.allocator("30"));
    holder.allocate().unwrap();
    sh("trimtab swap limits puppet act=flap").ok();
    wait_until("many refills", || status()["refill_ns"].as_u64() > Some(100_000_000));
    let used: f64 = use_of(4.0, [a, b]).iter().sum();
    // The manual's bound is one second's budget extra.
    assert!((0.1..0.25).contains(&used), "{used}");
    let refused = &status()["refused"];
    assert!(
        ["unknown", "floor", "ceiling", "budget", "in_use"]
            .iter()
            .all(|why| refused[why].as_u64() > Some(0)),
        "{refused}"
    );
    assert!(holder.exited().is_none() && a.mib("memory.high") > 30.0);
    daemon.stop();
}

#[test(BUDGETS)]
fn the_host_covers_for_a_policy_that_panics_or_hangs() {
    let app = App::new(["a", "b"]);
    let [a, b] = &app.members;
    let daemon = Daemon::testbed(&config(0.4, 512, ""));
    for (act, cause) in [("panic", "panicked"), ("hang", "owed a decision")] {
        app.await_shrunk();
        sh(&format!("trimtab swap limits puppet act={act}")).ok();
        await_warning(cause);
        wait_until("an even split", || a.cpu_limit() > 0.19 && b.cpu_limit() > 0.19);
        if act == "hang" {
            a.allocator("300").allocate().expect("memory with no policy");
            assert_eq!(status()["engine"], "fallback");
        }
        sh("trimtab swap limits headroom").ok();
        assert_eq!(status()["engine"], "local");
    }
    daemon.stop();
}

#[test(BUDGETS)]
fn it_shows_in_every_tool_and_replays() {
    let app = App::new(["a"]);
    let daemon = Daemon::with_config(&config(0.3, 256, "[metrics]"));
    let _task = app.members[0].spin("--nap-us 9000 --burst-us 1000");
    sh("rm -f /tmp/limits.rec; trimtab record --subsystem limits --duration 700ms /tmp/limits.rec")
        .ok();
    let replay: Value = sh("trimtab replay --json /tmp/limits.rec").json();
    assert!(replay["decisions"].as_u64() > Some(0) && replay["differing_steps"] == 0, "{replay}");
    assert!(sh("trimtab replay --json /tmp/limits.rec escra").json::<Value>()["fault"].is_null());

    for (command, words) in [
        ("trimtab status", "granted of 0.30"),
        ("trimtab top --once --interval 200ms", "limits: headroom"),
        ("trimtab why shop/a", "had cpu.max set to"),
        ("trimtab why shop", "no application's pattern matches it"),
        ("trimtab check --live /tmp/trimtab.toml", "#   /shop/a"),
        (
            "bpftool map lookup pinned /sys/fs/bpf/trimtab/limits_grants key 0 0 0 0",
            "cpu_millionths",
        ),
        (
            r#"bash -c 'exec 3<>/dev/tcp/127.0.0.1/9477; printf "GET /metrics HTTP/1.1\r\n\r\n" >&3; cat <&3'"#,
            r#"trimtab_limits_cpus{app="shop",kind="budget"} 0.3"#,
        ),
    ] {
        let said = sh(command).ok();
        assert!(said.contains(words), "{command}: {said}");
    }
    daemon.stop();
}
