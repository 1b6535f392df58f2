//! The daemon's lock and sockets, and the serving end of the control protocol.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::mpsc::{Receiver, TryRecvError, sync_channel};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::Serialize;

use super::{Desk, Mode};
use crate::control::{self, FOLDER, Request, SOCKET};

const LOCK: &str = "/run/trimtab/lock";
const HINTS: &str = "/run/trimtab/hints.sock";
/// Steps that may wait for a slow reader before a recording is ended.
const RECORDING_BACKLOG: usize = 16384;

/// Removes the sockets when dropped. The lock's file stays, so that two daemons never lock two files.
pub struct Sockets {
    hints: Option<UnixListener>,
    _lock: File,
}

/// `None` if another daemon has it.
fn lock() -> io::Result<Option<File>> {
    fs::create_dir_all(FOLDER)?;
    fs::set_permissions(FOLDER, Permissions::from_mode(0o755))?;
    let file = File::options().create(true).append(true).mode(0o600).open(LOCK)?;
    match file.try_lock() {
        Ok(()) => Ok(Some(file)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

fn listen(path: &str, mode: u32) -> Result<UnixListener> {
    let _ = fs::remove_file(path);
    let listener = UnixListener::bind(path).with_context(|| format!("cannot listen on {path}"))?;
    fs::set_permissions(path, Permissions::from_mode(mode))?;
    Ok(listener)
}

/// For `trimtab restore`; says how many settings it put back. The BPF programs went with the daemon,
/// since their links are never pinned.
pub fn remove_leftovers() -> Result<usize> {
    let lock = lock().with_context(|| format!("cannot lock {LOCK}; run it with sudo"))?;
    let _sockets = Sockets {
        hints: None,
        _lock: lock.context("the daemon is running, and restores everything when it is stopped")?,
    };
    trimtab_host::remove_leftovers();
    Ok(trimtab_host::journal::restore()?)
}

impl Sockets {
    pub(super) fn claim(desk: &Desk, mode: Mode) -> Result<Option<Self>> {
        let lock = match lock() {
            Ok(Some(lock)) => lock,
            Ok(None) => bail!(
                "another Trimtab is running; change its policy with `trimtab swap`, or stop it first"
            ),
            Err(error) if mode == Mode::Scx => {
                tracing::warn!(
                    "cannot use {FOLDER} ({error}), so `trimtab status` and hints will not reach this scheduler"
                );
                return Ok(None);
            }
            Err(error) => bail!("cannot use {FOLDER}: {error}; run it with sudo"),
        };
        let (control, desk) = (listen(SOCKET, 0o600)?, desk.clone());
        std::thread::Builder::new().name("trimtab-control".into()).spawn(move || {
            for client in control.incoming() {
                let desk = desk.clone();
                let served = client.and_then(|client| {
                    std::thread::Builder::new().spawn(move || _ = serve(client, &desk))
                });
                if let Err(error) = served {
                    tracing::warn!("cannot serve a command: {error}");
                    std::thread::sleep(Duration::from_millis(100));
                }
            }
        })?;
        let hints = (mode != Mode::Observe).then(|| listen(HINTS, 0o666)).transpose()?;
        Ok(Some(Self { hints, _lock: lock }))
    }

    pub(super) fn take_hints(&mut self) -> Option<UnixListener> {
        self.hints.take()
    }
}

impl Drop for Sockets {
    fn drop(&mut self) {
        let _ = [SOCKET, HINTS].map(fs::remove_file);
    }
}

fn reply<T: Serialize>(mut client: &UnixStream, result: &Result<T>) -> Result<()> {
    control::write_line(&mut client, &result.as_ref().map_err(|cause| format!("{cause:#}")))
}

fn serve(mut client: UnixStream, desk: &Desk) -> Result<()> {
    // The socket's mode says the same, but there is a moment between binding and setting it.
    ensure!(rustix::net::sockopt::socket_peercred(&client)?.uid.is_root(), "not root");
    client.set_read_timeout(Some(Duration::from_secs(10)))?;
    match control::read_request(&mut BufReader::new(&client)) {
        Err(cause) => reply::<()>(&client, &Err(cause)),
        Ok(Request::Status) => reply(&client, &desk.status()),
        Ok(Request::Reload) => reply(&client, &desk.call(super::Daemon::reload)),
        Ok(Request::Swap { subsystem, enclave, choice }) => reply(
            &client,
            &desk.call(move |daemon| daemon.swap(subsystem, enclave.as_deref(), &choice)),
        ),
        Ok(Request::Why { cgroup }) => {
            reply(&client, &desk.call(move |daemon| daemon.explain(&cgroup)))
        }
        Ok(Request::Heat { cgroup, pid, width }) => reply(
            &client,
            &desk.call(move |daemon| {
                crate::memtier::heat(&daemon.services.memtier, &super::find(&cgroup)?, pid, width)
            }),
        ),
        Ok(Request::Lease { apps, valid_for }) => reply(
            &client,
            &desk.call(move |daemon| {
                let limits = &daemon.services.limits;
                limits.adjust(|limiter| limiter.lease(apps, valid_for))?;
                limits.look(|limiter| limiter.stats().apps)
            }),
        ),
        Ok(Request::Borrow { choice }) => {
            let loan = desk.call(move |daemon| daemon.lend(&choice));
            if reply(&client, &loan).is_ok()
                && loan.is_ok()
                && client.set_read_timeout(None).is_ok()
            {
                let _ = client.read_exact(&mut [0]);
            }
            let loan = loan?;
            desk.call(move |daemon| {
                daemon.end_loan(loan);
                Ok(())
            })
        }
        Ok(Request::Record { subsystem, enclave }) => {
            let (frames, recorded) = sync_channel(RECORDING_BACKLOG);
            match desk
                .call(move |daemon| daemon.service(subsystem).record(enclave.as_deref(), frames))
            {
                Err(cause) => reply::<()>(&client, &Err(cause)),
                Ok(end) => {
                    let sent = reply(&client, &Ok(())).and_then(|()| forward(&recorded, &client));
                    end();
                    sent
                }
            }
        }
    }
}

/// In bursts, because waking the reader makes events of its own.
fn forward(recorded: &Receiver<Vec<u8>>, client: &UnixStream) -> Result<()> {
    let mut writer = BufWriter::with_capacity(256 << 10, client);
    loop {
        let done = poll(
            &mut [PollFd::new(client, PollFlags::RDHUP)],
            Some(&Timespec { tv_sec: 0, tv_nsec: 50_000_000 }),
        ) == Ok(1);
        for _ in 0..RECORDING_BACKLOG {
            match recorded.try_recv() {
                Ok(frame) => writer.write_all(&frame)?,
                Err(TryRecvError::Empty) => break,
                Err(TryRecvError::Disconnected) => return Ok(writer.flush()?),
            }
        }
        writer.flush()?;
        if done {
            return Ok(());
        }
    }
}
