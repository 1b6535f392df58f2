//! A Trimtab daemon that lasts as long as a test, or that the tests of a module hand on.

use std::cell::RefCell;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::guest::{self, Process, Ran, read, sh, wait_for, wait_until, write};

pub const CONFIG: &str = "/tmp/trimtab.toml";
const LOG: &str = "/tmp/trimtab.log";

pub struct Daemon {
    pub process: Process,
    /// The kernel's count of attachments, once ours was made.
    attachment: u64,
    /// If it is shared, its status when this test took it.
    taken: Option<Value>,
}

thread_local! {
    /// The shared daemon, between two tests.
    static SHARED: RefCell<Option<Daemon>> = const { RefCell::new(None) };
}

/// Sends one request straight to the control socket, which is quicker than starting `trimtab`.
pub fn request(request: &Value) -> Option<Value> {
    let mut socket = UnixStream::connect("/run/trimtab/control.sock").ok()?;
    socket.write_all(format!("{request}\n").as_bytes()).ok()?;
    let mut line = String::new();
    BufReader::new(socket).read_line(&mut line).ok()?;
    serde_json::from_str::<Value>(&line).ok()?.get("Ok").cloned()
}

/// A `[sched]` section.
pub fn sched(policy: &str, rest: &str) -> String {
    format!("[sched]\npolicy = '{policy}'\n{rest}\n")
}

impl Daemon {
    pub fn start(policy: &str) -> Self {
        Self::with_config(&sched(policy, ""))
    }

    pub fn with_config(config: &str) -> Self {
        Self::launch("trimtab run", config)
    }

    /// With the policies that misbehave.
    pub fn testbed(config: &str) -> Self {
        Self::launch("trimtab-testbed run", config)
    }

    /// The same, but reloaded and not started if an earlier test of the module has finished with one.
    /// Loading the scheduler takes longer than most tests do.
    pub fn shared(config: &str) -> Self {
        let reloaded = SHARED.take().inspect(|daemon| _ = daemon.reload(config).ok());
        let mut daemon = reloaded.unwrap_or_else(|| Self::testbed(config));
        daemon.taken = Some(daemon.status());
        daemon
    }

    /// For a test that needs there to be no daemon, and for the end of a module.
    pub fn stop_shared() {
        SHARED.take().into_iter().for_each(Self::stop);
    }

    pub fn launch(command: &str, config: &str) -> Self {
        write(CONFIG, config);
        Self::adopt(&format!("{command} --config {CONFIG}"))
    }

    /// Runs any line that ends in a daemon, and waits until it has started.
    pub fn adopt(line: &str) -> Self {
        Self::stop_shared();
        let mut process = Process::spawn(&format!("{line} 2>{LOG}"));
        wait_until("the daemon to start", || {
            assert!(process.exited().is_none(), "the daemon ended: {}", read(LOG));
            request(&json!({ "request": "status" })).is_some()
        });
        Self { process, attachment: guest::enable_seq(), taken: None }
    }

    /// The `sched` part of the status.
    pub fn status(&self) -> Value {
        request(&json!({ "request": "status" })).expect("a status")["sched"].take()
    }

    /// A number in the status, by its JSON pointer, less what earlier tests counted.
    #[track_caller]
    pub fn count(&self, pointer: &str) -> u64 {
        let read = |status: &Value| status.pointer(pointer)?.as_u64();
        let total = read(&self.status()).unwrap_or_else(|| panic!("no {pointer}"));
        total.checked_sub(self.taken.as_ref().and_then(read).unwrap_or(0)).expect("it only grows")
    }

    /// Waits until a counter has grown by this much.
    #[track_caller]
    pub fn await_count(&self, pointer: &str, growth: u64) {
        let goal = self.count(pointer) + growth;
        wait_until(pointer, || self.count(pointer) >= goal);
    }

    #[track_caller]
    pub fn await_status(&self, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
        wait_for(what, || Some(self.status()).filter(&holds))
    }

    pub fn swap(&self, args: &str) -> Ran {
        sh(&format!("trimtab swap sched {args}"))
    }

    pub fn reload(&self, config: &str) -> Ran {
        write(CONFIG, config);
        sh("trimtab reload")
    }

    pub fn log(&self) -> String {
        read(LOG)
    }

    /// By the kernel's account, ours is the scheduler and has not been off since it started.
    #[track_caller]
    pub fn assert_stayed_attached(&self) {
        assert!(guest::scheduler().is_some_and(|name| name.starts_with("trimtab")), "not attached");
        assert_eq!(guest::enable_seq(), self.attachment, "it was attached anew");
    }

    /// Checks that it stayed attached, and that SIGINT then leaves nothing behind. For one that is
    /// shared, that comes at the end of the module.
    #[track_caller]
    pub fn finish(self) {
        self.assert_stayed_attached();
        if self.taken.is_none() {
            return self.stop();
        }
        self.reload("[sched]").ok();
        SHARED.set(Some(self));
    }

    #[track_caller]
    pub fn stop(mut self) {
        self.process.signal(Signal::INT);
        assert!(self.process.wait().success());
        assert_eq!(guest::scheduler(), None);
        assert!(!std::path::Path::new("/sys/fs/bpf/trimtab").exists());
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- the daemon's log ---\n{}", self.log());
        }
        if self.process.exited().is_none() {
            self.process.signal(Signal::KILL);
            self.process.wait();
            guest::await_detached();
        }
    }
}
