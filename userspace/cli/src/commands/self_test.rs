//! `trimtab doctor --self-test`: a report to attach to a bug. It has no name, address or serial number
//! of the host's, and so leaves out the suffix of the kernel's release.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail, ensure};
use serde::Serialize;
use serde_json::json;
use trimtab_daemon::{Catalogue, Status, Visitor, doctor};
use trimtab_machinery::bpf::{self, ProgramCost};
use trimtab_machinery::topology::{self, Topology};
use trimtab_machinery::{cpufreq, probe};
use trimtab_policy::CpuSet;
use trimtab_policy::sched::Cpu;
use trimtab_subsystem::control::{self, Request};
use trimtab_subsystem::text::{Table, plain, report};
use trimtab_subsystem::{Home, Policies};

use super::{contest, exercises};

const ROUNDS: u32 = 5;

#[derive(Serialize)]
struct Host {
    linux: String,
    architecture: &'static str,
    cpus: usize,
    cores: usize,
    caches: u32,
    nodes: usize,
    /// How many CPUs have each.
    capacities: BTreeMap<u32, u32>,
    nohz_full: CpuSet,
    governors: BTreeSet<String>,
    frequency_drivers: BTreeSet<String>,
    /// The names of the checks that it fails.
    lacks: Vec<&'static str>,
}

impl Host {
    fn read() -> Result<Self> {
        let (topology, mut capacities) = (Topology::read()?, BTreeMap::new());
        for capacity in topology.cpus.iter().filter_map(|cpu| cpu.capacity) {
            *capacities.entry(capacity).or_default() += 1;
        }
        let count =
            |key: fn(&Cpu) -> u32| topology.cpus.iter().map(key).collect::<BTreeSet<_>>().len();
        let lacking = doctor::examine().into_iter().filter(|finding| !finding.ok);
        let is_number = |c: &char| c.is_ascii_digit() || *c == '.';
        Ok(Self {
            linux: probe::kernel_release().chars().take_while(is_number).collect(),
            architecture: std::env::consts::ARCH,
            cpus: topology.cpus.len(),
            cores: count(|cpu| cpu.core.0),
            caches: topology.domains(),
            nodes: count(|cpu| cpu.node),
            capacities,
            nohz_full: topology::nohz_full(),
            governors: cpufreq::governors(),
            frequency_drivers: cpufreq::drivers(),
            lacks: lacking.map(|finding| finding.name).collect(),
        })
    }

    fn table(&self) -> Table {
        fn list<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
            let words: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
            if words.is_empty() { "none".to_owned() } else { words.join(", ") }
        }
        let Self { cpus, cores, caches, nodes, .. } = self;
        let mut table = Table::default();
        table.row(["trimtab", env!("CARGO_PKG_VERSION")]);
        table.row(["linux", &format!("{} on {}", self.linux, self.architecture)]);
        table.row([
            "topology",
            &format!("CPUs: {cpus}, cores: {cores}, caches: {caches}, nodes: {nodes}"),
        ]);
        let capacities =
            self.capacities.iter().map(|(capacity, count)| format!("{count} of {capacity}"));
        table.row(["capacities", &list(capacities)]);
        table.row(["nohz_full", &list((!self.nohz_full.is_empty()).then_some(self.nohz_full))]);
        table.row(["governor", &list(&self.governors)]);
        table.row(["frequency driver", &list(&self.frequency_drivers)]);
        table.row(["lacks", &list(&self.lacks)]);
        table
    }
}

#[derive(Serialize)]
struct Loaded {
    subsystem: &'static str,
    programs: Vec<ProgramCost>,
    error: Option<String>,
}

/// The suffix of a release may have the name of the host or of its owner.
fn anonymous(error: &anyhow::Error) -> String {
    plain(&format!("{error:#}").replace(&format!(" {}", probe::kernel_release()), ""))
}

struct Loader(Vec<Loaded>);

impl Visitor for Loader {
    fn visit<H: Home>(&mut self, _: Policies<H>) {
        let loaded = doctor::require(H::NAME).map_err(Into::into).and_then(|()| H::load_programs());
        let (programs, error) = (bpf::held_programs(), loaded.as_ref().err().map(anonymous));
        self.0.push(Loaded { subsystem: H::NAME, programs, error });
    }
}

fn programs_table(all: &[Loaded]) -> Table {
    let mut table = Table::new(&["SUBSYSTEM", "PROGRAM", "INSTRUCTIONS", "VERIFIED"]);
    for Loaded { subsystem, programs, .. } in all {
        for ProgramCost { name, instructions, verified, .. } in programs {
            table.row([*subsystem, name, &instructions.to_string(), &verified.to_string()]);
        }
    }
    table
}

pub fn run(json: bool, catalogue: Catalogue) -> Result<()> {
    probe::require("the self-test", &[probe::ROOT])?;
    ensure!(
        control::ask::<Status>(&Request::Status).is_err_and(|it| it.is::<control::NotRunning>()),
        "the Trimtab daemon is running, and the self-test needs the host to itself; stop it first"
    );
    if let Some(name) = probe::attached_scheduler() {
        bail!("the sched_ext scheduler {name:?} is running; stop it first");
    }
    eprintln!(
        "For about a minute this changes the scheduler of the whole host and keeps every CPU busy. Ctrl-C puts it back."
    );
    let (host, loaded) = (Host::read()?, catalogue.each(Loader(Vec::new())).0);
    let comparison =
        contest::run(&["fair".to_owned()], ROUNDS, &exercises::TITLES, exercises::measure);
    let (results, text) = match &comparison {
        Ok((results, text)) => (results.clone(), text.clone()),
        Err(error) => {
            (json!({ "error": anonymous(error) }), format!("no comparison: {}", anonymous(error)))
        }
    };
    let version = env!("CARGO_PKG_VERSION");
    let value =
        json!({ "version": version, "host": host, "subsystems": loaded, "comparison": results });
    report(json, &value, || {
        let failure =
            |it: &Loaded| Some(format!("{} does not load: {}\n", it.subsystem, it.error.as_ref()?));
        let failures: String = loaded.iter().filter_map(failure).collect();
        format!("{}\n{}{failures}\n{text}", host.table(), programs_table(&loaded))
    })?;
    ensure!(comparison.is_ok(), "the scheduler failed its self-test");
    Ok(())
}
