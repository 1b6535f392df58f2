//! The cgroups that some patterns match, kept up to date.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use trimtab_policy::{Pattern, Patterns, Span, Time};

use super::Cgroup;
use super::follower::{Folder, Follower, Levels, Signal};
use crate::{Doing, Result, bell, now};

/// However fast cgroups come and go, following them takes one part in this many of a CPU at most.
const REST: u64 = 20;
const LEAST_REST: Span = Span::millis(2);
/// How often the tree is listed while the host has no inotify instances or watches to spare.
const POLL: Span = Span::millis(250);

/// One subsystem's view of the tree. It lists on its owner's thread, and only after a change.
pub struct Watch {
    /// `None` where cgroups cannot be named.
    root: Option<Cgroup>,
    signal: Arc<Signal>,
    follower: Option<Arc<Follower>>,
    matches: BTreeMap<Pattern, Vec<Cgroup>>,
    /// The follower could not take all of the last listing's folders.
    polling: bool,
    rested_at: Time,
}

impl Watch {
    /// With no patterns. Under no root, none ever matches.
    pub fn new(root: Option<Cgroup>) -> Result<Self> {
        let bell = bell::new();
        let signal = Signal { stale: false.into(), bell: bell.doing("make a doorbell")? };
        let (follower, matches) = Default::default();
        Ok(Self {
            root,
            signal: signal.into(),
            follower,
            matches,
            polling: false,
            rested_at: Time(0),
        })
    }

    /// Follows these patterns in place of the last, and lists them now.
    pub fn follow<'a>(&mut self, patterns: impl IntoIterator<Item = &'a Pattern>) {
        self.matches = patterns.into_iter().map(|pattern| (pattern.clone(), Vec::new())).collect();
        self.list();
    }

    /// What one of its patterns matched at the last listing.
    pub fn matching(&self, pattern: &Pattern) -> &[Cgroup] {
        self.matches.get(pattern).map_or(&[], Vec::as_slice)
    }

    /// The matches that are inside no other, each with the index of the first list that has it.
    pub fn outermost<'a>(&self, lists: impl Iterator<Item = &'a Patterns>) -> Vec<(usize, Cgroup)> {
        let (mut owners, mut all) = (HashMap::new(), Vec::new());
        for (index, list) in lists.enumerate() {
            for cgroup in list.0.iter().flat_map(|pattern| self.matching(pattern)) {
                owners.entry(cgroup.id).or_insert(index);
                all.push(cgroup.clone());
            }
        }
        Cgroup::outermost(all).into_iter().map(|it| (owners[&it.id], it)).collect()
    }

    /// Becomes readable when [`Self::due`] has a time, and stays so until that is called.
    pub fn doorbell(&self) -> BorrowedFd<'_> {
        self.signal.bell.as_fd()
    }

    /// When to call [`Self::refresh`], if cgroups may have come or gone.
    pub fn due(&self) -> Option<Time> {
        bell::silence(self.doorbell());
        self.is_stale().then_some(self.rested_at)
    }

    fn is_stale(&self) -> bool {
        self.polling || self.signal.stale.load(SeqCst)
    }

    /// Lists anew if that is due. Says whether the matches have changed.
    pub fn refresh(&mut self, now: Time) -> bool {
        self.is_stale() && self.rested_at <= now && self.list()
    }

    /// Puts the next listing off in proportion to the work since `began`, such as that on a change.
    pub fn rest_after(&mut self, began: Time) {
        let least = if self.polling { POLL } else { LEAST_REST };
        self.rested_at = now() + ((now() - began) * REST).max(least);
    }

    fn list(&mut self) -> bool {
        let (began, mut changed) = (now(), false);
        // First, so that a cgroup which is made during the listing brings us back.
        self.signal.stale.store(false, SeqCst);
        let (mut folders, mut trouble) = (HashMap::<Folder, Levels>::new(), None);
        let mut enter = |parent: &Cgroup, level: &str| {
            let follower = self.follower.clone().map_or_else(Follower::get, Ok);
            let added = follower
                .and_then(|it| self.follower.insert(it).add(&self.signal, &parent.folder, level));
            match added {
                Ok(folder) => _ = folders.entry(folder).or_default().insert(level.to_owned()),
                Err(error) if crate::journal::is_gone(&error) => {}
                Err(error) => trouble = Some(error),
            }
        };
        for (pattern, known) in &mut self.matches {
            let found = self.root.as_ref().map(|root| root.walk(pattern, &mut enter));
            let found = found.unwrap_or_default();
            changed |= found != *known;
            *known = found;
        }
        self.follower
            .iter()
            .for_each(|it| it.keep_only(&self.signal, std::mem::take(&mut folders)));
        if let Some(error) = trouble.as_ref().filter(|_| !self.polling) {
            tracing::warn!(
                "cannot watch cgroups ({error}), so they are listed every {POLL}; raise the sysctls fs.inotify.max_user_instances and max_user_watches"
            );
            bell::ring(self.doorbell());
        }
        self.polling = trouble.is_some();
        self.rest_after(began);
        changed
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.follower.iter().for_each(|follower| follower.keep_only(&self.signal, HashMap::new()));
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use rustix::event::{PollFd, PollFlags, Timespec, poll};

    use super::*;

    /// Refreshes at each ring of the bell, until the pattern matches these.
    #[track_caller]
    fn await_paths(watch: &mut Watch, pattern: &Pattern, expected: &[&str]) {
        let patience = Timespec { tv_sec: 60, tv_nsec: 0 };
        loop {
            watch.due().into_iter().for_each(|due| _ = watch.refresh(due));
            let mut paths: Vec<_> = watch.matching(pattern).iter().map(|it| &*it.path).collect();
            paths.sort_unstable();
            if paths == expected {
                return;
            }
            let rung = poll(&mut [PollFd::new(&watch.doorbell(), PollFlags::IN)], Some(&patience));
            assert_eq!(rung, Ok(1), "{paths:?}");
        }
    }

    #[test]
    fn each_watch_follows_its_own_patterns_through_folders_that_come_and_go() {
        let folder = tempfile::tempdir().unwrap();
        let make = |path: &str| fs::create_dir_all(folder.path().join(path)).unwrap();
        let patterns = ["*.slice/app-*", "db", "db"].map(|text| text.parse::<Pattern>().unwrap());
        let [mut apps, mut db, leaver] = patterns.each_ref().map(|pattern| {
            let mut watch = Watch::new(Some(Cgroup::root_at(folder.path().into()))).unwrap();
            watch.follow([pattern]);
            watch
        });
        drop(leaver);
        ["a.slice/app-1/inner", "a.slice/other", "b.slice"].into_iter().for_each(make);
        await_paths(&mut apps, &patterns[0], &["a.slice/app-1"]);
        assert_eq!(db.due(), None);

        ["db", "b.slice/app-2"].into_iter().for_each(make);
        fs::remove_dir_all(folder.path().join("a.slice")).unwrap();
        await_paths(&mut apps, &patterns[0], &["b.slice/app-2"]);
        await_paths(&mut db, &patterns[1], &["db"]);

        make("a.slice/app-1");
        await_paths(&mut apps, &patterns[0], &["a.slice/app-1", "b.slice/app-2"]);
    }
}
