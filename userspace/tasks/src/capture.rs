//! Makes a recording of tasks. It needs root, and no daemon.

use std::collections::HashSet;
use std::io::{Read, Write};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use libbpf_rs::skel::{OpenSkel, SkelBuilder};
use libbpf_rs::{Link, RingBuffer, RingBufferBuilder};
use rustix::time::{ClockId, clock_getres};
use trimtab_link::frame;
use trimtab_machinery::cgroups::{Cgroup, Paths};
use trimtab_machinery::topology::Topology;
use trimtab_machinery::{bpf, lock, now, probe};
use trimtab_policy::{CpuSet, Span, Time};
use zerocopy::FromBytes;

use self::skeleton::{TasksSkel, TasksSkelBuilder};
use crate::abi::*;
use crate::format::{self, Control, Entry, Event, FORMAT, Host, Kind, Thread};

#[allow(missing_docs, clippy::all, clippy::undocumented_unsafe_blocks)]
mod skeleton {
    include!(concat!(env!("OUT_DIR"), "/tasks_skel.rs"));
}

/// The most records in one frame.
const BATCH: usize = 100_000;

/// Why a recording cannot go on. What it has is whole.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    /// The file was written too slowly.
    Overrun,
    /// It has [`format::MAX_EVENTS`] or [`format::MAX_THREADS`].
    Full,
}

/// A recording that is being made.
pub struct Capture<W> {
    file: W,
    skel: TasksSkel<'static>,
    _links: Vec<Link>,
    ring: RingBuffer<'static>,
    entries: Arc<Mutex<Vec<Entry>>>,
    began: Time,
    /// The time of the last event that has been written.
    reached: u64,
    paths: Paths,
    /// Those that have been written, and their ancestors.
    known_paths: HashSet<String>,
    known_cgroups: HashSet<u64>,
    known_users: HashSet<u32>,
    /// How many have been written.
    pub events: u64,
    threads: usize,
}

fn decode(bytes: &[u8], began: Time, entries: &mut Vec<Entry>) -> Option<()> {
    let (head, _) = tt_happened::read_from_prefix(bytes).ok()?;
    let at = head.at.saturating_sub(began.0);
    let kind = match head.kind {
        TT_WAS_RUNNING => Kind::WasRunning,
        TT_WAS_WAITING => Kind::WasWaiting,
        TT_FORKED => Kind::Forked,
        TT_WOKEN => Kind::Woken,
        TT_WOKEN_BY_DATA => Kind::WokenByData,
        TT_PREEMPTED => Kind::Preempted,
        TT_SLEEPS => Kind::Sleeps,
        TT_SLEEPS_TO_TIME => Kind::SleepsToTime,
        TT_EXITS => Kind::Exits,
        TT_TAKES_REQUEST => Kind::TakesRequest,
        _ => {
            let it = tt_described::read_from_bytes(bytes).ok()?;
            let tt_described { name, process, process_name, cgroup, user, policy, nice, .. } = it;
            let cpus = (it.confined != 0).then(|| CpuSet::from_words(it.cpus).into());
            let (id, kernel) = (head.pid, it.kernel != 0);
            let thread = Thread {
                id,
                name,
                process,
                process_name,
                cgroup,
                user,
                policy,
                nice,
                kernel,
                cpus,
            };
            entries.push(Entry::Thread(at, thread));
            return Some(());
        }
    };
    let event = Event(at, head.pid, kind, head.other);
    match entries.last_mut() {
        Some(Entry::Events(events)) => events.push(event),
        _ => entries.push(Entry::Events(vec![event])),
    }
    Some(())
}

fn control_of(cgroup: &Cgroup) -> Option<Control> {
    let is_idle = cgroup.read("cpu.idle").is_some_and(|idle| idle.trim() == "1");
    let weight = if is_idle { 0 } else { cgroup.number("cpu.weight")? };
    let limit = cgroup.read("cpu.max").unwrap_or_default();
    let mut spans = limit.split_whitespace().map(|micros| micros.parse().ok().map(Span::micros));
    let (quota, period) = (spans.next().flatten(), spans.next().flatten());
    Some(Control { weight, quota, period: period.unwrap_or(Span::millis(100)) })
}

impl<W: Write> Capture<W> {
    /// `topology` has the domains that the scheduler would make, and `own` Trimtab's other processes.
    pub fn start(mut file: W, topology: &Topology, scheduler: String, own: &[u32]) -> Result<Self> {
        probe::require("a recording of tasks", &[probe::ROOT, probe::BTF, probe::PIDS])?;
        let cannot = "cannot load the recorder of tasks";
        let mut open = TasksSkelBuilder::default().open(bpf::storage()).context(cannot)?;
        let constants = open.maps.rodata_data.as_deref_mut().context(cannot)?;
        (constants.nr_cpus, constants.nr_online) =
            (topology.id_limit(), topology.cpus.len() as u32);
        let mut skel = open.load().context(cannot)?;
        let it = &skel.progs;
        let programs =
            [&it.trimtab_switch, &it.trimtab_woken, &it.trimtab_forked, &it.trimtab_taken];
        let links = programs.map(|program| program.attach()).into_iter().collect::<Result<_, _>>();
        let (links, present) =
            (links.context(cannot)?, it.trimtab_present.attach().context(cannot)?);

        let tick = clock_getres(ClockId::MonotonicCoarse);
        let host = Host {
            cpus: topology
                .cpus
                .iter()
                .map(|cpu| [cpu.id.0, cpu.core.0, cpu.domain, cpu.node])
                .collect(),
            tick: Span(tick.tv_nsec as u64),
            scheduler,
            own: own.iter().copied().chain([std::process::id()]).collect(),
        };
        file.write_all(&FORMAT.preamble())?;
        frame::write(&mut file, &host, &mut Vec::new())?;

        let (began, entries) = (now(), Arc::<Mutex<Vec<Entry>>>::default());
        let (sink, mut ring) = (Arc::clone(&entries), RingBufferBuilder::new());
        ring.add(&skel.maps.tasks_records, move |bytes: &[u8]| {
            decode(bytes, began, &mut lock(&sink));
            0
        })?;
        let ring = ring.build().context(cannot)?;
        skel.maps.bss_data.as_deref_mut().context(cannot)?.recording = true;
        libbpf_rs::Iter::new(&present)?.read_to_end(&mut Vec::new())?;
        let (paths, known_paths, known_cgroups, known_users) = Default::default();
        Ok(Self {
            file,
            skel,
            _links: links,
            ring,
            entries,
            began,
            reached: 0,
            paths,
            known_paths,
            known_cgroups,
            known_users,
            events: 0,
            threads: 0,
        })
    }

    /// The entries that must come before a thread.
    fn surroundings(&mut self, thread: &Thread) -> Vec<Entry> {
        let mut entries = Vec::new();
        if self.known_users.insert(thread.user) {
            let user = nix::unistd::User::from_uid(thread.user.into()).ok().flatten();
            entries.extend(user.map(|user| Entry::User { id: thread.user, name: user.name }));
        }
        let path = self
            .known_cgroups
            .insert(thread.cgroup)
            .then(|| self.paths.of(thread.cgroup, thread.id));
        let Some(path) = path.flatten() else { return entries };
        let lineage = Cgroup::root().ok().and_then(|root| root.child(&path)).map(|it| it.lineage());
        for above in lineage.unwrap_or_default().into_iter().rev() {
            if self.known_paths.insert(above.path.clone()) {
                entries.push(Entry::Cgroup {
                    id: 0,
                    control: control_of(&above),
                    path: above.path,
                });
            }
        }
        entries.push(Entry::Cgroup { id: thread.cgroup, path, control: None });
        entries
    }

    fn write(&mut self, entry: &Entry) -> Result<()> {
        Ok(frame::write(&mut self.file, entry, &mut Vec::new())?)
    }

    fn is_recording(&self) -> bool {
        let flag = self.skel.maps.bss_data.as_deref().map(|bss| &raw const bss.recording);
        // SAFETY: the map is mapped for as long as the skeleton lives, and holds only 0 or 1.
        flag.is_some_and(|flag| unsafe { flag.read_volatile() })
    }

    /// Writes what has happened so far. Call it some twenty times a second, and at the end.
    pub fn drain(&mut self) -> Result<Option<Ending>> {
        let until = (now() - self.began).0;
        let mut ending = (!self.is_recording()).then_some(Ending::Overrun);
        while (ending.is_some() || self.reached < until) && self.ring.consume_raw_n(BATCH) > 0 {
            let entries = std::mem::take(&mut *lock(&self.entries));
            for entry in entries {
                if let Entry::Thread(_, thread) = &entry {
                    self.surroundings(thread).iter().try_for_each(|entry| self.write(entry))?;
                    self.threads += 1;
                } else if let Entry::Events(events) = &entry {
                    self.events += events.len() as u64;
                    self.reached = events.last().map_or(self.reached, |event| event.0);
                }
                self.write(&entry)?;
            }
            if self.events + BATCH as u64 > format::MAX_EVENTS
                || self.threads + BATCH > format::MAX_THREADS
            {
                ending = Some(Ending::Full);
                break;
            }
        }
        self.write(&Entry::Reached(if ending.is_some() { self.reached } else { until }))?;
        self.file.flush()?;
        Ok(ending)
    }
}
