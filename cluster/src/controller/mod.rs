//! The controller: one leader moves each budget's shares between nodes.

mod divide;
mod election;
mod plan;
mod pods;
mod roster;
mod status;
mod view;

use std::collections::{BTreeMap, BTreeSet};
use std::pin::pin;
use std::time::Duration;

use anyhow::Result;
use futures_util::{StreamExt, stream};
use kube::api::{Api, DeleteParams, PostParams, Preconditions};
use kube::runtime::watcher::{self, Event};
use kube::{Client, ResourceExt};
use tokio::time::{Instant, MissedTickBehavior, interval};

use election::Election;
use roster::Roster;
use view::View;

use crate::api::{Budget, BudgetLease, BudgetLeaseSpec};
use crate::promptly;
use crate::watches::{follow, follow_each};

const ROUND: Duration = Duration::from_millis(200);
const STATUS_PAUSE: Duration = Duration::from_secs(2);
const WRITES_AT_ONCE: usize = 16;

/// Moves each budget's shares between nodes
#[derive(clap::Args)]
pub struct Args {
    /// Where the leader's lease is kept
    #[arg(long, env = "POD_NAMESPACE", default_value = "trimtab-system")]
    pub namespace: String,
    /// How long the leader's and the nodes' leases last
    #[arg(long, default_value_t = 15, value_parser = clap::value_parser!(u32).range(3..=3600))]
    pub lease_seconds: u32,
    /// Only pods in these namespaces may choose the latency class [default: any]
    #[arg(long, value_delimiter = ',')]
    pub latency_namespaces: Option<Vec<String>>,
}

enum Write {
    Create(BudgetLease),
    Replace(BudgetLease),
    Delete(BudgetLease),
}

struct Leader<'a> {
    client: &'a Client,
    args: &'a Args,
    term: i32,
    view: View,
    roster: Roster,
    /// The leases of which a write has gone unanswered, and may yet land.
    doubtful: BTreeSet<String>,
    status_at: Instant,
}

impl Leader<'_> {
    /// Each write names the version that it is based on, so it fails if anyone has written since.
    fn writes(&self) -> Vec<Write> {
        let (leases, term) = (self.view.leases(), self.term);
        // An earlier leader's write, or an unanswered one of ours, may be on its way. Any change to
        // the lease shuts it out, and until then nothing is given.
        let fences = leases
            .iter()
            .filter(|(node, seen)| seen.lease.spec.term != term || self.doubtful.contains(*node));
        let fences = fences.map(|(_, seen)| {
            let mut lease = BudgetLease {
                spec: BudgetLeaseSpec { term, ..seen.lease.spec.clone() },
                ..seen.lease.clone()
            };
            let version = lease.resource_version().unwrap_or_default();
            lease.annotations_mut().insert("trimtab.dev/fence".to_owned(), version);
            Write::Replace(lease)
        });
        let mut writes: Vec<Write> = fences.collect();
        if writes.is_empty() {
            let revoke = |(node, seen): (&String, &plan::Seen<'_>)| {
                Some(Write::Replace(seen.with(plan::revocation(seen, &self.roster, node)?)))
            };
            writes.extend(leases.iter().filter_map(revoke));
        }
        if !writes.is_empty() {
            return writes;
        }

        // A new lease starts empty, and the rest wait for it so that the first division is whole.
        let blank = BudgetLeaseSpec {
            term,
            duration_seconds: self.args.lease_seconds,
            ..Default::default()
        };
        let nodes = self
            .roster
            .budgets
            .values()
            .flat_map(|members| members.pods.keys())
            .chain(self.roster.classes.keys());
        let missing: BTreeSet<&String> = nodes.filter(|node| !leases.contains_key(*node)).collect();
        if !missing.is_empty() {
            return missing
                .into_iter()
                .map(|node| Write::Create(BudgetLease::new(node, blank.clone())))
                .collect();
        }
        for (node, spec) in plan::plan(&self.roster, &leases) {
            let seen = &leases[&node];
            // A node may still be counting on the duration that it was last given.
            let spec = BudgetLeaseSpec {
                term,
                duration_seconds: seen.lease.spec.duration_seconds.max(blank.duration_seconds),
                ..spec
            };
            if spec.shares.is_empty() && spec.classes.is_empty() {
                writes.push(Write::Delete(seen.lease.clone()));
            } else if plan::differs(&spec, seen) {
                writes.push(Write::Replace(seen.with(spec)));
            }
        }
        writes
    }

    async fn write_leases(&mut self) {
        let (api, post) = (&Api::<BudgetLease>::all(self.client.clone()), &PostParams::default());
        let carry_out = async |write: Write| match write {
            Write::Create(lease) => {
                (lease.name_any(), promptly(api.create(post, &lease)).await.map(Event::Apply))
            }
            Write::Replace(lease) => (
                lease.name_any(),
                promptly(api.replace(&lease.name_any(), post, &lease)).await.map(Event::Apply),
            ),
            Write::Delete(lease) => {
                let preconditions = Some(Preconditions {
                    resource_version: lease.resource_version(),
                    uid: lease.uid(),
                });
                let deleted = promptly(api.delete(
                    &lease.name_any(),
                    &DeleteParams { preconditions, ..Default::default() },
                ))
                .await;
                (lease.name_any(), deleted.map(|_| Event::Delete(lease)))
            }
        };
        let mut answers =
            stream::iter(self.writes()).map(carry_out).buffer_unordered(WRITES_AT_ONCE);
        while let Some((node, answer)) = answers.next().await {
            match answer {
                Ok(event) => {
                    self.doubtful.remove(&node);
                    self.view.hear_lease(event);
                }
                // The node has renewed meanwhile, and the watch will say so.
                Err(error) if matches!(error.downcast_ref(), Some(kube::Error::Api(it)) if [404, 409].contains(&it.code)) =>
                    {}
                Err(error) => {
                    tracing::warn!("cannot write the lease of {node}: {error:#}");
                    self.doubtful.insert(node);
                }
            }
        }
    }

    async fn write_statuses(&mut self) {
        let leases: BTreeMap<_, _> = self.view.leases();
        let news = self.view.budgets().iter().filter_map(|(key, budget)| {
            let members = self.roster.budgets.get(key)?;
            let new =
                status::describe(key, budget.metadata.generation.unwrap_or(0), members, &leases);
            let is_news =
                budget.status.as_ref().is_none_or(|old| status::is_news(&new, old, members));
            is_news.then(|| Budget { status: Some(new), ..budget.clone() })
        });
        let write = async |budget: Budget| {
            let api = Api::<Budget>::namespaced(
                self.client.clone(),
                &budget.namespace().unwrap_or_default(),
            );
            if let Err(error) =
                promptly(api.replace_status(&budget.name_any(), &PostParams::default(), &budget))
                    .await
            {
                tracing::warn!("cannot write the status of {}: {error:#}", view::key_of(&budget));
            }
        };
        stream::iter(news).for_each_concurrent(WRITES_AT_ONCE, write).await;
    }

    async fn round(&mut self) {
        if std::mem::take(&mut self.view.reshuffled) {
            self.roster = Roster::take(
                self.view.budgets(),
                self.view.pods(),
                self.args.latency_namespaces.as_deref(),
            );
        }
        self.write_leases().await;
        if self.status_at <= Instant::now() {
            self.write_statuses().await;
            self.status_at = Instant::now() + STATUS_PAUSE;
        }
    }

    async fn lead(mut self) {
        let all = watcher::Config::default;
        let mut pods =
            pin!(follow_each(self.client, all().fields("spec.nodeName!="), Default::default));
        let mut budgets =
            pin!(follow_each(self.client, all(), || Budget::new("", Default::default())));
        let mut leases = pin!(follow(Api::all(self.client.clone()), all()));
        let mut rounds = interval(ROUND);
        rounds.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                Some(event) = leases.next() => self.view.hear_lease(event),
                Some(event) = budgets.next() => self.view.hear_budget(event),
                Some(event) = pods.next() => self.view.hear_pod(event),
                _ = rounds.tick(), if self.view.is_whole() => {
                    self.round().await;
                    // However long that took, the watches get their turn.
                    rounds.reset();
                }
            }
        }
    }
}

/// Stands for election and leads, again and again, until `stop` is ready.
pub async fn run(client: Client, args: &Args, stop: impl Future<Output = ()>) -> Result<()> {
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
    let election = Election {
        api: Api::namespaced(client.clone(), &args.namespace),
        identity: format!("{}_{}", host.trim(), std::process::id()),
        duration: Duration::from_secs(args.lease_seconds.into()),
    };
    let mut stop = pin!(stop);
    loop {
        let (term, since) = tokio::select! {
            won = election.win() => won,
            () = &mut stop => return Ok(()),
        };
        tracing::info!("leading, in term {term}");
        let (view, roster, doubtful) = Default::default();
        let leader = Leader {
            client: &client,
            args,
            term,
            view,
            roster,
            doubtful,
            status_at: Instant::now(),
        };
        tokio::select! {
            // In this order, so that one that has been paused finds out before it writes.
            biased;
            () = election.hold(term, since) => tracing::warn!("no longer leading"),
            () = &mut stop => return election.resign(term).await,
            () = leader.lead() => {}
        }
    }
}
