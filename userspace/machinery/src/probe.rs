//! What this host supports, and how to get what it lacks. A subsystem adds checks of its own to these.

use std::fs;
use std::path::Path;

use rustix::thread::{CapabilitySet, capabilities};

use crate::cgroups::{self, Cgroup};
use crate::{Error, Result};

/// Where a kernel with sched_ext tells of it.
pub const SCHED_EXT: &str = "/sys/kernel/sched_ext";
const BPF_MAGIC: u64 = 0xcafe_4a11;
/// The kernel gives its first pid namespace this inode number.
const FIRST_PID_NAMESPACE: &str = "pid:[4026531836]";

/// What was found or, if something is lacking, that and the remedy.
pub type Verdict = std::result::Result<String, String>;

/// One thing to look at. Looking needs no privilege and changes nothing.
#[derive(Clone, Copy)]
pub struct Check {
    /// As `trimtab doctor` lists it.
    pub name: &'static str,
    /// Whether the subsystem cannot run without it.
    pub required: bool,
    /// Looks.
    pub look: fn() -> Verdict,
}

impl Check {
    /// One that is required.
    pub const fn new(name: &'static str, look: fn() -> Verdict) -> Self {
        Self { name, required: true, look }
    }

    /// The same, for a subsystem that does less without it.
    #[must_use]
    pub const fn optional(self) -> Self {
        Self { required: false, ..self }
    }
}

/// One or the other.
pub fn verdict(ok: bool, good: &str, bad: &str) -> Verdict {
    if ok { Ok(good.to_owned()) } else { Err(bad.to_owned()) }
}

/// This process may load BPF.
pub const ROOT: Check = Check::new("root", || {
    let powers = capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective);
    let may_load = powers.contains(CapabilitySet::SYS_ADMIN)
        || powers.contains(CapabilitySet::BPF | CapabilitySet::PERFMON);
    verdict(may_load, "may load BPF", "loading BPF needs root; run it with sudo")
});

/// The kernel describes its types.
pub const BTF: Check = Check::new("btf", || {
    let remedy = "the kernel has no BTF; boot one with CONFIG_DEBUG_INFO_BTF=y, as Debian's are";
    verdict(Path::new("/sys/kernel/btf/vmlinux").exists(), "present", remedy)
});

/// Processes have the numbers that BPF gives them.
pub const PIDS: Check = Check::new("pids", || {
    verdict(
        fs::read_link("/proc/self/ns/pid").map_or(true, |it| it == Path::new(FIRST_PID_NAMESPACE)),
        "the host's namespace",
        "a pid namespace hides tasks from policies; run Trimtab in the host's, as with --pid=host",
    )
});

/// Cgroups can be named.
pub const CGROUPS: Check = Check::new("cgroups", || {
    let lack = |error| format!("rules that name cgroups match nothing: {error}");
    Cgroup::root().map(|_| "v2".to_owned()).map_err(lack)
});

/// Maps can be pinned.
pub const BPFFS: Check = Check::new("bpffs", || {
    verdict(
        rustix::fs::statfs("/sys/fs/bpf").is_ok_and(|fs| fs.f_type as u32 as u64 == BPF_MAGIC),
        "mounted",
        "maps cannot be pinned for bpftool; run: mount -t bpf bpf /sys/fs/bpf",
    )
})
.optional();

/// Whether cgroup v2 has a controller.
pub fn controller(name: &str, remedy: &str) -> Verdict {
    let all = fs::read_to_string(format!("{}/cgroup.controllers", cgroups::MOUNT));
    let has_it = all.is_ok_and(|all| all.split_whitespace().any(|other| other == name));
    verdict(has_it, "available", &format!("cgroup v2 has no {name} controller, {remedy}"))
}

/// The name of the sched_ext scheduler that is attached, if one is.
pub fn attached_scheduler() -> Option<String> {
    let state = fs::read_to_string(format!("{SCHED_EXT}/state")).ok()?;
    let name = fs::read_to_string(format!("{SCHED_EXT}/root/ops")).unwrap_or_default();
    (state.trim() != "disabled").then(|| name.trim().to_owned())
}

/// Whether the kernel says that a scheduler is attached and running.
pub fn sched_ext_enabled() -> bool {
    fs::read_to_string(format!("{SCHED_EXT}/state")).is_ok_and(|state| state.trim() == "enabled")
}

/// The running kernel's, as `uname -r` prints it.
pub fn kernel_release() -> String {
    rustix::system::uname().release().to_string_lossy().into_owned()
}

/// The first two numbers of a release.
pub fn kernel_series(release: &str) -> Option<(u32, u32)> {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}

/// Fails with every reason for which something that needs these cannot run here.
pub fn require(what: &str, checks: &[Check]) -> Result<()> {
    let required = checks.iter().filter(|check| check.required);
    match required.filter_map(|check| (check.look)().err()).collect::<Vec<_>>().as_slice() {
        [] => Ok(()),
        [one] => Err(Error(one.clone())),
        many => Err(Error(format!("this host cannot run {what}:\n  {}", many.join("\n  ")))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_releases() {
        assert_eq!(kernel_series("6.18.15+deb13-amd64"), Some((6, 18)));
        assert_eq!(kernel_series("7.3-rc1"), Some((7, 3)));
    }
}
