//! The released name of [`trimtab_policies::memtier`].

pub use trimtab_policies::memtier::*;
