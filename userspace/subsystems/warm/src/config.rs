//! The `[warm]` section.

use std::path::Path;

use serde::{Deserialize, Serialize};
use toml::Spanned;
use trimtab_policy::warm::Warm;
use trimtab_policy::{Bytes, Entry, Patterns};
use trimtab_subsystem::choice::{Choice, WrittenParams};
use trimtab_subsystem::config::{Mistake, below_the_root, within};

/// Some services.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Spec {
    pub cgroups: Patterns,
    /// How much is remembered of each, and so brought back.
    pub most: Bytes,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Config {
    #[serde(flatten)]
    choice: Choice,
    #[serde(rename = "target", skip_serializing_if = "Vec::is_empty")]
    pub targets: Vec<Spec>,
}

trimtab_subsystem::one_seat!(Config);

/// The section as it is in the file.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [warm] section")]
pub struct Written {
    policy: Option<Spanned<String>>,
    #[serde(default)]
    params: WrittenParams,
    #[serde(default)]
    target: Vec<WrittenTarget>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[warm.target]] section")]
struct WrittenTarget {
    cgroups: Spanned<Patterns>,
    most: Option<Spanned<Bytes>>,
}

impl WrittenTarget {
    fn check(self) -> Result<Spec, Mistake> {
        Ok(Spec {
            cgroups: below_the_root(self.cgroups, "services", "functions.slice/*")?,
            most: within(self.most, Bytes::mib(1)..=Bytes::mib(4096))?.unwrap_or(Bytes::mib(256)),
        })
    }
}

impl Written {
    pub fn check(self, folder: &Path, catalogue: &[Entry<Warm>]) -> Result<Config, Mistake> {
        Ok(Config {
            choice: Choice::check(self.policy.as_ref(), &self.params, folder, catalogue)?,
            targets: self.target.into_iter().map(WrittenTarget::check).collect::<Result<_, _>>()?,
        })
    }
}

#[cfg(test)]
mod tests {
    use trimtab_subsystem::config::sample;

    use crate::Warming;

    #[test]
    fn each_mistake_has_its_line_and_its_cause() {
        for (rest, words) in [
            ("cgroups = '/'", ":2: name the services' cgroups"),
            ("cgroup = 'a'", ":2: unknown key `cgroup`; did you mean `cgroups`"),
            ("cgroups = 'a'\nmost = '1TiB'", "out of range"),
        ] {
            let message = sample::<Warming>(format!("[[warm.target]]\n{rest}")).unwrap_err();
            assert!(message.contains(words), "{message}");
        }
    }
}
