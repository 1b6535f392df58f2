//! Turns a recording into what each thread would do under any scheduler.
//!
//! A thread's time on CPUs between two sleeps is a burst. A wake-up by another thread comes at the same
//! point of that thread's work. One from the network, or at a moment that the thread had named, comes
//! at the same time; any other comes after a sleep of the same length.

use std::collections::{BTreeMap, HashMap};
use std::io::Read;

use anyhow::{Result, bail, ensure};
use trimtab_link::frame::{self, FrameError};
use trimtab_machinery::topology::MAX_DOMAINS;
use trimtab_policy::sched::machine::Usage;
use trimtab_policy::sched::wire::{abi::TT_WAIT_BUCKETS, bucket_bound};
use trimtab_policy::{MAX_CPUS, Span};

use crate::format::{self, Control, Entry, Event, FORMAT, Host, Kind, Thread};

/// Where the tasks of a cgroup are put that was gone before the recorder could name it.
const GONE: &str = "(gone)";
const MAX_PATH: usize = 4096;
const MAX_LENGTH: Span = Span::secs(24 * 3600);

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Act {
    /// For so long, in which it was preempted so many times.
    Run(u64, u32),
    Sleep(u64),
    SleepUntil(u64),
    Await,
    /// A task by its index, and whether through a pipe or a socket.
    Wake(u32, bool),
    Request(u16),
    /// To the name, or the cgroup, with this index.
    Rename(u32),
    Move(u32),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum State {
    /// It has been described, and no more.
    Unseen,
    Waiting(u64),
    Running(u64),
    /// Since when, and whether to a time that it named.
    Asleep(u64, bool),
    Exited,
}

pub struct Task {
    /// As it was last described.
    pub thread: Thread,
    /// The indexes of its first name and cgroup, and of its present ones.
    pub first: (u32, u32),
    present: (u32, u32),
    /// When it first wants a CPU, unless another task begins it.
    pub begins: Option<u64>,
    pub acts: Vec<Act>,
    pub state: State,
    pub ran: u64,
    /// When it last ran or woke.
    pub active: u64,
}

/// A whole recording.
pub struct Workload {
    /// Where it was made.
    pub host: Host,
    /// How long it is.
    pub length: Span,
    /// How many events it has.
    pub events: u64,
    /// Why the file could not be read to its end, if so. What came before is whole.
    pub damage: Option<String>,
    pub(crate) tasks: Vec<Task>,
    pub(crate) names: Vec<[u8; 16]>,
    /// Those that have had a task, each with what its tasks got.
    pub(crate) cgroups: Vec<(String, Usage)>,
    pub(crate) controls: BTreeMap<String, Control>,
    pub(crate) users: BTreeMap<String, u32>,
    /// How many wake-ups got a CPU within each of BPF's buckets.
    pub(crate) wake_waits: Vec<u64>,
    live: HashMap<u32, u32>,
    paths: HashMap<u64, String>,
    places: HashMap<String, u32>,
}

fn bucket(wait: u64) -> usize {
    static BOUNDS: std::sync::LazyLock<Vec<u64>> =
        std::sync::LazyLock::new(|| (0..TT_WAIT_BUCKETS as usize - 1).map(bucket_bound).collect());
    BOUNDS.partition_point(|bound| *bound <= wait)
}

fn check(host: &Host) -> Result<()> {
    let in_order = host.cpus.is_sorted_by(|a, b| a[0] < b[0]);
    let fits = |[id, core, domain, _]: &[u32; 4]| {
        (*id as usize) < MAX_CPUS && core <= id && *domain < MAX_DOMAINS
    };
    let ticks = (Span::micros(500)..=Span::millis(100)).contains(&host.tick);
    ensure!(
        !host.cpus.is_empty() && in_order && host.cpus.iter().all(fits) && ticks,
        "it is damaged"
    );
    Ok(())
}

impl Workload {
    /// Reads a file that `trimtab record --tasks` made.
    pub fn read(reader: &mut impl Read) -> Result<Self> {
        FORMAT.expect(reader)?;
        let mut buffer = Vec::new();
        let host: Host = frame::read(reader, &mut buffer)?;
        check(&host)?;
        let (tasks, names, cgroups, controls, users, live, paths, places) = Default::default();
        let (length, wake_waits) = (Span::ZERO, vec![0; TT_WAIT_BUCKETS as usize]);
        let mut it = Self {
            host,
            length,
            events: 0,
            damage: None,
            tasks,
            names,
            cgroups,
            controls,
            users,
            wake_waits,
            live,
            paths,
            places,
        };
        loop {
            match frame::read(reader, &mut buffer) {
                Ok(entry) => it.take(entry)?,
                Err(FrameError::End) => break,
                Err(error) => {
                    it.damage = Some(error.to_string());
                    break;
                }
            }
        }
        ensure!(it.length > Span::ZERO, "it has no events");
        for index in 0..it.tasks.len() {
            it.bill(index, it.length.0);
            it.end_wait(index, it.length.0);
        }
        Ok(it)
    }

    /// How many threads it has.
    pub fn threads(&self) -> usize {
        self.tasks.len()
    }

    fn take(&mut self, entry: Entry) -> Result<()> {
        match entry {
            Entry::Cgroup { path, .. } if path.len() > MAX_PATH => bail!("it is damaged"),
            Entry::Cgroup { id, path, control } => {
                self.controls.extend(control.map(|control| (path.clone(), control)));
                self.paths.insert(id, path);
            }
            Entry::User { id, name } => _ = self.users.insert(name, id),
            Entry::Thread(at, thread) => self.describe(at, thread),
            Entry::Events(events) => {
                self.events += events.len() as u64;
                events.into_iter().for_each(|event| self.hear(event));
            }
            Entry::Reached(time) => self.length = self.length.max(Span(time)),
        }
        let (events, threads) = (format::MAX_EVENTS, format::MAX_THREADS);
        ensure!(
            self.events <= events && self.tasks.len() <= threads && self.length <= MAX_LENGTH,
            "it is past the limit of {events} events, {threads} threads or a day"
        );
        Ok(())
    }

    fn place_of(&mut self, cgroup: u64) -> u32 {
        let path = self.paths.get(&cgroup).map_or(GONE, String::as_str);
        *self.places.entry(path.to_owned()).or_insert_with(|| {
            let waits = vec![0; TT_WAIT_BUCKETS as usize];
            self.cgroups
                .push((path.to_owned(), Usage { ran: Span::ZERO, waited: Span::ZERO, waits }));
            self.cgroups.len() as u32 - 1
        })
    }

    fn describe(&mut self, at: u64, thread: Thread) {
        if self.host.own.contains(&thread.process) || thread.id == 0 {
            return;
        }
        let (name, place) = (self.names.len() as u32, self.place_of(thread.cgroup));
        self.names.push(thread.name);
        let Some(index) = self.index(thread.id) else {
            self.live.insert(thread.id, self.tasks.len() as u32);
            let (first, acts, state) = ((name, place), Vec::new(), State::Unseen);
            let task = Task {
                thread,
                first,
                present: first,
                begins: None,
                acts,
                state,
                ran: 0,
                active: 0,
            };
            return self.tasks.push(task);
        };
        self.bill(index, at.min(MAX_LENGTH.0));
        let task = &mut self.tasks[index];
        task.acts.extend((task.thread.name != thread.name).then_some(Act::Rename(name)));
        task.acts.extend((task.present.1 != place).then_some(Act::Move(place)));
        (task.thread, task.present) = (thread, (name, place));
    }

    fn index(&self, pid: u32) -> Option<usize> {
        self.live.get(&pid).map(|index| *index as usize)
    }

    /// The index of a task that is known to be on a CPU, with its work so far entered.
    fn running(&mut self, pid: u32, at: u64) -> Option<usize> {
        let index = self.index(pid)?;
        if self.tasks[index].state == State::Unseen {
            (self.tasks[index].state, self.tasks[index].begins) = (State::Running(0), Some(0));
        }
        self.bill(index, at);
        Some(index)
    }

    fn bill(&mut self, index: usize, at: u64) {
        let task = &mut self.tasks[index];
        let State::Running(since) = task.state else { return };
        let ran = at.saturating_sub(since);
        (task.state, task.ran, task.active) = (State::Running(since + ran), task.ran + ran, at);
        self.cgroups[task.present.1 as usize].1.ran += Span(ran);
        match task.acts.last_mut() {
            Some(Act::Run(burst, _)) => *burst += ran,
            _ => task.acts.push(Act::Run(ran, 0)),
        }
    }

    fn end_wait(&mut self, index: usize, at: u64) {
        let task = &self.tasks[index];
        let State::Waiting(since) = task.state else { return };
        let (usage, wait) =
            (&mut self.cgroups[task.present.1 as usize].1, at.saturating_sub(since));
        usage.waited += Span(wait);
        usage.waits[bucket(wait)] += 1;
        if !matches!(task.acts.last(), Some(Act::Run(..))) {
            self.wake_waits[bucket(wait)] += 1;
        }
    }

    fn wake(&mut self, at: u64, pid: u32, kind: Kind, waker: u32) {
        let Some(index) = self.index(pid) else { return };
        let waker = (waker != pid).then(|| self.running(waker, at)).flatten();
        let by_data = kind == Kind::WokenByData;
        waker.into_iter().for_each(|it| self.tasks[it].acts.push(Act::Wake(index as u32, by_data)));
        self.bill(index, at);
        let task = &mut self.tasks[index];
        match (task.state, waker) {
            (State::Unseen, None) => task.begins = Some(at),
            (State::Unseen, Some(_)) => {}
            // One that had not yet slept needed the wake-up all the same.
            (_, Some(_)) => task.acts.push(Act::Await),
            (State::Asleep(since, named), None) => task.acts.push(match named || by_data {
                true => Act::SleepUntil(at),
                false => Act::Sleep(at.saturating_sub(since)),
            }),
            (_, None) => {}
        }
        if matches!(task.state, State::Unseen | State::Asleep(..)) {
            (task.state, task.active) = (State::Waiting(at), at);
        }
    }

    fn switch(&mut self, at: u64, (prev, state): (u32, State), next: u32) {
        if let Some(index) = self.running(prev, at) {
            let task = &mut self.tasks[index];
            task.state = state;
            if let (State::Waiting(_), Some(Act::Run(_, preemptions))) =
                (state, task.acts.last_mut())
            {
                *preemptions += 1;
            }
        }
        if state == State::Exited {
            self.live.remove(&prev);
        }
        let Some(index) = self.index(next) else { return };
        self.end_wait(index, at);
        let task = &mut self.tasks[index];
        if task.state == State::Unseen {
            task.begins = Some(0);
        }
        task.state = State::Running(at);
    }

    fn hear(&mut self, Event(at, pid, kind, other): Event) {
        let at = at.min(MAX_LENGTH.0 + 1);
        self.length = self.length.max(Span(at));
        match kind {
            Kind::WasRunning | Kind::WasWaiting => {
                let task = self.index(pid).map(|index| &mut self.tasks[index]);
                if let Some(task) = task.filter(|task| task.state == State::Unseen) {
                    let state =
                        if kind == Kind::WasRunning { State::Running } else { State::Waiting };
                    (task.state, task.begins) = (state(0), Some(0));
                }
            }
            Kind::Forked | Kind::Woken | Kind::WokenByData => self.wake(at, pid, kind, other),
            Kind::Preempted => self.switch(at, (pid, State::Waiting(at)), other),
            Kind::Sleeps => self.switch(at, (pid, State::Asleep(at, false)), other),
            Kind::SleepsToTime => self.switch(at, (pid, State::Asleep(at, true)), other),
            Kind::Exits => self.switch(at, (pid, State::Exited), other),
            Kind::TakesRequest => {
                let index = self.running(pid, at);
                index
                    .into_iter()
                    .for_each(|it| self.tasks[it].acts.push(Act::Request(other as u16)));
            }
        }
    }
}
