//! Memory saved, refaults and cost, beside the other ways to demote cold pages to zram.

use rustix::process::Signal;
use serde_json::json;

use super::Table;
use crate::cgroup::Cgroup;
use crate::daemon::{Daemon, request};
use crate::guest::{Process, read, sh, wait_until, write};
use crate::limits::blank_file;
use crate::load::shop::CACHE_SOCKET;
use crate::load::skewed::Client;
use crate::load::{now, sleep_until};
use crate::memtier::{DAMON_STAT, KDAMONDS, Zram};

const EPOCH_NS: u64 = 38_400_000_000;
const EPOCHS: u64 = 6;
const TIERERS: [&str; 6] = ["nothing", "damo", "DAMON_RECLAIM", "senpai", "age", "sol"];
const RECLAIM: &str = "/sys/module/damon_reclaim/parameters";
/// Meta's senpai, as oomd ships it, probing three times as hard and as often as its defaults.
const SENPAI: &str = r#"{"rulesets": [{"name": "senpai", "detectors": [["always", {"name": "continue", "args": {}}]],
  "actions": [{"name": "senpai", "args": {"cgroup": "db", "limit_min_bytes": "33554432", "interval": "2", "max_probe": "0.03"}}]}]}"#;

fn tierers() -> impl Iterator<Item = &'static str> {
    TIERERS.into_iter().filter(|name| super::is_wanted(name))
}

/// Runs a measurement while something tiers the cgroup `db`, whose process this is. The peers that
/// use DAMON get enough regions to tell the batches apart, and page out what is idle for 20 s.
fn tiered_by<T>(tierer: &str, pid: u32, measure: impl FnOnce() -> T) -> T {
    match tierer {
        "damo" => {
            sh(&format!(
                "damo start {pid} --monitoring_intervals 100ms 2s 10s --monitoring_nr_regions_range 2000 4000 \
                 --damos_action pageout --damos_access_rate 0% 0% --damos_age 20s max"
            )).ok();
            let result = measure();
            sh(&format!("damo stop; echo 0 >{KDAMONDS}/nr_kdamonds")).ok();
            result
        }
        "DAMON_RECLAIM" => {
            let settings = "sample_interval=100000 aggr_interval=2000000 max_nr_regions=4000 min_nr_regions=2000 min_age=20000000 \
                            quota_ms=0 quota_sz=268435456 wmarks_high=1000 wmarks_mid=1000 wmarks_low=0 \
                            monitor_region_start=1048576 monitor_region_end=6442450944 enabled=Y";
            for (key, value) in
                settings.split_whitespace().filter_map(|setting| setting.split_once('='))
            {
                write(&format!("{RECLAIM}/{key}"), value);
            }
            let result = measure();
            write(&format!("{RECLAIM}/enabled"), "N");
            result
        }
        "senpai" => {
            write("/tmp/oomd.json", SENPAI);
            let mut oomd =
                Process::spawn("oomd --config /tmp/oomd.json --interval 1 >/tmp/oomd.log 2>&1");
            let result = measure();
            assert!(oomd.exited().is_none(), "{}", read("/tmp/oomd.log"));
            result
        }
        "nothing" => measure(),
        policy => {
            let daemon = Daemon::with_config(&format!(
                "memtier.policy = '{policy}'\n[[memtier.target]]\ncgroup = 'db'\nslow = 'swap'"
            ));
            let result = measure();
            daemon.stop();
            result
        }
    }
}

/// Running totals.
#[derive(Clone, Copy)]
struct Totals {
    at: u64,
    /// CPU time that was neither the workload's nor this program's.
    overhead_ns: f64,
    refaults: f64,
    scans: f64,
}

impl Totals {
    fn read(db: &Cgroup) -> Self {
        let field = |text: &str, index: usize| {
            text.split_whitespace()
                .nth(index)
                .and_then(|word| word.parse::<f64>().ok())
                .expect("a number")
        };
        let all = field(read("/proc/schedstat").split_once("cpu0").expect("a CPU").1, 6);
        let own = field(&read("/proc/self/schedstat"), 0);
        let status = request(&json!({ "request": "status" })).unwrap_or_default();
        Self {
            at: now(),
            overhead_ns: all - own - db.usage() * 1e9,
            refaults: db.number("memory.stat", "workingset_refault_anon"),
            scans: status["memtier"]["targets"][0]["scans"].as_f64().unwrap_or(f64::NAN),
        }
    }

    fn cost_since(self, earlier: Self) -> String {
        format!(
            "{:.2}",
            100.0 * (self.overhead_ns - earlier.overhead_ns) / (self.at - earlier.at) as f64
        )
    }
}

fn saved(db: &Cgroup, before: f64) -> String {
    format!("{:.0}", 100.0 * (1.0 - db.mib("memory.current") / before))
}

fn synthetic(title: &str, args: &str, moving: bool) {
    let mut heading = vec![
        "Tierer",
        "Saved in 2 epochs, %",
        "In 6",
        "Hot pages refaulted, %",
        "Pass, µs",
        "CPU, %",
        "Settled",
        "Scans, %",
    ];
    heading.extend(moving.then_some("Saved 2 epochs after a move, %"));
    let table = Table::new(title, &heading);
    for tierer in tierers() {
        let (_swap, db) = (Zram::new(1024), Cgroup::new("db"));
        let mut process = db.hotset(&format!("500 --pause-ms 100 {args}"));
        let before = db.mib("memory.current");
        let cells = tiered_by(tierer, process.pid(), || {
            let start = Totals::read(&db);
            let after = |epochs: u64| sleep_until(start.at + epochs * EPOCH_NS);
            after(2);
            let early = saved(&db, before);
            after(EPOCHS - 2);
            let (passes, settled) = (process.placement(), Totals::read(&db));
            after(EPOCHS);
            let (end, last) = (Totals::read(&db), process.placement());
            let scans = 100.0 * (end.scans - settled.scans) / (2000.0 * 256.0);
            let mut cells = vec![
                early,
                saved(&db, before),
                format!("{:.1}", 100.0 * (end.refaults - settled.refaults) / 25600.0),
                format!(
                    "{:.0}",
                    1e6 * (last.busy_seconds - passes.busy_seconds)
                        / (last.passes - passes.passes) as f64
                ),
                end.cost_since(start),
                end.cost_since(settled),
                if scans.is_nan() { "-".to_owned() } else { format!("{scans:.1}") },
            ];
            if moving {
                process.signal(Signal::USR1);
                after(EPOCHS + 2);
                cells.push(saved(&db, before));
            }
            cells
        });
        table.row(tierer, Some(cells));
    }
}

pub fn batches() {
    write(DAMON_STAT, "N");
    synthetic(
        "500 MiB, of which a fifth, scattered in batches, is read every 100 ms. Instruction-counted.",
        "",
        true,
    );
}

pub fn pages() {
    write(DAMON_STAT, "N");
    synthetic("The same, scattered page by page.", "--pages", false);
}

pub fn cache() {
    write(DAMON_STAT, "N");
    let table = Table::new(
        "A process with 205 MiB of page cache that it has read once. Instruction-counted.",
        &["Tierer", "Saved in 2 epochs, %", "In 6"],
    );
    for tierer in tierers() {
        let (_swap, db) = (Zram::new(1024), Cgroup::new("db"));
        let process = db.hotset("5 --pause-ms 100");
        sh(&db.enter(&format!("cat {} >/dev/null", blank_file("archive", 205)))).ok();
        let (before, start) = (db.number("memory.stat", "file"), now());
        let cells = tiered_by(tierer, process.pid(), || {
            [2, EPOCHS].map(|epochs| {
                sleep_until(start + epochs * EPOCH_NS);
                format!("{:.0}", 100.0 * (1.0 - db.number("memory.stat", "file") / before))
            })
        });
        table.row(tierer, Some(cells.into()));
    }
}

pub fn store() {
    write(DAMON_STAT, "N");
    write("/sys/kernel/mm/transparent_hugepage/enabled", "madvise");
    let heading = ["Tierer", "Saved, %", "Refaults/s", "Keys a busy second", "CPU, %", "Settled"];
    let table = Table::new(
        "memcached with 200,000 values of 1 kB, read at 4,000 keys a second. Instruction-counted.",
        &heading,
    );
    for tierer in tierers() {
        let (_swap, db) = (Zram::new(1024), Cgroup::new("db"));
        let server = Process::spawn(&db.enter(&format!(
            "memcached -u root -t 1 -m 600 -o no_lru_crawler,no_lru_maintainer -s {CACHE_SOCKET}"
        )));
        wait_until("memcached", || std::os::unix::net::UnixStream::connect(CACHE_SOCKET).is_ok());
        let mut client = Client::fill(200_000);
        client.get();
        let before = db.mib("memory.current");
        let cells = tiered_by(tierer, server.pid(), || {
            let mut read_for = |epochs: u64| {
                let (mut keys, mut busy, start) = (0, 0, now());
                for due in (start..start + epochs * EPOCH_NS).step_by(25_000_000) {
                    sleep_until(due);
                    let began = now();
                    keys += client.get();
                    busy += now() - began;
                }
                keys as f64 * 1e9 / busy as f64
            };
            let start = Totals::read(&db);
            read_for(3);
            let settled = Totals::read(&db);
            let (throughput, end) = (read_for(1), Totals::read(&db));
            let refaults = (end.refaults - settled.refaults) * 1e9 / (end.at - settled.at) as f64;
            vec![
                saved(&db, before),
                format!("{refaults:.0}"),
                format!("{throughput:.0}"),
                end.cost_since(start),
                end.cost_since(settled),
            ]
        });
        table.row(tierer, Some(cells));
    }
    write("/sys/kernel/mm/transparent_hugepage/enabled", "always");
}
