//! Requests that threads take from sockets, and their deadlines.

use std::io::{Read, Write};
use std::net::{TcpStream, UdpSocket};
use std::time::Instant;

use trimtab_tests::daemon::{Daemon, sched};
use trimtab_tests::guest::{Process, rates, sh, wait_for};
use trimtab_tests::load::mix::Report;

use super::rules;
use crate::{as_realtime, assert_near, spin};

#[test(RULES)]
fn a_worker_that_goes_from_a_long_request_to_a_short_one_starts_afresh() {
    let daemon = Daemon::shared(&sched("shinjuku", "params = { requests = false }"));
    // So few workers are seldom asleep, and each has served long requests since it last was.
    let p50 = || {
        let _long = spin("--threads 2 --burst-us 1000");
        let args =
            "--tcp --load 0.5 --overhead-us 20 --long-share 0 --workers 1 --burst 40 --seconds 0.3";
        sh(&format!("trimtab-load mix {args}")).json::<Report>().short.p50
    };
    let (unseen, before) = (p50(), daemon.count("/requests"));
    assert_eq!(before, 0);
    daemon.swap("shinjuku").ok();
    let seen = p50();
    println!("a median of {unseen:.0} µs, and {seen:.0} µs with requests seen");
    assert!(seen * 5.0 < unseen);

    let attached = || sh("bpftool link show").ok().contains("sock_recv_length");
    assert!(attached());
    daemon.swap("fair").ok();
    assert!(!attached(), "a plan that has no use for the hook pays for it");
    daemon.finish();
}

#[test(RULES)]
fn a_port_gives_memcached_the_class_of_each_request() {
    let daemon = Daemon::shared(&sched("fair", ""));
    let _server = Process::spawn(
        "memcached --user root --threads 1 --listen 127.0.0.1:7001,127.0.0.1:7002 --udp-port 7001",
    );
    let mut clients = [7001, 7002]
        .map(|port| wait_for("memcached", || TcpStream::connect(("127.0.0.1", port)).ok()));
    let ask = |client: &mut TcpStream| {
        let began = Instant::now();
        // Work enough that it is still at it when its class changes.
        client.write_all(b"stats settings\r\n").unwrap();
        assert!(client.read(&mut [0; 8192]).unwrap() > 0);
        let taken = began.elapsed().as_secs_f64() * 1e3;
        std::thread::sleep(std::time::Duration::from_millis(3));
        taken
    };
    let classes = [
        ("tools", "threads = ['guest-tests', 'sh', 'trimtab']"),
        ("fast", "ports = [7001]"),
        ("hog", "threads = ['hog']"),
    ];
    daemon.reload(&rules("max_wait = '50ms'", &classes)).ok();
    clients.iter_mut().for_each(|client| _ = ask(client));
    let _hog = spin("--name hog --burst-us 1000");
    as_realtime(|| {
        let times = [0, 0, 1].map(|port| ask(&mut clients[port]));
        println!("{times:.2?} ms");
        assert!(times[0] < 2.0 && times[1] < 2.0 && times[2] > 20.0);
        // Once it has answered and slept, it is ready for the earlier class again.
        std::thread::sleep(std::time::Duration::from_millis(200));
        assert!(ask(&mut clients[0]) < 2.0);
    });

    // A datagram to a server is a request, and the answer that a client reads is none.
    let (server, client) =
        (UdpSocket::bind("127.0.0.1:7003").unwrap(), UdpSocket::bind("127.0.0.1:0").unwrap());
    let before = daemon.count("/requests");
    client.send_to(b"?", "127.0.0.1:7003").unwrap();
    server.send_to(b"!", server.recv_from(&mut [0]).unwrap().1).unwrap();
    client.recv(&mut [0]).unwrap();
    assert_eq!(daemon.count("/requests"), before + 1);
    daemon.reload("[sched]").ok();
    daemon.finish();
}

#[test(RULES)]
fn the_request_that_is_due_first_runs_first() {
    let classes = [
        ("tools", "threads = ['guest-tests', 'sh', 'trimtab', 'unshare']"),
        ("dated", "order = 'deadline'\ndeadline = '100ms'"),
    ];
    let daemon = Daemon::shared(&rules("", &classes));
    let plain = spin("--burst-us 200");
    for (command, expected) in [
        ("trimtab-load spin --burst-us 200", 0.5),
        ("trimtab-load spin --burst-us 200 --due-us 1000000", 0.0),
        (
            "unshare --time --monotonic 1000 --kill-child trimtab-load spin --burst-us 200 --due-us 1000",
            1.0,
        ),
    ] {
        let _other = Process::ready(command);
        assert_near(command, 1.0 - rates(0.08, || [plain.cpu_time()])[0], expected, 0.1);
    }
    daemon.reload("[sched]").ok();
    daemon.finish();
}
