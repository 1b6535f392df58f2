//! What a node reports of one budget, and when that cannot wait for the next renewal.

use std::collections::VecDeque;

use super::Usage;
use crate::api::{Each, Grant, RESOURCES, Report, Share};

/// CPU use is averaged over this many ticks, and over the last two to notice starvation.
const WINDOW: usize = 8;
/// Each pod may grow by this much before the cluster has to answer.
const HEADROOM: u64 = 64 << 20;

/// One budget's CPU use in each tick with the share that it had then, the latest first.
#[derive(Default)]
pub struct Demand(VecDeque<(u64, u64)>);

impl Demand {
    pub fn report(&mut self, share: &Share, usage: Usage) -> Each<Report> {
        let grant =
            |grant: Option<Grant>| grant.filter(|_| !share.observe).map(|grant| grant.share);
        self.0.push_front((usage.cpu, grant(share.grants.cpu).unwrap_or(u64::MAX)));
        self.0.truncate(WINDOW);
        let mean = |ticks: usize| {
            self.0.iter().take(ticks).map(|tick| tick.0).sum::<u64>()
                / self.0.len().min(ticks) as u64
        };
        // Against the shares that it had, so that a raise does not at once make it look content.
        let is_full = |ticks: usize| {
            mean(ticks) >= self.0.iter().take(ticks).map(|tick| tick.1).min().unwrap_or(0) / 5 * 4
        };
        let starved = !share.pods.is_empty() && (is_full(2) || is_full(WINDOW / 2));
        let cpu = Report {
            used: mean(WINDOW),
            wanted: (!starved).then(|| mean(WINDOW).max(mean(2)) * 3 / 2),
            pinned: 0,
            holding: usage.limits.cpu,
        };
        let headroom = (HEADROOM * share.pods.len() as u64).max(usage.working_set / 4);
        let memory = Report {
            used: usage.memory,
            wanted: Some(usage.working_set + headroom),
            pinned: usage.pinned,
            holding: if share.observe { 0 } else { usage.limits.memory.max(usage.memory) },
        };
        Each { cpu, memory }
    }
}

/// Whether the controller would act on the difference.
pub fn is_urgent(share: &Share, new: &Each<Report>, told: &Each<Report>) -> bool {
    RESOURCES.into_iter().any(|resource| {
        let Some(Grant { share, .. }) = share.grants[resource] else { return false };
        let (new, told) = (new[resource], told[resource]);
        let [wanted, told_wanted] = [new, told].map(|report| report.wanted.unwrap_or(u64::MAX));
        let released = told.holding > share
            && new.holding.max(share) <= told.holding - (told.holding - share).div_ceil(2);
        let short = wanted > share && (told_wanted <= share || wanted / 5 * 4 > told_wanted);
        let eased = wanted < told_wanted.min(share) / 2 && told_wanted > share / 4;
        released || short || eased
    })
}
