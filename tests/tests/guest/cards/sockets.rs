//! Servers on cards behind one port, and connections from a card through the host.

use std::net::TcpStream;

use rustix::process::Signal;
use trimtab_tests::cards::Card;
use trimtab_tests::cgroup::Cgroup;
use trimtab_tests::daemon::Daemon;
use trimtab_tests::guest::{Process, sh, wait_until};
use trimtab_tests::steer::{ADDRESS, await_backends, config, server_of, visit};

#[test(CARDS)]
fn one_port_is_served_by_the_host_and_by_two_cards() {
    let (_web, cards) = (Cgroup::new("web"), ["a", "b"].map(Card::new));
    let local = Cgroup::new("web/local");
    let on_card =
        |card: &Card| Process::spawn(&card.enter("memcached -u nobody -t 1 -l 127.0.0.1:8000"));
    let servers = [local.memcached("127.0.0.1:9000"), on_card(&cards[0]), on_card(&cards[1])];
    let section = "[[card.server]]\nservice = 'web'\naddress = '127.0.0.1:8000'";
    let sections = cards.each_ref().map(|card| card.config(section)).concat();
    let daemon = Daemon::with_config(&(config(ADDRESS, "") + &sections));
    let [first, _second] = cards.each_ref().map(Card::agent);
    let split = || {
        let open: Vec<TcpStream> = (0..12).map(|_| TcpStream::connect(ADDRESS).unwrap()).collect();
        let pids: Vec<u32> = open.iter().map(|it| server_of(it).unwrap()).collect();
        servers.each_ref().map(|server| pids.contains(&server.pid()))
    };
    await_backends(3);
    assert_eq!(split(), [true; 3]);

    assert!(sh("trimtab drain card:a").ok().contains("can be stopped"));
    assert_eq!(split(), [true, false, true]);
    sh("trimtab drain card:a --undo").ok();

    servers[2].signal(Signal::STOP);
    sh(&cards[1].enter("bash -c ': >/dev/tcp/127.0.0.1/8000'")).ok();
    await_backends(2);
    assert_eq!(split(), [true, true, false]);
    servers[2].signal(Signal::CONT);
    await_backends(3);

    drop(first);
    await_backends(2);
    assert_eq!(split(), [true, false, true]);
    daemon.stop();
}

#[test(CARDS)]
fn a_card_connects_out_only_where_the_config_allows() {
    let (card, db) = (Card::new("nic"), Cgroup::new("db"));
    let server = db.memcached("127.0.0.1:9000");
    wait_until("memcached", || visit("127.0.0.1:9000").is_ok());
    let allowed = "[[card.outbound]]\nlisten = '127.0.0.1:7000'\nto = '127.0.0.1:9000'";
    let (daemon, _agent) = (Daemon::with_config(&card.config(allowed)), card.agent());
    card.await_ready();
    let ask = |port: u16| {
        let script = format!(
            r"exec 3<>/dev/tcp/127.0.0.1/{port} && printf 'stats\r\nquit\r\n' >&3 && cat <&3"
        );
        sh(&card.enter(&format!("bash -c \"{script}\"")))
    };
    assert!(ask(7000).ok().contains(&format!("STAT pid {}", server.pid())));
    ask(9000).refused("Connection refused");
    drop(server);
    sh(&card.enter("bash -c 'cat </dev/tcp/127.0.0.1/7000'")).refused("reset by peer");
    daemon.reload(&card.config("")).ok();
    wait_until("the way out to close", || ask(7000).err.contains("Connection refused"));
    daemon.stop();
}
