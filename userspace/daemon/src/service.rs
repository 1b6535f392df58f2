//! A supervised subsystem as the daemon's loop sees it, whatever its types.

use std::collections::HashMap;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::mpsc::SyncSender;

use anyhow::Result;
use trimtab_machinery::Remark;
use trimtab_machinery::cgroups::Cgroup;
use trimtab_machinery::crew::Crew;
use trimtab_policy::{Patterns, Span, Time};
use trimtab_subsystem::Mode;
use trimtab_subsystem::choice::Choice;
use trimtab_subsystem::control::Preview;
use trimtab_subsystem::report::Throttling;
use trimtab_watch::Timeline;

use crate::config::Config;
use crate::offload::Offload;
use crate::status::Status;

/// What the daemon gives each.
#[derive(Clone)]
pub struct Surroundings {
    pub mode: Mode,
    /// Whether the daemon has its folder in /run.
    pub has_folder: bool,
    pub offload: Offload,
    /// The first of its channels on the link.
    pub channel: usize,
    /// Has the loop tend every service soon.
    pub alarm: Arc<dyn Fn() + Send + Sync>,
    pub timeline: Arc<Timeline>,
}

/// Whether a subsystem acts or only observes, and its first seat's policy if it is on.
#[derive(Debug, Clone, PartialEq)]
pub struct Footing {
    pub mode: Mode,
    pub choice: Option<Choice>,
}

impl Surroundings {
    pub fn new_crew(&self) -> Crew {
        let alarm = Arc::clone(&self.alarm);
        Crew::new(move || alarm())
    }
}

/// Dropping it leaves the host as it was found.
pub trait Service {
    fn name(&self) -> &'static str;
    /// If the host lacks what the subsystem needs, takes its section out of a config and says why.
    fn screen(&mut self, config: &mut Config) -> Result<()>;
    /// Checks a config against this host, changing nothing.
    fn prepare(&mut self, config: &Config) -> Result<()>;
    /// Drops what it has prepared, since the config is refused.
    fn abandon(&mut self);
    /// Starts, changes or stops the subsystem, once every service has prepared the config.
    fn apply(&mut self) -> Result<()>;
    /// Starts anew each policy that is not where it should be, now that an agent has come or gone.
    fn relocate(&mut self) -> Result<()>;
    /// Readable when [`Self::tend`] has work.
    fn doorbell(&self) -> Option<BorrowedFd<'_>>;
    /// Does its chores, and says when it next has some. An error ends the daemon.
    fn tend(&mut self) -> Result<Option<Time>>;
    /// Fills in its part of the status.
    fn report(&mut self, status: &mut Status);
    /// Replaces a policy and returns the old one, or changes nothing.
    fn swap(&mut self, enclave: Option<&str>, choice: &Choice) -> Result<Choice>;
    fn footing(&self) -> Footing;
    /// Takes another until the next reload, or changes nothing. If it is off, `spare` has its section.
    fn stand(&mut self, footing: &Footing, spare: &Config) -> Result<()>;
    /// Adds what a config would do to it, and returns its section as that stands now.
    fn foresee(&mut self, config: &Config, preview: &mut Preview) -> Result<serde_json::Value>;
    /// Its fallbacks and its ejections so far.
    fn lapses(&self) -> [u64; 2];
    /// See [`trimtab_subsystem::Home`] for this and the next two.
    fn app(&self, name: &str) -> Option<Patterns>;
    fn delay(&mut self, cgroups: &[Cgroup]) -> Span;
    fn throttling(&mut self) -> HashMap<u64, Throttling>;
    /// Briefs the policy afresh with its steps copied to a channel. Returns what ends the recording.
    fn record(
        &mut self,
        enclave: Option<&str>,
        frames: SyncSender<Vec<u8>>,
    ) -> Result<Box<dyn FnOnce() + Send>>;
    /// Its latest decisions about a cgroup.
    fn explain(&mut self, cgroup: &Cgroup) -> Result<Vec<Remark>>;
    /// The answer as JSON, if the request is one of this subsystem's own.
    fn answer(&mut self, request: &serde_json::Value) -> Option<Result<String>>;
}
