//! Others' qdiscs and programs, floods, and the paths that a flow does not cover.

use rustix::process::Signal;
use trimtab_tests::daemon::{CONFIG, Daemon};
use trimtab_tests::guest::{sh, wait_until, write};
use trimtab_tests::shape::{Link, flow, flow_status, tenant};

use super::{await_note, await_rates};

fn qdiscs() -> String {
    sh("tc qdisc show dev out").ok()
}

#[test(DEVICES)]
fn an_operators_qdisc_and_filters_go_on_working_or_the_flow_is_refused() {
    let (_link, db) = (Link::new(1), tenant("db"));
    let config = Link::STATED.to_owned() + &flow("db", "out", "rate = '8Mbit'");
    sh("tc qdisc add dev out root htb").ok();
    write(CONFIG, &config);
    sh(&format!("trimtab run --config {CONFIG}")).refused("out has the qdisc htb");
    sh("tc qdisc replace dev out root handle 5: fq maxrate 4mbit && tc qdisc add dev out clsact && \
        tc filter add dev out egress matchall action ok").ok();
    let before = qdiscs();
    let daemon = Daemon::with_config(&config);
    let transfer = db.iperf("");
    await_rates([4.0], 0.1, || [transfer.mbit()]);
    assert!(!sh("tc -s filter show dev out egress").ok().contains("Sent 0 bytes"));
    daemon.stop();
    assert_eq!(qdiscs(), before);
}

#[test(DEVICES)]
fn each_transmit_queue_gets_an_fq_whether_or_not_the_interface_is_up() {
    let db = tenant("db");
    let config = Link::STATED.to_owned() + &flow("db", "out", "rate = '8Mbit'");
    let await_fqs = |count: usize| {
        wait_until("an fq for each queue", || qdiscs().matches("qdisc fq ").count() == count)
    };
    for (state, queues) in [("up", 4), ("down", 4), ("down", 1)] {
        sh(&format!("ip link add out numtxqueues {queues} type ifb && ip link set out {state}"))
            .ok();
        let before = qdiscs();
        let daemon = Daemon::with_config(&config);
        await_fqs(queues);
        daemon.stop();
        assert_eq!(qdiscs(), before);
        sh("ip link del out").ok();
    }

    // A bond, like a VLAN, has no qdisc at all by default.
    sh("ip link add out type bond && ip link set out up").ok();
    let daemon = Daemon::with_config(&config);
    await_fqs(16);
    daemon.stop();
    sh("ip link del out").ok();

    // Deleting a qdisc leaves an interface that is down as if it had never been up.
    let _link = Link::new(4);
    sh("ip link set out down && tc qdisc add dev out root pfifo && tc qdisc del dev out root").ok();
    let daemon = Daemon::with_config(&config);
    await_fqs(4);
    sh("ip link set out up && ip route add 10.88.2.0/24 via 10.88.1.2").ok();
    let transfer = db.iperf("-P 4");
    await_rates([8.0], 0.04, || [transfer.mbit()]);
    daemon.stop();
}

#[test(DEVICES)]
fn an_interface_that_comes_later_is_paced_and_uncovered_paths_are_listed() {
    let db = tenant("db");
    let daemon =
        Daemon::with_config(&(Link::STATED.to_owned() + &flow("db", "out", "rate = '8Mbit'")));
    await_note("db", "there is no out yet");
    drop(Link::new(1));
    let _link = Link::new(4);
    wait_until("fq", || qdiscs().contains("qdisc fq"));

    // A flood that ignores back-pressure loses packets, and is not cut off.
    let flood = db.iperf("-u -b 60M -l 1400 -P 8");
    await_rates([8.0], 0.04, || [flood.mbit()]);
    assert!(flow_status("db")["dropped"].as_u64() > Some(0));
    drop(flood);
    let transfer = db.iperf("");
    await_rates([8.0], 0.04, || [transfer.mbit()]);

    sh("ip link add second type veth peer name inner netns peer && ip link set second up").ok();
    await_note("db", "second is not enforced");

    daemon.process.signal(Signal::KILL);
    wait_until("the guardian", || !qdiscs().contains("qdisc fq"));
    await_rates([40.0], 0.1, || [transfer.mbit()]);
    drop(daemon);
    sh("ip link del second && trimtab restore").ok();
}
