//! The `[memtier]` section.

use std::path::Path;

use crate::mechanism::{Target, Terms};
use serde::{Deserialize, Serialize};
use toml::Spanned;
use trimtab_policy::memtier::Memtier;
use trimtab_policy::{Bytes, Entry, Pattern, Rate, Span};

use trimtab_subsystem::choice::{Choice, WrittenParams};
use trimtab_subsystem::config::{Mistake, number, within};

const MAX_TARGETS: usize = 256;

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Config {
    #[serde(flatten)]
    pub choice: Choice,
    #[serde(rename = "target", skip_serializing_if = "Vec::is_empty")]
    pub targets: Vec<Whole>,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Whole {
    #[serde(flatten)]
    pub target: Target,
    #[serde(flatten)]
    pub terms: Terms,
}

trimtab_subsystem::one_seat!(Config);

/// The section as it is in the file.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [memtier] section")]
pub struct Written {
    policy: Option<Spanned<String>>,
    #[serde(default)]
    params: WrittenParams,
    #[serde(default)]
    target: Vec<WrittenTarget>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[memtier.target]] section")]
struct WrittenTarget {
    cgroup: Spanned<Pattern>,
    slow: Spanned<String>,
    epoch: Option<Spanned<Span>>,
    batch: Option<Spanned<Bytes>>,
    rate: Option<Spanned<Rate>>,
    max_refaults: Option<Spanned<Rate>>,
    #[serde(default, deserialize_with = "number")]
    max_pressure: Option<Spanned<f64>>,
    floor: Option<Spanned<Bytes>>,
    reclaim: Option<bool>,
}

impl WrittenTarget {
    fn check(self, earlier: &[Whole]) -> Result<Whole, Mistake> {
        let cgroup = self.cgroup.get_ref();
        if earlier.len() == MAX_TARGETS {
            return Err(Mistake::at(
                &self.cgroup,
                format!("there can be at most {MAX_TARGETS} targets"),
            ));
        }
        if cgroup.is_root() {
            return Err(Mistake::at(
                &self.cgroup,
                "the root cannot be a target; name a cgroup below it",
            ));
        }
        let covers = |outer: &Pattern, inner: &Pattern| outer.covers(&inner.to_string()).is_some();
        if let Some(other) = earlier
            .iter()
            .map(|it| &it.target)
            .find(|other| covers(&other.cgroup, cgroup) || covers(cgroup, &other.cgroup))
        {
            return Err(Mistake::at(
                &self.cgroup,
                format!("this overlaps the target {}", other.cgroup),
            ));
        }
        if let Some(batch) =
            self.batch.as_ref().filter(|batch| !batch.get_ref().0.is_power_of_two())
        {
            return Err(Mistake::at(batch, "a batch's size must be a power of two"));
        }
        let speed = |written: Option<Spanned<Rate>>, default_mib: u64| {
            let rate = within(written, Rate(4 << 10)..=Rate(1 << 40))?;
            Ok::<_, Mistake>(rate.map_or(Bytes::mib(default_mib), |rate| Bytes(rate.0)))
        };
        let target = Target {
            cgroup: cgroup.clone(),
            slow: self.slow.get_ref().parse().map_err(|cause| Mistake::at(&self.slow, cause))?,
            epoch: within(self.epoch, Span::secs(1)..=Span::secs(3600))?
                .unwrap_or(Span::millis(38_400)),
            batch: within(self.batch, Bytes::kib(16)..=Bytes::mib(64))?.unwrap_or(Bytes::kib(256)),
            rate: speed(self.rate, 256)?,
            max_refaults: speed(self.max_refaults, 16)?,
            max_pressure: within(self.max_pressure, 0.0..=100.0)?.unwrap_or(10.0),
        };
        let floor = within(self.floor, Bytes(0)..=Bytes::mib(1 << 30))?;
        Ok(Whole { target, terms: Terms { floor, reclaim: self.reclaim.unwrap_or(true) } })
    }
}

impl Written {
    pub fn check(self, folder: &Path, catalogue: &[Entry<Memtier>]) -> Result<Config, Mistake> {
        let choice = Choice::check(self.policy.as_ref(), &self.params, folder, catalogue)?;
        let mut targets = Vec::new();
        for target in self.target {
            targets.push(target.check(&targets)?);
        }
        Ok(Config { choice, targets })
    }
}

#[cfg(test)]
mod tests {
    fn read(text: impl AsRef<str>) -> Result<super::Config, String> {
        trimtab_subsystem::config::sample::<crate::Tiering>(text)
    }

    #[test]
    fn each_mistake_has_its_line_and_the_way_out() {
        let target =
            |cgroup: &str| format!("[[memtier.target]]\ncgroup = '{cgroup}'\nslow = 'swap'\n");
        assert_eq!(read(target("db") + "max_pressure = 5").unwrap().choice.policy, "sol");
        for (text, expected) in [
            (target("db").replace("swap", "zram"), "3: \"zram\" is no slow tier"),
            (target("db").replace("slow = 'swap'", ""), "1: missing key `slow`"),
            (target("/"), "2: the root cannot be a target"),
            (target("db/*") + &target("/db/a/b"), "5: this overlaps the target db/*"),
            (target("db") + "batch = '300K'", "4: a batch's size must be a power of two"),
            (target("db") + "epoch = '10ms'", "4: 10ms is out of range"),
            (target("db") + "max_pressure = nan", "4: NaN is out of range"),
        ] {
            let error = read(&text).unwrap_err();
            assert!(error.starts_with(&format!("t.toml:{expected}")), "{text}\ngave {error}");
        }
    }
}
