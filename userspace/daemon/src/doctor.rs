//! What this host supports, by every subsystem's checks.

use std::sync::LazyLock;

use serde::Serialize;
use trimtab_machinery::probe::{self, Check};
use trimtab_subsystem::{Home, Policies};

use crate::catalogue::{Catalogue, DEFAULT, Visitor};

/// One thing that was looked at.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// What.
    pub name: &'static str,
    /// Whether the scheduler cannot run without it.
    pub required: bool,
    /// The subsystems that cannot.
    pub needed_by: &'static [&'static str],
    /// Whether the host has it.
    pub ok: bool,
    /// What was found and, if it is lacking, the remedy.
    pub detail: String,
}

/// Each check once, with the subsystems that require it.
struct Checklist(Vec<(Check, Vec<&'static str>)>);

impl Visitor for Checklist {
    fn visit<H: Home>(&mut self, _: Policies<H>) {
        for check in H::CHECKS {
            let needed_by = check.required.then_some(H::NAME);
            match self.0.iter_mut().find(|(other, _)| other.name == check.name) {
                Some((_, others)) => others.extend(needed_by),
                None => self.0.push((*check, needed_by.into_iter().collect())),
            }
        }
    }
}

static CHECKLIST: LazyLock<Checklist> = LazyLock::new(|| {
    let mut list = Catalogue::BUILT_IN.each(Checklist(Vec::new()));
    list.0.push((probe::BPFFS, Vec::new()));
    list
});

/// Looks at everything. It needs no privilege and changes nothing.
pub fn examine() -> Vec<Finding> {
    let finding = |(check, needed_by): &'static (Check, Vec<&str>)| {
        let (name, verdict, required) = (check.name, (check.look)(), needed_by.contains(&DEFAULT));
        let ok = verdict.is_ok();
        Finding { name, required, needed_by, ok, detail: verdict.unwrap_or_else(|bad| bad) }
    };
    CHECKLIST.0.iter().map(finding).collect()
}

/// Fails with every reason for which a subsystem cannot run here.
pub fn require(subsystem: &str) -> trimtab_machinery::Result<()> {
    let needs = CHECKLIST.0.iter().filter(|(_, needed_by)| needed_by.contains(&subsystem));
    let checks: Vec<Check> = needs.map(|(check, _)| Check::new(check.name, check.look)).collect();
    probe::require(if subsystem == DEFAULT { "the scheduler" } else { subsystem }, &checks)
}
