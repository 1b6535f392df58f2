//! Which pods belong to which budget, on which node. It changes only when a pod or a budget's spec does.

use std::collections::BTreeMap;

use kube::ResourceExt;
use kube::core::{Selector, SelectorExt};

use super::pods::Placed;
use crate::api::{Bounds, Budget, Each, RESOURCES, Resource};
use crate::quantity;

/// The least budget, and what is kept for each pod however idle it is.
pub const LEAST: Each<u64> = Each { cpu: 20, memory: 32 << 20 };
const CLASSES: [&str; 3] = ["latency", "normal", "batch"];

#[derive(Debug, Default)]
pub struct Members {
    pub amounts: Each<Option<u64>>,
    pub observe: bool,
    /// By node, and then by uid.
    pub pods: BTreeMap<String, BTreeMap<String, Bounds>>,
    pub warnings: Vec<String>,
}

#[derive(Debug, Default)]
pub struct Roster {
    /// By namespace and name.
    pub budgets: BTreeMap<String, Members>,
    /// By node, and then by uid.
    pub classes: BTreeMap<String, BTreeMap<String, String>>,
}

fn read(budget: &Budget) -> Result<(Selector, Each<Option<u64>>), String> {
    let mut amounts = Each::default();
    for (resource, written) in RESOURCES.into_iter().zip([&budget.spec.cpu, &budget.spec.memory]) {
        let Some(text) = written.as_ref().map(quantity::text_of) else { continue };
        let amount = quantity::parse(&text, if resource == Resource::Cpu { 1000 } else { 1 });
        amounts[resource] =
            Some(amount.filter(|amount| (LEAST[resource]..1 << 60).contains(amount)).ok_or_else(
                || {
                    format!(
                        "{text:?} is no quantity of {} or more",
                        quantity::Shown(resource, LEAST[resource])
                    )
                },
            )?);
    }
    let selector = Selector::try_from(budget.spec.selector.clone());
    Ok((selector.map_err(|error| format!("its selector is invalid: {error}"))?, amounts))
}

impl Roster {
    /// With `latency`, only pods in those namespaces may have the latency class.
    pub fn take<'a>(
        budgets: &BTreeMap<String, Budget>,
        pods: impl Iterator<Item = &'a Placed>,
        latency: Option<&[String]>,
    ) -> Self {
        let (mut roster, mut selectors) = (Self::default(), BTreeMap::<String, Vec<_>>::new());
        let mut by_age: Vec<_> = budgets.iter().collect();
        by_age.sort_by_key(|(_, budget)| budget.creation_timestamp());
        for (key, budget) in by_age {
            let members = roster.budgets.entry(key.clone()).or_default();
            members.observe = budget.spec.observe;
            match read(budget) {
                Ok((selector, amounts)) => {
                    members.amounts = amounts;
                    selectors
                        .entry(budget.namespace().unwrap_or_default())
                        .or_default()
                        .push((key, selector));
                }
                Err(cause) => members.warnings.push(format!("it limits nothing, because {cause}")),
            }
        }
        for pod in pods {
            let may_have = |class: &&String| {
                CLASSES.contains(&class.as_str())
                    && (*class != "latency" || latency.is_none_or(|it| it.contains(&pod.namespace)))
            };
            if let Some(class) = pod.class.as_ref().filter(may_have) {
                roster
                    .classes
                    .entry(pod.node.clone())
                    .or_default()
                    .insert(pod.uid.clone(), class.clone());
            }
            let mut matching = selectors
                .get(&pod.namespace)
                .into_iter()
                .flatten()
                .filter(|(_, it)| it.matches(&pod.labels));
            let Some((owner, _)) = matching.next() else { continue };
            let mut warn = |key: &String, warning: String| {
                let warnings = &mut roster.budgets.entry(key.clone()).or_default().warnings;
                if !warnings.contains(&warning) {
                    warnings.push(warning);
                }
            };
            matching.for_each(|(other, _)| {
                warn(other, format!("some pods that it selects belong to the older {owner}"))
            });
            if pod.class.is_some() && !pod.class.iter().all(|class| may_have(&class)) {
                warn(
                    owner,
                    format!(
                        "a pod's class is not one of {}, or not one that it may have",
                        CLASSES.join(", ")
                    ),
                );
            }
            let members = roster.budgets.entry((*owner).clone()).or_default();
            members.pods.entry(pod.node.clone()).or_default().insert(pod.uid.clone(), pod.bounds);
        }
        roster
    }
}
