//! Events from BPF's records, and loads from its counters.

use std::collections::HashSet;
use std::sync::Arc;

use zerocopy::FromBytes;

use super::abi::*;
use crate::sched::{CgroupId, Discipline, Event, Load, Refusal, Task, TaskId, TenantId};
use crate::sched::{Thread, Ticket};
use crate::{CpuId, CpuSet, Span};

const AFFINITIES_KEPT: usize = 4096;
const SCHED_BATCH: u32 = 3;
const SCHED_IDLE: u32 = 5;

/// `None` for a transaction that was carried out.
pub fn refusal(outcome: tt_outcome) -> Option<Refusal> {
    match outcome {
        TT_COMMITTED => None,
        TT_REFUSED_AFFINITY => Some(Refusal::Affinity),
        TT_REFUSED_CORE_BUSY => Some(Refusal::CoreBusy),
        _ => Some(Refusal::Stale),
    }
}

/// Makes events of one enclave's records. It leaves a thread's cgroup with no path.
pub struct Decoder {
    enclave: CpuSet,
    /// The affinities seen lately, so that a pinned task's event allocates nothing.
    affinities: HashSet<Arc<CpuSet>>,
}

fn thread(raw: &tt_thread_event) -> Thread {
    let text = |bytes: &[u8]| {
        String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next().unwrap_or_default()).into()
    };
    Thread {
        id: TaskId(raw.event.pid),
        name: text(&raw.name),
        process: TaskId(raw.process),
        process_name: text(&raw.process_name),
        user: raw.user,
        discipline: match raw.policy {
            SCHED_BATCH => Discipline::Batch,
            SCHED_IDLE => Discipline::Idle,
            _ => Discipline::Normal,
        },
        cgroup: CgroupId(raw.event.cgroup),
        cgroup_path: None,
    }
}

impl Decoder {
    /// For an enclave with these CPUs.
    pub fn new(enclave: CpuSet) -> Self {
        Self { enclave, affinities: HashSet::new() }
    }

    fn affinity(&mut self, words: &[u8]) -> Option<Arc<CpuSet>> {
        let cpus = CpuSet::from_words(FromBytes::read_from_bytes(words).ok()?) & self.enclave;
        if cpus == self.enclave {
            return None;
        }
        if self.affinities.len() > AFFINITIES_KEPT {
            self.affinities.clear();
        }
        if !self.affinities.contains(&cpus) {
            self.affinities.insert(Arc::new(cpus));
        }
        self.affinities.get(&cpus).cloned()
    }

    /// `None` for a record that only wakes the engine.
    #[inline]
    pub fn decode(&mut self, bytes: &[u8]) -> Option<Event> {
        let (raw, cpus) = tt_event::read_from_prefix(bytes).ok()?;
        let (ticket, cpu) = (Ticket { task: TaskId(raw.pid), seq: raw.seq }, CpuId(raw.cpu));
        Some(match raw.kind {
            TT_EVENT_RUNNABLE => Event::Runnable(Task {
                ticket,
                cpu,
                cpus: if cpus.is_empty() { None } else { self.affinity(cpus) },
                weight: raw.weight,
                class: raw.class,
                woke: raw.woke != 0,
                runtime: Span(raw.runtime_ns),
                cgroup: CgroupId(raw.cgroup),
                tenant: TenantId(raw.tenant),
                waker: (raw.detail != 0).then_some(TaskId(raw.detail)),
            }),
            TT_EVENT_GONE => Event::Gone(ticket),
            TT_EVENT_OUTCOME => refusal(raw.detail)
                .map_or(Event::Committed(ticket, cpu), |why| Event::Refused(ticket, cpu, why)),
            TT_EVENT_IDLE => Event::Idle(cpu),
            TT_EVENT_THREAD => {
                Event::Thread(thread(&tt_thread_event::read_from_bytes(bytes).ok()?).into())
            }
            TT_EVENT_EXITED => Event::Exited(ticket.task),
            _ => return None,
        })
    }
}

/// The nanoseconds up to which a bucket of BPF's histograms counts waits.
pub fn bucket_bound(bucket: usize) -> u64 {
    (5 + bucket as u64 % 4) << (bucket / 4 + TT_WAIT_SHIFT as usize - 2)
}

/// Of buckets with their bounds and counts, the bound under which this share of the waits stayed.
pub fn quantile(mut buckets: impl Iterator<Item = (u64, u64)> + Clone, share: f64) -> Option<Span> {
    let total: u64 = buckets.clone().map(|(_, count)| count).sum();
    let (wanted, mut seen) = ((total as f64 * share).ceil().max(1.0) as u64, 0);
    buckets.find_map(|(bound, count)| {
        seen += count;
        (seen >= wanted).then_some(Span(bound))
    })
}

/// What a class has done between two readings.
pub fn load_since(now: &tt_class_stats, before: &tt_class_stats, percentiles: bool) -> Load {
    let waits = (now.waits.iter().zip(&before.waits).enumerate())
        .map(|(bucket, (now, before))| (bucket_bound(bucket), now.saturating_sub(*before)));
    let [p50, p90, p99] =
        [0.5, 0.9, 0.99].map(|share| percentiles.then(|| quantile(waits.clone(), share))?);
    Load {
        dispatches: now.dispatches.saturating_sub(before.dispatches),
        waited: Span(now.wait_ns.saturating_sub(before.wait_ns)),
        ran: Span(now.run_ns.saturating_sub(before.run_ns)),
        p50,
        p90,
        p99,
    }
}
