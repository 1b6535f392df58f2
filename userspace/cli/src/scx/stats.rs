//! Statistics over scx_stats, which `--stats`, `--monitor` and tools such as scxtop read.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use scx_stats::prelude::*;
use scx_stats_derive::Stats;
use serde::{Deserialize, Serialize};

use trimtab_daemon::Status;
use trimtab_subsystem::text;
use trimtab_subsystem_sched::{SchedStatus, Scheduling};

type Source = Arc<dyn Fn() -> Result<Status> + Send + Sync>;

/// Counts are since the same client's last reading.
#[derive(Clone, Debug, Default, Serialize, Deserialize, Stats)]
#[stat(top)]
struct Metrics {
    #[stat(desc = "The top-level policy")]
    policy: String,
    #[stat(desc = "Dispatches by the policy's plan")]
    plan_dispatches: u64,
    #[stat(desc = "Dispatches by the policy's transactions")]
    transactions: u64,
    #[stat(desc = "Transactions that were refused")]
    refused: u64,
    #[stat(desc = "Dispatches by the built-in plan, in the policy's place")]
    fallback_dispatches: u64,
    #[stat(desc = "Times that a runnable task lost its CPU")]
    preemptions: u64,
    #[stat(desc = "Times that a task was held for its cgroup's cpu.max")]
    throttled: u64,
}

impl Metrics {
    fn between(earlier: &Status, later: &Status) -> Self {
        let [before, now] =
            [earlier, later].map(|it| it.of::<Scheduling>().cloned().unwrap_or_default());
        let grown = |count: fn(&SchedStatus) -> u64| count(&now).saturating_sub(count(&before));
        Self {
            policy: now.top.policy.clone(),
            plan_dispatches: grown(|sched| sched.counters.plan_dispatches),
            transactions: grown(|sched| sched.top.stats.transactions.committed),
            refused: grown(|sched| sched.top.stats.transactions.refused.values().sum()),
            fallback_dispatches: grown(|sched| sched.counters.fallback_dispatches),
            preemptions: grown(|sched| sched.counters.preemptions),
            throttled: grown(|sched| sched.counters.throttled),
        }
    }

    fn print(&self) -> Result<()> {
        let Self {
            policy,
            plan_dispatches,
            transactions,
            refused,
            fallback_dispatches,
            preemptions,
            throttled,
        } = self;
        text::print(&text::plain(&format!(
            "[scx_trimtab] {policy} | plan: {plan_dispatches} txn: {transactions} refused: {refused} fallback: {fallback_dispatches} | preempted: {preemptions} throttled: {throttled}"
        )))
    }
}

/// Each call gives the counts since the one before.
fn reader(source: Source) -> Result<impl FnMut() -> Result<Metrics>> {
    let mut earlier = source()?;
    Ok(move || {
        let later = source()?;
        Ok(Metrics::between(&std::mem::replace(&mut earlier, later), &earlier))
    })
}

pub fn describe() -> Result<()> {
    StatsServerData::<(), ()>::new()
        .add_meta(Metrics::meta())
        .describe_meta(&mut std::io::stdout(), None)
}

/// Serves until the result is dropped, and with an interval also prints.
pub fn serve(source: Source, print_every: Option<Duration>) -> Option<StatsServer<(), ()>> {
    if let Some(interval) = print_every {
        let source = Arc::clone(&source);
        std::thread::spawn(move || -> Result<()> {
            let mut read = reader(source)?;
            loop {
                std::thread::sleep(interval);
                read()?.print()?;
            }
        });
    }
    let open: Box<dyn StatsOpener<(), ()>> = Box::new(move |_| {
        let mut read = reader(Arc::clone(&source))?;
        Ok(Box::new(move |_, _| read()?.to_json()))
    });
    let data = StatsServerData::new()
        .add_meta(Metrics::meta())
        .add_ops("top", StatsOps { open, close: None });
    StatsServer::new(data)
        .launch()
        .inspect_err(|error| tracing::warn!("cannot serve statistics: {error:#}"))
        .ok()
}

/// Prints for ever, waiting for a scheduler whenever there is none.
pub fn monitor(interval: Duration) -> Result<()> {
    loop {
        match StatsClient::new().connect(None) {
            Ok(mut client) => {
                while let Ok(metrics) = client.request::<Metrics>("stats", Vec::new()) {
                    metrics.print()?;
                    std::thread::sleep(interval);
                }
            }
            Err(error)
                if error
                    .downcast_ref::<std::io::Error>()
                    .is_some_and(|io| io.kind() == std::io::ErrorKind::PermissionDenied) =>
            {
                return Err(error.context("cannot read the statistics; run it with sudo"));
            }
            Err(_) => {}
        }
        tracing::info!("waiting for scx_trimtab");
        std::thread::sleep(Duration::from_secs(1));
    }
}
