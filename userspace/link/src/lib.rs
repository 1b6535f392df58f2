//! What joins an engine to its host: batches of events one way, batches of decisions the other.
//!
//! The host keeps the only clock and sends the time with each batch, and a batch is plain data.
//! So the engine works the same whether its link is a function call, a socket or a PCI window.

#![deny(unsafe_code)]

pub mod codec;
pub mod frame;
pub mod services;
pub mod stream;
pub mod window;

use serde::{Deserialize, Serialize};
use trimtab_policy::{Decisions, Subsystem, Time};

/// What comes with a batch of events.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Step {
    /// The host's time.
    pub now: Time,
    /// Set when a briefing begins with this batch: the engine makes a new policy from this seed.
    pub briefing: Option<u64>,
}

/// The host has no more use for this engine.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("the link is closed")]
pub struct Closed;

/// The engine's end of a link. Each `receive` is answered by one `send` or one `fail`.
pub trait Link<S: Subsystem> {
    /// Waits for events, or for the time that the last decisions asked for, and appends them.
    fn receive(&mut self, events: &mut Vec<S::Event>) -> Result<Step, Closed>;

    /// Hands over a step's decisions.
    fn send(&mut self, decisions: &Decisions<S>) -> Result<(), Closed>;

    /// Says that the policy is lost. The host covers for it, and may brief another later.
    fn fail(&mut self, cause: &str) -> Result<(), Closed>;
}
