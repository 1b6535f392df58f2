//! Who a task is.

use serde::{Deserialize, Serialize};

use super::{CgroupId, TaskId};

/// A thread, as [`Plan::threads`](super::Plan::threads) has the host describe it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Thread {
    /// What tickets name it by.
    pub id: TaskId,
    /// Up to 15 bytes. Those that are not UTF-8 are replaced.
    pub name: String,
    /// Its process's id.
    pub process: TaskId,
    /// The name of its process's first thread, which is what `ps` shows.
    pub process_name: String,
    /// Its effective user's id.
    pub user: u32,
    /// What it has asked of the kernel's scheduler.
    pub discipline: Discipline,
    /// Its cgroup.
    pub cgroup: CgroupId,
    /// That cgroup's path from the root, with no slash at either end. `None` if it is gone already.
    pub cgroup_path: Option<String>,
}

/// A thread's scheduling policy in the kernel's sense, as `chrt` sets it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Discipline {
    /// SCHED_OTHER.
    #[default]
    Normal,
    /// SCHED_BATCH.
    Batch,
    /// SCHED_IDLE.
    Idle,
}
