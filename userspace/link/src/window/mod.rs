//! A link across a window of memory, such as a PCI BAR. docs/offload.md describes the region.
//!
//! Nothing here assumes that the two sides' caches agree, that a read-modify-write is atomic across
//! the bus, that writes arrive whole or in order, or that the sides share a clock. Neither side
//! believes what it reads.

mod agent;
mod area;
mod bus;
mod host;
mod layout;
mod mailbox;
mod mapped;
mod model;
mod ring;
mod session;
mod spec;
mod streams;

pub use agent::{Desk, Farewell, Reply, attend};
pub use bus::{Bus, Doorbell, Line, RawLine};
pub use host::{Relay, Standing};
pub use layout::{CHANNELS, REGION_BYTES, VERSION};
pub use mailbox::{Inbox, Outbox};
pub use mapped::Mapped;
pub use model::Model;
pub use ring::{Consumer, Garbled, Producer, Reservation, Ring};
pub use session::{Lost, Session, Traffic};
pub use spec::Spec;
pub use streams::{MAX_STREAMS, Plug, Porter, Pump, Streams, Tally};

use std::sync::{Mutex, MutexGuard, PoisonError};

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A number that no earlier process has had, and that is not 0.
fn nonce() -> u64 {
    use std::hash::BuildHasher;

    std::hash::RandomState::new().hash_one((std::process::id(), std::time::SystemTime::now())) | 1
}
