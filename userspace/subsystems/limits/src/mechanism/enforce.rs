//! Carries the ledgers' limits to the cgroup files.

use std::time::Duration;

use trimtab_policy::limits::{Event, MemberId, Refusal};
use trimtab_policy::{Bytes, Cpus, Span, Time};

use super::Limiter;
use super::files::{self, File, SlowWrite};
use super::ledger::Seat;
use super::member::{Cause, Change, Resource};
use trimtab_machinery::feed::{self, Partner};
use trimtab_machinery::journal::is_gone;
use trimtab_machinery::{Result, now as clock};

/// Writes stop for this turn after this long, so that thousands of them delay no urgent one.
const WRITING_PER_TURN: Span = Span::millis(20);
const SLOW_WRITES: usize = 8;
/// A memory limit this near its member's use may have to reclaim.
pub const NEAR: Bytes = Bytes::mib(2);
const RETRY: Span = Span::secs(1);

fn cause(seat: &Seat, limit: u64, covering: bool, asked: Option<Cause>) -> Cause {
    let differs = |other: u64| limit.abs_diff(other) > limit / 64;
    match asked {
        _ if covering => Cause::Fallback,
        _ if !differs(seat.wish) => asked.unwrap_or(Cause::Start),
        _ if seat.lift > seat.wish && limit > seat.wish => Cause::Call,
        _ if !differs(seat.ceiling) => Cause::Ceiling,
        _ if limit < seat.wish => Cause::Budget,
        _ if seat.need > seat.floor => Cause::InUse,
        _ => Cause::Floor,
    }
}

impl Limiter {
    /// Says whether it ran out of time.
    pub(super) fn settle(
        &mut self,
        now: Time,
        ticked: bool,
        events: &mut Vec<Event>,
    ) -> Result<bool> {
        let (until, mut hurried) = (clock() + WRITING_PER_TURN, false);
        for (app, resource) in (0..self.accounts.len())
            .flat_map(|app| [Resource::Memory, Resource::Cpu].map(|resource| (app, resource)))
        {
            let ledger = self.ledger(app, resource);
            if !(ledger.has_news() || ticked && ledger.unsettled) {
                continue;
            }
            let mut ledger = std::mem::take(ledger);
            let (mut failure, mut written, mut postponed) = (None, Vec::new(), Vec::new());
            ledger.settle(now, |id, limit| {
                if failure.is_some() || (!written.is_empty() && clock() > until) {
                    postponed.push(id);
                    return false;
                }
                let done =
                    self.write(id, resource, limit, now).map_err(|error| failure = Some(error));
                written.extend((done == Ok(true)).then_some(id));
                done == Ok(true)
            });
            hurried |= !postponed.is_empty();
            for id in postponed {
                ledger.seat(id).into_iter().for_each(|seat| seat.ripe = true);
            }
            *self.ledger(app, resource) = ledger;
            written.into_iter().for_each(|id| self.note_limit(id, resource, now, events));
            failure.map_or(Ok(()), Err)?;
        }
        if std::mem::take(&mut self.risen) {
            feed::nudge(Partner::Limits);
        }
        for (id, resource) in std::mem::take(&mut self.wishes) {
            let ledger = self
                .members
                .get(&id)
                .map(|member| &self.accounts[member.app].ledgers[resource as usize]);
            let seat = ledger.and_then(|ledger| ledger.seats.get(&id));
            if seat.is_some_and(|seat| seat.target < seat.wish - seat.wish / 64) {
                self.refuse(id, Refusal::Budget, events);
            }
        }
        Ok(hurried)
    }

    fn note_limit(&mut self, id: u64, resource: Resource, now: Time, events: &mut Vec<Event>) {
        let Some(member) = self.members.get_mut(&id) else { return };
        let Some(seat) = self.accounts[member.app].ledgers[resource as usize].seats.get(&id) else {
            return;
        };
        let (limit, asked) = (seat.limit.unwrap_or(0), member.dials[resource as usize].reason);
        let cause = cause(seat, limit, self.covering, asked.map(Cause::Policy));
        if resource == Resource::Memory && limit > member.usage.pinned.0 + NEAR.0 {
            (member.starving, member.stuck) = (None, false);
        }
        member.remember(resource, Change { at: now, limit, cause });
        self.counters.changes += 1;
        self.publish(id);
        events.push(match resource {
            Resource::Cpu => Event::CpuLimit(MemberId(id), Cpus(limit)),
            Resource::Memory => Event::MemoryLimit(MemberId(id), Bytes(limit)),
        });
    }

    /// Says whether the limit is in force, or is on the books while the member is shown another.
    fn write(&mut self, id: u64, resource: Resource, limit: u64, now: Time) -> Result<bool> {
        match self.members.get(&id) {
            Some(member) if member.shown(resource).is_some() => Ok(true),
            Some(member) => {
                self.write_file(id, resource, resource.file(), member.encode(resource, limit), now)
            }
            None => Ok(self.custody.observing),
        }
    }

    /// Says whether the value is in force. The error is the journal's.
    pub(super) fn write_file(
        &mut self,
        id: u64,
        resource: Resource,
        file: File,
        value: u64,
        now: Time,
    ) -> Result<bool> {
        let (Some(journal), Some(member)) = (&mut self.custody.journal, self.members.get_mut(&id))
        else {
            return Ok(self.custody.observing);
        };
        let (setting, after) = (member.cgroup.setting(file.name()), file.with(member.files, value));
        let (before, text) = (file.text(&member.files), file.text(&after));
        let failed = member.dials[resource as usize]
            .failure
            .as_ref()
            .is_some_and(|(_, at)| now - *at < RETRY);
        let landing = file == File::High && member.slow.as_ref().is_some_and(|slow| !slow.landed);
        // If someone else has written the file, the next sample has it looked into.
        if failed || landing || !setting.read().is_ok_and(|found| found == before) {
            return Ok(false);
        }
        if text == before {
            return Ok(true);
        }
        let slow = file == File::High
            && value < files::bytes_in(&member.cgroup, "memory.current").saturating_add(NEAR.0);
        if slow && (member.slow.is_some() || self.reclaiming.len() >= SLOW_WRITES) {
            return Ok(false);
        }
        journal.intend(&setting, &before, &text)?;
        self.risen |= file == File::Cpu && value > member.files.quota_ns;
        let written = match file {
            File::Cpu => files::write_quota(&member.cgroup, &text, journal)?,
            _ if slow => {
                SlowWrite::start(setting, file, value).map(|write| member.slow = Some(write))
            }
            _ => setting.write(&text, false),
        };
        let failure = &mut member.dials[resource as usize].failure;
        *failure = None;
        match &written {
            Ok(()) if slow => _ = self.reclaiming.insert(id),
            Ok(()) => member.files = after,
            Err(error) if is_gone(error) => {}
            Err(error) => {
                self.counters.failed_writes += 1;
                *failure = Some((format!("cannot write {}: {error}", file.name()), now));
            }
        }
        Ok(written.is_ok() && !slow)
    }

    /// Says whether one has yet to show in its file.
    pub(super) fn follow_slow_writes(
        &mut self,
        now: Time,
        events: &mut Vec<Event>,
    ) -> Result<bool> {
        let mut landing = false;
        for id in self.reclaiming.clone() {
            let Some(member) = self.members.get_mut(&id) else { continue };
            let Some(slow) = &mut member.slow else { continue };
            let (file, value, finished) = (slow.file, slow.value, slow.thread.is_finished());
            let lands = !slow.landed && files::bytes_in(&member.cgroup, file.name()) == value;
            slow.landed |= lands;
            landing |= !slow.landed;
            if let Some(slow) = member.slow.take_if(|_| finished) {
                self.reclaiming.remove(&id);
                if let Ok(Err(error)) = slow.thread.join()
                    && !is_gone(&error)
                {
                    self.counters.failed_writes += 1;
                    let failure = (format!("cannot write {}: {error}", file.name()), now);
                    member.dials[Resource::Memory as usize].failure = Some(failure);
                }
                if let (File::Max, Some(journal)) = (file, &mut self.custody.journal) {
                    journal.restore(&[&member.cgroup.setting(file.name())])?;
                }
            }
            if lands && file == File::High {
                member.files.memory_high = value;
            }
            // A new config seats its members from their files, after this.
            let ledger = self.accounts.get_mut(member.app).map(|account| &mut account.ledgers[1]);
            let Some(seat) = ledger.and_then(|ledger| ledger.seat(id)) else { continue };
            // What it has given up so far is free for the others.
            seat.held = files::bytes_in(&member.cgroup, "memory.current").min(seat.held);
            if lands && file == File::High {
                seat.limit = Some(value);
                self.note_limit(id, Resource::Memory, now, events);
            }
            if finished {
                self.measure(id, false, now, events);
            }
        }
        Ok(landing)
    }

    /// A restore must not be overtaken by a write that has yet to reach its file.
    pub(super) fn await_landings(&self) {
        let until = clock() + Span::secs(1);
        for member in self.reclaiming.iter().filter_map(|id| self.members.get(id)) {
            let pending = |slow: &SlowWrite| {
                !slow.landed
                    && !slow.thread.is_finished()
                    && files::bytes_in(&member.cgroup, slow.file.name()) != slow.value
            };
            while member.slow.as_ref().is_some_and(pending) && clock() < until {
                std::thread::sleep(Duration::from_micros(200));
            }
        }
    }
}
