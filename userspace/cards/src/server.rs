//! Serves a folder over 9P, from a process that can reach nothing else.
//!
//! The server is that of the `p9` crate, which leaves confinement to its caller. So each mount gets a
//! process whose root is a mount of the folder alone, and which runs as an ordinary user.

use std::io::{self, BufReader, BufWriter, Read};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustix::fs::{CWD, Mode};
use rustix::mount::{OpenTreeFlags, open_tree};
use rustix::process::{Resource, Rlimit, Signal};

use crate::find_user;

/// The longest message that the kernel's client sends over a socket.
const MESSAGE: u32 = 1 << 20;
/// A card chooses how many files it keeps open, and so how much a server allocates.
const MOST_MEMORY: u64 = 256 << 20;

/// A mount of the folder alone, without those below it, that is in nobody's tree.
fn isolate(folder: &Path, writable: bool) -> io::Result<OwnedFd> {
    let mount =
        open_tree(CWD, folder, OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC)?;
    let read_only = if writable { 0 } else { libc::MOUNT_ATTR_RDONLY };
    let attributes = libc::mount_attr {
        attr_set: libc::MOUNT_ATTR_NODEV | libc::MOUNT_ATTR_NOSUID | read_only,
        attr_clr: 0,
        propagation: libc::MS_PRIVATE,
        userns_fd: 0,
    };
    // SAFETY: the kernel only reads the empty path and the attributes, which outlive the call.
    let status = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            mount.as_raw_fd(),
            c"".as_ptr(),
            libc::AT_EMPTY_PATH,
            &raw const attributes,
            size_of_val(&attributes),
        )
    };
    if status == 0 { Ok(mount) } else { Err(io::Error::last_os_error()) }
}

/// It begins with its whole length.
fn read_request(reader: &mut impl Read, request: &mut Vec<u8>) -> io::Result<()> {
    let mut length = [0; 4];
    reader.read_exact(&mut length)?;
    let whole = Some(u32::from_le_bytes(length)).filter(|it| (4..=MESSAGE).contains(it));
    request.resize(whole.ok_or(io::ErrorKind::InvalidData)? as usize, 0);
    request[..4].copy_from_slice(&length);
    reader.read_exact(&mut request[4..])
}

/// The server's own mount ignores those bits, but the host's would heed them.
fn clear_set_id(request: &mut [u8]) {
    const CREATE: u8 = 14;
    const SET_ATTRIBUTES: u8 = 26;
    // After the length, the kind, a tag and a file's number, one has a name and flags, and the other a mask.
    let mode = match *request {
        [_, _, _, _, CREATE, _, _, _, _, _, _, low, high, ..] => {
            13 + usize::from(u16::from_le_bytes([low, high])) + 4
        }
        [_, _, _, _, SET_ATTRIBUTES, ..] => 11 + 4,
        _ => return,
    };
    if let Some(bits) = request.get_mut(mode + 1) {
        *bits &= !(((libc::S_ISUID | libc::S_ISGID) >> 8) as u8);
    }
}

/// The whole of a server's process, which speaks 9P on standard input.
pub fn serve(folder: &Path, user: &str, writable: bool) -> Result<()> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let user = find_user(user)?;
    ensure!(!user.uid.is_root(), "a card may not act as root");
    // First, since it opens /proc. It uses that only to reopen its own descriptors.
    let mut server = p9::Server::with_config(p9::Config { msize: MESSAGE, ..Default::default() })?;
    let confine = || {
        let mount = isolate(folder, writable)?;
        nix::unistd::initgroups(&std::ffi::CString::new(&*user.name)?, user.gid)?;
        rustix::process::fchdir(&mount)?;
        rustix::process::chroot(".")?;
        nix::unistd::setgid(user.gid)?;
        nix::unistd::setuid(user.uid)?;
        rustix::thread::set_no_new_privs(true)?;
        // A request can leave it waiting for ever, as on a FIFO. Changing the user would undo this.
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
        let most = Some(MOST_MEMORY);
        rustix::process::setrlimit(Resource::Data, Rlimit { current: most, maximum: most })?;
        io::Result::Ok(mount)
    };
    let _mount =
        confine().with_context(|| format!("cannot confine a server to {}", folder.display()))?;
    // The card has applied its own.
    rustix::process::umask(Mode::empty());
    let (mut reader, mut writer) = (BufReader::new(&socket), BufWriter::new(&socket));
    let mut request = Vec::new();
    while read_request(&mut reader, &mut request).is_ok() {
        clear_set_id(&mut request);
        if server.handle_message(&mut &request[..], &mut writer).is_err() {
            break;
        }
    }
    Ok(())
}
