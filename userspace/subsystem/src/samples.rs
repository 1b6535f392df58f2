//! What a subsystem tells Prometheus.

use std::collections::BTreeMap;

use trimtab_machinery::Waits;

use crate::report::Counter;

/// What a sample is.
#[derive(Debug, Clone)]
pub enum Kind {
    /// It only grows.
    Counter,
    /// It goes both ways.
    Gauge,
    /// Each upper bound with the count at or under it. The sample's value is the sum.
    Histogram(Vec<(f64, u64)>),
}

/// One value of one metric.
#[derive(Debug)]
pub struct Sample {
    /// Without the prefix that all share.
    pub name: String,
    /// One sentence.
    pub help: &'static str,
    /// How to read the value.
    pub kind: Kind,
    /// Keys and values.
    pub labels: Vec<(&'static str, String)>,
    /// The reading.
    pub value: f64,
}

type Labels<'a> = &'a [(&'static str, &'a str)];

/// Gathers one subsystem's samples under its name.
pub struct Samples(&'static str, Vec<Sample>);

impl Samples {
    /// With none so far.
    pub fn of(subsystem: &'static str) -> Self {
        Self(subsystem, Vec::new())
    }

    /// Adds one of any kind.
    pub fn add(
        &mut self,
        name: &str,
        help: &'static str,
        kind: Kind,
        labels: Labels<'_>,
        value: f64,
    ) {
        let labels = labels.iter().map(|(key, value)| (*key, (*value).to_owned())).collect();
        self.1.push(Sample { name: format!("{}_{name}", self.0), help, kind, labels, value });
    }

    /// Adds a gauge.
    pub fn gauge(&mut self, name: &str, help: &'static str, labels: Labels<'_>, value: f64) {
        self.add(name, help, Kind::Gauge, labels, value);
    }

    /// Adds a gauge that is 0 or 1.
    pub fn flag(&mut self, name: &str, help: &'static str, holds: bool) {
        self.gauge(name, help, &[], u8::from(holds).into());
    }

    /// Adds a counter.
    pub fn counter(&mut self, name: &str, help: &'static str, labels: Labels<'_>, value: f64) {
        self.add(name, help, Kind::Counter, labels, value);
    }

    /// Adds a histogram of waits, in seconds.
    pub fn waits(
        &mut self,
        name: &str,
        help: &'static str,
        labels: Labels<'_>,
        waits: &Waits,
        sum_ns: u64,
    ) {
        let below = |bound: u64| {
            waits.0.iter().filter(|(upper, _)| *upper <= bound).map(|(_, count)| count).sum::<u64>()
        };
        // Powers of four from 1 us, each of which is a bound of BPF's own buckets.
        let bounds = (0..11).map(|step| 1024u64 << (2 * step));
        let buckets = bounds.map(|bound| (bound as f64 / 1e9, below(bound)));
        let buckets = buckets.chain([(f64::MAX, below(u64::MAX))]).collect();
        self.add(name, help, Kind::Histogram(buckets), labels, sum_ns as f64 / 1e9);
    }

    /// Adds the counter `refused`, with a sample for each reason.
    pub fn refusals(&mut self, help: &'static str, refused: &BTreeMap<impl serde::Serialize, u64>) {
        for (refusal, count) in refused {
            let reason = serde_json::to_value(refusal).unwrap_or_default();
            self.counter(
                "refused",
                help,
                &[("reason", reason.as_str().unwrap_or_default())],
                *count as f64,
            );
        }
    }

    /// Adds counters that have no labels.
    pub fn counters(&mut self, each: impl IntoIterator<Item = Counter>) {
        each.into_iter()
            .for_each(|(name, help, value)| self.counter(name, help, &[], value as f64));
    }
}

impl From<Samples> for Vec<Sample> {
    fn from(samples: Samples) -> Self {
        samples.1
    }
}
