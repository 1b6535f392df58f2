//! The place subsystem: each workload's CPUs and memory sit together, and follow its size.

mod config;
mod mechanism;
mod report;

use std::path::Path;

use anyhow::Result;
use trimtab_machinery::Remark;
use trimtab_machinery::cgroups::Cgroup;
use trimtab_machinery::probe::{self, Check};
use trimtab_machinery::station::Station;
use trimtab_policy::Pattern;
use trimtab_subsystem::config::Mistake;
use trimtab_subsystem::report::{PolicyStatus, halted};
use trimtab_subsystem::{Home, Mode, NoRequest, Policies};

use config::{Config, Written};
use mechanism::Placer;
use report::PlaceStatus;

/// Its home.
#[derive(Default)]
pub struct Placing;

impl Home for Placing {
    type Subsystem = trimtab_policy::place::Place;
    type Written = Written;
    type Config = Config;
    type Mechanism = Station<Placer>;
    type Status = PlaceStatus;
    type Command = ();
    type Request = NoRequest;

    const SUMMARY: &str = "Which NUMA nodes a workload gets";
    const POLICIES: Policies<Self> = trimtab_policies::PLACE;
    const CHECKS: &[Check] = &[probe::ROOT, probe::CGROUPS, probe::PIDS, mechanism::NODES];

    fn check(written: Written, folder: &Path, policies: Policies<Self>) -> Result<Config, Mistake> {
        written.check(folder, policies)
    }

    fn patterns(config: &Config, _: Policies<Self>) -> Result<Vec<(String, Pattern)>> {
        let each = config.workloads.iter().flat_map(|it| &it.cgroups.0);
        Ok(each.map(|it| ("workload".to_owned(), it.clone())).collect())
    }

    fn open(&mut self, mode: Mode) -> Result<Self::Mechanism> {
        Ok(Station::dormant(Placer::open(mode == Mode::Observe)?)?)
    }

    fn configure(station: &mut Self::Mechanism, config: &Config) -> Result<()> {
        Ok(station
            .change(|placer| placer.configure(&config.workloads, config.rate).map(|()| false))?)
    }

    fn status(
        station: &Self::Mechanism,
        _: &Config,
        mut policies: Vec<PolicyStatus>,
        failures: &mut Vec<String>,
    ) -> PlaceStatus {
        let stats = station.look(|placer, _| placer.stats());
        failures.extend(halted(Self::NAME, stats.halted.as_deref()));
        failures.extend(stats.failures.iter().map(|it| format!("place: {it}")));
        PlaceStatus { policy: policies.remove(0), stats }
    }

    fn explain(station: &Self::Mechanism, _: &Config, cgroup: &Cgroup) -> Vec<Remark> {
        station.look(|placer, _| placer.explain(cgroup))
    }
}
