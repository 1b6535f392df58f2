//! Streams between a host and an agent in one process, over the model bus.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use trimtab_link::services::dial;
use trimtab_link::window::{Desk, Plug, Porter, Pump, Relay, Reply, Spec, Streams, attend};

const ECHO: u64 = 1;
const NOWHERE: u64 = 2;

/// The card's side, with the address of its server.
struct Card(SocketAddr, Option<Pump>);

impl Desk for Card {
    fn request(&mut self, _: usize, request: &[u8], reply: Reply) {
        reply.send(&mut Vec::new(), |buffer| buffer.extend(request));
    }

    fn plug(&mut self, plug: Plug) {
        self.1 = Some(plug.start(Card(self.0, None)).unwrap());
    }
}

impl Porter for Card {
    fn connect(&mut self, service: u64) -> io::Result<OwnedFd> {
        if service == ECHO { dial(self.0) } else { Err(io::ErrorKind::NotFound.into()) }
    }

    fn note(&mut self, _: &Streams, _: &[u8]) {}
}

fn listener() -> (SocketAddr, TcpListener) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    (listener.local_addr().unwrap(), listener)
}

#[track_caller]
fn wait_until(holds: impl Fn() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < Duration::from_secs(60));
        std::thread::sleep(Duration::from_millis(2));
    }
}

struct Rig {
    relay: Relay,
    streams: Streams,
    stop: Arc<AtomicBool>,
    agent: JoinHandle<()>,
}

impl Rig {
    fn new() -> Self {
        let (folder, (echo, server)) = (tempfile::tempdir().unwrap(), listener());
        std::thread::spawn(move || {
            for client in server.incoming().flatten() {
                std::thread::spawn(move || io::copy(&mut &client, &mut &client));
            }
        });
        let spec: Spec = format!("model:{}/region", folder.path().display()).parse().unwrap();
        let relay = Relay::start(spec.open().unwrap(), Duration::from_secs(5), |_| {}).unwrap();
        let (bus, stop) = (spec.open().unwrap(), Arc::new(AtomicBool::new(false)));
        let stopped = Arc::clone(&stop);
        let agent = std::thread::spawn(move || _ = attend(&bus, &stopped, || Card(echo, None)));
        relay.invite();
        wait_until(|| relay.session().is_some());
        let streams = relay.session().unwrap().streams(|| Card(echo, None)).unwrap();
        Self { relay, streams, stop, agent }
    }

    fn door(&self, service: u64) -> impl Fn() -> TcpStream + Sync + use<> {
        let (address, listener) = listener();
        self.streams.listen(service, listener.into()).unwrap();
        move || TcpStream::connect(address).unwrap()
    }
}

fn assert_echoes(client: &TcpStream, length: usize) {
    let sent: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(..)).take(length).collect();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            (&mut &*client).write_all(&sent).unwrap();
            client.shutdown(Shutdown::Write).unwrap();
        });
        let mut back = Vec::new();
        (&mut &*client).read_to_end(&mut back).unwrap();
        assert!(back == sent, "{} of {length} bytes came back", back.len());
    });
}

#[test]
fn bytes_and_ends_cross_both_ways_and_a_stream_that_is_not_read_holds_up_nothing() {
    let rig = Rig::new();
    let (connect, tally) = (rig.door(ECHO), || rig.streams.tally(ECHO));
    let mut deaf = connect();
    deaf.set_write_timeout(Some(Duration::from_millis(300))).unwrap();
    while deaf.write(&[0; 1 << 16]).is_ok() {}

    std::thread::scope(|scope| {
        for length in [0, 1, 63, 64, 65, 30_000, 1 << 20] {
            let connect = &connect;
            scope.spawn(move || assert_echoes(&connect(), length));
        }
        let (session, patience) = (rig.relay.session().unwrap(), Duration::from_secs(60));
        let step =
            session.exchange(rig.relay.claim(0), false, patience, |it| it.push(7), <[u8]>::to_vec);
        assert_eq!(step, Ok(vec![7]));
    });
    wait_until(|| tally().open == 1);
    assert_eq!((tally().opened, tally().broken), (8, 0));
}

#[test]
fn a_refusal_a_withdrawal_and_a_lost_agent_are_errors_and_never_a_clean_end() {
    let rig = Rig::new();
    let ends = |mut client: TcpStream| client.read(&mut [0]).map_err(|error| error.kind());
    let used = |mut client: TcpStream| {
        client.write_all(b"x").and_then(|()| client.read_exact(&mut [0])).unwrap();
        client
    };
    assert_eq!(ends(rig.door(NOWHERE)()), Err(io::ErrorKind::ConnectionReset));
    assert_eq!(rig.streams.tally(NOWHERE).broken, 1);
    let client = used(rig.door(ECHO)());
    rig.streams.withdraw(ECHO);
    assert_eq!(ends(client), Err(io::ErrorKind::ConnectionReset));

    let client = used(rig.door(ECHO)());
    rig.stop.store(true, Relaxed);
    rig.agent.join().unwrap();
    assert_eq!(ends(client), Err(io::ErrorKind::ConnectionReset));
    assert!(!rig.streams.is_open());
}
