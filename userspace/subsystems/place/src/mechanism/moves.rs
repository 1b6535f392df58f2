//! Brings each workload's pages to its nodes, a little at a time, on a thread that may block.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use trimtab_machinery::station::bulk_nice;
use trimtab_machinery::worker::Worker;
use trimtab_memtier_pages::{Gathered, gather, node_memory};
use trimtab_policy::place::Nodes;
use trimtab_policy::{Bytes, Span, Time};

use super::Placer;
use super::workload::Workload;

/// What the rate allows in this time is moved in one go.
const BURST: Span = Span::millis(50);
/// A workload is passed over while less than one part in this many of it is astray.
const TOLERATED: u64 = 100;
/// After a pass that left pages astray, at first and at most.
const PAUSES: (Span, Span) = (Span::secs(2), Span::secs(120));

/// A walk through one workload's processes.
struct Pass {
    workload: u64,
    nodes: Nodes,
    /// The first is at this address.
    processes: VecDeque<u32>,
    address: u64,
}

pub struct Mover {
    worker: Worker<(), Gathered>,
    /// Workloads take turns, so that a large one holds up no other.
    passes: VecDeque<Pass>,
    pub rate: Bytes,
    move_at: Time,
}

impl Mover {
    pub fn start(bell: Arc<OwnedFd>) -> std::io::Result<Self> {
        let worker = Worker::start("trimtab-gather", bulk_nice(), (), bell)?;
        Ok(Self { worker, passes: VecDeque::new(), rate: Bytes::mib(1), move_at: Time(0) })
    }
}

impl Workload {
    pub fn is_gathered(&self) -> bool {
        (self.memory() - self.local()).0 <= self.memory().0 / TOLERATED
    }
}

impl Placer {
    /// For workloads that have just been measured.
    pub(super) fn plan_passes(&mut self, now: Time) {
        for (id, it) in self.workloads.iter_mut().filter(|it| it.1.written[0].is_some()) {
            if it.is_gathered() {
                it.rest.1 = Span::ZERO;
            } else if it.rest.0 <= now && self.mover.passes.iter().all(|pass| pass.workload != *id)
            {
                let processes = it.cgroup.processes().into();
                self.mover.passes.push_back(Pass {
                    workload: *id,
                    nodes: it.demand.nodes,
                    processes,
                    address: 0,
                });
            }
        }
    }

    fn finish_move(&mut self, Gathered { moved, next }: Gathered, now: Time) {
        let mover = &mut self.mover;
        self.counters.moved_bytes += moved;
        mover.move_at = mover.move_at + Span((moved as f64 * 1e9 / mover.rate.0 as f64) as u64);
        let Some(mut pass) = mover.passes.pop_front() else { return };
        pass.address = next.unwrap_or_else(|| pass.processes.pop_front().map_or(0, |_| 0));
        if !pass.processes.is_empty() {
            mover.passes.push_back(pass);
        } else if let Some(it) = self.workloads.get_mut(&pass.workload) {
            let pause = (it.rest.1 * 2).clamp(PAUSES.0, PAUSES.1);
            it.rest = (now + pause, pause);
        }
    }

    /// Says when it next has work, unless the worker's bell will.
    pub(super) fn move_pages(&mut self, now: Time) -> Option<Time> {
        self.mover.worker.result().into_iter().for_each(|done| self.finish_move(done, now));
        let mover = &mut self.mover;
        if mover.worker.is_busy() {
            return None;
        }
        let is_wanted = |pass: &Pass| {
            let workload = self.workloads.get(&pass.workload).filter(|it| it.written[0].is_some());
            workload.is_some_and(|it| it.demand.nodes == pass.nodes) && !pass.processes.is_empty()
        };
        mover.passes.retain(is_wanted);
        let pass = mover.passes.front()?;
        if now < mover.move_at {
            return Some(mover.move_at);
        }
        let (pid, address, nodes, slow) =
            (pass.processes[0], pass.address, pass.nodes, self.host.slow);
        let most = mover.rate * (BURST.0 as f64 / 1e9);
        mover.move_at = now;
        mover.worker.submit(move |()| {
            let rooms = nodes.iter().map(|node| (node_memory(node), node));
            let to = rooms.max().filter(|(room, _)| *room > most.max(Bytes::mib(2)));
            // A process may have exited, and a full node takes nothing.
            let is_astray = |node| !(nodes | slow).contains(node);
            to.and_then(|(_, to)| gather(pid, address, to, is_astray, most.0).ok())
                .unwrap_or_default()
        });
        None
    }
}
