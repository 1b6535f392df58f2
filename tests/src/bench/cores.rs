//! The policies that need several CPUs. Their figures are emulated, and vary from run to run.

use std::time::{Duration, Instant};

use super::{EEVDF, Table};
use crate::cgroup::Cgroup;
use crate::daemon::{Daemon, sched};
use crate::guest::sh;
use crate::load::{mix, spin};
use crate::trace::{stays_during, tenant_overlap};

fn under<T>(policy: &str, params: &str, measure: impl FnOnce() -> T) -> T {
    let daemon = (policy != EEVDF)
        .then(|| Daemon::with_config(&sched(policy, &format!("params = {{ {params} }}"))));
    let result = measure();
    daemon.into_iter().for_each(Daemon::finish);
    result
}

pub fn run() {
    let table = Table::new(
        "A service beside four batch spinners on four CPUs, emulated",
        &["Scheduler", "Service, CPUs", "Batch's share of the rest", "Short p50, ms"],
    );
    let (service, batch) = (Cgroup::new("service"), Cgroup::new("batch").with("cpu.weight", "10"));
    for (policy, params) in [(EEVDF, ""), ("colocate", "batch = 'batch'")] {
        for load in [0.2, 0.8] {
            let measure = || {
                let _spinners = batch.spin("--threads 4 --burst-us 1000");
                let (before, began) = ([service.usage(), batch.usage()], Instant::now());
                // Twenty times Wave's short request, because emulation makes a switch that much dearer.
                let report: mix::Report = sh(&service.enter(&format!(
                    "trimtab-load mix --load {load} --seconds 10 --short-us 200 --long-us 100000"
                )))
                .json();
                let [served, spare] = [service.usage() - before[0], batch.usage() - before[1]]
                    .map(|used| used / began.elapsed().as_secs_f64());
                vec![
                    format!("{served:.2}"),
                    format!("{:.0}%", 100.0 * spare / (4.0 - served)),
                    format!("{:.1}", report.short.p50 / 1e3),
                ]
            };
            table.row(policy, Some(under(policy, params, measure)));
        }
    }

    let table = Table::new(
        "Three tenants of two spinners on two cores, emulated",
        &["Scheduler", "Time beside another tenant", "Longest wait, ms"],
    );
    let tenants = ["tenant-a", "tenant-b", "tenant-c"].map(|name| (name, Cgroup::new(name)));
    for (policy, params) in [(EEVDF, ""), ("tableau", "tenants = 'tenant-*'")] {
        let measure = || {
            let spinners = tenants
                .each_ref()
                .map(|(name, cgroup)| cgroup.spin(&format!("--threads 2 --name {name}")));
            let overlap =
                tenant_overlap(&stays_during(|| std::thread::sleep(Duration::from_secs(5))));
            let longest = spinners
                .map(|spinner| spinner.finish::<spin::Report>().longest_gap_ms)
                .into_iter()
                .fold(0.0, f64::max);
            vec![format!("{:.2}%", 100.0 * overlap), format!("{longest:.0}")]
        };
        table.row(policy, Some(under(policy, params, measure)));
    }
}
