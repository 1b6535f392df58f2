//! The wake subsystem's part in the daemon and the commands.

mod report;

use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use toml::Spanned;
use trimtab_host::Remark;
use trimtab_host::cgroups::Cgroup;
use trimtab_host::wake::Waker;
use trimtab_policy::{Entry, wake::Wake};

pub use report::WakeStatus;

use crate::choice::{Choice, WrittenParams};
use crate::config::Mistake;
use crate::daemon::Section;
use crate::offload::Channel;
use crate::status::{PolicyStatus, Status};

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Config {
    #[serde(flatten)]
    choice: Choice,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    irqs: Vec<String>,
}

/// The section as it is in the file.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [wake] section")]
pub struct Written {
    policy: Option<Spanned<String>>,
    #[serde(default)]
    params: WrittenParams,
    #[serde(default)]
    irqs: Vec<Spanned<String>>,
}

impl Written {
    pub fn check(self, folder: &Path, catalogue: &[Entry<Wake>]) -> Result<Config, Mistake> {
        let choice = Choice::check(self.policy.as_ref(), &self.params, folder, catalogue)?;
        let is_no_name =
            |name: &&Spanned<String>| name.get_ref().trim().chars().all(|c| c.is_ascii_digit());
        if let Some(name) = self.irqs.iter().find(is_no_name) {
            return Err(Mistake::at(
                name,
                "give an interrupt by its name in /proc/interrupts; numbers change between boots",
            ));
        }
        let irqs = self.irqs.iter().map(|name| name.get_ref().trim().to_owned()).collect();
        Ok(Config { choice, irqs })
    }
}

impl Section for Config {
    type Mechanism = Waker;
    const CHANNEL: Channel = Channel::Wake;

    fn of(config: &mut crate::config::Config) -> &mut Option<Self> {
        &mut config.wake
    }

    fn choice(&self) -> &Choice {
        &self.choice
    }

    fn require(&self, _running: bool) -> Result<()> {
        Ok(trimtab_host::probe::require("wake")?)
    }

    fn open(&self, observe: bool) -> Result<Waker> {
        Ok(Waker::open(observe)?)
    }

    fn configure(&self, waker: &mut Waker) -> Result<bool> {
        Ok(waker.configure(&self.irqs).map(|()| true)?)
    }

    fn report(waker: &Waker, policy: PolicyStatus, status: &mut Status) {
        let stats = waker.stats();
        status.note_halt("wake", stats.halted.as_deref());
        status.wake = Some(WakeStatus { policy, stats });
    }

    fn explain(waker: &Waker, cgroup: &Cgroup) -> Vec<Remark> {
        waker.explain(cgroup)
    }
}
