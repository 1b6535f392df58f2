//! How long a flow's requests, or its round trips, have lately taken.

use trimtab_machinery::Waits;
use trimtab_policy::{Span, Time};

use crate::abi::tt_tail;

/// The percentile is over one to two of these.
const WINDOW: Span = Span::secs(5);

#[derive(Default)]
pub struct Tail {
    /// Since the flow began.
    pub all: Waits,
    pub sum_ns: u64,
    count: u64,
    late: u64,
    /// What there was when the last window began, and when this one did.
    earlier: [Waits; 2],
    began: Time,
}

impl Tail {
    /// Takes BPF's totals. Says how many have been timed since the last call, and how many were late.
    pub fn note(&mut self, totals: &tt_tail) -> [u64; 2] {
        let count = totals.counts.iter().sum::<u64>();
        let news = [count.saturating_sub(self.count), totals.late.saturating_sub(self.late)];
        (self.all, self.sum_ns, self.count, self.late) =
            (Waits::from_buckets(&totals.counts), totals.sum_ns, count, totals.late);
        news
    }

    pub fn age(&mut self, now: Time) {
        if now - self.began >= WINDOW {
            self.earlier = [std::mem::take(&mut self.earlier[1]), self.all.clone()];
            self.began = now;
        }
    }

    pub fn p99(&self) -> Option<Span> {
        self.all.since(&self.earlier[0]).quantile(0.99)
    }
}
