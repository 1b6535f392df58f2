//! Lets a mechanism ask the daemon's watch on waits, which is in a layer above it.

use std::sync::Mutex;

use trimtab_policy::Span;

use crate::lock;

/// From a cgroup's id to its total.
pub type Source = Box<dyn Fn(u64) -> Span + Send>;

static SOURCE: Mutex<Option<Source>> = Mutex::new(None);

/// Has this answer from now on.
pub fn offer(source: Source) {
    *lock(&SOURCE) = Some(source);
}

/// Whether there is a watch.
pub fn is_known() -> bool {
    lock(&SOURCE).is_some()
}

/// How long the tasks in and below a cgroup have waited for a CPU in all. With no watch it is zero.
pub fn by_cgroup(id: u64) -> Span {
    lock(&SOURCE).as_ref().map_or(Span::ZERO, |source| source(id))
}
