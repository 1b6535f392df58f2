//! Runs the policies of every subsystem: in the daemon, in a process of their own, on an agent,
//! or over a recording. A policy outside Trimtab's tree needs only [`serve`].

#![forbid(unsafe_code)]

mod agent;
mod local;
mod process;
pub mod recording;
pub mod remote;
mod stranded;

use trimtab_link::{Link, Step};
use trimtab_policy::{Decisions, Subsystem};

pub use agent::Engines;
pub use local::Local;
pub use process::{Handle, Process, serve};

/// Why a policy is lost.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Fault(pub String);

/// A policy as the engine sees it, wherever it runs.
pub trait Driver<S: Subsystem>: Send {
    /// Runs one step. After a fault, only a step that begins a briefing can succeed.
    fn step(
        &mut self,
        step: Step,
        events: &[S::Event],
        out: &mut Decisions<S>,
    ) -> Result<(), Fault>;
}

/// The engine: feeds a policy from a link until the host closes it.
pub fn run<S: Subsystem>(link: &mut impl Link<S>, driver: &mut dyn Driver<S>) {
    let mut events = Vec::new();
    let mut decisions = Decisions::default();
    while let Ok(step) = link.receive(&mut events) {
        let sent = match driver.step(step, &events, &mut decisions) {
            Ok(()) => link.send(&decisions),
            Err(fault) => link.fail(&fault.0),
        };
        if sent.is_err() {
            return;
        }
        events.clear();
        decisions.clear();
    }
}
