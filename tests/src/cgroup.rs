//! Cgroups that last as long as a test.

use crate::guest::{Process, read, require_guest, wait_until, write};

pub struct Cgroup {
    pub folder: String,
}

impl Cgroup {
    /// Its parent must exist, and gets the cpu and cpuset controllers.
    pub fn new(path: &str) -> Self {
        require_guest();
        let folder = format!("/sys/fs/cgroup/{path}");
        write(
            &format!("{}/cgroup.subtree_control", folder.rsplit_once('/').expect("a parent").0),
            "+cpu +cpuset +memory",
        );
        std::fs::create_dir(&folder).expect("a new cgroup");
        Self { folder }
    }

    #[must_use]
    pub fn with(self, file: &str, value: &str) -> Self {
        self.set(file, value);
        self
    }

    #[track_caller]
    pub fn set(&self, file: &str, value: &str) {
        write(&format!("{}/{file}", self.folder), value);
    }

    pub fn get(&self, file: &str) -> String {
        read(&format!("{}/{file}", self.folder))
    }

    /// A shell line that runs a command in it.
    pub fn enter(&self, command: &str) -> String {
        format!("echo $$ >'{}/cgroup.procs' && exec {command}", self.folder)
    }

    /// Starts `trimtab-load spin` in it.
    pub fn spin(&self, args: &str) -> Process {
        Process::ready(&self.enter(&format!("trimtab-load spin {args}")))
    }

    /// A number from one of its files of keys and values.
    pub fn number(&self, file: &str, key: &str) -> f64 {
        self.get(file)
            .lines()
            .find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok())
            .expect("the key")
    }

    /// CPU seconds, by the kernel's account.
    pub fn usage(&self) -> f64 {
        self.number("cpu.stat", "usage_usec") / 1e6
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        self.set("cgroup.kill", "1");
        wait_until("a cgroup to empty", || std::fs::remove_dir(&self.folder).is_ok());
    }
}
