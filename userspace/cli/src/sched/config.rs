//! The `[sched]` section.

use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use toml::Spanned;
use trimtab_host::sched::{Bounds, MAX_ENCLAVES, Territory};
use trimtab_policy::sched::Cpu;
use trimtab_policy::{CpuSet, Pattern, Patterns, Span, Table};

use super::launch::Candidate;
use crate::Catalogue;
use crate::choice::{Choice, Setting, WrittenParams};
use crate::config::{Mistake, check_name, within};

/// What stands for the top level where an enclave's name would.
pub const TOP: &str = "top";

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Config {
    #[serde(flatten)]
    pub choice: Choice,
    deadline: Span,
    max_wait: Span,
    lag: Span,
    #[serde(rename = "enclave", skip_serializing_if = "Vec::is_empty")]
    pub enclaves: Vec<Enclave>,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Enclave {
    pub name: String,
    cpus: CpuSet,
    cgroups: Patterns,
    #[serde(flatten)]
    pub choice: Choice,
}

impl Enclave {
    pub fn territory(&self) -> Territory {
        Territory { cpus: self.cpus, cgroups: self.cgroups.clone() }
    }
}

impl Config {
    pub fn new(catalogue: Catalogue) -> Self {
        let choice = Choice { policy: catalogue.sched[0].name.to_owned(), params: Table::new() };
        Self {
            choice,
            deadline: Span::millis(20),
            max_wait: Span::millis(250),
            lag: Span::millis(50),
            enclaves: Vec::new(),
        }
    }

    pub fn bounds(&self) -> Bounds {
        Bounds { deadline: self.deadline, max_wait: self.max_wait, lag: self.lag }
    }

    pub fn territories(&self) -> Vec<Territory> {
        self.enclaves.iter().map(Enclave::territory).collect()
    }

    /// The top level's name and policy, then each enclave's.
    pub fn choices(&self) -> Vec<(&str, &Choice)> {
        let enclaves = self.enclaves.iter().map(|enclave| (enclave.name.as_str(), &enclave.choice));
        [(TOP, &self.choice)].into_iter().chain(enclaves).collect()
    }

    pub fn choice_mut(&mut self, index: usize) -> &mut Choice {
        index.checked_sub(1).map_or(&mut self.choice, |enclave| &mut self.enclaves[enclave].choice)
    }

    /// The file's parameters are kept only if the policy stays the same.
    pub fn override_policy(
        &mut self,
        policy: Option<&str>,
        settings: &[Setting],
        catalogue: Catalogue,
    ) -> Result<()> {
        if let Some(policy) = policy.filter(|policy| *policy != self.choice.policy) {
            self.choice = Choice::new(policy, &[])?;
        }
        self.choice.set(settings);
        self.choice.engine(catalogue.sched).map(drop)
    }

    /// Every cgroup pattern, with where it is used. Only a built-in policy's can be known.
    pub fn patterns(&self, catalogue: Catalogue) -> Result<Vec<(String, Pattern)>> {
        let mut found = Vec::new();
        let mut note = |place: String, list: &Patterns| {
            found.extend(list.0.iter().map(|pattern| (place.clone(), pattern.clone())))
        };
        self.enclaves
            .iter()
            .for_each(|enclave| note(format!("enclave {}", enclave.name), &enclave.cgroups));
        for (name, choice) in self.choices().into_iter().filter(|(_, choice)| !choice.is_program())
        {
            let plan = Candidate::try_out(choice, catalogue, &sample_machine())?.plan;
            note(format!("{name}: tenants"), &plan.tenants);
            for class in &plan.classes {
                note(format!("{name}: class {}", class.name), &class.cgroups);
                note(format!("{name}: may claim {}", class.name), &class.claimants);
            }
        }
        Ok(found)
    }
}

fn sample_machine() -> Vec<Cpu> {
    Cpu::uniform(2, 2)
}

/// The section as it is in the file.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [sched] section")]
pub struct Written {
    policy: Option<Spanned<String>>,
    #[serde(default)]
    params: WrittenParams,
    deadline: Option<Spanned<Span>>,
    max_wait: Option<Spanned<Span>>,
    lag: Option<Spanned<Span>>,
    #[serde(default)]
    enclave: Vec<WrittenEnclave>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[sched.enclave]] section")]
struct WrittenEnclave {
    name: Spanned<String>,
    cpus: Spanned<CpuSet>,
    cgroups: Spanned<Patterns>,
    policy: Spanned<String>,
    #[serde(default)]
    params: WrittenParams,
}

fn check_choice(
    policy: Option<&Spanned<String>>,
    params: &WrittenParams,
    folder: &Path,
    catalogue: Catalogue,
) -> Result<Choice, Mistake> {
    let choice = Choice::check(policy, params, folder, catalogue.sched)?;
    if !choice.is_program() {
        let place = policy.map(Spanned::span).unwrap_or_default();
        let tried = Candidate::try_out(&choice, catalogue, &sample_machine());
        tried.map_err(|error| Mistake(place, format!("{error:#}")))?;
    }
    Ok(choice)
}

impl WrittenEnclave {
    fn check(
        &self,
        earlier: &[Enclave],
        folder: &Path,
        catalogue: Catalogue,
    ) -> Result<Enclave, Mistake> {
        let (name, cpus, cgroups) =
            (self.name.get_ref(), *self.cpus.get_ref(), self.cgroups.get_ref());
        if earlier.len() + 1 == MAX_ENCLAVES {
            return Err(Mistake::at(
                &self.name,
                format!("there can be at most {} enclaves", MAX_ENCLAVES - 1),
            ));
        }
        check_name(&self.name, "an enclave")?;
        if name == TOP {
            return Err(Mistake::at(&self.name, format!("an enclave's name cannot be `{TOP}`")));
        }
        if cpus.is_empty() {
            return Err(Mistake::at(&self.cpus, "an enclave needs at least one CPU"));
        }
        if cgroups.0.is_empty() {
            return Err(Mistake::at(&self.cgroups, "an enclave needs at least one cgroup"));
        }
        for other in earlier {
            if other.name == *name {
                return Err(Mistake::at(&self.name, format!("another enclave is named `{name}`")));
            }
            if let Some(cpu) = (other.cpus & cpus).iter().next() {
                return Err(Mistake::at(
                    &self.cpus,
                    format!("the enclave `{}` has CPU {} already", other.name, cpu.0),
                ));
            }
            if let Some(cgroup) = cgroups.0.iter().find(|cgroup| other.cgroups.0.contains(cgroup)) {
                return Err(Mistake::at(
                    &self.cgroups,
                    format!("the enclave `{}` has the cgroup {cgroup} already", other.name),
                ));
            }
        }
        let choice = check_choice(Some(&self.policy), &self.params, folder, catalogue)?;
        Ok(Enclave { name: name.clone(), cpus, cgroups: cgroups.clone(), choice })
    }
}

impl Written {
    pub fn check(self, folder: &Path, catalogue: Catalogue) -> Result<Config, Mistake> {
        let bounded = |written, default: Span, range| {
            within(written, range).map(|span| span.unwrap_or(default))
        };
        let default = Config::new(catalogue);
        let mut config = Config {
            choice: check_choice(self.policy.as_ref(), &self.params, folder, catalogue)?,
            // The upper bounds leave room under the kernel's stall timeout of 30 s.
            deadline: bounded(self.deadline, default.deadline, Span::millis(1)..=Span::secs(10))?,
            max_wait: bounded(self.max_wait, default.max_wait, Span::millis(20)..=Span::secs(10))?,
            lag: bounded(self.lag, default.lag, Span::millis(5)..=Span::secs(10))?,
            enclaves: Vec::new(),
        };
        for enclave in &self.enclave {
            config.enclaves.push(enclave.check(&config.enclaves, folder, catalogue)?);
        }
        Ok(config)
    }
}
