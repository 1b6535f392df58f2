//! The limits program: its reports, and the maps in which it knows the members.

use std::ffi::OsStr;
use std::mem::offset_of;
use std::os::fd::{AsFd, OwnedFd};

use libbpf_rs::skel::{OpenSkel, Skel, SkelBuilder};
use libbpf_rs::{Link, MapCore, MapFlags};
use zerocopy::{FromZeros, IntoBytes};

use self::skeleton::{LimitsSkel, LimitsSkelBuilder};
use crate::abi::*;
use trimtab_machinery::bpf::{self, Pins, Records};
use trimtab_machinery::feed::{Feed, Partner, Side};
use trimtab_machinery::mapped::Mapped;
use trimtab_machinery::{Doing, Result, hooks};

#[allow(missing_docs, clippy::all, clippy::undocumented_unsafe_blocks)]
mod skeleton {
    include!(concat!(env!("OUT_DIR"), "/limits_skel.rs"));
}

const SAMPLED_AT_ONCE: u32 = 400;

pub const PERIOD_HOOK: &str = "trimtab_period";
pub const CHARGE_HOOK: &str = "trimtab_charge";
/// Each program, what it hooks, and what it costs to be without that.
const HOOKS: [[&str; 3]; 7] = [
    [PERIOD_HOOK, "sched_cfs_period_timer", "CPU use is read from cpu.stat"],
    ["trimtab_throttle", "throttle_cfs_rq", "throttling is noticed only at the end of a period"],
    [
        "trimtab_refill",
        "__refill_cfs_bandwidth_runtime",
        "what a write of cpu.max gives away is not paid back",
    ],
    [
        CHARGE_HOOK,
        "page_counter_try_charge",
        "a member that grows fast may stall before its limit is raised",
    ],
    ["trimtab_victim", "mark_victim", "OOM kills are not counted"],
    [
        "trimtab_exec",
        "sched_prepare_exec",
        "a program that starts in a member sees its present limits",
    ],
    [
        "trimtab_arrival",
        "cgroup_attach_task",
        "a program may read its limits before they are raised for it",
    ],
];

fn load_with(hooks: &[&str]) -> libbpf_rs::Result<(bpf::Loaded<LimitsSkel<'static>>, Vec<Link>)> {
    let mut skel = LimitsSkelBuilder::default().open(bpf::storage())?;
    let constants = skel.maps.rodata_data.as_deref_mut().expect("the program has constants");
    constants.page_shift = rustix::param::page_size().ilog2();
    let is_in = |name: &OsStr, hooks: &[&str]| hooks.iter().any(|hook| name == *hook);
    for mut program in skel.open_object_mut().progs_mut() {
        program.set_autoload(is_in(program.name(), hooks) || program.name() == "trimtab_sample");
    }
    let skel = skel.load()?;
    let programs = skel.object().progs_mut().filter(|program| is_in(program.name(), hooks));
    let links = programs.map(|program| program.attach()).collect::<libbpf_rs::Result<_>>()?;
    Ok((skel.into(), links))
}

pub struct Kernel {
    _links: Vec<Link>,
    _pins: Pins,
    _feed: Feed,
    reports: Records<tt_report>,
    grants: Mapped<tt_grant>,
    skel: bpf::Loaded<LimitsSkel<'static>>,
    vacant: Vec<u32>,
    slots: u32,
    sampled: u32,
    missing: Vec<&'static str>,
    pub dropped: u64,
}

impl Kernel {
    pub fn load() -> Result<Self> {
        Self::try_load().doing("load the limits program")
    }

    fn try_load() -> anyhow::Result<Self> {
        let ((mut skel, links), missing) =
            hooks::with_those_present(&HOOKS.map(|[hook, ..]| hook), load_with)?;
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
            missing,
            dropped: 0,
        })
    }

    pub fn lacks(&self, hook: &str) -> bool {
        self.missing.contains(&hook)
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let missing = HOOKS.iter().filter(|[hook, ..]| self.lacks(hook));
        missing
            .map(|[_, target, cost]| format!("this kernel's {target} cannot be hooked, so {cost}"))
    }

    pub fn doorbell(&self) -> impl AsFd {
        self.skel.maps.limits_reports.as_fd()
    }

    /// The ring that has a record for each start that is urgent, and its doorbell.
    pub fn alarms(&self) -> anyhow::Result<(Records<u64>, OwnedFd)> {
        let ring = &self.skel.maps.limits_starts;
        Ok((Records::new(ring)?, ring.as_fd().try_clone_to_owned()?))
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
