//! Plans, rules, transactions and events as the scheduler's BPF program has them.
//!
//! The daemon and the bench both go through this, so that they cannot differ. It is no part of what
//! a policy may rely on.

/// What bindgen makes of `bpf/sched/abi.h`. It is kept here so that a policy builds without clang; a
/// test of the sched subsystem holds it to the header.
#[allow(non_camel_case_types, non_upper_case_globals, missing_docs, clippy::all)]
pub mod abi {
    include!("abi.rs");
}
mod events;
mod members;
mod plans;

pub use events::{Decoder, bucket_bound, load_since, quantile, refusal};
pub use members::Membership;
pub use plans::{Encoded, KEY_STEP, copy_text, encode_plan, moved_cpus, regroups, reorders};

use super::{Plan, Refusal, SLICE_RANGE, STAGE_DEPTH, Txn};
use crate::{CpuSet, Span};

/// A config's `deadline`, `max_wait` and `lag`, unless it says.
pub const DEFAULT_BOUNDS: [Span; 3] = [Span::millis(20), Span::millis(250), Span::millis(50)];
/// How often events that wake nobody are collected. The ring holds about 4,000.
pub const WATCH_INTERVAL: Span = Span::millis(2);

const _: () = assert!(
    STAGE_DEPTH == abi::TT_STAGE_DEPTH as usize
        && crate::MAX_CPUS == abi::TT_MAX_CPUS as usize
        && super::MAX_CLASSES == abi::TT_MAX_CLASSES as usize
);

/// A transaction for its CPU's stage.
pub fn encode_txn(txn: &Txn, epoch: u32) -> abi::tt_txn {
    let (pid, seq) = (txn.ticket.task.0, txn.ticket.seq);
    abi::tt_txn { pid, seq, cpu: txn.cpu.0, epoch, slice_ns: txn.slice.map_or(0, |slice| slice.0) }
}

/// The one place where the host judges a group of transactions: the first that it refuses, and why.
///
/// `staged` says how many wait on a transaction's stage, and `validate` what BPF would say of it now.
/// What can change in the meantime, BPF judges again when the CPU takes it.
pub fn judge(
    group: &[Txn],
    (plan, cpus): (&Plan, &CpuSet),
    staged: impl Fn(&Txn) -> usize,
    mut validate: impl FnMut(&Txn) -> Option<Refusal>,
) -> Option<(usize, Refusal)> {
    group.iter().enumerate().find_map(|(index, txn)| {
        let earlier = &group[..index];
        let ahead = earlier.iter().filter(|other| (other.cpu, other.when) == (txn.cpu, txn.when));
        let refusal = if !cpus.contains(txn.cpu) {
            Refusal::Foreign
        } else if txn.slice.is_some_and(|slice| !SLICE_RANGE.contains(&slice)) {
            Refusal::Slice
        } else if staged(txn) + ahead.count() >= STAGE_DEPTH {
            Refusal::Full
        } else if plan.engine_class().is_none() || earlier.iter().any(|it| it.ticket == txn.ticket)
        {
            Refusal::Stale
        } else {
            (group.len() > 1).then(|| validate(txn))??
        };
        Some((index, refusal))
    })
}
