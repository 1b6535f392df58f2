//! The warm subsystem, judged by the faults that a service counts itself.

use trimtab_tests::cgroup::Cgroup;
use trimtab_tests::daemon::Daemon;
use trimtab_tests::guest::{rates, read, sh, wait_until, write};
use trimtab_tests::limits::{self, App};
use trimtab_tests::load::{now, sleep_until};
use trimtab_tests::memtier::{self, Zram};
use trimtab_tests::offload::{REGION, agent, await_engines};
use trimtab_tests::warm::{await_idle, call, config, status};

const ON_REQUEST: &str = "[warm]\npolicy = 'on-request'\n";

/// Takes the targets' memory, and waits until the daemon has seen what is left.
fn chill(cgroups: &[Cgroup]) {
    await_idle();
    cgroups.iter().for_each(Cgroup::chill);
    for (index, cgroup) in cgroups.iter().enumerate() {
        let pages = read(&format!("/proc/{}/statm", cgroup.get("cgroup.procs")));
        let left = pages.split(' ').nth(1).unwrap().parse::<u64>().unwrap() * 4096;
        let seen = || status()["targets"][index]["resident_bytes"].as_u64();
        wait_until("a look at what is left", || seen().is_some_and(|it| it < left + (512 << 10)));
    }
}

#[test(WARMING)]
fn a_chain_and_a_period_are_learnt_on_an_agent_and_calls_then_wait_for_no_page() {
    let (_swap, app) = (Zram::new(128), App::new(["a", "b"]));
    let _services =
        [app.members[0].function(7000, "--next 127.0.0.1:7001"), app.members[1].function(7001, "")];
    sh(&format!("rm -f {REGION}")).ok();
    let daemon = Daemon::with_config(&config(
        "shop/*",
        &format!("[metrics]\n[link]\nregion = 'file:{REGION}'"),
    ));
    let _agent = agent();
    await_engines("remote");
    let mut due = now();
    // The pauses are the workload's own: three that differ, and then a period.
    let faults = [3, 9, 4, 6, 5, 5, 5, 5, 5, 5, 5, 5, 5, 5, 5].map(|seconds: u64| {
        chill(&app.members);
        due += seconds * 1_000_000_000;
        sleep_until(due);
        call(7000).iter().map(|it| it.major_faults).collect::<Vec<_>>()
    });
    assert!(faults[0].iter().all(|it| *it > 900), "{faults:?}");
    assert!(faults[4][0] > 900 && faults[4][1] < 100, "the chain alone: {faults:?}");
    assert!(faults[14].iter().all(|it| *it < 100), "{faults:?}");

    assert!(sh("trimtab why shop/b").ok().contains("a call was expected"));
    assert!(sh("trimtab top --once --interval 100ms").ok().contains("warm: freshen, on the agent"));
    let is_count =
        |line: &str| line.starts_with("trimtab_warm_calls_total") && line.ends_with(" 30.0");
    assert!(crate::metrics().lines().any(is_count), "{}", crate::metrics());
    sh("trimtab record --subsystem warm --duration 200ms /tmp/warm.rec && trimtab replay /tmp/warm.rec").ok();
    daemon.stop();
}

#[test(BUDGETS, RECLAIM)]
fn a_request_brings_pages_runs_hooks_and_restores_a_window_and_is_undone_if_no_call_comes() {
    let (_swap, app) = (Zram::new(128), App::new(["a", "b"]));
    let daemon = Daemon::with_config(&config("shop/a", ON_REQUEST));
    sh("ip link set lo mtu 1500").ok();
    let (ours, [a, b]) = (&app.members[..1], &app.members);
    let _services =
        [a.function(7000, "--next 127.0.0.1:7001 --bytes 300000"), b.function(7001, "--mib 1")];
    wait_until("the hook", || status()["targets"][0]["hooks"] == 1);
    assert!(sh("trimtab warm shop/a --within 0s").ok().contains("none of its pages are known"));
    let [first, unwarmed] = [(); 2].map(|()| (chill(ours), call(7000).remove(0)).1);
    assert!(
        unwarmed.major_faults > 900 && (first.window, unwarmed.window) == (10, 10),
        "{unwarmed:?}"
    );

    chill(ours);
    assert!(sh("trimtab warm shop/a").ok().contains("is warm"));
    assert!(
        (4.0..7.0).contains(&a.mib("memory.current")),
        "only what calls touch, on its own account"
    );
    let warmed = call(7000).remove(0);
    assert!(
        warmed.major_faults < 100 && warmed.window > 20 && warmed.hooks > unwarmed.hooks,
        "{warmed:?}"
    );

    chill(ours);
    sh("trimtab warm shop/a --within 300ms").ok();
    wait_until("its pages to leave again", || a.mib("memory.current") < 2.5);
    sh("trimtab warm shop/b").refused("is in no [[warm.target]]");
    sh("trimtab warm shop/a --within 2h").refused("at most");
    sh("ip link set lo mtu 65536").ok();
    daemon.stop();
}

#[test(WARMING)]
fn warming_takes_only_room_that_nobody_uses_and_limits_are_raised_for_it() {
    let (_swap, app) = (Zram::new(128), App::new(["a", "busy"]));
    let ([a, busy], ours) = (&app.members, &app.members[..1]);
    let _service = a.function(7000, "--mib 32");
    let daemon = Daemon::with_config(&config("shop/a", ON_REQUEST));
    chill(ours);
    call(7000);
    chill(ours);
    let neighbour = busy.hotset("20");
    app.parent.set("memory.max", &format!("{:.0}M", app.parent.mib("memory.current") + 10.0));
    sh("trimtab warm shop/a --within 0s").refused("would take memory that others use");
    assert_eq!(
        [busy.mib("memory.swap.current"), app.parent.number("memory.events", "max")],
        [0.0; 2]
    );
    neighbour.verify();

    app.parent.set("memory.max", "max");
    a.chill();
    daemon.reload(&limits::config(1.0, 256, &config("shop/a", ON_REQUEST))).ok();
    wait_until("an idle member's limits", || a.mib("memory.high") < 30.0 && a.cpu_limit() < 0.1);
    sh("trimtab warm shop/a").ok();
    wait_until("its quota", || a.cpu_limit() > 0.5);
    assert!(app.members.iter().map(Cgroup::cpu_limit).sum::<f64>() <= 1.0);
    assert!(call(7000)[0].major_faults < 800);
    wait_until("its quota to fall", || a.cpu_limit() < 0.1);
    daemon.stop();
}

#[test(WARMING)]
fn services_that_are_warmed_together_share_the_room_and_an_observer_warms_none() {
    let (_swap, app) = (Zram::new(128), App::new(["a", "b"]));
    let _services = [0, 1].map(|at| app.members[at].function(7000 + at as u16, "--mib 16"));
    let config = config("shop/*", ON_REQUEST);
    let observer = Daemon::launch("trimtab run --observe", &config);
    sh("trimtab warm shop").refused("only observes");
    observer.stop();
    let daemon = Daemon::with_config(&config);
    chill(&app.members);
    let _ = [7000, 7001].map(call);
    chill(&app.members);
    app.parent.set("memory.max", &format!("{:.0}M", app.parent.mib("memory.current") + 24.0));
    sh("trimtab warm shop").refused("would take memory that others use");
    assert!(app.parent.mib("memory.current") > 16.0);
    assert_eq!(app.parent.number("memory.events", "max"), 0.0);
    daemon.stop();
}

#[test(WARMING)]
fn a_request_also_teaches_the_pages_of_a_call_that_comes_by_anothers_socket() {
    let (_swap, app) = (Zram::new(128), App::new(["a", "activator"]));
    let service = app.members[1].function(7000, "");
    app.members[0].set("cgroup.procs", &service.pid().to_string());
    app.parent.chill();
    let daemon = Daemon::with_config(&config("shop/a", ON_REQUEST));
    wait_until("a first look", || status()["targets"][0]["resident_bytes"].is_u64());
    sh("trimtab warm shop/a --within 1s").ok();
    assert!(call(7000)[0].major_faults > 900);
    wait_until("its pages", || status()["targets"][0]["known_bytes"].as_u64() > Some(4 << 20));
    app.parent.chill();
    sh("trimtab warm shop/a").ok();
    assert!(call(7000)[0].major_faults < 100 && status()["calls"] == 0);
    daemon.stop();
}

#[test(WARMING)]
fn tiering_leaves_a_warmed_service_alone_until_its_call_has_ended() {
    let (_swap, db) = (Zram::new(128), [Cgroup::new("db")]);
    let _service = db[0].function(7000, "--mib 16");
    let daemon = Daemon::with_config(&memtier::reclaiming("swap", &config("db", ON_REQUEST)));
    chill(&db);
    call(7000);
    chill(&db);
    sh("trimtab warm db --within 60s").ok();
    let [leaving] =
        rates(12.0, || [db[0].mib("memory.swap.current") - db[0].mib("memory.current")]);
    assert!(leaving < 0.2 && call(7000)[0].major_faults < 400, "{leaving} MiB a second");
    wait_until("it to be tiered", || db[0].mib("memory.current") < 10.0);
    daemon.stop();
}

#[test(WARMING)]
fn a_policy_that_keeps_guessing_wrong_is_stopped_and_a_request_is_still_heeded() {
    let (_swap, app) = (Zram::new(128), App::new(["a"]));
    let _service = app.members[0].function(7000, "");
    let daemon = Daemon::testbed(&config("shop/a", ON_REQUEST));
    chill(&app.members);
    call(7000);
    chill(&app.members);
    let read_in = || app.members[0].number("memory.stat", "workingset_refault_anon") / 256.0;
    let before = read_in();
    sh("trimtab swap warm puppet").ok();
    wait_until("it to be stopped", || status()["refused"]["unpredictable"].as_u64() > Some(5));
    assert_eq!(
        (&status()["wrong_guesses"], &status()["targets"][0]["state"]),
        (&3.into(), &"unpredictable".into())
    );
    assert!(
        read_in() - before < 3.0 * 5.0
            && status()["refused"]["bounds"].is_u64()
            && status()["refused"]["unknown"].is_u64()
    );
    sh("trimtab warm shop/a").ok();
    assert!(call(7000)[0].major_faults < 100);

    write(&format!("{}/cgroup.freeze", app.members[0].folder), "1");
    app.members[0].chill();
    wait_until("it to be frozen", || {
        sh("trimtab warm shop/a --within 0s").err.contains("it is frozen")
    });
    daemon.stop();
}

#[test(WARMING)]
fn the_most_targets_are_followed_under_a_shells_limit_on_descriptors_and_the_rest_are_named() {
    let _parent = Cgroup::new("shop");
    let _targets: Vec<Cgroup> = (0..1026).map(|at| Cgroup::new(&format!("shop/{at}"))).collect();
    let daemon = Daemon::launch("prlimit --nofile=1024: trimtab run", &config("shop/*", ""));
    assert_eq!(status()["targets"].as_array().unwrap().len(), 1024);
    sh("trimtab status").refused("2 cgroups are left out, since there can be at most 1024 targets");
    daemon.stop();
}
