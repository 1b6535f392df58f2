//! The tracepoints that only some plans need. Each costs the whole host a little while it is attached.

use std::collections::BTreeMap;

use libbpf_rs::{Link, ProgramMut};

use crate::abi::*;

/// With the kernel's name for its tracepoint, and what is lost without it.
pub const ALL: [(u32, &str, &str); 4] = [
    (TT_HOOK_REQUESTS, "sock_recv_length", "requests go unseen, and `ports` match nothing"),
    (
        TT_HOOK_RENAMES,
        "task_rename",
        "a waiting thread that is renamed keeps its class until it runs",
    ),
    (TT_HOOK_WAKERS, "sched_waking", "a policy does not hear who wakes a task"),
    (
        TT_HOOK_MOVES,
        "cgroup_attach_task",
        "a waiting task that is moved keeps its class until it runs",
    ),
];

/// Those that are wanted, each with its link unless it could not be attached.
#[derive(Default)]
pub struct Hooks(BTreeMap<u32, Option<Link>>);

impl Hooks {
    /// Has exactly these attached. The programs are in the order of [`ALL`].
    pub fn follow(&mut self, wanted: u32, programs: [&ProgramMut<'_>; ALL.len()]) {
        self.0.retain(|hook, _| wanted & hook != 0);
        for ((hook, name, _), program) in ALL.into_iter().zip(programs) {
            let failed = |error: &_| tracing::warn!("cannot attach to {name}: {error}");
            if wanted & hook != 0 {
                self.0.entry(hook).or_insert_with(|| program.attach().inspect_err(failed).ok());
            }
        }
    }

    pub fn warnings(&self) -> Vec<String> {
        let failed = ALL.iter().filter(|(hook, ..)| matches!(self.0.get(hook), Some(None)));
        failed
            .map(|(_, name, loss)| format!("this kernel lacks the hook {name}, so {loss}"))
            .collect()
    }
}
