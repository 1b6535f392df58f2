//! The front end at its limits, with a client on loopback and one worker that the test holds back.

use std::io::{Read, Write};
use std::sync::mpsc;
use std::time::Instant;

use bytes::Bytes;
use h2::client::{ResponseFuture, SendRequest};
use http::{Request, Response};
use percent_encoding::percent_decode;
use trimtab_worker::wire::{CallHead, HEAD, LONGEST, ReplyHead};

use super::*;

const PATIENCE: Duration = Duration::from_secs(120);
const TOO_MANY: &str = "8 too many calls are waiting";

#[track_caller]
fn wait_until(holds: impl Fn() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < PATIENCE);
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// A request's body of this many bytes, its prefix included.
fn body(length: usize) -> Bytes {
    let mut body = vec![0; length];
    body[1..grpc::PREFIX].copy_from_slice(&((length - grpc::PREFIX) as u32).to_be_bytes());
    body.into()
}

/// The code and the message of a refusal, or `ok` where a reply begins.
fn outcome<T>(response: &Response<T>) -> String {
    let header = |name: &str| {
        let value = response.headers().get(name)?;
        Some(percent_decode(value.as_bytes()).decode_utf8_lossy())
    };
    let refusal = header("grpc-status").zip(header("grpc-message"));
    refusal.map_or("ok".to_owned(), |(code, message)| format!("{code} {message}"))
}

struct Rig {
    front: Front,
    address: std::net::SocketAddr,
    worker: std::os::unix::net::UnixStream,
}

impl Rig {
    fn new(longest_transfer: Duration) -> Self {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, mut pool) = (listener.local_addr().unwrap(), Pool::new(Duration::ZERO));
        pool.longest_transfer = longest_transfer;
        let front = Front::around(pool, listener).unwrap();
        let (worker, hired) = std::os::unix::net::UnixStream::pair().unwrap();
        worker.set_read_timeout(Some(PATIENCE)).unwrap();
        front.hire(hired).unwrap();
        Self { front, address, worker }
    }

    fn finish<T>(&self, work: impl Future<Output = T>) -> T {
        self.front.runtime.block_on(async { tokio::time::timeout(PATIENCE, work).await.unwrap() })
    }

    fn connect(&self) -> Client<'_> {
        let socket = self.finish(TcpStream::connect(self.address)).unwrap();
        socket.set_nodelay(true).unwrap();
        let (sender, connection) = self.finish(h2::client::handshake(socket)).unwrap();
        Client { rig: self, sender, connection: self.front.runtime.spawn(connection) }
    }

    fn held(&self) -> usize {
        (256 << 20) - self.front.pool.memory.available_permits()
    }

    /// Has the worker answer one call with this many bytes. It returns the call's method.
    fn serve(&self, length: usize) -> String {
        let (mut worker, mut head) = (&self.worker, [0; HEAD]);
        worker.read_exact(&mut head).unwrap();
        let head = CallHead::read(head).unwrap();
        let mut call = vec![0; usize::from(head.method) + head.request];
        worker.read_exact(&mut call).unwrap();
        worker.write_all(&ReplyHead { code: 0, cost: Duration::ZERO, length }.to_bytes()).unwrap();
        worker.write_all(&vec![0; length]).unwrap();
        String::from_utf8_lossy(&call[..head.method.into()]).into_owned()
    }

    /// Makes a call for the worker, 4,096 to wait and one more. The receiver gets their outcomes.
    fn crowd(&self) -> (Vec<Client<'_>>, mpsc::Receiver<String>) {
        let mut clients: Vec<Client<'_>> = (0..8).map(|_| self.connect()).collect();
        let (sender, outcomes) = mpsc::channel();
        for index in 0..4098 {
            let (call, sender) = (clients[index % 8].call("/crowd", body(8)), sender.clone());
            self.front.runtime.spawn(async move { call.await.map(|it| sender.send(outcome(&it))) });
        }
        assert_eq!(outcomes.recv_timeout(PATIENCE).unwrap(), TOO_MANY);
        (clients, outcomes)
    }
}

struct Client<'a> {
    rig: &'a Rig,
    sender: SendRequest<Bytes>,
    connection: tokio::task::JoinHandle<Result<(), h2::Error>>,
}

impl Client<'_> {
    fn begin(&mut self, method: &str) -> (ResponseFuture, h2::SendStream<Bytes>) {
        self.rig.finish(std::future::poll_fn(|task| self.sender.poll_ready(task))).unwrap();
        let request = Request::post(format!("http://card{method}"));
        let request = request.header("content-type", "application/grpc").body(()).unwrap();
        self.sender.send_request(request, false).unwrap()
    }

    /// Dropping the result cancels the call.
    fn call(&mut self, method: &str, body: Bytes) -> ResponseFuture {
        let (response, mut stream) = self.begin(method);
        stream.send_data(body, true).unwrap();
        response
    }
}

#[test]
fn the_call_after_4096_that_wait_is_refused_and_the_rest_are_served() {
    let rig = Rig::new(PATIENCE);
    let (_clients, outcomes) = rig.crowd();
    for _ in 0..4097 {
        rig.serve(0);
        assert_eq!(outcomes.recv_timeout(PATIENCE).unwrap(), "ok");
    }
    wait_until(|| rig.held() == 0);
}

#[test]
fn calls_whose_clients_hang_up_leave_their_places_while_the_worker_is_still_busy() {
    let rig = Rig::new(PATIENCE);
    rig.crowd().0.iter().for_each(|client| client.connection.abort());
    wait_until(|| rig.held() == 8);

    let call = rig.connect().call("/next", body(100));
    wait_until(|| rig.held() == 108);
    assert_eq!([rig.serve(0), rig.serve(0)], ["/crowd", "/next"]);
    assert_eq!(outcome(&rig.finish(call).unwrap()), "ok");
}

#[test]
fn requests_hold_at_most_256_mib_and_a_cancelled_one_frees_its_part_and_never_runs() {
    let rig = Rig::new(PATIENCE);
    let (mut client, large) = (rig.connect(), body(LONGEST));
    let mut calls = Vec::new();
    for count in 1..=64 {
        calls.push(client.call(&format!("/{count}"), large.clone()));
        wait_until(|| rig.held() == count * LONGEST);
    }
    let refused = rig.finish(client.call("/over", body(8))).unwrap();
    assert_eq!(outcome(&refused), "8 the card holds too many requests");

    calls.drain(1..63);
    wait_until(|| rig.held() == 2 * LONGEST);
    assert_eq!([rig.serve(0), rig.serve(0)], ["/1", "/64"]);
    wait_until(|| rig.held() == 0);
}

#[test]
fn replies_that_are_not_read_hold_at_most_256_mib() {
    let rig = Rig::new(PATIENCE);
    let mut client = rig.connect();
    let mut ask = || {
        let call = client.call("/large", body(8));
        rig.serve(LONGEST);
        rig.finish(call).unwrap()
    };
    let unread: Vec<_> = (0..64).map(|_| ask()).collect();
    assert!(unread.iter().all(|it| outcome(it) == "ok"));
    assert_eq!(outcome(&ask()), "8 the call has run, but the card holds too many replies");
    drop(unread);
    wait_until(|| rig.held() == 0);
}

#[test]
fn a_request_that_never_ends_is_refused() {
    let rig = Rig::new(Duration::from_millis(50));
    let mut client = rig.connect();
    let (call, mut stream) = client.begin("/endless");
    stream.send_data(body(8), false).unwrap();
    assert_eq!(outcome(&rig.finish(call).unwrap()), "4 the request has not ended in a minute");
    wait_until(|| rig.held() == 0);
}

#[test]
fn a_reply_that_is_never_read_is_reset() {
    let rig = Rig::new(Duration::from_millis(50));
    let mut client = rig.connect();
    let reply = std::thread::scope(|scope| {
        scope.spawn(|| rig.serve(LONGEST));
        // On a busy machine the request itself may take that long.
        let tries = std::iter::repeat_with(|| rig.finish(client.call("/large", body(8))).unwrap());
        tries.take(1000).find(|it| outcome(it) == "ok").unwrap()
    });
    wait_until(|| rig.held() == 0);
    let mut reply = reply.into_body();
    let error = std::iter::from_fn(|| rig.finish(reply.data())).find_map(Result::err);
    assert!(error.is_some_and(|it| it.is_reset()));
}
