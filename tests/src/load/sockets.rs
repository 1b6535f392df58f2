//! Requests over TCP, to a pool of threads that share one epoll descriptor.

use std::collections::VecDeque;
use std::io::{Read, Write};
use std::mem::MaybeUninit;
use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;

use rustix::event::epoll;

/// For short requests, and for long ones if they have their own.
pub const PORTS: [u16; 2] = [7001, 7002];
const CONNECTIONS: usize = 200;

pub struct Server {
    epoll: OwnedFd,
    connections: Vec<TcpStream>,
}

/// By port, each connection with the request that it last carried.
pub struct Client([VecDeque<(TcpStream, Option<usize>)>; 2]);

pub fn connect() -> (Server, Client) {
    let epoll = epoll::create(epoll::CreateFlags::CLOEXEC).expect("epoll");
    let mut server = Server { epoll, connections: Vec::new() };
    let clients = PORTS.map(|port| {
        let listener = TcpListener::bind(("127.0.0.1", port)).expect("a free port");
        let pair = |_| {
            let client = TcpStream::connect(("127.0.0.1", port)).expect("a connection");
            let (accepted, _) = listener.accept().expect("a connection");
            let key = epoll::EventData::new_u64(server.connections.len() as u64);
            epoll::add(
                &server.epoll,
                &accepted,
                key,
                epoll::EventFlags::IN | epoll::EventFlags::ET,
            )
            .expect("epoll");
            server.connections.push(accepted);
            (client, None)
        };
        (0..CONNECTIONS).map(pair).collect()
    });
    (server, Client(clients))
}

impl Server {
    /// Waits for a request, has it served, and answers. Returns which it was.
    pub fn serve(&self, work: impl FnOnce(usize)) -> Option<usize> {
        let mut ready = [MaybeUninit::<epoll::Event>::uninit()];
        let Ok(([event], _)) = epoll::wait(&self.epoll, &mut ready, None) else { return None };
        let (mut connection, mut index) =
            (&self.connections[{ event.data }.u64() as usize], [0; 8]);
        connection.read_exact(&mut index).ok()?;
        work(usize::from_ne_bytes(index));
        connection.write_all(b"k").ok().map(|()| usize::from_ne_bytes(index))
    }
}

impl Client {
    /// Sends a request on a connection whose last one is done, or on the oldest if there is none.
    pub fn send(&mut self, port: usize, index: usize, is_done: impl Fn(usize) -> bool) {
        let connections = &mut self.0[port];
        let free = connections.iter().position(|(_, last)| last.is_none_or(&is_done));
        let (mut connection, last) = connections.remove(free.unwrap_or(0)).expect("a connection");
        if last.is_some() {
            // With no connection free, this is what holds the generator back.
            connection.read_exact(&mut [0]).expect("an answer");
        }
        connection.write_all(&index.to_ne_bytes()).expect("a server");
        connections.push_back((connection, Some(index)));
    }
}
