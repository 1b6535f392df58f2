//! The sched subsystem: a sched_ext scheduler, divided into enclaves that each have a policy.

mod attachment;
mod census;
mod checks;
mod classes;
mod config;
mod explain;
mod favouring;
pub mod mechanism;
mod rehearsal;
mod report;

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::Path;
use std::rc::Rc;

use anyhow::{Result, ensure};
use trimtab_machinery::Remark;
use trimtab_machinery::cgroups::Cgroup;
use trimtab_machinery::probe::Check;
use trimtab_policy::sched::{Sched, wire::abi};
use trimtab_policy::{CpuSet, Pattern};
use trimtab_subsystem::choice::Choice;
use trimtab_subsystem::config::Mistake;
use trimtab_subsystem::foresight::Ceiling;
use trimtab_subsystem::report::{PolicyStatus, Throttling};
use trimtab_subsystem::trial::Tried;
use trimtab_subsystem::{Home, Mode, NoRequest, Policies, Section, control, unmatched};

use attachment::{Attachment, History};
use config::{Config, Written};
pub use report::SchedStatus;

const HINTS: &str = "/run/trimtab/hints.sock";

/// Its home.
#[derive(Default)]
pub struct Scheduling {
    history: Rc<RefCell<History>>,
    listens: bool,
}

impl Drop for Scheduling {
    fn drop(&mut self) {
        if self.listens {
            Self::remove_leftovers();
        }
    }
}

impl Home for Scheduling {
    type Subsystem = Sched;
    type Written = Written;
    type Config = Config;
    type Mechanism = Attachment;
    type Status = SchedStatus;
    type Command = ();
    type Request = NoRequest;

    const SUMMARY: &str = "CPU scheduling";
    const POLICIES: Policies<Self> = trimtab_schedulers::CATALOGUE;
    const CHECKS: &[Check] = checks::ALL;

    fn check(written: Written, folder: &Path, policies: Policies<Self>) -> Result<Config, Mistake> {
        written.check(folder, policies)
    }

    fn patterns(config: &Config, policies: Policies<Self>) -> Result<Vec<(String, Pattern)>> {
        config.patterns(policies)
    }

    /// By the plans in force, so a policy's program and a revised plan are covered too.
    fn unmatched(attachment: &Attachment, config: &Config, _: Policies<Self>) -> Vec<String> {
        let (mut patterns, mut others) = (config.enclave_patterns(), Vec::new());
        let firsts = config.choices().into_iter().take(1 + config.enclaves.len());
        for (seat, (name, _)) in firsts.enumerate() {
            let Some(plan) = attachment.plan(seat) else { continue };
            patterns.extend(census::patterns(name, &plan));
            let id_of = |user: &_| attachment.user_id(seat, user);
            others.extend(census::unmatched(name, &plan, Path::new("/proc"), id_of));
        }
        [unmatched::cgroups(&patterns), others].concat()
    }

    fn would_not_match(config: &Config, policies: Policies<Self>) -> Vec<String> {
        let plans = config.plans(policies).unwrap_or_default();
        let others = plans.iter().flat_map(|(name, plan)| {
            census::unmatched(name, plan, Path::new("/proc"), census::find_user)
        });
        unmatched::cgroups(&config.patterns(policies).unwrap_or_default())
            .into_iter()
            .chain(others)
            .collect()
    }

    fn ceilings(config: &Config) -> Vec<Ceiling> {
        config.ceilings()
    }

    fn throttling(attachment: &Attachment) -> HashMap<u64, Throttling> {
        let groups = attachment.scheduler.iter().flat_map(mechanism::Scheduler::groups);
        groups.map(|(id, it)| (id, [it.periods, it.throttled_periods, it.throttled_ns])).collect()
    }

    fn remove_leftovers() {
        let _ = std::fs::remove_file(HINTS);
    }

    /// An application may ask for its page before the scheduler is on, and gets it then.
    fn move_in(&mut self, mode: Mode) -> Result<()> {
        self.listens = mode != Mode::Observe;
        let socket = self.listens.then(|| control::listen(HINTS, 0o666)).transpose()?;
        self.history.borrow_mut().hint_socket = socket;
        Ok(())
    }

    fn require(_: &Config, mode: Mode, running: bool) -> Result<()> {
        if running || mode == Mode::Observe { Ok(()) } else { Ok(checks::require()?) }
    }

    fn open(&mut self, mode: Mode) -> Result<Attachment> {
        Ok(Attachment::new(mode, Rc::clone(&self.history)))
    }

    fn load_programs() -> Result<Box<dyn std::any::Any>> {
        Ok(Box::new(mechanism::Program::load(None)?))
    }

    fn configure(attachment: &mut Attachment, config: &Config) -> Result<()> {
        attachment.configure(config.bounds(), config.division())
    }

    fn try_out(
        attachment: &Attachment,
        config: &Config,
        seat: usize,
        choice: &Choice,
        policies: Policies<Self>,
    ) -> Result<Tried<Sched>> {
        let topology = attachment.topology()?;
        let territory = &config.division().parts(&topology)[seat].territory;
        let missing = territory.cpus - topology.possible;
        ensure!(
            missing.is_empty(),
            "the enclave `{}` has CPUs {missing}, but this host has {}",
            config.enclaves[seat - 1].name,
            topology.online()
        );
        let offline = topology.possible - topology.online();
        classes::check_cpus(choice, &(CpuSet::ALL - territory.cpus - offline))?;
        rehearsal::try_out(choice, policies, &topology.within(&territory.cpus))
    }

    fn status(
        attachment: &Attachment,
        config: &Config,
        policies: Vec<PolicyStatus>,
        failures: &mut Vec<String>,
    ) -> SchedStatus {
        SchedStatus::read(attachment, config, policies, failures)
    }

    fn explain(attachment: &Attachment, config: &Config, cgroup: &Cgroup) -> Vec<Remark> {
        explain::explain(config, attachment, cgroup)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_abi_that_policies_build_with_is_that_of_the_header() {
        let bare =
            |text: &str| text.replace([' ', '\n', ','], "").split_once("*/").unwrap().1.to_owned();
        let fresh = concat!(env!("OUT_DIR"), "/abi.rs");
        let kept = include_str!("../../../policy/src/sched/wire/abi.rs");
        let same = bare(&std::fs::read_to_string(fresh).unwrap()) == bare(kept);
        assert!(same, "copy {fresh} to userspace/policy/src/sched/wire/");
    }
}
