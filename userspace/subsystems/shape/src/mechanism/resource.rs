//! A resource while it is shaped, and its flows.

use std::os::fd::OwnedFd;
use std::path::Path;

use trimtab_policy::Time;
use trimtab_policy::shape::{self, Allowance, FlowId, Reason, ResourceId};

use super::admission::Flow;
use super::io_max::IoMax;
use super::kernel::Kernel;
use super::meter::Meter;
use super::place::{Disk, Place, in_the_way, interface_index};
use super::profile::Profile;
use trimtab_machinery::Result;
use trimtab_machinery::cgroups::Cgroup;
use trimtab_machinery::journal::{Journal, Part, Setting};
use trimtab_machinery::qdisc;

/// A flow while it runs.
pub struct Stream {
    pub id: FlowId,
    pub flow: Flow,
    pub slot: u32,
    pub meter: Meter,
    pub allowance: Allowance,
    /// With when it last changed.
    pub reason: (Reason, Time),
    /// `None` while there is no cgroup that may be shaped.
    pub cgroup: Option<Cgroup>,
    pub io_max: Option<IoMax>,
    /// What keeps it from being enforced, or from being enforced wholly.
    pub obstacle: Option<String>,
    pub notes: Vec<String>,
    pub violations: u64,
    pub dropped: u64,
}

/// The kernel's object behind a resource.
pub enum Hardware {
    Disk(Disk),
    Interface { index: u32, _pacer: OwnedFd },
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
    /// Why nothing on it is enforced.
    pub obstacle: Option<String>,
    /// The share that traffic which is not shaped has lately used.
    pub unshaped: f64,
}

fn root_qdisc(name: &str, index: u32) -> Setting {
    Setting::new(Path::new(&format!("the root qdisc of {name}")), None).part(Part::Qdisc(index))
}

impl Stream {
    pub fn release(&mut self, kernel: &Kernel, journal: &mut Option<Journal>) -> Result<()> {
        kernel.bind(self.slot, 0, 0);
        self.cgroup = None;
        self.io_max
            .take()
            .zip(journal.as_mut())
            .map_or(Ok(()), |(line, journal)| line.restore(journal))
    }

    /// Why it is not shaped at all.
    pub fn hindrance<'a>(&'a self, resource: &'a Resource) -> Option<&'a String> {
        let by_io_max = self.io_max.as_ref().and_then(|line| line.obstacle.as_ref());
        resource.obstacle.as_ref().or(self.obstacle.as_ref()).or(by_io_max)
    }
}

impl Resource {
    pub fn key(&self) -> u64 {
        match &self.hardware {
            Some(Hardware::Disk(disk)) => disk.key(),
            Some(Hardware::Interface { index, .. }) => (*index).into(),
            None => 0,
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

    /// Puts back all that was changed for it.
    pub fn release(&mut self, kernel: &Kernel, journal: &mut Option<Journal>) -> Result<()> {
        kernel.bind(self.slot, 0, 0);
        self.streams.iter_mut().try_for_each(|stream| stream.release(kernel, journal))?;
        match (self.hardware.take(), journal) {
            (Some(Hardware::Interface { index, .. }), Some(journal)) => {
                journal.restore(&[&root_qdisc(&self.place.to_string(), index)])
            }
            _ => Ok(()),
        }
    }

    /// Finds its disk or interface, which may have come, gone or been made anew.
    pub fn follow(&mut self, kernel: &Kernel, journal: &mut Option<Journal>) -> Result<()> {
        let (disk, index) = match &self.place {
            Place::Device(path) => (Disk::of(path).ok(), None),
            Place::Interface(name) => (None, interface_index(name)),
        };
        self.obstacle = None;
        if disk.as_ref().map(Disk::key).or(index.map(u64::from)).unwrap_or(0) != self.key() {
            self.release(kernel, journal)?;
            let pacer = index.map(|index| {
                kernel.pace(index).map(|_pacer| Hardware::Interface { index, _pacer })
            });
            match disk.map(|disk| Ok(Hardware::Disk(disk))).or(pacer).transpose() {
                Ok(hardware) => self.hardware = hardware,
                Err(error) => {
                    self.obstacle =
                        Some(format!("the pacer cannot be attached to {}: {error}", self.place))
                }
            }
            kernel.bind(self.slot, self.key(), 0);
        }
        match (&self.hardware, journal) {
            (None, _) => _ = self.obstacle.get_or_insert(format!("there is no {} yet", self.place)),
            (Some(Hardware::Interface { index, .. }), Some(journal)) => {
                self.obstacle = self.make_it_pace(*index, journal)?
            }
            _ => {}
        }
        Ok(())
    }

    /// Says why not, if the interface cannot be given fq.
    fn make_it_pace(&self, index: u32, journal: &mut Journal) -> Result<Option<String>> {
        let name = self.place.to_string();
        let outcome = match qdisc::read(index) {
            Ok(root) if root.is_in_the_way() => {
                return Ok(Some(in_the_way(&name, &root).to_string()));
            }
            Ok(root) if !root.paces => {
                let setting = root_qdisc(&name, index);
                journal.intend(&setting, qdisc::DEFAULT, qdisc::OURS)?;
                setting.write(qdisc::OURS, true)
            }
            paces => paces.map(drop),
        };
        Ok(outcome.err().map(|error| format!("{name} cannot be given the qdisc fq: {error}")))
    }
}
