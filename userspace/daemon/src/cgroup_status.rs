//! Waits and throttling of the cgroups that `metrics.cgroups` names.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use trimtab_machinery::cgroups::{Cgroup, field};
use trimtab_policy::Patterns;
use trimtab_subsystem::report::Throttling;
use trimtab_subsystem::samples::{Sample, Samples};
use trimtab_watch::{Tally, Watcher};

const MAX_CGROUPS: usize = 256;

/// With all below it. Throttling is that of its own `cpu.max`, under any scheduler.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct CgroupStatus {
    cgroup: String,
    #[serde(flatten)]
    tally: Tally,
    run_ns: u64,
    periods: u64,
    throttled_periods: u64,
    throttled_ns: u64,
}

/// By cgroup id, what Trimtab's scheduler last said, and what it had counted in its earlier attachments.
#[derive(Default)]
pub struct Ledger(HashMap<u64, [Throttling; 2]>);

impl Ledger {
    /// `throttling` is the scheduler's. Adds a warning if there are too many cgroups.
    pub fn read(
        &mut self,
        patterns: &Patterns,
        watcher: Option<&Watcher>,
        throttling: &HashMap<u64, Throttling>,
        warnings: &mut Vec<String>,
    ) -> Vec<CgroupStatus> {
        let Ok(root) = Cgroup::root() else { return Vec::new() };
        let mut found: Vec<Cgroup> = patterns.0.iter().flat_map(|it| root.matching(it)).collect();
        // The oldest stay, so that a series does not come and go.
        found.sort_by_key(|it| it.id);
        found.dedup();
        if found.len() > MAX_CGROUPS {
            warnings.push(format!(
                "metrics: `cgroups` matches {}, and only the oldest {MAX_CGROUPS} have metrics",
                found.len()
            ));
        }
        let earlier = std::mem::take(&mut self.0);
        let describe = |cgroup: Cgroup| {
            let [last, mut carried] = earlier.get(&cgroup.id).copied().unwrap_or_default();
            let present = throttling.get(&cgroup.id).copied().unwrap_or_default();
            if present.iter().zip(last).any(|(present, last)| *present < last) {
                carried = std::array::from_fn(|index| carried[index] + last[index]);
            }
            self.0.insert(cgroup.id, [present, carried]);
            let stat = cgroup.read("cpu.stat").unwrap_or_default();
            let kernel = [
                field(&stat, "nr_periods"),
                field(&stat, "nr_throttled"),
                1000 * field(&stat, "throttled_usec"),
            ];
            let [periods, throttled_periods, throttled_ns] =
                std::array::from_fn(|index| kernel[index] + present[index] + carried[index]);
            let (tally, run_ns) = (
                watcher.map(|it| it.cgroup(cgroup.id)).unwrap_or_default(),
                1000 * field(&stat, "usage_usec"),
            );
            CgroupStatus {
                cgroup: format!("/{}", cgroup.path),
                tally,
                run_ns,
                periods,
                throttled_periods,
                throttled_ns,
            }
        };
        found.into_iter().take(MAX_CGROUPS).map(describe).collect()
    }
}

pub fn samples(all: &[CgroupStatus]) -> Vec<Sample> {
    let mut samples = Samples::of("cgroup");
    for it in all {
        let labels = [("cgroup", it.cgroup.as_str())];
        let help = "Time from runnable to running, without time out of quota.";
        samples.waits("wait_seconds", help, &labels, &it.tally.waits, it.tally.waited_ns);
        for (name, help, value) in [
            ("run_seconds", "CPU time.", it.run_ns as f64 / 1e9),
            (
                "periods",
                "Periods of cpu.max in which it ran, under any scheduler.",
                it.periods as f64,
            ),
            (
                "throttled_periods",
                "Those in which it ran out of quota.",
                it.throttled_periods as f64,
            ),
            ("throttled_seconds", "Time out of quota.", it.throttled_ns as f64 / 1e9),
        ] {
            samples.counter(name, help, &labels, value);
        }
    }
    samples.into()
}
