//! The control socket's protocol and its client: one line of JSON each way. It is root's alone.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use trimtab_machinery::cgroups::Cgroup;
use trimtab_policy::Pattern;

use crate::choice::Choice;

/// Where the daemon keeps its lock, sockets and journals.
pub const FOLDER: &str = "/run/trimtab";
/// The socket.
pub const SOCKET: &str = "/run/trimtab/control.sock";
/// What to say of a message that is JSON, but of no known kind.
pub const NOT_UNDERSTOOD: &str =
    "the message is not understood; are the command and the daemon of the same version?";
const REQUEST_MIB: u64 = 1;
const REPLY_MIB: u64 = 64;

/// What the daemon answers itself. A subsystem may add requests of its own.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
#[serde(tag = "request", rename_all = "lowercase")]
pub enum Request {
    Status,
    Reload,
    Swap {
        subsystem: String,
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
    /// The recording follows the reply, until the client shuts down its side.
    Record {
        subsystem: String,
        enclave: Option<String>,
    },
}

/// One decision about a cgroup. The reply to [`Request::Why`] is a list of these.
#[derive(Debug, Serialize, Deserialize)]
pub struct Note {
    /// Whose.
    pub subsystem: String,
    /// How long ago, if it was at one moment.
    pub age_ns: Option<u64>,
    /// What.
    pub decision: String,
    /// Why.
    pub reason: String,
}

/// Nothing listens on the control socket.
#[derive(Debug, thiserror::Error)]
#[error("Trimtab is not running, and {0} is in charge; start it with `sudo trimtab run`")]
pub struct NotRunning(String);

/// Makes a socket in the daemon's folder, in place of any that is there.
pub fn listen(path: &str, mode: u32) -> Result<UnixListener> {
    let _ = fs::remove_file(path);
    let listener = UnixListener::bind(path).with_context(|| format!("cannot listen on {path}"))?;
    fs::set_permissions(path, Permissions::from_mode(mode))?;
    Ok(listener)
}

/// Reads a request of any kind.
pub fn read_request(reader: &mut impl BufRead) -> Result<serde_json::Value> {
    read_line(reader, REQUEST_MIB)
}

fn read_line<T: DeserializeOwned>(reader: &mut impl BufRead, mib: u64) -> Result<T> {
    let mut line = Vec::new();
    let length = reader.take((mib << 20) + 1).read_until(b'\n', &mut line)?;
    ensure!(length as u64 <= mib << 20, "the message is over the limit of {mib} MiB");
    ensure!(line.ends_with(b"\n"), "the message is cut short");
    serde_json::from_slice(&line).context(NOT_UNDERSTOOD)
}

/// Sends one message.
pub fn write_line(writer: &mut impl Write, message: &impl Serialize) -> Result<()> {
    Ok(writer.write_all((serde_json::to_string(message)? + "\n").as_bytes())?)
}

/// Sends a request, and returns the reply with the connection.
pub fn open<T: DeserializeOwned>(request: &impl Serialize) -> Result<(T, BufReader<UnixStream>)> {
    let is_status = serde_json::to_value(request)? == serde_json::to_value(Request::Status)?;
    let mut socket = UnixStream::connect(SOCKET).map_err(|error| match error.kind() {
        ErrorKind::PermissionDenied => {
            anyhow!("permission denied: only root may talk to the daemon; use sudo")
        }
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => NotRunning(
            trimtab_machinery::probe::attached_scheduler()
                .unwrap_or_else(|| "the kernel's scheduler".to_owned()),
        )
        .into(),
        _ => anyhow!("cannot reach the daemon at {SOCKET}: {error}"),
    })?;
    let patience = Duration::from_secs(if is_status { 10 } else { 60 });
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

/// Sends a request, and returns the reply.
pub fn ask<T: DeserializeOwned>(request: &impl Serialize) -> Result<T> {
    Ok(open(request)?.0)
}

/// The one cgroup that the path in a request names.
pub fn find(path: &str) -> Result<Cgroup> {
    let pattern: Pattern = path.parse()?;
    let mut found = Cgroup::root()?.matching(&pattern);
    ensure!(found.len() <= 1, "{pattern} matches {} cgroups; name one", found.len());
    found.pop().with_context(|| {
        format!("there is no cgroup {pattern}; give its path from the cgroup root")
    })
}
