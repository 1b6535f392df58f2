//! Servers that share a port, and clients for them.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;

use serde_json::Value;

use crate::cgroup::Cgroup;
use crate::guest::{Process, wait_until};

pub const ADDRESS: &str = "127.0.0.1:8080";

pub fn config(listen: &str, rest: &str) -> String {
    format!("[[steer.service]]\nname = 'web'\nlisten = '{listen}'\ncgroups = ['web/*']\n{rest}\n")
}

/// The first service's part of the status.
pub fn status() -> Value {
    crate::offload::status()["steer"]["services"][0].take()
}

pub fn await_backends(count: usize) {
    let is_ready = |it: &&Value| it["state"] == "ready";
    wait_until("the backends", || {
        status()["backends"]
            .as_array()
            .is_some_and(|all| all.iter().filter(is_ready).count() == count)
    });
}

impl Cgroup {
    /// Starts memcached in it, as another user.
    pub fn memcached(&self, addresses: &str) -> Process {
        Process::spawn(&self.enter(&format!("memcached -u nobody -t 1 -l {addresses}")))
    }
}

/// The process of the memcached at the other end.
pub fn server_of(connection: &TcpStream) -> std::io::Result<u32> {
    let mut connection = connection;
    connection.write_all(b"stats\r\n")?;
    let lines =
        BufReader::new(connection).lines().take_while(|it| !matches!(it.as_deref(), Ok("END")));
    let lines = lines.collect::<std::io::Result<Vec<String>>>()?;
    let pid = lines.iter().find_map(|line| line.strip_prefix("STAT pid ")?.parse().ok());
    pid.ok_or(std::io::ErrorKind::UnexpectedEof.into())
}

/// That of a new connection.
pub fn visit(address: &str) -> std::io::Result<u32> {
    server_of(&TcpStream::connect(address)?)
}
