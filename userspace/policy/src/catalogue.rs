//! Policies with their types erased, so that they can be listed and chosen by name.

use crate::{Decisions, Param, ParamError, Params, Policy, Subsystem, Table, Time};

/// A running policy of any type.
pub trait Instance<S: Subsystem>: Send {
    /// Feeds it one batch of events and lets it decide.
    fn step(&mut self, now: Time, events: &[S::Event], out: &mut Decisions<S>);
}

impl<P: Policy> Instance<P::Subsystem> for P {
    fn step(&mut self, now: Time, events: &[crate::Event<P>], out: &mut Decisions<P::Subsystem>) {
        for event in events {
            self.event(now, event, out);
        }
        self.decide(now, out);
    }
}

type Built<S> = Result<Box<dyn Instance<S>>, ParamError>;

/// One policy in a catalogue.
pub struct Entry<S: Subsystem> {
    /// See [`Policy::NAME`].
    pub name: &'static str,
    /// See [`Policy::PURPOSE`].
    pub purpose: &'static str,
    describe: fn(&Table) -> Result<Vec<Param>, ParamError>,
    build: fn(&Table, u64) -> Built<S>,
}

impl<S: Subsystem> Entry<S> {
    /// The entry for a policy type.
    pub const fn of<P: Policy<Subsystem = S>>() -> Self {
        Self {
            name: P::NAME,
            purpose: P::PURPOSE,
            describe: |table| Ok(P::Params::from_table(table)?.describe()),
            build: |table, seed| Ok(Box::new(P::new(P::Params::from_table(table)?, seed))),
        }
    }

    /// Every parameter, with its value from the table or else its default.
    pub fn params(&self, table: &Table) -> Result<Vec<Param>, ParamError> {
        (self.describe)(table)
    }

    /// Makes the policy.
    pub fn build(&self, table: &Table, seed: u64) -> Built<S> {
        (self.build)(table, seed)
    }
}

impl<S: Subsystem> Clone for Entry<S> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<S: Subsystem> Copy for Entry<S> {}
