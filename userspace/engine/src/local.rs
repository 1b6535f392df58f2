//! A policy in this process.

use std::panic::{AssertUnwindSafe, catch_unwind};

use trimtab_link::Step;
use trimtab_policy::{Decisions, Entry, Instance, ParamError, Subsystem, Table};

use crate::{Driver, Fault};

/// Makes a new policy for each briefing, and turns a panic into a [`Fault`].
pub struct Local<S: Subsystem> {
    entry: Entry<S>,
    params: Table,
    policy: Option<Box<dyn Instance<S>>>,
}

impl<S: Subsystem> Local<S> {
    /// Checks the parameters.
    pub fn new(entry: Entry<S>, params: Table) -> Result<Self, ParamError> {
        entry.params(&params)?;
        Ok(Self { entry, params, policy: None })
    }
}

impl<S: Subsystem> Driver<S> for Local<S> {
    fn step(
        &mut self,
        step: Step,
        events: &[S::Event],
        out: &mut Decisions<S>,
    ) -> Result<(), Fault> {
        // The policy is moved in, so that one which panics is dropped and never sees another event.
        let previous = self.policy.take();
        let stepped = catch_unwind(AssertUnwindSafe(|| {
            let mut policy = match step.briefing {
                Some(seed) => self
                    .entry
                    .build(&self.params, seed)
                    .map_err(|error| Fault(error.to_string()))?,
                None => {
                    previous.ok_or_else(|| Fault("the policy has not been briefed".to_owned()))?
                }
            };
            policy.step(step.now, events, out);
            Ok(policy)
        }));
        self.policy = Some(stepped.unwrap_or_else(|panic| {
            let message = panic
                .downcast_ref::<String>()
                .map(String::as_str)
                .or(panic.downcast_ref::<&str>().copied());
            Err(Fault(format!("the policy panicked: {}", message.unwrap_or("no message"))))
        })?);
        Ok(())
    }
}
