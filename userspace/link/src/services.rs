//! What a host offers a card over their streams, and how the card says that it fares.
//!
//! Notes are JSON. A side passes over one that it does not understand, which is a later release's.

use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;

use rustix::net::{AddressFamily, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};
use trimtab_policy::Span;

use crate::window::Streams;

/// The card's part in a service.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Offer {
    /// It listens on a Unix socket of this name, for mounts of a folder.
    Export(String),
    /// It listens on this address, for connections that the host passes on.
    Outbound(SocketAddr),
    /// It joins each stream from the host to its server at this address.
    Server(SocketAddr),
    /// It takes gRPC calls on this address, and each stream from the host is a worker for them. A
    /// method is short if it takes at most this much CPU time.
    Calls(SocketAddr, Span),
}

/// How the card's part is doing.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum State {
    /// It works.
    Ready,
    /// Nothing listens at the server's address.
    Absent,
    /// The server has stopped accepting.
    Stalled,
    /// Why it cannot work.
    Failed(String),
}

/// Each has the number that the host has given to a service.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Note {
    /// From the host.
    Offer(u64, Offer),
    /// Likewise.
    Withdraw(u64),
    /// From the card, whenever it changes.
    State(u64, State),
}

impl Note {
    /// `None` if it is not understood.
    pub fn read(bytes: &[u8]) -> Option<Self> {
        serde_json::from_slice(bytes).ok()
    }

    /// Sends it to the other side.
    pub fn send(&self, streams: &Streams) {
        streams.note(&serde_json::to_vec(self).expect("plain data"));
    }
}

/// Begins a TCP connection, and does not wait for it.
pub fn dial(address: SocketAddr) -> io::Result<OwnedFd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(family, SocketType::STREAM, flags, None)?;
    match rustix::net::connect(&socket, &address) {
        Ok(()) | Err(rustix::io::Errno::INPROGRESS) => Ok(socket),
        Err(error) => Err(error.into()),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_note_reads_back_and_a_damaged_one_is_passed_over_or_is_still_a_note(
            id: u64, text: String, address: std::net::SocketAddrV4, micros: u32, at: prop::sample::Index, byte: u8,
        ) {
            for note in [
                Note::Offer(id, Offer::Export(text.clone())),
                Note::Offer(id, Offer::Calls(address.into(), Span::micros(micros.into()))),
                Note::State(id, State::Failed(text.clone())),
            ] {
                let mut bytes = serde_json::to_vec(&note).unwrap();
                prop_assert_eq!(Note::read(&bytes), Some(note));
                prop_assert_eq!(Note::read(&bytes[..at.index(bytes.len())]), None);
                *at.get_mut(&mut bytes) = byte;
                if let Some(other) = Note::read(&bytes) {
                    prop_assert_eq!(Note::read(&serde_json::to_vec(&other).unwrap()), Some(other));
                }
            }
        }
    }
}
