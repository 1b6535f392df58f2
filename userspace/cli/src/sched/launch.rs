//! Tries a policy where it can do no harm, and then starts it on an enclave.

use std::sync::Arc;
use std::sync::mpsc::SyncSender;

use anyhow::{Context, Result};
use trimtab_engine::recording::Recorder;
use trimtab_engine::{Driver, Fault, Handle};
use trimtab_host::sched::Enclave;
use trimtab_link::Step;
use trimtab_policy::Decisions;
use trimtab_policy::sched::{Cpu, Decision, Event, Plan, PlanError, Sched};

use crate::Catalogue;
use crate::choice::Choice;
use crate::offload::{Channel, Offload, Placement};
use crate::trial::{PATIENCE, Program, Tried};

/// A policy that has answered a briefing with a valid plan.
pub struct Candidate {
    name: String,
    choice: Choice,
    pub plan: Plan,
    driver: Box<dyn Driver<Sched>>,
    program: Program,
}

/// A policy that is in charge of an enclave or, when observing, would be.
pub struct Running {
    pub name: String,
    pub first_plan: Plan,
    pub program: Program,
    pub placement: Placement,
}

impl Candidate {
    pub fn try_out(choice: &Choice, catalogue: Catalogue, cpus: &[Cpu]) -> Result<Self> {
        let Tried { name, driver, program, decisions } =
            Tried::new(choice, catalogue.sched, vec![Event::Start(cpus.to_vec())])?;
        let plan = match decisions.items().first() {
            Some(Decision::Plan(plan)) => {
                plan.check(&cpus.iter().map(|cpu| cpu.id).collect()).map(|()| Plan::clone(plan))
            }
            _ => Err(PlanError::Missing),
        };
        let plan = plan.with_context(|| choice.policy.clone())?;
        Ok(Self { name, choice: choice.clone(), plan, driver, program })
    }

    /// Makes it the enclave's policy, on a thread of its own. With no enclave it is only noted.
    pub fn start(
        self,
        enclave: Option<&Arc<Enclave>>,
        (offload, channel): (&Offload, Channel),
        recording: Option<SyncSender<Vec<u8>>>,
    ) -> Result<Running> {
        let Self { name, choice, plan, driver, program } = self;
        // The old engine is closed before it loses its channel, or it would count that as a fault.
        let session =
            enclave.map(|enclave| enclave.open(&name, recording.is_some())).transpose()?;
        let (mut driver, placement) = offload.place(driver, &choice, channel);
        if let Some((enclave, mut session)) = enclave.zip(session) {
            if let Some(process) = program.handle().cloned() {
                driver = Box::new(Favoured { driver, process, enclave: Arc::clone(enclave) });
            }
            if let Some(frames) = recording {
                driver = Box::new(Recorder::new(driver, frames));
            }
            let engine = move || trimtab_engine::run(&mut session, &mut *driver);
            std::thread::Builder::new().name("trimtab-sched".into()).spawn(engine)?;
            enclave.await_start(PATIENCE).with_context(|| name.clone())?;
        }
        Ok(Running { name, first_plan: plan, program, placement })
    }
}

/// Lets a policy's process run first, each time that it may have started anew.
struct Favoured {
    driver: Box<dyn Driver<Sched>>,
    process: Handle,
    enclave: Arc<Enclave>,
}

impl Driver<Sched> for Favoured {
    fn step(
        &mut self,
        step: Step,
        events: &[Event],
        out: &mut Decisions<Sched>,
    ) -> Result<(), Fault> {
        self.driver.step(step, events, out)?;
        if let Some(pid) = step.briefing.and_then(|_| self.process.pid()) {
            self.enclave.enlist(pid);
        }
        Ok(())
    }
}
