//! Ports that are in use, and cgroups that cannot be backends.

use std::net::TcpListener;

use trimtab_tests::cgroup::Cgroup;
use trimtab_tests::daemon::{CONFIG, Daemon};
use trimtab_tests::guest::{Process, sh, wait_until, write};
use trimtab_tests::steer::{ADDRESS, await_backends, config, status, visit};

use super::Farm;

#[test(STEERING)]
fn a_port_in_use_is_refused_unless_a_backend_has_it_and_then_it_outlives_the_daemon() {
    let (_farm, stranger) =
        (Farm::<1>::new("127.0.0.1"), TcpListener::bind("0.0.0.0:8081").unwrap());
    write(CONFIG, &config("127.0.0.1:8081", ""));
    sh(&format!("trimtab run --config {CONFIG}")).refused("is in use: \"guest-tests\"");
    let daemon = Daemon::with_config(&config(ADDRESS, ""));
    await_backends(1);
    daemon.reload(&config("[::]:8081", "")).refused("listens on 0.0.0.0:8081");
    visit(ADDRESS).unwrap();
    drop(stranger);

    let latecomer = TcpListener::bind(ADDRESS).unwrap();
    wait_until("a failure", || status()["failure"].is_string());
    sh("trimtab status").refused("takes the connections of another server");
    drop(latecomer);
    let cgroup = Cgroup::new("web/direct");
    let direct = cgroup.memcached(ADDRESS);
    await_backends(2);
    assert!(sh("trimtab status").ok().contains("stays open if Trimtab stops"));
    daemon.stop();
    assert_eq!(visit(ADDRESS).unwrap(), direct.pid());
}

#[test(STEERING)]
fn a_cgroup_that_cannot_be_a_backend_is_named_with_the_cause() {
    let _farm = Farm::<1>::new("[::1]");
    let [twice, boxed] = ["web/twice", "web/boxed"].map(Cgroup::new);
    let server = twice.memcached("127.0.0.1:9001,127.0.0.1:9002");
    let _container = Process::spawn(&boxed.enter("unshare --net memcached -u nobody -t 1"));
    let daemon = Daemon::with_config(&config(ADDRESS, ""));
    for words in [
        "0 listens on [::1]:9000, which takes only",
        "several ports (9001, 9002)",
        "another network namespace",
    ] {
        wait_until(words, || status()["notes"].to_string().contains(words));
    }
    sh("trimtab drain web/twice").refused("has no backend of any service");
    sh("trimtab drain web/twice --timeout 25h").refused("at most a day");
    assert!(sh("trimtab why web/twice").ok().contains("say which with `port`"));
    daemon.reload(&config(ADDRESS, "port = 9002")).ok();
    assert_eq!(visit(ADDRESS).unwrap(), server.pid());
    daemon.reload("[steer]").ok();
    assert!(visit(ADDRESS).is_err());
    daemon.stop();

    let watcher = Daemon::launch("trimtab run --observe", &config(ADDRESS, "port = 9002"));
    await_backends(1);
    assert!(visit(ADDRESS).is_err());
    sh("trimtab drain web/twice").refused("only observes");
    watcher.stop();
}

#[test(CROWDED)]
fn a_backend_past_the_limit_is_named_and_takes_the_first_place_that_frees() {
    let _parent = Cgroup::new("web");
    let start = |index: u32| {
        let cgroup = Cgroup::new(&format!("web/{index}"));
        (cgroup.memcached(&format!("127.0.0.1:{}", 9000 + index)), cgroup)
    };
    let mut servers: Vec<_> = (0..64).map(start).collect();
    let daemon = Daemon::with_config(&config(ADDRESS, ""));
    await_backends(64);
    let _last = start(64);
    let refusal = "web/64 is left out, since a service has at most 64 backends";
    wait_until("the refusal", || status()["notes"].to_string().contains(refusal));
    visit(ADDRESS).unwrap();
    servers.pop();
    wait_until("its turn", || status()["backends"].to_string().contains("web/64"));
    daemon.stop();
}
