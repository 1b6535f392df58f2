//! Whether a server on the card listens, and whether it keeps accepting.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use trimtab_link::services::State;
use trimtab_link::window::Tally;

/// A server that leaves connections waiting for this long, and shows no sign of accepting, has hung.
const STALL: Duration = Duration::from_millis(400);

/// The address and the queue in a line of /proc/net/tcp or tcp6, if that is a listener's.
fn listener(line: &str) -> Option<(SocketAddr, u64)> {
    let [_, local, _, "0A", queues, ..] = line.split_whitespace().collect::<Vec<_>>()[..] else {
        return None;
    };
    let (ip, port) = local.split_once(':')?;
    let word = |at: usize| Some(u32::from_str_radix(ip.get(at..at + 8)?, 16).ok()?.to_ne_bytes());
    let bytes = (0..ip.len()).step_by(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    let ip = <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from);
    let ip = ip.or_else(|_| <[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from)).ok()?;
    let queued = u64::from_str_radix(queues.split_once(':')?.1, 16).ok()?;
    Some((SocketAddr::new(ip.to_canonical(), u16::from_str_radix(port, 16).ok()?), queued))
}

/// Every listening socket, with the connections that it has yet to accept.
pub fn listeners() -> Vec<(SocketAddr, u64)> {
    use std::io::{BufRead, BufReader};

    let files = ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().flat_map(std::fs::File::open);
    // The kernel lists these first, so its connections are not read.
    let each = |file| BufReader::new(file).lines().skip(1).map_while(|line| listener(&line.ok()?));
    files.flat_map(each).collect()
}

pub struct Server {
    pub address: SocketAddr,
    queued: u64,
    tally: Tally,
    kept_up_at: Instant,
}

impl Server {
    pub fn new(address: SocketAddr) -> Self {
        Self { address, queued: 0, tally: Tally::default(), kept_up_at: Instant::now() }
    }

    pub fn look(&mut self, listeners: &[(SocketAddr, u64)], tally: Tally, now: Instant) -> State {
        let takes_it = |at: SocketAddr| {
            let is_wild = at.ip().is_unspecified() && (at.is_ipv6() || self.address.is_ipv4());
            at.port() == self.address.port() && (is_wild || at.ip() == self.address.ip())
        };
        let queues = listeners.iter().filter(|it| takes_it(it.0)).map(|it| it.1);
        let queued = queues.reduce(u64::saturating_add);
        let before = std::mem::replace(&mut self.queued, queued.unwrap_or(0));
        let earlier = std::mem::replace(&mut self.tally, tally);
        // Busy clients can keep a queue at one length. A full one does not grow either, but says nothing.
        let is_serving = before + tally.opened.saturating_sub(earlier.opened) > self.queued
            && tally.sent_bytes > earlier.sent_bytes;
        if self.queued == 0 || self.queued < before || is_serving {
            self.kept_up_at = now;
        }
        match queued {
            None => State::Absent,
            Some(_) if now - self.kept_up_at >= STALL => State::Stalled,
            Some(_) => State::Ready,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_server_is_ready_until_it_leaves_a_connection_waiting_or_closes() {
        let socket = TcpListener::bind("127.0.0.1:0").unwrap();
        let (mut server, began) = (Server::new(socket.local_addr().unwrap()), Instant::now());
        let (address, mut tally) = (server.address, Tally::default());
        let mut look = |tally: Tally, at: Instant| server.look(&listeners(), tally, at);
        assert_eq!(look(tally, began), State::Ready);
        let _client = TcpStream::connect(address).unwrap();
        assert_eq!(look(tally, began + STALL), State::Stalled);
        (tally.opened, tally.sent_bytes) = (5, 100);
        assert_eq!(look(tally, began + STALL), State::Ready, "others have come and been answered");
        tally.opened += 5;
        assert_eq!(look(tally, began + 2 * STALL), State::Stalled);
        let _accepted = socket.accept().unwrap();
        assert_eq!(look(tally, began + 2 * STALL), State::Ready);
        drop(socket);
        assert_eq!(look(tally, began + 2 * STALL), State::Absent);
    }
}
