//! Services that go cold, for the warm subsystem.

use std::net::TcpStream;

use serde_json::Value;

use crate::cgroup::Cgroup;
use crate::guest::{Process, wait_until};
use crate::load::function::{self, Report};

pub fn config(cgroups: &str, rest: &str) -> String {
    format!("[[warm.target]]\ncgroups = '{cgroups}'\n{rest}\n")
}

pub fn status() -> Value {
    crate::offload::status()["warm"].take()
}

pub fn call(port: u16) -> Vec<Report> {
    function::call(TcpStream::connect(("127.0.0.1", port)).expect("a service"), 1)
}

/// Waits until every call has ended and has been learnt from.
pub fn await_idle() {
    let is_idle = |it: &Value| it["state"] != "called" && it["state"] != "warming";
    wait_until("the targets to be idle", || {
        status()["targets"].as_array().is_some_and(|all| all.iter().all(is_idle))
    });
}

impl Cgroup {
    /// Starts `trimtab-load function` in it.
    pub fn function(&self, port: u16, args: &str) -> Process {
        Process::ready(&self.enter(&format!("trimtab-load function 127.0.0.1:{port} {args}")))
    }

    /// Has the kernel take all of its memory that it can.
    pub fn chill(&self) {
        // It fails when it cannot find that much.
        let _ =
            std::fs::write(format!("{}/memory.reclaim", self.folder), self.get("memory.current"));
    }
}
