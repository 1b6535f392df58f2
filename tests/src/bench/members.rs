//! How fast the limits subsystem answers one member, and what many cost it.

use serde_json::{Value, json};

use super::Table;
use crate::cgroup::Cgroup;
use crate::daemon::{Daemon, request, sched};
use crate::guest::{self, Process, read, sh, wait_until, write};
use crate::limits::{App, config};
use crate::load::spin;

pub fn answers() {
    let heading = [
        "Policy",
        "Idle CPU",
        "Idle slack, MiB",
        "Lost in 300 ms of work, ms",
        "Longest stall in 400 MiB, ms",
        "With small pages",
    ];
    let table = Table::new("A shrunk member starts to spin, or to allocate with no swap", &heading);
    for (name, rest) in [
        ("escra", "[limits]\npolicy = 'escra'".to_owned()),
        ("headroom", String::new()),
        ("headroom, fair", sched("fair", "")),
    ] {
        let app = App::new(["a"]);
        let (member, daemon) = (&app.members[0], Daemon::with_config(&config(2.0, 1024, &rest)));
        // escra leaves up to 0.2 CPU unused.
        let await_shrunk = || match name {
            "escra" => wait_until("it to shrink", || {
                member.cpu_limit() <= 0.2 && member.slack_mib() <= 128.0
            }),
            _ => app.await_shrunk(),
        };
        await_shrunk();
        let idle = [format!("{:.3}", member.cpu_limit()), format!("{:.0}", member.slack_mib())];
        // Each nap is long enough for either policy to take the quota back.
        let worker = member.spin("--nap-us 2030000 --burst-us 300000");
        worker.await_cpu_time(1.5);
        let throttling = format!("{:.1}", worker.finish::<spin::Report>().longest_gap_ms - 300.0);
        let stalls = ["400", "400 --small"].map(|args| {
            let mut allocator = member.allocator(args);
            await_shrunk();
            allocator
                .allocate()
                .map_or("killed".to_owned(), |report| format!("{:.1}", report.longest_stall_ms))
        });
        daemon.stop();
        table.row(name, Some([&idle[..], &[throttling], &stalls].concat()));
    }
}

/// The seconds that BPF has run in its hooks, while `bpf_stats_enabled` is on. What the daemon calls
/// is in the daemon's own time, and the watch on waits costs the same with no members.
fn bpf_time() -> f64 {
    let programs: Vec<Value> = sh("bpftool -j prog").json();
    programs
        .iter()
        .filter(|program| program["type"] != "syscall" && program["name"] != "trimtab_watch")
        .filter_map(|program| program["run_time_ns"].as_f64())
        .sum::<f64>()
        / 1e9
}

pub fn cost() {
    let heading = ["Members", "Periods/s", "Writes/s", "Daemon, % of a CPU", "BPF, %", "Both, %"];
    let table = Table::new(
        "Members that run in every period, with a burst each minute. Instruction-counted.",
        &heading,
    );
    // With the usual 5 ms, members that use so little would have a period to report only now and then.
    let slice = read("/proc/sys/kernel/sched_cfs_bandwidth_slice_us");
    write("/proc/sys/kernel/sched_cfs_bandwidth_slice_us", "10");
    write("/proc/sys/kernel/bpf_stats_enabled", "1");
    for (count, busy) in [(120, 120), (1200, 1200), (10_000, 0)]
        .into_iter()
        .filter(|it| super::is_wanted(&it.0.to_string()))
    {
        let parent = Cgroup::new("shop");
        let members: Vec<Cgroup> =
            (0..count).map(|member| Cgroup::new(&format!("shop/{member}"))).collect();
        let _crowd = Process::ready(&format!("trimtab-load crowd {busy}"));
        let daemon = Daemon::with_config(&config(f64::from(count) / 10.0, count * 128, ""));
        wait_until("the members to shrink", || {
            members.iter().filter(|member| member.cpu_limit() > 0.05).count() < members.len() / 20
        });
        let status =
            || request(&json!({ "request": "status" })).expect("a status")["limits"].take();
        wait_until("first limits", || status()["warnings"] == json!([]));
        let (before, began) = (status(), std::time::Instant::now());
        let [bpf, own] = guest::rates(4.0, || [bpf_time(), daemon.process.cpu_time()]);
        let (after, window) = (status(), began.elapsed().as_secs_f64());
        let rate = |name: &str| {
            format!(
                "{:.0}",
                (after[name].as_f64().unwrap_or(0.0) - before[name].as_f64().unwrap_or(0.0))
                    / window
            )
        };
        let shares = [own, bpf, own + bpf].map(|share| format!("{:.2}", 100.0 * share));
        table.row(
            &format!("{count}{}", if busy == 0 { ", idle" } else { "" }),
            Some([&[rate("periods"), rate("changes")], &shares[..]].concat()),
        );
        daemon.stop();
        parent.set("cgroup.kill", "1");
    }
    write("/proc/sys/kernel/bpf_stats_enabled", "0");
    write("/proc/sys/kernel/sched_cfs_bandwidth_slice_us", &slice);
}
