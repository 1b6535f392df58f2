//! A small service in front of memcached, and a crowd of members that are barely busy.

use std::collections::VecDeque;
use std::hint::black_box;
use std::io::{Read, Write};
use std::os::unix::net::{UnixDatagram, UnixStream};

use super::memory::{PAGE, anonymous};
use super::{Latency, Work, now, sleep_until};

pub const API_SOCKET: &str = "/tmp/api.sock";
pub const CACHE_SOCKET: &str = "/tmp/memcached.sock";
/// What the service takes for a request's due time to mean "report, and start counting afresh".
pub const REPORT: u64 = 0;

const HEAP: usize = 256 << 20;
const WORK_NS: u64 = 100_000;
const SESSION_BYTES: usize = 16 << 10;
const SESSION_NS: u64 = 1_500_000_000;
const KEYS: u64 = 1000;

fn ask(cache: &mut UnixStream, request: &[u8], end: &str) {
    cache.write_all(request).expect("memcached");
    let (mut reply, mut length) = ([0; 512], 0);
    while !reply[..length].ends_with(end.as_bytes()) {
        let more = cache.read(&mut reply[length..]).expect("memcached");
        assert!(more > 0, "memcached hung up");
        length += more;
    }
}

/// Each request is a datagram with its due time. It costs some work, a get from memcached, and a
/// session that is kept for a while, so CPU and memory both follow the load.
pub fn api(cached_mib: usize) -> ! {
    let mut cache = UnixStream::connect(CACHE_SOCKET).expect("memcached");
    for key in 0..cached_mib * 4 {
        let set =
            [format!("set big{key} 0 0 250000\r\n").as_bytes(), &[b'x'; 250_000], b"\r\n"].concat();
        ask(&mut cache, &set, "\r\n");
    }
    (0..KEYS).for_each(|key| {
        ask(&mut cache, format!("set {key} 0 0 100\r\n{:100}\r\n", "").as_bytes(), "\r\n")
    });
    anonymous(HEAP, true).iter_mut().step_by(PAGE).for_each(|byte| *byte = 1);
    let (socket, work) = (UnixDatagram::bind(API_SOCKET).expect("a socket"), Work::calibrate());
    println!("ready");

    let (mut sessions, mut latencies, mut request) = (VecDeque::new(), Vec::new(), [0; 8]);
    loop {
        socket.recv(&mut request).expect("a request");
        let due = u64::from_ne_bytes(request);
        if due == REPORT {
            println!("{}", serde_json::json!(latencies.drain(..).collect::<Latency>()));
            continue;
        }
        work.run(WORK_NS);
        ask(&mut cache, format!("get {}\r\n", due % KEYS).as_bytes(), "END\r\n");
        sessions.push_back((due + SESSION_NS, black_box(vec![1u8; SESSION_BYTES])));
        // A few at a time, so that no request pays for many.
        for _ in 0..8 {
            if sessions.front().is_some_and(|(end, _)| *end < due) {
                sessions.pop_front();
            }
        }
        latencies.push(now() - due);
    }
}

/// Puts a process in each of the cgroups `shop/0`, `shop/1` and so on. Each runs briefly in every
/// period, and once a minute has a burst that runs it out of quota.
pub fn crowd(members: u64) -> ! {
    const PERIOD: u64 = 100_000_000;
    let (work, start) = (Work::calibrate(), now());
    for member in 0..members {
        // SAFETY: this process has one thread, so its child may do anything.
        let child = unsafe { libc::fork() };
        if child != 0 {
            crate::guest::write(
                &format!("/sys/fs/cgroup/shop/{member}/cgroup.procs"),
                &child.to_string(),
            );
            continue;
        }
        loop {
            let period = (now() - start) / PERIOD + 1;
            sleep_until(start + period * PERIOD + PERIOD * member / members);
            work.run(if (period + member * 600 / members).is_multiple_of(600) {
                8_000_000
            } else {
                10_000
            });
        }
    }
    println!("ready");
    loop {
        std::thread::park();
    }
}
