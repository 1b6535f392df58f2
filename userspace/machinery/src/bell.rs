//! A doorbell: an eventfd with which one thread wakes another that waits on descriptors.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::event::{EventfdFlags, eventfd};

/// A silent one.
pub fn new() -> io::Result<OwnedFd> {
    Ok(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)
}

/// Makes it readable.
pub fn ring(bell: impl AsFd) {
    // It fails only when the counter is full, and then it is ringing already.
    let _ = rustix::io::write(bell, &1u64.to_ne_bytes());
}

/// Takes back every ring so far.
pub fn silence(bell: impl AsFd) {
    let _ = rustix::io::read(bell, &mut [0; 8]);
}
