//! Two reserved flows beside a greedy one, under each way of shaping them.

use rustix::process::Signal;

use super::Table;
use crate::cgroup::Cgroup;
use crate::daemon::Daemon;
use crate::guest::{Process, rates, sh, wait_until, write};
use crate::load::{now, sleep_until};
use crate::shape::{DISK_BYTES, LINK_MBIT, Link, NullDisk, flow, flow_status, tenant};

/// What the kernel's own means are told to fill: 95% of the disk, which keeps its queue short.
const FILLED_KIB: u32 = 9728;
const SAMPLES: usize = 30;
const SECOND: u64 = 1_000_000_000;
const HEADING: [&str; 8] =
    ["Shaping", "A: p25", "p99", "B: p25", "p99", "Used: busy", "Used: idle", "Return, ms"];

/// A resource under load. `totals` are of the two reserved flows and of the whole resource, each in
/// seconds' worth of its promise or capacity.
struct Trial<'a> {
    totals: &'a dyn Fn() -> [f64; 3],
    /// The first alone, for a finer look.
    first: &'a dyn Fn() -> f64,
    reserved: [&'a Process; 2],
}

/// How much each total grows in each of some windows, which follow one another without drift.
fn series<const N: usize>(
    count: usize,
    window: u64,
    totals: impl Fn() -> [f64; N],
) -> Vec<[f64; N]> {
    let began = now();
    let reading = |index: u64| {
        sleep_until(began + index * window);
        (now(), totals())
    };
    let readings: Vec<_> = (0..=count as u64).map(reading).collect();
    let rate = |pair: &[(u64, [f64; N])]| {
        std::array::from_fn(|at| {
            (pair[1].1[at] - pair[0].1[at]) * 1e9 / (pair[1].0 - pair[0].0) as f64
        })
    };
    readings.windows(2).map(rate).collect()
}

impl Trial<'_> {
    fn row(&self) -> Vec<String> {
        let samples = series(SAMPLES + 3, SECOND, self.totals).split_off(3);
        let errors = [0, 1].map(|flow| {
            let mut rates: Vec<f64> = samples.iter().map(|sample| sample[flow]).collect();
            rates.sort_by(f64::total_cmp);
            [SAMPLES / 4, SAMPLES - 1].map(|rank| format!("{:+.1}%", 100.0 * (rates[rank] - 1.0)))
        });
        let busy = samples.iter().map(|sample| sample[2]).sum::<f64>() / SAMPLES as f64;

        let (mut idle, mut slowest) = (0.0, Some(0));
        for _ in 0..3 {
            self.reserved.iter().for_each(|process| process.signal(Signal::STOP));
            idle += series(2, 3 * SECOND / 2, self.totals)[1][2] / 3.0;
            self.reserved.iter().for_each(|process| process.signal(Signal::CONT));
            // From when on it has 95% of its rate, over each 400 ms.
            let steps = series(20, SECOND / 10, || [(self.first)()]);
            let short = |steps: &[[f64; 1]]| steps.as_flattened().iter().sum::<f64>() < 0.95 * 4.0;
            let back = steps.windows(4).rposition(short).map_or(0, |last| last + 1);
            slowest = slowest.map(|slowest| back.max(slowest)).filter(|_| back < 16);
        }
        let used = [busy, idle].map(|share| format!("{:.0}%", 100.0 * share));
        let back = slowest.map_or("never".to_owned(), |steps| (100 * steps).to_string());
        errors.into_iter().flatten().chain(used).chain([back]).collect()
    }
}

fn trimtab(policy: &str, stated: &str, flows: [String; 3]) -> Option<Daemon> {
    let config = format!("shape.policy = '{policy}'\n{stated}{}", flows.concat());
    ["static", "arcus"].contains(&policy).then(|| Daemon::with_config(&config))
}

/// The rows for the kernel's own means are set up as an operator would for the same promises.
fn disk_row(disk: &NullDisk, way: &str, second: (u32, u32), greedy: &str) -> Vec<String> {
    let ([a, b, rest], number) = (["a", "b", "rest"].map(tenant), disk.number());
    let (iops, kib) = second;
    let shares = [1200 * 4, iops * kib, FILLED_KIB - 1200 * 4 - iops * kib];
    let cost = |enable: u8| {
        write(
            "/sys/fs/cgroup/io.cost.qos",
            &format!("{number} enable={enable} ctrl=user min=100 max=100"),
        )
    };
    if way == "io.max" {
        a.set("io.max", &format!("{number} riops=1200"));
        b.set("io.max", &format!("{number} riops={iops}"));
        rest.set("io.max", &format!("{number} rbps={}", shares[2] * 1024));
    } else if way == "io.cost" {
        let model = format!("{number} rbps={} rseqiops=0 rrandiops=0", FILLED_KIB * 1024);
        write("/sys/fs/cgroup/io.cost.model", &model);
        cost(1);
        [&a, &b, &rest]
            .iter()
            .zip(shares)
            .for_each(|(it, share)| it.set("io.weight", &(share / 2).to_string()));
    }
    let path = NullDisk::PATH;
    let flows = [
        flow("a", path, "iops = 1200"),
        flow("b", path, &format!("iops = {iops}\nsize = '{kib}KiB'")),
        flow("rest", path, "class = 'opportunistic'"),
    ];
    let daemon = trimtab(way, "", flows);
    let jobs = [a.fio(""), b.fio(&format!("--bs {kib}k")), rest.fio(greedy)];
    let first = || a.io("rios") / 1200.0;
    let totals = || [first(), b.io("rios") / f64::from(iops), disk.bytes() / DISK_BYTES];
    let row = Trial { totals: &totals, first: &first, reserved: [&jobs[0], &jobs[1]] }.row();
    daemon.into_iter().for_each(Daemon::stop);
    if way == "io.cost" {
        cost(0);
    }
    row
}

pub fn disk() {
    let disk = NullDisk::new(256);
    sh(&format!("trimtab profile {}", NullDisk::PATH)).ok();
    for (title, second, greedy) in [
        ("A is promised 1,200 IOPS and B 800, all of 4 KiB", (800, 4), "--iodepth 96"),
        (
            "A 1,200 of 4 KiB and B 200 of 16 KiB, beside a mix up to 64 KiB",
            (200, 16),
            "--iodepth 96 --bssplit 4k/50:16k/30:64k/20",
        ),
    ] {
        let table = Table::new(&format!("{title}, instruction-counted"), &HEADING);
        for way in ["none", "io.max", "io.cost", "static", "arcus"]
            .into_iter()
            .filter(|it| super::is_wanted(it))
        {
            table.row(way, Some(disk_row(&disk, way, second, greedy)));
        }
    }
}

fn link_row(way: &str) -> Vec<String> {
    let (_link, [a, b, rest]) = (Link::new(1), ["a", "b", "rest"].map(tenant));
    let flows = [
        flow("a", "out", "rate = '20Mbit'"),
        flow("b", "out", "rate = '10Mbit'\nsize = '666B'"),
        flow("rest", "out", "class = 'opportunistic'"),
    ];
    let daemon = trimtab(way, Link::STATED, flows);
    let jobs = [a.iperf(""), b.iperf("-M 612"), rest.iperf("-P 8")];
    if way == "HTB" {
        sh("tc qdisc add dev out root handle 1: htb && tc class add dev out parent 1: classid 1:9 htb rate 39mbit").ok();
        for (class, (job, rates)) in
            (1..).zip(jobs.iter().zip(["20mbit", "10mbit", "1mbit ceil 39mbit"]))
        {
            sh(&format!(
                "tc class add dev out parent 1:9 classid 1:{class} htb rate {rates} && \
                 tc filter add dev out parent 1: protocol ip u32 match ip dport {} 0xffff flowid 1:{class}",
                job.port
            ))
            .ok();
        }
    }
    let totals = || {
        let [a, b, rest] = jobs.each_ref().map(|job| job.mbit());
        [a / 20.0, b / 10.0, (a + b + rest) / LINK_MBIT]
    };
    let first = || jobs[0].mbit() / 20.0;
    let row =
        Trial { totals: &totals, first: &first, reserved: [&jobs[0].client, &jobs[1].client] }
            .row();
    daemon.into_iter().for_each(Daemon::stop);
    row
}

/// The pacer's own time for a packet, by the kernel's account, with the sender's flow among these.
fn pacer_ns(flows: u32) -> f64 {
    let (_link, cgroups) = (
        Link::new(1),
        (0..flows).map(|index| tenant(&format!("f{index}"))).collect::<Vec<Cgroup>>(),
    );
    let config: String =
        (0..flows).map(|index| flow(&format!("f{index}"), "out", "rate = '8Mbit'")).collect();
    let daemon = Daemon::with_config(&(Link::STATED.replace("40Mbit", "10Gbit") + &config));
    let last = format!("f{}", flows - 1);
    wait_until("the flow", || flow_status(&last)["enforced"] == true);
    let _job = cgroups[flows as usize - 1].iperf("-u -b 20M -l 500");
    write("/proc/sys/kernel/bpf_stats_enabled", "1");
    let [ns, runs] = rates(2.0, || {
        let program: serde_json::Value = sh("bpftool -j prog show name trimtab_pace").json();
        ["run_time_ns", "run_cnt"].map(|field| program[field].as_f64().unwrap_or(0.0))
    });
    write("/proc/sys/kernel/bpf_stats_enabled", "0");
    daemon.stop();
    ns / runs
}

pub fn link() {
    let title = "A is promised 20 Mbit/s, and B 10 in small packets, of 40; instruction-counted";
    let table = Table::new(title, &HEADING);
    for way in ["none", "HTB", "static", "arcus"].into_iter().filter(|it| super::is_wanted(it)) {
        table.row(way, Some(link_row(way)));
    }
    let table = Table::new("The pacer, instruction-counted", &["Flows", "ns a packet"]);
    for flows in [1, 1024] {
        table.row(&flows.to_string(), Some(vec![format!("{:.0}", pacer_ns(flows))]));
    }
}
