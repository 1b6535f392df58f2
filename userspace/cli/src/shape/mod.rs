//! The shape subsystem's part in the daemon and the commands.

mod config;
pub mod profile;
mod report;

use anyhow::Result;
use trimtab_host::Remark;
use trimtab_host::cgroups::Cgroup;
use trimtab_host::shape::{Shaper, admit_all};

pub use config::{Config, Written};
pub use report::ShapeStatus;

use crate::choice::Choice;
use crate::daemon::Section;
use crate::offload::Channel;
use crate::status::{PolicyStatus, Status};

impl Section for Config {
    type Mechanism = Shaper;
    const CHANNEL: Channel = Channel::Shape;

    fn of(config: &mut crate::config::Config) -> &mut Option<Self> {
        &mut config.shape
    }

    fn choice(&self) -> &Choice {
        &self.choice
    }

    fn require(&self, _running: bool) -> Result<()> {
        trimtab_host::probe::require("shape")?;
        Ok(admit_all(&self.resources, &self.flows)?.keys().try_for_each(|place| place.check())?)
    }

    fn open(&self, observe: bool) -> Result<Shaper> {
        Ok(Shaper::open(observe)?)
    }

    /// The policy hears of flows as they come and go, and keeps what it knows of the rest.
    fn configure(&self, shaper: &mut Shaper) -> Result<bool> {
        Ok(shaper.configure(admit_all(&self.resources, &self.flows)?).map(|()| false)?)
    }

    fn report(shaper: &Shaper, policy: PolicyStatus, status: &mut Status) {
        let stats = shaper.stats();
        status.note_halt("shape", stats.halted.as_deref());
        status.shape = Some(ShapeStatus { policy, stats });
    }

    fn explain(shaper: &Shaper, cgroup: &Cgroup) -> Vec<Remark> {
        shaper.explain(cgroup)
    }
}
