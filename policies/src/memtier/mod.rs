//! Trimtab's memory tiering policies, one to a file.

pub mod age;
mod atlas;
mod reclaim;
pub mod sol;

use trimtab_policy::{Entry, memtier::Memtier};

/// Every policy here. The first is the default.
pub const CATALOGUE: &[Entry<Memtier>] = &[Entry::of::<sol::Sol>(), Entry::of::<age::Age>()];
