//! Reads one metric from a page in Prometheus's text format.

use std::collections::BTreeMap;
use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use regex_lite::Regex;
use trimtab_policy::did_you_mean;

use super::statistics::quantile;

const MAX_BYTES: u64 = 64 << 20;
const PATIENCE_SECONDS: u64 = 10;

/// A metric's name, and labels that its series must have. Those that have them are added up.
pub struct Series {
    name: String,
    labels: BTreeMap<String, String>,
    label: Regex,
}

/// What a page says of it.
#[derive(Debug, Clone, PartialEq)]
pub enum State {
    /// Each upper bound with the count at or under it, in order.
    Histogram(Vec<(f64, f64)>),
    /// A sum and a count.
    Summary(f64, f64),
    Counter(f64),
    Gauge(f64),
}

pub fn fetch(url: &str) -> Result<String> {
    let cannot = || format!("cannot read {url}");
    let reply = minreq::get(url).with_timeout(PATIENCE_SECONDS).send_lazy().with_context(cannot)?;
    ensure!(
        reply.status_code == 200,
        "{}: it answers {} {}",
        cannot(),
        reply.status_code,
        reply.reason_phrase
    );
    let mut page = Vec::new();
    Read::take(reply, MAX_BYTES + 1).read_to_end(&mut page).with_context(cannot)?;
    ensure!(page.len() as u64 <= MAX_BYTES, "{url} is over the limit of 64 MiB");
    Ok(String::from_utf8_lossy(&page).into_owned())
}

impl Series {
    /// As in `name{key="value"}`. A shell may have taken the quotes.
    pub fn new(text: &str) -> Result<Self> {
        let label = Regex::new(r#"^[{,\s]*(\w+)\s*=\s*(?:"((?:[^"\\]|\\.)*)"|([^,}"~]+))"#)?;
        let mut series = Self { name: String::new(), labels: BTreeMap::new(), label };
        let (name, labels, rest) = series.split(text.trim());
        ensure!(
            !name.is_empty() && rest.is_empty(),
            "write the metric as NAME or NAME{{key=\"value\"}}, and not {text:?}"
        );
        (series.name, series.labels) = (name.to_owned(), labels);
        Ok(series)
    }

    /// A line's name, its labels, and what follows them.
    fn split<'a>(&self, line: &'a str) -> (&'a str, BTreeMap<String, String>, &'a str) {
        let (name, mut rest) = line.split_at(line.find(['{', ' ', '\t']).unwrap_or(line.len()));
        let mut labels = BTreeMap::new();
        while let Some(found) = self.label.captures(rest) {
            labels.insert(
                found[1].to_owned(),
                found.get(2).or(found.get(3)).map_or("", |it| it.as_str()).to_owned(),
            );
            rest = &rest[found[0].len()..];
        }
        (name, labels, rest.trim_start_matches(['{', ',', '}', ' ', '\t']))
    }

    pub fn read(&self, page: &str) -> Result<State> {
        let name = self.name.strip_suffix("_bucket").unwrap_or(&self.name);
        let (mut buckets, mut sums) = (Vec::<(f64, f64)>::new(), BTreeMap::<&str, f64>::new());
        for line in page.lines().map(str::trim).filter(|line| line.starts_with(name)) {
            let (full, labels, rest) = self.split(line);
            let value = rest.split_whitespace().next().and_then(|it| it.parse::<f64>().ok());
            let Some(value) =
                value.filter(|_| self.labels.iter().all(|(key, it)| labels.get(key) == Some(it)))
            else {
                continue;
            };
            match (&full[name.len()..], labels.get("le").and_then(|it| it.parse().ok())) {
                ("_bucket", Some(bound)) => buckets.push((bound, value)),
                ("", _)
                    if labels.contains_key("quantile") && !self.labels.contains_key("quantile") => {
                }
                (suffix, _) => *sums.entry(suffix).or_default() += value,
            }
        }
        buckets.sort_by(|a, b| a.0.total_cmp(&b.0));
        let buckets: Vec<_> = buckets
            .chunk_by(|a, b| a.0 == b.0)
            .map(|same| (same[0].0, same.iter().map(|it| it.1).sum()))
            .collect();
        let declared = format!("# TYPE {name} counter");
        let grows = ["_total", "_count", "_sum"].iter().any(|it| name.ends_with(it))
            || page.lines().any(|it| it.trim() == declared);
        Ok(match ["", "_total", "_sum", "_count"].map(|suffix| sums.get(suffix).copied()) {
            _ if !buckets.is_empty() => State::Histogram(buckets),
            [Some(value), ..] if !grows => State::Gauge(value),
            [Some(value), ..] | [_, Some(value), ..] => State::Counter(value),
            [_, _, Some(sum), Some(count)] => State::Summary(sum, count),
            _ if page.lines().any(|line| line.starts_with(name)) && !self.labels.is_empty() => {
                bail!("no series of {name} has those labels")
            }
            _ => {
                let names: Vec<&str> = page
                    .lines()
                    .filter(|it| !it.starts_with('#'))
                    .filter_map(|it| it.split(['{', ' ']).next())
                    .collect();
                let advice = Some(did_you_mean(name, &names)).filter(|it| it.ends_with('?'));
                bail!(
                    "the page has no metric {name}{}",
                    advice.map_or(String::new(), |it| format!("; {it}"))
                )
            }
        })
    }
}

impl State {
    /// Over the time since an earlier reading: a quantile, a mean, a rate or the last value. `None` if
    /// nothing was counted, or the counts have started again.
    pub fn since(&self, earlier: &Self, seconds: f64, share: f64) -> Option<f64> {
        let value = match (self, earlier) {
            (Self::Histogram(now), Self::Histogram(then)) if now.len() == then.len() => {
                let (mut buckets, mut below) = (Vec::new(), (0.0, 0.0));
                for ((bound, now), (_, then)) in now.iter().zip(then) {
                    let upper = if *bound < f64::MAX { *bound } else { below.0 };
                    buckets.push([
                        below.0,
                        upper,
                        Some(now - then - below.1).filter(|it| *it >= 0.0)?,
                    ]);
                    below = (upper, now - then);
                }
                quantile(&buckets, share)?
            }
            (Self::Summary(sum, count), Self::Summary(had, counted)) if count > counted => {
                (sum - had) / (count - counted)
            }
            (Self::Counter(now), Self::Counter(then)) if now >= then => (now - then) / seconds,
            (Self::Gauge(now), _) => *now,
            _ => return None,
        };
        value.is_finite().then_some(value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn page(n: u32) -> String {
        let (all, most) = (100 * n, 90 * n);
        format!(
            "# TYPE hits counter\nhits {all} 1700000000\ndepth{{q=\"a, b}}\"}} {n}\ndepth{{q=\"c\"}} 10\n\
             t_bucket{{le=\"1\",u=\"/\"}} {most} # {{id=\"1\"}} 0.5\nt_bucket{{le=\"2\",u=\"/\"}} {all}\nt_bucket{{le=\"+Inf\",u=\"/\"}} {all}\n\
             s{{quantile=\"0.99\"}} 7\ns_sum {all}\ns_count {n}\nr_total {n}\n# EOF\n"
        )
    }

    #[test]
    fn each_kind_of_metric_gives_its_figure_for_a_slice() {
        let figure = |text: &str| {
            let series = Series::new(text)?;
            anyhow::Ok(series.read(&page(3))?.since(&series.read(&page(1))?, 2.0, 0.95))
        };
        for (text, expected) in [
            ("hits", 100.0),
            ("r", 1.0),
            ("depth", 13.0),
            ("depth{q=\"a, b}\"}", 3.0),
            ("t{u=/}", 1.5),
            ("s", 100.0),
            ("s{quantile=\"0.99\"}", 7.0),
        ] {
            assert_eq!(figure(text).unwrap(), Some(expected), "{text}");
        }
        for (text, cause) in
            [("dpeth", "`depth`?"), ("t{u=x}", "those labels"), ("t{u=~\"a\"}", "write the metric")]
        {
            assert!(figure(text).unwrap_err().to_string().contains(cause), "{text}");
        }
        assert_eq!(State::Counter(1.0).since(&State::Counter(5.0), 1.0, 0.5), None);
    }
}
