//! Members coming and going, and their files passing between Trimtab and the operator.

use trimtab_policy::limits::{self, AppId, Event, MemberId, Share, Usage};
use trimtab_policy::{Bytes, Cpus, Time};

use super::Limiter;
use super::budgets::first_grace;
use super::files::{self, File};
use super::ledger::Seat;
use super::member::{Member, RESOURCES, Resource};
use super::roster::Roster;
use crate::abi::*;
use trimtab_machinery::Result;
use trimtab_machinery::cgroups::Cgroup;

/// What a member with no `memory.high` starts with above its use.
const FIRST_HEADROOM: Bytes = Bytes::mib(64);

impl Limiter {
    /// `now` is `None` for a new config, when every member takes its seats afresh.
    pub(super) fn follow_roster(&mut self, now: Option<Time>) -> Result<()> {
        let began = trimtab_machinery::now();
        let apps = if self.custody.halted().is_some() { &[][..] } else { &self.apps };
        if now.is_none() {
            self.cgroups.follow(apps.iter().flat_map(|app| &app.cgroups.0));
        }
        let Roster { members, passed_over } =
            Roster::take(&self.cgroups, apps, &Cgroup::path_of("self").unwrap_or_default());
        self.passed_over = passed_over;

        let gone: Vec<u64> =
            self.members.keys().filter(|id| !members.contains_key(id)).copied().collect();
        let mut changed = !gone.is_empty();
        gone.into_iter().try_for_each(|id| self.dismiss(id))?;
        let mut counts = vec![0; self.apps.len()];
        members.values().for_each(|(app, _)| counts[*app] += 1);
        for (id, (app, cgroup)) in members {
            if self.members.contains_key(&id) && now.is_some() {
                continue;
            }
            if !self.members.contains_key(&id) {
                let Some(slot) = self.kernel.watch(id) else {
                    let limit = TT_MAX_MEMBERS;
                    self.passed_over.push(format!(
                        "{} is left alone, because there can be only {limit} members",
                        cgroup.path
                    ));
                    continue;
                };
                self.members.insert(id, Member::new(cgroup, app, slot, now));
            }
            self.enrol(id, app, counts[app])?;
            // Its first program may have started before BPF knew of it.
            if let Some(now) = now.filter(|_| self.members[&id].cgroup.is_populated()) {
                self.open_for(id, 0, now)?;
            }
            self.custody
                .journal
                .as_mut()
                .map(|journal| journal.beat(trimtab_machinery::now()))
                .transpose()?;
            changed = true;
        }
        if changed || now.is_none() {
            self.ancestors.follow(self.members.values().map(|member| &member.cgroup));
            self.review_standings(began);
        }
        Ok(())
    }

    fn enrol(&mut self, id: u64, app: usize, fellows: u64) -> Result<()> {
        self.close_opening(id)?;
        let Some(member) = self.members.get_mut(&id) else { return Ok(()) };
        (member.app, member.bounds) = (app, self.apps[app].bounds_of(&member.cgroup.path));
        member.grace = first_grace(member.usage.pinned, member.bounds.memory_ceiling);
        member.dials.iter_mut().for_each(|dial| dial.theirs = None);
        let unwanted = RESOURCES.map(|resource| self.configured(app, resource).is_none());
        self.give_back(id, unwanted)?;
        RESOURCES.into_iter().for_each(|resource| self.reseat(id, resource, fellows));
        self.count_memory(id, Bytes(0));
        self.publish(id);
        self.kernel.sample(self.members[&id].slot, 1);
        Ok(())
    }

    /// Restores a member's CPU files, its memory files, or both.
    fn give_back(&mut self, id: u64, which: [bool; 2]) -> Result<()> {
        let (Some(journal), Some(member)) = (&mut self.custody.journal, self.members.get_mut(&id))
        else {
            return Ok(());
        };
        let names = [["cpu.max", "cpu.max.burst"], ["memory.high", "memory.max"]];
        for (names, _) in names.iter().zip(which).filter(|(_, due)| *due) {
            journal.restore(&names.map(|name| member.cgroup.setting(name)).each_ref())?;
            member.files = files::read(&member.cgroup);
        }
        Ok(())
    }

    pub(super) fn dismiss(&mut self, id: u64) -> Result<()> {
        self.give_back(id, [true; 2])?;
        let Some(member) = self.members.remove(&id) else { return Ok(()) };
        self.kernel.unwatch(id, member.slot);
        self.openings.remove(&id);
        if let Some(account) = self.accounts.get_mut(member.app) {
            account.meter.replace_memory(member.meter.memory, Bytes(0));
        }
        for ledger in self.accounts.iter_mut().flat_map(|account| &mut account.ledgers) {
            ledger.stale |= ledger.seats.remove(&id).is_some();
        }
        self.reclaiming.remove(&id);
        self.unannounced.insert(id);
        Ok(())
    }

    /// Gives a member a seat that starts from what its file holds, or takes its seat away.
    pub(super) fn reseat(&mut self, id: u64, resource: Resource, fellows: u64) {
        let member = &self.members[&id];
        let budget = self.configured(member.app, resource);
        let ledger = &mut self.accounts[member.app].ledgers[resource as usize];
        let earlier = ledger.seats.remove(&id);
        if let Some(budget) = budget
            && member.has_controller(resource)
            && member.dials[resource as usize].theirs.is_none()
        {
            let limit = member.limit(resource);
            let first = [budget / fellows.max(1), (member.usage.total + FIRST_HEADROOM).0]
                [resource as usize];
            let wish = limit.or(earlier.map(|seat| seat.wish)).unwrap_or(first);
            let mut seat = Seat { limit, wish, ripe: true, ..Seat::default() };
            member.furnish(resource, &mut seat);
            ledger.seats.insert(id, seat);
        }
        ledger.stale = true;
        self.unannounced.insert(id);
    }

    /// Reads a member's files, which are not as we left them.
    pub(super) fn reconcile(&mut self, id: u64, now: Time) -> Result<()> {
        let Some(member) = self.members.get_mut(&id) else { return Ok(()) };
        if member.slow.as_ref().is_some_and(|slow| !slow.landed || slow.file == File::Max) {
            return Ok(());
        }
        let found = files::read(&member.cgroup);
        let (before, app) = (std::mem::replace(&mut member.files, found), member.app);
        // With no limit in the file, its growth has gone unreported.
        files::usage(&member.cgroup).map(|usage| member.take_usage(usage, now));
        let cpu = (before.quota_ns, before.period_ns) != (found.quota_ns, found.period_ns);
        for (resource, changed) in
            RESOURCES.into_iter().zip([cpu, before.memory_high != found.memory_high])
        {
            // The kubelet writes a pod's limits when it is resized, and they arrive as bounds too.
            let is_leased = self.is_leased(app);
            let Some(member) = self.members.get_mut(&id).filter(|_| changed) else { continue };
            let seated = self.accounts[app].ledgers[resource as usize].seats.contains_key(&id);
            let (file, dial) = (resource.file(), &member.dials[resource as usize]);
            if let Some(journal) = &mut self.custody.journal {
                let setting = member.cgroup.setting(file.name());
                let undone =
                    journal.original(&setting).map(|original| original == file.text(&found));
                if !is_leased
                    && member.has_controller(resource)
                    && (seated || dial.theirs.is_some())
                {
                    member.yield_or_resume(resource, undone == Some(true), now);
                    self.counters.outside_changes += 1;
                }
                if member.dials[resource as usize].theirs.is_some() {
                    tracing::info!(
                        "limits: someone set {} of {:?}, so it is left to them",
                        file.name(),
                        member.cgroup.path
                    );
                }
                journal.forget(&setting)?;
            }
            let fellows = self.ledger(app, resource).seats.len() as u64;
            self.reseat(id, resource, fellows);
            self.rebudget(app);
        }
        if before.memory_max != found.memory_max
            && let Some(journal) = &mut self.custody.journal
        {
            journal.forget(&self.members[&id].cgroup.setting(File::Max.name()))?;
        }
        if before.memory_max != found.memory_max
            && let Some(seat) = self.accounts[app].ledgers[1].seat(id)
        {
            self.members[&id].furnish(Resource::Memory, seat);
            self.unannounced.insert(id);
        }
        self.show_allowance(id, now)
    }

    pub(super) fn publish(&self, id: u64) {
        let Some(member) = self.members.get(&id) else { return };
        let [cpu_millionths, memory_bytes] =
            RESOURCES.map(|resource| self.limit_of(member, resource).unwrap_or(0));
        self.kernel.publish(
            member.slot,
            &tt_grant { id, cpu_millionths, memory_bytes, files: member.files },
        );
    }

    /// The limit that a member has or, when observing, would have.
    pub(super) fn limit_of(&self, member: &Member, resource: Resource) -> Option<u64> {
        let seat =
            self.accounts.get(member.app)?.ledgers[resource as usize].seats.get(&member.cgroup.id);
        seat.map_or(member.limit(resource), |seat| seat.limit)
    }

    /// Tells the policy of budgets and members that have changed. It then wishes for what they have.
    pub(super) fn announce(&mut self, events: &mut Vec<Event>) {
        for (index, account) in self.accounts.iter_mut().enumerate() {
            let budgets = account.ledgers.each_ref().map(|ledger| ledger.budget);
            if account.announced.replace(budgets) != Some(budgets) {
                events.push(Event::Budget(
                    AppId(index as u32),
                    Cpus(budgets[0]),
                    Bytes(budgets[1]),
                ));
            }
        }
        for id in std::mem::take(&mut self.unannounced) {
            let Some(member) = self.members.get(&id) else {
                events.push(Event::Left(MemberId(id)));
                continue;
            };
            let [cpu, memory] = self.accounts[member.app].ledgers.each_mut().map(|ledger| {
                let seat = ledger.seats.get_mut(&id)?;
                seat.wish = seat.limit.unwrap_or(seat.wish);
                Some([seat.floor, seat.ceiling, seat.wish])
            });
            events.push(Event::Member(limits::Member {
                id: MemberId(id),
                app: AppId(member.app as u32),
                period: member.cpu_period(),
                cpu: cpu.map(|amounts| share(amounts.map(Cpus))),
                memory: memory.map(|amounts| share(amounts.map(Bytes))),
            }));
            events.push(Event::Memory(
                MemberId(id),
                Usage { refaulted: Bytes(0), breached: false, ..member.usage },
            ));
        }
    }
}

fn share<T>([floor, ceiling, limit]: [T; 3]) -> Share<T> {
    Share { floor, ceiling, limit }
}
