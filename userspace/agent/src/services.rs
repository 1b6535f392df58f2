//! The card's part in what a host offers it: files, sockets and calls.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder};
use std::io;
use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use trimtab_front::Front;
use trimtab_link::services::{Note, Offer, State, dial};
use trimtab_link::window::{Porter, Streams};

use crate::listening::{Server, listeners};

/// How often servers are looked at, and what has failed is tried again.
const ROUND: Duration = Duration::from_millis(100);

enum Part {
    /// The streams have its socket.
    Listener,
    Server(Server),
    Front(Front),
}

struct Service {
    offer: Offer,
    part: Option<Part>,
    told: Option<State>,
}

/// By the host's numbers.
type All = BTreeMap<u64, Service>;

/// One session's.
pub struct Services {
    folder: PathBuf,
    all: Arc<Mutex<All>>,
    is_tended: bool,
}

fn lock(all: &Mutex<All>) -> MutexGuard<'_, All> {
    all.lock().unwrap_or_else(PoisonError::into_inner)
}

fn export(folder: &Path, name: &str) -> io::Result<UnixListener> {
    if name.contains('/') {
        return Err(io::ErrorKind::InvalidFilename.into());
    }
    let path = folder.join(format!("{name}.sock"));
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    // That of an earlier session.
    let _ = fs::remove_file(&path);
    let listener = UnixListener::bind(&path)?;
    fs::set_permissions(path, fs::Permissions::from_mode(0o600)).map(|()| listener)
}

fn start(id: u64, offer: &Offer, folder: &Path, streams: &Streams) -> Result<Part, String> {
    let listen = |socket: OwnedFd| streams.listen(id, socket).map(|()| Part::Listener);
    let (place, part) = match offer {
        Offer::Server(address) => return Ok(Part::Server(Server::new(*address))),
        Offer::Export(name) => {
            (folder.display().to_string(), export(folder, name).and_then(|it| listen(it.into())))
        }
        Offer::Outbound(address) => {
            (address.to_string(), TcpListener::bind(address).and_then(|it| listen(it.into())))
        }
        Offer::Calls(address, short) => {
            let front = TcpListener::bind(address).and_then(|it| Front::start(it, (*short).into()));
            (address.to_string(), front.map(Part::Front))
        }
        _ => return Err("this agent lacks such a service".to_owned()),
    };
    part.map_err(|error| format!("cannot listen at {place}: {error}"))
}

fn tend(all: &Mutex<All>, folder: &Path, streams: &Streams) {
    let listening = std::cell::LazyCell::new(listeners);
    for (id, service) in lock(all).iter_mut() {
        let part =
            service.part.take().map_or_else(|| start(*id, &service.offer, folder, streams), Ok);
        let state = match part.map(|part| service.part.insert(part)) {
            Ok(Part::Server(server)) => server.look(&listening, streams.tally(*id), Instant::now()),
            Ok(_) => State::Ready,
            Err(cause) => State::Failed(cause),
        };
        if service.told.replace(state.clone()).as_ref() != Some(&state) {
            Note::State(*id, state).send(streams);
        }
    }
}

impl Services {
    /// The exports' sockets go in the folder.
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.to_owned(), all: Arc::default(), is_tended: false }
    }
}

impl Porter for Services {
    fn connect(&mut self, service: u64) -> io::Result<OwnedFd> {
        match lock(&self.all).get(&service).and_then(|it| it.part.as_ref()) {
            Some(Part::Server(server)) => dial(server.address),
            Some(Part::Front(front)) => {
                let (ours, theirs) = UnixStream::pair()?;
                front.hire(theirs).map(|()| ours.into())
            }
            _ => Err(io::ErrorKind::NotFound.into()),
        }
    }

    fn note(&mut self, streams: &Streams, note: &[u8]) {
        match Note::read(note) {
            Some(Note::Offer(id, offer)) => {
                lock(&self.all).insert(id, Service { offer, part: None, told: None });
            }
            Some(Note::Withdraw(id)) => {
                lock(&self.all).remove(&id);
                streams.withdraw(id);
            }
            _ => return,
        }
        if !self.is_tended {
            let (all, folder, streams) =
                (Arc::clone(&self.all), self.folder.clone(), streams.clone());
            let rounds = move || {
                while streams.is_open() {
                    tend(&all, &folder, &streams);
                    std::thread::sleep(ROUND);
                }
            };
            self.is_tended = std::thread::Builder::new().spawn(rounds).is_ok();
        }
    }
}

impl Drop for Services {
    /// The ports must be free before the next session is offered them.
    fn drop(&mut self) {
        lock(&self.all).clear();
    }
}
