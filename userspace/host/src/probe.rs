//! What this host supports, and how to get what it lacks.

use std::fs;
use std::path::Path;

use rustix::thread::{CapabilitySet, capabilities};
use serde::Serialize;

use crate::cgroups::{self, Cgroup};
use crate::topology::Topology;
use crate::{Error, Result};

/// Every subsystem.
pub const SUBSYSTEMS: &[&str] = &["sched", "limits", "memtier", "wake", "shape"];

const SCHED_EXT: &str = "/sys/kernel/sched_ext";
const OLDEST_KERNEL: (u32, u32) = (6, 16);
const OLDEST_FOR_MEMTIER: (u32, u32) = (6, 12);
const NEW_KERNEL: &str = "boot Linux 6.16 or newer with CONFIG_SCHED_CLASS_EXT=y; on Debian 13: apt install -t trixie-backports linux-image-amd64";
const BPF_MAGIC: u64 = 0xcafe_4a11;
/// The kernel gives its first pid namespace this inode number.
const FIRST_PID_NAMESPACE: &str = "pid:[4026531836]";

/// One thing that was looked at.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// What.
    pub name: &'static str,
    /// Whether the scheduler cannot run without it.
    pub required: bool,
    /// The subsystems that cannot.
    pub needed_by: &'static [&'static str],
    /// Whether the host has it.
    pub ok: bool,
    /// What was found and, if it is lacking, the remedy.
    pub detail: String,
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

fn kernel_series(release: &str) -> Option<(u32, u32)> {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}

/// `isolcpus=` means domain isolation unless it has flags, and `domain` is not among them.
fn isolates_domains(command_line: &str) -> bool {
    command_line.split_whitespace().filter_map(|word| word.strip_prefix("isolcpus=")).any(|value| {
        value.starts_with(|c: char| c.is_ascii_digit())
            || value.split(',').any(|flag| flag == "domain")
    })
}

/// Looks at everything. It needs no privilege and changes nothing.
pub fn examine() -> Vec<Finding> {
    let verdict = |ok: bool, good: &str, bad: &str| {
        if ok { Ok(good.to_owned()) } else { Err(bad.to_owned()) }
    };
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let has_sched_ext = Path::new(SCHED_EXT).exists();
    let powers = capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective);
    let may_load = powers.contains(CapabilitySet::SYS_ADMIN)
        || powers.contains(CapabilitySet::BPF | CapabilitySet::PERFMON);
    let controllers =
        fs::read_to_string(format!("{}/cgroup.controllers", cgroups::MOUNT)).unwrap_or_default();

    let sched_ext = match kernel_series(&release) {
        _ if !has_sched_ext => Err(format!("Linux {release} has no sched_ext; {NEW_KERNEL}")),
        Some(series) if series < OLDEST_KERNEL => {
            Err(format!("the sched_ext of Linux {release} is too old; {NEW_KERNEL}"))
        }
        _ => Ok(format!("Linux {release}")),
    };
    let scheduler = match attached_scheduler() {
        None => Ok("the kernel's own".to_owned()),
        Some(name) if name.starts_with("trimtab") => Ok(name),
        Some(name) => Err(format!(
            "the sched_ext scheduler {name:?} is attached; stop it first, with `scxctl stop` if scx_loader started it"
        )),
    };
    let cpus = match Topology::read() {
        _ if isolates_domains(&fs::read_to_string("/proc/cmdline").unwrap_or_default()) => {
            Err("the kernel refuses sched_ext under isolcpus=; boot without it, and use an enclave"
                .to_owned())
        }
        Ok(topology) => {
            Ok(format!("{} online, cache domains: {}", topology.cpus.len(), topology.domains()))
        }
        Err(error) => Err(error.to_string()),
    };
    let required = [
        ("root", verdict(may_load, "may load BPF", "loading BPF needs root; run it with sudo")),
        (
            "btf",
            verdict(
                Path::new("/sys/kernel/btf/vmlinux").exists(),
                "present",
                "the kernel has no BTF; boot one with CONFIG_DEBUG_INFO_BTF=y, as Debian's are",
            ),
        ),
        ("sched_ext", sched_ext),
        ("scheduler", scheduler),
        ("cpus", cpus),
        (
            "pids",
            verdict(
                fs::read_link("/proc/self/ns/pid")
                    .map_or(true, |link| link == Path::new(FIRST_PID_NAMESPACE)),
                "the host's namespace",
                "a pid namespace hides tasks from policies; run Trimtab in the host's, as with --pid=host",
            ),
        ),
    ];
    let optional = [
        (
            "cgroups",
            Cgroup::root()
                .map(|_| "v2".to_owned())
                .map_err(|error| format!("rules that name cgroups match nothing: {error}")),
        ),
        (
            "cpu controller",
            verdict(
                controllers.split_whitespace().any(|name| name == "cpu"),
                "available",
                "cgroup v2 has no cpu controller, so it has no cpu.weight or cpu.max; unmount the v1 controller, or boot without cgroup_disable=cpu",
            ),
        ),
        (
            "memory controller",
            verdict(
                controllers.split_whitespace().any(|name| name == "memory"),
                "available",
                "cgroup v2 has no memory controller, so memory cannot be limited; unmount the v1 controller, or boot without cgroup_disable=memory",
            ),
        ),
        (
            "io controller",
            verdict(
                controllers.split_whitespace().any(|name| name == "io"),
                "available",
                "cgroup v2 has no io controller, so disks cannot be shaped; unmount the v1 blkio controller, or boot without cgroup_disable=io",
            ),
        ),
        (
            "damon",
            match Path::new(trimtab_memtier::damon::KDAMONDS).ancestors().nth(2).is_some_and(Path::exists) {
                true if kernel_series(&release).is_none_or(|series| series >= OLDEST_FOR_MEMTIER) => Ok("present".to_owned()),
                _ => Err("memtier needs Linux 6.12 or newer with CONFIG_DAMON_SYSFS=y and CONFIG_DAMON_VADDR=y, as Debian 13's is".to_owned()),
            },
        ),
        (
            "rdma",
            verdict(
                fs::read_dir("/sys/class/infiniband").is_ok_and(|mut all| all.next().is_some()),
                "present",
                "there is no RDMA device; wake attaches when the modules are loaded",
            ),
        ),
        (
            "bpffs",
            verdict(
                rustix::fs::statfs("/sys/fs/bpf")
                    .is_ok_and(|fs| fs.f_type as u32 as u64 == BPF_MAGIC),
                "mounted",
                "maps cannot be pinned for bpftool; run: mount -t bpf bpf /sys/fs/bpf",
            ),
        ),
    ];
    let finding = |(name, result): (&'static str, std::result::Result<String, String>)| {
        let needed_by: &[&str] = match name {
            "root" | "btf" => SUBSYSTEMS,
            "sched_ext" | "scheduler" | "cpus" => &["sched"],
            "pids" => &["sched", "memtier"],
            "damon" => &["memtier"],
            "cgroups" => &["limits", "memtier", "shape"],
            _ => &[],
        };
        let (ok, required) = (result.is_ok(), needed_by.contains(&"sched"));
        Finding { name, required, needed_by, ok, detail: result.unwrap_or_else(|bad| bad) }
    };
    required.into_iter().chain(optional).map(finding).collect()
}

/// Fails with every reason for which a subsystem cannot run here.
pub fn require(subsystem: &str) -> Result<()> {
    let lacking = |finding: &Finding| !finding.ok && finding.needed_by.contains(&subsystem);
    let lacks: Vec<String> =
        examine().into_iter().filter(lacking).map(|finding| finding.detail).collect();
    let name = if subsystem == "sched" { "the scheduler" } else { subsystem };
    match lacks.as_slice() {
        [] => Ok(()),
        [one] => Err(Error(one.clone())),
        many => Err(Error(format!("this host cannot run {name}:\n  {}", many.join("\n  ")))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_releases_and_command_lines() {
        assert_eq!(kernel_series("6.18.15+deb13-amd64"), Some((6, 18)));
        assert_eq!(kernel_series("7.3-rc1"), Some((7, 3)));
        assert!(
            isolates_domains("quiet isolcpus=2-3") && isolates_domains("isolcpus=nohz,domain,2")
        );
        assert!(!isolates_domains("isolcpus=managed_irq,2") && !isolates_domains("quiet"));
    }
}
