//! The warm programs, and their maps.

use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use libbpf_rs::skel::{OpenSkel, SkelBuilder};
use libbpf_rs::{Link, MapCore, MapFlags};
use trimtab_machinery::bpf::{self, Pins, Records};
use trimtab_machinery::cgroups::Cgroup;
use trimtab_machinery::mapped::Mapped;
use trimtab_machinery::{Doing, Result};
use trimtab_policy::Time;
use zerocopy::{FromZeros, IntoBytes};

use self::skeleton::{WarmSkel, WarmSkelBuilder};
use crate::abi::*;

#[allow(missing_docs, clippy::all, clippy::undocumented_unsafe_blocks)]
mod skeleton {
    include!(concat!(env!("OUT_DIR"), "/warm_skel.rs"));
}

pub struct Kernel {
    _pins: Pins,
    pub calls: Records<tt_call>,
    pub targets: Mapped<tt_target>,
    skel: bpf::Loaded<WarmSkel<'static>>,
}

impl Kernel {
    pub fn load() -> Result<Self> {
        Self::try_load().doing("load the warm programs")
    }

    fn try_load() -> anyhow::Result<Self> {
        let mut skel = WarmSkelBuilder::default().open(bpf::storage())?.load()?;
        let maps = &mut skel.maps;
        Ok(Self {
            calls: Records::new(&maps.warm_calls)?,
            targets: Mapped::new(&maps.warm_targets)?,
            _pins: Pins::new("warm", [&mut maps.warm_targets, &mut maps.warm_windows]),
            skel: skel.into(),
        })
    }

    /// Readable when there are calls.
    pub fn doorbell(&self) -> BorrowedFd<'_> {
        self.skel.maps.warm_calls.as_fd()
    }

    /// Follows a cgroup's sockets in a slot, for as long as the links last.
    pub fn attach(&self, cgroup: &Cgroup, slot: u32) -> anyhow::Result<[Link; 2]> {
        let (folder, programs) = (cgroup.open()?, &self.skel.progs);
        self.targets.write_at(
            slot as usize,
            0,
            &tt_target { id: cgroup.id, ..FromZeros::new_zeroed() },
        );
        let links = [
            programs.trimtab_call.attach_cgroup(folder.as_raw_fd())?,
            programs.trimtab_window.attach_cgroup(folder.as_raw_fd())?,
        ];
        let slots = &self.skel.maps.warm_slots;
        slots.update(cgroup.id.as_bytes(), (slot + 1).as_bytes(), MapFlags::EXIST)?;
        Ok(links)
    }

    pub fn vacate(&self, slot: u32) {
        self.targets.write_at(slot as usize, 0, &tt_target::new_zeroed());
    }

    pub fn expect(&self, slot: u32, until: Time) {
        self.targets.write_at(slot as usize, offset_of!(tt_target, expect_ns), &until.0);
    }
}
