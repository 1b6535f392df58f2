//! Tries a scheduling policy where it can do no harm.

use anyhow::{Context, Result};
use trimtab_policy::Entry;
use trimtab_policy::sched::{Cpu, Decision, Event, Plan, PlanError, Sched};
use trimtab_subsystem::choice::Choice;
use trimtab_subsystem::trial::Tried;

/// The plan with which a policy answered the start.
pub fn first_plan(tried: &Tried<Sched>) -> Result<&Plan, PlanError> {
    match tried.decisions.items().first() {
        Some(Decision::Plan(plan)) => Ok(plan),
        _ => Err(PlanError::Missing),
    }
}

/// Fails unless that is a valid plan for these CPUs.
pub fn try_out(choice: &Choice, policies: &[Entry<Sched>], cpus: &[Cpu]) -> Result<Tried<Sched>> {
    let tried = Tried::new(choice, policies, vec![Event::Start(cpus.to_vec())])?;
    let checked =
        first_plan(&tried).and_then(|plan| plan.check(&cpus.iter().map(|cpu| cpu.id).collect()));
    checked.with_context(|| choice.policy.clone()).map(|()| tried)
}
