//! The `[sched]` section.

use std::path::Path;

use crate::mechanism::layout::{self, Part};
use crate::mechanism::{Bounds, MAX_ENCLAVES, Territory};
use anyhow::Result;
use serde::{Deserialize, Serialize};
use toml::Spanned;
use trimtab_machinery::topology::Topology;
use trimtab_policy::sched::{Cpu, Plan, Sched, wire};
use trimtab_policy::{CpuSet, Cpus, Entry, Pattern, Patterns, Span, Value};

use crate::census;
use crate::classes::{self, WrittenClasses, write_choice};
use crate::rehearsal::{first_plan, try_out};
use trimtab_subsystem::Section;
use trimtab_subsystem::choice::{Choice, WrittenParams};
use trimtab_subsystem::config::{Mistake, check_name, number, within};
use trimtab_subsystem::foresight::Ceiling;

/// What stands for the top level where an enclave's name would.
pub const TOP: &str = "top";

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Config {
    #[serde(flatten, serialize_with = "write_choice")]
    pub choice: Choice,
    /// Those of the top level and of each enclave, which outlast a swap.
    #[serde(skip)]
    classes: Vec<Option<Value>>,
    deadline: Span,
    max_wait: Span,
    lag: Span,
    #[serde(skip_serializing_if = "is_one")]
    engines: usize,
    #[serde(rename = "enclave", skip_serializing_if = "Vec::is_empty")]
    pub enclaves: Vec<Enclave>,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Enclave {
    pub name: String,
    cpus: CpuSet,
    cgroups: Patterns,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    lend: bool,
    #[serde(flatten, serialize_with = "write_choice")]
    pub choice: Choice,
    #[serde(skip_serializing_if = "is_one")]
    engines: usize,
}

fn is_one(count: &usize) -> bool {
    *count == 1
}

/// The enclaves' CPUs and cgroups, and the number of engines of the top level and of each.
#[derive(Debug, Clone, PartialEq)]
pub struct Division {
    pub enclaves: Vec<Territory>,
    pub engines: Vec<usize>,
    /// The enclaves that lend their idle CPUs, where the first is 1.
    pub lenders: Vec<usize>,
}

impl Division {
    pub fn seats_like(&self, other: &Self) -> bool {
        (&self.enclaves, &self.engines) == (&other.enclaves, &other.engines)
    }

    /// One to each seat.
    pub fn parts(&self, topology: &Topology) -> Vec<Part> {
        layout::parts(&self.enclaves, &self.engines, topology)
    }
}

impl Enclave {
    pub fn territory(&self) -> Territory {
        Territory { cpus: self.cpus, cgroups: self.cgroups.clone() }
    }
}

impl Config {
    pub fn bounds(&self) -> Bounds {
        Bounds { deadline: self.deadline, max_wait: self.max_wait, lag: self.lag }
    }

    pub fn territories(&self) -> Vec<Territory> {
        self.enclaves.iter().map(Enclave::territory).collect()
    }

    pub fn division(&self) -> Division {
        let engines = [self.engines].into_iter().chain(self.enclaves.iter().map(|it| it.engines));
        let lenders = (1..).zip(&self.enclaves).filter(|(_, it)| it.lend).map(|(index, _)| index);
        Division {
            enclaves: self.territories(),
            engines: engines.collect(),
            lenders: lenders.collect(),
        }
    }

    /// By seat, the index of its enclave, where 0 is the top level.
    fn heads(&self) -> Vec<usize> {
        let engines = self.division().engines.into_iter().enumerate();
        let further = engines.flat_map(|(head, count)| std::iter::repeat_n(head, count - 1));
        (0..=self.enclaves.len()).chain(further).collect()
    }

    /// The enclaves' own cgroup patterns, with where each is used.
    pub fn enclave_patterns(&self) -> Vec<(String, Pattern)> {
        let each = self.enclaves.iter().flat_map(|enclave| {
            enclave.cgroups.0.iter().map(|it| (format!("enclave {}", enclave.name), it.clone()))
        });
        each.collect()
    }

    /// Each enclave's name and first plan. Only a built-in policy's can be known.
    pub fn plans(&self, catalogue: &[Entry<Sched>]) -> Result<Vec<(&str, Plan)>> {
        let firsts = self.choices().into_iter().take(1 + self.enclaves.len());
        let each = firsts.filter(|(_, choice)| !choice.is_program()).map(|(name, choice)| {
            Ok((name, first_plan(&try_out(choice, catalogue, &sample_machine())?)?.clone()))
        });
        each.collect()
    }

    /// The patterns of the enclaves and of those plans.
    pub fn patterns(&self, catalogue: &[Entry<Sched>]) -> Result<Vec<(String, Pattern)>> {
        let plans = self.plans(catalogue)?;
        Ok(self
            .enclave_patterns()
            .into_iter()
            .chain(plans.iter().flat_map(|(name, plan)| census::patterns(name, plan)))
            .collect())
    }

    pub fn ceilings(&self) -> Vec<Ceiling> {
        let of = |it: &Enclave| Ceiling {
            what: format!("the enclave {}", it.name),
            cgroups: it.cgroups.clone(),
            cpu: Some(Cpus::millis(1000 * it.cpus.iter().count() as u64)),
            ..Ceiling::default()
        };
        self.enclaves.iter().map(of).collect()
    }
}

impl Section for Config {
    fn choice(&self) -> &Choice {
        &self.choice
    }

    /// The top level's name and policy, then each enclave's, then those again for each further engine.
    fn choices(&self) -> Vec<(&str, &Choice)> {
        let enclaves = self.enclaves.iter().map(|enclave| (enclave.name.as_str(), &enclave.choice));
        let firsts: Vec<_> = [(TOP, &self.choice)].into_iter().chain(enclaves).collect();
        self.heads().into_iter().map(|head| firsts[head]).collect()
    }

    fn choice_mut(&mut self, seat: usize) -> &mut Choice {
        self.heads()[seat]
            .checked_sub(1)
            .map_or(&mut self.choice, |enclave| &mut self.enclaves[enclave].choice)
    }

    fn complete(&self, seat: usize, choice: &mut Choice) -> Result<()> {
        classes::complete(choice, self.classes[self.heads()[seat]].as_ref())
    }

    fn unseats(&self, next: &Self) -> bool {
        !self.division().seats_like(&next.division())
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
    #[serde(default, deserialize_with = "number")]
    engines: Option<Spanned<usize>>,
    #[serde(default)]
    class: WrittenClasses,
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
    #[serde(default)]
    class: WrittenClasses,
    #[serde(default, deserialize_with = "number")]
    engines: Option<Spanned<usize>>,
    #[serde(default)]
    lend: bool,
}

/// `spare` is how many further engines there is still room for.
fn check_engines(written: Option<Spanned<usize>>, spare: &mut usize) -> Result<usize, Mistake> {
    if let Some(count) = written.as_ref().filter(|count| *count.get_ref() > *spare + 1) {
        let most = *spare + 1;
        let why =
            format!("a host has at most {MAX_ENCLAVES} engines, which leaves {most} for this");
        return Err(Mistake::at(count, why));
    }
    let count = within(written, 1..=*spare + 1)?.unwrap_or(1);
    *spare -= count - 1;
    Ok(count)
}

fn check_choice(
    policy: Option<&Spanned<String>>,
    (params, class): (&WrittenParams, &WrittenClasses),
    folder: &Path,
    catalogue: &[Entry<Sched>],
) -> Result<Choice, Mistake> {
    let implied = classes::implied_policy(class);
    let policy = policy.or(implied.as_ref());
    let choice =
        Choice::check(policy, &classes::add_to(params, class, policy)?, folder, catalogue)?;
    if !choice.is_program() {
        let place = policy.map(Spanned::span).unwrap_or_default();
        let tried = try_out(&choice, catalogue, &sample_machine());
        tried.map_err(|error| Mistake(place, format!("{error:#}")))?;
    }
    Ok(choice)
}

impl WrittenEnclave {
    fn check(
        &self,
        earlier: &[Enclave],
        spare: &mut usize,
        folder: &Path,
        catalogue: &[Entry<Sched>],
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
        let choice =
            check_choice(Some(&self.policy), (&self.params, &self.class), folder, catalogue)?;
        let engines = check_engines(self.engines.clone(), spare)?;
        classes::check_engines(&self.class, engines)?;
        Ok(Enclave {
            name: name.clone(),
            cpus,
            cgroups: cgroups.clone(),
            lend: self.lend,
            choice,
            engines,
        })
    }
}

impl Written {
    pub fn check(self, folder: &Path, catalogue: &[Entry<Sched>]) -> Result<Config, Mistake> {
        let bounded = |written, default: Span, range| {
            within(written, range).map(|span| span.unwrap_or(default))
        };
        let [deadline, max_wait, lag] = wire::DEFAULT_BOUNDS;
        let mut spare = MAX_ENCLAVES.saturating_sub(1 + self.enclave.len());
        let mut config = Config {
            choice: check_choice(
                self.policy.as_ref(),
                (&self.params, &self.class),
                folder,
                catalogue,
            )?,
            classes: Vec::new(),
            // The upper bounds leave room under the kernel's stall timeout of 30 s.
            deadline: bounded(self.deadline, deadline, Span::millis(1)..=Span::secs(10))?,
            max_wait: bounded(self.max_wait, max_wait, Span::millis(20)..=Span::secs(10))?,
            lag: bounded(self.lag, lag, Span::millis(5)..=Span::secs(10))?,
            engines: check_engines(self.engines, &mut spare)?,
            enclaves: Vec::new(),
        };
        classes::check_engines(&self.class, config.engines)?;
        for enclave in &self.enclave {
            config.enclaves.push(enclave.check(&config.enclaves, &mut spare, folder, catalogue)?);
        }
        config.classes = config.choices().iter().map(|(_, choice)| classes::kept(choice)).collect();
        Ok(config)
    }
}
