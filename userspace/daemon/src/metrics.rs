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
use trimtab_subsystem::samples::{Kind, Sample};

use crate::status::Status;

const PATIENCE: Duration = Duration::from_secs(2);
/// The daemon's threads are favoured, so a client must not be able to keep this one busy.
const PAUSE: Duration = Duration::from_millis(20);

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
                    trimtab_subsystem::text::plain(value).replace('\\', r"\\").replace('"', "\\\"")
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
    registry.register_collector(Box::new(Scrape(status.samples())));
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry)?;
    Ok(text)
}

fn answer(mut client: TcpStream, status: &impl Fn() -> Result<Status>) -> Result<()> {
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
            ("200 OK", "application/openmetrics-text; version=1.0.0", render(&status()?)?)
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
    pub fn open(
        address: SocketAddr,
        status: impl Fn() -> Result<Status> + Send + 'static,
    ) -> Result<Self> {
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
                    client.map_err(Into::into).and_then(|client| answer(client, &status))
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

    fn rendered(status: &str) -> String {
        render(&serde_json::from_str(status).unwrap()).unwrap()
    }

    #[test]
    fn a_released_daemons_status_gives_every_metric_that_it_had() {
        let text = rendered(include_str!("../../../tests/released/dabb856/json/status.json"));
        let released = include_str!("../../../tests/released/dabb856/metrics.txt");
        let (_headers, released) = released.split_once("\n\n").unwrap();
        let series = |line: &str| line.rsplit_once(' ').unwrap().0.to_owned();
        let now: Vec<String> = text.lines().map(series).collect();
        assert!(released.lines().count() > 200);
        for line in released.lines() {
            let kept = if line.starts_with('#') {
                text.contains(line)
            } else {
                now.contains(&series(line))
            };
            assert!(kept, "{line}");
        }
    }

    #[test]
    fn labels_stay_text_and_every_alert_and_panel_has_its_metric() {
        let text = rendered(
            r#"{ "sched": { "policy": "a\"b\n", "classes": [{}] }, "limits": {}, "memtier": { "targets": [{}] }, "wake": {},
                 "shape": { "resources": [{ "flows": [{}] }] }, "steer": { "services": [{}] }, "link": {},
                 "warm": {}, "place": { "workloads": [{ "nodes": "0" }] }, "cards": [{ "services": [{}] }], "cgroups": [{}], "mechanisms": { "wake": {} } }"#,
        );
        assert!(text.contains(r#"policy="a\"b\\n""#), "{text}");

        let rules = concat!(
            include_str!("../../../scripts/packaging/alerts.yml"),
            include_str!("../../../scripts/packaging/grafana.json")
        );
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
