//! Commands and subsystems on a host of a usual size, and on one of ten times that.

use std::net::TcpStream;

use super::cost::Cost;
use super::{Table, is_wanted};
use crate::cards::Card;
use crate::cgroup::Cgroup;
use crate::daemon::{Daemon, sched};
use crate::guest::{Process, rates, sh, wait_until};
use crate::offload::status;
use crate::{place, warm};

/// Services, each a cgroup with one process that listens and one that wakes ten times a second.
const SIZES: [usize; 2] = [30, 300];
/// Of each shared port.
const BACKENDS: usize = 10;

const COMMANDS: [&str; 11] = [
    "status",
    "why shop/*",
    "top --once --interval 100ms",
    "reload --dry-run",
    "warm shop",
    "drain shop/0",
    "trace --duration 1s /tmp/made/trace",
    "advise --duration 2s",
    "record --tasks --duration 1s /tmp/made/tasks",
    "predict /tmp/made/tasks fair",
    "trial shinjuku --metric waits:shop --duration 2s",
];

fn steering(count: usize) -> String {
    let service = |at: usize| {
        let cgroups: Vec<String> =
            (0..BACKENDS).map(|it| format!("shop/{}", at * BACKENDS + it)).collect();
        let listen = format!("listen = '127.0.0.1:{}'", 8000 + at);
        format!("[[steer.service]]\nname = 'web{at}'\n{listen}\ncgroups = {cgroups:?}\n")
    };
    (0..count / BACKENDS).map(service).collect()
}

/// The daemon's CPU and anonymous memory, once it has come to rest.
fn at_rest(daemon: Daemon) -> [f64; 2] {
    wait_until("it to be in force", || sh("trimtab status").code == Some(0));
    let share = || 100.0 * rates(3.0, || [daemon.process.cpu_time()])[0];
    let (_starting, cpu) = (share(), share());
    let memory = daemon.process.kib("RssAnon") as f64 / 1024.0;
    daemon.stop();
    [cpu, memory]
}

fn with_streams(count: usize) -> [f64; 2] {
    let card = Card::new("nic");
    let _peer = Process::ready("trimtab-load function 127.0.0.1:6999 --mib 0");
    let outbound = "[[card.outbound]]\nlisten = '127.0.0.1:6998'\nto = '127.0.0.1:6999'";
    let daemon = Daemon::with_config(&card.config(outbound));
    let _agent = Process::spawn("trimtab-agent --link file:/dev/shm/nic 2>/dev/null");
    card.await_ready();
    let _open: Vec<TcpStream> =
        (0..count).map(|_| TcpStream::connect("127.0.0.1:6998").expect("the agent")).collect();
    wait_until("the streams", || status()["cards"][0]["services"][0]["open"] == count);
    at_rest(daemon)
}

fn measure(count: usize) {
    let parent = Cgroup::new("shop");
    let members: Vec<Cgroup> = (0..count).map(|at| Cgroup::new(&format!("shop/{at}"))).collect();
    let serve = |(member, port): (&Cgroup, u16)| member.function(port, "--mib 0");
    let _servers: Vec<Process> = members.iter().zip(7000..).map(serve).collect();
    let _crowd = Process::ready(&format!("trimtab-load crowd {count}"));
    let sections = [steering(count), warm::config("shop/*", ""), place::config("shop/*", "")];
    let cells = |figures: [f64; 2]| Some(figures.map(|it| format!("{it:.1}")).into());
    let title = format!("With {count} services; instruction-counted");

    let table = Table::new(&title, &["The daemon with", "% of a CPU", "Anonymous MiB"]);
    table.row("no subsystem", cells(at_rest(Daemon::with_config(""))));
    for (name, config) in ["steer", "warm", "place"].into_iter().zip(&sections) {
        table.row(name, cells(at_rest(Daemon::with_config(config))));
    }
    table.row("a card's streams", cells(with_streams(count)));

    sh("rm -rf /tmp/made; mkdir /tmp/made").ok();
    let daemon = Daemon::with_config(&(sections.concat() + &sched("fair", "")));
    wait_until("it to be in force", || sh("trimtab status").code == Some(0));
    let table = Table::new(&title, &["Command", "Wall ms", "CPU ms", "Peak MiB"]);
    for line in COMMANDS {
        let cost = Cost::of(&line.split(' ').collect::<Vec<_>>(), 0);
        let figures = [cost.wall_ms, cost.cpu_ms, cost.peak_mib];
        table.row(line, Some(figures.map(|it| format!("{it:.0}")).into()));
    }
    daemon.stop();
    parent.set("cgroup.kill", "1");
}

pub fn run() {
    SIZES.into_iter().filter(|it| is_wanted(&it.to_string())).for_each(measure);
}
