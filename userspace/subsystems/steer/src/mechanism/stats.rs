//! What the steer mechanism has seen and done. The JSON's fields are a contract.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use trimtab_machinery::Remark;
use trimtab_machinery::cgroups::Cgroup;
use trimtab_policy::steer::{FULL_WEIGHT, Method, Refusal};

use super::Steerer;
use super::service::{Backend, Service};
use super::sockets::Reach;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    #[default]
    Ready,
    Drained,
    Stalled,
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Ready => "ready",
            Self::Drained => "drained",
            Self::Stalled => "stalled",
        })
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct BackendStats {
    pub id: u64,
    pub cgroup: String,
    pub pid: i32,
    /// Its own.
    pub address: String,
    pub state: State,
    pub weight: u32,
    pub connections: u64,
    pub open: u64,
    pub queued: u64,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ServiceStats {
    pub name: String,
    pub listen: String,
    pub method: Method,
    pub unserved: u64,
    /// A backend listens on the service's own address.
    pub outlives_daemon: bool,
    /// In words that follow its name.
    pub failure: Option<String>,
    pub notes: Vec<String>,
    /// By cgroup.
    pub backends: Vec<BackendStats>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SteerStats {
    pub services: Vec<ServiceStats>,
    pub refused: BTreeMap<Refusal, u64>,
}

/// How far a cgroup's draining has come.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    pub backends: u64,
    pub open: u64,
    /// The services that have no other backend.
    pub last_of: Vec<String>,
}

impl Steerer {
    fn backend_stats(&self, service: &Service, place: u32, backend: &Backend) -> BackendStats {
        let listener = &self.listeners[&backend.inode];
        BackendStats {
            id: backend.id.0,
            cgroup: backend.owner.to_string(),
            pid: listener.holder.pid,
            address: listener.reach.address.to_string(),
            state: match (listener.drained, listener.stalled) {
                (true, _) => State::Drained,
                (_, true) => State::Stalled,
                _ => State::Ready,
            },
            weight: service.plan.weight(backend.id),
            connections: self.kernel.backends.read(service.slot_of(place)).connections,
            open: listener.open,
            queued: listener.queued,
        }
    }

    fn service_stats(&self, service: &Service) -> ServiceStats {
        let each =
            service.backends.iter().map(|(place, it)| self.backend_stats(service, *place, it));
        let mut backends: Vec<BackendStats> = each.collect();
        backends.sort_by(|a, b| a.cgroup.cmp(&b.cgroup));
        let is_served = backends.iter().any(|it| it.state == State::Ready);
        let mut reaches = service.backends.values().map(|it| self.listeners[&it.inode].reach);
        let (listen, ours) = (service.spec.listen, Reach::of(service.spec.listen, false));
        let covers = |it: Reach| it.address.ip().is_unspecified() || it.address.ip() == listen.ip();
        ServiceStats {
            name: service.spec.name.clone(),
            listen: listen.to_string(),
            method: service.plan.method,
            unserved: self.kernel.services.read(service.slot as usize).unserved,
            outlives_daemon: reaches.any(|it| it.overlaps(ours) && covers(it)),
            failure: match &service.intruder {
                Some(who) if is_served => {
                    Some(format!("takes the connections of another server: {who}"))
                }
                _ => (!is_served).then(|| "has no backend that is ready".to_owned()),
            },
            notes: service.notes.clone(),
            backends,
        }
    }

    /// For `status`.
    pub fn stats(&self) -> SteerStats {
        let services = self.services.iter().map(|it| self.service_stats(it)).collect();
        SteerStats { services, refused: self.refused.clone() }
    }

    /// For `why`.
    pub fn explain(&self, cgroup: &Cgroup) -> Vec<Remark> {
        let (mut remarks, gets) = (Vec::new(), if self.observing { "would get" } else { "gets" });
        for service in &self.services {
            let name = &service.spec.name;
            let is_near = |it: &Cgroup| cgroup.holds(&it.path) || it.holds(&cgroup.path);
            for (place, backend) in
                service.backends.iter().filter(|it| it.1.owner.cgroup().is_some_and(is_near))
            {
                let (stats, load) = (self.backend_stats(service, *place, backend), &backend.told);
                let (share, reason) = match stats.state {
                    State::Drained => (
                        "no",
                        "it was drained; `trimtab drain --undo` or a restart ends that".to_owned(),
                    ),
                    State::Stalled => {
                        ("no", format!("it has stopped accepting, with {} waiting", stats.queued))
                    }
                    State::Ready if stats.weight == FULL_WEIGHT => {
                        ("its share of the", "it has the full weight".to_owned())
                    }
                    State::Ready => (
                        "fewer",
                        format!(
                            "the policy gives it a weight of {} in {FULL_WEIGHT}; in CPUs, it now runs for {:.2}, waits for {:.2} and is throttled for {:.2}",
                            stats.weight,
                            load.running.0 as f64 / 1e6,
                            load.waiting.0 as f64 / 1e6,
                            load.throttled.0 as f64 / 1e6
                        ),
                    ),
                };
                remarks.push(Remark::new(
                    None,
                    format!("{gets} {share} connections of {name} on {}", stats.address),
                    reason,
                ));
            }
            let prefix = format!("{} ", cgroup.path);
            let causes = service.notes.iter().filter_map(|it| it.strip_prefix(&prefix));
            remarks.extend(causes.map(|it| {
                Remark::new(None, format!("is no backend of {name}"), format!("it {it}"))
            }));
        }
        remarks
    }
}
