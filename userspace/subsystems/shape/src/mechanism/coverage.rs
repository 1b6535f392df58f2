//! Finds each flow's cgroup, and the ways by which its traffic can get past its limit.

use std::fs;
use std::path::Path;

use super::Shaper;
use super::admission::Flow;
use super::io_max::IoMax;
use super::members::{self, Member};
use super::place::{Disk, Place, interfaces_up};
use super::resource::{Hardware, Resource, Stream};
use crate::abi::TT_MAX_BINDINGS;
use trimtab_machinery::Result;
use trimtab_machinery::cgroups::Cgroup;
use trimtab_machinery::procfs;
use trimtab_policy::Pattern;

/// How many of a cgroup's descendants, and of the processes in each, are looked at.
const SAMPLE: usize = 16;
const FILES: usize = 256;
const NAMED: usize = 8;
const MAX_MEMBERS: usize = 1024;
/// Of a flow's allowance: less than this may be a stray packet.
const NOTICEABLE: f64 = 0.02;

/// Whether it has a process in another network namespace, or one with a tap open as a virtual machine has.
fn is_forwarded(cgroup: &Cgroup) -> bool {
    let has_tap = |process: &str| {
        let files = fs::read_dir(format!("/proc/{process}/fd")).into_iter().flatten().flatten();
        files
            .take(FILES)
            .any(|file| fs::read_link(file.path()).is_ok_and(|it| it.ends_with("net/tun")))
    };
    let is_elsewhere = |process: &str| procfs::has_other_network(&Path::new("/proc").join(process));
    cgroup.descendants().iter().take(SAMPLE).any(|cgroup| {
        let processes = cgroup.read("cgroup.procs").unwrap_or_default();
        processes.lines().take(SAMPLE).any(|it| is_elsewhere(it) || has_tap(it))
    })
}

fn disk_notes(cgroup: &Cgroup, flow: &Flow, disk: &Disk) -> Vec<String> {
    let named = &flow.place;
    let by_partition =
        matches!(named, Place::Device(path) if Disk::of(path).is_ok_and(|it| it.by_partition));
    let notes = [
        flow.cgroup.is_root().then(|| "the kernel cannot limit the root cgroup's own processes".to_owned()),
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
    /// A flow's cgroups, or why it has none.
    fn cgroups_of(
        &self,
        resource: &Resource,
        index: usize,
        own: &str,
    ) -> std::result::Result<Vec<Cgroup>, String> {
        let patterns: Vec<&Pattern> = resource.streams.iter().map(|it| &it.flow.cgroup).collect();
        let matches = self.cgroups.matching(patterns[index]);
        let is_whole = |it: &Cgroup| {
            !it.path.is_empty() && !patterns.iter().any(|other| other.reaches_below(&it.path))
        };
        let is_disk = matches!(resource.place, Place::Device(_));
        match matches {
            [] => Err(format!("there is no cgroup {} yet", patterns[index])),
            [only] if only.holds(own) && is_whole(only) => {
                Err("Trimtab runs in it, and never shapes itself".to_owned())
            }
            _ if resource.hardware.is_none() => Ok(Vec::new()),
            _ => Ok(members::find(&patterns, index, matches.to_vec(), is_disk.then_some(own))),
        }
    }

    /// Looks anew at these flows, each given by its resource's place and its own.
    pub(super) fn follow_flows(&mut self, chosen: Vec<(usize, usize)>) -> Result<()> {
        let (own, mut interfaces, mut found) =
            (Cgroup::path_of("self").unwrap_or_default(), None, Vec::new());
        // All let go first, since a cgroup may be passing from one flow to another.
        for &(at, index) in &chosen {
            let cgroups = self.cgroups_of(&self.resources[at], index, &own);
            let (key, stream) = (self.resources[at].key(), &mut self.resources[at].streams[index]);
            stream.obstacle = cgroups.as_ref().err().cloned();
            let mut cgroups = cgroups.unwrap_or_default();
            if cgroups.len() > MAX_MEMBERS {
                stream.obstacle = Some(format!(
                    "it has {} cgroups, and only {MAX_MEMBERS} are shaped",
                    cgroups.len()
                ));
                cgroups.truncate(MAX_MEMBERS);
            }
            let mut gone =
                stream.members.extract_if(.., |it| cgroups.binary_search(&it.cgroup).is_err());
            gone.try_for_each(|member| member.restore(&mut self.custody.journal))?;
            drop(gone);
            self.kernel.bind(
                stream.slot,
                key,
                stream.members.iter().map(|it| (key, it.cgroup.id)).collect(),
            );
            found.push(cgroups);
        }
        for ((at, index), cgroups) in chosen.into_iter().zip(found) {
            let (resource, flow) = (&self.resources[at], &self.resources[at].streams[index].flow);
            let disk = if let Some(Hardware::Disk(disk)) = &resource.hardware {
                Some(disk.clone())
            } else {
                None
            };
            let mut notes = resource.engine_notes();
            match (cgroups.first(), &disk) {
                (Some(cgroup), Some(disk)) => notes = disk_notes(cgroup, flow, disk),
                (Some(cgroup), None) if resource.place.engine().is_none() => {
                    notes.extend(
                        self.uncovered(cgroup, interfaces.get_or_insert_with(interfaces_up)),
                    );
                }
                _ => {}
            }
            let is_forwarded = disk.is_none()
                && resource.strangers.contains_key(&0)
                && cgroups.iter().take(SAMPLE).any(is_forwarded);
            let (key, stream) = (resource.key(), &mut self.resources[at].streams[index]);
            (stream.notes, stream.is_forwarded) = (notes, is_forwarded);
            for cgroup in cgroups {
                if let Err(place) = stream.members.binary_search_by(|it| it.cgroup.cmp(&cgroup)) {
                    let io_max = disk
                        .as_ref()
                        .map(|disk| IoMax::new(&cgroup, disk, stream.flow.read_share()));
                    stream.members.insert(
                        place,
                        Member { cgroup, io_max, weight: None, part: 1.0, used: 0.0 },
                    );
                }
            }
            if !self.kernel.bind(
                stream.slot,
                key,
                stream.members.iter().map(|it| (key, it.cgroup.id)).collect(),
            ) {
                stream.obstacle =
                    Some(format!("all flows together can have only {TT_MAX_BINDINGS} cgroups"));
            }
            self.enforce(at, index, true)?;
        }
        Ok(())
    }

    /// How a flow's packets get past the pacer, if any do.
    pub(super) fn escape(&self, resource: &Resource, stream: &Stream) -> Option<String> {
        if !matches!(resource.hardware, Some(Hardware::Links(_))) || stream.members.is_empty() {
            return None;
        }
        if !self.kernel.knows_senders {
            return Some("this kernel's security_socket_sendmsg cannot be hooked, so a socket that it is handed escapes".to_owned());
        }
        let lost = resource
            .strangers
            .get(&0)
            .copied()
            .filter(|_| stream.is_forwarded && !stream.flow.cgroup.is_root())?;
        let share = lost / stream.flow.size.0 as f64
            * resource.profile.cost(stream.flow.size.0 as f64, 0.0);
        (share > NOTICEABLE * resource.describe(stream).allowed).then(|| {
            format!(
                "it has another network namespace or a tap, and this host forwards {:.1}Mbit whose sender cannot be told",
                lost / 125e3
            )
        })
    }

    /// The interfaces on which no flow covers a cgroup.
    fn uncovered(&self, cgroup: &Cgroup, interfaces: &[String]) -> Option<String> {
        let is_covered = |name: &String| {
            let mut resources =
                self.resources.iter().filter(|it| it.place.interfaces().contains(&name.as_str()));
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
