//! Trimtab's policies for every subsystem but scheduling, and the list of them all.

#![forbid(unsafe_code)]

pub mod arcus;
pub mod boost;
pub mod escra;
pub mod fixed;
pub mod freshen;
pub mod hash;
pub mod headroom;
pub mod least_loaded;
pub mod memtier;
pub mod place;
pub mod poll;

use trimtab_policy::{
    Entry, Patterns, Subsystem, limits::Limits, place::Place, shape::Shape, steer::Steer,
    wake::Wake, warm::Warm,
};

/// The limits policies. The first is the default.
pub const LIMITS: &[Entry<Limits>] =
    &[Entry::of::<headroom::Headroom>(), Entry::of::<escra::Escra>()];

/// The wake policies, likewise.
pub const WAKE: &[Entry<Wake>] = &[Entry::of::<boost::Boost>(), Entry::of::<poll::Poll>()];

/// The shape policies, likewise.
pub const SHAPE: &[Entry<Shape>] = &[Entry::of::<arcus::Arcus>(), Entry::of::<fixed::Static>()];

/// The steer policies, likewise.
pub const STEER: &[Entry<Steer>] =
    &[Entry::of::<least_loaded::LeastLoaded>(), Entry::of::<hash::Hash>()];

/// The warm policies, likewise.
pub const WARM: &[Entry<Warm>] =
    &[Entry::of::<freshen::Freshen>(), Entry::of::<freshen::OnRequest>()];

/// The place policies, likewise.
pub const PLACE: &[Entry<Place>] = &[Entry::of::<place::Greedy>(), Entry::of::<place::Solver>()];

/// What takes the policies of any subsystem, as an agent does.
pub trait Shelf {
    /// Takes one subsystem's.
    fn stock<S: Subsystem>(&mut self, policies: &'static [Entry<S>]);
}

/// Offers every built-in policy, the schedulers among them.
pub fn stock(shelf: &mut impl Shelf) {
    shelf.stock(trimtab_schedulers::CATALOGUE);
    shelf.stock(LIMITS);
    shelf.stock(memtier::CATALOGUE);
    shelf.stock(WAKE);
    shelf.stock(SHAPE);
    shelf.stock(STEER);
    shelf.stock(WARM);
    shelf.stock(PLACE);
}

fn everyone() -> Patterns {
    "/".parse().expect("the root is a pattern")
}
