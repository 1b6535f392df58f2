//! The `[limits]` section.

use std::collections::HashMap;
use std::fmt::Display;
use std::path::Path;

use crate::mechanism::{App, Bounds};
use serde::{Deserialize, Serialize};
use toml::Spanned;
use trimtab_policy::limits::Limits;
use trimtab_policy::{Bytes, Cpus, Entry, Pattern, Patterns};

use trimtab_subsystem::choice::{Choice, WrittenParams};
use trimtab_subsystem::config::{Mistake, check_name, within};
use trimtab_subsystem::foresight::Ceiling;

const MAX_APPS: usize = 1024;
const CPUS: std::ops::RangeInclusive<Cpus> = Cpus::millis(10)..=Cpus::millis(100_000_000);
const BYTES: std::ops::RangeInclusive<Bytes> = Bytes::mib(16)..=Bytes::mib(1 << 30);

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Config {
    #[serde(flatten)]
    pub choice: Choice,
    #[serde(rename = "app", skip_serializing_if = "Vec::is_empty")]
    pub apps: Vec<App>,
}

impl Config {
    pub fn ceilings(&self) -> Vec<Ceiling> {
        let mut all = Vec::new();
        for App { name, cgroups, cpu, memory, bounds } in self.apps.iter().cloned() {
            all.push(Ceiling {
                what: format!("the budget of the app {name}"),
                cgroups,
                each: false,
                cpu,
                memory,
            });
            all.extend(bounds.into_iter().map(
                |Bounds { cgroups, cpu_ceiling: cpu, memory_ceiling: memory, .. }| Ceiling {
                    what: format!("the ceiling in the app {name}"),
                    cgroups,
                    each: true,
                    cpu,
                    memory,
                },
            ));
        }
        all
    }

    /// Every cgroup pattern, with where it is used.
    pub fn patterns(&self) -> Vec<(String, Pattern)> {
        let lists = self.apps.iter().flat_map(|app| {
            let bounds = app
                .bounds
                .iter()
                .map(|bounds| (format!("app {}: bounds", app.name), &bounds.cgroups));
            [(format!("app {}", app.name), &app.cgroups)].into_iter().chain(bounds)
        });
        lists
            .flat_map(|(place, list)| {
                list.0.iter().map(move |pattern| (place.clone(), pattern.clone()))
            })
            .collect()
    }
}

trimtab_subsystem::one_seat!(Config);

/// The section as it is in the file.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [limits] section")]
pub struct Written {
    policy: Option<Spanned<String>>,
    #[serde(default)]
    params: WrittenParams,
    #[serde(default)]
    app: Vec<WrittenApp>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[limits.app]] section")]
struct WrittenApp {
    name: Spanned<String>,
    cgroups: Spanned<Patterns>,
    cpu: Option<Spanned<Cpus>>,
    memory: Option<Spanned<Bytes>>,
    #[serde(default)]
    member: Vec<WrittenBounds>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[limits.app.member]] section")]
struct WrittenBounds {
    cgroups: Spanned<Patterns>,
    cpu_floor: Option<Spanned<Cpus>>,
    cpu_ceiling: Option<Spanned<Cpus>>,
    memory_floor: Option<Spanned<Bytes>>,
    memory_ceiling: Option<Spanned<Bytes>>,
}

/// A floor and a ceiling that agree with each other and with the budget.
fn check_pair<T: Copy + Ord + Default + Display>(
    [floor, ceiling]: [Option<Spanned<T>>; 2],
    budget: Option<T>,
    range: std::ops::RangeInclusive<T>,
    key: &str,
) -> Result<[Option<T>; 2], Mistake> {
    let Some(budget) = budget else {
        let stray = floor.or(ceiling);
        return stray.map_or(Ok([None; 2]), |stray| {
            Err(Mistake::at(&stray, format!("the app has no `{key}` budget for this to bound")))
        });
    };
    let ceiling = within(ceiling, range)?;
    let most = ceiling.map_or(budget, |ceiling| ceiling.min(budget));
    match floor {
        Some(floor) if *floor.get_ref() > most => {
            let bound = if most == budget { "the app's budget" } else { "the ceiling" };
            Err(Mistake::at(&floor, format!("the floor is over {bound} of {most}")))
        }
        floor => Ok([floor.map(Spanned::into_inner), ceiling]),
    }
}

impl WrittenApp {
    /// `owners` has the index of the earlier app of each pattern.
    fn check(self, earlier: &[App], owners: &HashMap<Pattern, usize>) -> Result<App, Mistake> {
        let (name, cgroups) = (self.name.get_ref(), self.cgroups.get_ref());
        check_name(&self.name, "an app")?;
        if earlier.len() == MAX_APPS {
            return Err(Mistake::at(&self.name, format!("there can be at most {MAX_APPS} apps")));
        }
        if cgroups.0.is_empty() || cgroups.0.iter().any(Pattern::is_root) {
            return Err(Mistake::at(
                &self.cgroups,
                "an app needs at least one cgroup, and the root cannot be limited",
            ));
        }
        if earlier.iter().any(|other| other.name == *name) {
            return Err(Mistake::at(&self.name, format!("another app is named `{name}`")));
        }
        if let Some((cgroup, other)) =
            cgroups.0.iter().find_map(|cgroup| owners.get_key_value(cgroup))
        {
            return Err(Mistake::at(
                &self.cgroups,
                format!("the app `{}` has the cgroup {cgroup} already", earlier[*other].name),
            ));
        }
        let (cpu, memory) = (within(self.cpu, CPUS)?, within(self.memory, BYTES)?);
        let check = |written: WrittenBounds| {
            if written.cgroups.get_ref().0.is_empty() {
                return Err(Mistake::at(&written.cgroups, "bounds need at least one cgroup"));
            }
            let [cpu_floor, cpu_ceiling] =
                check_pair([written.cpu_floor, written.cpu_ceiling], cpu, CPUS, "cpu")?;
            let [memory_floor, memory_ceiling] = check_pair(
                [written.memory_floor, written.memory_ceiling],
                memory,
                BYTES,
                "memory",
            )?;
            Ok(Bounds {
                cgroups: written.cgroups.into_inner(),
                cpu_floor,
                cpu_ceiling,
                memory_floor,
                memory_ceiling,
            })
        };
        let bounds = self.member.into_iter().map(check).collect::<Result<_, _>>()?;
        Ok(App { name: name.clone(), cgroups: cgroups.clone(), cpu, memory, bounds })
    }
}

impl Written {
    pub fn check(self, folder: &Path, catalogue: &[Entry<Limits>]) -> Result<Config, Mistake> {
        let choice = Choice::check(self.policy.as_ref(), &self.params, folder, catalogue)?;
        let (mut apps, mut owners) = (Vec::new(), HashMap::new());
        for app in self.app {
            let app = app.check(&apps, &owners)?;
            owners.extend(app.cgroups.0.iter().map(|pattern| (pattern.clone(), apps.len())));
            apps.push(app);
        }
        Ok(Config { choice, apps })
    }
}

#[cfg(test)]
mod tests {
    fn read(text: impl AsRef<str>) -> Result<super::Config, String> {
        trimtab_subsystem::config::sample::<crate::Limiting>(text)
    }

    const APP: &str = "[[limits.app]]\nname = 'a'\ncgroups = ['a/*']\n";

    #[test]
    fn every_spelling_of_a_budget_is_the_same_config() {
        let config =
            |cpu: &str, memory: &str| read(format!("{APP}cpu = {cpu}\nmemory = {memory}")).unwrap();
        assert_eq!(config("1.5", "'2GiB'"), config("'1500m'", "'2Gi'"));
        assert_eq!(config("2", "'2G'"), config("'200%'", "'2048 MiB'"));
        assert_eq!(config("1", "'1G'").choice.policy, "headroom");
    }

    #[test]
    fn each_mistake_has_its_line_and_the_way_out() {
        let member = "cpu = 1\n[[limits.app.member]]\ncgroups = ['a/b']\n";
        for (rest, expected) in [
            ("memory = 2048".into(), "4: \"2048\" is no amount of memory"),
            ("memory = '1K'".into(), "4: 1KiB is out of range; choose from 16MiB"),
            ("cpu = -1".into(), "4: \"-1\" is no amount of CPU"),
            ("cpu = 0".into(), "4: 0 is out of range"),
            ("cpus = 1".into(), "4: unknown key `cpus`; did you mean `cpu`?"),
            (format!("{member}cpu_floor = 2"), "7: the floor is over the app's budget of 1"),
            (
                format!("{member}cpu_floor = 0.5\ncpu_ceiling = 0.2"),
                "7: the floor is over the ceiling of 0.2",
            ),
            (format!("{member}memory_floor = '1G'"), "7: the app has no `memory` budget"),
            (format!("cpu = 1\n{APP}cpu = 1"), "6: another app is named `a`"),
            (
                "cpu = 1\n[[limits.app]]\nname = 'b'\ncgroups = ['/']\ncpu = 1".into(),
                "7: an app needs at least one cgroup, and the root",
            ),
            ("cpu = 1\n[limits]\npolicy = 'fair'".into(), "6: there is no limits policy `fair`"),
        ] {
            let error = read(format!("{APP}{rest}")).unwrap_err();
            assert!(error.starts_with(&format!("t.toml:{expected}")), "{rest}\ngave {error}");
        }
    }
}
