//! Every interleaving of a few operations under loom, and many operations on real threads.
//!
//! The structure is the list of its writes. So each result shows the whole order that its replica has seen.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use proptest::prelude::*;

mod sync {
    pub use loom::sync::atomic::{AtomicU64, AtomicUsize};
    pub use loom::sync::{Mutex, RwLock};
}
#[path = "../src/replicas.rs"]
mod modelled;

#[derive(Clone, Default)]
struct List(Vec<u32>);

macro_rules! sequential {
    ($($trait:path),+) => {$(
        impl $trait for List {
            type Write = u32;
            type Output = Vec<u32>;

            fn apply(&mut self, item: &u32) -> Vec<u32> {
                self.0.push(*item);
                self.0.clone()
            }
        }
    )+};
}
sequential!(modelled::Sequential, trimtab_replicas::Sequential);

/// What an operation saw, between two ticks of one clock.
struct Seen {
    began: u64,
    list: Vec<u32>,
    wrote: Option<u32>,
    ended: u64,
}

fn observe(wrote: Option<u32>, operation: impl FnOnce() -> Vec<u32>) -> Seen {
    static CLOCK: AtomicU64 = AtomicU64::new(0);
    Seen {
        began: CLOCK.fetch_add(1, SeqCst),
        list: operation(),
        wrote,
        ended: CLOCK.fetch_add(1, SeqCst),
    }
}

/// One order has every write once and explains every result, and nothing is put before what ended before it began.
fn assert_linearisable(all: &[Seen], last: &[u32]) {
    assert_eq!(last.len(), all.iter().filter(|it| it.wrote.is_some()).count());
    for later in all {
        assert!(
            last.starts_with(&later.list)
                && later.wrote.is_none_or(|it| later.list.last() == Some(&it))
        );
        let least = all.iter().filter(|it| it.ended < later.began).map(|it| it.list.len()).max();
        assert!(later.list.len() >= least.unwrap_or(0) + usize::from(later.wrote.is_some()));
    }
}

#[test]
fn in_every_interleaving_while_a_replica_comes_or_goes() {
    for starts_with_both in [false, true] {
        let mut model = loom::model::Builder::new();
        model.preemption_bound = Some(3);
        model.check(move || {
            let replicas = std::sync::Arc::new(modelled::Replicas::new(List::default(), 2, 0, 0));
            if starts_with_both {
                replicas.add(1);
            }
            let users = [0, 1].map(|slot: usize| {
                let (replicas, item) = (replicas.clone(), slot as u32);
                loom::thread::spawn(move || {
                    let written = observe(Some(item), || replicas.write(slot, item));
                    [written, observe(None, || replicas.read(1 - slot, |it| it.0.clone()))]
                })
            });
            if starts_with_both {
                assert!(replicas.drop_at(0))
            } else {
                replicas.add(1)
            }
            let all: Vec<Seen> = users.into_iter().flat_map(|it| it.join().unwrap()).collect();
            assert_linearisable(&all, &replicas.read(1, |it| it.0.clone()));
        });
    }
}

proptest! {
    #[test]
    fn on_threads_that_also_add_and_drop_replicas(
        threads in prop::collection::vec(prop::collection::vec((0..8u8, 0..3usize), 0..40), 1..4),
        lag in 0..4usize,
    ) {
        let replicas = &trimtab_replicas::Replicas::new(List::default(), 3, 0, lag);
        let run = |first: u32, steps: &[(u8, usize)]| {
            let step = |(item, &(kind, slot)): (u32, &(u8, usize))| match kind {
                0 => (replicas.add(slot), None).1,
                1 => (replicas.drop_at(slot), None).1,
                2..5 => Some(observe(Some(item), || replicas.write(slot, item))),
                _ => Some(observe(None, || replicas.read(slot, |it| it.0.clone()))),
            };
            (first..).zip(steps).filter_map(step).collect::<Vec<_>>()
        };
        let all: Vec<Seen> = std::thread::scope(|scope| {
            let each = (0..).zip(&threads).map(|(index, steps)| scope.spawn(move || run(100 * index, steps)));
            each.collect::<Vec<_>>().into_iter().flat_map(|it| it.join().unwrap()).collect()
        });
        (0..3).for_each(|slot| assert_linearisable(&all, &replicas.read(slot, |it| it.0.clone())));
    }
}
