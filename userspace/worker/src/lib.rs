//! Serves the gRPC calls that the front end on a card hands to this host.
//!
//! The card runs TCP and HTTP/2, and chooses a worker and a latency class for each call. A worker is a
//! thread that gets the method's name and the request's bytes, and runs in that class.
//!
//! ```no_run
//! use trimtab_worker::{Code, Status, Workers};
//!
//! let workers = Workers::new("kv"); // the name of a [[card.calls]] section
//! std::thread::scope(|scope| {
//!     for _ in 0..16 {
//!         scope.spawn(|| {
//!             let error = workers.serve(|call| match call.method {
//!                 "/kv.Store/Echo" => Ok(call.request.to_vec()),
//!                 _ => Err(Status::new(Code::Unimplemented, "there is no such method")),
//!             });
//!             eprintln!("cannot serve: {error}");
//!         });
//!     }
//! });
//! ```

#![forbid(unsafe_code)]

pub mod wire;

use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
pub use trimtab_hint::Class;
use trimtab_hint::{Hints, ThreadHint};

use wire::{CallHead, HEAD, LONGEST, ReplyHead};

/// Where the daemon listens for the workers of a name, while a card takes its calls.
pub fn socket(name: &str) -> PathBuf {
    Path::new("/run/trimtab").join(format!("calls-{name}.sock"))
}

/// gRPC's codes for a call that fails.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Code {
    Cancelled = 1,
    Unknown,
    InvalidArgument,
    DeadlineExceeded,
    NotFound,
    AlreadyExists,
    PermissionDenied,
    ResourceExhausted,
    FailedPrecondition,
    Aborted,
    OutOfRange,
    Unimplemented,
    Internal,
    Unavailable,
    DataLoss,
    Unauthenticated,
}

/// Why a call has failed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Status {
    /// For the client's program.
    pub code: Code,
    /// For people. The client gets its first 1,024 bytes.
    pub message: String,
}

impl Status {
    /// From anything that is text.
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }
}

/// One call. It comes from the network, so none of it is to be trusted.
#[derive(Debug)]
#[non_exhaustive]
pub struct Call<'a> {
    /// As in `/package.Service/Method`.
    pub method: &'a str,
    /// The message, as the client encoded it.
    pub request: &'a [u8],
    /// When the client gives up.
    pub deadline: Option<Instant>,
    /// The class that the thread has claimed for it.
    pub class: Class,
}

/// What a process's workers share.
pub struct Workers {
    socket: PathBuf,
    page: Arc<Mutex<Page>>,
}

/// The process's page of hints.
#[derive(Default)]
struct Page {
    hints: Option<Arc<Hints>>,
    asked_at: Option<Instant>,
}

const ASK_AGAIN: Duration = Duration::from_secs(60);

fn cpu_time() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default()
}

impl Workers {
    /// For the calls of the section with this name.
    pub fn new(name: &str) -> Self {
        Self { socket: socket(name), page: Arc::default() }
    }

    /// Makes the calling thread a worker. It waits while the daemon or the card is away, and returns
    /// only if it can never connect, as when it is not the section's `user`.
    pub fn serve(&self, mut handle: impl FnMut(&Call<'_>) -> Result<Vec<u8>, Status>) -> io::Error {
        loop {
            match UnixStream::connect(&self.socket) {
                Ok(socket) => _ = self.serve_on(&socket, &mut handle),
                Err(error)
                    if matches!(
                        error.kind(),
                        ErrorKind::NotFound | ErrorKind::ConnectionRefused
                    ) => {}
                Err(error) => return error,
            }
            std::thread::sleep(Duration::from_millis(100));
        }
    }

    /// Without Trimtab's scheduler there are none, and calls are served all the same. The daemon is
    /// then slow to say so, and so it is asked on another thread.
    fn hints(&self) -> Option<Arc<Hints>> {
        let mut page = self.page.lock().unwrap_or_else(PoisonError::into_inner);
        if page.hints.take_if(|hints| !hints.is_connected()).is_some() {
            page.asked_at = None;
        }
        if page.hints.is_none() && page.asked_at.is_none_or(|at| at.elapsed() > ASK_AGAIN) {
            page.asked_at = Some(Instant::now());
            let shared = Arc::clone(&self.page);
            let _ = std::thread::Builder::new().spawn(move || {
                let hints = Hints::connect().ok().map(Arc::new);
                shared.lock().unwrap_or_else(PoisonError::into_inner).hints = hints;
            });
        }
        page.hints.clone()
    }

    /// Serves the front end at the other end of a socket, until that fails or is closed.
    pub fn serve_on(
        &self,
        socket: &UnixStream,
        mut handle: impl FnMut(&Call<'_>) -> Result<Vec<u8>, Status>,
    ) -> io::Result<()> {
        let (mut reader, mut bytes) = (BufReader::new(socket), Vec::new());
        let hints = loop {
            match self.hints() {
                Some(hints) => break hints,
                None => serve_one(&mut reader, &mut bytes, None, &mut handle)?,
            }
        };
        let hint = hints.thread().ok();
        loop {
            serve_one(&mut reader, &mut bytes, hint.as_ref(), &mut handle)?;
        }
    }
}

fn serve_one(
    reader: &mut BufReader<&UnixStream>,
    bytes: &mut Vec<u8>,
    hint: Option<&ThreadHint<'_>>,
    handle: impl FnOnce(&Call<'_>) -> Result<Vec<u8>, Status>,
) -> io::Result<()> {
    if let Some(hint) = hint {
        // It has to run before it can learn that its call is not urgent.
        hint.clear();
        hint.set(Class::Latency);
    }
    let mut head = [0; HEAD];
    reader.read_exact(&mut head)?;
    let head = CallHead::read(head).ok_or(ErrorKind::InvalidData)?;
    let deadline = head.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    bytes.resize(usize::from(head.method) + head.request, 0);
    reader.read_exact(bytes)?;
    let (method, request) = bytes.split_at(head.method.into());
    let method = str::from_utf8(method).map_err(|_| ErrorKind::InvalidData)?;
    if let Some(hint) = hint {
        hint.set(head.class);
        deadline.into_iter().for_each(|due| hint.set_deadline(due));
        // The scheduler reads a hint only when it next looks at the thread.
        if head.class != Class::Latency {
            std::thread::yield_now();
        }
    }

    let began = cpu_time();
    let (code, reply) = match handle(&Call { method, request, deadline, class: head.class }) {
        Ok(reply) if reply.len() <= LONGEST => (0, reply),
        Ok(_) => (Code::ResourceExhausted as u8, b"the reply is over 4 MiB".to_vec()),
        Err(Status { code, message }) => (code as u8, message.bytes().take(1024).collect()),
    };
    let head = ReplyHead { code, cost: cpu_time() - began, length: reply.len() };
    reader.get_mut().write_all(&[&head.to_bytes()[..], &reply].concat())
}
