//! What the scheduler needs of a host.

use std::path::Path;

use trimtab_machinery::probe::{self, Check, Verdict};
use trimtab_machinery::topology::Topology;

const NEW_KERNEL: &str = "boot Linux 6.12 or newer with CONFIG_SCHED_CLASS_EXT=y; on Debian 13: apt install -t trixie-backports linux-image-amd64";

pub const ALL: &[Check] = &[
    probe::ROOT,
    probe::BTF,
    Check::new("sched_ext", sched_ext),
    Check::new("timers", timers),
    Check::new("scheduler", scheduler),
    Check::new("cpus", cpus),
    probe::PIDS,
    probe::CGROUPS.optional(),
    Check::new("cpu controller", cpu_controller).optional(),
];

/// Fails with every reason for which the scheduler cannot run here.
pub fn require() -> trimtab_machinery::Result<()> {
    probe::require("the scheduler", ALL)
}

fn sched_ext() -> Verdict {
    let release = probe::kernel_release();
    match Path::new(probe::SCHED_EXT).exists() {
        true => Ok(format!("Linux {release}")),
        false => Err(format!("Linux {release} has no sched_ext; {NEW_KERNEL}")),
    }
}

fn timers() -> Verdict {
    probe::verdict(
        !rustix::system::uname().version().to_string_lossy().contains("PREEMPT_RT"),
        "BPF may set them",
        "a PREEMPT_RT kernel refuses BPF timers, which the scheduler needs; boot one without it. The other subsystems run here",
    )
}

fn scheduler() -> Verdict {
    match probe::attached_scheduler() {
        None => Ok("the kernel's own".to_owned()),
        Some(name) if name.starts_with("trimtab") => Ok(name),
        Some(name) => Err(format!(
            "the sched_ext scheduler {name:?} is attached; stop it first, with `scxctl stop` if scx_loader started it"
        )),
    }
}

/// `isolcpus=` means domain isolation unless it has flags, and `domain` is not among them.
fn isolates_domains(command_line: &str) -> bool {
    command_line.split_whitespace().filter_map(|word| word.strip_prefix("isolcpus=")).any(|value| {
        value.starts_with(|c: char| c.is_ascii_digit())
            || value.split(',').any(|flag| flag == "domain")
    })
}

fn cpus() -> Verdict {
    match Topology::read() {
        _ if isolates_domains(&std::fs::read_to_string("/proc/cmdline").unwrap_or_default()) => {
            Err("the kernel refuses sched_ext under isolcpus=; boot without it, and use an enclave"
                .to_owned())
        }
        Ok(topology) => {
            Ok(format!("{} online, cache domains: {}", topology.cpus.len(), topology.domains()))
        }
        Err(error) => Err(error.to_string()),
    }
}

fn cpu_controller() -> Verdict {
    probe::controller(
        "cpu",
        "so it has no cpu.weight or cpu.max; unmount the v1 controller, or boot without cgroup_disable=cpu",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_command_lines() {
        assert!(
            isolates_domains("quiet isolcpus=2-3") && isolates_domains("isolcpus=nohz,domain,2")
        );
        assert!(!isolates_domains("isolcpus=managed_irq,2") && !isolates_domains("quiet"));
    }
}
