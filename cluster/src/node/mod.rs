//! The node's side: renews its lease, hands its shares to the daemon, and reports what it needs.

mod cgroups;
mod daemon;
mod demand;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::pin::pin;
use std::time::Duration;

use anyhow::Result;
use futures_util::StreamExt;
use kube::api::{Api, Patch, PatchParams};
use kube::runtime::watcher::{self, Event};
use kube::{Client, ResourceExt};
use serde_json::json;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

pub use daemon::Daemon;
use demand::{Demand, is_urgent};

use crate::api::{BudgetLease, BudgetLeaseSpec, BudgetLeaseStatus, Each, Share};
use crate::promptly;
use crate::watches::{follow, jittered};

const TICK: Duration = Duration::from_millis(250);
/// The first pause after a renewal has failed.
const RETRY: Duration = Duration::from_secs(1);

/// Has Trimtab's daemon on this node enforce the node's shares
#[derive(clap::Args)]
pub struct Args {
    /// This node's name in Kubernetes
    #[arg(long, env = "NODE_NAME")]
    pub name: String,
    /// The daemon's control socket. Its config needs a [limits] section
    #[arg(long, default_value = "/run/trimtab/control.sock")]
    pub socket: PathBuf,
    /// The host's cgroup tree
    #[arg(long, default_value = "/sys/fs/cgroup")]
    pub cgroups: PathBuf,
}

/// What one budget's pods on a node use.
#[derive(Debug, Clone, Copy, Default)]
pub struct Usage {
    /// In thousandths of a CPU, since it was last measured.
    pub cpu: u64,
    /// All of their memory.
    pub memory: u64,
    /// Without cache that has been used only once.
    pub working_set: u64,
    /// Without any cache.
    pub pinned: u64,
    /// The sums of their limits.
    pub limits: Each<u64>,
}

/// The machine under a node.
pub trait Host {
    /// Puts shares in force, to fall to their floors at `until`. Returns any lesser problem.
    fn enforce(
        &mut self,
        spec: &BudgetLeaseSpec,
        until: Instant,
    ) -> impl Future<Output = Result<Option<String>>>;
    /// Looks at one budget's pods.
    fn measure(&mut self, name: &str, share: &Share) -> Usage;
}

struct State {
    /// `None` until the API server has answered, since the daemon may have shares from before a restart.
    lease: Option<Option<BudgetLease>>,
    until: Instant,
    status: BudgetLeaseStatus,
    told: BudgetLeaseStatus,
}

struct Node<'a> {
    api: Api<BudgetLease>,
    name: &'a str,
    state: RefCell<State>,
    /// There is a new spec to put in force.
    changed: Notify,
    /// There is something to report.
    urgent: Notify,
}

impl Node<'_> {
    /// The watch and the answers to renewals race, so only a later spec is taken.
    fn hear(&self, lease: Option<BudgetLease>) {
        let mut state = self.state.borrow_mut();
        let known = state.lease.as_ref().and_then(Option::as_ref);
        let same_object = known.zip(lease.as_ref()).filter(|(known, new)| known.uid() == new.uid());
        match same_object {
            Some((known, new)) if known.metadata.generation >= new.metadata.generation => return,
            Some(_) => {}
            None => (state.until, state.status) = (Instant::now(), BudgetLeaseStatus::default()),
        }
        state.lease = Some(lease);
        self.changed.notify_one();
    }

    async fn watch(&self) {
        let config = watcher::Config::default().fields(&format!("metadata.name={}", self.name));
        let (mut events, mut listed) = (pin!(follow(self.api.clone(), config)), None);
        while let Some(event) = events.next().await {
            match event {
                Event::Init => listed = None,
                Event::InitApply(lease) => listed = Some(lease),
                Event::InitDone => self.hear(listed.take()),
                Event::Apply(lease) => self.hear(Some(lease)),
                Event::Delete(_) => self.hear(None),
            }
        }
    }

    /// This never waits for the API server, so the daemon is looked after while that is away.
    async fn tend(&self, host: &mut impl Host) {
        let (mut demands, mut measured_at) = (BTreeMap::<String, Demand>::new(), Instant::now());
        loop {
            let _ = timeout(TICK, self.changed.notified()).await;
            let (lease, until) = (self.state.borrow().lease.clone(), self.state.borrow().until);
            let Some(lease) = lease else { continue };
            let (generation, spec) =
                lease.map(|it| (it.metadata.generation.unwrap_or(0), it.spec)).unwrap_or_default();
            let enforced = host.enforce(&spec, until).await;

            let state = &mut *self.state.borrow_mut();
            let problem =
                enforced.as_ref().map_or_else(|error| Some(format!("{error:#}")), Clone::clone);
            if std::mem::replace(&mut state.status.problem, problem.clone()) != problem {
                problem.iter().for_each(|problem| tracing::warn!("{problem}"));
            }
            let is_new = enforced.is_ok()
                && std::mem::replace(&mut state.status.observed_generation, generation)
                    != generation;
            if is_new || measured_at.elapsed() >= TICK / 2 {
                measured_at = Instant::now();
                demands.retain(|name, _| spec.shares.contains_key(name));
                let report = |(name, share): (&String, &Share)| {
                    (
                        name.clone(),
                        demands
                            .entry(name.clone())
                            .or_default()
                            .report(share, host.measure(name, share)),
                    )
                };
                state.status.reports = spec.shares.iter().map(report).collect();
            }
            let (new, told) = (&state.status, &state.told);
            let has_moved = |(name, share): (&String, &Share)| {
                new.reports
                    .get(name)
                    .zip(told.reports.get(name))
                    .is_some_and(|(new, told)| is_urgent(share, new, told))
            };
            if is_new || new.problem != told.problem || spec.shares.iter().any(has_moved) {
                self.urgent.notify_one();
            }
        }
    }

    async fn renew(&self) {
        let (mut pause, mut retry) = (TICK, RETRY);
        loop {
            let _ = timeout(pause, self.urgent.notified()).await;
            let Some(Some(lease)) = self.state.borrow().lease.clone() else {
                pause = TICK;
                continue;
            };
            let (began, mut status) = (Instant::now(), self.state.borrow().status.clone());
            status.renewal = lease
                .status
                .as_ref()
                .map_or(0, |it| it.renewal)
                .max(self.state.borrow().told.renewal)
                + 1;
            self.state.borrow_mut().told = status.clone();
            // A merge would keep what has gone, unless it is named with a null.
            let mut patch = json!({ "status": status });
            for gone in lease
                .status
                .iter()
                .flat_map(|it| it.reports.keys())
                .filter(|it| !status.reports.contains_key(*it))
            {
                patch["status"]["reports"][gone] = json!(null);
            }
            match promptly(self.api.patch_status(
                self.name,
                &PatchParams::default(),
                &Patch::Merge(patch),
            ))
            .await
            {
                Ok(lease) => {
                    let duration = Duration::from_secs(lease.spec.duration_seconds.into());
                    // The answer has any revocation, which is taken before the time is.
                    self.hear(Some(lease.clone()));
                    let mut state = self.state.borrow_mut();
                    if let Some(Some(known)) = &mut state.lease {
                        known.status = lease.status;
                    }
                    (state.until, pause, retry) = (began + duration, duration / 3, RETRY);
                }
                Err(error) => {
                    tracing::warn!("cannot renew the lease: {error:#}");
                    if matches!(error.downcast_ref(), Some(kube::Error::Api(it)) if it.code == 404)
                    {
                        self.hear(None);
                    }
                    // Or else a server that is overloaded gets more requests than one that is not.
                    sleep(jittered(retry)).await;
                    let usual = Duration::from_secs(lease.spec.duration_seconds.into()) / 3;
                    (pause, retry) = (Duration::ZERO, (retry * 2).min(usual).max(RETRY));
                }
            }
        }
    }
}

/// Serves one node until `stop` is ready, and then gives its pods their own limits back.
pub async fn run(
    client: Client,
    name: &str,
    host: &mut impl Host,
    stop: impl Future<Output = ()>,
) -> Result<()> {
    let (status, told) = Default::default();
    let state = State { lease: None, until: Instant::now(), status, told }.into();
    let node =
        Node { api: Api::all(client), name, state, changed: Notify::new(), urgent: Notify::new() };
    tokio::select! {
        () = node.watch() => {}
        () = node.tend(host) => {}
        () = node.renew() => {}
        () = stop => {}
    }
    // The daemon may be stopping too, and then does this by itself.
    if let Err(error) = host.enforce(&BudgetLeaseSpec::default(), Instant::now()).await {
        tracing::warn!("{error:#}");
    }
    Ok(())
}
