//! Replicas in numbered slots, over one log.
//!
//! A write takes effect when it is appended to the log. A read first has its replica catch up with the
//! log as that was when the read began. A slot's lock is always taken before the log's.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::SeqCst;

use super::sync::{AtomicU64, AtomicUsize, Mutex, RwLock};

const POISONED: &str = "an operation on the replicas has panicked, and they may differ";

/// A data structure for one thread.
pub trait Sequential: Clone + Send + Sync + 'static {
    /// An operation that changes it.
    type Write: Clone + Send + Sync + 'static;
    /// What that returns.
    type Output;

    /// It is run once on each replica, so it must do the same on each and nothing beyond.
    fn apply(&mut self, write: &Self::Write) -> Self::Output;
}

struct Replica<T: Sequential> {
    value: T,
    /// How many of all writes it has had.
    applied: u64,
    /// Those that it has taken from the log, and has yet to apply.
    taken: Vec<T::Write>,
}

/// On cache lines of its own, so that one node's readers never disturb another's.
#[repr(align(128))]
struct Apart<T>(T);

type Slot<T> = Apart<RwLock<Option<Replica<T>>>>;

struct Log<W> {
    /// Those that some replica has yet to take.
    writes: VecDeque<W>,
    /// The number of the first.
    first: u64,
    /// By slot, the number of the next that it will take.
    cursors: Vec<Option<u64>>,
}

impl<W: Clone> Log<W> {
    fn end(&self) -> u64 {
        self.first + self.writes.len() as u64
    }

    fn set_cursor(&mut self, slot: usize, cursor: Option<u64>) {
        self.cursors[slot] = cursor;
        let oldest = self.cursors.iter().flatten().min().copied().unwrap_or(self.first);
        self.writes.drain(..(oldest - self.first) as usize);
        self.first = oldest;
    }
}

/// [`Replicated`](crate::Replicated) without the NUMA nodes, for a program that chooses slots by itself.
///
/// An operation on an empty slot goes to another. If one panics, later ones may too.
pub struct Replicas<T: Sequential> {
    slots: Box<[Slot<T>]>,
    log: Apart<Mutex<Log<T::Write>>>,
    /// The log's end, for readers.
    end: Apart<AtomicU64>,
    /// A slot that has a replica. It changes before that is dropped.
    anchor: AtomicUsize,
    /// Held while a replica is added or dropped.
    changing: Mutex<()>,
    lag: usize,
}

impl<T: Sequential> Replicas<T> {
    /// With so many slots, of which the one numbered `first` has the value. The log keeps about `lag` writes at most.
    pub fn new(value: T, slots: usize, first: usize, lag: usize) -> Self {
        assert!(first < slots, "there is no such slot");
        let mut replica = Some(Replica { value, applied: 0, taken: Vec::new() });
        let cursors = (0..slots).map(|slot| (slot == first).then_some(0)).collect();
        Self {
            slots: (0..slots)
                .map(|slot| Apart(RwLock::new(replica.take_if(|_| slot == first))))
                .collect(),
            log: Apart(Mutex::new(Log { writes: VecDeque::new(), first: 0, cursors })),
            end: Apart(AtomicU64::new(0)),
            anchor: AtomicUsize::new(first),
            changing: Mutex::new(()),
            lag,
        }
    }

    /// Applies what the log has, after appending a write if there is one. Returns a slot that lags.
    fn catch_up(
        &self,
        slot: usize,
        replica: &mut Replica<T>,
        write: Option<&T::Write>,
    ) -> Option<usize> {
        let mut log = self.log.0.lock().expect(POISONED);
        replica.taken.extend(log.writes.range((replica.applied - log.first) as usize..).cloned());
        log.writes.extend(write.cloned());
        replica.applied = log.end();
        log.set_cursor(slot, Some(replica.applied));
        if write.is_some() {
            self.end.0.store(replica.applied, SeqCst);
        }
        let is_last = |cursor: &Option<u64>| *cursor == Some(log.first);
        let laggard =
            (log.writes.len() > self.lag).then(|| log.cursors.iter().position(is_last)).flatten();
        drop(log);
        replica.taken.drain(..).for_each(|write| _ = replica.value.apply(&write));
        laggard
    }

    /// Does something with a slot's replica, or else with another.
    fn exclusively<R>(&self, mut slot: usize, work: impl FnOnce(usize, &mut Replica<T>) -> R) -> R {
        loop {
            if let Some(replica) = &mut *self.slots[slot].0.write().expect(POISONED) {
                return work(slot, replica);
            }
            slot = self.anchor.load(SeqCst);
        }
    }

    /// Looks at a replica that has every write that has returned.
    pub fn read<R>(&self, mut slot: usize, look: impl FnOnce(&T) -> R) -> R {
        let end = self.end.0.load(SeqCst);
        loop {
            match &*self.slots[slot].0.read().expect(POISONED) {
                Some(replica) if replica.applied >= end => return look(&replica.value),
                Some(_) => {}
                None => {
                    slot = self.anchor.load(SeqCst);
                    continue;
                }
            }
            slot = self
                .exclusively(slot, |slot, replica| (self.catch_up(slot, replica, None), slot).1);
        }
    }

    /// Applies a write.
    pub fn write(&self, slot: usize, write: T::Write) -> T::Output {
        let (laggard, output) = self.exclusively(slot, |slot, replica| {
            (self.catch_up(slot, replica, Some(&write)), replica.value.apply(&write))
        });
        // One that is being added is not there yet, and catches up by itself.
        if let Some(slot) = laggard
            && let Some(replica) = &mut *self.slots[slot].0.write().expect(POISONED)
        {
            self.catch_up(slot, replica, None);
        }
        output
    }

    /// Whether a slot has a replica.
    pub fn has(&self, slot: usize) -> bool {
        self.slots[slot].0.read().expect(POISONED).is_some()
    }

    /// Gives an empty slot a copy, made by the calling thread. Writes to the replica that is copied wait
    /// meanwhile, and so do its reads once any write has come.
    pub fn add(&self, slot: usize) {
        let _changing = self.changing.lock().expect(POISONED);
        if self.has(slot) {
            return;
        }
        let source = self.slots[self.anchor.load(SeqCst)].0.read().expect(POISONED);
        let original = source.as_ref().expect("the anchor has a replica");
        self.log.0.lock().expect(POISONED).set_cursor(slot, Some(original.applied));
        let mut replica =
            Replica { value: original.value.clone(), applied: original.applied, taken: Vec::new() };
        drop(source);
        self.catch_up(slot, &mut replica, None);
        *self.slots[slot].0.write().expect(POISONED) = Some(replica);
    }

    /// Empties a slot, unless it has the only replica. Says whether it is empty now.
    pub fn drop_at(&self, slot: usize) -> bool {
        let _changing = self.changing.lock().expect(POISONED);
        let log = self.log.0.lock().expect(POISONED);
        let other =
            (0..self.slots.len()).find(|other| *other != slot && log.cursors[*other].is_some());
        drop(log);
        let Some(other) = other else { return false };
        self.anchor.store(other, SeqCst);
        let replica = self.slots[slot].0.write().expect(POISONED).take();
        self.log.0.lock().expect(POISONED).set_cursor(slot, None);
        drop(replica);
        true
    }
}
