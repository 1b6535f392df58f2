//! The memtier subsystem's part in the daemon and the commands.

mod config;
pub mod heatmap;
mod report;

use anyhow::{Result, anyhow};
use trimtab_host::Remark;
use trimtab_host::cgroups::Cgroup;
use trimtab_host::memtier::{Heat, Tierer};

pub use config::{Config, Written};
pub use report::MemtierStatus;

use crate::choice::Choice;
use crate::daemon::Section;
use crate::offload::Channel;
use crate::status::{PolicyStatus, Status};

impl Section for Config {
    type Mechanism = Tierer;
    const CHANNEL: Channel = Channel::Memtier;

    fn of(config: &mut crate::config::Config) -> &mut Option<Self> {
        &mut config.memtier
    }

    fn choice(&self) -> &Choice {
        &self.choice
    }

    fn require(&self, running: bool) -> Result<()> {
        trimtab_host::probe::require("memtier")?;
        for target in &self.targets {
            target
                .slow
                .check()
                .map_err(|cause| anyhow!("cannot tier {}: {cause}", target.cgroup))?;
        }
        trimtab_host::memtier::owner()
            .filter(|_| !running)
            .map_or(Ok(()), |owner| Err(anyhow!(owner)))
    }

    fn open(&self, observe: bool) -> Result<Tierer> {
        Ok(Tierer::open(observe)?)
    }

    fn configure(&self, tierer: &mut Tierer) -> Result<bool> {
        Ok(tierer.configure(&self.targets)?)
    }

    fn report(tierer: &Tierer, policy: PolicyStatus, status: &mut Status) {
        let stats = tierer.stats();
        status.note_halt("memtier", stats.halted.as_deref());
        status.memtier = Some(MemtierStatus { policy, stats });
    }

    fn explain(tierer: &Tierer, cgroup: &Cgroup) -> Vec<Remark> {
        tierer.explain(cgroup)
    }
}

/// The daemon's answer to `trimtab heatmap`.
pub fn heat(
    service: &crate::daemon::Stationed<Config>,
    cgroup: &Cgroup,
    pid: Option<u32>,
    width: usize,
) -> Result<Heat> {
    Ok(service.look(|tierer| tierer.heat(cgroup, pid, width))??)
}
