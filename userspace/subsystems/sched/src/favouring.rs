//! Keeps whatever runs a scheduling policy from waiting on that policy's own decisions.

use std::sync::Arc;

use trimtab_engine::Handle;
use trimtab_link::{Closed, Link, Step};
use trimtab_machinery::{crew, local_agent};
use trimtab_policy::Decisions;
use trimtab_policy::sched::{Event, Sched};

use crate::mechanism::{Enclave, Session};

/// A session that lets a policy's process, or an agent on this host, run first, each time that it may have started anew.
pub struct Favouring {
    session: Session,
    enclave: Arc<Enclave>,
    process: Option<Handle>,
    policy: String,
    /// The agent's thread that runs the policy.
    on_agent: Vec<u32>,
    briefing: bool,
}

impl Favouring {
    pub(crate) fn new(
        session: Session,
        enclave: Arc<Enclave>,
        process: Option<Handle>,
        policy: String,
    ) -> Self {
        Self { session, enclave, process, policy, on_agent: Vec::new(), briefing: false }
    }

    fn discharge_agent(&mut self) {
        self.on_agent.drain(..).for_each(|thread| self.enclave.discharge(thread));
    }
}

impl Drop for Favouring {
    fn drop(&mut self) {
        self.discharge_agent();
    }
}

impl Link<Sched> for Favouring {
    fn receive(&mut self, events: &mut Vec<Event>) -> Result<Step, Closed> {
        crew::checkpoint();
        self.session.receive(events).inspect(|step| self.briefing = step.briefing.is_some())
    }

    fn send(&mut self, decisions: &Decisions<Sched>) -> Result<(), Closed> {
        if let Some(pid) = self.process.as_ref().filter(|_| self.briefing).and_then(Handle::pid) {
            self.enclave.enlist(pid);
        }
        if self.briefing && self.process.is_none() {
            self.discharge_agent();
            for (carrier, engine) in local_agent::threads(&self.policy) {
                self.enclave.enlist(carrier);
                self.enclave.enlist(engine);
                self.on_agent.push(engine);
            }
        }
        self.session.send(decisions)
    }

    fn fail(&mut self, cause: &str) -> Result<(), Closed> {
        self.discharge_agent();
        self.session.fail(cause)
    }
}
