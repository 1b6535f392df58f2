//! The trait behind which a subsystem lives, and what one is written with.
//!
//! A subsystem's crate has its mechanism, config section, reports, checks and commands, and offers
//! them as a [`Home`]. The daemon and the command line know it by nothing else.

pub mod choice;
pub mod config;
pub mod control;
pub mod foresight;
pub mod report;
pub mod samples;
mod seats;
pub mod text;
pub mod trial;
pub mod unmatched;

use std::any::Any;
use std::collections::HashMap;
use std::fmt::Debug;
use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use trimtab_machinery::Remark;
use trimtab_machinery::cgroups::Cgroup;
use trimtab_machinery::probe::{self, Check};
use trimtab_policy::{Entry, Pattern, Patterns, Span, Subsystem};

use choice::Choice;
use config::Mistake;
use foresight::Ceiling;
use report::{Gauge, PolicyStatus, Report, Throttling};
pub use seats::Seats;
use trial::Tried;

/// How the daemon was started.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// To carry decisions out.
    Enforce,
    /// Policies are started and their decisions reported, but the kernel is left alone.
    Observe,
    /// As `scx_trimtab`: an ejection ends the program, and sockets that cannot be made are done without.
    Scx,
}

/// The policies from which a config or a swap may choose. The first is the default.
pub type Policies<H> = &'static [Entry<<H as Home>::Subsystem>];

/// A checked section of the config, with every default filled in.
pub trait Section: Clone + PartialEq + Debug + Serialize + 'static {
    /// The policy of the first seat, which is the only one unless the subsystem has enclaves.
    fn choice(&self) -> &Choice;
    /// A seat's policy, for a swap to change.
    fn choice_mut(&mut self, seat: usize) -> &mut Choice;

    /// Each seat's name and policy. Seats of the same name are swapped together.
    fn choices(&self) -> Vec<(&str, &Choice)> {
        vec![("", self.choice())]
    }

    /// Adds what the section says of a policy that a swap or a flag has chosen for a seat.
    fn complete(&self, _seat: usize, _choice: &mut Choice) -> Result<()> {
        Ok(())
    }

    /// Whether going from this to another empties every seat.
    fn unseats(&self, _next: &Self) -> bool {
        false
    }
}

/// Makes a [`Section`] of a structure whose field `choice` is its one policy.
#[macro_export]
macro_rules! one_seat {
    ($config:ty) => {
        impl $crate::Section for $config {
            fn choice(&self) -> &$crate::choice::Choice {
                &self.choice
            }

            fn choice_mut(&mut self, _: usize) -> &mut $crate::choice::Choice {
                &mut self.choice
            }
        }
    };
}

/// The requests of a subsystem that has none of its own.
#[derive(Deserialize)]
pub enum NoRequest {}

/// All of one subsystem. A value of it holds what must outlast a restart of its mechanism, if anything.
pub trait Home: Default + 'static {
    /// Its name, events and decisions.
    type Subsystem: Subsystem;
    /// Its section as it is in the file.
    type Written: DeserializeOwned;
    /// That section once it is checked.
    type Config: Section;
    /// What runs while it is on; for most a `Station`. Dropping it leaves the host as it was found.
    type Mechanism: Seats<Self::Subsystem>;
    /// Its part of `status`, `top` and the metrics.
    type Status: Report;
    /// The commands that it adds to `trimtab`, or `()`.
    type Command: clap::Subcommand;
    /// What it adds to the control socket, tagged as [`control::Request`] is, or [`NoRequest`].
    type Request: DeserializeOwned;

    /// As the config and the commands spell it.
    const NAME: &str = Self::Subsystem::NAME;
    /// A few words for `--help`.
    const SUMMARY: &str;
    /// Those that are built in.
    const POLICIES: Policies<Self>;
    /// What `trimtab doctor` looks at for it.
    const CHECKS: &[Check];

    /// Checks the section without looking at the host. `folder` is where a relative path starts.
    fn check(
        written: Self::Written,
        folder: &Path,
        policies: Policies<Self>,
    ) -> Result<Self::Config, Mistake>;

    /// Every cgroup pattern that can be known, with where it is used.
    fn patterns(
        _config: &Self::Config,
        _policies: Policies<Self>,
    ) -> Result<Vec<(String, Pattern)>> {
        Ok(Vec::new())
    }

    /// A warning for each name or pattern in force that matches nothing on this host.
    fn unmatched(
        _mechanism: &Self::Mechanism,
        config: &Self::Config,
        policies: Policies<Self>,
    ) -> Vec<String> {
        Self::would_not_match(config, policies)
    }

    /// For `check --live`, each pattern of something else than cgroups: where it is used, itself and its matches.
    fn other_matches(_config: &Self::Config) -> Vec<(String, String, Vec<String>)> {
        Vec::new()
    }

    /// What [`Self::unmatched`] would say of a config that is not in force.
    fn would_not_match(config: &Self::Config, policies: Policies<Self>) -> Vec<String> {
        unmatched::cgroups(&Self::patterns(config, policies).unwrap_or_default())
    }

    /// The bounds that a config puts on CPU time and memory.
    fn ceilings(_config: &Self::Config) -> Vec<Ceiling> {
        Vec::new()
    }

    /// A warning for each other harm that it would do to take up this config now.
    fn harms(_mechanism: &Self::Mechanism, _next: &Self::Config) -> Vec<String> {
        Vec::new()
    }

    /// The cgroups of what the config has by this name, for `trimtab why`.
    fn app(_config: &Self::Config, _name: &str) -> Option<Patterns> {
        None
    }

    /// For how long in the last minute it has held back these cgroups' I/O.
    fn delay(_mechanism: &Self::Mechanism, _cgroups: &[Cgroup]) -> Span {
        Span::ZERO
    }

    /// By cgroup id, the throttling that `cpu.stat` does not show.
    fn throttling(_mechanism: &Self::Mechanism) -> HashMap<u64, Throttling> {
        HashMap::new()
    }

    /// The limit that an event tells of, for the flight recorder to draw.
    fn gauge(_event: &<Self::Subsystem as Subsystem>::Event) -> Option<Gauge> {
        None
    }

    /// Removes what a dead daemon has left, beside its journal and its pins.
    fn remove_leftovers() {}

    /// Called once, whether or not the subsystem is on, if the daemon has [`control::FOLDER`] to itself.
    fn move_in(&mut self, _mode: Mode) -> Result<()> {
        Ok(())
    }

    /// What `check` should say of a config that is valid.
    fn cautions(_config: &Self::Config) -> Vec<String> {
        Vec::new()
    }

    /// Fails if the host lacks what this config needs.
    fn require(_config: &Self::Config, _mode: Mode, _running: bool) -> Result<()> {
        Ok(probe::require(Self::NAME, Self::CHECKS)?)
    }

    /// Makes a mechanism, which changes nothing until it is configured.
    fn open(&mut self, mode: Mode) -> Result<Self::Mechanism>;

    /// Loads its BPF programs for as long as the result lives, and changes nothing.
    fn load_programs() -> Result<Box<dyn Any>> {
        Ok(Box::new(Self::default().open(Mode::Observe)?))
    }

    /// Has the mechanism take up a config.
    fn configure(mechanism: &mut Self::Mechanism, config: &Self::Config) -> Result<()>;

    /// Has a policy for a seat answer a briefing where it can do no harm.
    fn try_out(
        _mechanism: &Self::Mechanism,
        _config: &Self::Config,
        _seat: usize,
        choice: &Choice,
        policies: Policies<Self>,
    ) -> Result<Tried<Self::Subsystem>> {
        Tried::new(choice, policies, Vec::new())
    }

    /// Its state, given each seat's policy. Adds a failure for whatever should be in force and is not.
    fn status(
        mechanism: &Self::Mechanism,
        config: &Self::Config,
        policies: Vec<PolicyStatus>,
        failures: &mut Vec<String>,
    ) -> Self::Status;

    /// Its latest decisions about a cgroup, for `trimtab why`.
    fn explain(mechanism: &Self::Mechanism, config: &Self::Config, cgroup: &Cgroup) -> Vec<Remark>;

    /// Answers one of its requests with JSON, in the daemon.
    fn answer(_mechanism: &Self::Mechanism, _request: Self::Request) -> Result<String> {
        anyhow::bail!("{} takes no requests", Self::NAME)
    }

    /// Carries out one of its commands, in `trimtab`.
    fn run(_command: Self::Command, _json: bool) -> Result<()> {
        anyhow::bail!("{} has no commands", Self::NAME)
    }
}
