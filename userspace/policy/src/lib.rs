//! All that the author of a Trimtab policy imports.
//!
//! A policy is a state machine with no I/O: events and the time go in, decisions come out. It
//! reads no clock and no file, and takes its randomness from a seed. The same code therefore runs
//! in the daemon, in a process of its own, over a recording and on its subsystem's bench:
//! [`sched::Bench`], [`limits::Bench`], [`memtier::Bench`], [`wake::Bench`], [`shape::Bench`],
//! [`steer::Bench`], [`warm::Bench`] or [`place::Bench`].

#![forbid(unsafe_code)]

macro_rules! saturating {
    ($($left:ident $trait:ident::$method:ident $right:ident = $out:ident by $op:ident;)+) => {$(
        impl std::ops::$trait<$right> for $left {
            type Output = $out;

            fn $method(self, right: $right) -> $out {
                $out(self.0.$op(right.0))
            }
        }
    )+};
}

mod amounts;
mod catalogue;
mod cpus;
pub mod limits;
pub mod memtier;
mod params;
mod pattern;
pub mod place;
pub mod sched;
mod schema;
pub mod shape;
pub mod steer;
mod stepper;
mod time;
pub mod wake;
pub mod warm;

use std::fmt::Debug;

use serde::{Deserialize, Serialize, de::DeserializeOwned};

pub use amounts::{Bytes, Cpus, Rate};
pub use catalogue::{Entry, Instance};
pub use cpus::{CpuId, CpuSet, MAX_CPUS};
pub use params::{Param, ParamError, Params, Table, Value, did_you_mean};
pub use pattern::{Pattern, Patterns};
pub use schema::{Nested, Schema};
pub use time::{Span, Time};

/// A resource that policies share out, with the words in which they hear and speak about it.
pub trait Subsystem: Sized + 'static {
    /// As the config and the commands spell it.
    const NAME: &'static str;
    /// What the host tells a policy.
    type Event: Message;
    /// What a policy tells the host.
    type Decision: Message;
    /// Every enum inside those two, the innermost first. A [`Schema`] needs them.
    const ENUMS: &'static [Nested] = &[];
    /// Its schema in version 1 of the links and of recordings, as JSON, if it was there then.
    const VERSION_1: &'static str = "";
}

/// Plain data, which can cross a link and be recorded.
pub trait Message: Clone + Debug + PartialEq + Send + Serialize + DeserializeOwned {}

impl<T: Clone + Debug + PartialEq + Send + Serialize + DeserializeOwned> Message for T {}

/// Decides how one subsystem's resource is shared.
///
/// A policy is never resumed. After a swap, a stall or lost events, a new one is made and briefed:
/// it hears the present state as ordinary events.
pub trait Policy: Sized + Send + 'static {
    /// The resource that it shares out.
    type Subsystem: Subsystem;
    /// Its settings, declared with [`params!`], or `()`.
    type Params: Params;
    /// What operators call it.
    const NAME: &'static str;
    /// One sentence for `trimtab policies`.
    const PURPOSE: &'static str;

    /// Makes a policy that knows nothing yet.
    fn new(params: Self::Params, seed: u64) -> Self;

    /// Hears one event of a batch.
    fn event(&mut self, now: Time, event: &Event<Self>, out: &mut Decisions<Self::Subsystem>);

    /// Runs after each batch, and at the time asked for with [`Decisions::wake_at`].
    fn decide(&mut self, _now: Time, _out: &mut Decisions<Self::Subsystem>) {}
}

type Event<P> = <<P as Policy>::Subsystem as Subsystem>::Event;

/// What a policy says in one step. The engine reuses it, so deciding allocates nothing.
#[derive(Serialize, Deserialize)]
#[serde(bound = "")]
pub struct Decisions<S: Subsystem> {
    items: Vec<S::Decision>,
    wake: Option<Time>,
}

impl<S: Subsystem> Decisions<S> {
    /// Adds a decision. The host takes them in order.
    pub fn push(&mut self, decision: S::Decision) {
        self.items.push(decision);
    }

    /// Asks for the next step to come no later than this, even with no event. Each step asks anew.
    pub fn wake_at(&mut self, time: Time) {
        self.wake = Some(self.wake.map_or(time, |earlier| earlier.min(time)));
    }

    /// The decisions so far.
    pub fn items(&self) -> &[S::Decision] {
        &self.items
    }

    /// The earliest time asked for.
    pub fn wake(&self) -> Option<Time> {
        self.wake
    }

    /// Makes ready for another step.
    pub fn clear(&mut self) {
        self.items.clear();
        self.wake = None;
    }
}

impl<S: Subsystem> Default for Decisions<S> {
    fn default() -> Self {
        Self { items: Vec::new(), wake: None }
    }
}

impl<S: Subsystem> PartialEq for Decisions<S> {
    fn eq(&self, other: &Self) -> bool {
        self.items == other.items && self.wake == other.wake
    }
}

/// Text that does not spell the value that it should.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ParseError(String);

/// Deserializes through `FromStr`, with a description for values that are not even strings.
fn parse_text<'de, T, D>(deserializer: D, expecting: &'static str) -> Result<T, D::Error>
where
    T: std::str::FromStr<Err = ParseError>,
    D: serde::Deserializer<'de>,
{
    struct Text<T>(&'static str, std::marker::PhantomData<T>);

    impl<T: std::str::FromStr<Err = ParseError>> serde::de::Visitor<'_> for Text<T> {
        type Value = T;

        fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str(self.0)
        }

        fn visit_str<E: serde::de::Error>(self, text: &str) -> Result<T, E> {
            text.parse().map_err(E::custom)
        }
    }

    deserializer.deserialize_str(Text(expecting, std::marker::PhantomData))
}
