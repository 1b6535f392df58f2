//! The lock that keeps a host to one daemon, and clearing up after one that has died.

use std::fs::{self, File, Permissions, TryLockError};
use std::io;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};

use anyhow::{Context, Result, bail};
use trimtab_subsystem::control::{FOLDER, SOCKET};
use trimtab_subsystem::{Home, Mode, Policies};

use crate::catalogue::{Catalogue, Visitor};

const LOCK: &str = "/run/trimtab/lock";

/// Removes the control socket when dropped. The lock's file stays, so that two daemons never lock two
/// files.
pub struct Lock(#[expect(dead_code, reason = "it holds the lock")] File);

fn unusable(error: &io::Error) -> anyhow::Error {
    let advice = match error.kind() {
        _ if !rustix::process::geteuid().is_root() => "; run it with sudo",
        io::ErrorKind::ReadOnlyFilesystem => "; it holds the journals, so mount it writable",
        _ => "",
    };
    anyhow::anyhow!("cannot use {FOLDER}: {error}{advice}")
}

impl Lock {
    /// `None` if another daemon has it.
    fn take() -> io::Result<Option<Self>> {
        fs::create_dir_all(FOLDER)?;
        fs::set_permissions(FOLDER, Permissions::from_mode(0o755))?;
        let file = File::options().create(true).append(true).mode(0o600).open(LOCK)?;
        match file.try_lock() {
            Ok(()) => Ok(Some(Self(file))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }

    /// `None` if the daemon is to do without its folder.
    pub fn claim(mode: Mode) -> Result<Option<Self>> {
        match Self::take() {
            Ok(Some(lock)) => Ok(Some(lock)),
            Ok(None) => bail!(
                "another Trimtab is running; change its policy with `trimtab swap`, or stop it first"
            ),
            Err(error) if mode == Mode::Scx => {
                tracing::warn!(
                    "cannot use {FOLDER} ({error}), so `trimtab status` and hints will not reach this scheduler"
                );
                Ok(None)
            }
            Err(error) => Err(unusable(&error)),
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        let _ = fs::remove_file(SOCKET);
    }
}

struct Sweeper;

impl Visitor for Sweeper {
    fn visit<H: Home>(&mut self, _: Policies<H>) {
        H::remove_leftovers();
    }
}

/// Removes the pins, sockets and notices of a dead daemon. The caller holds the daemon's lock.
pub fn remove_leftovers() {
    trimtab_machinery::bpf::remove_pins("");
    Catalogue::BUILT_IN.each(Sweeper);
}

/// For `trimtab restore`; says how many settings it put back. The BPF programs went with the daemon,
/// since their links are never pinned.
pub fn restore() -> Result<usize> {
    let lock = Lock::take().map_err(|error| unusable(&error))?;
    let _lock =
        lock.context("the daemon is running, and restores everything when it is stopped")?;
    remove_leftovers();
    Ok(trimtab_machinery::journal::restore()?)
}
