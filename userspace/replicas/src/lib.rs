//! Keeps a replica of a sequential data structure on each NUMA node that the process may run on.
//!
//! A thread reads its own node's replica. Writes go through one log, which every replica follows, so all
//! operations are linearisable. As the process's cpuset changes, replicas are added and dropped while
//! operations go on. It needs no daemon.
//!
//! ```
//! use std::collections::HashMap;
//! use trimtab_replicas::{Replicated, Sequential};
//!
//! #[derive(Clone, Default)]
//! struct Prices(HashMap<u32, u64>);
//!
//! impl Sequential for Prices {
//!     type Write = (u32, u64);
//!     type Output = Option<u64>;
//!
//!     fn apply(&mut self, (item, price): &(u32, u64)) -> Option<u64> {
//!         self.0.insert(*item, *price)
//!     }
//! }
//!
//! let prices = Replicated::new(Prices::default())?;
//! assert_eq!(prices.write((7, 100)), None);
//! assert_eq!(prices.read(|it| it.0[&7]), 100);
//! # std::io::Result::Ok(())
//! ```

#![forbid(unsafe_code)]

mod nodes;
mod replicas;

/// What `replicas.rs` is built on. A test puts loom's in its place.
mod sync {
    pub use std::sync::atomic::{AtomicU64, AtomicUsize};
    pub use std::sync::{Mutex, RwLock};
}

use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

use nodes::Nodes;
pub use replicas::{Replicas, Sequential};

/// How often the cpuset is looked at.
const FOLLOW: Duration = Duration::from_millis(500);
/// A replica that falls this many writes behind is brought up to date by a writer.
const LAG: usize = 4096;

struct Shared<T: Sequential> {
    replicas: Replicas<T>,
    nodes: Nodes,
}

/// See the crate. A clone is another handle on the same data.
#[derive(Clone)]
pub struct Replicated<T: Sequential>(Arc<Shared<T>>);

impl<T: Sequential> Shared<T> {
    fn follow(&self) {
        let wanted = self.nodes.allowed();
        for node in wanted.iter().filter(|node| !self.replicas.has(**node)) {
            // A thread of its own is likely to get memory that nobody has touched, and so that is its node's.
            let add = || self.nodes.run_on(*node).map(|()| self.replicas.add(*node));
            std::thread::scope(|scope| {
                std::thread::Builder::new().spawn_scoped(scope, add).map(drop)
            })
            .ok();
        }
        (0..self.nodes.count())
            .filter(|node| !wanted.contains(node))
            .for_each(|node| _ = self.replicas.drop_at(node));
    }
}

impl<T: Sequential> Replicated<T> {
    /// Starts a thread that follows the affinity of the process's first thread, which a cpuset bounds,
    /// until the last handle is dropped. The value itself is the replica of the caller's node.
    pub fn new(value: T) -> io::Result<Self> {
        let nodes = Nodes::read();
        let replicas = Replicas::new(value, nodes.count(), nodes.current(), LAG);
        let shared = Arc::new(Shared { replicas, nodes });
        let followed = Arc::downgrade(&shared);
        if shared.nodes.count() > 1 {
            std::thread::Builder::new().name("trimtab-replica".into()).spawn(move || {
                while Weak::upgrade(&followed).inspect(|shared| shared.follow()).is_some() {
                    std::thread::sleep(FOLLOW);
                }
            })?;
        }
        Ok(Self(shared))
    }

    /// Looks at this node's replica, which has every write that has returned. `look` may not use this value.
    pub fn read<R>(&self, look: impl FnOnce(&T) -> R) -> R {
        self.0.replicas.read(self.0.nodes.current(), look)
    }

    /// Applies a write to this node's replica now, and to each of the others before it is next read.
    pub fn write(&self, write: T::Write) -> T::Output {
        self.0.replicas.write(self.0.nodes.current(), write)
    }

    /// The nodes that have a replica now.
    pub fn nodes(&self) -> Vec<usize> {
        (0..self.0.nodes.count()).filter(|node| self.0.replicas.has(*node)).collect()
    }
}
