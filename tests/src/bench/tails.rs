//! Latency beside a greedy neighbour or a flow's own uploads, and a crypto engine's tenants.

use super::Table;
use crate::daemon::Daemon;
use crate::guest::{sh, write};
use crate::shape::{DISK_BYTES, Link, NullDisk, flow, tenant};
use crate::tunnel::{TENANTS, Tunnels};

fn disk() {
    let table = Table::new(
        "200 reads a second, one at a time, beside 96 at once; instruction-counted",
        &["Shaping", "p99, µs", "Used"],
    );
    for way in ["alone", "none", "io.cost at 90%", "io.cost at 97%", "arcus", "arcus with a goal"] {
        let (disk, [db, rest]) = (NullDisk::new(64), ["db", "rest"].map(tenant));
        if let Some(percent) = way.strip_prefix("io.cost at ").and_then(|it| it.strip_suffix('%')) {
            let number = disk.number();
            write(
                "/sys/fs/cgroup/io.cost.model",
                &format!("{number} rbps={DISK_BYTES} rseqiops=0 rrandiops=0"),
            );
            write(
                "/sys/fs/cgroup/io.cost.qos",
                &format!("{number} enable=1 ctrl=user min={percent} max={percent}"),
            );
            db.set("io.weight", "10000");
        }
        let goal = if way.ends_with("goal") { "latency = '200us'" } else { "" };
        let flows = flow("db", NullDisk::PATH, &format!("iops = 600\n{goal}"))
            + &flow("rest", NullDisk::PATH, "class = 'opportunistic'");
        let daemon = way
            .starts_with("arcus")
            .then(|| Daemon::with_config(&format!("{}{flows}", NullDisk::STATED)));
        let _greedy = (way != "alone").then(|| rest.fio("--iodepth 96"));
        db.read_p99(4);
        let (before, began) = (disk.bytes(), std::time::Instant::now());
        let p99 = db.read_p99(10);
        let used = (disk.bytes() - before) / began.elapsed().as_secs_f64() / DISK_BYTES;
        table.row(way, Some(vec![format!("{p99:.0}"), format!("{:.0}%", 100.0 * used)]));
        daemon.into_iter().for_each(Daemon::stop);
    }
}

fn link() {
    let table = Table::new(
        "Small requests in a flow of 20 Mbit/s that has four uploads; instruction-counted",
        &["Shaping", "Round trip: p50, µs", "p99"],
    );
    for way in ["HTB with fq_codel", "arcus"] {
        let (_link, db) = (Link::new(1), tenant("db"));
        let daemon = (way == "arcus").then(|| {
            Daemon::with_config(&(Link::STATED.to_owned() + &flow("db", "out", "rate = '20Mbit'")))
        });
        if daemon.is_none() {
            sh("tc qdisc add dev out root handle 1: htb default 1 && \
                tc class add dev out parent 1: classid 1:1 htb rate 20mbit && tc qdisc add dev out parent 1:1 fq_codel").ok();
        }
        let _uploads = db.iperf("-P 4");
        db.round_trips(100);
        let trips = db.round_trips(400);
        table.row(way, Some([trips.p50, trips.p99].map(|us| format!("{us:.0}")).into()));
        daemon.into_iter().for_each(Daemon::stop);
    }
}

pub fn run() {
    disk();
    link();
}

pub fn accelerator() {
    let table = Table::new(
        "Datagrams a second through a crypto engine, against each promise; emulated",
        &["Shaping", "100 of 200 B", "150 of 1,200 B", "Greedy, 1,300 B", "Used"],
    );
    let tunnels = Tunnels::open();
    let _floods = tunnels.flood();
    for way in ["none", "arcus"] {
        let daemon = (way == "arcus").then(|| Daemon::with_config(&Tunnels::config()));
        tunnels.rates(3);
        let each = tunnels.rates(20);
        let errors =
            (0..2).map(|index| format!("{:+.1}%", 100.0 * (each[index] / TENANTS[index].3 - 1.0)));
        table.row(
            way,
            Some(
                errors
                    .chain([format!("{:.0}", each[2]), format!("{:.0}%", 100.0 * each[3])])
                    .collect(),
            ),
        );
        daemon.into_iter().for_each(Daemon::stop);
    }
}
