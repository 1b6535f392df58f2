//! One stream's socket on this side, and the credit in each direction.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::{Errno, Result};
use rustix::net::{RecvFlags, SendFlags, Shutdown, recv, send, shutdown, sockopt};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Flow {
    Open,
    /// The other side has sent its last byte, and the socket has yet to take that.
    Ending,
    Ended,
}

pub struct Stream {
    socket: OwnedFd,
    pub service: u64,
    /// The bytes that we may send.
    pub credit: u64,
    /// Those that the other side may.
    pub allowance: u64,
    /// Those that have left for the socket since the other side last got credit.
    pub owed: u64,
    pub incoming: Flow,
    /// What the socket had no room for.
    backlog: VecDeque<u8>,
    pub is_connecting: bool,
    is_exhausted: bool,
    interest: EventFlags,
}

/// Nothing if the socket is not ready.
fn at_once(result: Result<usize>) -> Result<Option<usize>> {
    match result {
        Err(Errno::AGAIN | Errno::INTR) => Ok(None),
        result => result.map(Some),
    }
}

fn write(socket: &OwnedFd, bytes: &[u8]) -> Result<usize> {
    Ok(at_once(send(socket, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL))?.unwrap_or(0))
}

impl Stream {
    pub fn new(socket: OwnedFd, service: u64, [credit, allowance]: [u64; 2]) -> Self {
        // The programs at the two ends have chosen when to send. It fails where this is not TCP.
        let _ = sockopt::set_tcp_nodelay(&socket, true);
        Self {
            socket,
            service,
            credit,
            allowance,
            owed: 0,
            incoming: Flow::Open,
            backlog: VecDeque::new(),
            is_connecting: false,
            is_exhausted: false,
            interest: EventFlags::empty(),
        }
    }

    /// As much as there is credit for. A length of 0 is the end.
    pub fn read(&mut self, room: &mut [u8]) -> Result<Option<usize>> {
        if !self.wants_to_read() {
            return Ok(None);
        }
        let most = room.len().min(self.credit as usize);
        let read = recv(&self.socket, &mut room[..most], RecvFlags::DONTWAIT);
        Ok(at_once(read.map(|(length, _)| length))?.inspect(|length| {
            self.credit -= *length as u64;
            self.is_exhausted = *length == 0;
        }))
    }

    pub fn deliver(&mut self, bytes: &[u8]) -> Result<()> {
        let taken = if self.backlog.is_empty() { write(&self.socket, bytes)? } else { 0 };
        self.owed += taken as u64;
        self.backlog.extend(&bytes[taken..]);
        Ok(())
    }

    /// Writes what the socket has room for, and then the end if that has come.
    pub fn flush(&mut self) -> Result<()> {
        if !self.backlog.is_empty() {
            let taken = write(&self.socket, self.backlog.as_slices().0)?;
            self.backlog.drain(..taken);
            self.owed += taken as u64;
        }
        if self.incoming == Flow::Ending && self.backlog.is_empty() && !self.is_connecting {
            self.incoming = Flow::Ended;
            // If the peer has gone, reading says so after its last bytes.
            let _ = shutdown(&self.socket, Shutdown::Write);
        }
        Ok(())
    }

    fn wants_to_read(&self) -> bool {
        self.credit > 0 && !self.is_exhausted
    }

    pub fn is_done(&self) -> bool {
        self.is_exhausted && self.incoming == Flow::Ended
    }

    /// A socket with nothing to wait for is taken out, since epoll would still report a hang-up.
    pub fn watch(&mut self, waiter: &OwnedFd, id: u64) -> Result<()> {
        let mut wanted = EventFlags::empty();
        wanted.set(EventFlags::IN, self.wants_to_read());
        wanted.set(EventFlags::OUT, self.is_connecting || !self.backlog.is_empty());
        let data = EventData::new_u64(id);
        match std::mem::replace(&mut self.interest, wanted) {
            before if before == wanted => Ok(()),
            before if before.is_empty() => epoll::add(waiter, &self.socket, data, wanted),
            _ if wanted.is_empty() => epoll::delete(waiter, &self.socket),
            _ => epoll::modify(waiter, &self.socket, data, wanted),
        }
    }

    /// Unless it is done, its peer gets a reset, and so cannot take a part for the whole.
    pub fn close(self, waiter: &OwnedFd) {
        // Closing alone would leave it there while a child that is starting has a copy.
        let _ = epoll::delete(waiter, &self.socket);
        if !self.is_done() {
            let _ = sockopt::set_socket_linger(&self.socket, Some(Duration::ZERO));
        }
    }
}
