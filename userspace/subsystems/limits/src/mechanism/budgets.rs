//! What each application's members have to share.

use std::collections::HashMap;

use trimtab_machinery::Result;
use trimtab_policy::{Bytes, Cpus, Time};

use super::ledger::Ledger;
use super::member::{Member, RELIEF, RESOURCES, Resource};
use super::needs::Meter;
use super::roster::App;
use super::{Account, Limiter};

/// A multiple of every page size, so that the kernel keeps a limit as it is written.
const MEMORY_UNIT: Bytes = Bytes::kib(64);

/// What pinned memory that was over a bound may stay at. It only falls, and ends under the bound.
fn grace(pinned: Bytes, bound: Option<Bytes>, before: u64) -> u64 {
    let over = bound.is_some_and(|bound| pinned + RELIEF > bound);
    if over { before.min((pinned + RELIEF).0) } else { 0 }
}

pub fn first_grace(pinned: Bytes, bound: Option<Bytes>) -> u64 {
    grace(pinned, bound.filter(|bound| pinned > *bound), u64::MAX)
}

impl Limiter {
    /// Makes the accounts anew from the config, with each member's present limit to start from.
    pub(super) fn rebuild(&mut self, now: Time) -> Result<()> {
        let ledgers = || {
            let mut ledgers =
                [Ledger::new(Cpus::millis(1).0, 10), Ledger::new(Bytes::mib(1).0, MEMORY_UNIT.0)];
            ledgers.iter_mut().for_each(|ledger| ledger.covering = self.covering);
            ledgers
        };
        let mut meters: HashMap<String, Meter> =
            std::mem::take(&mut self.accounts).into_iter().map(|it| (it.name, it.meter)).collect();
        let account = |app: &App| {
            let (name, mut meter) =
                (app.name.clone(), meters.remove(&app.name).unwrap_or_default());
            meter.memory = Bytes(0);
            Account { name, meter, squeezed: None, ledgers: ledgers(), grace: 0, announced: None }
        };
        self.accounts = self.apps.iter().map(account).collect();
        for member in self.members.values_mut() {
            (member.meter.memory, member.squeezed) = (Bytes(0), false);
        }
        self.await_landings();
        self.follow_slow_writes(now, &mut Vec::new())?;
        self.follow_roster(None)?;
        (0..self.apps.len()).for_each(|app| self.grant_grace(app));
        self.review_standings(now);
        Ok(())
    }

    /// Lets pinned memory that is over an application's new budget stay.
    pub(super) fn grant_grace(&mut self, app: usize) {
        let members = self.members.values().filter(|member| member.app == app);
        let pinned = members.map(|member| member.usage.pinned).sum();
        self.accounts[app].grace = first_grace(pinned, self.apps[app].memory);
    }

    pub(super) fn configured(&self, app: usize, resource: Resource) -> Option<u64> {
        let app = &self.apps[app];
        [app.cpu.map(|cpus| cpus.0), app.memory.map(|bytes| bytes.0)][resource as usize]
    }

    /// Ends truces and graces that have run out.
    pub(super) fn review_standings(&mut self, now: Time) {
        let mut resumed = Vec::new();
        for (id, member) in &mut self.members {
            member.grace = grace(member.usage.pinned, member.bounds.memory_ceiling, member.grace);
            for resource in RESOURCES {
                let ended = member.dials[resource as usize].theirs.take_if(|until| *until <= now);
                resumed.extend(ended.map(|_| (*id, member.app, resource)));
            }
        }
        for (id, app, resource) in resumed {
            let fellows = self.ledger(app, resource).seats.len() as u64 + 1;
            self.reseat(id, resource, fellows);
        }
        let mut special = vec![Vec::new(); self.apps.len()];
        for (id, member) in self.members.iter().filter(|(_, it)| self.bears_on_budget(it)) {
            special[member.app].push(*id);
        }
        special.iter().enumerate().for_each(|(app, ids)| self.rebudget_with(app, ids));
    }

    fn bears_on_budget(&self, member: &Member) -> bool {
        self.accounts[member.app].grace > 0 || member.dials.iter().any(|it| it.theirs.is_some())
    }

    /// Works out what the seated members share: the budget, less the limits that are not ours.
    pub(super) fn rebudget(&mut self, app: usize) {
        let members = self.members.values().filter(|it| it.app == app && self.bears_on_budget(it));
        self.rebudget_with(app, &members.map(|it| it.cgroup.id).collect::<Vec<_>>());
    }

    /// `ids` are its members that bear on that.
    fn rebudget_with(&mut self, app: usize, ids: &[u64]) {
        let members = || ids.iter().map(|id| &self.members[id]);
        if self.accounts[app].grace > 0 {
            let pinned = members().map(|member| member.usage.pinned).sum();
            self.accounts[app].grace =
                grace(pinned, self.apps[app].memory, self.accounts[app].grace);
        }
        for resource in RESOURCES {
            let graced = [0, self.accounts[app].grace][resource as usize];
            let budget = self.configured(app, resource).unwrap_or(0).max(graced);
            let theirs =
                || members().filter(|member| member.dials[resource as usize].theirs.is_some());
            let taken =
                theirs().filter_map(|member| member.limit(resource)).fold(0, u64::saturating_add);
            let ledger = &mut self.accounts[app].ledgers[resource as usize];
            // One generous limit must not starve the rest: they keep half of their equal shares.
            let seated = ledger.seats.len() as u64;
            let mut kept = budget / (2 * (seated + theirs().count() as u64)).max(1) * seated;
            if taken > 0 {
                let needs = ledger.seats.values().map(|seat| seat.need.max(seat.floor));
                kept = kept.max(needs.fold(0, u64::saturating_add)).min(budget);
            }
            let shared = budget.saturating_sub(taken).max(kept);
            ledger.stale |= std::mem::replace(&mut ledger.budget, shared) != shared;
        }
    }
}
