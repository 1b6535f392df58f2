//! Where a trial gets its figure for each slice of time.

use std::ffi::OsString;

use anyhow::{Context, Result, bail, ensure};
use trimtab_machinery::cgroups::Cgroup;
use trimtab_machinery::{Waits, now};
use trimtab_policy::{Span, Time};
use trimtab_subsystem::control::{self, Note, Request};
use trimtab_watch::Tally;

use super::command::output_of;
use super::pick::Pick;
use super::prometheus::{Series, State, fetch};
use super::statistics::quantile;
use super::units::Scale;

/// In µs. The kernel's clock can stand still during a switch, so it cannot tell shorter waits apart.
const SHORTEST_WAIT: f64 = 10.0;

pub enum Source {
    /// The cgroups' paths. A service that restarts has a new cgroup at the same one.
    Waits(Vec<String>),
    Page(String, Series),
    /// With how long its first run took.
    Command(Vec<OsString>, Pick, Span, Scale),
}

/// Each cgroup's id and its waits so far.
fn waits(paths: &[String]) -> Result<Vec<(u64, Waits)>> {
    let root = Cgroup::root()?;
    let cgroups: Vec<u64> = paths
        .iter()
        .filter_map(|path| Some(root.child(path.trim_start_matches('/'))?.id))
        .collect();
    let (tallies, _): (Vec<Tally>, Vec<Waits>) =
        control::ask(&Request::Waits { cgroups: cgroups.clone(), threads: Vec::new() })?;
    Ok(cgroups.into_iter().zip(tallies.into_iter().map(|tally| tally.waits)).collect())
}

fn sleep_until(time: Time) {
    std::thread::sleep((time - now()).into());
}

impl Source {
    /// Makes sure that it can be read. With `has_direction`, the user has said which way is better.
    pub fn open(metric: Option<&str>, command: &[OsString], has_direction: bool) -> Result<Self> {
        let metric = metric.map(str::trim);
        if !command.is_empty() {
            let (pick, began): (Pick, _) = (metric.unwrap_or("column:1").parse()?, now());
            pick.find(&output_of(command, None)?)?;
            return Ok(Self::Command(command.to_vec(), pick, now() - began, Scale::default()));
        }
        match metric.unwrap_or_default().split_once(':') {
            Some(("waits", word)) => {
                let notes: Vec<Note> = control::ask(&Request::Why { cgroup: word.to_owned() })?;
                let verdict =
                    notes.into_iter().next().context("the daemon does not watch waits")?;
                Ok(Self::Waits(verdict.losses.with_context(|| verdict.reason)?.cgroups))
            }
            Some(("http", _)) => {
                let parts = metric.and_then(|it| it.split_once('#'));
                let (url, series) = parts.context(
                    "name the metric after the address, as in http://localhost:9090/metrics#NAME",
                )?;
                let series = Series::new(series)?;
                let is_rate = matches!(series.read(&fetch(url)?)?, State::Counter(_));
                ensure!(
                    has_direction || !is_rate,
                    "that is a counter, which could be of work or of errors; say --better higher or --better lower"
                );
                Ok(Self::Page(url.to_owned(), series))
            }
            Some(("https", _)) => bail!(
                "a page is read by plain HTTP; for HTTPS, give a command such as curl after --"
            ),
            _ => bail!(
                "give --metric waits:CGROUP, --metric http://HOST/metrics#NAME, or a command after --"
            ),
        }
    }

    pub fn unit(&self) -> &str {
        match self {
            Self::Waits(_) => "us",
            Self::Page(..) => "",
            Self::Command(.., scale) => scale.unit(),
        }
    }

    /// How long one reading may take, with slices of this length.
    pub fn patience(&self, slice: Span) -> Span {
        let usual = if let Self::Command(_, _, first, _) = self { *first } else { Span::ZERO };
        (slice * 4).max(usual * 10).max(Span::secs(10))
    }

    /// The figure from now for about this long, or `None` if nothing happened in that time.
    pub fn measure(&mut self, length: Span, patience: Span, share: f64) -> Result<Option<f64>> {
        let (began, end) = (now(), now() + length);
        match self {
            Self::Waits(paths) => {
                let before = waits(paths)?;
                sleep_until(end);
                let mut buckets = Vec::new();
                for (id, waits) in waits(paths)? {
                    let earlier = before.iter().find(|(other, _)| *other == id);
                    let new =
                        earlier.map_or_else(|| waits.clone(), |(_, earlier)| waits.since(earlier));
                    buckets.extend(new.0.iter().map(|(bound, count)| {
                        [Waits::start_of(*bound) as f64 / 1e3, *bound as f64 / 1e3, *count as f64]
                    }));
                }
                buckets.sort_by(|a, b| a[1].total_cmp(&b[1]));
                Ok(quantile(&buckets, share).map(|wait| wait.max(SHORTEST_WAIT)))
            }
            Self::Page(url, series) => {
                let before = series.read(&fetch(url)?)?;
                sleep_until(end);
                let seconds = (now() - began).0 as f64 / 1e9;
                Ok(series.read(&fetch(url)?)?.since(&before, seconds, share))
            }
            Self::Command(words, pick, _, scale) => {
                // A load test fills the slice. What returns sooner is run once more, so as to end with it.
                loop {
                    let (asked, figure) =
                        (now(), scale.convert(pick.find(&output_of(words, Some(patience))?)?)?);
                    if now() + (now() - asked) >= end {
                        return Ok(Some(figure));
                    }
                    sleep_until(Time(end.0 - (now() - asked).0));
                }
            }
        }
    }
}
