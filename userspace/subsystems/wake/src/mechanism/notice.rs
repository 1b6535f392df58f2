//! Tells the shim on which CPUs to poll. `userspace/verbs/notice.c` is the reader.
//!
//! The file is 64-bit words in the host's byte order: the version, then a mask of 1,024 CPUs. It
//! counts only while we hold its lock, so one that a dead daemon left means nothing.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;

use trimtab_policy::CpuSet;
use zerocopy::IntoBytes;

const PATH: &str = "/run/trimtab/poll";
const DRAFT: &str = "/run/trimtab/poll.new";
const VERSION: u64 = 1;

/// Dropping it withdraws the notice.
pub struct Notice(#[expect(dead_code, reason = "it holds the lock")] File);

impl Notice {
    /// Any earlier one must have been dropped.
    pub fn post(cpus: &CpuSet) -> io::Result<Self> {
        let mut file = File::create(DRAFT)?;
        file.try_lock()?;
        file.write_all(&[VERSION.as_bytes(), cpus.words().as_bytes()].concat())?;
        file.set_permissions(fs::Permissions::from_mode(0o644))?;
        fs::rename(DRAFT, PATH)?;
        Ok(Self(file))
    }
}

impl Drop for Notice {
    fn drop(&mut self) {
        withdraw();
    }
}

/// Removes the file, also one that a dead daemon left.
pub fn withdraw() {
    let _ = fs::remove_file(PATH);
}
