//! Times the longest step that `sol` can have: every batch is scanned, and an epoch ends.
//! Usage: step GIB. Prints a row of the table in docs/performance.md.

use std::time::Instant;

use trimtab_policy::memtier::{Batches, Event, Segment, SegmentId, TargetId};
use trimtab_policy::{Bytes, Decisions, Span, Table, Time};

const EPOCH: Span = Span::millis(38_400);
const STEPS: u64 = 20;

fn peak_mib() -> Option<f64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    Some(kib.trim().strip_suffix(" kB")?.parse::<f64>().ok()? / 1024.0)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let gib: u64 = std::env::args().nth(1).ok_or("give a size in GiB")?.parse()?;
    let (ids, all) = ((0..gib * 64).map(SegmentId), Batches(u64::MAX));
    let segment = |id| {
        Event::Segment(Segment {
            id,
            target: TargetId(0),
            batch: Bytes::kib(256),
            fast: all,
            slow: Batches(0),
        })
    };
    let briefing: Vec<Event> =
        [Event::Target(TargetId(0), EPOCH)].into_iter().chain(ids.clone().map(segment)).collect();
    let hit = (0..64).step_by(5).collect();
    let scans: Vec<Event> =
        ids.map(|segment| Event::Scanned { segment, looked: all, hit }).collect();

    let (mut policy, mut out) =
        (trimtab_policies::memtier::CATALOGUE[0].build(&Table::new(), 1)?, Decisions::default());
    policy.step(Time(0), &briefing, &mut out);
    let time = |step: u64| {
        out.clear();
        let began = Instant::now();
        policy.step(Time(0) + EPOCH * step, &scans, &mut out);
        began.elapsed().as_secs_f64() * 1e3
    };
    let mut times: Vec<f64> = (1..=STEPS).map(time).collect();
    times.sort_by(f64::total_cmp);
    let (median, longest) = (times[times.len() / 2], times[times.len() - 1]);
    println!(
        "| {gib} | {} | {median:.1} | {longest:.1} | {:.1} |",
        gib * 4096,
        peak_mib().ok_or("no VmHWM")?
    );
    Ok(())
}
