//! The socket on which services ask to hear that they have been warmed.
//!
//! Anyone may connect. The kernel says who the peer is, and nothing is ever read from it.

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::{UnixListener, UnixStream};

use rustix::net::{RecvFlags, SendFlags, recv, send, sockopt};
use trimtab_hint::WARM_SOCKET;
use trimtab_machinery::cgroups::Cgroup;
use trimtab_subsystem::control;

const MOST_HOOKS: usize = 8;

pub struct Door(UnixListener);

impl Door {
    pub fn open() -> anyhow::Result<Self> {
        let listener = control::listen(WARM_SOCKET, 0o666)?;
        listener.set_nonblocking(true)?;
        Ok(Self(listener))
    }

    pub fn doorbell(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }

    /// Some of those that are waiting, each with its cgroup's path.
    pub fn admit(&self) -> Vec<(String, UnixStream)> {
        let identify = |socket: UnixStream| {
            let pid = sockopt::socket_peercred(&socket).ok()?.pid.as_raw_pid();
            Some((Cgroup::path_of(&pid.to_string())?, socket))
        };
        self.0.incoming().take(64).map_while(Result::ok).filter_map(identify).collect()
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(WARM_SOCKET);
    }
}

/// Unless there are too many.
pub fn add(hooks: &mut Vec<UnixStream>, hook: UnixStream) {
    let has_ended =
        |it: &UnixStream| matches!(recv(it, &mut [0; 1], RecvFlags::DONTWAIT), Ok((0, _)));
    hooks.retain(|it| !has_ended(it));
    hooks.extend((hooks.len() < MOST_HOOKS).then_some(hook));
}

/// One that has gone, or has long stopped reading, is dropped.
pub fn tell(hooks: &mut Vec<UnixStream>) {
    hooks.retain(|it| send(it, &[1], SendFlags::DONTWAIT | SendFlags::NOSIGNAL).is_ok());
}
