//! The limits subsystem: an application's members share a CPU and memory budget.

trimtab_machinery::abi!();
mod config;
pub mod mechanism;
mod report;

use std::path::Path;

use anyhow::Result;
use serde::Deserialize;
use trimtab_machinery::Remark;
use trimtab_machinery::cgroups::Cgroup;
use trimtab_machinery::probe::{self, Check};
use trimtab_machinery::station::Station;
use trimtab_policy::limits::Event;
use trimtab_policy::{Cpus, Pattern, Patterns, Span};
use trimtab_subsystem::config::Mistake;
use trimtab_subsystem::foresight::Ceiling;
use trimtab_subsystem::report::{Gauge, PolicyStatus, halted};
use trimtab_subsystem::{Home, Mode, Policies};

use config::{Config, Written};
use mechanism::Limiter;
use report::LimitsStatus;

/// What `limits` adds to the control socket.
#[derive(Deserialize)]
#[serde(tag = "request", rename_all = "lowercase")]
pub enum Request {
    /// Replaces the budgets that a cluster lends to this host; `trimtab-kube node` sends it. The reply
    /// is the status of each app.
    #[allow(missing_docs)]
    Lease { apps: Vec<mechanism::Leased>, valid_for: Span },
}

fn memory_controller() -> probe::Verdict {
    probe::controller(
        "memory",
        "so memory cannot be limited; unmount the v1 controller, or boot without cgroup_disable=memory",
    )
}

/// Its home.
#[derive(Default)]
pub struct Limiting;

impl Home for Limiting {
    type Subsystem = trimtab_policy::limits::Limits;
    type Written = Written;
    type Config = Config;
    type Mechanism = Station<Limiter>;
    type Status = LimitsStatus;
    type Command = ();
    type Request = Request;

    const SUMMARY: &str = "CPU quotas and memory limits";
    const POLICIES: Policies<Self> = trimtab_policies::LIMITS;
    const CHECKS: &[Check] = &[
        probe::ROOT,
        probe::BTF,
        probe::CGROUPS,
        Check::new("memory controller", memory_controller).optional(),
    ];

    fn check(written: Written, folder: &Path, policies: Policies<Self>) -> Result<Config, Mistake> {
        written.check(folder, policies)
    }

    fn patterns(config: &Config, _: Policies<Self>) -> Result<Vec<(String, Pattern)>> {
        Ok(config.patterns())
    }

    fn ceilings(config: &Config) -> Vec<Ceiling> {
        config.ceilings()
    }

    fn app(config: &Config, name: &str) -> Option<Patterns> {
        Some(config.apps.iter().find(|app| app.name == name)?.cgroups.clone())
    }

    fn gauge(event: &Event) -> Option<Gauge> {
        match event {
            Event::CpuLimit(member, cpus) => {
                Some((member.0, "CPU limit", cpus.0 as f64 / Cpus::ONE.0 as f64))
            }
            Event::MemoryLimit(member, bytes) => Some((member.0, "memory limit", bytes.0 as f64)),
            _ => None,
        }
    }

    fn cautions(config: &Config) -> Vec<String> {
        let unbudgeted = config.apps.iter().filter(|app| app.cpu.is_none() && app.memory.is_none());
        unbudgeted
            .map(|app| format!("the app {} needs a budget: `cpu`, `memory` or both; without one it runs only under --observe", app.name))
            .collect()
    }

    fn require(config: &Config, mode: Mode, _: bool) -> Result<()> {
        let lacking = Self::cautions(config).into_iter().next().filter(|_| mode != Mode::Observe);
        lacking.map_or(Ok(()), |cause| Err(anyhow::Error::msg(cause)))?;
        Ok(probe::require(Self::NAME, Self::CHECKS)?)
    }

    fn open(&mut self, mode: Mode) -> Result<Self::Mechanism> {
        Ok(Station::dormant(Limiter::open(mode == Mode::Observe)?)?)
    }

    fn configure(station: &mut Self::Mechanism, config: &Config) -> Result<()> {
        Ok(station.change(|limiter| limiter.configure(&config.apps).map(|()| true))?)
    }

    fn status(
        station: &Self::Mechanism,
        _: &Config,
        mut policies: Vec<PolicyStatus>,
        failures: &mut Vec<String>,
    ) -> LimitsStatus {
        let (stats, needs) = station.look(|limiter, _| (limiter.stats(), limiter.needs()));
        failures.extend(halted(Self::NAME, stats.halted.as_deref()));
        LimitsStatus { policy: policies.remove(0), stats, needs }
    }

    fn explain(station: &Self::Mechanism, _: &Config, cgroup: &Cgroup) -> Vec<Remark> {
        station.look(|limiter, _| limiter.explain(cgroup))
    }

    fn answer(
        station: &Self::Mechanism,
        Request::Lease { apps, valid_for }: Request,
    ) -> Result<String> {
        // The mechanism tells the policy of this by itself.
        station.change(|limiter| limiter.lease(apps, valid_for).map(|()| false))?;
        Ok(serde_json::to_string(&station.look(|limiter, _| limiter.stats().apps))?)
    }
}
