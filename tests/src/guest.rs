//! The guest's kernel and processes.

use std::io::{BufRead, BufReader};
use std::process::{Child, ChildStdout, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal};
use serde::de::DeserializeOwned;

/// A guest on a slow machine takes 20 s to load the scheduler. Only a failing test waits this long.
const PATIENCE: Duration = Duration::from_secs(180);

/// Stops a test or a benchmark from changing a real host.
pub fn require_guest() {
    assert!(
        std::path::Path::new("/etc/trimtab-guest").exists(),
        "this runs only in a guest; use `make test` or `make shell`"
    );
}

/// Polls until there is a value. The variable PATIENCE, in seconds, has it give up sooner.
#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let seconds = std::env::var("PATIENCE").ok().and_then(|it| it.parse().ok());
    let (began, patience) = (Instant::now(), seconds.map_or(PATIENCE, Duration::from_secs));
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(began.elapsed() < patience, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(50));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

#[track_caller]
pub fn read(path: &str) -> String {
    String::from_utf8_lossy(&std::fs::read(path).unwrap_or_else(|error| panic!("{path}: {error}")))
        .trim()
        .to_owned()
}

#[track_caller]
pub fn write(path: &str, text: &str) {
    require_guest();
    if let Err(error) = std::fs::write(path, text) {
        panic!("{path}: {error}");
    }
}

/// The scheduler that the kernel has running, if it is a sched_ext one.
pub fn scheduler() -> Option<String> {
    let name = std::fs::read_to_string("/sys/kernel/sched_ext/root/ops").ok()?;
    (read("/sys/kernel/sched_ext/state") == "enabled").then(|| name.trim().to_owned())
}

/// How many times any scheduler has attached since boot.
pub fn enable_seq() -> u64 {
    let count = std::fs::read_to_string("/sys/kernel/sched_ext/enable_seq");
    count.map_or(0, |count| count.trim().parse().expect("a number"))
}

pub fn await_detached() {
    // A kernel without sched_ext has no such file.
    let state = || std::fs::read_to_string("/sys/kernel/sched_ext/state");
    wait_until("the kernel's scheduler", || {
        state().map_or(true, |state| state.trim() == "disabled")
    });
}

/// What a finished command said.
#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub out: String,
    pub err: String,
}

impl Ran {
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, Some(0), "{}{}", self.out, self.err);
        self.out
    }

    #[track_caller]
    pub fn json<T: DeserializeOwned>(self) -> T {
        serde_json::from_str(&self.ok()).expect("JSON")
    }

    /// It failed with 1, and said this.
    #[track_caller]
    pub fn refused(self, words: &str) -> Self {
        assert!(self.code == Some(1) && self.err.contains(words), "expected {words:?}: {self:#?}");
        self
    }
}

fn shell(line: &str) -> Command {
    require_guest();
    let mut command = Command::new("sh");
    command.args(["-c", line]).stdin(Stdio::null());
    command
}

pub fn sh(line: &str) -> Ran {
    let output = shell(line).output().expect("a shell");
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Ran { code: output.status.code(), out: text(&output.stdout), err: text(&output.stderr) }
}

/// Prefixes a command so that it runs as an ordinary user.
pub const AS_NOBODY: &str = "setpriv --reuid 65534 --regid 65534 --clear-groups";

/// A child that is killed when dropped.
pub struct Process {
    child: Child,
    output: BufReader<ChildStdout>,
}

impl Process {
    /// The line must end in `exec` if it is more than one command.
    pub fn spawn(line: &str) -> Self {
        let replaces_its_shell = line.replace("netns exec", "").contains("exec ");
        let line = if replaces_its_shell { line.to_owned() } else { format!("exec {line}") };
        let mut child = shell(&line).stdout(Stdio::piped()).spawn().expect("a shell");
        Self { output: BufReader::new(child.stdout.take().expect("piped")), child }
    }

    /// Starts a workload that says when it is ready, and waits for that.
    #[track_caller]
    pub fn ready(line: &str) -> Self {
        let mut process = Self::spawn(line);
        assert_eq!(process.line(), "ready", "{line}");
        process
    }

    pub fn line(&mut self) -> String {
        let mut line = String::new();
        self.output.read_line(&mut line).expect("text");
        line.trim_end().to_owned()
    }

    /// All that it prints until it exits.
    pub fn rest(&mut self) -> String {
        std::io::read_to_string(&mut self.output).expect("text")
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        rustix::process::kill_process(Pid::from_child(&self.child), signal).expect("a live child");
    }

    pub fn exited(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().expect("our child")
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        wait_for("a process to exit", || self.exited())
    }

    /// Stops a workload and reads its report.
    pub fn finish<T: DeserializeOwned>(mut self) -> T {
        self.signal(Signal::TERM);
        serde_json::from_str(&self.line()).expect("a report")
    }

    /// A size in its `status` file.
    pub fn kib(&self, key: &str) -> usize {
        let status = read(&format!("/proc/{}/status", self.pid()));
        let line = status.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':'));
        line.and_then(|it| it.split_whitespace().next()?.parse().ok()).expect(key)
    }

    pub fn threads(&self) -> Vec<u32> {
        let tasks = std::fs::read_dir(format!("/proc/{}/task", self.pid())).expect("a live child");
        tasks.flatten().filter_map(|task| task.file_name().to_str()?.parse().ok()).collect()
    }

    /// The CPU seconds of its live threads, by the kernel's account.
    pub fn cpu_time(&self) -> f64 {
        let runtime = |tid| {
            std::fs::read_to_string(format!("/proc/{tid}/schedstat"))
                .ok()?
                .split(' ')
                .next()?
                .parse::<f64>()
                .ok()
        };
        self.threads().into_iter().filter_map(runtime).sum::<f64>() / 1e9
    }

    /// Waits until it has had this much more.
    #[track_caller]
    pub fn await_cpu_time(&self, seconds: f64) {
        let goal = self.cpu_time() + seconds;
        wait_until("a process to get CPU time", || self.cpu_time() >= goal);
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// How fast each of some totals grows, measured over a window of this many seconds.
pub fn rates<const N: usize>(seconds: f64, totals: impl Fn() -> [f64; N]) -> [f64; N] {
    let (began, before) = (Instant::now(), totals());
    std::thread::sleep(Duration::from_secs_f64(seconds));
    let (window, after) = (began.elapsed().as_secs_f64(), totals());
    std::array::from_fn(|index| (after[index] - before[index]) / window)
}
