//! The flight recorder's other half: what policies have heard and said, and what the daemon has done.

use std::collections::{BTreeMap, VecDeque};
use std::fmt::Debug;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use trimtab_machinery::{lock, now};
use trimtab_policy::{Span, Time};
use trimtab_subsystem::report::Gauge;

use crate::Watcher;
use crate::abi::tt_moment;

/// Of each subsystem, so that a busy one cannot push out another's.
const ITEMS_KEPT: usize = 20_000;

/// Takes a track's name, an item on it, and what that item measures.
pub type Show<'a> = dyn FnMut(&'static str, &dyn Debug, Option<Gauge>) + 'a;

/// One step of a policy, or one thing that the daemon did. It is put into words only when it is saved.
pub trait Happening: Send + Sync {
    /// Shows each of its items, with the name of the track that it goes on.
    fn each(&self, show: &mut Show<'_>);
    /// How many there are.
    fn items(&self) -> usize;
}

struct Words(String);

impl Happening for Words {
    fn each(&self, show: &mut Show<'_>) {
        show("log", &format_args!("{}", self.0), None);
    }

    fn items(&self) -> usize {
        1
    }
}

pub(crate) type Entry = (Time, Arc<dyn Happening>);

/// Any thread may add to it. While it is off, that costs one load.
#[derive(Default)]
pub struct Timeline {
    /// In nanoseconds, and 0 while it is off.
    keep: AtomicU64,
    /// By subsystem, its entries and how many items they have.
    tracks: Mutex<BTreeMap<&'static str, (VecDeque<Entry>, usize)>>,
}

/// The last seconds, as they stood at one moment.
pub struct Flight {
    pub(crate) from: Time,
    pub(crate) to: Time,
    /// By CPU.
    pub(crate) moments: Vec<Vec<tt_moment>>,
    pub(crate) entries: Vec<(&'static str, Entry)>,
}

impl Timeline {
    /// Has it keep so much of the past, or with `None` nothing.
    pub fn keep(&self, span: Option<Span>) {
        self.keep.store(span.map_or(0, |span| span.0), Relaxed);
        if span.is_none() {
            lock(&self.tracks).clear();
        }
    }

    /// `make` is called only while it is on.
    pub fn add<H: Happening + 'static>(
        &self,
        subsystem: &'static str,
        at: Time,
        make: impl FnOnce() -> H,
    ) {
        let keep = Span(self.keep.load(Relaxed));
        if keep == Span::ZERO {
            return;
        }
        let (happening, mut tracks) = (Arc::new(make()), lock(&self.tracks));
        let (entries, items) = tracks.entry(subsystem).or_default();
        *items += happening.items();
        entries.push_back((at, happening));
        while entries.front().is_some_and(|(first, _)| *items > ITEMS_KEPT || at - *first > keep) {
            *items -= entries.pop_front().map_or(0, |(_, happening)| happening.items());
        }
    }

    /// Adds a line of the daemon's own.
    pub fn note(&self, words: impl Into<String>) {
        self.add("trimtab", now(), || Words(words.into()));
    }

    /// Copies what it has, and what the watcher has of the same time.
    pub fn flight(&self, watcher: &mut Watcher) -> Flight {
        let to = now();
        let (from, moments) = watcher.moments(Time(to.0.saturating_sub(self.keep.load(Relaxed))));
        let tracks = lock(&self.tracks);
        let each = tracks
            .iter()
            .flat_map(|(name, (entries, _))| entries.iter().map(|entry| (*name, entry.clone())));
        Flight { from, to, moments, entries: each.filter(|(_, (at, _))| *at >= from).collect() }
    }
}
