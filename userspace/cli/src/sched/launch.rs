//! Tries a policy where it can do no harm, and then starts it on an enclave.

use std::sync::Arc;
use std::sync::mpsc::{self, SyncSender};

use anyhow::{Context, Result, anyhow};
use trimtab_engine::recording::Recorder;
use trimtab_engine::{Driver, Fault, Handle};
use trimtab_host::sched::Enclave;
use trimtab_link::Step;
use trimtab_policy::sched::{Cpu, Decision, Event, Plan, PlanError, Sched};
use trimtab_policy::{Decisions, Span};

use crate::Catalogue;
use crate::choice::{Choice, Engine};

/// How long a policy may take over one step before it counts as hung.
pub const PATIENCE: Span = Span::secs(3);

/// Ends a policy's process, if it has one, when dropped.
#[derive(Default)]
pub struct Program(Option<Handle>);

impl Program {
    pub fn handle(&self) -> Option<&Handle> {
        self.0.as_ref()
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        self.0.iter().for_each(Handle::stop);
    }
}

/// A policy that has answered a briefing with a valid plan.
pub struct Candidate {
    name: String,
    pub plan: Plan,
    driver: Box<dyn Driver<Sched>>,
    program: Program,
}

/// A policy that is in charge of an enclave or, when observing, would be.
pub struct Running {
    pub name: String,
    pub first_plan: Plan,
    pub program: Program,
}

impl Candidate {
    pub fn try_out(choice: &Choice, catalogue: Catalogue, cpus: &[Cpu]) -> Result<Self> {
        let Engine { mut driver, process } = choice.engine(catalogue)?;
        let program = Program(process);
        let (start, (done, answer)) = (Event::Start(cpus.to_vec()), mpsc::channel());
        let trial = move || {
            let mut decisions = Decisions::default();
            let stepped = driver.step(
                Step { now: trimtab_host::now(), briefing: Some(0) },
                &[start],
                &mut decisions,
            );
            let _ = done.send(stepped.map(|()| (driver, decisions)));
        };
        std::thread::Builder::new().name("trimtab-trial".into()).spawn(trial)?;
        let judge = || -> Result<_> {
            let (driver, decisions) = answer
                .recv_timeout(PATIENCE.into())
                .map_err(|_| anyhow!("the policy made no plan within {PATIENCE}"))??;
            let Some(Decision::Plan(plan)) = decisions.items().first() else {
                return Err(PlanError::Missing.into());
            };
            plan.check(&cpus.iter().map(|cpu| cpu.id).collect())?;
            Ok((driver, Plan::clone(plan)))
        };
        let (driver, plan) = judge().with_context(|| choice.policy.clone())?;

        // A program names itself, and the name goes into logs and metrics.
        let name = program.handle().and_then(Handle::name).unwrap_or_else(|| choice.policy.clone());
        let name = name
            .chars()
            .take(31)
            .map(|c| if c.is_ascii_alphanumeric() || "-_.".contains(c) { c } else { '_' })
            .collect();
        Ok(Self { name, plan, driver, program })
    }

    /// Makes it the enclave's policy, on a thread of its own. With no enclave it is only noted.
    pub fn start(
        self,
        enclave: Option<&Arc<Enclave>>,
        recording: Option<SyncSender<Vec<u8>>>,
    ) -> Result<Running> {
        let Self { name, plan, mut driver, program } = self;
        if let Some(enclave) = enclave {
            if let Some(process) = program.handle().cloned() {
                driver = Box::new(Favoured { driver, process, enclave: Arc::clone(enclave) });
            }
            let mut session = enclave.open(&name, recording.is_some())?;
            if let Some(frames) = recording {
                driver = Box::new(Recorder::new(driver, frames));
            }
            let engine = move || trimtab_engine::run(&mut session, &mut *driver);
            std::thread::Builder::new().name("trimtab-sched".into()).spawn(engine)?;
            enclave.await_start(PATIENCE).with_context(|| name.clone())?;
        }
        Ok(Running { name, first_plan: plan, program })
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
