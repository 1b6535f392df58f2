//! Wake in `status`, `top` and the metrics. The JSON's fields are a contract.

use crate::mechanism::{QueueStats, WakeStats};
use serde::{Deserialize, Serialize};
use trimtab_machinery::Waits;
use trimtab_policy::Span;
use trimtab_policy::wake::Refusal;

use trimtab_subsystem::report::{Pane, PolicyStatus, Report, counter_rates};
use trimtab_subsystem::samples::{Sample, Samples};
use trimtab_subsystem::text::{Table, rough};

const SHOWN: usize = 10;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct WakeStatus {
    #[serde(flatten)]
    pub policy: PolicyStatus,
    #[serde(flatten)]
    pub stats: WakeStats,
}

fn share(part: u64, whole: u64) -> String {
    if whole == 0 { "-".to_owned() } else { format!("{:.0}%", 100.0 * part as f64 / whole as f64) }
}

fn latency(waits: &Waits, same_cpu: u64, wakeups: u64) -> String {
    match waits.quantile(0.5).zip(waits.quantile(0.99)) {
        Some((median, tail)) => format!(
            "p50 {}, p99 {}, {} on the same CPU",
            rough(median),
            rough(tail),
            share(same_cpu, wakeups)
        ),
        None => "no wake-ups".to_owned(),
    }
}

impl WakeStatus {
    /// What each queue has done since an earlier reading, with the wake-ups divided by `seconds`.
    fn table(&self, earlier: &[QueueStats], title: &str, seconds: f64) -> Table {
        let since = |queue: &QueueStats| {
            let totals = |queue: &QueueStats| [queue.wakeups, queue.same_cpu, queue.latency_ns];
            let before =
                earlier.iter().find(|other| other.name == queue.name).map_or([0; 3], totals);
            std::array::from_fn::<_, 3, _>(|at| totals(queue)[at].saturating_sub(before[at]))
        };
        let mut queues: Vec<_> =
            self.stats.queues.iter().map(|queue| (since(queue), queue)).collect();
        queues.sort_by_key(|([wakeups, ..], _)| std::cmp::Reverse(*wakeups));
        let mut table = Table::new(&["QUEUE", "THREAD", "IRQ", title, "SAME CPU", "MEAN LATENCY"]);
        for ([wakeups, same_cpu, latency_ns], queue) in queues.into_iter().take(SHOWN) {
            table.row([
                queue.name.clone(),
                if queue.pid == 0 { "kernel".to_owned() } else { queue.pid.to_string() },
                queue.irq.map_or("-".to_owned(), |irq| irq.0.to_string()),
                format!("{:.0}", wakeups as f64 / seconds),
                share(same_cpu, wakeups),
                latency_ns.checked_div(wakeups).map_or("-".to_owned(), |mean| rough(Span(mean))),
            ]);
        }
        table
    }
}

impl Report for WakeStatus {
    fn summary(&self) -> String {
        let (mut facts, stats) = (self.policy.facts("wake"), &self.stats);
        let modules = stats.modules.join(", ");
        facts.row([
            "modules",
            if modules.is_empty() { "none of RDMA's is loaded yet" } else { &modules },
        ]);
        let counters = &stats.counters;
        facts.row(["latency", &latency(&stats.latencies, counters.same_cpu, counters.wakeups)]);
        facts.row([
            "boosts",
            &format!("{}, and {} over budget", counters.boosted, counters.over_budget),
        ]);
        if !stats.poll_cpus.is_empty() {
            facts.row(["polling", &format!("CPUs {}", stats.poll_cpus)]);
        }
        for irq in &stats.irqs {
            let state = match (irq.obstacle, irq.cpu) {
                (Some(Refusal::Taken), _) => {
                    "left alone until a reload; someone else moves it".to_owned()
                }
                (Some(Refusal::Shared), _) => "left alone; a network device uses it too".to_owned(),
                (Some(_), _) => "the kernel does not let it move".to_owned(),
                (None, Some(cpu)) => format!("moved to CPU {cpu}"),
                (None, None) => "where it was".to_owned(),
            };
            facts.row([format!("irq {}", irq.irq), format!("{}: {state}", irq.name)]);
        }
        stats.warnings.iter().for_each(|warning| facts.row(["warning", warning]));
        facts.above(&self.table(&[], "WAKE-UPS", 1.0))
    }

    fn pane(&self, earlier: &Self, window: Span) -> Pane {
        let (stats, earlier) = (&self.stats, &earlier.stats);
        let (now, before) = (&stats.counters, &earlier.counters);
        let latency = latency(
            &stats.latencies.since(&earlier.latencies),
            now.same_cpu.saturating_sub(before.same_cpu),
            now.wakeups.saturating_sub(before.wakeups),
        );
        Pane {
            title: format!("wake: {}; {latency}", self.policy.headline()),
            table: self.table(&earlier.queues, "WAKE-UPS/S", window.0 as f64 / 1e9),
            footer: counter_rates(now.each(), before.each(), window),
        }
    }

    fn samples(&self) -> Vec<Sample> {
        let (mut samples, stats) = (Samples::of("wake"), &self.stats);
        self.policy.sample(&mut samples);
        samples.flag("boosting", "Whether the scheduler boosts woken threads.", stats.boosting);
        samples.flag(
            "halted",
            "Whether interrupts stay put, for want of a journal.",
            stats.halted.is_some(),
        );
        samples.counters(stats.counters.each());
        samples.refusals("Decisions that were not carried out.", &stats.refused);
        let help = "Time from a completion until its thread ran.";
        samples.waits("latency_seconds", help, &[], &stats.latencies, stats.latency_ns);
        samples.into()
    }
}
