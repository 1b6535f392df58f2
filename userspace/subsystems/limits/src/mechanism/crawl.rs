//! Ends a crawl that no grant can.
//!
//! `memory.high` slows a member for ever and never kills. So when one is held at its limit with
//! nothing more to be had, `memory.max` is lowered for a moment on one member. The kernel then swaps
//! or kills there, as it would at an ordinary limit.

use trimtab_machinery::Result;
use trimtab_policy::{Bytes, Span, Time};

use super::Limiter;
use super::enforce::NEAR;
use super::files::{File, SlowWrite};
use super::member::Resource;
use super::victim::{self, Suspect};

/// How long a member may be held at its limit with nothing to be had, before the kernel kills.
const CRAWL: Span = Span::secs(2);
/// How long the others then do without their margins.
const SQUEEZE: Span = Span::secs(5);
/// So far below its pinned memory, a limit takes one process.
const BITE: Bytes = Bytes::mib(8);

pub const STUCK: &str = "is held at its memory limit, and no kill there would free it: its memory is in tmpfs, or its oom_score_adj is -1000";

impl Limiter {
    fn suspect(&self, id: u64, now: Time) -> Suspect {
        let member = &self.members[&id];
        let budget = self.apps[member.app].memory.unwrap_or_default();
        let floor = member.bounds.memory_floor.unwrap_or_default();
        Suspect::examine(
            &member.cgroup,
            [member.usage.pinned, member.growth.amount(now), floor, budget],
        )
    }

    /// Has an application's members keep only a sliver above their pinned memory until a time, or no longer.
    pub(super) fn squeeze(&mut self, app: usize, until: Option<Time>) {
        let account = &mut self.accounts[app];
        let ledger = &mut account.ledgers[Resource::Memory as usize];
        (account.squeezed, ledger.stale) = (until, true);
        for (id, seat) in &mut ledger.seats {
            let Some(member) = self.members.get_mut(id) else { continue };
            member.squeezed = until.is_some();
            member.furnish(Resource::Memory, seat);
        }
    }

    /// For a member that has just run into its limit.
    pub(super) fn end_crawl(&mut self, id: u64, now: Time) -> Result<()> {
        let Some(starved) = self.members.get(&id) else { return Ok(()) };
        let (app, account) = (starved.app, &self.accounts[starved.app]);
        let seats = &account.ledgers[Resource::Memory as usize].seats;
        let (Some(seat), Some(since)) = (seats.get(&id), starved.starving) else { return Ok(()) };
        let at_ceiling = seat.target + NEAR.0 >= seat.ceiling;
        if seat.target > starved.usage.pinned.0 + NEAR.0 {
            return Ok(());
        }
        if starved.shown(Resource::Memory).is_some() {
            return self.hide(id, Resource::Memory);
        }
        if seats.keys().any(|id| self.reclaiming.contains(id))
            || self.custody.journal.is_none()
            || (!at_ceiling && self.may_get_more(app))
        {
            return Ok(());
        }
        let squeezes = !at_ceiling && account.squeezed.is_none() && !starved.stuck;
        if !squeezes && now - since < CRAWL {
            return Ok(());
        }
        let (ids, own): (Vec<u64>, _) = (seats.keys().copied().collect(), self.suspect(id, now));
        // Killing a neighbour would only make room for more that cannot be freed.
        let is_hoard = own.freeable + BITE < own.pinned && (at_ceiling || !own.is_immune());
        let stuck = is_hoard && !own.is_worth_killing();
        if stuck && !starved.stuck {
            tracing::warn!("limits: {:?} {STUCK}", starved.cgroup.path);
        }
        self.members.get_mut(&id).into_iter().for_each(|starved| starved.stuck = stuck);
        if stuck {
            self.members.get_mut(&id).into_iter().for_each(|it| it.starving = Some(now));
            return Ok(());
        }
        if !at_ceiling {
            self.squeeze(app, Some(now + SQUEEZE));
        }
        if squeezes {
            return Ok(());
        }
        let name = &self.apps[app].name;
        let suspects: Vec<Suspect> = match at_ceiling {
            true => vec![own],
            false => ids.iter().map(|id| self.suspect(*id, now)).collect(),
        };
        let verdict = victim::choose(&suspects).map(|(victim, why)| match at_ceiling {
            true => (victim, "it has outgrown its ceiling".to_owned()),
            false => (victim, format!("the memory budget of {name} has run out, and {why}")),
        });
        for member in self.members.values_mut().filter(|it| it.app == app) {
            member.starving = member.starving.map(|_| now);
        }
        verdict.map_or(Ok(()), |(victim, why)| self.wall(victim, why, now))
    }

    fn wall(&mut self, victim: &Suspect, why: String, now: Time) -> Result<()> {
        self.close_opening(victim.id)?;
        let (Some(journal), Some(member)) =
            (&mut self.custody.journal, self.members.get_mut(&victim.id))
        else {
            return Ok(());
        };
        let level = (victim.pinned - BITE.min(victim.freeable * 0.5)).0;
        let level = level & !(rustix::param::page_size() as u64 - 1);
        let setting = member.cgroup.setting(File::Max.name());
        let Ok(before) = setting.read() else { return Ok(()) };
        journal.intend(&setting, &before, &level.to_string())?;
        tracing::warn!(
            "limits: the kernel holds {:?} to {:.1}, because {why}",
            member.cgroup.path,
            Bytes(level)
        );
        if let Ok(write) = SlowWrite::start(setting, File::Max, level) {
            (member.slow, member.walled, member.stuck) = (Some(write), Some((now, why)), false);
            self.reclaiming.insert(victim.id);
            self.counters.hard_limits += 1;
        }
        Ok(())
    }
}
