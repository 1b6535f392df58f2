//! The steer mechanism: finds the backends, measures them, and tells BPF of them and of the plans.
//!
//! It changes no setting, so it needs no journal: all that it does ends with its BPF links.

mod kernel;
mod listener;
mod roster;
mod service;
mod sockets;
mod stats;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::os::fd::{AsFd, OwnedFd};

use trimtab_machinery::board::{Notice, SERVICES};
use trimtab_machinery::cgroups::{Cgroup, Watch};
use trimtab_machinery::station::Mechanism;
use trimtab_machinery::{Error, Result, now};
use trimtab_policy::steer::{Decision, Event, Load, Plan, Refusal, ServiceId, Steer};
use trimtab_policy::{Span, Time};

use crate::abi::TT_MAX_SERVICES;
use crate::config::Spec;
use kernel::Kernel;
use listener::{Listener, Meter};
use service::Service;
pub use service::{CARD, Owner};
pub use sockets::require_port;
pub use stats::{BackendStats, Progress, ServiceStats, State, SteerStats};

const TICK: Span = Span::millis(50);
/// A server may be handed a socket that listens already, so cgroups with none are looked at this often.
const VACANCY: Span = Span::millis(500);
/// Measuring, and looking for sockets, each take at most one part in this many of a CPU.
const REST: u64 = 20;

/// See the module.
pub struct Steerer {
    kernel: Kernel,
    observing: bool,
    cgroups: Watch,
    services: Vec<Service>,
    _names: Vec<Notice<String>>,
    /// By inode.
    listeners: BTreeMap<u64, Listener>,
    /// By cgroup id.
    meters: HashMap<u64, Meter>,
    last_id: u64,
    /// Events for the next turn.
    news: Vec<Event>,
    /// The services whose plans are an earlier policy's, and go unless the new one's first step has others.
    inherited: HashSet<ServiceId>,
    refused: BTreeMap<Refusal, u64>,
    /// The count of changes among listeners, as of the last roll.
    changes: u64,
    /// The next roll is due at the first time, and may not come before the second.
    roll_at: [Time; 2],
    tick_at: Time,
}

impl Steerer {
    /// Loads the BPF program, which has no port yet.
    pub fn open(observing: bool) -> Result<Self> {
        let (kernel, cgroups) = (Kernel::load(observing)?, Watch::new(Some(Cgroup::root()?))?);
        let (
            services,
            listeners,
            meters,
            last_id,
            news,
            inherited,
            refused,
            changes,
            roll_at,
            tick_at,
        ) = Default::default();
        Ok(Self {
            kernel,
            observing,
            cgroups,
            services,
            _names: Vec::new(),
            listeners,
            meters,
            last_id,
            news,
            inherited,
            refused,
            changes,
            roll_at,
            tick_at,
        })
    }

    /// A service whose address stays keeps its backends and its plan, and misses no connection.
    pub fn configure(&mut self, specs: &[Spec]) -> Result<()> {
        let mut old = std::mem::take(&mut self.services);
        for mut service in
            old.extract_if(.., |it| specs.iter().all(|spec| spec.listen != it.spec.listen))
        {
            self.kernel.unroute(service.spec.listen);
            for place in Vec::from_iter(service.backends.keys().copied()) {
                let backend = service.vacate(place, &self.kernel);
                self.news.extend(backend.map(|it| Event::Gone(service.id, it.id)));
            }
            self.news.push(Event::Closed(service.id));
        }
        for spec in specs {
            let service = match old.iter().position(|it| it.spec.listen == spec.listen) {
                Some(index) => Service { spec: spec.clone(), ..old.swap_remove(index) },
                None => {
                    let is_free =
                        |slot: &u32| old.iter().chain(&self.services).all(|it| it.slot != *slot);
                    let slot = (0..TT_MAX_SERVICES).find(is_free).expect("the config has no more");
                    self.last_id += 1;
                    self.news.push(Event::Service(ServiceId(self.last_id)));
                    Service::new(ServiceId(self.last_id), slot, spec.clone(), &self.kernel)
                }
            };
            self.services.push(service);
        }
        self._names = specs.iter().map(|it| SERVICES.post(it.name.clone())).collect();
        self.cgroups.follow(specs.iter().flat_map(|it| &it.cgroups.0));
        self.take_roll(now());
        self.roll_at[0] = Time(0);
        self.services.iter().try_for_each(|it| self.kernel.route(it.spec.listen, it.slot))
    }

    fn publish(&self) {
        self.services.iter().for_each(|it| it.publish(&self.listeners, &self.kernel));
    }

    fn read_listeners(&mut self, now: Time) {
        for listener in self.listeners.values_mut() {
            let counts = self.kernel.listeners.read(listener.slot as usize);
            match listener.holder.queued() {
                Ok(queued) => listener.note(&counts, queued, now),
                // Another of its processes may still have the socket.
                Err(_) => self.roll_at[0] = now,
            }
        }
    }

    fn measure(&mut self, now: Time) {
        self.read_listeners(now);
        let mut measured = HashSet::new();
        for service in &mut self.services {
            let first_slot = service.slot_of(0);
            for (place, backend) in &mut service.backends {
                let listener = &self.listeners[&backend.inode];
                let load = backend.owner.cgroup().map(|cgroup| {
                    let meter =
                        self.meters.entry(cgroup.id).or_insert_with(|| Meter::new(cgroup, now));
                    if measured.insert(cgroup.id) {
                        meter.read(cgroup, now);
                    }
                    meter.load
                });
                let (mut load, total) = (
                    load.unwrap_or_default(),
                    self.kernel.backends.read(first_slot + *place as usize).connections,
                );
                load.connections =
                    total.saturating_sub(std::mem::replace(&mut backend.connections, total));
                (load.open, load.queued) = (listener.open, listener.queued);
                load.passed_over = listener.drained || listener.stalled;
                let is_busy = |it: &Load| it.connections + it.running.0 + it.waiting.0 > 0;
                if std::mem::replace(&mut backend.told, load) != load || is_busy(&load) {
                    self.news.push(Event::Load(service.id, backend.id, load));
                }
            }
        }
        self.publish();
    }

    /// Drains the sockets that a cgroup or a card has now, or undoes that, or with `None` only looks.
    pub fn drain(&mut self, owner: &Owner, drained: Option<bool>) -> Result<Progress> {
        if drained.is_some() {
            self.take_roll(now());
        }
        let backends = self.services.iter().flat_map(|it| it.backends.values());
        let inodes: HashSet<u64> =
            backends.filter(|it| owner.holds(&it.owner)).map(|it| it.inode).collect();
        if drained.is_some() && (inodes.is_empty() || self.observing) {
            return Err(Error(match self.observing {
                true => "the daemon only observes, and steers no connection".to_owned(),
                false => {
                    format!("{owner} has no backend of any service; `trimtab status` lists them")
                }
            }));
        }
        self.read_listeners(now());
        let mut progress = Progress::default();
        for (_, listener) in self.listeners.iter_mut().filter(|it| inodes.contains(it.0)) {
            listener.drained = drained.unwrap_or(listener.drained);
            progress.backends += 1;
            progress.open += if listener.drained { listener.open } else { 0 };
        }
        self.publish();
        for service in &self.services {
            let each = || service.backends.values().map(|it| it.inode);
            if each().any(|it| inodes.contains(&it)) && each().all(|it| self.listeners[&it].drained)
            {
                progress.last_of.push(service.spec.name.clone());
            }
        }
        Ok(progress)
    }

    fn has_vacancy(&self, index: usize) -> bool {
        let backends = &self.services[index].backends;
        self.matches(index)
            .iter()
            .any(|cgroup| backends.values().all(|it| it.owner.cgroup() != Some(cgroup)))
    }
}

impl Mechanism for Steerer {
    type Subsystem = Steer;
    const DEADLINE: Span = Span::millis(500);
    const NICE: i32 = -10;

    fn doorbell(&self) -> Option<impl AsFd> {
        None::<OwnedFd>
    }

    fn tend(&mut self, began: Time, events: &mut Vec<Event>) -> Time {
        if self.tick_at <= began {
            if self.cgroups.refresh(began) || self.changes != self.count_changes() {
                self.roll_at[0] = began;
            }
            self.measure(began);
            let measured = now();
            self.tick_at = began + TICK.max((measured - began) * REST);
            if self.roll_at.iter().all(|at| *at <= began) {
                self.take_roll(began);
                let is_vacant = (0..self.services.len()).any(|index| self.has_vacancy(index));
                let due = if is_vacant { began + VACANCY } else { Time(u64::MAX) };
                self.roll_at = [due, began + (now() - measured) * REST];
            }
        }
        events.append(&mut self.news);
        self.tick_at
    }

    fn brief(&mut self, _now: Time, events: &mut Vec<Event>) {
        self.inherited = self.services.iter().map(|it| it.id).collect();
        for service in &self.services {
            events.push(Event::Service(service.id));
            events.extend(service.backends.values().map(|it| Event::Backend(service.id, it.id)));
        }
    }

    fn submit(&mut self, _now: Time, decisions: &[Decision], events: &mut Vec<Event>) {
        for decision in decisions {
            let Decision::Plan(id, plan) = decision else { continue };
            let refusal = match self.services.iter_mut().find(|it| it.id == *id) {
                None => Refusal::Unknown,
                Some(_) if !plan.is_valid() => Refusal::Bounds,
                Some(service) => {
                    self.inherited.remove(id);
                    service.plan = plan.clone();
                    service.publish(&self.listeners, &self.kernel);
                    continue;
                }
            };
            *self.refused.entry(refusal).or_default() += 1;
            events.push(Event::Refused(*id, refusal));
        }
        for service in self.services.iter_mut().filter(|it| self.inherited.remove(&it.id)) {
            service.plan = Plan::default();
        }
    }

    /// Weights go stale, but clients that are kept with one backend stay there.
    fn cover(&mut self, covering: bool) {
        self.services.iter_mut().filter(|_| covering).for_each(|it| it.plan.weights.clear());
    }
}
