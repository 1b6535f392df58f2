//! Trimtab's policies for limits, wake-ups and shaping.

#![forbid(unsafe_code)]

pub mod arcus;
pub mod boost;
pub mod escra;
pub mod fixed;
pub mod headroom;
pub mod poll;

use trimtab_policy::{Entry, Patterns, limits::Limits, shape::Shape, wake::Wake};

/// The limits policies. The first is the default.
pub const LIMITS: &[Entry<Limits>] =
    &[Entry::of::<headroom::Headroom>(), Entry::of::<escra::Escra>()];

/// The wake policies, likewise.
pub const WAKE: &[Entry<Wake>] = &[Entry::of::<boost::Boost>(), Entry::of::<poll::Poll>()];

/// The shape policies, likewise.
pub const SHAPE: &[Entry<Shape>] = &[Entry::of::<arcus::Arcus>(), Entry::of::<fixed::Static>()];

fn everyone() -> Patterns {
    "/".parse().expect("the root is a pattern")
}
