//! Limits in `status`, `top` and the metrics. The JSON's fields are a contract.

use std::collections::HashMap;

use crate::mechanism::{LimitsStats, MemberStats, Needs};
use serde::{Deserialize, Serialize};
use trimtab_policy::Span;

use trimtab_subsystem::report::{Pane, PolicyStatus, Report, counter_rates};
use trimtab_subsystem::samples::{Sample, Samples};
use trimtab_subsystem::text::{Table, size};

const IN_SUMMARY: usize = 40;
const IN_PANE: usize = 10;
/// Only so many of each app's oldest members have metrics of their own.
const IN_METRICS: usize = 256;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct LimitsStatus {
    #[serde(flatten)]
    pub policy: PolicyStatus,
    #[serde(flatten)]
    pub stats: LimitsStats,
    /// One for each of the apps.
    pub needs: Vec<Needs>,
}

fn cpus(amount: f64) -> String {
    format!("{amount:.2}")
}

fn sample_needs(samples: &mut Samples, whose: &str, labels: &[(&'static str, &str)], of: &Needs) {
    let cpu = of.cpu.map(|it| [it.demand, it.peak, it.needed]);
    let memory = of.memory.map(|it| [it.demand, it.peak, it.needed].map(|bytes| bytes as f64));
    for (unit, amounts) in [("cpus", cpu), ("bytes", memory)] {
        for (kind, amount) in
            ["demand", "peak", "needed"].into_iter().zip(amounts.into_iter().flatten())
        {
            let help =
                "What it would use with no limit, the most of that, and the budget that it needs.";
            let labels = [labels, &[("kind", kind)]].concat();
            samples.gauge(&format!("{whose}_demand_{unit}"), help, &labels, amount);
        }
    }
}

impl LimitsStatus {
    fn members(&self) -> impl Iterator<Item = (&str, &MemberStats)> {
        self.stats.apps.iter().flat_map(|app| app.members.iter().map(|member| (&*app.name, member)))
    }

    /// The members that use most CPU.
    fn table(&self, rows: usize) -> Table {
        let mut members: Vec<_> = self.members().collect();
        let hidden = members.len().saturating_sub(rows);
        if hidden > 0 {
            members.sort_by(|(_, a), (_, b)| b.cpu_used.total_cmp(&a.cpu_used));
        }
        let mut table = Table::new(&[
            "APP",
            "MEMBER",
            "CPU",
            "LIMIT",
            "PEAK",
            "THROTTLED",
            "MEMORY",
            "LIMIT",
            "PEAK",
            "KILLS",
        ]);
        let needs: HashMap<&str, &Needs> =
            self.needs.iter().flat_map(|app| &app.members).map(|it| (&*it.name, it)).collect();
        for (app, member) in members.into_iter().take(rows) {
            let needs = needs.get(&*member.cgroup);
            table.row([
                app.to_owned(),
                member.cgroup.clone(),
                member.cpu_limit.map_or("-".to_owned(), |_| cpus(member.cpu_used)),
                member.cpu_limit.map_or("-".to_owned(), cpus),
                needs.and_then(|it| it.cpu).map_or("-".to_owned(), |it| cpus(it.peak)),
                format!("{}/{}", member.throttled_periods, member.periods),
                size(member.memory_used),
                member.memory_limit.map_or("-".to_owned(), size),
                needs.and_then(|it| it.memory).map_or("-".to_owned(), |it| size(it.peak)),
                member.oom_kills.to_string(),
            ]);
        }
        if hidden > 0 {
            table.row(["", &format!("and {hidden} more")]);
        }
        table
    }
}

impl Report for LimitsStatus {
    fn summary(&self) -> String {
        let mut facts = self.policy.facts("limits");
        for (index, app) in self.stats.apps.iter().enumerate() {
            let share = |used: String, limit: String, budget: String, unit: &str| {
                format!("; {unit} {used} used and {limit} granted of {budget}")
            };
            let cpu =
                app.cpu.map(|cpu| share(cpus(cpu.used), cpus(cpu.limit), cpus(cpu.budget), "CPU"));
            let memory = app
                .memory
                .map(|all| share(size(all.used), size(all.limit), size(all.budget), "memory"));
            let line = format!(
                "members: {}{}{}",
                app.members.len(),
                cpu.unwrap_or_default(),
                memory.unwrap_or_default()
            );
            facts.row([format!("app {}", app.name), line]);
            for needs in self.needs.get(index).iter() {
                facts.row(["".to_owned(), format!("wants {}", needs.in_words())]);
            }
        }
        let notes = self.members().flat_map(|(_, member)| {
            member.notes.iter().map(|note| format!("{} {note}", member.cgroup))
        });
        for warning in self.stats.warnings.iter().cloned().chain(notes).take(IN_SUMMARY) {
            facts.row(["warning", &warning]);
        }
        format!("{facts}\n{}", self.table(IN_SUMMARY))
    }

    fn pane(&self, earlier: &Self, window: Span) -> Pane {
        let counts = |status: &Self| {
            status.stats.counters.each().into_iter().filter(|(name, ..)| *name != "refill_ns")
        };
        let footer = counter_rates(counts(self), counts(earlier), window);
        self.policy.pane("limits", self.table(IN_PANE), footer)
    }

    fn samples(&self) -> Vec<Sample> {
        let (mut samples, stats) = (Samples::of("limits"), &self.stats);
        self.policy.sample(&mut samples);
        samples.flag(
            "halted",
            "Whether nothing is limited, for want of a journal.",
            stats.halted.is_some(),
        );
        samples.flag(
            "cpu_enforced",
            "Whether the scheduler in charge enforces cpu.max.",
            stats.cpu_enforced,
        );
        samples.counters(stats.counters.each());
        samples.refusals("Decisions that were not carried out as they stood.", &stats.refused);
        for app in &stats.apps {
            let name = ("app", &*app.name);
            samples.gauge("members", "Cgroups that an app has.", &[name], app.members.len() as f64);
            let cpu = app.cpu.map(|cpu| [cpu.budget, cpu.limit, cpu.used]);
            let memory =
                app.memory.map(|all| [all.budget, all.limit, all.used].map(|amount| amount as f64));
            for (metric, amounts) in [("cpus", cpu), ("memory_bytes", memory)] {
                for (kind, amount) in
                    ["budget", "limit", "used"].into_iter().zip(amounts.into_iter().flatten())
                {
                    let help = "An app's budget, and the sums of its members' limits and use.";
                    samples.gauge(metric, help, &[name, ("kind", kind)], amount);
                }
            }
        }
        for app in &self.needs {
            sample_needs(&mut samples, "app", &[("app", &app.name)], app);
            for member in app.members.iter().take(IN_METRICS) {
                let labels = [("app", &*app.name), ("member", &*member.name)];
                sample_needs(&mut samples, "member", &labels, member);
            }
        }
        samples.into()
    }
}
