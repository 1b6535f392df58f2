//! The flight recorder. scripts/perfetto.sh holds such a file against Perfetto's own schema.

use trimtab_tests::cgroup::Cgroup;
use trimtab_tests::daemon::{Daemon, sched};
use trimtab_tests::guest::{self, read, sh, wait_for, wait_until};

use super::under_each;
use crate::{assert_near, spin};

/// A protobuf message.
#[derive(Clone, Copy)]
struct Message<'a>(&'a [u8]);

impl<'a> Message<'a> {
    fn varint(&mut self) -> u64 {
        let (bytes, rest) =
            self.0.split_at(self.0.iter().position(|byte| *byte < 0x80).unwrap() + 1);
        self.0 = rest;
        bytes.iter().rev().fold(0, |number, byte| number << 7 | u64::from(byte & 0x7f))
    }

    /// Each value at a path of field numbers, as a number and as a message.
    fn at(mut self, path: &[u64]) -> Vec<(u64, Self)> {
        let mut found = Vec::new();
        while !self.0.is_empty() {
            let key = self.varint();
            let number = if key & 7 == 1 { 8 } else { self.varint() };
            let inner =
                Self(self.0.split_off(..if key & 7 == 0 { 0 } else { number as usize }).unwrap());
            match path {
                [last] if *last == key >> 3 => found.push((number, inner)),
                [first, rest @ ..] if *first == key >> 3 => found.extend(inner.at(rest)),
                _ => {}
            }
        }
        found
    }

    fn count(self, path: &[u64], text: &str) -> usize {
        self.at(path).iter().filter(|(_, it)| it.0 == text.as_bytes()).count()
    }
}

const NEXT_THREAD: &[u64] = &[1, 1, 2, 4, 5];
const WOKEN_THREAD: &[u64] = &[1, 1, 2, 20, 1];
const TRACK: &[u64] = &[1, 60, 2];
const MARK: &[u64] = &[1, 11, 23];

fn saved(trigger: &str) -> Vec<u8> {
    let newest =
        || sh(&format!("ls /tmp/traces/*-{trigger}.pftrace")).out.lines().last().map(str::to_owned);
    std::fs::read(wait_for(trigger, newest)).unwrap()
}

#[test(WATCH)]
fn a_trace_has_the_switches_that_the_kernel_counts_with_wake_ups_and_throttling() {
    under_each("[trace]\nkeep = '10min'", |_| {
        let capped = Cgroup::new("capped").with("cpu.max", "2000 20000");
        let (_held, napper) = (capped.spin(""), spin("--nap-us 2000 --name napper"));
        napper.await_cpu_time(0.01);
        let turns = |tid: &u32| {
            read(&format!("/proc/{tid}/schedstat"))
                .rsplit(' ')
                .next()
                .unwrap()
                .parse::<f64>()
                .unwrap()
        };
        napper.signal(rustix::process::Signal::STOP);
        let turns = napper.threads().iter().map(turns).fold(0.0, f64::max);
        sh("rm -f /tmp/t.pftrace; trimtab trace /tmp/t.pftrace").ok();
        let bytes = std::fs::read("/tmp/t.pftrace").unwrap();
        let trace = Message(&bytes);
        assert_near("its switches", trace.count(NEXT_THREAD, "napper") as f64, turns, 5.0);
        assert_near("its wake-ups", trace.count(WOKEN_THREAD, "napper") as f64 / turns, 1.0, 0.1);
        assert!(
            trace.count(TRACK, "/capped throttled") == 1 && trace.count(MARK, "throttled") >= 10
        );
        sh("trimtab trace /tmp/t.pftrace").refused("exists");
    });
}

#[test(BLAME)]
fn a_recorder_that_is_off_is_turned_on_for_the_command_and_shows_limits_and_decisions() {
    let web = Cgroup::new("web").with("cpu.weight", "100");
    let daemon = Daemon::with_config(&sched(
        "fifo",
        "[[limits.app]]\nname = 'web'\ncgroups = 'web'\ncpu = 0.5",
    ));
    let is_on = || sh("bpftool map").ok().contains("watch_moments");
    assert!(!is_on());
    wait_until("the idle member to shrink", || web.cpu_limit() < 0.2);
    let mut command = guest::Process::spawn("trimtab trace --duration 10min /tmp/all.pftrace");
    wait_until("the recorder", is_on);
    web.spin("--threads 2").await_cpu_time(0.2);
    command.signal(rustix::process::Signal::INT);
    assert!(command.wait().success());
    let bytes = std::fs::read("/tmp/all.pftrace").unwrap();
    for track in
        ["/web CPU limit", "limits events", "limits decisions", "sched events", "sched decisions"]
    {
        assert_eq!(Message(&bytes).count(TRACK, track), 1, "{track}");
    }
    wait_until("the recorder to go", || !is_on());
    daemon.finish();
}

#[test(BLAME)]
fn a_long_wait_a_fallback_and_an_ejection_each_save_a_trace() {
    let [web, other, hog] = ["web", "other", "hog"].map(Cgroup::new);
    let trace = "[trace]\nfolder = '/tmp/traces'\nfiles = 2\n[[trace.wait]]\ncgroups = ['web']\nover = '20ms'";
    let daemon = Daemon::testbed(&sched("fair", trace));
    // Waits as long elsewhere, and short ones there, save nothing.
    let tasks = [other.spin("--threads 16"), hog.spin("")];
    tasks[0].await_cpu_time(0.3);
    drop(tasks);
    web.spin("--nap-us 1000").await_cpu_time(0.005);
    assert!(!std::path::Path::new("/tmp/traces").exists());

    let crowd = web.spin("--threads 16 --name crowd");
    assert!(Message(&saved("wait")).count(NEXT_THREAD, "crowd") > 0);
    drop(crowd);
    let _task = spin("--nap-us 1000");
    daemon.swap("puppet act=panic").ok();
    assert_eq!(Message(&saved("fallback")).count(MARK, "a policy has fallen back"), 1);
    guest::write("/proc/sysrq-trigger", "S");
    assert_eq!(Message(&saved("ejection")).count(MARK, "the kernel has ejected the scheduler"), 1);
    wait_until("the oldest to go", || sh("ls /tmp/traces").ok().lines().count() == 2);
    daemon.stop();
}
