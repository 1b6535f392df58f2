//! Trimtab's policies for CPU and memory limits.

#![forbid(unsafe_code)]

pub mod escra;
pub mod headroom;

use trimtab_policy::{Entry, limits::Limits};

/// The limits policies. The first is the default.
pub const LIMITS: &[Entry<Limits>] =
    &[Entry::of::<headroom::Headroom>(), Entry::of::<escra::Escra>()];
