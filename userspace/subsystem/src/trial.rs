//! Tries a policy of any subsystem where it can do no harm.

use std::sync::mpsc;

use anyhow::{Context, Result, anyhow};
use trimtab_engine::{Driver, Handle};
use trimtab_link::Step;
use trimtab_policy::{Decisions, Entry, Span, Subsystem};

use crate::choice::{Choice, Engine};

/// How long a policy may take over one step before it counts as hung.
pub const PATIENCE: Span = Span::secs(3);

/// Ends a policy's process, if it has one, when dropped.
#[derive(Default)]
pub struct Program(Option<Handle>);

impl Program {
    /// Its process, if it has one.
    pub fn handle(&self) -> Option<&Handle> {
        self.0.as_ref()
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        self.0.iter().for_each(Handle::stop);
    }
}

/// A policy that has answered a briefing.
pub struct Tried<S: Subsystem> {
    /// What it calls itself, fit for logs and metrics.
    pub name: String,
    /// What was asked for.
    pub choice: Choice,
    /// Its engine, to be briefed afresh.
    pub driver: Box<dyn Driver<S>>,
    /// Its process.
    pub program: Program,
    /// Its answer.
    pub decisions: Decisions<S>,
}

impl<S: Subsystem> Tried<S> {
    /// Fails if it cannot be made, panics or hangs.
    pub fn new(choice: &Choice, catalogue: &[Entry<S>], briefing: Vec<S::Event>) -> Result<Self> {
        let Engine { mut driver, process } = choice.engine(catalogue)?;
        let (program, (done, answer)) = (Program(process), mpsc::channel());
        let (named, thread) = mpsc::channel();
        let trial = move || {
            let _ = named.send(rustix::thread::gettid());
            let mut decisions = Decisions::default();
            let step = Step { now: trimtab_machinery::now(), briefing: Some(0) };
            let stepped = driver.step(step, &briefing, &mut decisions);
            let _ = done.send(stepped.map(|()| (driver, decisions)));
        };
        std::thread::Builder::new().name("trimtab-trial".into()).spawn(trial)?;
        let answer = answer.recv_timeout(PATIENCE.into()).map_err(|_| {
            thread.try_iter().for_each(trimtab_machinery::station::demote);
            anyhow!("the policy did not answer within {PATIENCE}")
        });
        let (driver, decisions) =
            answer.and_then(|answer| Ok(answer?)).with_context(|| choice.policy.clone())?;

        // A program names itself, and the name goes into logs and metrics.
        let name = program.handle().and_then(Handle::name).unwrap_or_else(|| choice.policy.clone());
        let safe = |c: char| if c.is_ascii_alphanumeric() || "-_.".contains(c) { c } else { '_' };
        Ok(Self {
            name: name.chars().take(31).map(safe).collect(),
            choice: choice.clone(),
            driver,
            program,
            decisions,
        })
    }
}
