//! The daemon's side of an export: a [server's process](crate::server) for each mount.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use rustix::fs::StatVfsMountFlags;
use trimtab_machinery::lock;

use crate::config::Export;
use crate::find_user;

const MOST_MOUNTS: usize = 8;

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

    /// Runs this program again, which must pass `export FOLDER USER` on to [`crate::serve`].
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
