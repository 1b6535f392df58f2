//! The policies that a program is built with.

use trimtab_policy::{
    Entry, limits::Limits, memtier::Memtier, sched::Sched, shape::Shape, wake::Wake,
};

/// A list for each subsystem, whose first is its default.
#[derive(Clone, Copy)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Catalogue {
    pub sched: &'static [Entry<Sched>],
    pub limits: &'static [Entry<Limits>],
    pub memtier: &'static [Entry<Memtier>],
    pub wake: &'static [Entry<Wake>],
    pub shape: &'static [Entry<Shape>],
}

impl Catalogue {
    /// Trimtab's own.
    pub const BUILT_IN: Self = Self {
        sched: trimtab_schedulers::CATALOGUE,
        limits: trimtab_policies::LIMITS,
        memtier: trimtab_tiering::CATALOGUE,
        wake: trimtab_policies::WAKE,
        shape: trimtab_policies::SHAPE,
    };
}
