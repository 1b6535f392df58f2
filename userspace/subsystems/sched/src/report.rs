//! Scheduling in `status`, `top` and the metrics. The JSON's fields are a contract.

use crate::attachment::Attachment;
use crate::config::Config;
use crate::mechanism::{ClassStats, Counters, EnclaveStats, Scheduler, Territory};
use serde::{Deserialize, Serialize};
use trimtab_machinery::probe;
use trimtab_machinery::topology::Topology;
use trimtab_policy::{CpuSet, Patterns, Span};
use trimtab_subsystem::{Mode, Section};

use trimtab_subsystem::report::{EngineKind, Pane, PolicyStatus, Report, counter_rates, settings};
use trimtab_subsystem::samples::{Sample, Samples};
use trimtab_subsystem::text::{Table, rough};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Attached,
    #[default]
    Detached,
    Observing,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct EnclaveStatus {
    pub name: String,
    pub cgroups: Patterns,
    pub policy: String,
    pub program: Option<String>,
    pub params: trimtab_policy::Table,
    pub engine: EngineKind,
    pub engines: u32,
    #[serde(flatten)]
    pub stats: EnclaveStats,
}

/// The scheduler's part of the status. docs/operating.md describes its fields.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
#[allow(missing_docs)]
pub struct SchedStatus {
    pub state: State,
    /// What the kernel says is attached, whoever's it is.
    pub kernel_scheduler: Option<String>,
    pub attachments: u64,
    pub ejections: u64,
    pub last_exit: Option<String>,
    /// The top level, but with the transactions of the whole host.
    #[serde(flatten)]
    pub top: EnclaveStatus,
    #[serde(flatten)]
    pub counters: Counters,
    pub enclaves: Vec<EnclaveStatus>,
    pub warnings: Vec<String>,
}

impl EnclaveStatus {
    /// The enclave counts as fallen back if any of its engines has.
    fn add_engine(&mut self, engine: EngineKind, stats: EnclaveStats) {
        if engine == EngineKind::Fallback {
            self.engine = engine;
        }
        self.engines += 1;
        self.stats.add(stats);
    }

    fn headline(&self) -> String {
        let fallback = match (self.engine, &self.stats.last_fallback) {
            (EngineKind::Fallback, Some(cause)) => {
                format!(", replaced by the built-in plan: {cause}")
            }
            (EngineKind::Fallback, None) => ", not running".to_owned(),
            (EngineKind::Remote, _) => ", on the agent".to_owned(),
            (EngineKind::Local, _) => String::new(),
        };
        let program = self.program.as_ref().map_or(String::new(), |path| format!(" ({path})"));
        let split =
            if self.engines > 1 { format!(", in {} engines", self.engines) } else { String::new() };
        format!("{}{program} on CPUs [{}]{split}{fallback}", self.policy, self.stats.cpus)
    }
}

impl SchedStatus {
    pub(crate) fn read(
        attachment: &Attachment,
        config: &Config,
        policies: Vec<PolicyStatus>,
        failures: &mut Vec<String>,
    ) -> Self {
        let nothing = || Topology { cpus: Vec::new(), possible: CpuSet::default() };
        let parts = config.division().parts(&attachment.topology().unwrap_or_else(|_| nothing()));
        let mut enclaves: Vec<EnclaveStatus> = Vec::new();
        for (seat, (((name, _), part), policy)) in
            config.choices().into_iter().zip(parts).zip(policies).enumerate()
        {
            let PolicyStatus { policy, program, params, engine, .. } = policy;
            let Territory { cpus, cgroups } = part.territory;
            let planned =
                || attachment.seated.get(&seat).map(|(_, plan)| EnclaveStats::of_plan(cpus, plan));
            let stats = attachment.enclave(seat).map(|enclave| enclave.stats()).or_else(planned);
            let (name, stats, engines) = (name.to_owned(), stats.unwrap_or_default(), 1);
            match enclaves.get_mut(part.head) {
                Some(first) => first.add_engine(engine, stats),
                None => enclaves.push(EnclaveStatus {
                    name,
                    cgroups,
                    policy,
                    program,
                    params,
                    engine,
                    engines,
                    stats,
                }),
            }
        }
        let mut top = enclaves.remove(0);
        enclaves.iter().for_each(|enclave| top.stats.transactions.add(&enclave.stats.transactions));

        let (scheduler, history) = (attachment.scheduler.as_ref(), attachment.history.borrow());
        let state = match attachment.mode {
            Mode::Observe => State::Observing,
            _ if scheduler.is_some_and(|it| it.exit().is_none()) && probe::sched_ext_enabled() => {
                State::Attached
            }
            _ => State::Detached,
        };
        if state == State::Detached {
            let cause = history.last_exit.as_deref().unwrap_or("the kernel is taking it off");
            failures.push(format!("the scheduler is not attached: {cause}"));
        }
        Self {
            state,
            kernel_scheduler: probe::attached_scheduler(),
            attachments: history.attachments,
            ejections: history.ejections,
            last_exit: history.last_exit.clone(),
            top,
            counters: scheduler.map(Scheduler::counters).unwrap_or_default(),
            enclaves,
            warnings: scheduler.map(Scheduler::warnings).unwrap_or_default(),
        }
    }

    fn parts(&self) -> impl Iterator<Item = &EnclaveStatus> {
        [&self.top].into_iter().chain(&self.enclaves)
    }

    fn state_line(&self) -> String {
        let holder = self.kernel_scheduler.as_deref().unwrap_or("the kernel's scheduler");
        match self.state {
            State::Attached => format!("attached as {holder}"),
            State::Observing => format!("observing; {holder} is in charge"),
            State::Detached => format!("detached; {holder} is in charge"),
        }
    }

    /// A row to each class. With an earlier reading, the figures are those since then.
    fn classes(&self, earlier: Option<(&Self, Span)>) -> Table {
        let titles =
            if earlier.is_some() { ["DISPATCHES/S", "CPU%"] } else { ["DISPATCHES", "CPU TIME"] };
        let mut table = Table::new(&[
            "ENCLAVE", "CLASS", "CPUS", titles[0], titles[1], "WAIT P50", "P99", "P99.9",
        ]);
        let nothing = ClassStats::default();
        for part in self.parts() {
            let before = earlier
                .and_then(|(earlier, _)| earlier.parts().find(|other| other.name == part.name));
            for (index, class) in part.stats.classes.iter().enumerate() {
                let before = before
                    .and_then(|part| part.stats.classes.get(index))
                    .filter(|it| it.name == class.name && it.dispatches <= class.dispatches)
                    .unwrap_or(&nothing);
                let (dispatches, ran) = (
                    class.dispatches.saturating_sub(before.dispatches),
                    class.run_ns.saturating_sub(before.run_ns),
                );
                let amounts = match earlier {
                    Some((_, window)) => [
                        format!("{:.0}", dispatches as f64 * 1e9 / window.0 as f64),
                        format!("{:.1}", ran as f64 * 100.0 / window.0 as f64),
                    ],
                    None => [dispatches.to_string(), rough(Span(ran))],
                };
                let waits = class.waits.since(&before.waits);
                let waits = [0.5, 0.99, 0.999]
                    .map(|share| waits.quantile(share).map_or("-".to_owned(), rough));
                table.row(
                    [part.name.clone(), class.name.clone(), class.cpus.to_string()]
                        .into_iter()
                        .chain(amounts)
                        .chain(waits),
                );
            }
        }
        table
    }
}

impl Report for SchedStatus {
    fn summary(&self) -> String {
        let mut facts = Table::default();
        facts.row(["sched", &self.state_line()]);
        facts.row(["policy", &self.top.headline()]);
        facts.fact("parameters", &settings(&self.top.params));
        for enclave in &self.enclaves {
            facts.row([format!("enclave {}", enclave.name), enclave.headline()]);
            facts.fact("parameters", &settings(&enclave.params));
        }
        let (counters, transactions) = (&self.counters, &self.top.stats.transactions);
        let by = format!(
            "{} by plan, {} by transaction, {} by fallback, {} rescued",
            counters.plan_dispatches,
            transactions.committed,
            counters.fallback_dispatches,
            counters.rescues
        );
        facts.row(["dispatches", &by]);
        let refused: Vec<String> = transactions
            .refused
            .iter()
            .filter(|(_, count)| **count > 0)
            .map(|(why, count)| format!("{count} {why}"))
            .collect();
        if !refused.is_empty() {
            facts.row(["refused", &refused.join(", ")]);
        }
        if let Some(exit) = &self.last_exit {
            facts.row(["last detached", exit]);
        }
        self.warnings.iter().for_each(|warning| facts.row(["warning", warning]));
        format!("{facts}\n{}", self.classes(None))
    }

    fn pane(&self, earlier: &Self, window: Span) -> Pane {
        let title = format!("sched: {}, {}", self.top.headline(), self.state_line());
        let with_commits = |status: &Self| {
            status.counters.each().into_iter().chain([(
                "transactions",
                "",
                status.top.stats.transactions.committed,
            )])
        };
        let footer = counter_rates(with_commits(self), with_commits(earlier), window);
        Pane { title, table: self.classes(Some((earlier, window))), footer }
    }

    fn samples(&self) -> Vec<Sample> {
        let mut samples = Samples::of("sched");
        samples.flag(
            "detached",
            "Whether the scheduler should be attached and is not.",
            self.state == State::Detached,
        );
        samples.counters([(
            "ejections",
            "Times that the kernel ejected the scheduler.",
            self.ejections,
        )]);
        samples.counters(self.counters.each());
        let transactions = &self.top.stats.transactions;
        for (outcome, count) in transactions
            .refused
            .iter()
            .map(|(why, count)| (why.as_str(), *count))
            .chain([("committed", transactions.committed)])
        {
            samples.counter(
                "transactions",
                "Transactions by outcome.",
                &[("outcome", outcome)],
                count as f64,
            );
        }
        for part in self.parts() {
            let enclave = ("enclave", part.name.as_str());
            let fallback = self.state == State::Attached && part.engine == EngineKind::Fallback;
            samples.gauge(
                "policy",
                "The policy of each enclave.",
                &[enclave, ("policy", &part.policy)],
                1.0,
            );
            samples.gauge(
                "fallback_active",
                "Whether the built-in plan runs in the policy's place.",
                &[enclave],
                u8::from(fallback).into(),
            );
            samples.counter(
                "fallbacks",
                "Times that the built-in plan took over.",
                &[enclave],
                part.stats.fallbacks as f64,
            );
            for class in &part.stats.classes {
                let labels = [enclave, ("class", class.name.as_str())];
                samples.counter(
                    "run_seconds",
                    "CPU time by class.",
                    &labels,
                    class.run_ns as f64 / 1e9,
                );
                let help = "Time from runnable to running, by class.";
                samples.waits("wait_seconds", help, &labels, &class.waits, class.wait_ns);
            }
        }
        samples.into()
    }
}
