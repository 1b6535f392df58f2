//! The limits program: its reports, and the maps in which it knows the members.

use std::mem::offset_of;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};

use libbpf_rs::skel::{OpenSkel, SkelBuilder};
use libbpf_rs::{Link, MapCore, MapFlags, RingBuffer, RingBufferBuilder};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use self::skeleton::{LimitsSkel, LimitsSkelBuilder};
use crate::abi::*;
use crate::bpf::{self, Pins};
use crate::feed::{Feed, Partner, Side};
use crate::mapped::Mapped;
use crate::{Doing, Result, lock};

#[allow(missing_docs, clippy::all, clippy::undocumented_unsafe_blocks)]
mod skeleton {
    include!(concat!(env!("OUT_DIR"), "/limits_skel.rs"));
}

const SAMPLED_AT_ONCE: u32 = 400;

#[derive(Default)]
pub struct Reports {
    pub members: Vec<tt_report>,
    /// The ids of new cgroups with their paths, or `None` for one that was too long.
    pub made: Vec<(u64, Option<String>)>,
}

pub struct Kernel {
    _links: Vec<Link>,
    _pins: Pins,
    _feed: Feed,
    ring: RingBuffer<'static>,
    reports: Arc<Mutex<Reports>>,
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
            &programs.trimtab_made,
            &programs.trimtab_removed,
        ];
        let links = hooks.iter().map(|hook| hook.attach()).collect::<libbpf_rs::Result<_>>()?;

        let reports = Arc::<Mutex<Reports>>::default();
        let (inbox, maps) = (Arc::clone(&reports), &mut skel.maps);
        let mut ring = RingBufferBuilder::new();
        ring.add(&maps.limits_reports, move |bytes: &[u8]| {
            match tt_report::read_from_prefix(bytes) {
                Ok((report, path)) if report.kind == TT_REPORT_MADE => {
                    let text = bpf::c_text(path);
                    lock(&inbox)
                        .made
                        .push((report.id, (text.len() + 1 < path.len()).then_some(text)));
                }
                Ok((report, _)) => lock(&inbox).members.push(report),
                Err(_) => {}
            }
            0
        })?;
        let ring = ring.build()?;
        let shared = [&maps.limits_members, &maps.limits_reports];
        Ok(Self {
            _links: links,
            _feed: Feed::join(Partner::Limits, Side::Partner, &shared)?,
            grants: Mapped::new(&maps.limits_grants)?,
            _pins: Pins::new("limits", [&mut maps.limits_grants]),
            ring,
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

    pub fn take_reports(&self) -> Reports {
        self.ring.consume_raw_n(TT_REPORT_RING_BYTES as usize / size_of::<tt_report>());
        std::mem::take(&mut lock(&self.reports))
    }
}
