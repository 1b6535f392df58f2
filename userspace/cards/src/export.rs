//! Serves a folder over 9P, from a process that can reach nothing else.
//!
//! The server is that of the `p9` crate, which leaves confinement to its caller. So each mount gets a
//! process whose root is a mount of the folder alone, and which runs as an ordinary user.

use std::io::{self, BufReader, BufWriter};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use rustix::fs::{CWD, Mode, StatVfsMountFlags};
use rustix::mount::{OpenTreeFlags, open_tree};
use rustix::process::{Resource, Rlimit, Signal};
use trimtab_machinery::lock;

use crate::config::Export;
use crate::find_user;

const MOST_MOUNTS: usize = 8;
/// The longest message that the kernel's client sends over a socket.
const MESSAGE: u32 = 1 << 20;
/// A card chooses how many files it keeps open, and so how much a server allocates.
const MOST_MEMORY: u64 = 256 << 20;

/// Fails if this host cannot serve it.
pub fn require(export: &Export) -> Result<()> {
    let folder = export.folder.display();
    ensure!(export.folder.is_dir(), "{folder} is not a folder");
    ensure!(
        !find_user(&export.user)?.uid.is_root(),
        "a card may not act as root; choose another `user`"
    );
    let is_read_only =
        rustix::fs::statvfs(&export.folder)?.f_flag.contains(StatVfsMountFlags::RDONLY);
    ensure!(
        !(export.writable && is_read_only),
        "{folder} is read-only for Trimtab; under systemd, add it to the unit's ReadWritePaths="
    );
    Ok(())
}

/// An export's servers.
#[derive(Default)]
pub struct Mounts {
    /// Why the last one failed. The thread that waits for each has a reference.
    trouble: Arc<Mutex<Option<String>>>,
}

impl Mounts {
    pub fn trouble(&self) -> Option<String> {
        lock(&self.trouble).clone()
    }

    /// Runs this program again, which must pass `export FOLDER USER` on to [`serve`].
    pub fn start(&self, export: &Export) -> io::Result<OwnedFd> {
        let started = self.spawn(export);
        started.inspect_err(|cause| *lock(&self.trouble) = Some(cause.to_string()))
    }

    fn spawn(&self, export: &Export) -> io::Result<OwnedFd> {
        if Arc::strong_count(&self.trouble) > MOST_MOUNTS {
            return Err(io::Error::other(format!("it can be mounted at most {MOST_MOUNTS} times")));
        }
        let ((ours, theirs), trouble) = (UnixStream::pair()?, Arc::clone(&self.trouble));
        let mut command = Command::new("/proc/self/exe");
        command.arg0("trimtab-export").arg("export").args(export.writable.then_some("--writable"));
        command.arg("--").arg(&export.folder).arg(&export.user).env_clear();
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::piped());
        let child = command.spawn()?;
        *lock(&trouble) = None;
        std::thread::Builder::new().spawn(move || {
            let said = child.wait_with_output().map(|it| it.stderr).unwrap_or_default();
            if let Some(cause) = String::from_utf8_lossy(&said).lines().next() {
                *lock(&trouble) = Some(cause.trim_start_matches("error: ").to_owned());
            }
        })?;
        Ok(ours.into())
    }
}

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
    while server.handle_message(&mut reader, &mut writer).is_ok() {}
    Ok(())
}
