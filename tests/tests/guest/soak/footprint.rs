//! What the daemon holds, by the kernel's account.

use serde_json::Value;
use trimtab_tests::daemon::Daemon;
use trimtab_tests::guest::{sh, wait_for};
use trimtab_tests::memtier::KDAMONDS;

#[derive(Debug, Clone, Copy)]
pub struct Footprint {
    /// Anonymous, in DRAM or in swap.
    memory_kib: usize,
    /// The part of that which it has allocated and not freed, by the allocator's account.
    heap_kib: usize,
    /// But for DAMON's files, a fixed number of which are open for each process that it watches.
    descriptors: usize,
    threads: usize,
    maps: usize,
    /// In the maps that can grow.
    entries: usize,
}

impl Footprint {
    fn of(daemon: &Daemon) -> Self {
        let folder = format!("/proc/{}", daemon.process.pid());
        let list = |name: &str| std::fs::read_dir(format!("{folder}/{name}")).unwrap().flatten();
        let memory_kib = daemon.process.kib("RssAnon") + daemon.process.kib("VmSwap");
        // One that is closed meanwhile still counts, so that the first look is never too low.
        let is_damons = |fd: &std::fs::DirEntry| {
            std::fs::read_link(fd.path()).is_ok_and(|file| file.starts_with(KDAMONDS))
        };
        let descriptors = list("fd").filter(|fd| !is_damons(fd)).count();
        let threads = list("task").count();
        let maps: Vec<Value> = sh("bpftool -j map").json();
        let entries = |map: &Value| {
            let dump = sh(&format!("bpftool -j map dump id {}", map["id"])).out;
            serde_json::from_str::<Vec<Value>>(&dump).map_or(0, |entries| entries.len())
        };
        Self {
            memory_kib,
            heap_kib: trimtab_tests::heap::ask(&daemon.process) >> 10,
            descriptors,
            threads,
            maps: maps.len(),
            entries: maps.iter().filter(|map| map["type"] == "hash").map(entries).sum(),
        }
    }

    /// Stacks, and what the allocator has free.
    fn kept_kib(self) -> usize {
        self.memory_kib.saturating_sub(self.heap_kib)
    }

    /// Of two looks, since the daemon may have been in the middle of something.
    pub fn least(daemon: &Daemon) -> Self {
        let looks = [Self::of(daemon), Self::of(daemon)];
        looks.into_iter().min_by_key(|it| it.descriptors + it.threads + it.maps).unwrap()
    }

    /// The allocator keeps some of what is freed, and a few entries come and go with the load.
    pub fn await_within(daemon: &Daemon, early: Self) -> Self {
        wait_for("the footprint to be what it was", || {
            let now = Self::of(daemon);
            let is_within = now.kept_kib() <= early.kept_kib() + 512
                && now.heap_kib <= early.heap_kib + 256
                && now.descriptors <= early.descriptors
                && now.threads <= early.threads
                && now.maps <= early.maps
                && now.entries <= early.entries + 8;
            if !is_within {
                println!("{now:?} against {early:?}");
            }
            is_within.then_some(now)
        })
    }
}
