//! Other hands on the same cgroups.

use trimtab_tests::cgroup::Cgroup;
use trimtab_tests::daemon::Daemon;
use trimtab_tests::guest::{sh, wait_until, write};
use trimtab_tests::limits::{App, config};
use trimtab_tests::load::{now, sleep_until};

use super::{await_warning, is_untouched, status, use_of};
use crate::assert_near;

#[test(ONE_MORE)]
fn an_operators_limit_is_theirs_and_counts_against_the_budget() {
    let app = App::new(["a", "b"]);
    let [a, b] = &app.members;
    // The operator's quota will rule this burst out, which must not keep the rest from being restored.
    a.set("cpu.max.burst", "90000");
    let daemon = Daemon::with_config(&config(0.4, 512, ""));
    app.await_shrunk();
    a.set("cpu.max", "25000");
    a.set("memory.high", "300M");
    await_warning("has its cpu.max from someone else");
    let task = b.spin_within_limits("");
    wait_until("the rest of the budget", || b.cpu_limit() > 0.14);
    assert_near("what is left for the other", use_of(1.5, [b])[0], 0.15, 0.07);
    assert_eq!([a.cpu_limit(), a.mib("memory.high")], [0.25, 300.0]);
    drop(task);

    a.set("memory.high", "max");
    wait_until("the limit to be Trimtab's again", || a.slack_mib() <= 128.0);
    wait_until("a truce with a program that keeps clearing a limit", || {
        if b.cpu_limit().is_finite() {
            b.set("cpu.max", "max");
        }
        status().to_string().contains("keeps putting it back")
    });
    assert!(b.cpu_limit().is_infinite() && status()["outside_changes"].as_u64() >= Some(8));
    daemon.stop();
    assert!(a.cpu_limit() == 0.25 && a.get("memory.high") == "max" && is_untouched(b));
}

#[test(ONE_MORE)]
fn a_parents_limit_a_missing_controller_and_trimtabs_own_cgroup_are_named() {
    let app = App::new(["a", "home"]);
    let bare = Cgroup::new("bare");
    std::fs::create_dir(format!("{}/x", bare.folder)).unwrap();
    app.parent.set("cpu.max", "10000");
    let other = "[[limits.app]]\nname = 'bare'\ncgroups = ['bare/*']\ncpu = 1";
    let daemon = Daemon::launch(&app.members[1].enter("trimtab run"), &config(1.0, 512, other));
    let task = app.members[0].spin("");
    await_warning("cpu.max of shop binds first");
    assert!(sh("trimtab why shop/a").ok().contains("cpu.max of shop binds first"));
    drop(task);
    await_warning("shop/home is left alone, because Trimtab runs in it");
    assert!(is_untouched(&app.members[1]));

    assert!(sh("trimtab status").ok().contains("bare/x has no cpu controller"));
    bare.set("cgroup.subtree_control", "+cpu");
    wait_until("the controller to be used", || {
        !trimtab_tests::guest::read(&format!("{}/x/cpu.max", bare.folder)).starts_with("max")
    });
    std::fs::remove_dir(format!("{}/x", bare.folder)).unwrap();
    daemon.stop();
}

#[test(ONE_MORE)]
fn a_reload_restores_just_what_it_drops_and_a_bad_one_changes_nothing() {
    let app = App::new(["a", "b"]);
    let [a, b] = &app.members;
    let daemon = Daemon::with_config(&config(1.0, 512, ""));
    app.await_shrunk();
    daemon.reload(&config(1.0, 1, "")).refused("out of range");
    daemon.reload(&config(1.0, 512, "").replace("shop/*", "shop/a").replace("cpu = 1\n", "")).ok();
    assert!(is_untouched(b) && a.cpu_limit().is_infinite() && a.slack_mib() <= 128.0);
    daemon.reload("").ok();
    assert!(is_untouched(a) && status().is_null());
    assert_eq!(sh("pgrep -x tt-guardian -r S,R").code, Some(1));
    daemon.stop();
}

#[test(ONE_MORE)]
fn the_docker_example_follows_containers_through_restarts_and_churn() {
    let parents = ["shop.slice", "docker"].map(Cgroup::new);
    let daemon = Daemon::with_config(include_str!("../../../../policies/docker.toml"));
    let members = |app: usize| status()["apps"][app]["members"].as_array().unwrap().len();
    for path in ["shop.slice/docker-1f.scope", "shop.slice/docker-1f.scope", "docker/2e"] {
        // As runc does, it sets the limits after it has made the cgroup, by when we may have too.
        let container = Cgroup::new(path);
        wait_until("a limit", || container.cpu_limit().is_finite());
        container.set("cpu.max", "50000 100000");
        container.set("memory.max", "100M");
        wait_until("an idle container to shrink", || container.cpu_limit() <= 0.1);
        assert_eq!(members(0) + members(1), 1);
    }

    let descriptors =
        || std::fs::read_dir(format!("/proc/{}/fd", daemon.process.pid())).unwrap().count();
    let before = descriptors();
    // Two hundred a second, with names reused.
    for round in 0..300 {
        let folder = |round: u32| format!("{}/c{}", parents[1].folder, round % 40);
        let _ = std::fs::remove_dir(folder(round + 20));
        std::fs::create_dir(folder(round)).unwrap();
        write(&format!("{}/cpu.weight", folder(round)), "100");
        sleep_until(now() + 5_000_000);
    }
    wait_until("the last containers", || members(1) == 20);
    sh("rmdir /sys/fs/cgroup/docker/c[0-9]*").ok();
    wait_until("no stale state", || members(1) == 0 && descriptors() <= before);
    daemon.stop();
}
