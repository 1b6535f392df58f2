//! A listening socket while it is a backend, and what its cgroup does with the CPU.

use trimtab_machinery::cgroups::{Cgroup, field};
use trimtab_policy::steer::Load;
use trimtab_policy::{Cpus, Span, Time};

use super::sockets::{Holder, Reach};
use crate::abi::tt_listener;

/// A server that leaves connections waiting for this long, and accepts none, has hung.
const STALL: Span = Span::millis(400);

pub struct Listener {
    pub slot: u32,
    pub holder: Holder,
    pub reach: Reach,
    pub drained: bool,
    pub stalled: bool,
    /// It stands for a server on a card, and that has stopped accepting.
    pub stalled_beyond: bool,
    pub open: u64,
    pub queued: u64,
    accepted: i64,
    /// When it last accepted a connection, or had none waiting.
    kept_up_at: Time,
}

impl Listener {
    pub fn new(slot: u32, holder: Holder, reach: Reach, now: Time) -> Self {
        let (drained, stalled, open, queued) = Default::default();
        Self {
            slot,
            holder,
            reach,
            drained,
            stalled,
            stalled_beyond: false,
            open,
            queued,
            accepted: i64::MIN,
            kept_up_at: now,
        }
    }

    /// The counts must have been read before the queue.
    pub fn note(&mut self, counts: &tt_listener, queued: u64, now: Time) {
        let accepted = counts.opened as i64 - queued as i64;
        if queued == 0 || accepted > self.accepted {
            self.kept_up_at = now;
        }
        self.accepted = self.accepted.max(accepted);
        (self.open, self.queued) =
            (counts.opened.saturating_sub(counts.closed).max(queued), queued);
        self.stalled = self.stalled_beyond || now - self.kept_up_at >= STALL;
    }
}

/// A cgroup's totals of running, waiting and throttled time.
pub struct Meter {
    totals: [Span; 3],
    at: Time,
    /// Only the times and the quota are filled in.
    pub load: Load,
}

impl Meter {
    pub fn new(cgroup: &Cgroup, now: Time) -> Self {
        Self { totals: Self::totals(cgroup), at: now, load: Load::default() }
    }

    fn totals(cgroup: &Cgroup) -> [Span; 3] {
        let stat = cgroup.read("cpu.stat").unwrap_or_default();
        let [running, throttled] =
            ["usage_usec", "throttled_usec"].map(|it| Span::micros(field(&stat, it)));
        [running, trimtab_machinery::waited::by_cgroup(cgroup.id), throttled]
    }

    pub fn read(&mut self, cgroup: &Cgroup, now: Time) {
        let (before, window) =
            (std::mem::replace(&mut self.totals, Self::totals(cgroup)), now - self.at);
        let load = &mut self.load;
        [load.running, load.waiting, load.throttled] =
            [0, 1, 2].map(|at| Cpus::of(self.totals[at] - before[at], window.max(Span(1))));
        if load.running > Cpus(0) {
            load.quota = cgroup.quota();
        }
        self.at = now;
    }
}
