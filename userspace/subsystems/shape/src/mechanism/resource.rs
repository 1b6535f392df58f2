//! A resource while it is shaped, and its flows.

use std::collections::HashMap;

use trimtab_policy::Time;
use trimtab_policy::shape::{self, Allowance, Class, Event, FlowId, Reason, ResourceId, Terms};

use super::admission::Flow;
use super::kernel::Kernel;
use super::link::Link;
use super::members::Member;
use super::meter::Meter;
use super::place::{Disk, Place, has_engine, interface_index};
use super::profile::Profile;
use super::smoother::{Claims, Smoother};
use super::tail::Tail;
use crate::abi::TT_ACCELERATOR_KEY;
use trimtab_machinery::Result;
use trimtab_machinery::cgroups::Cgroup;
use trimtab_machinery::journal::Journal;

/// What io.cost lets through beyond what the flows use, as a share of the disk for each.
const LEEWAY: f64 = 0.01;

/// A flow while it runs.
pub struct Stream {
    pub id: FlowId,
    pub flow: Flow,
    pub terms: Terms,
    pub slot: u32,
    pub meter: Meter,
    pub tail: Tail,
    pub allowance: Allowance,
    /// With when it last changed.
    pub reason: (Reason, Time),
    /// In order.
    pub members: Vec<Member>,
    /// What keeps it from being enforced, or from being enforced wholly.
    pub obstacle: Option<String>,
    pub notes: Vec<String>,
    /// It has processes whose packets this host may forward.
    pub is_forwarded: bool,
    pub violations: u64,
    pub dropped: u64,
}

/// The kernel's objects behind a resource.
pub enum Hardware {
    Disk(Disk),
    Links(Vec<Link>),
}

pub struct Resource {
    pub id: ResourceId,
    /// As the config names it.
    pub place: Place,
    pub profile: Profile,
    /// For the traffic of no flow.
    pub slot: u32,
    pub streams: Vec<Stream>,
    pub hardware: Option<Hardware>,
    pub smoother: Option<Smoother>,
    /// Why nothing on it is enforced.
    pub obstacle: Option<String>,
    /// The share that traffic which is not shaped has lately used.
    pub unshaped: f64,
    /// By cgroup id, the bytes a second of that. Under 0 is what was forwarded with no known sender.
    pub strangers: HashMap<u64, f64>,
}

impl Stream {
    pub fn release(&mut self, kernel: &mut Kernel, journal: &mut Option<Journal>) -> Result<()> {
        kernel.bind(self.slot, 0, Vec::new());
        self.members.drain(..).try_for_each(|member| member.restore(journal))
    }

    /// The members whose limits are not in force, each with why.
    pub fn hindered(&self) -> impl Iterator<Item = (&Cgroup, &String)> {
        self.members
            .iter()
            .filter_map(|it| Some((&it.cgroup, it.io_max.as_ref()?.obstacle.as_ref()?)))
    }

    /// Why it is not shaped, or why one of its cgroups is not.
    pub fn hindrance(&self, resource: &Resource) -> Option<String> {
        let of_member = || {
            let (cgroup, cause) = self.hindered().next()?;
            Some(if self.members.len() > 1 {
                format!("for {}, {cause}", cgroup.path)
            } else {
                cause.clone()
            })
        };
        resource.obstacle.clone().or(self.obstacle.clone()).or_else(of_member)
    }
}

impl Resource {
    pub fn key(&self) -> u64 {
        match &self.hardware {
            Some(Hardware::Disk(disk)) => disk.key(),
            Some(Hardware::Links(_)) if self.place.engine().is_some() => {
                TT_ACCELERATOR_KEY | u64::from(self.slot)
            }
            _ => self.keys().pop().unwrap_or(0),
        }
    }

    /// Those by which BPF finds it.
    fn keys(&self) -> Vec<u64> {
        match &self.hardware {
            Some(Hardware::Disk(disk)) => vec![disk.key()],
            Some(Hardware::Links(links)) => links.iter().map(|link| link.index.into()).collect(),
            None => Vec::new(),
        }
    }

    pub fn describe(&self, stream: &Stream) -> shape::Flow {
        shape::Flow {
            id: stream.id,
            resource: self.id,
            class: stream.flow.class,
            admitted: stream.flow.cost(&self.profile),
            allowed: stream.meter.bound(&stream.flow, stream.allowance, &self.profile).0,
        }
    }

    /// What a policy is told of a new flow.
    pub fn introduce(&self, stream: &Stream) -> impl Iterator<Item = Event> + use<> {
        let terms =
            (stream.terms != Terms::default()).then_some(Event::Terms(stream.id, stream.terms));
        [Event::Flow(self.describe(stream))].into_iter().chain(terms)
    }

    /// Puts back all that was changed for it.
    pub fn release(&mut self, kernel: &mut Kernel, journal: &mut Option<Journal>) -> Result<()> {
        kernel.bind(self.slot, 0, Vec::new());
        self.streams.iter_mut().try_for_each(|stream| stream.release(kernel, journal))?;
        self.smoother.take().map_or(Ok(()), |it| it.restore(journal))?;
        match self.hardware.take() {
            Some(Hardware::Links(links)) => {
                links.into_iter().try_for_each(|link| link.restore(journal))
            }
            _ => Ok(()),
        }
    }

    /// Finds its disk or its interfaces, which may have come, gone or been made anew.
    pub fn follow(&mut self, kernel: &mut Kernel, journal: &mut Option<Journal>) -> Result<()> {
        let place = self.place.clone();
        let disk = if let Place::Device(path) = &place { Disk::of(path).ok() } else { None };
        let found =
            place.interfaces().into_iter().filter_map(|it| Some((it, interface_index(it)?)));
        let interfaces: Vec<(&str, u32)> = found.collect();
        let keys = disk.iter().map(Disk::key).chain(interfaces.iter().map(|it| it.1.into()));
        self.obstacle = None;
        if !keys.eq(self.keys()) {
            self.release(kernel, journal)?;
            let links =
                interfaces.iter().map(|it| Link::attach(kernel, *it, place.engine().is_some()));
            match links.collect::<std::io::Result<Vec<_>>>() {
                Ok(links) if links.is_empty() => self.hardware = disk.map(Hardware::Disk),
                Ok(links) => self.hardware = Some(Hardware::Links(links)),
                Err(error) => {
                    self.obstacle =
                        Some(format!("the pacer cannot be attached to {place}: {error}"))
                }
            }
            kernel.bind(
                self.slot,
                self.key(),
                self.keys().into_iter().map(|key| (key, 0)).collect(),
            );
        }
        match (&mut self.hardware, journal) {
            (None, _) => {
                let missing =
                    place.interfaces().first().map_or(place.to_string(), |it| (*it).to_owned());
                self.obstacle.get_or_insert(format!("there is no {missing} yet"));
            }
            (Some(Hardware::Links(links)), Some(journal)) => {
                for link in links {
                    self.obstacle = link.make_it_pace(journal)?.or(self.obstacle.take());
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// What an operator should know of an accelerator.
    pub fn engine_notes(&self) -> Vec<String> {
        let Some(engine) = self.place.engine() else { return Vec::new() };
        let absent = self.place.interfaces().into_iter().filter(|it| interface_index(it).is_none());
        let unknown =
            (!has_engine(engine)).then(|| format!("/proc/crypto has no driver or module {engine}"));
        absent.map(|it| format!("there is no {it} yet")).chain(unknown).collect()
    }

    /// Keeps io.cost on for as long as a flow on a disk has a goal for its latency.
    pub fn smooth(&mut self, look: bool, journal: &mut Option<Journal>) -> Result<()> {
        let has_goal = self.streams.iter().any(|it| it.terms.latency.is_some());
        let (Some(Hardware::Disk(disk)), true, Some(journal)) =
            (&self.hardware, has_goal, journal.as_mut())
        else {
            return self.smoother.take().map_or(Ok(()), |it| it.restore(journal));
        };
        let mut claims = Claims { unshaped: self.unshaped, ..Claims::default() };
        for stream in &self.streams {
            let allowed = self.describe(stream).allowed;
            let taken = allowed.min(1.25 * stream.meter.achieved()[2] + LEEWAY);
            let active = stream.members.iter().filter(|it| !it.is_idle()).count();
            if stream.terms.latency.is_some() {
                claims.favoured += taken;
            } else {
                claims.others += if active > 0 { allowed } else { taken };
                claims.rivals += active;
                claims.has_promise |= active > 0 && stream.flow.class != Class::Opportunistic;
            }
        }
        let smoother = match &mut self.smoother {
            Some(smoother) => smoother,
            none => none.insert(Smoother::new(&Cgroup::root()?, disk)),
        };
        smoother.fill(&claims, &self.profile, look, journal)?;
        let favoured = self.streams.iter_mut().filter(|it| look && it.terms.latency.is_some());
        favoured
            .flat_map(|it| &mut it.members)
            .try_for_each(|member| smoother.favour(member, &claims, journal))
    }
}
