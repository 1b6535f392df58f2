//! Prints the throughput of a replicated hash map beside `RwLock` and `dashmap`, and the stall when a
//! replica is added.

use std::collections::HashMap;
use std::hint::black_box;
use std::sync::RwLock;
use std::time::{Duration, Instant};

use trimtab_replicas::{Replicas, Replicated, Sequential};

const KEYS: u64 = 10_000;
const OPERATIONS: u64 = 2_000_000;

#[derive(Clone)]
struct Map(HashMap<u64, u64>);

impl Sequential for Map {
    type Write = u64;
    type Output = Option<u64>;

    fn apply(&mut self, key: &u64) -> Option<u64> {
        self.0.insert(*key, *key)
    }
}

fn map(keys: u64) -> Map {
    Map((0..keys).map(|key| (key, key)).collect())
}

/// Millions of operations a second on two threads, the median of five runs, at each share of writes.
fn row(name: &str, operate: impl Fn(usize, u64, bool) -> Option<u64> + Sync) {
    let rate = |writes: u64| {
        let work = |thread: usize| {
            let keys = (0..OPERATIONS).map(|step| (step * 7919 + thread as u64 * 31) % KEYS);
            keys.zip(0..)
                .for_each(|(key, step)| _ = black_box(operate(thread, key, step % 100 < writes)));
        };
        let mut times = [(); 5].map(|()| {
            let began = Instant::now();
            std::thread::scope(|scope| {
                (0..2).for_each(|thread| _ = scope.spawn(move || work(thread)))
            });
            began.elapsed()
        });
        times.sort();
        format!("{:.1}", 2.0 * OPERATIONS as f64 / times[2].as_secs_f64() / 1e6)
    };
    println!("| {name} | {} |", [0, 1, 10, 100].map(rate).join(" | "));
}

fn longest_write_while_adding(keys: u64) -> Duration {
    let replicas = Replicas::new(map(keys), 2, 0, 4096);
    std::thread::scope(|scope| {
        let adding = scope.spawn(|| replicas.add(1));
        let timed = |_| (Instant::now(), replicas.write(0, 0)).0.elapsed();
        (0..).take_while(|_| !adding.is_finished()).map(timed).max().unwrap_or_default()
    })
}

fn main() -> std::io::Result<()> {
    println!("\nMillions of operations a second on two threads, by the share of writes. Native.\n");
    println!("| Map | 0% | 1% | 10% | 100% |\n|---|--:|--:|--:|--:|");
    let locked = RwLock::new(map(KEYS));
    row("RwLock", |_, key, writes| match writes {
        true => locked.write().ok()?.apply(&key),
        false => locked.read().ok()?.0.get(&key).copied(),
    });
    let sharded: dashmap::DashMap<u64, u64> = map(KEYS).0.into_iter().collect();
    row(
        "dashmap",
        |_, key, writes| {
            if writes { sharded.insert(key, key) } else { sharded.get(&key).map(|it| *it) }
        },
    );
    let by_node = Replicated::new(map(KEYS))?;
    row("A replica for each node", |_, key, writes| {
        if writes { by_node.write(key) } else { by_node.read(|it| it.0.get(&key).copied()) }
    });
    let two = Replicas::new(map(KEYS), 2, 0, 4096);
    two.add(1);
    row("A replica for each thread", |thread, key, writes| {
        if writes { two.write(thread, key) } else { two.read(thread, |it| it.0.get(&key).copied()) }
    });
    println!("\nThe longest write while a replica is added:");
    for keys in [100_000, 1_000_000, 10_000_000] {
        println!("{keys} keys: {:.1?}", longest_write_while_adding(keys));
    }
    Ok(())
}
