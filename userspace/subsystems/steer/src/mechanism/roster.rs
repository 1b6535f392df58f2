//! Keeps each service's backends in step with the sockets on which its cgroups listen.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io;
use std::os::fd::AsFd;

use trimtab_machinery::board::STAND_INS;
use trimtab_machinery::cgroups::Cgroup;
use trimtab_policy::Time;
use trimtab_policy::steer::{BackendId, Event, Load};

use super::Steerer;
use super::listener::Listener;
use super::service::{Backend, Owner};
use super::sockets::{self, Holder, Listening, Reach};
use crate::abi::{TT_BACKEND_SLOTS, TT_MAX_BACKENDS};

/// By cgroup id.
type Found = HashMap<u64, Vec<(u16, Holder)>>;

impl Steerer {
    pub(super) fn matches(&self, index: usize) -> Vec<Cgroup> {
        let patterns = &self.services[index].spec.cgroups.0;
        Cgroup::outermost(
            patterns.iter().flat_map(|it| self.cgroups.matching(it)).cloned().collect(),
        )
    }

    fn adopt(&mut self, holder: Holder, now: Time) -> io::Result<Reach> {
        if let Some(known) = self.listeners.get_mut(&holder.inode) {
            known.holder = holder;
            return Ok(known.reach);
        }
        let taken: HashSet<u32> = self.listeners.values().map(|it| it.slot).collect();
        let slot = (0..TT_BACKEND_SLOTS).find(|it| !taken.contains(it));
        let (slot, reach) = (slot.ok_or(io::ErrorKind::StorageFull)?, holder.reach()?);
        self.last_id += 1;
        self.kernel.enter(slot, self.last_id, holder.take()?.as_fd()).map_err(io::Error::other)?;
        self.listeners.insert(holder.inode, Listener::new(slot, holder, reach, now));
        Ok(reach)
    }

    /// The sockets of a cgroup that can serve a service, or why it has none.
    fn usable(
        &mut self,
        index: usize,
        cgroup: &Cgroup,
        all: &[(u16, Holder)],
        now: Time,
    ) -> Result<Vec<u64>, String> {
        let spec = &self.services[index].spec;
        let (wanted, chosen) = (Reach::of(spec.listen, false).takes, sockets::choose(spec, all)?);
        if chosen.is_empty() && sockets::is_elsewhere(cgroup) {
            return Err("is in another network namespace, which steer cannot reach".to_owned());
        }
        let (mut inodes, mut trouble) = (Vec::new(), None);
        for holder in chosen {
            match self.adopt(holder, now) {
                Ok(reach) if reach.takes & wanted != 0 => inodes.push(holder.inode),
                Ok(reach) => {
                    trouble = Some(format!(
                        "listens on {}, which takes only the other kind of address",
                        reach.address
                    ))
                }
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => trouble = Some(format!("has a socket that cannot be taken: {error}")),
            }
        }
        trouble.filter(|_| inodes.is_empty()).map_or(Ok(inodes), Err)
    }

    fn on_cards(&mut self, index: usize, now: Time) -> Vec<(u64, Owner)> {
        let spec = &self.services[index].spec;
        let (wanted, all) = (
            Reach::of(spec.listen, false).takes,
            STAND_INS.read(|it| (it.service == spec.name).then(|| it.clone())),
        );
        let usable = all.into_iter().filter_map(|it| {
            self.adopt(Holder::of(&it), now).ok().filter(|reach| reach.takes & wanted != 0)?;
            self.listeners.get_mut(&it.inode)?.stalled_beyond = it.stalled;
            Some((it.inode, Owner::Card(it.card)))
        });
        usable.collect()
    }

    pub(super) fn count_changes(&self) -> u64 {
        self.kernel.changes.read(0) + STAND_INS.changes()
    }

    fn follow(&mut self, index: usize, listening: &Listening, found: &mut Found, now: Time) {
        let (mut wanted, mut notes, mut own) =
            (Vec::<(u64, Owner)>::new(), Vec::new(), HashSet::new());
        for cgroup in self.matches(index) {
            let all = found.entry(cgroup.id).or_insert_with(|| listening.in_cgroup(&cgroup));
            // Servers that were handed one socket share its queue, and are one backend.
            let fresh: Vec<u64> =
                all.iter().map(|it| it.1.inode).filter(|it| own.insert(*it)).collect();
            match self.usable(index, &cgroup, all, now) {
                Ok(inodes) => {
                    let unshared = inodes.into_iter().filter(|it| fresh.contains(it));
                    wanted.extend(unshared.map(|inode| (inode, Owner::Cgroup(cgroup.clone()))));
                }
                Err(cause) => notes.push(format!("{} {cause}", cgroup.path)),
            }
        }
        wanted.extend(self.on_cards(index, now));
        let service = &mut self.services[index];
        let is_gone = |it: &Backend| {
            !wanted.iter().any(|(inode, owner)| (*inode, owner) == (it.inode, &it.owner))
        };
        let gone: Vec<u32> =
            service.backends.iter().filter(|it| is_gone(it.1)).map(|it| *it.0).collect();
        for place in gone {
            let backend = service.vacate(place, &self.kernel);
            self.news.extend(backend.map(|it| Event::Gone(service.id, it.id)));
        }
        wanted.retain(|(inode, _)| service.backends.values().all(|it| it.inode != *inode));
        for (inode, owner) in wanted {
            let name = owner.cgroup().map_or_else(|| owner.to_string(), |it| it.path.clone());
            let Some(place) = (0..TT_MAX_BACKENDS).find(|it| !service.backends.contains_key(it))
            else {
                notes.push(format!(
                    "{name} is left out, since a service has at most {TT_MAX_BACKENDS} backends"
                ));
                continue;
            };
            let mut keys =
                (0u32..).map(|it| BuildHasherDefault::<DefaultHasher>::new().hash_one((&name, it)));
            let key =
                keys.find(|key| service.backends.values().all(|it| it.key != *key)).unwrap_or(0);
            self.last_id += 1;
            let id = BackendId(self.last_id);
            service.backends.insert(
                place,
                Backend { id, owner, inode, key, connections: 0, told: Load::default() },
            );
            self.news.push(Event::Backend(service.id, id));
        }
        notes.dedup();
        (service.notes, service.intruder) =
            (notes, listening.intruder(&service.spec, |it| own.contains(&it)));
        service.publish(&self.listeners, &self.kernel);
    }

    pub(super) fn take_roll(&mut self, now: Time) {
        self.changes = self.count_changes();
        let (listening, mut found) = (Listening::now(), Found::new());
        (0..self.services.len()).for_each(|index| self.follow(index, &listening, &mut found, now));
        let backends = || self.services.iter().flat_map(|it| it.backends.values());
        let inodes: HashSet<u64> = backends().map(|it| it.inode).collect();
        let cgroups: HashSet<u64> =
            backends().filter_map(|it| Some(it.owner.cgroup()?.id)).collect();
        for (_, listener) in self.listeners.extract_if(.., |inode, _| !inodes.contains(inode)) {
            self.kernel.remove(listener.slot);
        }
        self.meters.retain(|id, _| cgroups.contains(id));
    }
}
