//! The limits subsystem's part in the daemon and the commands.

mod config;
mod report;

use anyhow::Result;
use trimtab_host::Remark;
use trimtab_host::cgroups::Cgroup;
use trimtab_host::limits::Limiter;

pub use config::{Config, Written};
pub use report::LimitsStatus;

use crate::choice::Choice;
use crate::daemon::Section;
use crate::offload::Channel;
use crate::status::{PolicyStatus, Status};

impl Section for Config {
    type Mechanism = Limiter;
    const CHANNEL: Channel = Channel::Limits;

    fn of(config: &mut crate::config::Config) -> &mut Option<Self> {
        &mut config.limits
    }

    fn choice(&self) -> &Choice {
        &self.choice
    }

    fn require(&self, _running: bool) -> Result<()> {
        Ok(trimtab_host::probe::require("limits")?)
    }

    fn open(&self, observe: bool) -> Result<Limiter> {
        Ok(Limiter::open(observe)?)
    }

    fn configure(&self, limiter: &mut Limiter) -> Result<bool> {
        Ok(limiter.configure(&self.apps).map(|()| true)?)
    }

    fn report(limiter: &Limiter, policy: PolicyStatus, status: &mut Status) {
        let stats = limiter.stats();
        status.note_halt("limits", stats.halted.as_deref());
        status.limits = Some(LimitsStatus { policy, stats });
    }

    fn explain(limiter: &Limiter, cgroup: &Cgroup) -> Vec<Remark> {
        limiter.explain(cgroup)
    }
}
