//! Turns the cgroup patterns of enclaves and plans into the per-cgroup rules that BPF reads.
//!
//! A rule has two banks. A plan with new patterns fills the bank that is not in use and names it,
//! so that a plan and its classes' members change in one step.

use std::collections::{BTreeSet, HashMap};
use std::mem::offset_of;
use std::sync::atomic::Ordering::SeqCst;

use libbpf_rs::{MapCore, MapFlags};
use trimtab_policy::sched::wire::Membership;
use trimtab_policy::{Pattern, Patterns};
use zerocopy::{FromZeros, IntoBytes};

use super::kernel::Kernel;
use crate::abi::{tt_rule, tt_settings};
use trimtab_machinery::cgroups::Watch;
use trimtab_machinery::{Doing, Result};

pub struct Rules {
    pub cgroups: Watch,
    /// Each enclave's cgroups. The first enclave has all that the others leave.
    pub owners: Vec<Patterns>,
    banks: Vec<[Membership; 2]>,
    installed: HashMap<u64, tt_rule>,
}

impl Rules {
    pub fn new(cgroups: Watch) -> Self {
        Self { cgroups, owners: Vec::new(), banks: Vec::new(), installed: HashMap::new() }
    }

    pub fn set_enclaves(&mut self, owners: Vec<Patterns>) {
        self.banks = vec![Default::default(); owners.len()];
        self.owners = owners;
    }

    pub fn set_bank(&mut self, enclave: usize, bank: u32, membership: Membership) {
        self.banks[enclave][bank as usize] = membership;
    }

    fn patterns(&self) -> BTreeSet<Pattern> {
        let of_plans = self.banks.iter().flatten().flat_map(Membership::patterns);
        self.owners.iter().flat_map(|list| &list.0).chain(of_plans).cloned().collect()
    }

    /// A rule for each cgroup that a pattern matches. Those below it take their nearest ancestor's.
    fn resolve(&mut self) -> HashMap<u64, tt_rule> {
        let patterns = self.patterns();
        self.cgroups.follow(&patterns);
        let matched = patterns.iter().flat_map(|pattern| self.cgroups.matching(pattern));
        let ids: HashMap<&str, u64> = matched.map(|cgroup| (&*cgroup.path, cgroup.id)).collect();
        let rule = |path: &str| {
            let mut rule = tt_rule::new_zeroed();
            let owner = Patterns::best_of(&self.owners, path);
            let enclave = owner.map_or(0, |(enclave, _)| enclave);
            let levels: Vec<&str> = path.split('/').filter(|name| !name.is_empty()).collect();
            rule.enclave = enclave as u8;
            rule.enclave_root =
                owner.is_some_and(|(_, pattern)| pattern.covers(path) == Some(levels.len())).into();
            for (bank, membership) in self.banks[enclave].iter().enumerate() {
                membership.fill(&mut rule, bank, path, |path| ids.get(path).copied());
            }
            rule
        };
        ids.iter().map(|(path, id)| (*id, rule(path))).collect()
    }

    /// Brings BPF's rules up to date with the patterns and the tree, and says whether they changed.
    pub fn install(&mut self, kernel: &Kernel) -> Result<bool> {
        let began = trimtab_machinery::now();
        kernel
            .setting(offset_of!(tt_settings, watch_cgroups))
            .store((!self.patterns().is_empty()).into(), SeqCst);
        let wanted = self.resolve();
        let mut changed = false;
        self.installed.retain(|id, _| {
            let stays = wanted.contains_key(id);
            changed |= !stays && kernel.rules.delete(id.as_bytes()).is_ok();
            stays
        });
        let written = wanted.into_iter().try_for_each(|(id, rule)| {
            if self.installed.get(&id).is_none_or(|old| old.as_bytes() != rule.as_bytes()) {
                kernel
                    .rules
                    .update(id.as_bytes(), rule.as_bytes(), MapFlags::ANY)
                    .doing("store a cgroup's rule")?;
                self.installed.insert(id, rule);
                changed = true;
            }
            Ok(())
        });
        if changed {
            kernel.setting(offset_of!(tt_settings, rules_revision)).fetch_add(1, SeqCst);
        }
        kernel.new_generation();
        self.cgroups.rest_after(began);
        written.map(|()| changed)
    }
}

#[cfg(test)]
mod tests {
    use trimtab_machinery::cgroups::Cgroup;
    use trimtab_policy::Span;
    use trimtab_policy::sched::{Class, Order, Plan};

    use super::*;

    #[test]
    fn a_rule_combines_what_covers_its_cgroup_from_above() {
        let folder = tempfile::tempdir().unwrap();
        for path in ["vms/a/io", "vms/b", "other"] {
            std::fs::create_dir_all(folder.path().join(path)).unwrap();
        }
        let root = Cgroup::root_at(folder.path().into());
        let id = |path: &str| root.matching(&path.parse().unwrap())[0].id;
        let class = |name| Class::new(name, Order::Fifo, Span::millis(1));
        let mut plan = Plan::new([
            class("fast")
                .cgroups(&"vms/*/io,other".parse().unwrap())
                .claimants(&"vms/b".parse().unwrap()),
            class("slow").cgroups(&"/".parse().unwrap()),
        ]);
        plan.tenants = "vms/*".parse().unwrap();

        let mut rules = Rules::new(Watch::new(Some(root.clone())).unwrap());
        rules.set_enclaves(vec![Patterns::default(), "vms".parse().unwrap()]);
        rules.set_bank(1, 1, Membership::of(&plan));
        let resolved = rules.resolve();
        let view = |path| {
            let rule = resolved[&id(path)];
            (rule.enclave, rule.enclave_root, rule.class, rule.may_claim[1], rule.tenant[1])
        };
        assert_eq!(view("vms"), (1, 1, [255, 1], 0, 0));
        assert_eq!(view("vms/a/io"), (1, 0, [255, 0], 0, id("vms/a") as u32));
        assert_eq!(view("vms/b"), (1, 0, [255, 1], 1, id("vms/b") as u32));
        // An enclave's plan has no say over a cgroup outside it.
        assert_eq!(view("other"), (0, 0, [255, 255], 0, 0));
    }
}
