//! The paths of the cgroups that BPF names by id.

use std::collections::HashMap;

use trimtab_policy::Time;

use super::Cgroup;
use crate::now;

const KEPT: usize = 4096;
/// Listing the whole tree takes one part in this many of the caller's time at most.
const REST: u64 = 20;

/// A cgroup cannot be renamed, and its id is never used again.
#[derive(Default)]
pub struct Paths {
    known: HashMap<u64, String>,
    rested_at: Time,
}

impl Paths {
    /// The path of a cgroup in which this thread has just been, unless that is gone.
    pub fn of(&mut self, id: u64, thread: u32) -> Option<String> {
        if !self.known.contains_key(&id) {
            let path = self.find(id, thread, &Cgroup::root().ok()?)?;
            if self.known.len() >= KEPT {
                self.known.clear();
            }
            self.known.insert(id, path);
        }
        self.known.get(&id).cloned()
    }

    /// The thread is nearly always still where it was.
    fn find(&mut self, id: u64, thread: u32, root: &Cgroup) -> Option<String> {
        let is_it = |cgroup: &Cgroup| cgroup.id == id;
        let present = root.home_of(thread);
        let listed = || {
            let began = Some(now()).filter(|now| self.rested_at <= *now)?;
            let found = root.descendants().into_iter().find(is_it);
            self.rested_at = now() + (now() - began) * REST;
            found
        };
        present.filter(is_it).or_else(listed).map(|cgroup| cgroup.path)
    }
}
