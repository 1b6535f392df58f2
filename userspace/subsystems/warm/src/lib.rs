//! The warm subsystem: an idle service gets its pages back just before it is called.

trimtab_machinery::abi!();
mod command;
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
use trimtab_subsystem::report::PolicyStatus;
use trimtab_subsystem::{Home, Mode, Policies, control};

use config::{Config, Written};
use mechanism::Warmer;
use report::WarmStatus;

/// Its home.
#[derive(Default)]
pub struct Warming;

impl Home for Warming {
    type Subsystem = trimtab_policy::warm::Warm;
    type Written = Written;
    type Config = Config;
    type Mechanism = Station<Warmer>;
    type Status = WarmStatus;
    type Command = command::Command;
    type Request = command::Request;

    const SUMMARY: &str = "Which idle service to make ready for a call";
    const POLICIES: Policies<Self> = trimtab_policies::WARM;
    const CHECKS: &[Check] = &[probe::ROOT, probe::BTF, probe::CGROUPS, probe::PIDS];

    fn check(written: Written, folder: &Path, policies: Policies<Self>) -> Result<Config, Mistake> {
        written.check(folder, policies)
    }

    fn patterns(config: &Config, _: Policies<Self>) -> Result<Vec<(String, Pattern)>> {
        let each = config.targets.iter().flat_map(|it| &it.cgroups.0);
        Ok(each.map(|it| ("target".to_owned(), it.clone())).collect())
    }

    fn remove_leftovers() {
        let _ = std::fs::remove_file(trimtab_hint::WARM_SOCKET);
    }

    fn open(&mut self, mode: Mode) -> Result<Self::Mechanism> {
        Ok(Station::dormant(Warmer::open(mode == Mode::Observe)?)?)
    }

    fn configure(station: &mut Self::Mechanism, config: &Config) -> Result<()> {
        Ok(station.change(|warmer| warmer.configure(&config.targets).map(|()| false))?)
    }

    fn status(
        station: &Self::Mechanism,
        _: &Config,
        mut policies: Vec<PolicyStatus>,
        failures: &mut Vec<String>,
    ) -> WarmStatus {
        let stats = station.look(|warmer, _| warmer.stats());
        failures.extend(stats.left_out.iter().map(|it| format!("warm: {it}")));
        WarmStatus { policy: policies.remove(0), stats }
    }

    fn explain(station: &Self::Mechanism, _: &Config, cgroup: &Cgroup) -> Vec<Remark> {
        station.look(|warmer, _| warmer.explain(cgroup))
    }

    fn answer(station: &Self::Mechanism, request: command::Request) -> Result<String> {
        let command::Request::Warm { cgroup, within } = request;
        let (cgroup, mut progress) = (control::find(&cgroup)?, None);
        station.change(|warmer| {
            progress = Some(warmer.request(&cgroup, within)?);
            Ok::<_, trimtab_machinery::Error>(false)
        })?;
        Ok(serde_json::to_string(&progress)?)
    }

    fn run(command: command::Command, json: bool) -> Result<()> {
        command::run(command, json)
    }
}
