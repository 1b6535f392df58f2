//! Spreads a disk's requests evenly in time, for a flow that has a goal for its latency.
//!
//! io.max lets each 100 ms of a limit through at once, and whoever comes just after waits behind all of
//! it. The kernel's io.cost has no caps but paces each request, so it is put under io.max, at the rate
//! that the policy allows in all.

use std::time::{Duration, Instant};

use trimtab_machinery::Result;
use trimtab_machinery::cgroups::Cgroup;
use trimtab_machinery::journal::{Journal, Part, Setting};

use super::members::Member;
use super::place::Disk;
use super::profile::Profile;

const SMALL: f64 = 4096.0;
const LARGE: f64 = 1048576.0;
/// With less, io.cost itself would have the flow wait. io.max still holds the others to their limits.
const LEAST_PERCENT: f64 = 40.0;
/// What io.cost lets a light user have on top of its total, since that has lent its share away.
const UNCOUNTED: f64 = 0.08;
/// Each write of io.cost.qos holds all of the disk's requests up for milliseconds, so they are few.
const STEP: f64 = 3.0;
const SHORT_REST: Duration = Duration::from_millis(500);
const REST: Duration = Duration::from_secs(2);

/// What a disk's flows may take of it, as shares.
#[derive(Default)]
pub struct Claims {
    /// Those with a goal.
    pub favoured: f64,
    pub others: f64,
    pub unshaped: f64,
    /// The others' cgroups that are at work, and whether any has a promise.
    pub rivals: usize,
    pub has_promise: bool,
}

impl Claims {
    /// It is smoothest when io.cost is a little tighter than io.max, but it knows nothing of promises.
    fn total(&self) -> f64 {
        let all = self.favoured + self.others + self.unshaped;
        match self.rivals > 0 && !self.has_promise {
            true => all - 0.05 * self.others - self.favoured.min(UNCOUNTED),
            false => all + (STEP + 1.0) / 100.0,
        }
    }

    /// As much as the rivals together, or what its share needs. With far more, it lends in lumps.
    fn weight(&self) -> f64 {
        let times = (2.0 * self.favoured / self.others.max(0.01)).ceil().max(1.0);
        (100.0 * times * self.rivals as f64).clamp(100.0, 10_000.0)
    }
}

pub struct Smoother {
    model: Setting,
    qos: Setting,
    number: String,
    /// The last line that we wrote to io.cost.qos.
    written: Option<String>,
    /// What that gives, and since when.
    percent: Option<(f64, Instant)>,
    /// Why it is not in force.
    pub obstacle: Option<String>,
}

/// As the kernel spells it. A request costs a fixed time, and a time for each byte.
fn model(profile: &Profile) -> String {
    let way = |letter: char, reads: f64| {
        let [small, large] = [SMALL, LARGE].map(|size| profile.cost(size, reads));
        let bytes = if large > small { (LARGE - SMALL) / (large - small) } else { 0.0 };
        format!(
            "{letter}bps={bytes:.0} {letter}seqiops={0:.0} {letter}randiops={0:.0}",
            (1.0 / small).max(1.0)
        )
    };
    format!("ctrl=user model=linear {} {}", way('r', 1.0), way('w', 0.0))
}

impl Smoother {
    pub fn new(root: &Cgroup, disk: &Disk) -> Self {
        let line = |file, absent: &str| {
            root.setting(file)
                .part(Part::Line { key: disk.number.clone(), absent: absent.to_owned() })
        };
        let (model, qos) =
            (line("io.cost.model", "ctrl=auto"), line("io.cost.qos", "enable=0 ctrl=auto"));
        Self {
            model,
            qos,
            number: disk.number.clone(),
            written: None,
            percent: None,
            obstacle: None,
        }
    }

    /// Says whether the kernel took it.
    fn set(&mut self, setting: &Setting, value: &str, journal: &mut Journal) -> Result<bool> {
        let written = match setting.read() {
            Ok(present) if present == value => Ok(()),
            Ok(present) => {
                journal.intend(setting, &present, value)?;
                setting.write(value, true)
            }
            Err(error) => Err(error),
        };
        self.obstacle =
            written.err().map(|error| format!("cannot set {}: {error}", setting.path().display()));
        Ok(self.obstacle.is_none())
    }

    /// Has the disk given what is claimed. With `look`, the files are read even if nothing has changed.
    pub fn fill(
        &mut self,
        claims: &Claims,
        profile: &Profile,
        look: bool,
        journal: &mut Journal,
    ) -> Result<()> {
        let wanted = (100.0 * claims.total()).clamp(LEAST_PERCENT, 100.0).floor();
        let may_change = |(percent, at): &(f64, Instant)| {
            let is_urgent = wanted < *percent || claims.has_promise;
            (wanted - percent).abs() >= STEP
                && at.elapsed() >= if is_urgent { SHORT_REST } else { REST }
        };
        let percent = match self.percent.filter(|it| !may_change(it)) {
            Some((percent, _)) => percent,
            None => self.percent.insert((wanted, Instant::now())).0,
        };
        // With no percentiles, the latencies only set how long a burst a cgroup can save up for.
        let us = (20e6 * profile.cost(SMALL, 1.0)).clamp(4000.0, 250_000.0);
        let line = format!(
            "enable=1 ctrl=user rpct=0.00 rlat={us:.0} wpct=0.00 wlat={us:.0} min={percent:.2} max={percent:.2}"
        );
        if !look && (self.obstacle.is_some() || self.written.as_ref() == Some(&line)) {
            return Ok(());
        }
        if self.qos.read().is_ok_and(|it| it.starts_with("enable=1") && Some(it) != self.written) {
            self.obstacle = Some("someone else has turned io.cost on".to_owned());
            return [&self.qos, &self.model].into_iter().try_for_each(|it| journal.forget(it));
        }
        // The first write to either file gives the disk a line in both.
        let (before, qos) = (self.qos.read().unwrap_or_default(), self.qos.clone());
        journal.intend(&qos, &before, &line)?;
        if self.set(&self.model.clone(), &model(profile), journal)? && before != line {
            self.obstacle = qos
                .write(&line, true)
                .err()
                .map(|error| format!("cannot set io.cost.qos: {error}"));
            self.written = Some(line);
        }
        Ok(())
    }

    pub fn favour(
        &mut self,
        member: &mut Member,
        claims: &Claims,
        journal: &mut Journal,
    ) -> Result<()> {
        let weight = claims.weight().to_string();
        let part = Part::Line { key: self.number.clone(), absent: "default".to_owned() };
        let setting = member.cgroup.setting("io.weight").part(part);
        if self.obstacle.is_none() {
            // The journal has a record even if the kernel refuses.
            self.set(&setting, &weight, journal)?;
            member.weight = Some(setting);
        }
        Ok(())
    }

    pub fn restore(self, journal: &mut Option<Journal>) -> Result<()> {
        journal.as_mut().map_or(Ok(()), |journal| journal.restore(&[&self.qos, &self.model]))
    }
}
