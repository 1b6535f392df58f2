//! An agent that runs on the host's own CPUs, and so would wait for its own decisions.
//!
//! Whoever maps a region's file holds a shared lock on it, and the kernel says who that is.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use crate::lock;

static REGION: Mutex<Option<PathBuf>> = Mutex::new(None);

/// Names the file of the daemon's link, if it has one.
pub fn expect_at(region: Option<&Path>) {
    *lock(&REGION) = region.map(Path::to_owned);
}

/// The pid in a line of /proc/locks, if that is a lock on the file with this `MAJOR:MINOR:INODE`.
fn holder(line: &str, file: &str) -> Option<u32> {
    match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, "FLOCK", _, _, pid, locked, ..] if locked == file => pid.parse().ok(),
        _ => None,
    }
}

/// The other processes that have the region, and whether each is root's or the file's owner's.
fn processes() -> Vec<(u32, bool)> {
    let Some(file) = lock(&REGION).as_ref().and_then(|path| fs::metadata(path).ok()) else {
        return Vec::new();
    };
    let (major, minor) = (rustix::fs::major(file.dev()), rustix::fs::minor(file.dev()));
    let name = format!("{major:02x}:{minor:02x}:{}", file.ino());
    let judge = |pid: u32| {
        let user = fs::metadata(format!("/proc/{pid}")).ok()?.uid();
        (pid != std::process::id()).then_some((pid, user == 0 || user == file.uid()))
    };
    let locks = fs::read_to_string("/proc/locks").unwrap_or_default();
    locks.lines().filter_map(|line| holder(line, &name)).filter_map(judge).collect()
}

/// For each such agent that may be run first: its first thread, which carries the messages, and the
/// newest that runs this policy.
pub fn threads(policy: &str) -> Vec<(u32, u32)> {
    let engine = |pid: u32| {
        let is_named = |task: &fs::DirEntry| {
            fs::read_to_string(task.path().join("comm")).is_ok_and(|it| it.trim_end() == policy)
        };
        let newest =
            fs::read_dir(format!("/proc/{pid}/task")).ok()?.flatten().filter(is_named).last();
        Some((pid, newest?.file_name().to_str()?.parse().ok()?))
    };
    processes()
        .into_iter()
        .filter(|(_, trusted)| *trusted)
        .filter_map(|(pid, _)| engine(pid))
        .collect()
}

/// A line for each that may not.
pub fn warnings() -> Vec<String> {
    let warn = |(pid, _)| {
        format!(
            "the agent (process {pid}) is not run first, so its decisions may be late; run it as root or as the owner of the region's file"
        )
    };
    processes().into_iter().filter(|(_, trusted)| !trusted).map(warn).collect()
}
