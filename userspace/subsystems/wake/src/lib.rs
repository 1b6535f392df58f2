//! The wake subsystem: threads that wait for RDMA completions run at once.

trimtab_machinery::abi!();
mod config;
pub mod mechanism;
mod report;

use std::path::Path;

use anyhow::Result;
use trimtab_machinery::Remark;
use trimtab_machinery::cgroups::Cgroup;
use trimtab_machinery::probe::{self, Check};
use trimtab_machinery::station::Station;
use trimtab_subsystem::NoRequest;
use trimtab_subsystem::config::Mistake;
use trimtab_subsystem::report::{PolicyStatus, halted};
use trimtab_subsystem::{Home, Mode, Policies};

use config::{Config, Written};
use mechanism::Waker;
use report::WakeStatus;

fn rdma() -> probe::Verdict {
    probe::verdict(
        std::fs::read_dir("/sys/class/infiniband").is_ok_and(|mut all| all.next().is_some()),
        "present",
        "there is no RDMA device; wake attaches when the modules are loaded",
    )
}

/// Its home.
#[derive(Default)]
pub struct Waking;

impl Home for Waking {
    type Subsystem = trimtab_policy::wake::Wake;
    type Written = Written;
    type Config = Config;
    type Mechanism = Station<Waker>;
    type Status = WakeStatus;
    type Command = ();
    type Request = NoRequest;

    const SUMMARY: &str = "Wake-ups by RDMA completions";
    const POLICIES: Policies<Self> = trimtab_policies::WAKE;
    const CHECKS: &[Check] = &[probe::ROOT, probe::BTF, Check::new("rdma", rdma).optional()];

    fn check(written: Written, folder: &Path, policies: Policies<Self>) -> Result<Config, Mistake> {
        written.check(folder, policies)
    }

    fn remove_leftovers() {
        mechanism::withdraw_notice();
    }

    fn open(&mut self, mode: Mode) -> Result<Self::Mechanism> {
        Ok(Station::dormant(Waker::open(mode == Mode::Observe)?)?)
    }

    fn configure(station: &mut Self::Mechanism, config: &Config) -> Result<()> {
        Ok(station.change(|waker| waker.configure(&config.irqs).map(|()| true))?)
    }

    fn status(
        station: &Self::Mechanism,
        _: &Config,
        mut policies: Vec<PolicyStatus>,
        failures: &mut Vec<String>,
    ) -> WakeStatus {
        let stats = station.look(|waker, _| waker.stats());
        failures.extend(halted(Self::NAME, stats.halted.as_deref()));
        WakeStatus { policy: policies.remove(0), stats }
    }

    fn explain(station: &Self::Mechanism, _: &Config, cgroup: &Cgroup) -> Vec<Remark> {
        station.look(|waker, _| waker.explain(cgroup))
    }
}
