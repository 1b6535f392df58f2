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
use trimtab_policy::{Pattern, Patterns};
use trimtab_subsystem::config::Mistake;
use trimtab_subsystem::report::{PolicyStatus, halted};
use trimtab_subsystem::{Home, Mode, NoRequest, Policies, Section};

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

    fn patterns(config: &Config, _: Policies<Self>) -> Result<Vec<(String, Pattern)>> {
        let params = &config.choice().params;
        let each = ["cgroups", "handoff"].into_iter().flat_map(|key| {
            let list = params.get(key).and_then(|value| value.clone().try_into::<Patterns>().ok());
            list.unwrap_or_default()
                .0
                .into_iter()
                .map(move |pattern| (format!("wake {key}"), pattern))
        });
        Ok(each.collect())
    }

    fn other_matches(config: &Config) -> Vec<(String, String, Vec<String>)> {
        config
            .irqs
            .iter()
            .map(|it| ("wake irqs".to_owned(), it.clone(), mechanism::interrupts_named(it)))
            .collect()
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
