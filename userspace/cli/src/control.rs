//! The control socket's protocol and its client: one line of JSON each way. It is root's alone.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::args::Subsystem;
use crate::choice::Choice;

pub const FOLDER: &str = "/run/trimtab";
pub const SOCKET: &str = "/run/trimtab/control.sock";
const REQUEST_MIB: u64 = 1;
const REPLY_MIB: u64 = 64;

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "request", rename_all = "lowercase")]
pub enum Request {
    Status,
    Reload,
    Swap {
        subsystem: Subsystem,
        enclave: Option<String>,
        choice: Choice,
    },
    /// Swaps the top-level scheduling policy for as long as the connection stays open.
    Borrow {
        choice: Choice,
    },
    Why {
        cgroup: String,
    },
    Heat {
        cgroup: String,
        pid: Option<u32>,
        width: usize,
    },
    /// Replaces the budgets that a cluster lends to this host; `trimtab-kube node` sends it. The reply
    /// is the status of each app.
    Lease {
        apps: Vec<trimtab_host::limits::Leased>,
        valid_for: trimtab_policy::Span,
    },
    /// The recording follows the reply, until the client shuts down its side.
    Record {
        subsystem: Subsystem,
        enclave: Option<String>,
    },
}

/// Nothing listens on the control socket.
#[derive(Debug, thiserror::Error)]
#[error("Trimtab is not running, and {0} is in charge; start it with `sudo trimtab run`")]
pub struct NotRunning(String);

pub fn read_request(reader: &mut impl BufRead) -> Result<Request> {
    read_line(reader, REQUEST_MIB)
}

fn read_line<T: DeserializeOwned>(reader: &mut impl BufRead, mib: u64) -> Result<T> {
    let mut line = Vec::new();
    let length = reader.take((mib << 20) + 1).read_until(b'\n', &mut line)?;
    ensure!(length as u64 <= mib << 20, "the message is over the limit of {mib} MiB");
    ensure!(line.ends_with(b"\n"), "the message is cut short");
    serde_json::from_slice(&line).context(
        "the message is not understood; are the command and the daemon of the same version?",
    )
}

pub fn write_line(writer: &mut impl Write, message: &impl Serialize) -> Result<()> {
    Ok(writer.write_all((serde_json::to_string(message)? + "\n").as_bytes())?)
}

/// Sends a request, and returns the reply with the connection.
pub fn open<T: DeserializeOwned>(request: &Request) -> Result<(T, BufReader<UnixStream>)> {
    let mut socket = UnixStream::connect(SOCKET).map_err(|error| match error.kind() {
        ErrorKind::PermissionDenied => {
            anyhow!("permission denied: only root may talk to the daemon; use sudo")
        }
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => NotRunning(
            trimtab_host::probe::attached_scheduler()
                .unwrap_or_else(|| "the kernel's scheduler".to_owned()),
        )
        .into(),
        _ => anyhow!("cannot reach the daemon at {SOCKET}: {error}"),
    })?;
    let patience = Duration::from_secs(if matches!(request, Request::Status) { 10 } else { 60 });
    socket.set_read_timeout(Some(patience))?;
    write_line(&mut socket, request).context("cannot write to the daemon")?;
    let mut reader = BufReader::new(socket);
    match reader.fill_buf() {
        Err(error) if error.kind() == ErrorKind::WouldBlock => {
            bail!("the daemon has not answered in {patience:?}; is it stopped?")
        }
        Ok([]) | Err(_) => bail!("the daemon went away before it answered"),
        Ok(_) => {}
    }
    let reply =
        read_line::<Result<T, String>>(&mut reader, REPLY_MIB)?.map_err(|cause| anyhow!(cause))?;
    reader.get_ref().set_read_timeout(None)?;
    Ok((reply, reader))
}

pub fn ask<T: DeserializeOwned>(request: &Request) -> Result<T> {
    Ok(open(request)?.0)
}
