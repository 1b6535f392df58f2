//! Small requests over TCP with a server that echoes them, and a steady flood of datagrams.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};

use rand::{Rng, SeedableRng, rngs::SmallRng};

use super::{Latency, now, sleep_until};

const REQUEST_BYTES: usize = 64;
/// As a server has. One socket's buffer would hold a flood back by itself.
const FLOOD_SOCKETS: usize = 32;
const PAUSE_NS: u64 = 7_000_000;

/// Serves one client after another.
pub fn echo(address: SocketAddr) -> ! {
    let listener = TcpListener::bind(address).expect("the port");
    println!("ready");
    loop {
        let (client, _) = listener.accept().expect("a client");
        let _ = client.set_nodelay(true).and_then(|()| std::io::copy(&mut &client, &mut &client));
    }
}

pub fn ask(address: SocketAddr, rounds: u32) -> Latency {
    let (mut server, mut bytes) =
        (TcpStream::connect(address).expect("a server"), [0; REQUEST_BYTES]);
    server.set_nodelay(true).expect("a socket");
    let round = |_| {
        sleep_until(now() + PAUSE_NS);
        let began = now();
        server.write_all(&bytes).and_then(|()| server.read_exact(&mut bytes)).expect("an answer");
        now() - began
    };
    (0..rounds).map(round).collect()
}

/// It never waits for room, and makes up for little lost time.
pub fn flood(address: SocketAddr, bytes: usize, per_second: u64) -> ! {
    let sockets = [(); FLOOD_SOCKETS].map(|()| UdpSocket::bind("0.0.0.0:0").expect("a socket"));
    sockets.iter().for_each(|socket| socket.set_nonblocking(true).expect("a socket"));
    let (mut random, datagram) = (SmallRng::seed_from_u64(address.port().into()), vec![0; bytes]);
    let mut due = now();
    println!("ready");
    loop {
        let _ = sockets[random.random_range(0..FLOOD_SOCKETS)].send_to(&datagram, address);
        // At random, or floods would fall into step with a full queue.
        due = due.max(now() - PAUSE_NS) + random.random_range(0..2_000_000_000 / per_second);
        sleep_until(due);
    }
}
