//! The shape program: its counters, its pacer and the maps that hold the rates.

use std::collections::HashMap;
use std::io;
use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use libbpf_rs::skel::{OpenSkel, SkelBuilder};
use libbpf_rs::{Link, MapCore, MapFlags, libbpf_sys};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use self::skeleton::{ShapeSkel, ShapeSkelBuilder};
use crate::abi::*;
use trimtab_machinery::bpf::{self, Pins, Records};
use trimtab_machinery::mapped::Mapped;
use trimtab_machinery::{Doing, Result, hooks};
use trimtab_policy::Span;

#[allow(missing_docs, clippy::all, clippy::undocumented_unsafe_blocks)]
mod skeleton {
    include!(concat!(env!("OUT_DIR"), "/shape_skel.rs"));
}

/// Without it, a socket's packets count for the cgroup that made the socket.
const SEND_HOOK: &str = "trimtab_send";

/// A resource's key, and a cgroup's id.
pub type Key = (u64, u64);

pub struct Kernel {
    disk_hooks: Vec<Link>,
    network_hooks: Vec<Link>,
    _pins: Pins,
    skel: bpf::Loaded<ShapeSkel<'static>>,
    reports: Records<tt_traffic>,
    flows: Mapped<tt_flow>,
    pub tails: Mapped<tt_tail>,
    vacant: Vec<u32>,
    /// By slot.
    keys: HashMap<u32, Vec<Key>>,
    pub knows_senders: bool,
}

fn load_with(hooks: &[&str]) -> libbpf_rs::Result<bpf::Loaded<ShapeSkel<'static>>> {
    let mut open = ShapeSkelBuilder::default().open(bpf::storage())?;
    open.progs.trimtab_send.set_autoload(hooks.contains(&SEND_HOOK));
    open.load().map(Into::into)
}

impl Kernel {
    pub fn load() -> Result<Self> {
        Self::try_load().doing("load the shape program")
    }

    fn try_load() -> anyhow::Result<Self> {
        let (mut skel, missing) = hooks::with_those_present(&[SEND_HOOK], load_with)?;
        let maps = &mut skel.maps;
        Ok(Self {
            disk_hooks: Vec::new(),
            network_hooks: Vec::new(),
            reports: Records::new(&maps.shape_reports)?,
            flows: Mapped::new(&maps.shape_flows)?,
            tails: Mapped::new(&maps.shape_tails)?,
            _pins: Pins::new(
                "shape",
                [&mut maps.shape_flows, &mut maps.shape_slots, &mut maps.shape_tails],
            ),
            vacant: (0..TT_FLOW_SLOTS).rev().collect(),
            keys: HashMap::new(),
            knows_senders: missing.is_empty(),
            skel,
        })
    }

    /// The hooks cost every request or packet of the host a lookup, so they are there only while needed.
    pub fn watch(&mut self, disks: bool, networks: bool) -> Result<()> {
        let programs = &self.skel.progs;
        if disks == self.disk_hooks.is_empty() {
            let hooks = [&programs.trimtab_bio, &programs.trimtab_tag, &programs.trimtab_request];
            let links = hooks.iter().filter(|_| disks).map(|hook| hook.attach());
            self.disk_hooks = links.collect::<libbpf_rs::Result<_>>().doing("watch the disks")?;
        }
        if networks == self.network_hooks.is_empty() {
            self.network_hooks.clear();
            if networks {
                self.network_hooks.push(programs.trimtab_receive.attach().doing("watch packets")?);
                self.network_hooks.extend(
                    self.knows_senders.then(|| programs.trimtab_send.attach().ok()).flatten(),
                );
                self.knows_senders = self.network_hooks.len() > 1;
            }
        }
        Ok(())
    }

    /// Runs the pacer on an interface for as long as the links are open. It goes before other programs,
    /// and leaves the packet's fate to them.
    pub fn pace(&self, interface: u32, inbound: bool) -> io::Result<Vec<OwnedFd>> {
        let options = libbpf_sys::bpf_link_create_opts {
            sz: size_of::<libbpf_sys::bpf_link_create_opts>() as _,
            flags: libbpf_sys::BPF_F_BEFORE,
            ..Default::default()
        };
        let programs = [
            (self.skel.progs.trimtab_pace.as_fd(), libbpf_sys::BPF_TCX_EGRESS),
            (self.skel.progs.trimtab_decrypted.as_fd(), libbpf_sys::BPF_TCX_INGRESS),
        ];
        let attach = |(program, kind): (BorrowedFd<'_>, _)| {
            // SAFETY: the options are valid for the length of the call.
            match unsafe {
                libbpf_sys::bpf_link_create(
                    program.as_raw_fd(),
                    interface as i32,
                    kind,
                    &raw const options,
                )
            } {
                errno @ ..0 => Err(io::Error::from_raw_os_error(-errno)),
                // SAFETY: the descriptor is new, and nobody else's.
                link => Ok(unsafe { OwnedFd::from_raw_fd(link) }),
            }
        };
        programs.into_iter().take(1 + usize::from(inbound)).map(attach).collect()
    }

    /// The config's limits leave a slot for every flow and resource.
    pub fn take_slot(&mut self, goal: Option<Span>) -> u32 {
        let slot = self.vacant.pop().expect("a slot");
        self.flows.write_at(
            slot as usize,
            offset_of!(tt_flow, goal_ns),
            &goal.unwrap_or_default().0,
        );
        slot
    }

    pub fn free_slot(&mut self, slot: u32) {
        self.bind(slot, 0, Vec::new());
        self.flows.write_at(slot as usize, 0, &tt_flow::new_zeroed());
        self.tails.write_at(slot as usize, 0, &tt_tail::new_zeroed());
        self.vacant.push(slot);
    }

    /// Sends the traffic of exactly these keys to a slot. Says whether the map had room.
    pub fn bind(&mut self, slot: u32, resource: u64, mut keys: Vec<Key>) -> bool {
        let (map, old) = (&self.skel.maps.shape_slots, self.keys.remove(&slot).unwrap_or_default());
        let (spell, wanted) = (
            |(resource, cgroup): &Key| tt_flow_key { resource: *resource, cgroup: *cgroup },
            keys.len(),
        );
        keys.sort_unstable();
        for key in old.iter().filter(|key| keys.binary_search(key).is_err()) {
            let _ = map.delete(spell(key).as_bytes());
        }
        let first = keys.first().map_or(0, |key| key.1);
        self.flows.write_at(slot as usize, offset_of!(tt_flow, cgroup), &[first, resource]);
        keys.retain(|key| {
            old.binary_search(key).is_ok()
                || map.update(spell(key).as_bytes(), slot.as_bytes(), MapFlags::ANY).is_ok()
        });
        self.keys.entry(slot).insert_entry(keys).get().len() == wanted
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

    /// See `shape_cgroups` in `bpf/shape/flows.h`.
    pub fn take_tallies(&self) -> HashMap<Key, tt_traffic> {
        let map = &self.skel.maps.shape_cgroups;
        let keys: Vec<Vec<u8>> = map.keys().take(map.max_entries() as usize).collect();
        let take = |bytes: &Vec<u8>| {
            let (key, value) =
                (tt_flow_key::read_from_bytes(bytes).ok()?, map.lookup_and_delete(bytes).ok()??);
            Some(((key.resource, key.cgroup), tt_traffic::read_from_bytes(&value).ok()?))
        };
        keys.iter().filter_map(take).collect()
    }
}
