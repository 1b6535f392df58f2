//! The shape mechanism: measures each flow against its resource's profile, and holds it to its
//! allowance with io.max or with the pacer.

mod admission;
mod coverage;
mod io_max;
mod kernel;
mod link;
mod measure;
mod members;
mod meter;
mod place;
mod profile;
mod resource;
mod smoother;
mod stats;
mod tail;

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};

use trimtab_policy::shape::{
    Allowance, Decision, Event, FlowId, Reason, Refusal, ResourceId, Shape, Terms,
    divide_statically,
};
use trimtab_policy::{Span, Subsystem, Time};

pub use admission::{Admitted, Flow, Promise, Resource, admit, admit_all};
use kernel::Kernel;
use meter::Meter;
pub use place::{Disk, Place, interface_index};
pub use profile::{Point, Profile};
use resource::Stream;
pub use stats::{FlowStats, ResourceStats, ShapeStats};

use crate::abi::{TT_MAX_FLOWS, TT_MAX_RESOURCES};
use trimtab_machinery::cgroups::{Cgroup, Watch};
use trimtab_machinery::journal::Custody;
use trimtab_machinery::station::Mechanism;
use trimtab_machinery::{Error, Result};

/// The most flows that there can be.
pub const MAX_FLOWS: usize = TT_MAX_FLOWS as usize;
/// And resources.
pub const MAX_RESOURCES: usize = TT_MAX_RESOURCES as usize;

const TICK: Span = Span::millis(100);
const CHORES: Span = Span::millis(500);
/// With more flows than this, they take turns at being looked for.
const FOLLOWED_AT_ONCE: usize = 64;

/// See the module.
pub struct Shaper {
    /// First, so that no graft is under way when the journal is undone.
    resources: Vec<resource::Resource>,
    kernel: Kernel,
    custody: Custody,
    cgroups: Watch,
    /// Each flow's resource and its place there.
    places: BTreeMap<FlowId, (usize, usize)>,
    last_id: u64,
    /// Flows that have come or gone, of which the policy has yet to hear.
    news: Vec<Event>,
    covering: bool,
    refused: BTreeMap<Refusal, u64>,
    writes: u64,
    followed: usize,
    ticked_at: Time,
    chores_at: Time,
}

impl Shaper {
    /// Loads the BPF program and opens the journal. It changes nothing until it is configured.
    pub fn open(observe: bool) -> Result<Self> {
        Ok(Self {
            cgroups: Watch::new(Some(Cgroup::root()?))?,
            custody: Custody::open(Shape::NAME, observe)?,
            kernel: Kernel::load()?,
            resources: Vec::new(),
            places: BTreeMap::new(),
            last_id: 0,
            news: Vec::new(),
            covering: false,
            refused: BTreeMap::new(),
            writes: 0,
            followed: 0,
            ticked_at: trimtab_machinery::now(),
            chores_at: Time(0),
        })
    }

    /// Takes up these flows. Those that stay as they were are not touched.
    pub fn configure(&mut self, admitted: BTreeMap<Place, Admitted>) -> Result<()> {
        self.configure_with(admitted, &BTreeMap::new())
    }

    /// The same, with the terms of some of the flows, by name.
    pub fn configure_with(
        &mut self,
        admitted: BTreeMap<Place, Admitted>,
        terms: &BTreeMap<String, Terms>,
    ) -> Result<()> {
        let terms = |flow: &Flow| terms.get(&flow.name).copied().unwrap_or_default();
        let dismissed = self.dismiss(&admitted, terms);
        for Admitted { profile, flows } in admitted.into_values() {
            self.welcome(profile, flows, terms);
        }
        let each = self.resources.iter().enumerate().flat_map(|(at, resource)| {
            resource.streams.iter().enumerate().map(move |(index, stream)| (stream.id, (at, index)))
        });
        self.places = each.collect();
        let streams = self.resources.iter().flat_map(|resource| &resource.streams);
        self.cgroups.follow(streams.map(|stream| &stream.flow.cgroup));
        let has = |disk: bool| {
            self.resources.iter().any(|it| matches!(it.place, Place::Device(_)) == disk)
        };
        let result = dismissed
            .and(self.kernel.watch(has(true), has(false)))
            .and_then(|()| self.chores(usize::MAX));
        if self.covering {
            self.cover(true);
        }
        result.inspect_err(|cause| self.halt(cause))
    }

    fn dismiss(
        &mut self,
        admitted: &BTreeMap<Place, Admitted>,
        terms: impl Fn(&Flow) -> Terms,
    ) -> Result<()> {
        let mut result = Ok(());
        for mut resource in std::mem::take(&mut self.resources) {
            let wanted = resource.place.canonical().ok().and_then(|place| admitted.get(&place));
            let stays = |stream: &Stream| {
                wanted.is_some_and(|it| {
                    it.profile == resource.profile
                        && it.flows.contains(&stream.flow)
                        && terms(&stream.flow) == stream.terms
                })
            };
            for mut stream in resource.streams.extract_if(.., |stream| !stays(stream)) {
                result = result.and(stream.release(&mut self.kernel, &mut self.custody.journal));
                self.kernel.free_slot(stream.slot);
                self.news.push(Event::Gone(stream.id));
            }
            if wanted.is_some() {
                self.resources.push(resource);
            } else {
                result = result.and(resource.release(&mut self.kernel, &mut self.custody.journal));
                self.kernel.free_slot(resource.slot);
            }
        }
        result
    }

    fn welcome(&mut self, profile: Profile, flows: Vec<Flow>, terms: impl Fn(&Flow) -> Terms) {
        let (place, canonical) = (flows[0].place.clone(), flows[0].place.canonical().ok());
        let known = self.resources.iter().position(|it| it.place.canonical().ok() == canonical);
        let at = known.unwrap_or_else(|| {
            self.last_id += 1;
            self.resources.push(resource::Resource {
                id: ResourceId(self.last_id),
                place: place.clone(),
                profile: profile.clone(),
                slot: self.kernel.take_slot(None),
                smoother: None,
                strangers: Default::default(),
                streams: Vec::new(),
                hardware: None,
                obstacle: None,
                unshaped: 0.0,
            });
            self.resources.len() - 1
        });
        let resource = &mut self.resources[at];
        (resource.place, resource.profile) = (place, profile);
        resource
            .streams
            .iter_mut()
            .flat_map(|stream| &mut stream.members)
            .flat_map(|member| &mut member.io_max)
            .for_each(io_max::IoMax::reclaim);
        for flow in flows {
            if resource.streams.iter().any(|stream| stream.flow == flow) {
                continue;
            }
            self.last_id += 1;
            // A flow with no guarantee starts from a trickle, so that it disturbs nobody.
            let (allowance, reason) = match flow.class.is_guaranteed() {
                true => (Allowance::Promise, Reason::Promised),
                false => (Allowance::Share(0.0), Reason::Spare),
            };
            let stream = Stream {
                id: FlowId(self.last_id),
                slot: self.kernel.take_slot(terms(&flow).latency),
                terms: terms(&flow),
                tail: Default::default(),
                meter: Meter::new(&flow),
                flow,
                allowance,
                reason: (reason, trimtab_machinery::now()),
                members: Vec::new(),
                is_forwarded: false,
                obstacle: None,
                notes: Vec::new(),
                violations: 0,
                dropped: 0,
            };
            self.news.extend(resource.introduce(&stream));
            resource.streams.push(stream);
        }
    }

    /// With no journal there are no limits.
    fn halt(&mut self, cause: &Error) {
        self.custody.halt(cause);
        for resource in &mut self.resources {
            // With no journal there is nothing left that could fail.
            let _ = resource.release(&mut self.kernel, &mut None);
            resource.streams.iter().for_each(|stream| self.kernel.set_rates(stream.slot, [0; 2]));
        }
    }

    /// With `look`, io.max is read even if it should be as we want it.
    fn enforce(&mut self, at: usize, index: usize, look: bool) -> Result<()> {
        let Some(journal) = &mut self.custody.journal else { return Ok(()) };
        let resource::Resource { streams, profile, .. } = &mut self.resources[at];
        let Stream { flow, meter, allowance, members, slot, .. } = &mut streams[index];
        let share = meter.bound(flow, *allowance, profile).0;
        let limits = meter.limits(flow, share, profile);
        self.kernel.set_rates(
            *slot,
            limits.map(|limit| limit.map_or(0, |limit| (limit.round() as u64).max(1))),
        );
        let tolerance = if share == meter.promise(flow, profile) { 0.002 } else { 0.02 };
        members::divide(members, share);
        for member in members {
            let limits = limits.map(|limit| Some(limit? * member.part));
            // An idle member's limit need only be roughly right.
            let tolerance = if member.part < 1.0 && member.is_idle() { 0.5 } else { tolerance };
            let Some(line) = &mut member.io_max else { continue };
            self.writes += u64::from(line.enforce(limits, tolerance, look, journal)?);
        }
        Ok(())
    }

    fn enforce_all(&mut self) -> Result<()> {
        let places: Vec<_> = self.places.values().copied().collect();
        places.into_iter().try_for_each(|(at, index)| self.enforce(at, index, false))?;
        self.resources.iter_mut().try_for_each(|it| it.smooth(false, &mut self.custody.journal))
    }

    fn chores(&mut self, flows: usize) -> Result<()> {
        for resource in &mut self.resources {
            resource.follow(&mut self.kernel, &mut self.custody.journal)?;
        }
        let (all, count) = (self.places.values().copied().cycle(), flows.min(self.places.len()));
        let chosen: Vec<_> = all.skip(self.followed).take(count).collect();
        self.followed = (self.followed + count) % self.places.len().max(1);
        self.follow_flows(chosen)?;
        self.resources.iter_mut().try_for_each(|it| it.smooth(true, &mut self.custody.journal))
    }

    fn turn(&mut self, now: Time, events: &mut Vec<Event>) -> Result<()> {
        self.measure(now - self.ticked_at, events);
        self.ticked_at = now;
        self.custody.renew(now)?;
        if self.chores_at <= now {
            self.chores_at = now + CHORES;
            self.cgroups.refresh(now);
            self.chores(FOLLOWED_AT_ONCE)?;
        }
        // Otherwise the policy's answer follows at once, and one write serves both.
        if self.covering { self.enforce_all() } else { Ok(()) }
    }

    fn allow(
        &mut self,
        id: FlowId,
        allowance: Allowance,
        reason: Reason,
        now: Time,
    ) -> Option<Refusal> {
        let is_number = !matches!(allowance, Allowance::Share(share) if share.is_nan());
        let Some(&(at, index)) = self.places.get(&id).filter(|_| is_number) else {
            return Some(Refusal::Unknown);
        };
        let resource::Resource { streams, profile, .. } = &mut self.resources[at];
        let stream = &mut streams[index];
        stream.allowance = allowance;
        if stream.reason.0 != reason {
            stream.reason = (reason, now);
            stream.violations += u64::from(reason == Reason::Violation);
        }
        stream.meter.bound(&stream.flow, allowance, profile).1
    }
}

impl Mechanism for Shaper {
    type Subsystem = Shape;
    const DEADLINE: Span = Span::millis(500);
    const NICE: i32 = -10;

    fn doorbell(&self) -> Option<impl AsFd> {
        None::<OwnedFd>
    }

    fn tend(&mut self, now: Time, events: &mut Vec<Event>) -> Time {
        events.append(&mut self.news);
        if self.ticked_at + TICK <= now
            && let Err(cause) = self.turn(now, events)
        {
            self.halt(&cause);
        }
        self.ticked_at + TICK
    }

    fn brief(&mut self, _now: Time, events: &mut Vec<Event>) {
        for resource in &self.resources {
            events.extend(resource.streams.iter().flat_map(|stream| resource.introduce(stream)));
        }
    }

    fn submit(&mut self, now: Time, decisions: &[Decision], events: &mut Vec<Event>) {
        for decision in decisions {
            let Decision::Allow(id, allowance, reason) = *decision else { continue };
            if let Some(refusal) = self.allow(id, allowance, reason, now) {
                *self.refused.entry(refusal).or_default() += 1;
                events.push(Event::Refused(id, refusal));
            }
        }
        if let Err(cause) = self.enforce_all() {
            self.halt(&cause);
        }
    }

    fn cover(&mut self, covering: bool) {
        self.covering = covering;
        for at in (0..self.resources.len()).filter(|_| covering) {
            let resource = &self.resources[at];
            let flows: Vec<_> =
                resource.streams.iter().map(|stream| resource.describe(stream)).collect();
            for (id, allowance, reason) in divide_statically(&flows) {
                self.allow(id, allowance, reason, trimtab_machinery::now());
            }
        }
    }
}
