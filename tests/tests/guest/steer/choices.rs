//! The policies, and the tools in which they show.

use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use rustix::net::{AddressFamily, SocketType};
use trimtab_tests::daemon::Daemon;
use trimtab_tests::guest::{Process, sh, wait_until};
use trimtab_tests::offload::{self, REGION, agent, await_engines};
use trimtab_tests::shape::{Link, flow, tenant};
use trimtab_tests::steer::{ADDRESS, await_backends, config, server_of, status, visit};

use super::Farm;
use crate::metrics;

/// The servers of 150 clients, each with an address of its own.
fn homes() -> Vec<u32> {
    let home = |client: u8| {
        let socket = rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
        rustix::net::bind(&socket, &SocketAddr::from(([127, 0, 1, client], 0))).unwrap();
        rustix::net::connect(&socket, &ADDRESS.parse::<SocketAddr>().unwrap()).unwrap();
        server_of(&TcpStream::from(socket)).unwrap()
    };
    (1..=150).map(home).collect()
}

#[test(STEERING)]
fn a_server_that_is_short_of_cpu_is_spared_until_it_is_well() {
    let farm = Farm::<2>::new("127.0.0.1");
    let daemon = Daemon::with_config(&config(ADDRESS, "[steer]\nparams.memory = '200ms'"));
    await_backends(2);
    // One at a time, so that no count of connections can tell the two apart.
    let share = || {
        let paced = |_| (visit(ADDRESS).unwrap(), std::thread::sleep(Duration::from_millis(3))).0;
        (0..40).map(paced).filter(|pid| *pid == farm.servers[0].pid()).count()
    };
    wait_until("both to have work", || (10..30).contains(&share()));
    let neighbours = farm.cgroups[0].spin("--threads 4");
    wait_until("the slow one to be spared", || share() == 0);
    assert!(sh("trimtab why web/0").ok().contains("gets fewer connections of web"));
    drop(neighbours);
    wait_until("it to have work again", || share() >= 10);
    daemon.stop();
}

#[test(STEERING)]
fn hash_moves_only_the_clients_of_a_server_that_goes_and_it_all_shows_in_every_tool() {
    let farm = Farm::<3>::new("127.0.0.1");
    let rest = format!("[metrics]\n[link]\nregion = 'file:{REGION}'");
    let daemon = Daemon::testbed(&config(ADDRESS, &rest));
    await_backends(3);
    sh("trimtab swap steer hash").ok();
    let (before, first) = (homes(), farm.servers[0].pid());
    let counts =
        farm.servers.each_ref().map(|it| before.iter().filter(|pid| **pid == it.pid()).count());
    assert!(counts.iter().all(|count| *count > 33) && homes() == before, "{counts:?}");
    sh("trimtab drain web/0").ok();
    assert!(
        homes()
            .iter()
            .zip(&before)
            .all(|(now, then)| *now != first && (now == then || *then == first))
    );
    sh("trimtab drain web/0 --undo").ok();

    let given = 2 * counts[0];
    let line =
        format!("trimtab_steer_connections_total{{service=\"web\",cgroup=\"/web/0\"}} {given}.0\n");
    assert!(metrics().contains(&line), "{}", metrics());
    assert!(sh("trimtab top --once --interval 100ms").ok().contains("steer: hash"));
    assert!(
        sh("bpftool map dump pinned /sys/fs/bpf/trimtab/steer_services")
            .ok()
            .contains("\"places\": 3")
    );
    sh("trimtab record --subsystem steer --duration 200ms /tmp/steer.rec && trimtab replay /tmp/steer.rec").ok();

    // A policy that gives every backend nothing, and makes mistakes, closes no port.
    sh("trimtab swap steer puppet").ok();
    let refused = || offload::status()["steer"]["refused"].take();
    wait_until("refusals", || refused()["bounds"].is_u64() && refused()["unknown"].is_u64());
    assert_eq!(status()["backends"][0]["weight"], 0);
    assert_eq!(farm.split(ADDRESS, 9), [3; 3]);

    let _agent = agent();
    sh("trimtab swap steer hash").ok();
    await_engines("remote");
    wait_until("the agent's plan", || status()["method"] == "hash");
    assert_eq!(homes(), before);
    daemon.stop();
}

#[test(DEVICES)]
fn a_steered_connection_is_paced_in_its_servers_flow() {
    let (_link, web) = (Link::new(1), tenant("web"));
    let server = web.enter("iperf3 -s -i 0 -p 9000 >/dev/null");
    let (_server, flow) = (Process::spawn(&server), flow("web", "out", "rate = '8Mbit'"));
    let service = config("0.0.0.0:8080", "").replace("web/*", "web");
    let daemon = Daemon::with_config(&[Link::STATED, &flow, &service].concat());
    await_backends(1);
    let report: serde_json::Value =
        sh("ip netns exec peer iperf3 -J -R -t 2 -O 1 -c 10.88.1.1 -p 8080").json();
    let mbit = report["end"]["sum_received"]["bits_per_second"].as_f64().unwrap() / 1e6;
    crate::assert_near("the rate of its payload", mbit, 7.6, 0.6);
    daemon.stop();
}
