//! `trimtab compare`: the user's own workload under the kernel's scheduler and under policies.

use std::ffi::OsString;
use std::time::Instant;

use anyhow::{Context, Result};
use trimtab_daemon::Catalogue;
use trimtab_subsystem::text::{plain, report};

use crate::args::Compare;
use crate::measure::command::output_of;
use crate::measure::pick::Pick;
use crate::measure::units::Scale;

const MEASURES: [&str; 3] = ["wall time (s)", "CPU time (s)", "context switches"];

/// The CPU seconds and context switches of the children that have been waited for.
fn children_usage() -> [f64; 2] {
    // SAFETY: rusage is plain integers, so zeroes are a value, and getrusage writes only within it.
    let usage = unsafe {
        let mut usage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_CHILDREN, &raw mut usage);
        usage
    };
    let seconds = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 / 1e6;
    [seconds(usage.ru_utime) + seconds(usage.ru_stime), (usage.ru_nvcsw + usage.ru_nivcsw) as f64]
}

/// A `--metric`.
struct Metric<'a>(&'a str, Pick, Scale);

fn measure(command: &[OsString], metrics: &mut [Metric<'_>]) -> Result<Vec<f64>> {
    let (before, began) = (children_usage(), Instant::now());
    let (output, wall, after) = (output_of(command, None)?, began.elapsed(), children_usage());
    let own = [wall.as_secs_f64(), after[0] - before[0], after[1] - before[1]].map(Ok);
    let read = |Metric(name, pick, scale): &mut Metric<'_>| {
        pick.find(&output)
            .and_then(|it| scale.convert(it))
            .with_context(|| format!("the metric {name}"))
    };
    own.into_iter().chain(metrics.iter_mut().map(read)).collect()
}

pub fn run(args: &Compare, json: bool, catalogue: Catalogue) -> Result<()> {
    for policy in &args.policy {
        super::policy_in(policy)?.engine(catalogue.sched)?;
    }
    let metrics = args.metric.iter().map(|name| Ok(Metric(name, name.parse()?, Scale::default())));
    let mut metrics = metrics.collect::<Result<Vec<_>>>()?;
    let titles: Vec<&str> =
        MEASURES.into_iter().chain(args.metric.iter().map(String::as_str)).collect();
    let (mut results, mut text) = super::contest::run(&args.policy, args.runs, &titles, || {
        measure(&args.command, &mut metrics)
    })?;
    for Metric(name, _, scale) in metrics.iter().filter(|it| !it.2.unit().is_empty()) {
        results["units"][name] = scale.unit().into();
        text += &format!("\n{} is in {}.", plain(name), scale.unit());
    }
    report(json, &results, || text)
}
