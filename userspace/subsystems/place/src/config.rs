//! The `[place]` section.

use std::path::Path;

use serde::{Deserialize, Serialize};
use toml::Spanned;
use trimtab_policy::place::Place;
use trimtab_policy::{Bytes, Entry, Patterns};
use trimtab_subsystem::choice::{Choice, WrittenParams};
use trimtab_subsystem::config::{Mistake, below_the_root, number, within};

/// Some workloads.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Spec {
    pub cgroups: Patterns,
    pub apart: bool,
    pub near: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Config {
    #[serde(flatten)]
    choice: Choice,
    /// How much is moved in a second, over all workloads.
    pub rate: Bytes,
    #[serde(rename = "workload", skip_serializing_if = "Vec::is_empty")]
    pub workloads: Vec<Spec>,
}

trimtab_subsystem::one_seat!(Config);

/// The section as it is in the file.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [place] section")]
pub struct Written {
    policy: Option<Spanned<String>>,
    #[serde(default)]
    params: WrittenParams,
    rate: Option<Spanned<Bytes>>,
    #[serde(default)]
    workload: Vec<WrittenWorkload>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[place.workload]] section")]
struct WrittenWorkload {
    cgroups: Spanned<Patterns>,
    #[serde(default, deserialize_with = "number")]
    apart: Option<Spanned<bool>>,
    #[serde(default, deserialize_with = "number")]
    near: Option<Spanned<bool>>,
}

impl WrittenWorkload {
    fn check(self) -> Result<Spec, Mistake> {
        let cgroups = below_the_root(self.cgroups, "workloads", "db.slice/*")?;
        match [self.apart, self.near].map(|flag| flag.filter(|it| *it.get_ref())) {
            [Some(_), Some(near)] => {
                Err(Mistake::at(&near, "they cannot be both `apart` and `near`"))
            }
            [apart, near] => Ok(Spec { cgroups, apart: apart.is_some(), near: near.is_some() }),
        }
    }
}

impl Written {
    pub fn check(self, folder: &Path, catalogue: &[Entry<Place>]) -> Result<Config, Mistake> {
        Ok(Config {
            choice: Choice::check(self.policy.as_ref(), &self.params, folder, catalogue)?,
            rate: within(self.rate, Bytes::mib(1)..=Bytes::mib(16_384))?.unwrap_or(Bytes::mib(128)),
            workloads: self
                .workload
                .into_iter()
                .map(WrittenWorkload::check)
                .collect::<Result<_, _>>()?,
        })
    }
}

#[cfg(test)]
mod tests {
    use trimtab_subsystem::config::sample;

    use crate::Placing;

    #[test]
    fn each_mistake_has_its_line_and_its_cause() {
        for (rest, words) in [
            ("cgroups = []", ":2: name the workloads' cgroups"),
            ("cgroups = 'a'\nappart = true", ":3: unknown key `appart`; did you mean `apart`"),
            ("cgroups = 'a'\napart = 'True'\nnear = true", ":4: they cannot be both"),
            ("cgroups = 'a'\n[place]\nrate = '1KiB'", "out of range"),
        ] {
            let message = sample::<Placing>(format!("[[place.workload]]\n{rest}")).unwrap_err();
            assert!(message.contains(words), "{message}");
        }
    }
}
