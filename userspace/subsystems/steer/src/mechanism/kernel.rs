//! The steer program, and its maps.

use std::fs::File;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, BorrowedFd};

use libbpf_rs::skel::{OpenSkel, SkelBuilder};
use libbpf_rs::{Link, MapCore, MapFlags};
use trimtab_machinery::bpf::{self, Pins};
use trimtab_machinery::mapped::Mapped;
use trimtab_machinery::{Doing, Result};
use zerocopy::IntoBytes;

use self::skeleton::{SteerSkel, SteerSkelBuilder};
use crate::abi::*;

#[allow(missing_docs, clippy::all, clippy::undocumented_unsafe_blocks)]
mod skeleton {
    include!(concat!(env!("OUT_DIR"), "/steer_skel.rs"));
}

pub struct Kernel {
    _links: Vec<Link>,
    _pins: Pins,
    skel: bpf::Loaded<SteerSkel<'static>>,
    pub services: Mapped<tt_service>,
    pub backends: Mapped<tt_backend>,
    pub listeners: Mapped<tt_listener>,
    pub changes: Mapped<u64>,
}

fn key(address: SocketAddr) -> tt_address {
    let ip = match address.ip() {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    };
    tt_address { bytes: ip.octets(), port: address.port().into() }
}

impl Kernel {
    /// When observing, it only counts.
    pub fn load(observe: bool) -> Result<Self> {
        Self::try_load(observe).doing("load the steer program")
    }

    fn try_load(observe: bool) -> anyhow::Result<Self> {
        let mut skel = SteerSkelBuilder::default().open(bpf::storage())?.load()?;
        let mut links = vec![skel.progs.trimtab_state.attach()?];
        if !observe {
            let namespace = File::open("/proc/self/ns/net")?;
            links.push(skel.progs.trimtab_steer.attach_netns(namespace.as_raw_fd())?);
        }
        let maps = &mut skel.maps;
        Ok(Self {
            _links: links,
            services: Mapped::new(&maps.steer_services)?,
            backends: Mapped::new(&maps.steer_backends)?,
            listeners: Mapped::new(&maps.steer_listeners)?,
            changes: Mapped::new(&maps.steer_changes)?,
            _pins: Pins::new(
                "steer",
                [
                    &mut maps.steer_ports,
                    &mut maps.steer_services,
                    &mut maps.steer_backends,
                    &mut maps.steer_listeners,
                ],
            ),
            skel: skel.into(),
        })
    }

    /// Has connections to an address go to the service in a slot.
    pub fn route(&self, address: SocketAddr, slot: u32) -> Result<()> {
        let map = &self.skel.maps.steer_ports;
        map.update(key(address).as_bytes(), slot.as_bytes(), MapFlags::ANY).doing("enter a port")
    }

    pub fn unroute(&self, address: SocketAddr) {
        // It fails only if the address is not there.
        let _ = self.skel.maps.steer_ports.delete(key(address).as_bytes());
    }

    /// Puts a listening socket in a slot, and has its connections counted there under a new id.
    pub fn enter(&self, slot: u32, id: u64, socket: BorrowedFd<'_>) -> libbpf_rs::Result<()> {
        let (maps, fd) = (&self.skel.maps, socket.as_raw_fd());
        self.listeners.write_at(slot as usize, 0, &tt_listener { id, opened: 0, closed: 0 });
        let origin = tt_origin { id, listener: slot, counted: 0 };
        maps.steer_origins.update(fd.as_bytes(), origin.as_bytes(), MapFlags::ANY)?;
        maps.steer_sockets.update(slot.as_bytes(), (fd as u64).as_bytes(), MapFlags::ANY)
    }

    pub fn remove(&self, slot: u32) {
        // The kernel has done so itself for a socket that was closed.
        let _ = self.skel.maps.steer_sockets.delete(slot.as_bytes());
    }
}
