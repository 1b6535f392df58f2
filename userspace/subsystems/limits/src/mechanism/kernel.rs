//! The limits program: its reports, and the maps in which it knows the members.

use std::mem::offset_of;
use std::os::fd::AsFd;

use libbpf_rs::skel::{OpenSkel, SkelBuilder};
use libbpf_rs::{Link, MapCore, MapFlags};
use zerocopy::{FromZeros, IntoBytes};

use self::skeleton::{LimitsSkel, LimitsSkelBuilder};
use crate::abi::*;
use trimtab_machinery::bpf::{self, Pins, Records};
use trimtab_machinery::feed::{Feed, Partner, Side};
use trimtab_machinery::mapped::Mapped;
use trimtab_machinery::{Doing, Result};

#[allow(missing_docs, clippy::all, clippy::undocumented_unsafe_blocks)]
mod skeleton {
    include!(concat!(env!("OUT_DIR"), "/limits_skel.rs"));
}

const SAMPLED_AT_ONCE: u32 = 400;

pub struct Kernel {
    _links: Vec<Link>,
    _pins: Pins,
    _feed: Feed,
    reports: Records<tt_report>,
    grants: Mapped<tt_grant>,
    skel: LimitsSkel<'static>,
    vacant: Vec<u32>,
    slots: u32,
    sampled: u32,
    pub dropped: u64,
}

impl Kernel {
    pub fn load() -> Result<Self> {
        Self::try_load().doing("load the limits program")
    }

    fn try_load() -> anyhow::Result<Self> {
        let mut skel = LimitsSkelBuilder::default().open(bpf::storage())?;
        let constants = skel.maps.rodata_data.as_deref_mut().expect("the program has constants");
        constants.page_shift = rustix::param::page_size().ilog2();
        let mut skel = skel.load()?;
        let programs = &skel.progs;
        let hooks = [
            &programs.trimtab_period,
            &programs.trimtab_throttle,
            &programs.trimtab_refill,
            &programs.trimtab_charge,
            &programs.trimtab_victim,
        ];
        let links = hooks.iter().map(|hook| hook.attach()).collect::<libbpf_rs::Result<_>>()?;

        let maps = &mut skel.maps;
        let reports = Records::new(&maps.limits_reports)?;
        let shared = [&maps.limits_members, &maps.limits_reports];
        Ok(Self {
            _links: links,
            _feed: Feed::join(Partner::Limits, Side::Partner, &shared)?,
            grants: Mapped::new(&maps.limits_grants)?,
            _pins: Pins::new("limits", [&mut maps.limits_grants]),
            reports,
            skel,
            vacant: Vec::new(),
            slots: 0,
            sampled: 0,
            dropped: 0,
        })
    }

    pub fn doorbell(&self) -> impl AsFd {
        self.skel.maps.limits_reports.as_fd()
    }

    /// Has BPF report on a cgroup, and returns its slot. `None` if there is no room.
    pub fn watch(&mut self, id: u64) -> Option<u32> {
        let state = tt_member::new_zeroed();
        self.skel
            .maps
            .limits_members
            .update(id.as_bytes(), state.as_bytes(), MapFlags::ANY)
            .ok()?;
        let slot = self.vacant.pop().unwrap_or(self.slots);
        self.slots = self.slots.max(slot + 1);
        self.grants.write_at(slot as usize, offset_of!(tt_grant, id), &id);
        Some(slot)
    }

    pub fn unwatch(&mut self, id: u64, slot: u32) {
        let _ = self.skel.maps.limits_members.delete(id.as_bytes());
        self.grants.write_at(slot as usize, 0, &tt_grant::new_zeroed());
        self.vacant.push(slot);
    }

    pub fn publish(&self, slot: u32, grant: &tt_grant) {
        self.grants.write_at(slot as usize, 0, grant);
    }

    /// Has BPF look at the next few members, which is all of them unless there are hundreds.
    pub fn sample_next(&mut self) {
        let first = if self.sampled < self.slots { self.sampled } else { 0 };
        self.sampled = self.slots.min(first + SAMPLED_AT_ONCE);
        self.sample(first, self.sampled - first);
    }

    pub fn sample(&mut self, first: u32, count: u32) {
        match bpf::call(&self.skel.progs.trimtab_sample, tt_sample_args { first, count }) {
            Ok(dropped) => self.dropped = dropped.into(),
            Err(error) => tracing::debug!("limits: cannot sample: {error}"),
        }
    }

    pub fn take_reports(&self) -> Vec<tt_report> {
        self.reports.take_at_most(TT_REPORT_RING_BYTES as usize / size_of::<tt_report>())
    }
}
