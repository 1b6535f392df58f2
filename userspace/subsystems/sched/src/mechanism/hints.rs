//! Hands each process that asks a page for its threads' hints.
//!
//! Anyone may connect. The kernel says who the peer is, the page counts for that process alone,
//! and what it may claim is capped by its cgroup's rule. Nothing is ever read from the socket.

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};

use libbpf_rs::{MapCore, MapFlags, MapHandle, libbpf_sys};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg, sockopt::socket_peercred,
};
use rustix::process::{PidfdFlags, Uid, pidfd_open};
use zerocopy::IntoBytes;

use crate::abi::{TT_MAX_HINT_PAGES, tt_hint_page};
use trimtab_machinery::{Doing, Result, bpf};

const VERSION: u8 = 1;
const PAGES_PER_USER: usize = 512;

/// A page lasts until its process exits or closes the socket, which `exec` does.
struct Client {
    pid: u32,
    uid: Uid,
    socket: UnixStream,
    process: OwnedFd,
}

/// The pages, which outlive each attachment of the scheduler.
pub struct HintPages(pub(super) MapHandle);

impl HintPages {
    /// Another handle on the same pages.
    pub fn try_clone(&self) -> Result<Self> {
        MapHandle::try_from(&self.0).map(Self).doing("share the hint pages")
    }

    /// Serves a listening socket for ever.
    pub fn serve(&self, listener: &UnixListener) {
        let mut clients: Vec<Client> = Vec::new();
        loop {
            let mut watched = vec![PollFd::new(listener, PollFlags::IN)];
            for client in &clients {
                watched.extend([
                    PollFd::new(&client.socket, PollFlags::RDHUP),
                    PollFd::new(&client.process, PollFlags::IN),
                ]);
            }
            if poll(&mut watched, None).is_err() {
                continue;
            }
            let ready: Vec<bool> = watched.iter().map(|fd| !fd.revents().is_empty()).collect();
            let mut ended = ready[1..].chunks(2).map(|pair| pair.contains(&true));
            clients.retain(|client| {
                let stays = ended.next() != Some(true);
                if !stays {
                    let _ = self.0.delete(client.pid.as_bytes());
                }
                stays
            });
            if ready[0] {
                match listener
                    .accept()
                    .doing("accept")
                    .and_then(|(socket, _)| self.admit(socket, &clients))
                {
                    Ok(client) => {
                        clients.retain(|other| other.pid != client.pid);
                        clients.push(client);
                    }
                    Err(error) => {
                        tracing::debug!("no hint page: {error}");
                        // This thread is favoured, so a flood of refusals must not keep it busy.
                        std::thread::sleep(std::time::Duration::from_millis(10));
                    }
                }
            }
        }
    }

    fn admit(&self, socket: UnixStream, clients: &[Client]) -> Result<Client> {
        let peer = socket_peercred(&socket).doing("identify the peer")?;
        if clients.len() >= TT_MAX_HINT_PAGES as usize
            || clients.iter().filter(|client| client.uid == peer.uid).count() >= PAGES_PER_USER
        {
            return Err("too many processes have one").doing("give out a page");
        }
        let process = pidfd_open(peer.pid, PidfdFlags::empty()).doing("follow the peer")?;
        let page = bpf::array::<tt_hint_page>("sched_hint_page", 1, libbpf_sys::BPF_F_MMAPABLE)
            .doing("make a page")?;
        let pid = peer.pid.as_raw_pid() as u32;
        self.0
            .update(
                pid.as_bytes(),
                std::os::fd::AsRawFd::as_raw_fd(&page.as_fd()).as_bytes(),
                MapFlags::ANY,
            )
            .doing("show the page to BPF")?;

        let (fds, mut space) =
            ([page.as_fd()], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let mut rights = SendAncillaryBuffer::new(&mut space);
        rights.push(SendAncillaryMessage::ScmRights(&fds));
        // If the peer has gone, the next poll says so and the page is taken back.
        let _ = sendmsg(
            &socket,
            &[IoSlice::new(&[VERSION])],
            &mut rights,
            SendFlags::NOSIGNAL | SendFlags::DONTWAIT,
        );
        Ok(Client { pid, uid: peer.uid, socket, process })
    }
}
