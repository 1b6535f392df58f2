//! A process's recent history, by address and time.

use serde::{Deserialize, Serialize};
use trimtab_policy::{Span, Time};

use super::Tierer;
use super::segment::{Segment, Snapshot};
use trimtab_machinery::cgroups::Cgroup;
use trimtab_machinery::{Error, Result};

const SNAPSHOTS_PER_EPOCH: u64 = 4;
const SNAPSHOTS_KEPT: usize = 40;

/// Some neighbouring batches at one moment.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Cell {
    /// How many had pages.
    pub batches: u32,
    /// How many were in use at their last scan.
    pub used: u32,
    /// How many were in the slow tier.
    pub slow: u32,
}

/// A heat map. Addresses with no pages are left out.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Heat {
    pub pid: u32,
    pub command: String,
    pub batch_bytes: u64,
    /// The time from one row to the next.
    pub row_ns: u64,
    /// The first address of each column.
    pub addresses: Vec<u64>,
    /// Oldest first.
    pub rows: Vec<Vec<Cell>>,
}

impl Tierer {
    pub(super) fn take_snapshot(&mut self, target: usize, now: Time) {
        let ward = &mut self.wards[target];
        ward.snapshot_at =
            (ward.snapshot_at + Span(ward.config.epoch.0 / SNAPSHOTS_PER_EPOCH)).max(now);
        for segment in self.segments.values_mut().filter(|segment| segment.target == target) {
            let snapshot = Snapshot {
                populated: segment.fast | segment.slow,
                used: segment.used,
                away: segment.slow - segment.fast,
            };
            segment.history.truncate(SNAPSHOTS_KEPT - 1);
            segment.history.push_front(snapshot);
        }
    }

    /// For one process in or below a cgroup; by default its largest.
    pub fn heat(&self, cgroup: &Cgroup, pid: Option<u32>, width: usize) -> Result<Heat> {
        let tiered = cgroup
            .processes()
            .into_iter()
            .filter(|inside| pid.is_none_or(|pid| pid == *inside))
            .filter_map(|pid| self.census.processes.get_key_value(&pid));
        let Some((&pid, process)) = tiered.max_by_key(|(_, process)| process.bytes) else {
            let which = pid.map_or("no process".to_owned(), |pid| format!("no process {pid}"));
            return Err(Error(format!(
                "{} has {which} that is being tiered; `trimtab status` lists the targets",
                cgroup.path
            )));
        };
        let segments =
            || self.segments.range((pid, 0)..=(pid, u64::MAX)).map(|(_, segment)| segment);
        let batches: Vec<(&Segment, usize)> = segments()
            .flat_map(|segment| {
                (segment.fast | segment.slow).iter().map(move |index| (segment, index))
            })
            .collect();
        let columns: Vec<_> = batches.chunks(batches.len().div_ceil(width.max(1)).max(1)).collect();
        let cell = |column: &[(&Segment, usize)], age: usize| {
            column.iter().fold(Cell::default(), |cell, (segment, index)| {
                match segment.history.get(age) {
                    Some(then) if then.populated.contains(*index) => Cell {
                        batches: cell.batches + 1,
                        used: cell.used + u32::from(then.used.contains(*index)),
                        slow: cell.slow + u32::from(then.away.contains(*index)),
                    },
                    _ => cell,
                }
            })
        };
        let (ward, ages) = (
            &self.wards[process.target],
            segments().map(|segment| segment.history.len()).max().unwrap_or(0),
        );
        Ok(Heat {
            pid,
            command: String::from_utf8_lossy(
                &std::fs::read(format!("/proc/{pid}/comm")).unwrap_or_default(),
            )
            .trim_end()
            .to_owned(),
            batch_bytes: ward.batch,
            row_ns: ward.config.epoch.0 / SNAPSHOTS_PER_EPOCH,
            addresses: columns
                .iter()
                .map(|column| column[0].0.base + column[0].1 as u64 * ward.batch)
                .collect(),
            rows: (0..ages)
                .rev()
                .map(|age| columns.iter().map(|column| cell(column, age)).collect())
                .collect(),
        })
    }
}
