//! Finds each flow's cgroup, and the ways by which its traffic can get past its limit.

use std::fs;

use super::Shaper;
use super::io_max::IoMax;
use super::place::{Disk, Place, interfaces_up};
use super::resource::Hardware;
use trimtab_machinery::Result;
use trimtab_machinery::cgroups::Cgroup;

/// How many of a cgroup's descendants, and of the processes in each, are looked at.
const SAMPLE: usize = 16;
const NAMED: usize = 8;

fn has_other_network(cgroup: &Cgroup) -> bool {
    let namespace = |process: &str| fs::read_link(format!("/proc/{process}/ns/net")).ok();
    let ours = namespace("self");
    cgroup.descendants().iter().take(SAMPLE).any(|cgroup| {
        let processes = cgroup.read("cgroup.procs").unwrap_or_default();
        processes.lines().take(SAMPLE).filter_map(namespace).any(|theirs| Some(theirs) != ours)
    })
}

fn disk_notes(cgroup: &Cgroup, named: &Place, disk: &Disk) -> Vec<String> {
    let by_partition =
        matches!(named, Place::Device(path) if Disk::of(path).is_ok_and(|it| it.by_partition));
    let notes = [
        by_partition.then(|| format!("{named} is a partition, so the limit covers all of {}", disk.name)),
        disk.is_stacked().then(|| {
            format!("{named} is stacked on other disks; traffic that reaches those directly is not seen, and nor are violations")
        }),
        (!disk.is_stacked() && disk.queue("iostats") == Some(0)).then(|| {
            format!("{named} has its queue/iostats off, so most violations are not seen")
        }),
        disk.has_swap().then(|| format!("{named} holds swap, whose writes the kernel lets past any limit")),
        cgroup.read("memory.max").is_none().then(|| {
            "buffered writes are not enforced without the memory controller; enable it in the parent's cgroup.subtree_control".to_owned()
        }),
    ];
    notes.into_iter().flatten().collect()
}

impl Shaper {
    /// Looks anew at these flows, each given by its resource's place and its own.
    pub(super) fn follow_flows(
        &mut self,
        chosen: impl Iterator<Item = (usize, usize)>,
    ) -> Result<()> {
        let (own, mut interfaces) = (Cgroup::path_of("self").unwrap_or_default(), None);
        for (at, index) in chosen {
            let (resource, flow) = (&self.resources[at], &self.resources[at].streams[index].flow);
            let found = self.cgroups.matching(&flow.cgroup).last().cloned();
            let obstacle = match &found {
                None => Some(format!("there is no cgroup {} yet", flow.cgroup)),
                Some(cgroup) => cgroup
                    .holds(&own)
                    .then(|| "Trimtab runs in it, and never shapes itself".to_owned()),
            };
            let found = found.filter(|_| obstacle.is_none() && resource.hardware.is_some());
            let (mut notes, mut io_max) = (Vec::new(), None);
            match (&found, &resource.hardware) {
                (Some(cgroup), Some(Hardware::Disk(disk))) => {
                    notes = disk_notes(cgroup, &flow.place, disk);
                    io_max = Some(IoMax::new(cgroup, disk, flow.read_share()));
                }
                (Some(cgroup), _) => {
                    notes.extend(
                        self.uncovered(cgroup, interfaces.get_or_insert_with(interfaces_up)),
                    );
                    notes.extend(has_other_network(cgroup).then(|| {
                        "it has processes in another network namespace, and what this host routes for them is not enforced".to_owned()
                    }));
                }
                _ => {}
            }
            let key = resource.key();
            let stream = &mut self.resources[at].streams[index];
            (stream.obstacle, stream.notes) = (obstacle, notes);
            if stream.cgroup != found {
                stream.release(&self.kernel, &mut self.custody.journal)?;
                found.iter().for_each(|cgroup| self.kernel.bind(stream.slot, key, cgroup.id));
                (stream.cgroup, stream.io_max) = (found, io_max);
            }
            self.enforce(at, index, true)?;
        }
        Ok(())
    }

    /// The interfaces on which no flow covers a cgroup.
    fn uncovered(&self, cgroup: &Cgroup, interfaces: &[String]) -> Option<String> {
        let is_covered = |name: &String| {
            let mut resources = self
                .resources
                .iter()
                .filter(|it| matches!(&it.place, Place::Interface(its) if its == name));
            resources.any(|it| {
                it.streams.iter().any(|stream| stream.flow.cgroup.covers(&cgroup.path).is_some())
            })
        };
        let open: Vec<&str> =
            interfaces.iter().filter(|name| !is_covered(name)).map(String::as_str).collect();
        let more = open
            .len()
            .checked_sub(NAMED + 1)
            .map_or(String::new(), |more| format!(" and {} more", more + 1));
        (!open.is_empty()).then(|| {
            format!(
                "its traffic on {}{more} is not enforced",
                open[..open.len().min(NAMED)].join(", ")
            )
        })
    }
}
