//! The steer subsystem: several servers share one port, and a policy chooses among them.

trimtab_machinery::abi!();
mod config;
mod drain;
mod mechanism;
mod report;

use std::path::Path;

use anyhow::Result;
use trimtab_machinery::Remark;
use trimtab_machinery::cgroups::Cgroup;
use trimtab_machinery::probe::{self, Check};
use trimtab_machinery::station::Station;
use trimtab_policy::{Pattern, Patterns};
use trimtab_subsystem::config::Mistake;
use trimtab_subsystem::report::PolicyStatus;
use trimtab_subsystem::{Home, Mode, Policies, control};

use config::{Config, Written};
use mechanism::{CARD, Owner, Steerer};
use report::SteerStatus;

fn ptrace() -> probe::Verdict {
    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    probe::verdict(
        scope.trim() != "3",
        "may take servers' sockets",
        "kernel.yama.ptrace_scope is 3, so steer cannot take servers' sockets; boot with 2 or less",
    )
}

/// Its home.
#[derive(Default)]
pub struct Steering;

impl Home for Steering {
    type Subsystem = trimtab_policy::steer::Steer;
    type Written = Written;
    type Config = Config;
    type Mechanism = Station<Steerer>;
    type Status = SteerStatus;
    type Command = drain::Command;
    type Request = drain::Request;

    const SUMMARY: &str = "Which server gets a connection";
    const POLICIES: Policies<Self> = trimtab_policies::STEER;
    const CHECKS: &[Check] =
        &[probe::ROOT, probe::BTF, probe::CGROUPS, probe::PIDS, Check::new("ptrace", ptrace)];

    fn check(written: Written, folder: &Path, policies: Policies<Self>) -> Result<Config, Mistake> {
        written.check(folder, policies)
    }

    fn patterns(config: &Config, _: Policies<Self>) -> Result<Vec<(String, Pattern)>> {
        let each = config.services.iter().flat_map(|service| {
            service.cgroups.0.iter().map(|it| (format!("service {}", service.name), it.clone()))
        });
        Ok(each.collect())
    }

    fn app(config: &Config, name: &str) -> Option<Patterns> {
        config.services.iter().find(|it| it.name == name).map(|it| it.cgroups.clone())
    }

    fn require(config: &Config, mode: Mode, _: bool) -> Result<()> {
        probe::require(Self::NAME, Self::CHECKS)?;
        let mut services = config.services.iter().filter(|_| mode != Mode::Observe);
        Ok(services.try_for_each(mechanism::require_port)?)
    }

    fn open(&mut self, mode: Mode) -> Result<Self::Mechanism> {
        Ok(Station::dormant(Steerer::open(mode == Mode::Observe)?)?)
    }

    fn configure(station: &mut Self::Mechanism, config: &Config) -> Result<()> {
        Ok(station.change(|steerer| steerer.configure(&config.services).map(|()| false))?)
    }

    fn status(
        station: &Self::Mechanism,
        _: &Config,
        mut policies: Vec<PolicyStatus>,
        failures: &mut Vec<String>,
    ) -> SteerStatus {
        let stats = station.look(|steerer, _| steerer.stats());
        let services = stats.services.iter().filter(|_| !policies[0].observing);
        failures
            .extend(services.filter_map(|it| {
                Some(format!("the service {} {}", it.name, it.failure.as_ref()?))
            }));
        SteerStatus { policy: policies.remove(0), stats }
    }

    fn explain(station: &Self::Mechanism, _: &Config, cgroup: &Cgroup) -> Vec<Remark> {
        station.look(|steerer, _| steerer.explain(cgroup))
    }

    fn answer(station: &Self::Mechanism, request: drain::Request) -> Result<String> {
        let drain::Request::Drain { cgroup, drained } = request;
        let owner = match cgroup.strip_prefix(CARD) {
            Some(card) => Owner::Card(card.to_owned()),
            None => Owner::Cgroup(control::find(&cgroup)?),
        };
        let mut progress = None;
        station.change(|steerer| {
            progress = Some(steerer.drain(&owner, drained)?);
            Ok::<_, trimtab_machinery::Error>(false)
        })?;
        Ok(serde_json::to_string(&progress)?)
    }

    fn run(command: drain::Command, json: bool) -> Result<()> {
        drain::run(command, json)
    }
}
