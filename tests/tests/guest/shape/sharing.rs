//! What is spare, flows of many cgroups, and goals for latency.

use trimtab_tests::cgroup::Cgroup;
use trimtab_tests::daemon::Daemon;
use trimtab_tests::guest::{read, sh, wait_until, write};
use trimtab_tests::shape::{Link, NullDisk, flow, flow_status, tenant};

use super::{GREEDY, await_rates};

/// A flow for all that no other has.
fn the_rest(place: &str, rest: &str) -> String {
    flow("rest", place, &format!("{GREEDY}\n{rest}")).replace("cgroup = 'rest'", "cgroup = '/'")
}

#[test(SHARING)]
fn a_guarantee_is_no_cap_and_holds_beside_neighbours_that_nobody_listed() {
    let (_disk, [_system, user]) = (NullDisk::new(64), ["system", "user"].map(tenant));
    write("/sys/fs/cgroup/system/cgroup.subtree_control", "+io");
    let db = Cgroup::new("system/db");
    let promise =
        flow("system/db", NullDisk::PATH, "class = 'guaranteed'\niops = 1000\nweight = 200");
    let config = NullDisk::STATED.to_owned() + &promise.replace("name = 'system/", "name = '");
    let daemon = Daemon::with_config(&config);
    let _own = db.fio("");
    await_rates([2500.0], 0.05, || [db.io("rios")]);

    let _first = user.fio("--iodepth 96");
    wait_until("the neighbour to be named", || {
        sh("trimtab why system/db").ok().contains("no flow has /user 100%")
    });
    daemon.reload(&(config + &the_rest(NullDisk::PATH, ""))).ok();
    let late = Cgroup::new("system/late");
    let _second = late.fio("--iodepth 96");
    await_rates([2005.0, 252.0, 252.0], 0.08, || [&db, &user, &late].map(|it| it.io("rios")));
    daemon.stop();
    assert!([&db, &user, &late].iter().all(|it| it.get("io.max").is_empty()));
}

#[test(SHARING)]
fn a_wildcard_is_one_flow_and_the_root_takes_in_the_rest_of_a_link() {
    let (_link, [first, second, other]) = (Link::new(1), ["web-1", "web-2", "other"].map(tenant));
    let web = flow("web", "out", "rate = '30Mbit'").replace("cgroup = 'web'", "cgroup = 'web-*'");
    let daemon = Daemon::with_config(&format!("{}{web}{}", Link::STATED, the_rest("out", "")));
    let jobs = [first.iperf(""), second.iperf(""), other.iperf("-P 4")];
    await_rates([30.0, 9.2], 0.07, || [jobs[0].mbit() + jobs[1].mbit(), jobs[2].mbit()]);
    daemon.stop();
}

#[test(SHARING)]
fn a_goal_for_latency_holds_on_a_disk_and_is_reported() {
    let (_disk, [db, backup]) = (NullDisk::new(64), ["db", "backup"].map(tenant));
    let config = |goal: &str| {
        format!(
            "{}{}{}",
            NullDisk::STATED,
            flow("db", NullDisk::PATH, &format!("iops = 600\n{goal}")),
            the_rest(NullDisk::PATH, "")
        )
    };
    let daemon = Daemon::with_config(&config(""));
    let _greedy = backup.fio("--iodepth 96");
    let before = db.read_p99(2);
    let reported = flow_status("db")["latency_p99_ns"].as_f64().unwrap() / 1e3;
    assert!(
        before > 10_000.0 && (0.5..2.0).contains(&(reported / before)),
        "{before} us, and {reported} reported"
    );

    daemon.reload(&config("latency = '2ms'")).ok();
    wait_until("the goal to hold", || (0..2).all(|_| db.read_p99(2) < 2000.0));
    let taken = trimtab_tests::guest::rates(1.0, || [backup.io("rios")])[0];
    assert!(taken > 1200.0, "the neighbour is left with {taken} reads a second");
    daemon.stop();
    assert!(
        !read("/sys/fs/cgroup/io.cost.qos").contains("enable=1")
            && db.get("io.weight") == "default 100"
    );
}

#[test(SHARING)]
fn a_goal_for_latency_holds_on_a_link_that_is_slower_than_it_is_said_to_be() {
    let (_link, [db, backup]) = (Link::new(1), ["db", "backup"].map(tenant));
    let flows = flow("db", "out", "rate = '2Mbit'\nlatency = '5ms'") + &the_rest("out", "");
    let daemon = Daemon::with_config(&(Link::STATED.replace("40Mbit", "50Mbit") + &flows));
    let greedy = backup.iperf("-P 4");
    wait_until("the goal to hold", || {
        db.round_trips(100).p99 < 5000.0 && flow_status("rest")["reason"] == "yield"
    });
    assert!(trimtab_tests::guest::rates(0.5, || [greedy.mbit()])[0] > 15.0);
    daemon.stop();
}
