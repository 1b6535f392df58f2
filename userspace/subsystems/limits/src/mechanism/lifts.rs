//! Raises the limits of a member that is about to be called, out of budget that nobody wants.

use std::collections::BTreeMap;

use trimtab_machinery::board::FORECASTS;
use trimtab_policy::{Cpus, Time};

use super::Limiter;
use super::member::RESOURCES;

#[derive(Default)]
pub struct Lifts {
    /// The board's count of changes, as of the last look.
    seen: u64,
    /// By member, until when.
    ends: BTreeMap<u64, Time>,
}

impl Limiter {
    fn lift(&mut self, id: u64, amounts: [u64; 2]) {
        let Some(app) = self.members.get(&id).map(|it| it.app) else { return };
        for (resource, amount) in RESOURCES.into_iter().zip(amounts) {
            if let Some(seat) = self.ledger(app, resource).seat(id) {
                (seat.lift, seat.ripe) = (amount, true);
            }
        }
    }

    pub(super) fn follow_forecasts(&mut self, now: Time) {
        let changes = FORECASTS.changes();
        let is_over = self.lifts.ends.values().any(|until| *until <= now);
        if std::mem::replace(&mut self.lifts.seen, changes) == changes && !is_over {
            return;
        }
        let before = std::mem::take(&mut self.lifts.ends);
        for forecast in FORECASTS.read(|it| Some(*it).filter(|it| now < it.until)) {
            let Some(member) = self.members.get(&forecast.cgroup) else { continue };
            if before.get(&forecast.cgroup) != Some(&forecast.until) {
                let memory = member.cgroup.memory().unwrap_or(0) + forecast.memory.0;
                self.lift(forecast.cgroup, [Cpus::ONE.0, memory]);
            }
            self.lifts.ends.insert(forecast.cgroup, forecast.until);
        }
        let ended: Vec<u64> =
            before.into_keys().filter(|id| !self.lifts.ends.contains_key(id)).collect();
        ended.into_iter().for_each(|id| self.lift(id, [0; 2]));
    }
}
