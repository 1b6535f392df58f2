//! What one subsystem tells others, none of which it knows. A notice lasts until its poster drops it.

use std::collections::BTreeMap;
use std::sync::Mutex;

use trimtab_policy::{Bytes, CpuSet, Patterns, Span, Time};

use crate::lock;

struct Notices<T> {
    all: BTreeMap<u64, T>,
    changes: u64,
}

/// The notices of one kind.
pub struct Board<T>(Mutex<Notices<T>>);

/// Keeps a notice on its board.
pub struct Notice<T: 'static>(&'static Board<T>, u64);

impl<T> Board<T> {
    const fn new() -> Self {
        Self(Mutex::new(Notices { all: BTreeMap::new(), changes: 0 }))
    }

    fn change(&self, change: impl FnOnce(&mut BTreeMap<u64, T>, u64)) -> u64 {
        let Notices { all, changes } = &mut *lock(&self.0);
        *changes += 1;
        change(all, *changes);
        *changes
    }

    /// Adds one.
    pub fn post(&'static self, notice: T) -> Notice<T> {
        Notice(self, self.change(|all, number| _ = all.insert(number, notice)))
    }

    /// What `pick` makes of each, the oldest first.
    pub fn read<U>(&self, pick: impl FnMut(&T) -> Option<U>) -> Vec<U> {
        lock(&self.0).all.values().filter_map(pick).collect()
    }

    /// A number that grows whenever any has come, gone or changed.
    pub fn changes(&self) -> u64 {
        lock(&self.0).changes
    }
}

impl<T> Notice<T> {
    /// Changes it in place.
    pub fn amend(&self, amend: impl FnOnce(&mut T)) {
        self.0.change(|all, _| _ = all.entry(self.1).and_modify(amend));
    }
}

impl<T> Drop for Notice<T> {
    fn drop(&mut self) {
        self.0.change(|all, _| _ = all.remove(&self.1));
    }
}

/// A listening socket of the daemon's own that stands for a server on a card.
#[derive(Debug, Clone)]
pub struct StandIn {
    /// The name of the service whose connections it takes.
    pub service: String,
    /// That of its card.
    pub card: String,
    /// It may have been closed, and then its inode differs.
    pub fd: i32,
    /// The socket's.
    pub inode: u64,
    /// The server has stopped accepting.
    pub stalled: bool,
}

/// A cgroup that is about to be called.
#[derive(Debug, Clone, Copy)]
pub struct Forecast {
    /// Its id.
    pub cgroup: u64,
    /// The memory that it is about to gain.
    pub memory: Bytes,
    /// Until when the call is expected.
    pub until: Time,
}

impl Forecast {
    /// The cgroups that have been warmed, and whose calls may have yet to end.
    pub fn warmed(now: Time) -> Vec<u64> {
        const LONGEST_CALL: Span = Span::secs(5);
        FORECASTS.read(|it| (now < it.until + LONGEST_CALL).then_some(it.cgroup))
    }
}

/// CPUs that are set aside for some cgroups.
#[derive(Debug, Clone)]
pub struct Reserve {
    /// Whose they are.
    pub cgroups: Patterns,
    /// Which.
    pub cpus: CpuSet,
}

/// From the cards, for `steer`.
pub static STAND_INS: Board<StandIn> = Board::new();
/// From `steer`, for the cards: its services' names.
pub static SERVICES: Board<String> = Board::new();
/// From `warm`, for `limits` and `memtier`.
pub static FORECASTS: Board<Forecast> = Board::new();
/// Likewise: processes of ours that enter a cgroup for a moment, and are not its programs.
pub static VISITORS: Board<u32> = Board::new();
/// From `sched`, for `place`: its enclaves.
pub static ENCLAVES: Board<Reserve> = Board::new();
/// From `memtier`, for `place`: the nodes that are slow tiers.
pub static SLOW_NODES: Board<u32> = Board::new();
