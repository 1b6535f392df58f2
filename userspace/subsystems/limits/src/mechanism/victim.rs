//! Chooses the member that is to lose a process when a budget of memory has run out.

use std::cmp::Reverse;
use std::fs;

use trimtab_machinery::cgroups::{Cgroup, field};
use trimtab_policy::{Bytes, Span, Time};

use super::files::{ABSENT, bytes_in};

/// A process with this `oom_score_adj` is never killed.
const IMMUNE: i64 = -1000;
const PROCESSES_READ: usize = 1024;
const NOTICEABLE: Bytes = Bytes::mib(1);
/// A run of growth is over after three times its last pause, within these.
const PATIENCE: [Span; 2] = [Span::millis(1500), Span::secs(600)];
/// The longest that `memory.high` has a process sleep.
const PENALTY: Span = Span::secs(2);

/// A member's present run of growth in pinned memory, whether that is by the second or by the minute.
#[derive(Debug, Default)]
pub struct Growth {
    from: Bytes,
    to: Bytes,
    at: Time,
    pause: Span,
}

impl Growth {
    pub fn new(pinned: Bytes, now: Time) -> Self {
        Self { from: pinned, to: pinned, at: now, pause: Span::ZERO }
    }

    pub fn amount(&self, now: Time) -> Bytes {
        let lasts = now - self.at <= (self.pause * 3).clamp(PATIENCE[0], PATIENCE[1]);
        if lasts { self.to - self.from } else { Bytes(0) }
    }

    /// One that is `held` at its limit has not stopped by choice.
    pub fn note(&mut self, pinned: Bytes, held: bool, now: Time) {
        self.from = (self.to - self.amount(now)).min(pinned);
        self.to = self.to.min(pinned);
        if pinned >= self.to + NOTICEABLE {
            (self.to, self.pause, self.at) = (pinned, now - self.at, now);
        }
        if held {
            self.at = now + PENALTY;
        }
    }
}

/// A member as the kernel's OOM killer would find it.
#[derive(Debug, Clone, Default)]
pub struct Suspect {
    pub id: u64,
    pub pinned: Bytes,
    pub growth: Bytes,
    /// What the end of its processes would free.
    pub freeable: Bytes,
    immune: Bytes,
    /// 2 within its `memory.min`, and 1 within its `memory.low` or its floor.
    protection: u8,
    /// The kernel's score and the `oom_score_adj` of the process that it would take, if it can take any.
    worst: Option<(i64, i64)>,
}

/// Shared memory with no name goes with the last process that maps it. A file in tmpfs does not.
fn maps_nameless_memory(pid: u32) -> bool {
    let maps = fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
    let is_shared = |line: &str| line.split(' ').nth(1).is_some_and(|mode| mode.ends_with('s'));
    String::from_utf8_lossy(&maps).lines().any(|it| it.ends_with("(deleted)") && is_shared(it))
}

impl Suspect {
    pub fn examine(cgroup: &Cgroup, [pinned, growth, floor, budget]: [Bytes; 4]) -> Self {
        let shmem = Bytes(field(&cgroup.read("memory.stat").unwrap_or_default(), "shmem"));
        let (mut worst, mut nameless, mut immune) = (None, Bytes(0), Bytes(0));
        for pid in cgroup.processes().into_iter().take(PROCESSES_READ) {
            let read = |file| fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default();
            let [status, adjustment] = ["status", "oom_score_adj"]
                .map(|it| String::from_utf8_lossy(&read(it)).into_owned());
            let size = |key: &str| {
                let number =
                    |line: &str| line.strip_prefix(key)?.trim().strip_suffix(" kB")?.parse().ok();
                Bytes::kib(status.lines().find_map(number).unwrap_or(0))
            };
            let adjustment = adjustment.trim().parse().unwrap_or(0);
            if adjustment == IMMUNE {
                immune = immune + size("RssAnon:");
                continue;
            }
            let held = size("VmRSS:") + size("VmSwap:") + size("VmPTE:");
            let score = held.0 as i64 + adjustment * (budget.0 / 1000) as i64;
            worst = worst.max(Some((score, adjustment)));
            if size("RssShmem:") > NOTICEABLE && maps_nameless_memory(pid) {
                nameless = nameless + size("RssShmem:");
            }
        }
        let within =
            |file| Some(bytes_in(cgroup, file)).is_some_and(|it| it != ABSENT && pinned.0 <= it);
        let protection = if within("memory.min") {
            2
        } else {
            u8::from(within("memory.low") || pinned <= floor)
        };
        let freeable = pinned - (shmem - nameless) - immune;
        Self { id: cgroup.id, pinned, growth, freeable, immune, protection, worst }
    }

    /// Most of its memory is that of processes which are never killed.
    pub fn is_immune(&self) -> bool {
        self.immune > self.pinned * 0.5
    }

    /// Whether a kill there would free a fair part of what it holds and of what it has gained.
    pub fn is_worth_killing(&self) -> bool {
        self.worst.is_some() && self.freeable >= (self.pinned * 0.125).max(self.growth * 0.5)
    }
}

/// The victim, and why it and no other.
pub fn choose(all: &[Suspect]) -> Option<(&Suspect, String)> {
    let able = || all.iter().filter(|it| it.is_worth_killing());
    let usual = able().max_by_key(|it| (Reverse(it.protection), it.growth, it.pinned))?;
    let (score, adjustment) = usual.worst?;
    // As in the kernel, a slightly higher adjustment does not put a tiny process first.
    let readier = able().filter(|it| it.worst.is_some_and(|it| it.0 > score && it.1 > adjustment));
    if let Some(victim) = readier.max_by_key(|it| it.worst) {
        let why = format!("its oom_score_adj of {} puts it first", victim.worst?.1);
        return Some((victim, why));
    }
    let ahead = |it: &&Suspect| (it.growth, it.pinned) > (usual.growth, usual.pinned);
    let why = match all.iter().find(ahead) {
        Some(other) if other.is_worth_killing() => {
            "memory.min, memory.low or a floor protects a likelier member".to_owned()
        }
        Some(_) => "a kill would free too little in a likelier member".to_owned(),
        None if usual.growth > Bytes(0) => format!("it has grown most, by {:.0}", usual.growth),
        None => "none is growing, and it has most".to_owned(),
    };
    Some((usual, why))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_load_that_is_over_is_no_growth_and_a_slow_leak_is() {
        let at = |seconds: u64| Time(0) + Span::secs(seconds);
        let (mut loaded, mut leaking) = <(Growth, Growth)>::default();
        [50, 100, 150].into_iter().for_each(|mib| loaded.note(Bytes::mib(mib), false, at(1)));
        (1..=10).for_each(|step| leaking.note(Bytes::mib(2 * step), false, at(60 * step)));
        assert_eq!([loaded.amount(at(2)), loaded.amount(at(4))], [150, 0].map(Bytes::mib));
        assert_eq!(leaking.amount(at(650)), Bytes::mib(20));
    }

    #[test]
    fn the_order_is_adjustment_then_protection_then_growth() {
        let member = |id, mib: u64, growth, protection, adjustment: i64| Suspect {
            id,
            pinned: Bytes::mib(mib),
            freeable: Bytes::mib(mib),
            growth: Bytes::mib(growth),
            immune: Bytes(0),
            protection,
            worst: Some((mib as i64 + adjustment * 256 / 1000, adjustment)),
        };
        let victim = |all: &[Suspect]| choose(all).map(|(it, _)| it.id);
        let steady = member(1, 156, 0, 0, 0);
        assert_eq!(victim(&[steady.clone(), member(2, 100, 90, 0, 0)]), Some(2));
        assert_eq!(victim(&[steady.clone(), member(2, 100, 90, 0, -900)]), Some(1));
        assert_eq!(victim(&[steady, member(2, 100, 90, 1, 0)]), Some(1));
        assert_eq!(victim(&[member(1, 20, 0, 2, 1000), member(2, 236, 90, 0, 0)]), Some(1));
        assert_eq!(victim(&[member(1, 20, 0, 0, 1), member(2, 236, 90, 0, 0)]), Some(2));
        assert_eq!(victim(&[Suspect { freeable: Bytes::mib(2), ..member(1, 256, 9, 0, 0) }]), None);
    }
}
