//! The memtier subsystem: cold pages move out of DRAM.

trimtab_machinery::abi!();
mod config;
mod heatmap;
pub mod mechanism;
mod report;

use std::path::Path;

use anyhow::Result;
use anyhow::anyhow;
use trimtab_machinery::Remark;
use trimtab_machinery::cgroups::Cgroup;
use trimtab_machinery::probe::{self, Check};
use trimtab_machinery::station::Station;
use trimtab_policy::Pattern;
use trimtab_subsystem::config::Mistake;
use trimtab_subsystem::control;
use trimtab_subsystem::report::{PolicyStatus, halted};
use trimtab_subsystem::{Home, Mode, Policies};

use config::{Config, Written};
use heatmap::Request;
use mechanism::Tierer;
use report::MemtierStatus;

const OLDEST_KERNEL: (u32, u32) = (6, 12);

fn damon() -> probe::Verdict {
    let folder = Path::new(trimtab_memtier_pages::damon::KDAMONDS).ancestors().nth(2);
    let series = probe::kernel_series(&probe::kernel_release());
    probe::verdict(
        folder.is_some_and(Path::exists) && series.is_none_or(|series| series >= OLDEST_KERNEL),
        "present",
        "memtier needs Linux 6.12 or newer with CONFIG_DAMON_SYSFS=y and CONFIG_DAMON_VADDR=y, as Debian 13's is",
    )
}

/// Its home.
#[derive(Default)]
pub struct Tiering;

impl Home for Tiering {
    type Subsystem = trimtab_policy::memtier::Memtier;
    type Written = Written;
    type Config = Config;
    type Mechanism = Station<Tierer>;
    type Status = MemtierStatus;
    type Command = heatmap::Command;
    type Request = Request;

    const SUMMARY: &str = "Memory tiering";
    const POLICIES: Policies<Self> = trimtab_policies::memtier::CATALOGUE;
    const CHECKS: &[Check] =
        &[probe::ROOT, probe::BTF, probe::PIDS, probe::CGROUPS, Check::new("damon", damon)];

    fn check(written: Written, folder: &Path, policies: Policies<Self>) -> Result<Config, Mistake> {
        written.check(folder, policies)
    }

    fn patterns(config: &Config, _: Policies<Self>) -> Result<Vec<(String, Pattern)>> {
        Ok(config
            .targets
            .iter()
            .map(|it| ("memtier target".to_owned(), it.target.cgroup.clone()))
            .collect())
    }

    fn require(config: &Config, _: Mode, running: bool) -> Result<()> {
        probe::require(Self::NAME, Self::CHECKS)?;
        for config::Whole { target, .. } in &config.targets {
            target
                .slow
                .check()
                .map_err(|cause| anyhow!("cannot tier {}: {cause}", target.cgroup))?;
        }
        mechanism::owner().filter(|_| !running).map_or(Ok(()), |owner| Err(anyhow!(owner)))
    }

    fn open(&mut self, mode: Mode) -> Result<Self::Mechanism> {
        Ok(Station::dormant(Tierer::open(mode == Mode::Observe)?)?)
    }

    fn configure(station: &mut Self::Mechanism, config: &Config) -> Result<()> {
        let targets: Vec<_> =
            config.targets.iter().map(|it| (it.target.clone(), it.terms)).collect();
        Ok(station.change(|tierer| tierer.configure_with(&targets))?)
    }

    fn status(
        station: &Self::Mechanism,
        _: &Config,
        mut policies: Vec<PolicyStatus>,
        failures: &mut Vec<String>,
    ) -> MemtierStatus {
        let (stats, savings) = station.look(|tierer, _| (tierer.stats(), tierer.savings()));
        failures.extend(halted(Self::NAME, stats.halted.as_deref()));
        MemtierStatus { policy: policies.remove(0), stats, savings }
    }

    fn explain(station: &Self::Mechanism, _: &Config, cgroup: &Cgroup) -> Vec<Remark> {
        station.look(|tierer, _| tierer.explain(cgroup))
    }

    fn answer(
        station: &Self::Mechanism,
        Request::Heat { cgroup, pid, width }: Request,
    ) -> Result<String> {
        let cgroup = control::find(&cgroup)?;
        Ok(serde_json::to_string(&station.look(|tierer, _| tierer.heat(&cgroup, pid, width))?)?)
    }

    fn run(heatmap::Command::Heatmap { cgroup, pid }: heatmap::Command, json: bool) -> Result<()> {
        heatmap::run(cgroup, pid, json)
    }
}
