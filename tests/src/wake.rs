//! Soft-RoCE, and unmodified programs that use it.

use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use serde_json::Value;

use crate::guest::{Process, read, sh, wait_until};
use crate::load::Latency;

pub const ADDRESS: &str = "10.77.0.1";
/// Prefixes a command so that it has the shim.
pub const SHIM: &str = "env LD_PRELOAD=/usr/local/bin/libtrimtab_verbs.so";

pub fn status() -> Value {
    crate::offload::status()["wake"].take()
}

/// Makes the device `rxe0` on a veth of the guest's own, unless an earlier test has.
pub fn soft_roce() {
    if !std::path::Path::new("/sys/class/infiniband/rxe0").exists() {
        sh(&format!(
            "modprobe -a veth rdma_rxe ib_uverbs && ip link add roce type veth peer name roce-peer && \
             ip address add {ADDRESS}/24 dev roce && ip link set roce up && ip link set roce-peer up && \
             rdma link add rxe0 type rxe netdev roce"
        ))
        .ok();
    }
    wait_until("the address's GID", || {
        sh("cat /sys/class/infiniband/rxe0/ports/1/gids/1").out.contains("ffff:0a4d:0001")
    });
}

#[track_caller]
pub fn await_hooks() {
    wait_until("the hooks", || status()["modules"].as_array().is_some_and(|all| all.len() >= 3));
}

/// A server that is waiting for its client.
pub struct Pair {
    server: Process,
    client: String,
}

impl Pair {
    /// `line` is the same for both, but for the port and the address.
    pub fn listen(line: &str) -> Self {
        static PORT: AtomicU16 = AtomicU16::new(18000);
        let port = PORT.fetch_add(1, Relaxed);
        let server = Process::spawn(&format!("{line} -p {port} >/dev/null"));
        wait_until("a server", || {
            ["tcp", "tcp6"].iter().any(|table| {
                let is_ours =
                    |line: &str| line.contains(&format!(":{port:04X} ")) && line.contains(" 0A ");
                read(&format!("/proc/net/{table}")).lines().any(is_ours)
            })
        });
        Self { server, client: format!("{line} -p {port} {ADDRESS}") }
    }

    pub fn server(&self) -> &Process {
        &self.server
    }

    pub fn start(&self) -> Process {
        Process::spawn(&self.client)
    }

    /// What the client printed.
    #[track_caller]
    pub fn finish(mut self, mut client: Process) -> String {
        let output = client.rest();
        assert!(client.wait().success() && self.server.wait().success(), "{output}");
        output
    }

    #[track_caller]
    pub fn run(self) -> String {
        let client = self.start();
        self.finish(client)
    }
}

/// The line for `ib_send_lat -e`.
pub fn send_lat(prefix: &str, iterations: u32) -> String {
    format!("{prefix} ib_send_lat -e -F -d rxe0 -x 1 -n {iterations}")
}

/// Half of a round trip, from that program's report.
#[track_caller]
pub fn latency(report: &str) -> Latency {
    let numbers = |line: &str| line.split_whitespace().map(|word| word.parse().ok()).collect();
    match report.lines().filter_map(numbers).find(|row: &Vec<f64>| row.len() == 9).as_deref() {
        Some(&[_, count, _, max, p50, _, _, p99, _]) => {
            Latency { count: count as u64, p50, p99, max }
        }
        _ => panic!("no figures in {report}"),
    }
}
