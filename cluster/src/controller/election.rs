//! Leader election on one of Kubernetes's own Leases, timed by this process's clock alone.

use std::time::Duration;

use anyhow::{Result, bail};
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Api, ObjectMeta, PostParams};
use tokio::time::{Instant, sleep, timeout_at};

use crate::promptly;

const NAME: &str = "trimtab-controller";

pub struct Election {
    pub api: Api<Lease>,
    pub identity: String,
    pub duration: Duration,
}

impl Election {
    async fn claim(&self, mut lease: Lease, holder: Option<String>) -> Result<Lease> {
        let spec = lease.spec.get_or_insert_default();
        spec.holder_identity = holder;
        spec.lease_duration_seconds = Some(self.duration.as_secs() as i32);
        spec.renew_time = Some(MicroTime(Timestamp::now()));
        match lease.metadata.resource_version {
            Some(_) => promptly(self.api.replace(NAME, &PostParams::default(), &lease)).await,
            None => promptly(self.api.create(&PostParams::default(), &lease)).await,
        }
    }

    /// `unchanged` is the version that the lease had when it was last seen to change, and when that was.
    async fn try_to_win(&self, unchanged: &mut (Option<String>, Instant)) -> Result<Option<i32>> {
        let new = || Lease {
            metadata: ObjectMeta { name: Some(NAME.into()), ..Default::default() },
            spec: None,
        };
        let mut lease = promptly(self.api.get_opt(NAME)).await?.unwrap_or_else(new);
        if lease.metadata.resource_version != unchanged.0 {
            *unchanged = (lease.metadata.resource_version.clone(), Instant::now());
        }
        let LeaseSpec { holder_identity, lease_duration_seconds, lease_transitions, .. } =
            lease.spec.get_or_insert_default();
        let theirs = Duration::from_secs(lease_duration_seconds.unwrap_or(0).unsigned_abs().into());
        if holder_identity.as_ref().is_some_and(|holder| *holder != self.identity)
            && unchanged.1.elapsed() < theirs
        {
            return Ok(None);
        }
        let term = *lease_transitions.insert(lease_transitions.unwrap_or(0).wrapping_add(1));
        self.claim(lease, Some(self.identity.clone())).await.map(|_| Some(term))
    }

    /// Waits to become the leader. Returns its term, and a moment no later than its start.
    pub async fn win(&self) -> (i32, Instant) {
        let mut unchanged = (None, Instant::now());
        loop {
            let began = Instant::now();
            match self.try_to_win(&mut unchanged).await {
                Ok(Some(term)) => return (term, began),
                Ok(None) => {}
                Err(error) => tracing::warn!("cannot stand for election: {error:#}"),
            }
            sleep(self.duration / 5).await;
        }
    }

    async fn ours(&self, term: i32) -> Result<Lease> {
        let lease = promptly(self.api.get(NAME)).await?;
        match &lease.spec {
            Some(spec)
                if spec.lease_transitions == Some(term)
                    && spec.holder_identity.as_ref() == Some(&self.identity) =>
            {
                Ok(lease)
            }
            _ => bail!("another controller leads"),
        }
    }

    /// Renews until it cannot, and returns well before another could take over.
    pub async fn hold(&self, term: i32, mut renewed_at: Instant) {
        let renew = async || loop {
            sleep(self.duration / 5).await;
            let began = Instant::now();
            match async { self.claim(self.ours(term).await?, Some(self.identity.clone())).await }
                .await
            {
                Ok(_) => return began,
                Err(error) => tracing::warn!("cannot renew the leader's lease: {error:#}"),
            }
        };
        while let Ok(began) = timeout_at(renewed_at + self.duration * 3 / 4, renew()).await {
            renewed_at = began;
        }
    }

    /// Lets another take over at once.
    pub async fn resign(&self, term: i32) -> Result<()> {
        self.claim(self.ours(term).await?, None).await.map(drop)
    }
}
