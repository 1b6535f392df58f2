//! Trimtab's scheduling policies, one to a file. Start with [`fifo`] or [`fair`].

#![forbid(unsafe_code)]

pub mod colocate;
pub mod fair;
pub mod fifo;
pub mod rules;
pub mod shinjuku;
pub mod slo;
pub mod tableau;

use trimtab_policy::{Entry, sched::Sched};

/// Every policy here. The first is the default.
pub const CATALOGUE: &[Entry<Sched>] = &[
    Entry::of::<fair::Paced>(),
    Entry::of::<fifo::Fifo>(),
    Entry::of::<shinjuku::Serving>(),
    Entry::of::<slo::Slo>(),
    Entry::of::<colocate::Colocate>(),
    Entry::of::<tableau::Tableau>(),
    Entry::of::<rules::Rules>(),
];
