//! The histograms of waits that BPF keeps; see `bpf/include/waits.h`.

use serde::{Deserialize, Serialize};
use trimtab_policy::Span;
use trimtab_policy::sched::wire::{self, bucket_bound as bound};

/// How long tasks waited for a CPU: a count for each upper bound in nanoseconds.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Waits(pub Vec<(u64, u64)>);

impl Waits {
    /// From BPF's counts, of which there are four to each doubling.
    pub fn from_buckets(counts: &[u64]) -> Self {
        Self(
            counts
                .iter()
                .enumerate()
                .filter(|(_, count)| **count > 0)
                .map(|(bucket, count)| (bound(bucket), *count))
                .collect(),
        )
    }

    /// The waits since an earlier reading.
    pub fn since(&self, earlier: &Self) -> Self {
        let before = |bound: u64| {
            earlier.0.iter().find(|(other, _)| *other == bound).map_or(0, |(_, count)| *count)
        };
        Self(
            self.0
                .iter()
                .map(|(bound, count)| (*bound, count.saturating_sub(before(*bound))))
                .collect(),
        )
    }

    /// Where the bucket with this upper bound begins.
    pub fn start_of(upper: u64) -> u64 {
        (0..wire::abi::TT_WAIT_BUCKETS as usize)
            .map(bound)
            .take_while(|it| *it < upper)
            .last()
            .unwrap_or(0)
    }

    /// The wait that this share of dispatches stayed under. It is at most a quarter too high.
    pub fn quantile(&self, share: f64) -> Option<Span> {
        wire::quantile(self.0.iter().copied(), share)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_are_upper_bounds_of_their_buckets() {
        let waits = Waits::from_buckets(&[90, 0, 0, 9, 1]);
        assert_eq!(
            [0.5, 0.99, 1.0].map(|share| waits.quantile(share)),
            [320, 512, 640].map(|ns| Some(Span(ns)))
        );
        assert_eq!(waits.since(&Waits::from_buckets(&[90])).quantile(0.5), Some(Span(512)));
        assert_eq!(waits.since(&waits).quantile(0.5), None);
    }
}
