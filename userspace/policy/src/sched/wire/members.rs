//! What a plan says of each cgroup.

use super::abi::{TT_NO_CLASS, tt_rule};
use crate::sched::{Class, Plan};
use crate::{Pattern, Patterns};

/// The part of a plan that names cgroups.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Membership {
    cgroups: Vec<Patterns>,
    claimants: Vec<Patterns>,
    tenants: Patterns,
}

impl Membership {
    /// That of a plan.
    pub fn of(plan: &Plan) -> Self {
        let lists =
            |list: fn(&Class) -> &Patterns| plan.classes.iter().map(list).cloned().collect();
        Self {
            cgroups: lists(|class| &class.cgroups),
            claimants: lists(|class| &class.claimants),
            tenants: plan.tenants.clone(),
        }
    }

    /// All of them.
    pub fn patterns(&self) -> impl Iterator<Item = &Pattern> {
        self.cgroups.iter().chain(&self.claimants).chain([&self.tenants]).flat_map(|list| &list.0)
    }

    /// Fills in one bank of the rule for the cgroup at a path.
    pub fn fill(
        &self,
        rule: &mut tt_rule,
        bank: usize,
        path: &str,
        id_of: impl Fn(&str) -> Option<u64>,
    ) {
        let covering = |lists: &[Patterns]| {
            let each = lists.iter().enumerate();
            each.map(|(class, list)| u8::from(list.closest(path).is_some()) << class).sum()
        };
        let closest = Patterns::best_of(&self.cgroups, path);
        rule.class[bank] = closest.map_or(TT_NO_CLASS as u8, |(class, _)| class as u8);
        rule.covers[bank] = covering(&self.cgroups);
        rule.may_claim[bank] = covering(&self.claimants);
        let tenant = self.tenants.closest(path).and_then(|(depth, _)| {
            id_of(&path.split('/').take(depth).collect::<Vec<_>>().join("/"))
        });
        rule.tenant[bank] = tenant.map_or(0, |id| id as u32);
    }
}
