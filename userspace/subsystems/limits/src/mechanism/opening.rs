//! Shows a member its allowance while a program starts in it, since runtimes size themselves from the
//! limits that they find.
//!
//! Its limits go on moving in the ledger meanwhile. What it uses past them is paid for, or ends the opening.

use trimtab_machinery::Result;
use trimtab_machinery::board::VISITORS;
use trimtab_policy::{Bytes, Cpus, Span, Time};

use super::Limiter;
use super::files::{self, File};
use super::member::{Member, RELIEF, RESOURCES, Resource};

/// From the last start: how long it lasts if the program has ended already, and if it goes on.
const LEAST: Span = Span::millis(200);
const MOST: Span = Span::secs(2);
const STARTERS_KEPT: usize = 16;
/// It ends after so many periods in which the allowance itself held the member back.
const THROTTLES_BORNE: u32 = 3;
/// The CPU time past its limits that a member may take from a budget with none to spare.
const EXCESS_BORNE: Span = Span::millis(100);
/// A member that took more has no opening for this long.
const REST: Span = Span::secs(5);
/// An allowance of memory is shown only while it is this far above use.
const BREATH: Bytes = Bytes::mib(8);

#[derive(Debug, Default)]
pub struct Opening {
    /// What each file holds, in a ledger's units, if that is the allowance.
    pub shown: [Option<u64>; 2],
    started_at: Time,
    starters: Vec<u32>,
    throttles: u32,
    excess: Span,
}

impl Member {
    pub fn shown(&self, resource: Resource) -> Option<u64> {
        self.opening.as_ref()?.shown[resource as usize]
    }
}

impl Limiter {
    /// A member's original limits, in a ledger's units.
    fn originals(&self, member: &Member) -> [Option<u64>; 2] {
        let original = |file: File| {
            let kept = self.custody.journal.as_ref()?.original(&member.cgroup.setting(file.name()));
            let text = kept.map_or_else(|| file.text(&member.files), str::to_owned);
            text.split(' ').next()?.parse::<u64>().ok()
        };
        let cpu = original(File::Cpu).map(|it| Cpus::of(Span::micros(it), member.cpu_period()).0);
        [cpu, [File::High, File::Max].into_iter().filter_map(original).min()]
    }

    /// For a process that has come into a member, or is about to run a new program there.
    pub(super) fn open_for(&mut self, id: u64, pid: u32, now: Time) -> Result<()> {
        let Some(member) = self.members.get(&id) else { return Ok(()) };
        // The kubelet limits each container inside a pod, and those limits are what its programs read.
        if self.custody.journal.is_none() || self.is_leased(member.app) || now < member.rested_at {
            return Ok(());
        }
        if VISITORS.read(|it| Some(*it)).contains(&pid) {
            return Ok(());
        }
        let is_new = self.openings.insert(id);
        let Some(member) = self.members.get_mut(&id) else { return Ok(()) };
        let opening = member.opening.get_or_insert_default();
        opening.started_at = now;
        opening.starters.truncate(STARTERS_KEPT - 1);
        opening.starters.insert(0, pid);
        if is_new { self.show_allowance(id, now) } else { Ok(()) }
    }

    /// Also for when someone else has changed the files, and with them the allowance.
    pub(super) fn show_allowance(&mut self, id: u64, now: Time) -> Result<()> {
        for resource in RESOURCES {
            let Some(member) = self.members.get(&id).filter(|it| it.opening.is_some()) else {
                break;
            };
            let (index, original) = (resource as usize, self.originals(member)[resource as usize]);
            let ceiling = [
                member.bounds.cpu_ceiling.map(|it| it.0),
                member.bounds.memory_ceiling.map(|it| it.0),
            ];
            let budget = self.configured(member.app, resource);
            let allowance = original.or(ceiling[index].min(budget)).or(budget).unwrap_or(0);
            let unit = [1, rustix::param::page_size() as u64][index];
            let (allowance, floor) =
                (allowance / unit * unit, [0, (member.usage.total + BREATH).0][index]);
            let seat = self.accounts[member.app].ledgers[index].seats.get(&id);
            let fits = seat.is_some_and(|seat| allowance >= seat.limit.unwrap_or(0).max(floor));
            let value = member.encode(resource, allowance);
            let shown = fits
                && member.slow.is_none()
                && self.write_file(id, resource, resource.file(), value, now)?;
            match (shown, resource, original) {
                // The JVM reads only this file.
                (true, Resource::Memory, None) => {
                    _ = self.write_file(id, resource, File::Max, value, now)?
                }
                (true, Resource::Memory, Some(_)) => self.restore_maximum(id)?,
                (true, ..) => {}
                (false, ..) => self.hide(id, resource)?,
            }
            let opening = self.members.get_mut(&id).and_then(|it| it.opening.as_mut());
            opening.into_iter().for_each(|it| it.shown[index] = shown.then_some(allowance));
        }
        self.publish(id);
        Ok(())
    }

    fn restore_maximum(&mut self, id: u64) -> Result<()> {
        let (Some(journal), Some(member)) = (&mut self.custody.journal, self.members.get_mut(&id))
        else {
            return Ok(());
        };
        let setting = member.cgroup.setting(File::Max.name());
        if journal.original(&setting).is_some() {
            journal.restore(&[&setting])?;
            member.files.memory_max = files::bytes_in(&member.cgroup, File::Max.name());
        }
        Ok(())
    }

    /// Has the ledger put a limit of its own in the file.
    pub(super) fn hide(&mut self, id: u64, resource: Resource) -> Result<()> {
        let opening = self.members.get_mut(&id).and_then(|it| it.opening.as_mut());
        if opening.and_then(|it| it.shown[resource as usize].take()).is_none() {
            return Ok(());
        }
        if resource == Resource::Memory {
            self.restore_maximum(id)?;
        }
        let member = &self.members[&id];
        let ledger = self.accounts.get_mut(member.app).map(|it| &mut it.ledgers[resource as usize]);
        if let Some(ledger) = ledger
            && let Some(seat) = ledger.seats.get_mut(&id)
        {
            (seat.limit, ledger.stale) = (None, true);
            member.furnish(resource, seat);
        }
        self.publish(id);
        Ok(())
    }

    pub(super) fn close_opening(&mut self, id: u64) -> Result<()> {
        RESOURCES.into_iter().try_for_each(|resource| self.hide(id, resource))?;
        self.members.get_mut(&id).into_iter().for_each(|member| member.opening = None);
        self.openings.remove(&id);
        Ok(())
    }

    /// Charges a period's use past the limit on the books.
    pub(super) fn bill_opening(&mut self, id: u64, used: Cpus, throttled: bool, now: Time) {
        let member = self.members.get_mut(&id).filter(|it| it.shown(Resource::Cpu).is_some());
        let Some(member) = member else { return };
        let ledger = &mut self.accounts[member.app].ledgers[Resource::Cpu as usize];
        let limit = ledger.seats.get(&id).and_then(|seat| seat.limit).unwrap_or(0);
        let excess = (used - Cpus(limit)).over(member.cpu_period());
        ledger.charge(excess, now);
        if let Some(opening) = &mut member.opening {
            (opening.excess, opening.throttles) =
                (opening.excess + excess, opening.throttles + u32::from(throttled));
        }
    }

    /// Ends those that have run their course, or that cost the others too much.
    pub(super) fn review_openings(&mut self, now: Time, ticked: bool) -> Result<()> {
        for id in self.openings.clone() {
            let Some(member) = self.members.get_mut(&id) else { continue };
            let Some(opening) = &mut member.opening else { continue };
            if ticked {
                let is_alive = |pid: &u32| std::fs::exists(format!("/proc/{pid}")).unwrap_or(true);
                opening.starters.retain(|pid| *pid == 0 || is_alive(pid));
            }
            let [cpu, memory] = &self.accounts[member.app].ledgers;
            let used = member.usage.total;
            let overdraws = opening.excess >= EXCESS_BORNE && cpu.is_overdrawn();
            let overflows =
                opening.shown[1].zip(memory.seats.get(&id)).is_some_and(|(shown, seat)| {
                    used + BREATH > Bytes(shown) || used > Bytes(seat.target) + RELIEF * 2.0
                });
            let (outgrown, lasts) = (
                opening.throttles >= THROTTLES_BORNE,
                if opening.starters.is_empty() { LEAST } else { MOST },
            );
            if now - opening.started_at >= lasts {
                self.close_opening(id)?;
                continue;
            }
            if overdraws {
                member.rested_at = now + REST;
            }
            for (resource, _) in
                RESOURCES.into_iter().zip([overdraws || outgrown, overflows]).filter(|it| it.1)
            {
                self.hide(id, resource)?;
            }
        }
        Ok(())
    }
}
