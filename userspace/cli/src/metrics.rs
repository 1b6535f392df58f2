//! The Prometheus endpoint. It answers one request at a time, from the same state as `status`.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;
use trimtab_host::sched::Waits;

use crate::daemon::Desk;
use crate::status::{Counter, Status};

const PATIENCE: Duration = Duration::from_secs(2);
/// The daemon's threads are favoured, so a client must not be able to keep this one busy.
const PAUSE: Duration = Duration::from_millis(20);

#[derive(Debug, Clone)]
pub enum Kind {
    Counter,
    Gauge,
    /// Each upper bound with the count at or under it. The sample's value is the sum.
    Histogram(Vec<(f64, u64)>),
}

#[derive(Debug)]
pub struct Sample {
    pub name: String,
    pub help: &'static str,
    pub kind: Kind,
    pub labels: Vec<(&'static str, String)>,
    pub value: f64,
}

type Labels<'a> = &'a [(&'static str, &'a str)];

/// Gathers one subsystem's samples under its name.
pub struct Samples(&'static str, Vec<Sample>);

impl Samples {
    pub fn of(subsystem: &'static str) -> Self {
        Self(subsystem, Vec::new())
    }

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

    pub fn gauge(&mut self, name: &str, help: &'static str, labels: Labels<'_>, value: f64) {
        self.add(name, help, Kind::Gauge, labels, value);
    }

    pub fn flag(&mut self, name: &str, help: &'static str, holds: bool) {
        self.gauge(name, help, &[], u8::from(holds).into());
    }

    pub fn counter(&mut self, name: &str, help: &'static str, labels: Labels<'_>, value: f64) {
        self.add(name, help, Kind::Counter, labels, value);
    }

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

#[derive(Debug)]
struct Scrape(Vec<Sample>);

impl Collector for Scrape {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> std::fmt::Result {
        let mut families = BTreeMap::<&str, Vec<&Sample>>::new();
        self.0.iter().for_each(|sample| families.entry(&sample.name).or_default().push(sample));
        for (name, samples) in families {
            let kind = match samples[0].kind {
                Kind::Counter => MetricType::Counter,
                Kind::Gauge => MetricType::Gauge,
                Kind::Histogram(_) => MetricType::Histogram,
            };
            let mut family = encoder.encode_descriptor(name, samples[0].help, None, kind)?;
            for sample in samples {
                let escape = |value: &str| {
                    crate::text::plain(value).replace('\\', r"\\").replace('"', "\\\"")
                };
                let labels: Vec<(&str, String)> =
                    sample.labels.iter().map(|(key, value)| (*key, escape(value))).collect();
                let mut metric = family.encode_family(&labels)?;
                match &sample.kind {
                    Kind::Counter => {
                        metric.encode_counter::<NoLabelSet, _, f64>(&sample.value, None)?
                    }
                    Kind::Gauge => metric.encode_gauge(&sample.value)?,
                    Kind::Histogram(totals) => {
                        let before = [0].into_iter().chain(totals.iter().map(|(_, total)| *total));
                        let buckets: Vec<(f64, u64)> = totals
                            .iter()
                            .zip(before)
                            .map(|((bound, total), before)| (*bound, total - before))
                            .collect();
                        metric.encode_histogram::<NoLabelSet>(
                            sample.value,
                            totals.last().map_or(0, |(_, total)| *total),
                            &buckets,
                            None,
                        )?;
                    }
                }
            }
        }
        Ok(())
    }
}

fn render(status: &Status) -> Result<String> {
    let mut registry = Registry::with_prefix("trimtab");
    registry.register_collector(Box::new(Scrape(
        status.reports().iter().flat_map(|report| report.samples()).collect(),
    )));
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry)?;
    Ok(text)
}

fn answer(mut client: TcpStream, desk: &Desk) -> Result<()> {
    client.set_read_timeout(Some(PATIENCE))?;
    client.set_write_timeout(Some(PATIENCE))?;
    let (began, mut head, mut piece) = (Instant::now(), Vec::new(), [0; 1024]);
    while !head.windows(4).any(|window| window == b"\r\n\r\n") {
        let length = client.read(&mut piece)?;
        anyhow::ensure!(
            length > 0 && head.len() < 16 << 10 && began.elapsed() < PATIENCE,
            "no request"
        );
        head.extend(&piece[..length]);
    }
    let (code, kind, body) =
        if head.starts_with(b"GET /metrics ") || head.starts_with(b"GET /metrics?") {
            ("200 OK", "application/openmetrics-text; version=1.0.0", render(&desk.status()?)?)
        } else {
            ("404 Not Found", "text/plain", "Trimtab's metrics are at /metrics\n".to_owned())
        };
    let reply = format!(
        "HTTP/1.1 {code}\r\nContent-Type: {kind}; charset=utf-8\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{body}",
        body.len()
    );
    Ok(client.write_all(reply.as_bytes())?)
}

/// Listens until it is dropped.
pub struct Endpoint {
    pub address: SocketAddr,
    listener: TcpListener,
}

impl Endpoint {
    pub fn open(address: SocketAddr, desk: Desk) -> Result<Self> {
        let listener = TcpListener::bind(address).with_context(|| {
            format!("cannot serve metrics on {address}; choose another metrics.listen")
        })?;
        let accepting = listener.try_clone()?;
        std::thread::Builder::new().name("trimtab-metrics".into()).spawn(move || {
            // Shutting the listener down makes accept fail with EINVAL.
            for client in accepting.incoming().take_while(|client| {
                !client.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::InvalidInput)
            }) {
                if let Err(error) =
                    client.map_err(Into::into).and_then(|client| answer(client, &desk))
                {
                    tracing::debug!("metrics: {error:#}");
                }
                std::thread::sleep(PAUSE);
            }
        })?;
        Ok(Self { address, listener })
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sched::SchedStatus;

    #[test]
    fn labels_stay_text_and_every_alert_has_its_metric() {
        let mut memtier = crate::memtier::MemtierStatus::default();
        memtier.stats.targets.push(Default::default());
        let mut shape = crate::shape::ShapeStatus::default();
        shape.stats.resources.push(Default::default());
        shape.stats.resources[0].flows.push(Default::default());
        let mut sched = SchedStatus::default();
        sched.top.policy = "a\"b\n".into();
        let text = render(&Status {
            sched: Some(sched),
            limits: Some(Default::default()),
            memtier: Some(memtier),
            wake: Some(Default::default()),
            shape: Some(shape),
            link: Some(Default::default()),
            ..Status::default()
        })
        .unwrap();
        assert!(text.contains(r#"policy="a\"b\\n""#), "{text}");

        let rules = include_str!("../../../scripts/packaging/alerts.yml");
        let words = rules.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        let metrics: Vec<&str> = words.filter(|word| word.starts_with("trimtab_")).collect();
        assert!(metrics.len() >= 4);
        for metric in metrics {
            assert!(
                text.lines().any(|line| line.split(['{', ' ']).next() == Some(metric)),
                "{metric}"
            );
        }
    }
}
