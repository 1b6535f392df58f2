//! The scheduler's own BPF source on a virtual clock, for the bench and for `trimtab predict`.
//!
//! That runs in a program of its own, and this is its host. It is no part of what a policy may rely on.

#![allow(missing_docs)]

mod link;
mod program;
mod session;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::process::Command;

use zerocopy::FromZeros;

use self::link::{Link, words};
pub use self::program::command;
use self::session::Session;
use crate::sched::wire::{self, abi};
use crate::sched::{Cpu, Event, Plan, Sched, TaskId};
use crate::{CpuSet, Decisions, Span, Time};

/// The machine's clock starts here, since BPF takes a time of 0 for none.
const ORIGIN: u64 = 10_000_000_000;
/// The longest that a step can be, and the latest time.
const LONGEST: u64 = 1 << 55;
const NICE_0: i32 = 120;
/// The kernel's weight for a `cpu.weight` of 100, and for `cpu.idle`.
const SHARES: [u64; 2] = [1024, 3];

/// One step of a policy.
pub type Decide =
    Box<dyn FnMut(Time, &[Event], &mut Decisions<Sched>) -> Result<(), String> + Send>;

pub struct Setup {
    pub cpus: Vec<Cpu>,
    pub tick: Span,
    /// What a task loses by being preempted, and the least that a wait takes.
    pub switch: Span,
    /// The CPU time of the engine's thread for each step. With `None` there is no such thread.
    pub engine: Option<Span>,
    /// The config's `deadline`, `max_wait` and `lag`.
    pub bounds: [Span; 3],
    /// Users' ids by name. One that is not here gets an id of its own.
    pub users: BTreeMap<String, u32>,
}

impl Setup {
    /// With a config's defaults, on a kernel of 1,000 ticks a second where switches cost nothing.
    pub fn ideal(cpus: Vec<Cpu>) -> Self {
        let (tick, bounds, users) = (Span::millis(1), wire::DEFAULT_BOUNDS, BTreeMap::new());
        Self { cpus, tick, switch: Span::ZERO, engine: None, bounds, users }
    }
}

/// A cgroup's files of the cpu controller.
#[derive(Debug, Clone, Copy)]
pub struct Control {
    /// 0 for `cpu.idle`.
    pub weight: u32,
    pub quota: Option<Span>,
    pub period: Span,
}

impl Default for Control {
    fn default() -> Self {
        Self { weight: 100, quota: None, period: Span::millis(100) }
    }
}

/// A task as it begins.
pub struct Newcomer<'a> {
    pub name: &'a [u8],
    /// Its first thread, unless that is this one, and its name.
    pub process: (Option<TaskId>, &'a [u8]),
    pub cgroup: &'a str,
    pub nice: i32,
    /// As [`crate::sched::Task::weight`].
    pub weight: u32,
    /// SCHED_OTHER and the like.
    pub policy: u32,
    pub user: u32,
    pub kernel: bool,
    pub cpus: CpuSet,
}

/// A task's steps. `bpf/bench/scripts.h` describes each verb.
#[derive(Debug, Default)]
pub struct Script(Vec<u64>);

fn name_words(name: &[u8]) -> Vec<u64> {
    let mut kept = [0; 16];
    kept.iter_mut().zip(name).take(15).for_each(|(into, byte)| *into = *byte);
    words(&kept).collect()
}

impl Script {
    pub fn push(&mut self, verb: u8, argument: u64) {
        self.0.push(argument.min(LONGEST) << 8 | u64::from(verb));
    }

    pub fn sleep_until(&mut self, time: Time) {
        self.push(b't', time.0.saturating_add(ORIGIN));
    }

    pub fn rename(&mut self, name: &[u8]) {
        self.push(b'n', 0);
        self.0.extend(name_words(name));
    }
}

/// What a cgroup's own tasks have had.
pub struct Usage {
    pub ran: Span,
    pub waited: Span,
    /// A count for each of BPF's buckets.
    pub waits: Vec<u64>,
}

pub struct Machine {
    link: RefCell<Link>,
    session: Session,
    /// By id less one, with whether it has the cpu controller. The first is the root.
    cgroups: Vec<(String, bool)>,
    ids: BTreeMap<String, u64>,
    users: BTreeMap<String, u32>,
    cpus: CpuSet,
    tasks: u32,
    now: Time,
}

fn parent_of(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(parent, _)| parent)
}

impl Machine {
    /// Boots it, and has the policy make its first plan.
    pub fn start(program: Command, setup: Setup, policy: Decide) -> Result<Self, String> {
        let (mut link, mut settings) = (Link::open(program)?, abi::tt_settings::new_zeroed());
        [settings.deadline_ns, settings.max_wait_ns, settings.lag_ns] = setup.bounds.map(|it| it.0);
        settings.rules_revision = 1;
        let places = setup.cpus.iter().flat_map(|cpu| [cpu.id.0, cpu.core.0, cpu.domain]);
        let clocks = [ORIGIN, setup.tick.0, setup.switch.0].into_iter();
        link.tell("boot", clocks.chain(words(&settings)).chain(places.map(u64::from)));
        link.tell("cgroup", []);
        let cpus = setup.cpus.iter().map(|cpu| cpu.id).collect();
        let mut machine = Self {
            link: link.into(),
            session: Session::new(policy, cpus, setup.bounds[0]),
            cgroups: vec![(String::new(), true)],
            ids: [(String::new(), 1)].into(),
            users: setup.users,
            cpus,
            tasks: 0,
            now: Time(0),
        };
        machine.brief(setup.cpus)?;
        setup.engine.into_iter().for_each(|cost| machine.add_engine(cost));
        Ok(machine)
    }

    fn tell(&self, command: &str, numbers: impl IntoIterator<Item = u64>) {
        self.link.borrow_mut().tell(command, numbers);
    }

    fn ask(&self, command: &str, numbers: &[u64], least: usize) -> Result<Vec<u64>, String> {
        self.link.borrow_mut().ask(command, numbers.iter().copied(), least)
    }

    /// Its cgroup is its own, so that what it uses is nobody else's.
    fn add_engine(&mut self, cost: Span) {
        let (name, mut script) = (b"trimtab-sched", Script::default());
        let engine = self.add_task(&Newcomer {
            name,
            process: (None, name),
            cgroup: "\n",
            nice: 0,
            weight: 100,
            policy: 0,
            user: 0,
            kernel: false,
            cpus: self.cpus,
        });
        for (verb, argument) in [(b'a', 0), (b'r', cost.0), (b'p', 0), (b'b', 0)] {
            script.push(verb, argument);
        }
        self.set_script(engine, &script);
        self.tell("engine", [engine.0.into()]);
    }

    pub fn user(&mut self, name: &str) -> u32 {
        let unused = u32::MAX - 1 - self.users.len() as u32;
        let named = |_| *self.users.entry(name.to_owned()).or_insert(unused);
        if name == "root" { 0 } else { name.parse().unwrap_or_else(named) }
    }

    /// The id of the cgroup at a path, which is made with its ancestors if need be.
    pub fn cgroup(&mut self, path: &str) -> u64 {
        let mut so_far = String::new();
        for level in path.split('/').filter(|level| !level.is_empty()) {
            let parent = self.ids[&so_far];
            so_far += &format!("{}{level}", if so_far.is_empty() { "" } else { "/" });
            if !self.ids.contains_key(&so_far) {
                self.cgroups.push((so_far.clone(), false));
                self.ids.insert(so_far.clone(), self.cgroups.len() as u64);
                self.tell("cgroup", [parent]);
                self.send_rule(self.cgroups.len() as u64);
            }
        }
        self.ids[&so_far]
    }

    /// Gives a cgroup the cpu controller, and so its ancestors too.
    pub fn control(&mut self, path: &str, control: Control) {
        let id = self.cgroup(path);
        let path = self.cgroups[id as usize - 1].0.clone();
        if !self.cgroups[self.ids[parent_of(&path)] as usize - 1].1 {
            self.control(parent_of(&path), Control::default());
        }
        self.cgroups[id as usize - 1].1 = true;
        let shares = (u64::from(control.weight.min(10_000)) * SHARES[0] / 100).max(SHARES[1]);
        if !path.is_empty() {
            self.tell(
                "control",
                [id, shares, control.quota.unwrap_or_default().0, control.period.0],
            );
        }
    }

    /// Turns the cpu controller on for each cgroup whose sibling has it, as the kernel does.
    pub fn control_siblings(&mut self) {
        let controlled = self.cgroups.iter().skip(1).filter(|(_, controlled)| *controlled);
        let parents: Vec<&str> = controlled.map(|(path, _)| parent_of(path)).collect();
        let lacks = |(path, has): &&(String, bool)| !has && parents.contains(&parent_of(path));
        let paths: Vec<String> = self.cgroups.iter().filter(lacks).map(|it| it.0.clone()).collect();
        paths.iter().for_each(|path| self.control(path, Control::default()));
    }

    /// The next id. It has no script, and has not begun.
    pub fn add_task(&mut self, it: &Newcomer<'_>) -> TaskId {
        self.tasks += 1;
        let (process, cgroup) =
            (it.process.0.map_or(self.tasks, |id| id.0), self.cgroup(it.cgroup));
        let priority = (NICE_0 + it.nice.clamp(-20, 19)) as u32;
        let facts = [priority, it.weight, it.policy, it.user, it.kernel.into()].map(u64::from);
        let names = [it.name, it.process.1].into_iter().flat_map(name_words);
        let all = [process.into(), cgroup].into_iter().chain(facts).chain(names);
        self.tell("task", all.chain(it.cpus.words().into_iter().take(self.limit().div_ceil(64))));
        TaskId(self.tasks)
    }

    /// One more than the highest CPU's number.
    fn limit(&self) -> usize {
        self.cpus.iter().last().map_or(0, |cpu| cpu.0 as usize + 1)
    }

    pub fn set_script(&mut self, task: TaskId, script: &Script) {
        for steps in script.0.chunks(4096) {
            self.tell("steps", [task.0.into()].into_iter().chain(steps.iter().copied()));
        }
    }

    /// Has a task that has not begun take steps that need no CPU.
    pub fn prepare(&mut self, task: TaskId, script: &Script) {
        script.0.iter().for_each(|step| self.tell("prepare", [task.0.into(), *step]));
    }

    /// Has a task wake for the first time.
    pub fn begin(&mut self, task: TaskId, at: Time) {
        self.tell("start", [task.0.into(), at.0.min(LONGEST) + ORIGIN]);
    }

    pub fn now(&self) -> Time {
        self.now
    }

    /// The policy's last.
    pub fn plan(&self) -> &Plan {
        &self.session.plan
    }

    /// When the built-in plan took over. The policy hears no more after that.
    pub fn fell_back(&self) -> Option<Time> {
        self.session.fell_back
    }

    /// A task's CPU time, when it exited, and the longest of its waits that are over.
    pub fn task(&self, task: TaskId) -> Result<(Span, Option<Time>, Span), String> {
        let it = self.ask("task?", &[task.0.into()], 3)?;
        Ok((Span(it[0]), it[1].checked_sub(ORIGIN).map(Time), Span(it[2])))
    }

    /// By CPU.
    pub fn running(&self) -> Result<Vec<Option<TaskId>>, String> {
        let pids = self.ask("cpus?", &[], 1)?.into_iter();
        Ok(pids.map(|pid| (pid != 0).then_some(TaskId(pid as u32))).collect())
    }

    /// Counts each wait that is not over as far as it has come. Nothing may run after this.
    pub fn end_waits(&mut self) {
        self.tell("end", []);
    }

    pub fn usage(&mut self, path: &str) -> Result<Usage, String> {
        let id = self.cgroup(path);
        let mut it = self.ask("cgroup?", &[id], 2)?;
        Ok(Usage { ran: Span(it[0]), waited: Span(it[1]), waits: it.split_off(2) })
    }
}
