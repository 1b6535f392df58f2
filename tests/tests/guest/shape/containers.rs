//! Packets whose sender the kernel forgets: a container's, and those of a socket that is handed over.

use trimtab_tests::cgroup::Cgroup;
use trimtab_tests::daemon::Daemon;
use trimtab_tests::guest::{sh, wait_until};
use trimtab_tests::shape::{Link, PEER, Transfer, flow, flow_status, tenant};

use super::await_rates;
use crate::metrics;

/// As Docker makes one: the namespace `box` behind a veth, a bridge and NAT.
struct Bridged;

impl Bridged {
    fn new() -> Self {
        sh("set -e; ip netns add box; ip link add docker0 type bridge
            ip address add 172.17.0.1/16 dev docker0; ip link set docker0 up
            ip link add veth0 master docker0 type veth peer name eth0 netns box; ip link set veth0 up
            ip -n box address add 172.17.0.2/16 dev eth0; ip -n box link set eth0 up gso_max_segs 4
            ip -n box route add default via 172.17.0.1; echo 1 >/proc/sys/net/ipv4/ip_forward
            nft 'add table ip nat; add chain ip nat out { type nat hook postrouting priority 100; }'
            nft add rule ip nat out ip saddr 172.17.0.0/16 masquerade").ok();
        Self
    }

    fn iperf(&self, cgroup: &Cgroup) -> Transfer {
        let line =
            |port| format!("nsenter --net=/run/netns/box iperf3 -c {PEER} -p {port} -i 0 -t 600");
        cgroup.transfer(|port| cgroup.enter(&line(port)), "iperf3 -s -i 0 --forceflush -p ")
    }
}

impl Drop for Bridged {
    fn drop(&mut self) {
        sh("nft flush ruleset; ip link del docker0; ip link del veth0; ip netns del box");
    }
}

#[test(SENDERS)]
fn a_container_behind_a_bridge_and_nat_is_paced_and_what_escapes_is_a_failure() {
    let (_link, bridge, db) = (Link::new(1), Bridged::new(), tenant("db"));
    let daemon = Daemon::with_config(&format!(
        "[metrics]\n{}{}",
        Link::STATED,
        flow("db", "out", "rate = '8Mbit'")
    ));
    let transfer = bridge.iperf(&db);
    await_rates([8.0], 0.05, || [transfer.mbit()]);
    sh("trimtab status").ok();

    // A copy of a packet has neither its socket nor its address.
    sh("tc qdisc add dev veth0 clsact && tc filter add dev veth0 ingress protocol ip matchall \
        action mirred ingress mirror dev docker0 action drop")
    .ok();
    wait_until("the escape to show", || flow_status("db")["enforced"] == false);
    sh("trimtab status").refused("whose sender cannot be told");
    assert!(metrics().contains("trimtab_shape_enforced{flow=\"db\"} 0"));
    daemon.stop();
}

#[test(SENDERS)]
fn a_socket_counts_for_whoever_sends_on_it() {
    let (_link, db) = (Link::new(1), tenant("db"));
    let daemon =
        Daemon::with_config(&(Link::STATED.to_owned() + &flow("db", "out", "rate = '8Mbit'")));
    let sender = db.enter("cat /dev/zero >&3").replace('$', "\\$");
    let line = |port| format!("exec bash -c \"exec 3<>/dev/tcp/{PEER}/{port} && {sender}\"");
    let transfer = db.transfer(line, &format!("trimtab profile --listen {PEER}:"));
    await_rates([8.0], 0.05, || [transfer.mbit()]);
    daemon.stop();
}

#[test(SENDERS)]
fn small_requests_do_not_wait_behind_their_flows_uploads() {
    let (_link, db) = (Link::new(1), tenant("db"));
    let daemon =
        Daemon::with_config(&(Link::STATED.to_owned() + &flow("db", "out", "rate = '20Mbit'")));
    let uploads = db.iperf("-P 4");
    await_rates([20.0], 0.05, || [uploads.mbit()]);
    let trips = db.round_trips(50);
    assert!(trips.p50 < 3000.0, "{} us", trips.p50);
    daemon.stop();
}
