//! The shape subsystem: flows share a disk or an interface.

trimtab_machinery::abi!();
mod config;
pub mod mechanism;
mod profile;
mod report;

use std::path::Path;

use anyhow::Result;
use trimtab_machinery::Remark;
use trimtab_machinery::cgroups::Cgroup;
use trimtab_machinery::probe::{self, Check};
use trimtab_machinery::station::Station;
use trimtab_policy::shape::Class;
use trimtab_policy::{Pattern, Span};
use trimtab_subsystem::NoRequest;
use trimtab_subsystem::config::Mistake;
use trimtab_subsystem::report::{PolicyStatus, halted};
use trimtab_subsystem::{Home, Mode, Policies};

use config::{Config, Written};
use mechanism::{Promise, Shaper};
use report::ShapeStatus;

fn io_controller() -> probe::Verdict {
    probe::controller(
        "io",
        "so disks cannot be shaped; unmount the v1 blkio controller, or boot without cgroup_disable=io",
    )
}

/// Its home.
#[derive(Default)]
pub struct Shaping;

impl Home for Shaping {
    type Subsystem = trimtab_policy::shape::Shape;
    type Written = Written;
    type Config = Config;
    type Mechanism = Station<Shaper>;
    type Status = ShapeStatus;
    type Command = profile::Command;
    type Request = NoRequest;

    const SUMMARY: &str = "Rates on disks, interfaces and accelerators";
    const POLICIES: Policies<Self> = trimtab_policies::SHAPE;
    const CHECKS: &[Check] = &[
        probe::ROOT,
        probe::BTF,
        probe::CGROUPS,
        Check::new("io controller", io_controller).optional(),
    ];

    fn check(written: Written, folder: &Path, policies: Policies<Self>) -> Result<Config, Mistake> {
        written.check(folder, policies)
    }

    fn patterns(config: &Config, _: Policies<Self>) -> Result<Vec<(String, Pattern)>> {
        Ok(config
            .flows
            .iter()
            .map(|it| (format!("flow {}", it.flow.name), it.flow.cgroup.clone()))
            .collect())
    }

    fn harms(station: &Self::Mechanism, next: &Config) -> Vec<String> {
        let mut warnings = Vec::new();
        for resource in station.look(|shaper, _| shaper.stats()).resources {
            for mut stats in resource.flows {
                let flow = next
                    .flows
                    .iter()
                    .map(|it| &it.flow)
                    .find(|it| it.name == stats.name && it.class != Class::Guaranteed);
                let before = (stats.promised_iops, stats.promised_rate);
                let over;
                (stats.promised_iops, stats.promised_rate, over) =
                    match flow.and_then(|it| it.promise) {
                        Some(Promise::Iops(iops)) => {
                            (Some(iops), None, stats.achieved_iops / iops as f64)
                        }
                        Some(Promise::Rate(rate)) => {
                            (None, Some(rate.0), stats.achieved_rate / rate.0 as f64)
                        }
                        None => continue,
                    };
                if over > 1.05 && before != (stats.promised_iops, stats.promised_rate) {
                    let [has, gets] = stats.against_promise(resource.is_interface);
                    warnings.push(format!(
                        "the rate of the flow {} is {gets}, below the {has} in use",
                        stats.name
                    ));
                }
            }
        }
        warnings
    }

    fn delay(station: &Self::Mechanism, cgroups: &[Cgroup]) -> Span {
        station.look(|shaper, _| shaper.delay(cgroups))
    }

    fn require(config: &Config, _: Mode, _: bool) -> Result<()> {
        probe::require(Self::NAME, Self::CHECKS)?;
        Ok(config.admit()?.keys().try_for_each(|place| place.check())?)
    }

    fn open(&mut self, mode: Mode) -> Result<Self::Mechanism> {
        Ok(Station::dormant(Shaper::open(mode == Mode::Observe)?)?)
    }

    fn configure(station: &mut Self::Mechanism, config: &Config) -> Result<()> {
        let (admitted, terms) = (config.admit()?, config.terms());
        // The policy hears of flows as they come and go, and keeps what it knows of the rest.
        Ok(station.change(|shaper| shaper.configure_with(admitted, &terms).map(|()| false))?)
    }

    fn status(
        station: &Self::Mechanism,
        _: &Config,
        mut policies: Vec<PolicyStatus>,
        failures: &mut Vec<String>,
    ) -> ShapeStatus {
        let stats = station.look(|shaper, _| shaper.stats());
        failures.extend(halted(Self::NAME, stats.halted.as_deref()));
        let flows = stats.resources.iter().flat_map(|it| &it.flows);
        let escaping = flows.filter(|it| it.escapes && !policies[0].observing);
        failures
            .extend(escaping.map(|it| format!("the flow {} is {}", it.name, it.notes.concat())));
        ShapeStatus { policy: policies.remove(0), stats }
    }

    fn explain(station: &Self::Mechanism, _: &Config, cgroup: &Cgroup) -> Vec<Remark> {
        station.look(|shaper, _| shaper.explain(cgroup))
    }

    fn run(profile::Command::Profile(args): profile::Command, json: bool) -> Result<()> {
        profile::run(&args, json)
    }
}
