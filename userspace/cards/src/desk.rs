//! What one card is offered, and the host's part in each of those services.
//!
//! The card names a service only by its number, so it reaches nothing that the config does not list.

use std::fs;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use trimtab_link::services::{Note, State, dial};
use trimtab_link::window::{Porter, Streams};
use trimtab_machinery::board::{Notice, SERVICES, STAND_INS, StandIn};
use trimtab_machinery::lock;
use trimtab_subsystem::control;
use trimtab_subsystem::text::plain;

use crate::config::Service;
use crate::export::Mounts;
use crate::find_user;
use crate::report::ServiceStatus;

/// A Unix socket's file, which goes with it.
struct SocketFile(PathBuf);

impl Drop for SocketFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

/// What the host has while it listens for a service.
enum Door {
    StandIns(Vec<Notice<StandIn>>),
    Workers { _file: SocketFile },
}

struct Served {
    id: u64,
    service: Service,
    /// As the card last said in this session.
    state: Option<State>,
    door: Option<Result<Door, String>>,
    mounts: Mounts,
}

impl Served {
    fn open(&self, card: &str, streams: &Streams) -> Option<Result<Door>> {
        let stand_in = |service: &str, listener: TcpListener| {
            rustix::net::listen(&listener, 1024)?;
            let (fd, inode) = (listener.as_raw_fd(), rustix::fs::fstat(&listener)?.st_ino);
            let (service, card) = (service.to_owned(), card.to_owned());
            let listing = STAND_INS.post(StandIn { service, card, fd, inode, stalled: false });
            streams.listen(self.id, listener.into()).map(|()| listing)
        };
        let workers = |name: &str, user: &str| {
            let file = SocketFile(trimtab_worker::socket(name));
            // A worker that is refused gives up, so it must never find the socket while that is root's.
            let draft = SocketFile(file.0.with_extension("new"));
            let listener = control::listen(&draft.0.to_string_lossy(), 0o600)?;
            std::os::unix::fs::chown(&draft.0, Some(find_user(user)?.uid.as_raw()), None)?;
            std::fs::rename(&draft.0, &file.0)?;
            streams.listen(self.id, listener.into())?;
            Ok(Door::Workers { _file: file })
        };
        match &self.service {
            Service::Calls(calls) => Some(workers(&calls.name, &calls.user)),
            Service::Server(server) => {
                // A host may lack either kind of address.
                let loopbacks = [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()];
                let bound = loopbacks.into_iter().flat_map(|ip| TcpListener::bind((ip, 0)));
                let listed =
                    bound.map(|it| stand_in(&server.service, it)).collect::<io::Result<_>>();
                Some(listed.map(Door::StandIns).context("cannot listen in its place"))
            }
            _ => None,
        }
    }

    fn hear(&mut self, state: State, card: &str, streams: &Streams) {
        if !matches!(state, State::Ready | State::Stalled) {
            self.door = None;
            streams.unlisten(self.id);
        } else if self.door.is_none() {
            self.door = self.open(card, streams).map(|it| it.map_err(|cause| format!("{cause:#}")));
        }
        if let Some(Ok(Door::StandIns(all))) = &self.door {
            all.iter().for_each(|it| it.amend(|it| it.stalled = state == State::Stalled));
        }
        self.state = Some(state);
    }

    fn failure(&self) -> Option<String> {
        match (&self.service, &self.state, &self.door) {
            (Service::Server(server), ..)
                if !SERVICES.read(|it| Some(*it == server.service)).contains(&true) =>
            {
                Some("no [[steer.service]] has that name".to_owned())
            }
            (_, None, _) => {
                Some("the agent has not answered; it may be too old for this".to_owned())
            }
            (_, Some(State::Failed(cause)), _) => Some(format!("the agent says: {}", plain(cause))),
            (.., Some(Err(cause))) => Some(cause.clone()),
            _ => self.mounts.trouble(),
        }
    }
}

#[derive(Default)]
pub struct Desk {
    pub card: String,
    served: Vec<Served>,
    last_id: u64,
    streams: Option<Streams>,
}

impl Desk {
    pub fn is_empty(&self) -> bool {
        self.served.is_empty()
    }

    pub fn is_attached(&self) -> bool {
        self.streams.as_ref().is_some_and(Streams::is_open)
    }

    /// Takes back all but these services. One that stays as it is keeps its streams.
    pub fn keep_only(&mut self, card: &str, services: &[Service]) {
        let is_renamed = self.card != card;
        for gone in self.served.extract_if(.., |it| is_renamed || !services.contains(&it.service)) {
            let Some(streams) = &self.streams else { continue };
            Note::Withdraw(gone.id).send(streams);
            streams.withdraw(gone.id);
        }
        self.card = card.to_owned();
    }

    pub fn offer(&mut self, mut services: Vec<Service>) {
        services.retain(|new| self.served.iter().all(|it| it.service != *new));
        for service in services {
            self.last_id += 1;
            let offer = Note::Offer(self.last_id, service.offer());
            self.streams.iter().for_each(|streams| offer.send(streams));
            let (id, (state, door, mounts)) = (self.last_id, Default::default());
            self.served.push(Served { id, service, state, door, mounts });
        }
    }

    pub fn attach(&mut self, streams: Streams) {
        self.served.iter().for_each(|it| Note::Offer(it.id, it.service.offer()).send(&streams));
        self.streams = Some(streams);
    }

    pub fn status(&self) -> Vec<ServiceStatus> {
        let describe = |served: &Served| {
            let (kind, name) = served.service.label();
            let failure = served.failure().filter(|_| self.is_attached());
            let state = match served.state {
                _ if failure.is_some() => "failed",
                Some(State::Ready) => "ready",
                Some(State::Stalled) => "stalled",
                _ => "absent",
            };
            let streams = self.streams.as_ref().map(|it| it.tally(served.id)).unwrap_or_default();
            ServiceStatus { kind: kind.to_owned(), name, state: state.to_owned(), failure, streams }
        };
        self.served.iter().map(describe).collect()
    }
}

/// Answers a card for as long as its session lasts.
pub struct Clerk(pub Arc<Mutex<Desk>>);

impl Porter for Clerk {
    fn connect(&mut self, id: u64) -> io::Result<OwnedFd> {
        match lock(&self.0).served.iter().find(|it| it.id == id) {
            Some(Served { service: Service::Export(export), mounts, .. }) => mounts.start(export),
            Some(Served { service: Service::Outbound(outbound), .. }) => dial(outbound.to),
            _ => Err(io::ErrorKind::PermissionDenied.into()),
        }
    }

    fn note(&mut self, streams: &Streams, note: &[u8]) {
        let Some(Note::State(id, state)) = Note::read(note) else { return };
        let Desk { card, served, .. } = &mut *lock(&self.0);
        if let Some(served) = served.iter_mut().find(|it| it.id == id) {
            served.hear(state, card, streams);
        }
    }
}

impl Drop for Clerk {
    fn drop(&mut self) {
        lock(&self.0).served.iter_mut().for_each(|it| (it.state, it.door) = (None, None));
    }
}
