//! Four nginx servers on one port, of which one has a busy neighbour.

use super::Table;
use crate::cgroup::Cgroup;
use crate::daemon::Daemon;
use crate::guest::{Process, read, sh, wait_until, write};
use crate::steer::{ADDRESS, await_backends, config};

const WAYS: [&str; 3] = ["SO_REUSEPORT", "HAProxy, leastconn", "least-loaded"];
const RUNS: usize = 3;

/// It has a CPU of its own, as does the neighbour of the first.
fn nginx(cgroup: &Cgroup, index: usize, listen: &str) -> Process {
    let path = format!("/tmp/nginx-{index}");
    write(
        &format!("{path}.conf"),
        &format!(
            "daemon off; master_process off; pid {path}.pid; events {{}}\n\
             http {{ access_log off; keepalive_timeout 0; server {{ listen {listen}; root /var/www/html; index index.nginx-debian.html; }} }}"
        ),
    );
    sh(&format!("rm -f {path}.pid")).ok();
    let server = Process::spawn(&cgroup.enter(&format!("taskset -c {index} nginx -c {path}.conf")));
    wait_until("nginx", || std::path::Path::new(&format!("{path}.pid")).exists());
    server
}

fn haproxy() -> Process {
    let servers: String = (0..4).map(|it| format!("server s{it} 127.0.0.1:900{it}\n")).collect();
    let timeouts = "timeout connect 5s\ntimeout client 5s\ntimeout server 5s";
    write(
        "/tmp/haproxy.cfg",
        &format!("listen web\nbind {ADDRESS}\nmode tcp\nbalance leastconn\n{timeouts}\n{servers}"),
    );
    let proxy = Process::spawn("haproxy -db -f /tmp/haproxy.cfg");
    wait_until("HAProxy", || read("/proc/net/tcp").contains(":1F90 00000000:0000 0A"));
    proxy
}

/// Requests a millisecond, and the median and the p99 in µs.
fn wrk() -> [f64; 3] {
    write(
        "/tmp/report.lua",
        "function done(all, latency) print(string.format('[%f, %d, %d]', all.requests / all.duration * 1e3, \
         latency:percentile(50), latency:percentile(99))) end",
    );
    let line = format!(
        "taskset -c 1-3 timeout -s INT 0.4 wrk -t 1 -c 8 -d 1 -s /tmp/report.lua http://{ADDRESS}/ | tail -n 1"
    );
    sh(&line).json()
}

pub fn run() {
    let table = Table::new(
        "wrk against four nginx servers, with a connection for each request; lock-step, the median of three runs",
        &["Shared by", "Requests/ms", "p50, µs", "p99, µs"],
    );
    let (_web, batch) = (Cgroup::new("web"), Cgroup::new("batch"));
    let cgroups = [0, 1, 2, 3].map(|index| Cgroup::new(&format!("web/{index}")));
    for way in WAYS.into_iter().filter(|it| super::is_wanted(it)) {
        let listen = |index: usize| match way == WAYS[0] {
            true => format!("{ADDRESS} reuseport"),
            false => format!("127.0.0.1:900{index}"),
        };
        let _servers = [0, 1, 2, 3].map(|index| nginx(&cgroups[index], index, &listen(index)));
        let _proxy = (way == WAYS[1]).then(haproxy);
        let daemon = (way == WAYS[2]).then(|| Daemon::with_config(&config(ADDRESS, "")));
        daemon.iter().for_each(|_| await_backends(4));
        let _neighbour = Process::ready(&batch.enter("taskset -c 0 trimtab-load spin"));
        wrk();
        let runs = [(); RUNS].map(|()| wrk());
        let [rate, median, tail] = [0, 1, 2].map(|at| {
            let mut figures = runs.map(|run| run[at]);
            figures.sort_by(f64::total_cmp);
            figures[RUNS / 2]
        });
        table.row(
            way,
            Some(vec![format!("{rate:.2}"), format!("{median:.0}"), format!("{tail:.0}")]),
        );
        daemon.into_iter().for_each(Daemon::stop);
    }
}
