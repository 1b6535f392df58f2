//! The control socket's protocol and its client: one line of JSON each way. It is root's alone.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use trimtab_machinery::cgroups::Cgroup;
use trimtab_policy::{Pattern, Span};

use crate::choice::Choice;
use crate::foresight::Ceiling;

/// Where the daemon keeps its lock, sockets and journals.
pub const FOLDER: &str = "/run/trimtab";
/// The socket.
pub const SOCKET: &str = "/run/trimtab/control.sock";
/// What to say of a message that is JSON, but of no known kind.
pub const NOT_UNDERSTOOD: &str =
    "the message is not understood; are the command and the daemon of the same version?";
/// The `subsystem` of the [`Note`] that has the verdict.
pub const VERDICT: &str = "verdict";
/// How long the daemon may take over a request.
pub const PATIENCE: Duration = Duration::from_secs(60);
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
    /// Replies with the present choice. Then each byte, a [`Turn`], has a reply of its own. Unless the
    /// choice is kept, all is as it was once the connection closes.
    Try {
        choice: Choice,
        /// The daemon closes the connection if it hears nothing for so long.
        patience: Span,
    },
    /// What a reload would do. With `thorough`, the new config is also tried as a reload tries it.
    Preview {
        thorough: bool,
    },
    /// `cgroup` is any word that `trimtab why` takes.
    Why {
        cgroup: String,
    },
    /// The waits so far of the cgroups and the threads with these ids.
    Waits {
        cgroups: Vec<u64>,
        threads: Vec<u32>,
    },
    /// Replies with the trace's length in time and in bytes, and those bytes follow.
    Trace {
        duration: Option<Span>,
    },
    /// The recording follows the reply, until the client shuts down its side.
    Record {
        subsystem: String,
        enclave: Option<String>,
    },
}

/// What follows [`Request::Try`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Turn {
    Present,
    New,
    Keep,
}

/// A key of the config with its present and its next value.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Change {
    pub key: String,
    pub from: Option<serde_json::Value>,
    pub to: Option<serde_json::Value>,
}

/// The reply to [`Request::Preview`].
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Preview {
    /// From what runs, swaps included.
    pub changes: Vec<Change>,
    /// Those that are new, for the client to hold against present use.
    pub ceilings: Vec<Ceiling>,
    /// Warnings of other harm.
    pub harms: Vec<String>,
    /// Warnings of names that would match nothing.
    pub unmatched: Vec<String>,
}

/// In seconds, summed over threads.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[allow(missing_docs)]
pub struct Lost {
    pub other_cgroups: f64,
    pub own_threads: f64,
    pub quota: f64,
    pub memory_limits: f64,
    pub refaults: f64,
    pub shaping: f64,
    pub idle_cpus: f64,
}

/// Another cgroup, whose own tasks had the CPU.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct WaitedFor {
    pub cgroup: String,
    pub seconds: f64,
}

/// The time that some cgroups have lost lately.
#[derive(Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Losses {
    /// How far back that goes.
    pub window_seconds: f64,
    /// Their paths.
    pub cgroups: Vec<String>,
    /// By cause.
    pub lost: Lost,
    /// Most first.
    pub waited_for: Vec<WaitedFor>,
}

/// The verdict on a cgroup, or one decision about it. The reply to [`Request::Why`] is a list of these.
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
    /// The verdict's figures.
    #[serde(flatten)]
    pub losses: Option<Losses>,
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
    let mut reader = send(request)?;
    let reply =
        read_reply(&mut reader, if is_status { Duration::from_secs(10) } else { PATIENCE })?;
    reader.get_ref().set_read_timeout(None)?;
    Ok((reply, reader))
}

/// Sends a request, and returns the connection on which the reply will come.
pub fn send(request: &impl Serialize) -> Result<BufReader<UnixStream>> {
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
    write_line(&mut socket, request).context("cannot write to the daemon")?;
    Ok(BufReader::new(socket))
}

/// Reads one more reply from a connection.
pub fn read_reply<T: DeserializeOwned>(
    reader: &mut BufReader<UnixStream>,
    patience: Duration,
) -> Result<T> {
    reader.get_ref().set_read_timeout(Some(patience))?;
    loop {
        match reader.fill_buf() {
            // A signal cuts short a read that has a timeout.
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                bail!("the daemon has not answered in {patience:?}; is it stopped?")
            }
            Ok([]) | Err(_) => bail!("the daemon went away before it answered"),
            Ok(_) => {
                return read_line::<Result<T, String>>(reader, REPLY_MIB)?
                    .map_err(|cause| anyhow!(cause));
            }
        }
    }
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
