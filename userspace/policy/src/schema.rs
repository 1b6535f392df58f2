//! What a subsystem's events and decisions are made of, so that another release can read them.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_reflection::{Format, Registry, Samples, Tracer, TracerConfig};

use crate::{Decisions, Subsystem};

/// An enum inside an event or a decision; see [`Subsystem::ENUMS`].
pub struct Nested(fn(&mut Tracer) -> serde_reflection::Result<Format>);

impl Nested {
    /// For the enum `T`.
    pub const fn of<T: DeserializeOwned>() -> Self {
        Self(trace::<T>)
    }
}

fn trace<T: DeserializeOwned>(tracer: &mut Tracer) -> serde_reflection::Result<Format> {
    Ok(tracer.trace_type::<T>(&Samples::new())?.0)
}

/// The names, types and order of every field and variant. It is taken from the types themselves.
#[derive(Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Schema {
    /// A step's events.
    pub events: Format,
    /// A step's decisions.
    pub decisions: Format,
    /// The structures and enums that those name.
    pub types: Registry,
}

impl Schema {
    /// Fails if [`Subsystem::ENUMS`] lacks an enum, and names it.
    pub fn of<S: Subsystem>() -> Result<Self, String> {
        let schema = || {
            // A pattern is read from text, and takes no empty one.
            let config = TracerConfig::default().default_borrowed_str_value("a");
            let mut tracer = Tracer::new(config.default_string_value("a".to_owned()));
            for Nested(trace) in S::ENUMS {
                trace(&mut tracer)?;
            }
            let events = Format::Seq(trace::<S::Event>(&mut tracer)?.into());
            trace::<S::Decision>(&mut tracer)?;
            let decisions = trace::<Decisions<S>>(&mut tracer)?;
            Ok(Self { events, decisions, types: tracer.registry()? })
        };
        schema().map_err(|error: serde_reflection::Error| error.to_string())
    }
}
