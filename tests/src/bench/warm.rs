//! A chain of three services that go cold between calls, with swap on a device as slow as a disk.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use rand::{Rng, SeedableRng, rngs::SmallRng};
use rand_distr::Exp1;

use super::{Table, is_wanted};
use crate::daemon::Daemon;
use crate::guest::{Process, read, sh, write};
use crate::limits::App;
use crate::load::{now, sleep_until};
use crate::warm::{config, status};

const SECOND: u64 = 1_000_000_000;
/// A service's memory is reclaimed this long after its call.
const LINGER: u64 = 2 * SECOND;
const CALLS: usize = 12;
/// The first of them do not count.
const LEARNING: usize = 5;

/// It renders a report from its records, and answers that it has no successor.
const NODE: &str = "const records = Array.from({ length: 100000 }, (_, id) => ({ id, name: `item ${id}`, price: id * 7 % 1000 }));
    require('http').createServer((_, reply) => {
        JSON.stringify(records.slice(0, 8000).sort((a, b) => a.price - b.price)).match(/item \\d+/g);
        reply.end('[]');
    }).listen(7002, '127.0.0.1', () => console.log('ready'));";

/// Each request takes 2 ms, and 32 are served at once.
const DISK: &str = "modprobe null_blk gb=1 memory_backed=1 irqmode=2 completion_nsec=2000000 hw_queue_depth=32 && \
    mkswap -q /dev/nullb0 && swapon /dev/nullb0";

/// Each stage's own time in milliseconds, from this one on.
fn get(port: u16, path: &str) -> Vec<f64> {
    let (began, mut socket) = (now(), TcpStream::connect(("127.0.0.1", port)).expect("a service"));
    socket.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).expect("a service");
    let reply = std::io::read_to_string(socket).expect("a reply");
    let later: Vec<f64> =
        serde_json::from_str(reply.rsplit('\n').next().unwrap_or_default()).expect("JSON");
    let all = [&[(now() - began) as f64 / 1e6], &later[..], &[0.0]].concat();
    all.windows(2).map(|pair| pair[0] - pair[1]).collect()
}

/// Answers at once, for as long as the benchmark runs.
fn serve_nothing() {
    let listener = TcpListener::bind("127.0.0.1:6999").expect("a free port");
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let _ = client.read(&mut [0; 1024]);
            let _ = client.write_all(b"HTTP/1.0 200 OK\r\n\r\n[]");
        }
    });
}

/// When each call is due, and to which stage.
fn schedule(pattern: &str) -> Vec<(u64, usize)> {
    let mut random = SmallRng::seed_from_u64(1);
    let mut calls = Vec::new();
    for stage in 0..if pattern == "each at random" { 3 } else { 1 } {
        let mut at = 0;
        for _ in 0..CALLS {
            let chance = (random.sample::<f64, _>(Exp1) * 14e9) as u64;
            at += if pattern == "a chain, every 20 s" { 20 * SECOND } else { 6 * SECOND + chance };
            calls.push((at, stage));
        }
    }
    calls.sort_unstable();
    calls
}

/// The pages that a service itself has waited for.
fn major_faults(service: &Process) -> u64 {
    let stat = read(&format!("/proc/{}/stat", service.pid()));
    stat.split(' ').nth(11).and_then(|it| it.parse().ok()).expect("a count")
}

/// Each stage's median time with the faults of that call, and the mean of all their memory in MiB.
fn measure(app: &App<3>, services: &[Process; 3], pattern: &str, goes_cold: bool) -> Vec<String> {
    let (start, is_chain) = (now(), pattern != "each at random");
    let (mut times, mut memory, mut chill_at) =
        ([const { Vec::new() }; 3], Vec::new(), [Some(start); 3]);
    for (at, stage) in schedule(pattern) {
        while now() < start + at {
            for (member, due) in app.members.iter().zip(&mut chill_at) {
                due.take_if(|at| goes_cold && *at <= now())
                    .into_iter()
                    .for_each(|_| member.chill());
            }
            memory.extend((times[0].len() >= LEARNING).then(|| app.parent.mib("memory.current")));
            sleep_until((start + at).min(now() + SECOND / 5));
        }
        let before = services.each_ref().map(major_faults);
        for (stage, time) in
            (stage..).zip(get(7000 + stage as u16, if is_chain { "/chain" } else { "/" }))
        {
            times[stage].push((time, major_faults(&services[stage]) - before[stage]));
            chill_at[stage] = Some(now() + LINGER);
        }
    }
    let cells = times.map(|mut all| {
        all[LEARNING..].sort_by(|a, b| a.0.total_cmp(&b.0));
        let (time, faults) = all[(LEARNING + CALLS) / 2];
        format!("{time:.1} [{faults}]")
    });
    let mean = memory.iter().sum::<f64>() / memory.len() as f64;
    cells.into_iter().chain([format!("{mean:.1}")]).collect()
}

pub fn run() {
    let table = Table::new(
        "The median first request of each stage in ms [its major faults], and their mean memory; instruction-counted",
        &["Calls, and services", "Python", "Python", "Node", "MiB", "Wrong guesses"],
    );
    serve_nothing();
    sh(DISK).ok();
    write("/var/tmp/stage.py", include_str!("stage.py"));
    write("/var/tmp/stage.js", NODE);
    sh("sync; echo 3 >/proc/sys/vm/drop_caches").ok();
    let app = App::new(["a", "b", "c"]);
    let lines = [
        "python3 /var/tmp/stage.py 7000 7001",
        "python3 /var/tmp/stage.py 7001 7002",
        "node /var/tmp/stage.js",
    ];
    let services = [0, 1, 2].map(|stage| Process::ready(&app.members[stage].enter(lines[stage])));
    (0..20).for_each(|_| drop(get(7000, "/chain")));
    for (pattern, way) in [
        ("a chain, at random", "always warm"),
        ("a chain, at random", "cold"),
        ("a chain, at random", "warmed"),
        ("a chain, every 20 s", "warmed"),
        ("each at random", "cold"),
        ("each at random", "warmed"),
    ] {
        if is_wanted(way) || is_wanted(&pattern.replace(',', "")) {
            let daemon = (way == "warmed").then(|| Daemon::with_config(&config("shop/*", "")));
            let figures = measure(&app, &services, pattern, way != "always warm");
            let wrong =
                daemon.as_ref().map_or("-".to_owned(), |_| status()["wrong_guesses"].to_string());
            table.row(
                &format!("{pattern}: {way}"),
                Some(figures.into_iter().chain([wrong]).collect()),
            );
            daemon.into_iter().for_each(Daemon::stop);
        }
    }
}
