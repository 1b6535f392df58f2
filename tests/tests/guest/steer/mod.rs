//! The steer subsystem, with memcached as the unmodified server.

mod choices;
mod mistakes;

use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use rustix::process::Signal;
use trimtab_tests::cgroup::Cgroup;
use trimtab_tests::daemon::Daemon;
use trimtab_tests::guest::{Process, sh, wait_until};
use trimtab_tests::steer::{ADDRESS, await_backends, config, server_of, status, visit};

/// The servers are dropped first, and the parent last.
struct Farm<const N: usize> {
    servers: [Process; N],
    cgroups: [Cgroup; N],
    _parent: Cgroup,
}

impl<const N: usize> Farm<N> {
    fn new(host: &str) -> Self {
        let _parent = Cgroup::new("web");
        let cgroups: [Cgroup; N] =
            std::array::from_fn(|index| Cgroup::new(&format!("web/{index}")));
        let servers =
            std::array::from_fn(|index| cgroups[index].memcached(&format!("{host}:900{index}")));
        Self { servers, cgroups, _parent }
    }

    /// How many of so many new connections each server answers. They stay open meanwhile.
    fn split(&self, address: &str, count: usize) -> [usize; N] {
        let open: Vec<TcpStream> =
            (0..count).map(|_| TcpStream::connect(address).unwrap()).collect();
        let pids: Vec<u32> = open.iter().map(|it| server_of(it).unwrap()).collect();
        self.servers
            .each_ref()
            .map(|server| pids.iter().filter(|pid| **pid == server.pid()).count())
    }
}

#[test(PORTS)]
fn servers_share_a_port_of_either_kind_and_keep_their_connections_when_the_daemon_dies() {
    let farm = Farm::<3>::new("[::]");
    let four = Cgroup::new("web/four");
    let old = four.memcached("127.0.0.1:9009");
    let mut daemon = Daemon::with_config(&config("[::]:8080", ""));
    await_backends(4);
    let split = farm.split("[::1]:8080", 30);
    assert!(
        split.iter().all(|count| *count >= 3) && split.iter().sum::<usize>() == 30,
        "{split:?}"
    );
    let kept = TcpStream::connect(ADDRESS).unwrap();
    assert_eq!(server_of(&kept).unwrap(), old.pid(), "memcached's IPv6 sockets take no IPv4");
    assert!(sh("trimtab status").ok().contains("closes if Trimtab stops"));

    daemon.process.signal(Signal::KILL);
    daemon.process.wait();
    wait_until("the port to close", || visit(ADDRESS).is_err());
    assert_eq!([server_of(&kept).unwrap(), visit("127.0.0.1:9009").unwrap()], [old.pid(); 2]);
    sh("trimtab restore").ok();
}

#[test(SYSTEMD)]
fn the_unit_may_take_another_users_sockets() {
    let farm = Farm::<2>::new("127.0.0.1");
    crate::systemd::start_with(1, &config(ADDRESS, ""));
    await_backends(2);
    wait_until("both to answer", || !farm.split(ADDRESS, 8).contains(&0));
    sh("dpkg -r trimtab && rm /etc/trimtab/trimtab.toml").ok();
    assert!(visit(ADDRESS).is_err());
}

#[test(STEERING)]
fn a_rolling_restart_fails_no_connection() {
    let (mut farm, done) = (Farm::<2>::new("127.0.0.1"), AtomicBool::new(false));
    let daemon = Daemon::with_config(&config("0.0.0.0:8080", ""));
    await_backends(2);
    let answers = std::thread::scope(|scope| {
        let client = scope.spawn(|| {
            let began = Instant::now();
            // The limit ends it if the test has failed.
            let goes_on = |_: &u32| !done.load(Relaxed) && began.elapsed().as_secs() < 20;
            let paced =
                |_| (visit(ADDRESS), std::thread::sleep(std::time::Duration::from_millis(2))).0;
            (0..).take_while(goes_on).map(paced).collect::<Vec<_>>()
        });
        for index in 0..2 {
            assert!(sh(&format!("trimtab drain web/{index}")).ok().contains("can be stopped"));
            assert_eq!(farm.split(ADDRESS, 6)[index], 0);
            farm.servers[index].signal(Signal::KILL);
            farm.servers[index].wait();
            let began = Instant::now();
            farm.servers[index] = farm.cgroups[index].memcached(&format!("127.0.0.1:900{index}"));
            wait_until("the new one to have traffic", || farm.split(ADDRESS, 6)[index] > 0);
            // The clock counts instructions, so this is the promise and no race.
            assert!(began.elapsed().as_secs_f64() < 1.0);
        }
        done.store(true, Relaxed);
        client.join().unwrap()
    });
    assert!(answers.len() > 20 && answers.iter().all(Result::is_ok), "{answers:?}");
    daemon.stop();
}

#[test(STEERING)]
fn a_server_that_hangs_stops_or_is_drained_gets_no_connection() {
    let mut farm = Farm::<2>::new("127.0.0.1");
    let daemon = Daemon::with_config(&config(ADDRESS, ""));
    await_backends(2);
    farm.servers[0].signal(Signal::STOP);
    let _caught = TcpStream::connect("127.0.0.1:9000").unwrap();
    await_backends(1);
    assert_eq!(farm.split(ADDRESS, 20), [0, 20]);
    assert!(sh("trimtab why web/0").ok().contains("has stopped accepting, with 1 waiting"));
    farm.servers[0].signal(Signal::CONT);
    await_backends(2);

    sh("trimtab drain web/0 --timeout 200ms").refused("still has 1 open");
    assert_eq!(farm.split(ADDRESS, 20), [0, 20]);
    sh("trimtab drain web/0 --undo").ok();
    wait_until("it to have its share", || farm.split(ADDRESS, 20)[0] > 5);

    // With the daemon stopped, this is BPF's doing alone.
    daemon.process.signal(Signal::STOP);
    farm.servers[1].signal(Signal::KILL);
    farm.servers[1].wait();
    assert_eq!(farm.split(ADDRESS, 20), [20, 0]);
    daemon.process.signal(Signal::CONT);
    sh("trimtab drain web --timeout 0s").refused("has no other backend");
    assert!(visit(ADDRESS).is_err() && status()["unserved"] == 1);
    sh("trimtab status").refused("has no backend that is ready");
    daemon.stop();
}
