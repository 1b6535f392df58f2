//! Measures an interface's egress with TCP to a peer that the user names, by packet size.

use std::io::{self, ErrorKind, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::mechanism::{Point, interface_index};
use anyhow::{Context, Result, ensure};
use socket2::{Domain, Socket, Type};

use super::{Args, Gauge, Trial};
use crate::config::is_interface_name;

const CONNECTIONS: u32 = 4;
/// The most that a segment may carry in each measurement. The last is whatever the path takes.
const SEGMENTS: [Option<u32>; 3] = [Some(200), Some(600), None];

fn connect(interface: &str, peer: SocketAddr, segment: Option<u32>) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(peer), Type::STREAM, None)?;
    socket.bind_device(Some(interface.as_bytes()))?;
    segment.map(|bytes| socket.set_tcp_mss(bytes)).transpose()?;
    socket.connect_timeout(&peer.into(), Duration::from_secs(5))?;
    socket.set_write_timeout(Some(Duration::from_millis(10)))?;
    // What is still queued at the end would otherwise run into the next measurement.
    socket.set_linger(Some(Duration::ZERO))?;
    Ok(socket)
}

fn unacknowledged(socket: &Socket) -> io::Result<u64> {
    let mut bytes: libc::c_int = 0;
    // SAFETY: this request writes one int.
    match unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) } {
        0 => Ok(bytes as u64),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Counts the bytes that the peer has acknowledged.
fn flood(mut socket: &Socket, trial: &Trial<'_>) -> io::Result<()> {
    let (zeros, mut written, mut counted) = (vec![0; 256 << 10], 0, 0);
    while trial.goes_on() {
        match socket.write(&zeros) {
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            count => written += count? as u64,
        }
        let delivered = written.saturating_sub(unacknowledged(socket)?);
        trial.done.fetch_add(
            delivered.saturating_sub(std::mem::replace(&mut counted, delivered)),
            Relaxed,
        );
    }
    Ok(())
}

pub fn measure(interface: &str, args: &Args, gauge: &Gauge) -> Result<Vec<Point>> {
    ensure!(
        is_interface_name(interface) && interface_index(interface).is_some(),
        "there is no such interface; for a disk, give its path, as in /dev/{interface}"
    );
    ensure!(!args.write, "--write is for a disk");
    let named = args.peer.as_deref().context(
        "it needs a peer to send to; run `trimtab profile --listen ADDRESS:PORT` there, and give that as --peer",
    )?;
    let peer = named.to_socket_addrs().ok().and_then(|mut found| found.next());
    let peer =
        peer.with_context(|| format!("the peer {named} is no HOST:PORT that can be found"))?;
    // Ethernet, IP, and TCP with timestamps.
    let headers = 14 + if peer.is_ipv4() { 20 } else { 40 } + 32;
    gauge.progress.set_length(SEGMENTS.len() as u64);
    let measure = |segment| {
        let sockets = (0..CONNECTIONS).map(|_| connect(interface, peer, segment));
        let sockets: Vec<Socket> =
            sockets.collect::<io::Result<_>>().with_context(|| format!("cannot reach {peer}"))?;
        let rate =
            gauge.rate(CONNECTIONS, |index, trial| flood(&sockets[index as usize], trial))?;
        let payload = sockets[0].tcp_mss()?;
        Ok(Point {
            size: u64::from(payload) + headers,
            reads: 0,
            per_second: rate / f64::from(payload),
        })
    };
    SEGMENTS.into_iter().map(measure).collect()
}

/// The peer's part: it reads and discards, until it is interrupted.
pub fn discard(address: SocketAddr) -> Result<()> {
    let listener =
        TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
    trimtab_subsystem::text::print(&format!(
        "discarding what comes to {}; Ctrl-C ends it",
        listener.local_addr()?
    ))?;
    let drain = |sender: TcpStream| {
        sender.set_read_timeout(Some(Duration::from_secs(10)))?;
        io::copy(&mut io::BufReader::with_capacity(256 << 10, sender), &mut io::sink())
    };
    // A fixed number of threads, since anyone who can reach the address may connect.
    std::thread::scope(|scope| {
        for _ in 0..2 * CONNECTIONS {
            scope.spawn(|| listener.incoming().flatten().for_each(|sender| _ = drain(sender)));
        }
    });
    Ok(())
}
