//! The `[[sched.class]]` sections, which are the parameter `class` of the policy `rules`.

use anyhow::{Result, ensure};
use serde::{Serialize, Serializer};
use toml::Spanned;
use trimtab_policy::{CpuSet, Policy, Value};
use trimtab_schedulers::rules::{Rule, Rules, Table};
use trimtab_subsystem::choice::{Choice, WrittenParams};
use trimtab_subsystem::config::Mistake;

const KEY: &str = "class";

pub type WrittenClasses = Vec<Spanned<Rule>>;

/// With classes and no policy, the policy is the one that they are for.
pub fn implied_policy(classes: &WrittenClasses) -> Option<Spanned<String>> {
    classes.first().map(|first| Spanned::new(first.span(), Rules::NAME.to_owned()))
}

/// The parameters with the classes among them.
pub fn add_to(
    params: &WrittenParams,
    classes: &WrittenClasses,
    policy: Option<&Spanned<String>>,
) -> Result<WrittenParams, Mistake> {
    let (mut params, mut table) = (params.clone(), Table::default());
    let is_rules = |policy: &Spanned<String>| policy.get_ref().eq_ignore_ascii_case(Rules::NAME);
    let Some(first) = classes.first() else {
        return match policy.filter(|it| is_rules(it) && !params.contains_key(KEY)) {
            Some(policy) => {
                Err(Mistake::at(policy, "`rules` needs classes; add [[sched.class]] sections"))
            }
            None => Ok(params),
        };
    };
    if let Some(policy) = policy.filter(|it| !is_rules(it)) {
        let cause = "only the policy `rules` reads class sections; choose that, or remove them";
        return Err(Mistake::at(policy, cause));
    }
    for class in classes {
        table.push(class.get_ref().clone()).map_err(|cause| Mistake::at(class, cause))?;
    }
    let value = Value::try_from(table).map_err(|error| Mistake::at(first, error))?;
    match params.insert(Spanned::new(first.span(), KEY.to_owned()), value) {
        Some(_) => Err(Mistake::at(first, "`params` has classes too; keep them in one place")),
        None => Ok(params),
    }
}

fn of(choice: &Choice) -> Option<&Value> {
    choice.params.get(KEY).filter(|_| choice.policy == Rules::NAME)
}

/// The classes of a checked choice, for when a swap comes back to `rules`.
pub fn kept(choice: &Choice) -> Option<Value> {
    of(choice).filter(|value| value.as_array().is_some_and(|it| !it.is_empty())).cloned()
}

/// Gives `rules` the config's classes, unless it has been given others.
pub fn complete(choice: &mut Choice, kept: Option<&Value>) -> Result<()> {
    if choice.policy == Rules::NAME && of(choice).is_none() {
        ensure!(
            kept.is_some(),
            "the config has no classes; add [[sched.class]] sections and reload"
        );
        choice.params.extend(kept.map(|classes| (KEY.to_owned(), classes.clone())));
    }
    Ok(())
}

/// Each of several engines has CPUs of its own, so one class's cannot suit them all.
pub fn check_engines(classes: &WrittenClasses, engines: usize) -> Result<(), Mistake> {
    match classes.iter().find(|class| engines > 1 && class.get_ref().cpus.is_some()) {
        Some(class) => Err(Mistake::at(
            class,
            "a class with `cpus` needs `engines = 1`, which is all that rules use",
        )),
        None => Ok(()),
    }
}

/// Fails if a class has any of these CPUs, which are another engine's or none of this host's.
pub fn check_cpus(choice: &Choice, foreign: &CpuSet) -> Result<()> {
    let table: Option<Table> = of(choice).and_then(|value| value.clone().try_into().ok());
    for rule in table.iter().flat_map(Table::rules) {
        let wrong = rule.cpus.unwrap_or_default() & *foreign;
        ensure!(
            wrong.is_empty(),
            "the class `{}` has CPUs {wrong}, but its policy has only {}",
            rule.name,
            CpuSet::ALL - *foreign
        );
    }
    Ok(())
}

/// Writes a choice as a config has it.
pub fn write_choice<S: Serializer>(choice: &Choice, serializer: S) -> Result<S::Ok, S::Error> {
    #[derive(Serialize)]
    struct Normal {
        #[serde(flatten)]
        choice: Choice,
        #[serde(skip_serializing_if = "Option::is_none")]
        class: Option<Value>,
    }

    let mut normal = Normal { choice: choice.clone(), class: kept(choice) };
    if normal.class.is_some() {
        normal.choice.params.remove(KEY);
    }
    normal.serialize(serializer)
}
