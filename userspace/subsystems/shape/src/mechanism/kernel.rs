//! The shape program: its counters, its pacer and the maps that hold the rates.

use std::io;
use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use libbpf_rs::skel::{OpenSkel, SkelBuilder};
use libbpf_rs::{Link, MapCore, MapFlags, libbpf_sys};
use zerocopy::{FromZeros, IntoBytes};

use self::skeleton::{ShapeSkel, ShapeSkelBuilder};
use crate::abi::*;
use trimtab_machinery::bpf::{self, Pins, Records};
use trimtab_machinery::mapped::Mapped;
use trimtab_machinery::{Doing, Result};

#[allow(missing_docs, clippy::all, clippy::undocumented_unsafe_blocks)]
mod skeleton {
    include!(concat!(env!("OUT_DIR"), "/shape_skel.rs"));
}

pub struct Kernel {
    disk_hooks: Vec<Link>,
    _pins: Pins,
    skel: ShapeSkel<'static>,
    reports: Records<tt_traffic>,
    flows: Mapped<tt_flow>,
    vacant: Vec<u32>,
}

impl Kernel {
    pub fn load() -> Result<Self> {
        Self::try_load().doing("load the shape program")
    }

    fn try_load() -> anyhow::Result<Self> {
        let mut skel = ShapeSkelBuilder::default().open(bpf::storage())?.load()?;
        let maps = &mut skel.maps;
        Ok(Self {
            disk_hooks: Vec::new(),
            reports: Records::new(&maps.shape_reports)?,
            flows: Mapped::new(&maps.shape_flows)?,
            _pins: Pins::new("shape", [&mut maps.shape_flows, &mut maps.shape_slots]),
            vacant: (0..TT_FLOW_SLOTS).rev().collect(),
            skel,
        })
    }

    /// The hooks cost every request on every disk a lookup, so they are there only while needed.
    pub fn watch_disks(&mut self, wanted: bool) -> Result<()> {
        if wanted == self.disk_hooks.is_empty() {
            let programs = &self.skel.progs;
            let hooks = [&programs.trimtab_bio, &programs.trimtab_tag, &programs.trimtab_request];
            let links = hooks.iter().filter(|_| wanted).map(|hook| hook.attach());
            self.disk_hooks = links.collect::<libbpf_rs::Result<_>>().doing("watch the disks")?;
        }
        Ok(())
    }

    /// Runs the pacer on an interface for as long as the link is open. It goes before other programs,
    /// and leaves the packet's fate to them.
    pub fn pace(&self, interface: u32) -> io::Result<OwnedFd> {
        let options = libbpf_sys::bpf_link_create_opts {
            sz: size_of::<libbpf_sys::bpf_link_create_opts>() as _,
            flags: libbpf_sys::BPF_F_BEFORE,
            ..Default::default()
        };
        let (program, kind) =
            (self.skel.progs.trimtab_pace.as_fd().as_raw_fd(), libbpf_sys::BPF_TCX_EGRESS);
        // SAFETY: the options are valid for the length of the call.
        match unsafe {
            libbpf_sys::bpf_link_create(program, interface as i32, kind, &raw const options)
        } {
            errno @ ..0 => Err(io::Error::from_raw_os_error(-errno)),
            // SAFETY: the descriptor is new, and nobody else's.
            link => Ok(unsafe { OwnedFd::from_raw_fd(link) }),
        }
    }

    /// The config's limits leave a slot for every flow and resource.
    pub fn take_slot(&mut self) -> u32 {
        self.vacant.pop().expect("a slot")
    }

    pub fn free_slot(&mut self, slot: u32) {
        self.bind(slot, 0, 0);
        self.flows.write_at(slot as usize, 0, &tt_flow::new_zeroed());
        self.vacant.push(slot);
    }

    /// Sends a cgroup's traffic on a resource to a slot. With the resource 0, it gets none.
    pub fn bind(&self, slot: u32, resource: u64, cgroup: u64) {
        let (map, old) = (&self.skel.maps.shape_slots, self.flows.read(slot as usize));
        if (old.resource, old.cgroup) == (resource, cgroup) {
            return;
        }
        let _ = map.delete(tt_flow_key { resource: old.resource, cgroup: old.cgroup }.as_bytes());
        self.flows.write_at(slot as usize, offset_of!(tt_flow, cgroup), &[cgroup, resource]);
        if resource != 0 {
            // The map is allocated ahead, and larger than the number of slots.
            let _ = map.update(
                tt_flow_key { resource, cgroup }.as_bytes(),
                slot.as_bytes(),
                MapFlags::ANY,
            );
        }
    }

    /// Operations and bytes a second, with 0 for no limit. On a disk this is only for show.
    pub fn set_rates(&self, slot: u32, rates: [u64; 2]) {
        self.flows.write_at(slot as usize, offset_of!(tt_flow, ops_per_second), &rates);
    }

    pub fn take_reports(&self) -> Vec<tt_traffic> {
        if let Err(error) = bpf::call(&self.skel.progs.trimtab_traffic, 0u64) {
            tracing::debug!("shape: cannot read the flows: {error}");
        }
        self.reports.take()
    }
}
