//! The memtier program: DAMON's samples, and the map of accepted decisions.

use std::mem::offset_of;

use libbpf_rs::Link;
use libbpf_rs::skel::{OpenSkel, SkelBuilder};
use zerocopy::FromZeros;

use self::skeleton::{MemtierSkel, MemtierSkelBuilder};
use crate::abi::*;
use trimtab_machinery::bpf::{self, Pins, Records};
use trimtab_machinery::mapped::Mapped;
use trimtab_machinery::{Doing, Result};

#[allow(missing_docs, clippy::all, clippy::undocumented_unsafe_blocks)]
mod skeleton {
    include!(concat!(env!("OUT_DIR"), "/memtier_skel.rs"));
}

pub struct Kernel {
    _link: Link,
    _pins: Pins,
    _skel: bpf::Loaded<MemtierSkel<'static>>,
    samples: Records<tt_sample>,
    round: Mapped<tt_round>,
    plans: Mapped<tt_segment>,
    vacant: Vec<usize>,
}

impl Kernel {
    pub fn load() -> Result<Self> {
        Self::try_load().doing("load the memtier program")
    }

    fn try_load() -> anyhow::Result<Self> {
        let mut skel = MemtierSkelBuilder::default().open(bpf::storage())?.load()?;
        Ok(Self {
            samples: Records::new(&skel.maps.memtier_samples)?,
            round: Mapped::new(&skel.maps.memtier_round)?,
            plans: Mapped::new(&skel.maps.memtier_plans)?,
            vacant: (0..TT_MAX_SEGMENTS as usize).rev().collect(),
            _link: skel.progs.trimtab_access.attach()?,
            _pins: Pins::new("memtier", [&mut skel.maps.memtier_plans]),
            _skel: skel.into(),
        })
    }

    /// From now on, the samples of this kdamond's first targets are exported.
    pub fn listen_to(&self, kdamond: u32, targets: usize) {
        self.round.write_at(0, offset_of!(tt_round, kdamond), &[kdamond, targets as u32]);
    }

    pub fn take_samples(&self) -> Vec<tt_sample> {
        self.samples.take()
    }

    pub fn dropped(&self) -> u64 {
        self.round.read(0).dropped
    }

    pub fn take_slot(&mut self) -> Option<usize> {
        self.vacant.pop()
    }

    pub fn free_slot(&mut self, slot: usize) {
        self.publish(slot, &tt_segment::new_zeroed());
        self.vacant.push(slot);
    }

    pub fn publish(&self, slot: usize, plan: &tt_segment) {
        self.plans.write_at(slot, 0, plan);
    }
}
