//! Listening sockets of the daemon's own that stand for servers on cards, for `steer` to choose among.

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Mutex;

use crate::lock;

/// One of them.
#[derive(Debug, Clone)]
pub struct StandIn {
    /// The name of the service whose connections it takes.
    pub service: String,
    /// That of its card.
    pub card: String,
    /// It may have been closed, and then its inode differs.
    pub fd: i32,
    /// The socket's.
    pub inode: u64,
    /// The server has stopped accepting.
    pub stalled: bool,
}

struct Board {
    all: BTreeMap<u64, StandIn>,
    changes: u64,
    steered: Vec<String>,
}

static BOARD: Mutex<Board> =
    Mutex::new(Board { all: BTreeMap::new(), changes: 0, steered: Vec::new() });

fn change(change: impl FnOnce(&mut BTreeMap<u64, StandIn>)) {
    let mut board = lock(&BOARD);
    board.changes += 1;
    change(&mut board.all);
}

/// Keeps a stand-in listed until it is dropped.
pub struct Listing(u64);

impl Listing {
    /// Lists a socket.
    pub fn new(service: &str, card: &str, socket: BorrowedFd<'_>) -> std::io::Result<Self> {
        let (service, card, fd) = (service.to_owned(), card.to_owned(), socket.as_raw_fd());
        let inode = rustix::fs::fstat(socket)?.st_ino;
        change(|all| _ = all.insert(inode, StandIn { service, card, fd, inode, stalled: false }));
        Ok(Self(inode))
    }

    /// Says whether its server has stopped accepting.
    pub fn set_stalled(&self, stalled: bool) {
        change(|all| _ = all.entry(self.0).and_modify(|it| it.stalled = stalled));
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        change(|all| _ = all.remove(&self.0));
    }
}

/// Those of a service.
pub fn of(service: &str) -> Vec<StandIn> {
    lock(&BOARD).all.values().filter(|it| it.service == service).cloned().collect()
}

/// A number that grows whenever any has changed.
pub fn changes() -> u64 {
    lock(&BOARD).changes
}

/// Says which services there are.
pub fn set_steered(services: Vec<String>) {
    lock(&BOARD).steered = services;
}

/// Whether there is such a service.
pub fn is_steered(service: &str) -> bool {
    lock(&BOARD).steered.iter().any(|it| it == service)
}
