//! The one thread that hears of cgroups coming and going, for every [`super::Watch`] of the process.
//!
//! It uses inotify, and only on the folders that a pattern leads through. The kernel's `cgroup_mkdir`
//! tracepoint would come too early: the folder cannot be listed yet when that fires.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use trimtab_policy::Pattern;

use crate::bell;
use crate::lock;

/// As prompt as the most urgent of the mechanisms that wait for it.
const NICE: i32 = -10;

/// How the follower reaches one watch.
pub struct Signal {
    pub stale: AtomicBool,
    pub bell: OwnedFd,
}

impl Signal {
    pub fn raise(&self) {
        if !self.stale.swap(true, SeqCst) {
            bell::ring(&self.bell);
        }
    }
}

/// One level of a pattern each, which a child's name may match.
pub type Levels = BTreeSet<String>;

/// inotify's number for a folder.
pub type Folder = i32;

type Listener = (Arc<Signal>, Levels);

pub struct Follower {
    inotify: OwnedFd,
    folders: Mutex<HashMap<Folder, Vec<Listener>>>,
}

impl Follower {
    /// It starts on first use, and lasts as long as the process.
    pub fn get() -> io::Result<Arc<Self>> {
        static RUNNING: Mutex<Option<Arc<Follower>>> = Mutex::new(None);
        let mut running = lock(&RUNNING);
        if let Some(follower) = &*running {
            return Ok(Arc::clone(follower));
        }
        let inotify = inotify::init(CreateFlags::CLOEXEC)?;
        let follower = Arc::new(Self { inotify, folders: Mutex::default() });
        let ours = Arc::clone(&follower);
        std::thread::Builder::new().name("trimtab-cgroups".into()).spawn(move || ours.listen())?;
        Ok(Arc::clone(running.insert(follower)))
    }

    fn listen(&self) {
        crate::crew::set_nice(NICE);
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(&self.inotify, &mut buffer);
        loop {
            let Ok(event) = reader.next() else { continue };
            let folders = lock(&self.folders);
            if event.events().contains(ReadFlags::QUEUE_OVERFLOW) {
                folders.values().flatten().for_each(|(signal, _)| signal.raise());
            }
            let Some(name) = event.file_name().map(|name| super::spell(name.to_bytes())) else {
                continue;
            };
            for (signal, levels) in folders.get(&event.wd()).into_iter().flatten() {
                let matches = |level: &String| Pattern::level_matches(level, &name);
                if !signal.stale.load(SeqCst) && levels.iter().any(matches) {
                    signal.raise();
                }
            }
        }
    }

    /// From now on, raises the signal when a child of this folder that matches the level comes or goes.
    pub fn add(&self, signal: &Arc<Signal>, path: &Path, level: &str) -> io::Result<Folder> {
        // Under the lock, or another watch could take the folder out in between.
        let mut folders = lock(&self.folders);
        let flags = WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::ONLYDIR;
        let folder = inotify::add_watch(&self.inotify, path, flags)?;
        let listeners = folders.entry(folder).or_default();
        match listeners.iter_mut().find(|(other, _)| Arc::ptr_eq(other, signal)) {
            Some((_, levels)) => _ = levels.insert(level.to_owned()),
            None => listeners.push((Arc::clone(signal), [level.to_owned()].into())),
        }
        Ok(folder)
    }

    /// Drops all that has been added for a signal but these.
    pub fn keep_only(&self, signal: &Arc<Signal>, mut kept: HashMap<Folder, Levels>) {
        lock(&self.folders).retain(|folder, listeners| {
            listeners.retain(|(other, _)| !Arc::ptr_eq(other, signal));
            listeners.extend(kept.remove(folder).map(|levels| (Arc::clone(signal), levels)));
            if listeners.is_empty() {
                // The kernel has done so itself for a folder that is gone.
                let _ = inotify::remove_watch(&self.inotify, *folder);
            }
            !listeners.is_empty()
        });
    }
}
