//! Checks transactions and stages them on their CPUs.
//!
//! This is the one place where the host judges a transaction. What can change in the meantime,
//! the task's state and its affinity, BPF judges again when the CPU takes it.

use std::mem::offset_of;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use trimtab_policy::sched::{Plan, Refusal, SLICE_RANGE, STAGE_DEPTH, Txn, When};
use trimtab_policy::{CpuId, CpuSet};

use super::enclave::Enclave;
use super::inbox;
use crate::abi::*;

const _: () = assert!(STAGE_DEPTH == TT_STAGE_DEPTH as usize);

/// One step's transactions for one enclave.
pub struct Stager<'a> {
    enclave: &'a Enclave,
    plan: &'a Plan,
    epoch: u32,
    kicks: &'a mut Option<CpuSet>,
}

fn stage_offset(when: When) -> usize {
    match when {
        When::Now => offset_of!(tt_mailbox, now),
        When::Next => offset_of!(tt_mailbox, next),
    }
}

fn head(enclave: &Enclave, cpu: CpuId, when: When) -> &AtomicU32 {
    enclave
        .shared
        .kernel
        .mailboxes
        .word(cpu.0 as usize, stage_offset(when) + offset_of!(tt_stage, head))
}

/// How many transactions the CPU has yet to take.
fn staged(enclave: &Enclave, cpu: CpuId, when: When) -> usize {
    let tail: &AtomicU32 = enclave
        .shared
        .kernel
        .mailboxes
        .word(cpu.0 as usize, stage_offset(when) + offset_of!(tt_stage, tail));
    head(enclave, cpu, when).load(SeqCst).wrapping_sub(tail.load(SeqCst)) as usize
}

pub fn is_empty(enclave: &Enclave, cpu: CpuId) -> bool {
    staged(enclave, cpu, When::Next) + staged(enclave, cpu, When::Now) == 0
}

impl<'a> Stager<'a> {
    /// `kicks` gathers the CPUs that must be told to look.
    pub fn new(
        enclave: &'a Enclave,
        plan: &'a Plan,
        epoch: u32,
        kicks: &'a mut Option<CpuSet>,
    ) -> Self {
        Self { enclave, plan, epoch, kicks }
    }

    fn encode(&self, txn: &Txn) -> tt_txn {
        tt_txn {
            pid: txn.ticket.task.0,
            seq: txn.ticket.seq,
            cpu: txn.cpu.0,
            epoch: self.epoch,
            slice_ns: txn.slice.map_or(0, |slice| slice.0),
        }
    }

    fn judge(&self, txn: &Txn, earlier: &[Txn], grouped: bool) -> Option<Refusal> {
        let ahead = earlier.iter().filter(|other| (other.cpu, other.when) == (txn.cpu, txn.when));
        if !self.enclave.set.contains(txn.cpu) {
            Some(Refusal::Foreign)
        } else if txn.slice.is_some_and(|slice| !SLICE_RANGE.contains(&slice)) {
            Some(Refusal::Slice)
        } else if staged(self.enclave, txn.cpu, txn.when) + ahead.count() >= STAGE_DEPTH {
            Some(Refusal::Full)
        } else if self.plan.engine_class().is_none()
            || earlier.iter().any(|other| other.ticket == txn.ticket)
        {
            Some(Refusal::Stale)
        } else if grouped {
            inbox::refusal(
                self.enclave.shared.kernel.validate(self.enclave.index, self.encode(txn)),
            )
        } else {
            None
        }
    }

    /// Stages every transaction of a group, or refuses every one.
    pub fn submit(&mut self, group: &[Txn], mut refuse: impl FnMut(&Txn, Refusal)) {
        let judged = |index: usize| {
            Some((index, self.judge(&group[index], &group[..index], group.len() > 1)?))
        };
        if let Some((culprit, refusal)) = (0..group.len()).find_map(judged) {
            for (index, txn) in group.iter().enumerate() {
                refuse(txn, if index == culprit { refusal } else { Refusal::Group });
            }
            return;
        }
        let kernel = &self.enclave.shared.kernel;
        for txn in group {
            let head = head(self.enclave, txn.cpu, txn.when);
            let position = head.load(SeqCst);
            let slot =
                offset_of!(tt_stage, txns) + position as usize % STAGE_DEPTH * size_of::<tt_txn>();
            kernel.mailboxes.write_at(
                txn.cpu.0 as usize,
                stage_offset(txn.when) + slot,
                &self.encode(txn),
            );
            // We store and then read the idle flag; the CPU sets the flag and then reads the head.
            head.store(position.wrapping_add(1), SeqCst);
            if txn.when == When::Now || kernel.is_idle(txn.cpu) {
                self.kicks.get_or_insert_default().insert(txn.cpu);
            }
        }
    }
}
