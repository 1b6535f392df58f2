//! Files and calls across the modelled bus, with the host and the card on CPUs of their own.

use std::io::{BufReader, BufWriter};
use std::net::TcpListener;
use std::time::Instant;

use super::{Table, is_wanted};
use crate::cards::{CALLS, Card, Mount, export};
use crate::cgroup::Cgroup;
use crate::daemon::Daemon;
use crate::guest::{Process, sh, wait_until};
use crate::load::{calls, mix};
use crate::offload::await_engines;

const MIB: f64 = 48.0;
/// A line of 64 bytes each 50 ns, in MB a second.
const BUS: f64 = 1280.0;
const LINK: &str = "[link]\nregion = 'model:/dev/shm/nic'\n[[card]]\nname = 'nic'\n";

fn agent(cpus: &str) -> Process {
    let agent = "trimtab-agent --link file:/dev/shm/nic --folder /run/nic";
    Process::spawn(&format!("taskset -c {cpus} chrt --fifo 5 {agent} 2>/dev/null"))
}

/// The server that the host confines, as it is, on TCP.
pub fn serve_over_tcp() -> ! {
    let listener = TcpListener::bind("0.0.0.0:564").expect("a free port");
    println!("ready");
    loop {
        let (socket, _) = listener.accept().expect("a client");
        socket.set_nodelay(true).expect("TCP");
        let root = std::path::Path::new("/srv/data").into();
        let config = p9::Config { root, msize: 1 << 20, ..Default::default() };
        let mut server = p9::Server::with_config(config).expect("a server");
        let (mut reader, mut writer) = (BufReader::new(&socket), BufWriter::new(&socket));
        while server.handle_message(&mut reader, &mut writer).is_ok() {}
    }
}

fn read_line(readers: usize) -> String {
    "taskset -c 8-9 dd if=/mnt/data/big of=/dev/null bs=1020K status=none & ".repeat(readers)
        + "wait"
}

fn read_rates() -> Vec<String> {
    let rate = |readers: usize| {
        let began = Instant::now();
        sh(&read_line(readers)).ok();
        readers as f64 * MIB * 1.048_576 / began.elapsed().as_secs_f64()
    };
    [1, 2].map(rate).iter().map(|it| format!("{it:.0} ({:.0}%)", 100.0 * it / BUS)).collect()
}

/// CPU 0 is for the task whose wake-ups are timed, 1 to 4 are the host's and the rest the card's.
pub fn files() {
    let (card, probe, export) = (Card::new("nic"), Cgroup::new("probe"), export("data", ""));
    sh(&format!("mount -t tmpfs data /srv/data && head -c {MIB}M /dev/zero >/srv/data/big")).ok();
    let enclave = "[[sched.enclave]]\nname = 'probe'\ncpus = '0'\ncgroups = ['probe']\npolicy = 'fifo'\n\
        params = { prestage = 0 }\n";
    let daemon = Daemon::launch("taskset -c 1-4 trimtab run", &format!("{enclave}{LINK}{export}"));
    let _agent = agent("5-9");
    await_engines("remote");
    card.await_ready();
    let mount = card.mount("data");
    let table = Table::new(
        "Sequential reads by dd, in MB/s and as a share of the bus; lock-step, simulated bus",
        &["9P over", "One reader", "Two readers"],
    );
    table.row("the window", Some(read_rates()));

    let steps = [0, 1].map(|readers| {
        let line = format!("sh -c 'while [ -e /tmp/go ]; do {}; done'", read_line(2 * readers));
        sh("touch /tmp/go").ok();
        let mut reading = (readers > 0).then(|| Process::spawn(&line));
        let load =
            "trimtab-load mix --load 0.005 --short-us 1 --long-share 0 --workers 1 --warm-up 0.01 --seconds 0.15";
        let report: mix::Report = sh(&probe.enter(load)).json();
        sh("rm /tmp/go").ok();
        reading.iter_mut().for_each(|it| _ = it.wait());
        vec![format!("{:.1}", report.short.p50), format!("{:.1}", report.short.p99)]
    });
    drop(mount);
    assert_eq!(daemon.count("/fallbacks"), 0);
    daemon.finish();

    // The guest's two network cards are joined by a hub.
    sh("modprobe virtio_net && ip link set eth1 netns nic && ip address add 10.9.0.1/24 dev eth0 && \
        ip link set eth0 up mtu 9000 && ip -n nic address add 10.9.0.2/24 dev eth1 && ip -n nic link set eth1 up mtu 9000")
        .ok();
    let _server = Process::ready(&card.enter("taskset -c 1-4 trimtab-load files"));
    let _mount = Mount::new("trans=tcp 10.9.0.2", "data");
    table.row("virtio-net and TCP", Some(read_rates()));

    let table = Table::new(
        "A wake-up that takes a step on the agent, in µs; lock-step, simulated bus",
        &["Meanwhile", "p50", "p99"],
    );
    ["nothing", "two readers"]
        .into_iter()
        .zip(steps)
        .for_each(|(name, it)| table.row(name, Some(it)));
}

/// CPU 0 is the host, 1 to 3 the card, and the rest the client's.
pub fn calls() {
    const RATES: [u32; 6] = [3000, 4500, 5500, 6500, 8000, 9500];
    let heading: Vec<String> = RATES.iter().map(u32::to_string).collect();
    let table = Table::new(
        "The short p99 of Wave's mix as gRPC calls, in µs, by calls a second; lock-step, simulated bus",
        &std::iter::once("Front end").chain(heading.iter().map(String::as_str)).collect::<Vec<_>>(),
    );
    let slo = "[sched]\npolicy = 'slo'\nparams = { may_claim_latency = '/' }\n";
    for place in ["on the host", "on the card"].into_iter().filter(|it| is_wanted(it)) {
        let (card, remote) = (Card::new("nic"), place == "on the card");
        let config = if remote { format!("{slo}{LINK}{CALLS}") } else { slo.to_owned() };
        let daemon = Daemon::launch("taskset -c 0 trimtab run", &config);
        let _agent = remote.then(|| agent("1-3"));
        let front = if remote { "" } else { "--front 127.0.0.1:50051" };
        let _workers = Process::ready(&format!("taskset -c 0 trimtab-load workers {front}"));
        wait_until("the workers", || !remote || card.status()["services"][0]["open"] == 32);
        let mut is_swamped = false;
        let cells = RATES.map(|rate| {
            let line = format!("taskset -c 4-6 trimtab-load calls 127.0.0.1:50051 --rate {rate}");
            let report = (!is_swamped).then(|| sh(&line).json::<calls::Report>());
            is_swamped = report.as_ref().is_none_or(|it| it.failed > 0 || it.short.p99 > 5000.0);
            report.map_or("-".to_owned(), |it| format!("{:.0}", it.short.p99))
        });
        table.row(place, Some(cells.into()));
        daemon.finish();
    }
}
