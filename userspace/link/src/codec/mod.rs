//! Events and decisions as bytes, between releases whose types differ.
//!
//! The bytes are postcard's, which has no names or lengths in it: five transactions fit in one line of
//! a bus. Instead, each side says once what its types are made of, in a [`Schema`] as JSON. Where the
//! two differ, the reader translates. It passes over fields that it lacks, gives those that the writer
//! lacks their zero, and leaves out an event or a decision with a variant that it lacks.
//!
//! Version 1 states no schema and cannot translate. It is read by its subsystem's stored schema, and
//! what is written for it is translated first.

mod shape;
mod translation;

use std::any::TypeId;
use std::collections::HashMap;
use std::marker::PhantomData;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use serde::{Serialize, de::DeserializeOwned};
use trimtab_policy::{Decisions, Schema, Subsystem};

use shape::Shape;
use translation::{Output, Translation};

const LONGEST_SCHEMA: usize = 256 << 10;

/// Why the other side's events or decisions cannot be read.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("its events and decisions do not fit this Trimtab's: {0}")]
pub struct Misfit(String);

/// This release's schema of a subsystem. It is empty if the types cannot be described, and both sides
/// must then have the same.
pub fn schema<S: Subsystem>() -> Arc<str> {
    static KNOWN: LazyLock<Mutex<HashMap<TypeId, Arc<str>>>> = LazyLock::new(Mutex::default);
    let describe = || serde_json::to_string(&Schema::of::<S>().ok()?).ok();
    let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
    known.entry(TypeId::of::<S>()).or_insert_with(|| describe().unwrap_or_default().into()).clone()
}

/// Of the events, and of the decisions.
fn shapes(schema: &str) -> Result<[Shape; 2], Misfit> {
    if schema.len() > LONGEST_SCHEMA {
        return Err(Misfit("their schema is over the limit of 256 KiB".to_owned()));
    }
    let unfold = || {
        let schema: Schema = serde_json::from_str(schema).ok()?;
        let shape = |format| Shape::of(format, &schema.types);
        Some([shape(&schema.events)?, shape(&schema.decisions)?])
    };
    unfold().ok_or_else(|| Misfit("their schema is damaged".to_owned()))
}

/// One kind of value, with what it needs on the way in and on the way out.
#[derive(Default)]
struct Lane {
    reading: Option<Translation>,
    writing: Option<Translation>,
    scratch: Output,
}

impl Lane {
    #[inline]
    fn put(&mut self, value: &(impl Serialize + ?Sized), out: &mut Vec<u8>) {
        let start = out.len();
        // What cannot be written is cut short, which its reader finds.
        let _ = postcard::to_io(value, &mut *out);
        if let Some(translation) = &self.writing {
            self.scratch.bytes.clear();
            translation.run(&mut &out[start..], &mut self.scratch);
            out.truncate(start);
            out.extend(&self.scratch.bytes);
        }
    }

    #[inline]
    fn take<T: DeserializeOwned>(&mut self, bytes: &mut &[u8]) -> Option<T> {
        let Some(translation) = &self.reading else { return take(bytes) };
        self.scratch.bytes.clear();
        translation.run(bytes, &mut self.scratch)?;
        take(&mut &self.scratch.bytes[..])
    }
}

/// Appends a value that is the same in every release.
#[inline]
pub fn put(value: &impl Serialize, out: &mut Vec<u8>) {
    // As in `Lane::put`.
    let _ = postcard::to_io(value, out);
}

/// Takes such a value from the front of the bytes.
#[inline]
pub fn take<T: DeserializeOwned>(bytes: &mut &[u8]) -> Option<T> {
    let value;
    (value, *bytes) = postcard::take_from_bytes(bytes).ok()?;
    Some(value)
}

/// Reads what one other side writes, and writes what it can read. By default that is this release.
pub struct Codec<S> {
    events: Lane,
    decisions: Lane,
    subsystem: PhantomData<fn(S)>,
}

impl<S> Default for Codec<S> {
    fn default() -> Self {
        Self { events: Lane::default(), decisions: Lane::default(), subsystem: PhantomData }
    }
}

impl<S: Subsystem> Codec<S> {
    /// For a side that has stated this schema or, with `None`, that speaks version 1.
    pub fn new(stated: Option<&str>) -> Result<Self, Misfit> {
        let (theirs, ours) = (stated.unwrap_or(S::VERSION_1), schema::<S>());
        if theirs.is_empty() || ours.is_empty() || *theirs == *ours {
            return Ok(Self::default());
        }
        let (theirs, ours) = (shapes(theirs)?, shapes(&ours)?);
        let lane = |at: usize, name: &str| {
            let between = |from, to| Translation::new(from, to, name).map_err(Misfit);
            Ok(Lane {
                reading: between(&theirs[at], &ours[at])?,
                writing: if stated.is_none() { between(&ours[at], &theirs[at])? } else { None },
                scratch: Output::default(),
            })
        };
        Ok(Self { events: lane(0, "events")?, decisions: lane(1, "decisions")?, ..Self::default() })
    }

    /// Appends a step's events.
    pub fn put_events(&mut self, events: &[S::Event], out: &mut Vec<u8>) {
        self.events.put(events, out);
    }

    /// Appends a step's decisions.
    pub fn put_decisions(&mut self, decisions: &Decisions<S>, out: &mut Vec<u8>) {
        self.decisions.put(decisions, out);
    }

    /// Appends a step's decisions, or why there are none.
    pub fn put_answer(&mut self, answer: Result<&Decisions<S>, impl Serialize>, out: &mut Vec<u8>) {
        put(&answer.as_ref().map(drop), out);
        answer.into_iter().for_each(|decisions| self.put_decisions(decisions, out));
    }

    /// Takes a step's events from the front of the bytes.
    pub fn take_events(&mut self, bytes: &mut &[u8]) -> Option<Vec<S::Event>> {
        self.events.take(bytes)
    }

    /// Takes a step's decisions likewise.
    pub fn take_decisions(&mut self, bytes: &mut &[u8]) -> Option<Decisions<S>> {
        self.decisions.take(bytes)
    }

    /// Takes what [`Self::put_answer`] has written.
    pub fn take_answer<E: DeserializeOwned>(
        &mut self,
        bytes: &mut &[u8],
    ) -> Option<Result<Decisions<S>, E>> {
        match take::<Result<(), E>>(bytes)? {
            Ok(()) => self.take_decisions(bytes).map(Ok),
            Err(cause) => Some(Err(cause)),
        }
    }

    /// How many events and decisions it has left out, because their reader lacks them.
    pub fn skipped(&self) -> u64 {
        self.events.scratch.skipped + self.decisions.scratch.skipped
    }
}
