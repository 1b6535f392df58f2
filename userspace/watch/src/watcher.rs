//! Loads the watcher's BPF program, and reads its maps.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use anyhow::{Context, Result};
use libbpf_rs::skel::{OpenSkel, SkelBuilder};
use libbpf_rs::{Link, MapCore, MapFlags, MapHandle, libbpf_sys};
use serde::{Deserialize, Serialize};
use trimtab_machinery::bpf::{self, Pins, Records};
use trimtab_machinery::mapped::Mapped;
use trimtab_machinery::topology::Topology;
use trimtab_machinery::{Waits, now, probe, waited};
use trimtab_policy::{Bytes, Span, Time};
use zerocopy::{FromBytes, IntoBytes};

use self::skeleton::{WatchSkel, WatchSkelBuilder};
use crate::abi::*;

#[allow(missing_docs, clippy::all, clippy::undocumented_unsafe_blocks)]
mod skeleton {
    include!(concat!(env!("OUT_DIR"), "/watch_skel.rs"));
}

/// The waits of a cgroup and all below it, since it was first seen. Time out of quota is left out.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Tally {
    /// One by one.
    pub waits: Waits,
    /// In all.
    pub waited_ns: u64,
    /// How many of them followed a sleep.
    pub wakeups: u64,
}

/// A wait that was as long as [`Watcher::set_alarm`] says.
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs)]
pub struct Alarm {
    pub cgroup: u64,
    pub thread: u32,
    pub waited: Span,
}

/// Whom a cgroup's own tasks have waited for.
pub(crate) enum Culprit {
    Cgroup(u64),
    Quota,
    Nobody,
}

struct Rings {
    moments: Mapped<tt_moment>,
    /// Of each CPU's.
    length: usize,
    _waking: Link,
}

/// It watches until it is dropped.
pub struct Watcher {
    skel: bpf::Loaded<WatchSkel<'static>>,
    _link: Link,
    pins: Option<Pins>,
    alarms: Records<tt_alarm>,
    rings: Option<Rings>,
    since: Time,
}

fn lookup<T: FromBytes>(map: &impl MapCore, key: &[u8]) -> Option<T> {
    T::read_from_bytes(&map.lookup(key, MapFlags::ANY).ok()??).ok()
}

impl Watcher {
    /// Needs root.
    pub fn start() -> Result<Self> {
        probe::require("the watch on waits", &[probe::ROOT, probe::BTF])?;
        let load = || -> Result<Self> {
            let mut open = WatchSkelBuilder::default().open(bpf::storage())?;
            open.maps.held_tasks.reuse_fd(bpf::held_tasks()?)?;
            let skel = open.load()?;
            let (link, alarms) =
                (skel.progs.trimtab_watch.attach()?, Records::new(&skel.maps.watch_alarms)?);
            Ok(Self {
                skel: skel.into(),
                _link: link,
                pins: None,
                alarms,
                rings: None,
                since: now(),
            })
        };
        load().context(
            "cannot watch waits, which needs CONFIG_SCHED_INFO and CONFIG_FAIR_GROUP_SCHED",
        )
    }

    /// Shows its maps to bpftool.
    pub fn pin(&mut self) {
        let maps = &mut self.skel.maps;
        self.pins = Some(Pins::new(
            "watch",
            [&mut maps.watch_cgroups, &mut maps.watch_threads, &mut maps.watch_losses],
        ));
    }

    /// Lets mechanisms ask how long a cgroup has waited.
    pub fn share(&self) -> Result<()> {
        let map = MapHandle::try_from(&self.skel.maps.watch_cgroups)?;
        let total = move |id: u64| {
            Span(lookup::<tt_cgroup_waits>(&map, id.as_bytes()).map_or(0, |it| it.waited_ns))
        };
        waited::offer(Box::new(total));
        Ok(())
    }

    /// All zero for a cgroup whose tasks have not run.
    pub fn cgroup(&self, id: u64) -> Tally {
        let it = lookup::<tt_cgroup_waits>(&self.skel.maps.watch_cgroups, id.as_bytes());
        let tally = |it: tt_cgroup_waits| Tally {
            waits: Waits::from_buckets(&it.waits),
            waited_ns: it.waited_ns,
            wakeups: it.wakeups,
        };
        it.map(tally).unwrap_or_default()
    }

    /// A thread's waits.
    pub fn thread(&self, id: u32) -> Waits {
        let it = lookup::<tt_thread_waits>(&self.skel.maps.watch_threads, id.as_bytes());
        it.map(|it| Waits::from_buckets(&it.waits.map(u64::from))).unwrap_or_default()
    }

    /// This is known of a cgroup that has gone, too.
    pub(crate) fn parent(&self, id: u64) -> Option<u64> {
        let it = lookup::<tt_cgroup_waits>(&self.skel.maps.watch_cgroups, id.as_bytes());
        it.map(|it| it.parent).filter(|parent| *parent != 0)
    }

    /// The length of the last minute or so, and what these cgroups' own tasks have lost in it, and to whom.
    pub(crate) fn losses(
        &self,
        mut is_victim: impl FnMut(u64) -> bool,
    ) -> (Span, Vec<(Culprit, Span)>) {
        let (map, now) = (&self.skel.maps.watch_losses, now());
        let (last, spells) = (now.0 >> TT_SPELL_SHIFT, u64::from(TT_SPELLS) - 1);
        let is_recent = |word: &&u64| {
            (last.wrapping_sub(**word >> TT_LOSS_BITS) << TT_LOSS_BITS >> TT_LOSS_BITS) < spells
        };
        // An entry that makes room meanwhile has the walk start again.
        let mut keys: Vec<Vec<u8>> = map.keys().take(2 * TT_WATCHED_PAIRS as usize).collect();
        keys.sort_unstable();
        keys.dedup();
        let each = keys.into_iter().filter_map(|key| {
            let pair = tt_pair::read_from_bytes(&key).ok().filter(|pair| is_victim(pair.victim))?;
            let words = lookup::<tt_losses>(map, &key)?.spells;
            let lost =
                words.iter().filter(is_recent).map(|word| word % (1 << TT_LOSS_BITS)).sum::<u64>();
            let culprit = match u32::try_from(pair.culprit) {
                Ok(TT_NOBODY) => Culprit::Nobody,
                Ok(TT_QUOTA) => Culprit::Quota,
                _ => Culprit::Cgroup(pair.culprit),
            };
            (lost > 0).then_some((culprit, Span(lost << TT_LOSS_SHIFT)))
        });
        let first = Time((last + 1).saturating_sub(spells) << TT_SPELL_SHIFT);
        (now - first.max(self.since), each.collect())
    }

    /// Has it tell of each wait that is as long as this, time out of quota included.
    pub fn set_alarm(&mut self, length: Option<Span>) {
        self.skel
            .maps
            .data_data
            .iter_mut()
            .for_each(|it| it.alarm_ns = length.map_or(u64::MAX, |it| it.0));
    }

    /// Readable when there are alarms.
    pub fn doorbell(&self) -> BorrowedFd<'_> {
        self.skel.maps.watch_alarms.as_fd()
    }

    /// Those since the last call.
    pub fn alarms(&self) -> Vec<Alarm> {
        let alarm =
            |it: tt_alarm| Alarm { cgroup: it.cgroup, thread: it.pid, waited: Span(it.waited_ns) };
        self.alarms.take_at_most(4096).into_iter().map(alarm).collect()
    }

    fn set_ring_length(&mut self, length: usize) {
        self.skel.maps.bss_data.iter_mut().for_each(|it| it.ring_length = length as u32);
    }

    /// Has the flight recorder keep switches and wake-ups in so much memory, or with `None` turns it off.
    pub fn record(&mut self, memory: Option<Bytes>) -> Result<()> {
        let (cpus, slot) = (Topology::read()?.id_limit() as usize, 0u32);
        let length = memory.map(|bytes| (bytes.0 as usize / size_of::<tt_moment>() / cpus).max(1));
        if length == self.rings.as_ref().map(|rings| rings.length) {
            return Ok(());
        }
        self.set_ring_length(0);
        if self.rings.take().is_some() {
            self.skel.maps.watch_rings.delete(slot.as_bytes())?;
        }
        let Some(length) = length else { return Ok(()) };
        let flags = libbpf_sys::BPF_F_MMAPABLE | libbpf_sys::BPF_F_INNER_MAP;
        let map = bpf::array::<tt_moment>("watch_moments", (length * cpus) as u32, flags)
            .context("cannot make the flight recorder's buffer")?;
        let (moments, waking) =
            (Mapped::new(&map)?, self.skel.progs.trimtab_watch_waking.attach()?);
        self.skel.maps.watch_rings.update(
            slot.as_bytes(),
            map.as_fd().as_raw_fd().as_bytes(),
            MapFlags::ANY,
        )?;
        self.rings = Some(Rings { moments, length, _waking: waking });
        self.set_ring_length(length);
        Ok(())
    }

    /// By CPU, what the recorder has from a time on, and the later time from which it has all.
    pub(crate) fn moments(&mut self, mut from: Time) -> (Time, Vec<Vec<tt_moment>>) {
        self.set_ring_length(0);
        let Some(Rings { moments, length, .. }) = &self.rings else { return (from, Vec::new()) };
        let ring = |cpu: usize| -> Vec<tt_moment> {
            (0..*length)
                .map(|index| moments.read(cpu * length + index))
                .filter(|it| it.at >= from.0.max(1))
                .collect()
        };
        let (rings, length): (Vec<_>, _) =
            ((0..moments.len() / length).map(ring).collect(), *length);
        self.set_ring_length(length);
        for full in rings.iter().filter(|ring| ring.len() == length) {
            let switches = full.iter().filter(|it| u32::from(it.kind) == TT_MOMENT_SWITCH);
            from = from.max(Time(switches.map(|it| it.at).min().unwrap_or(0)));
        }
        (from, rings)
    }
}
