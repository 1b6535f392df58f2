//! An application for the limits subsystem, and its limits as the kernel has them.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::cgroup::Cgroup;
use crate::daemon::request;
use crate::guest::{Process, sh, wait_until};
use crate::load::memory::Report;

pub const MIB: f64 = 1048576.0;

/// The members come first, so that they are removed before their parent.
pub struct App<const N: usize> {
    pub members: [Cgroup; N],
    pub parent: Cgroup,
}

impl<const N: usize> App<N> {
    pub fn new(names: [&str; N]) -> Self {
        let parent = Cgroup::new("shop");
        Self { members: names.map(|name| Cgroup::new(&format!("shop/{name}"))), parent }
    }

    /// Waits until every member's limits are those of an idle one.
    #[track_caller]
    pub fn await_shrunk(&self) {
        let shrunk = |member: &Cgroup| member.cpu_limit() <= 0.1 && member.slack_mib() <= 128.0;
        wait_until("idle members to shrink", || self.members.iter().all(shrunk));
    }
}

/// A config for [`App`], with `rest` under its `[[limits.app]]`.
pub fn config(cpu: f64, mib: u32, rest: &str) -> String {
    format!(
        "[[limits.app]]\nname = 'shop'\ncgroups = ['shop/*']\ncpu = {cpu}\nmemory = '{mib}MiB'\n{rest}\n"
    )
}

/// Lends the daemon shares of budgets, as a cluster's node does.
#[track_caller]
pub fn lend(shares: &[&Value], span: &str) {
    request(&json!({ "request": "lease", "apps": shares, "valid_for": span })).expect("a lease");
}

/// A file that reads as zeros with no I/O, and is in nobody's page cache yet.
pub fn blank_file(name: &str, mib: u32) -> String {
    let path = format!("/var/tmp/{name}");
    sh(&format!("rm -f {path} && fallocate -l {mib}M {path}")).ok();
    path
}

impl Cgroup {
    /// `cpu.max` in CPUs; infinite for none.
    pub fn cpu_limit(&self) -> f64 {
        let text = self.get("cpu.max");
        let (quota, period) = text.split_once(' ').expect("two words");
        quota.parse().unwrap_or(f64::INFINITY) / period.parse::<f64>().expect("a period")
    }

    /// A file that holds bytes; infinite for "max".
    pub fn mib(&self, file: &str) -> f64 {
        self.get(file).parse().unwrap_or(f64::INFINITY) / MIB
    }

    pub fn slack_mib(&self) -> f64 {
        self.mib("memory.high").min(self.mib("memory.max")) - self.mib("memory.current")
    }

    pub fn oom_kills(&self) -> f64 {
        self.number("memory.events", "oom_kill")
    }

    pub fn refaulted_mib(&self) -> f64 {
        self.number("memory.stat", "workingset_refault_file") / 256.0
    }

    /// Starts `trimtab-load spin` in it, and waits until its limits are the policy's again. A program
    /// that starts is shown the whole allowance, which a test could take for a decision.
    #[track_caller]
    pub fn spin_within_limits(&self, args: &str) -> Process {
        let task = self.spin(args);
        self.await_own_limits();
        task
    }

    #[track_caller]
    pub fn await_own_limits(&self) {
        let why = format!("trimtab why {}", self.folder);
        wait_until("a start to be over", || !sh(&why).ok().contains("shown its whole allowance"));
    }

    /// Starts `trimtab-load allocate` in it, waiting to be told to go.
    pub fn allocator(&self, args: &str) -> Process {
        Process::ready(&self.enter(&format!("trimtab-load allocate {args}")))
    }
}

impl Process {
    /// Has an allocator go. `None` if it is killed first.
    pub fn allocate(&mut self) -> Option<Report> {
        self.signal(Signal::USR1);
        serde_json::from_str(&self.line()).ok()
    }
}
