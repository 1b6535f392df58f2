//! Applications whose budgets a cluster lends to this host, beside those of the config.
//!
//! The lease runs out here, by this host's clock, so it holds even if whoever brought it has died.

use serde::{Deserialize, Serialize};
use trimtab_policy::{Bytes, Cpus, Span, Time};

use super::{App, Bounds, Limiter};
use trimtab_machinery::{Error, Result};

/// This host's share of one budget.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Leased {
    /// It has a slash, which no name in a config has.
    pub name: String,
    /// The cgroups that each of these matches are members.
    pub members: Vec<Bounds>,
    /// Its share while the lease lasts.
    pub cpu: Option<Cpus>,
    /// What that falls to afterwards.
    pub cpu_floor: Option<Cpus>,
    /// It keeps this when the lease runs out, since memory cannot be taken back without killing.
    pub memory: Option<Bytes>,
    /// The whole cluster has no more memory for it, so that outgrowing this share is an OOM.
    #[serde(default)]
    pub exhausted: bool,
}

#[derive(Default)]
pub struct Lease {
    apps: Vec<Leased>,
    /// `None` once it has run out.
    until: Option<Time>,
}

impl Limiter {
    /// Replaces the leased applications.
    pub fn lease(&mut self, apps: Vec<Leased>, valid_for: Span) -> Result<()> {
        if let Some(app) = apps.iter().find(|app| !app.name.contains('/')) {
            return Err(Error(format!(
                "a leased app's name needs a slash, and {:?} has none",
                app.name
            )));
        }
        let now = trimtab_machinery::now();
        self.lease = Lease { apps, until: (valid_for > Span::ZERO).then(|| now + valid_for) };
        self.follow_lease(now).inspect_err(|error| self.halt(error))
    }

    pub(super) fn leased_apps(&self) -> Vec<App> {
        let describe = |leased: &Leased| {
            let floor = leased.cpu_floor.filter(|_| self.lease.until.is_none());
            let patterns =
                leased.members.iter().flat_map(|member| member.cgroups.0.iter().cloned());
            App {
                name: leased.name.clone(),
                cgroups: trimtab_policy::Patterns(patterns.collect()),
                cpu: leased.cpu.map(|share| floor.map_or(share, |floor| floor.min(share))),
                memory: leased.memory,
                bounds: leased.members.clone(),
            }
        };
        self.lease.apps.iter().map(describe).collect()
    }

    fn follow_lease(&mut self, now: Time) -> Result<()> {
        let wanted = self.leased_apps();
        let had = self.apps.split_off(self.nr_configured);
        self.apps.extend(wanted.iter().cloned());
        let outline = |app: &App| {
            (app.name.clone(), app.bounds.clone(), app.cpu.is_some(), app.memory.is_some())
        };
        if !had.iter().map(outline).eq(wanted.iter().map(outline)) {
            return self.rebuild(now);
        }
        // Shares move every few seconds, and that disturbs no member.
        for (index, (had, wanted)) in (self.nr_configured..).zip(had.iter().zip(&wanted)) {
            if wanted.memory < had.memory {
                self.grant_grace(index);
            }
            self.rebudget(index);
        }
        Ok(())
    }

    pub(super) fn expire_lease(&mut self, now: Time) -> Result<()> {
        if self.lease.until.take_if(|until| *until <= now).is_none() || self.lease.apps.is_empty() {
            return Ok(());
        }
        tracing::warn!("limits: the cluster's lease has run out; its apps fall to their floors");
        self.follow_lease(now)
    }

    pub(super) fn is_leased(&self, app: usize) -> bool {
        app >= self.nr_configured
    }

    /// Whether more memory may yet come to an application from elsewhere.
    pub(super) fn may_get_more(&self, app: usize) -> bool {
        let leased =
            app.checked_sub(self.nr_configured).and_then(|index| self.lease.apps.get(index));
        leased.is_some_and(|leased| !leased.exhausted || self.lease.until.is_none())
    }

    pub(super) fn lease_warning(&self) -> Option<String> {
        (self.lease.until.is_none() && !self.lease.apps.is_empty()).then(|| {
            "the cluster's lease has run out, so its apps have only their CPU floors".to_owned()
        })
    }
}
