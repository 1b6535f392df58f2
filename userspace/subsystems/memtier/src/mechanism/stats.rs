//! What the memtier mechanism says of itself, for `status` and `why`. The fields are a contract.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use trimtab_memtier_pages::{Swap, page_size};
use trimtab_policy::Bytes;
use trimtab_policy::memtier::{Batches, Refusal};

use super::Tierer;
use super::reading::Holding;
use trimtab_machinery::cgroups::Cgroup;
use trimtab_machinery::{Remark, now};

trimtab_machinery::counters! {
    /// Since the targets were last changed.
    pub struct TargetCounters {
        /// Batches that DAMON has sampled.
        scans,
        /// Memory that was seen to have moved to the slow tier.
        demoted_bytes,
        /// Memory that Trimtab has brought back.
        promoted_bytes,
        /// Memory that the target has had to read back by itself, from swap or from files.
        refaulted_bytes,
        /// Times that the guard stopped demotions.
        guard_trips,
    }
}

/// A target. Amounts are bytes.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
#[allow(missing_docs)]
pub struct TargetStats {
    pub cgroup: String,
    pub slow: String,
    pub processes: usize,
    pub batches: usize,
    pub batch_bytes: u64,
    /// These two are the kernel's account of the cgroup.
    pub fast_bytes: u64,
    pub slow_bytes: u64,
    /// What is waiting to be demoted or, when observing, would be.
    pub cold_bytes: u64,
    /// These three cannot be demoted. Shared pages are counted for each process that has them cold.
    pub locked_bytes: u64,
    pub hugetlb_bytes: u64,
    pub shared_bytes: u64,
    /// Why the guard holds, if it does.
    pub guard: Option<String>,
    #[serde(flatten)]
    pub counters: TargetCounters,
    pub warnings: Vec<String>,
}

/// The whole subsystem.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct MemtierStats {
    /// Why DAMON is not ours, if it is not.
    pub halted: Option<String>,
    /// Windows that have been through DAMON.
    pub rounds: u64,
    /// Samples that did not fit in the ring.
    pub events_dropped: u64,
    /// Batches that were not moved, or not wholly.
    pub refused: BTreeMap<Refusal, u64>,
    /// In the config's order.
    pub targets: Vec<TargetStats>,
}

impl Tierer {
    fn target_stats(&self, index: usize) -> TargetStats {
        let ward = &self.wards[index];
        let processes =
            || self.census.processes.values().filter(move |process| process.target == index);
        let segments = || self.segments.values().filter(move |segment| segment.target == index);
        let uncovered = Bytes(processes().map(|process| process.uncovered).sum());
        let warnings = [
            (ward.reading.tallies.is_empty() && ward.reading.uncontrolled.is_none()).then(|| "no such cgroup exists yet".to_owned()),
            ward.reading.uncontrolled.as_ref().map(|path| {
                format!("{path} has no memory controller, so it is left alone; enable it in the parent's cgroup.subtree_control")
            }),
            ward.config.slow.check().err(),
            (ward.reading.confined.as_ref())
                .map(|path| format!("the cpuset.mems of {path} lacks {}; add it there", ward.config.slow))
                .or(ward.trouble.clone()),
            processes().find_map(|process| process.trouble.clone()),
            (uncovered.0 > 0).then(|| format!("{uncovered:.1} is not tiered, because its address spaces are too many or too sparse")),
        ];
        TargetStats {
            cgroup: ward.config.cgroup.to_string(),
            slow: ward.config.slow.to_string(),
            processes: processes().count(),
            batches: segments().map(|segment| Batches::len(segment.fast | segment.slow)).sum(),
            batch_bytes: ward.batch,
            fast_bytes: ward.reading.fast,
            slow_bytes: ward.reading.slow,
            cold_bytes: segments().map(|segment| segment.bytes(segment.demote)[0]).sum(),
            locked_bytes: processes().map(|process| process.immovable.locked).sum(),
            hugetlb_bytes: processes().map(|process| process.immovable.hugetlb).sum::<u64>()
                + processes().map(|process| process.immovable.shared_hugetlb).max().unwrap_or(0),
            shared_bytes: segments().flat_map(|segment| segment.shared).map(u64::from).sum::<u64>()
                * page_size(),
            guard: ward
                .guard
                .as_ref()
                .filter(|_| ward.is_guarded(now()))
                .map(|(.., cause)| cause.clone()),
            counters: ward.counters.clone(),
            warnings: warnings.into_iter().flatten().collect(),
        }
    }

    /// The present state.
    pub fn stats(&self) -> MemtierStats {
        MemtierStats {
            halted: self.lease.lapse().map(str::to_owned),
            rounds: self.round.count,
            events_dropped: self.kernel.dropped(),
            refused: self.refused.clone(),
            targets: (0..self.wards.len()).map(|index| self.target_stats(index)).collect(),
        }
    }

    /// The latest decisions about the target that a cgroup is in.
    pub fn explain(&self, cgroup: &Cgroup) -> Vec<Remark> {
        let Some(index) =
            self.wards.iter().position(|ward| ward.config.cgroup.covers(&cgroup.path).is_some())
        else {
            return vec![Remark::new(None, "is not tiered", "no target covers it")];
        };
        let (ward, stats) = (&self.wards[index], self.target_stats(index));
        let size = |bytes: u64| format!("{:.1}", Bytes(bytes));
        let mut remarks = vec![Remark::new(
            None,
            format!(
                "has {} in DRAM and {} in {}",
                size(stats.fast_bytes),
                size(stats.slow_bytes),
                stats.slow
            ),
            format!("the target {} covers it", stats.cgroup),
        )];
        let (verb, counters) =
            (if self.observing { "would have" } else { "is about to have" }, &stats.counters);
        let (saving, reclaim) = (self.saving(index, &Swap::read()), &ward.reclaim);
        let sum = |of: fn(&Holding) -> u64| ward.reading.holdings.values().map(of).sum::<u64>();
        let kept_cache = match ward.terms.reclaim {
            true => {
                "the policy takes it step by step, while it is not read again and no memory.low protects it"
            }
            false => "the target has reclaim = false",
        };
        let asked = reclaim.waiting.iter().map(|(_, [anonymous, cache])| anonymous + cache).sum();
        for (at, before, bytes, after, reason) in [
            (
                None,
                "saves",
                saving.saved_bytes.max(0) as u64,
                "of DRAM by the slow tier",
                "that is less what zram or zswap holds for it",
            ),
            (None, verb, asked, "reclaimed", "its refaults and stalls are under their goals"),
            (
                reclaim.done_at,
                "has had",
                reclaim.done[0],
                "of anonymous memory reclaimed in all",
                "scans found it not all in use",
            ),
            (
                reclaim.done_at,
                "has had",
                reclaim.done[1],
                "of page cache reclaimed in all",
                "it was not read again",
            ),
            (None, "keeps", sum(|it| it.cache), "of page cache that nobody maps", kept_cache),
            (
                None,
                "keeps",
                ward.terms.floor.unwrap_or_default().0,
                "in DRAM at the least",
                "that is its floor",
            ),
            (
                None,
                "keeps",
                saving.incompressible_bytes,
                "in DRAM though it is cold",
                "zram could not shrink it",
            ),
            (None, verb, stats.cold_bytes, "demoted", "scans have found it idle"),
            (
                ward.moved_at[0],
                "has had",
                counters.demoted_bytes,
                "demoted in all",
                "scans found it idle",
            ),
            (
                ward.moved_at[1],
                "has had",
                counters.promoted_bytes,
                "promoted in all",
                "scans found it in use, or the guard tripped",
            ),
            (None, "keeps", stats.locked_bytes, "in DRAM", "it is locked"),
            (None, "keeps", stats.hugetlb_bytes, "in DRAM", "it is hugetlb memory"),
            (
                None,
                "keeps",
                stats.shared_bytes,
                "in DRAM though it is cold",
                "other processes map it too",
            ),
        ] {
            remarks.extend(
                (bytes > 0)
                    .then(|| Remark::new(at, format!("{before} {} {after}", size(bytes)), reason)),
            );
        }
        remarks.extend(ward.guard.iter().map(|(since, _, cause)| {
            let state = if stats.guard.is_some() {
                "has demotions stopped"
            } else {
                "had demotions stopped"
            };
            Remark::new(Some(*since), format!("{state} and pages brought back"), cause)
        }));
        remarks.extend(
            stats.warnings.iter().map(|warning| Remark::new(None, "is not wholly tiered", warning)),
        );
        remarks
    }
}
