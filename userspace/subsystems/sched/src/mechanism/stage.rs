//! Stages transactions on their CPUs.

use std::mem::offset_of;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use trimtab_policy::sched::{Plan, Refusal, STAGE_DEPTH, Txn, When, wire};
use trimtab_policy::{CpuId, CpuSet};

use super::enclave::Enclave;
use crate::abi::*;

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

    /// Stages every transaction of a group, or refuses every one.
    pub fn submit(&mut self, group: &[Txn], mut refuse: impl FnMut(&Txn, Refusal)) {
        let (enclave, kernel) = (self.enclave, &self.enclave.shared.kernel);
        let validate = |txn: &Txn| {
            wire::refusal(kernel.validate(enclave.index, wire::encode_txn(txn, self.epoch)))
        };
        let waiting = |txn: &Txn| staged(enclave, txn.cpu, txn.when);
        if let Some((culprit, refusal)) =
            wire::judge(group, (self.plan, &enclave.set), waiting, validate)
        {
            for (index, txn) in group.iter().enumerate() {
                refuse(txn, if index == culprit { refusal } else { Refusal::Group });
            }
            return;
        }
        for txn in group {
            let head = head(self.enclave, txn.cpu, txn.when);
            let position = head.load(SeqCst);
            let slot =
                offset_of!(tt_stage, txns) + position as usize % STAGE_DEPTH * size_of::<tt_txn>();
            kernel.mailboxes.write_at(
                txn.cpu.0 as usize,
                stage_offset(txn.when) + slot,
                &wire::encode_txn(txn, self.epoch),
            );
            // We store and then read the idle flag; the CPU sets the flag and then reads the head.
            head.store(position.wrapping_add(1), SeqCst);
            if txn.when == When::Now || kernel.is_idle(txn.cpu) {
                self.kicks.get_or_insert_default().insert(txn.cpu);
            }
        }
    }
}
