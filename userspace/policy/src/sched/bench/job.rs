//! The tasks of a bench.

use super::machine::{Machine, Newcomer, Script};
use crate::sched::TaskId;
use crate::{CpuSet, Span, Time};

/// Names a job on its bench.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct JobId(pub(super) usize);

impl JobId {
    /// What the policy knows the job by.
    pub fn task(self) -> TaskId {
        TaskId(self.0 as u32 + 1)
    }
}

/// One thing that a job does. All but `Run` take no CPU time, though they need a CPU.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Step {
    /// Uses this much CPU time.
    Run(Span),
    /// Sleeps this long.
    Sleep(Span),
    /// Sleeps until another job wakes it, unless one has done so since it last took this step.
    Await,
    /// Wakes a job that was added before it.
    Wake(JobId),
    /// Takes the pthread mutex with this number, and sleeps while another job has it.
    Lock(u8),
    /// Lets it go.
    Unlock(u8),
    /// Takes a request from a socket on this port.
    Request(u16),
    /// Says by a hint that its request is due this long from now.
    Due(Span),
    /// Takes a new name.
    Rename(&'static str),
    /// Moves to the cgroup with this path.
    Move(&'static str),
}

/// A thread. It wakes, goes through its steps, and exits.
#[derive(Debug, Clone)]
pub struct Job {
    pub(super) arrival: Time,
    steps: Vec<Step>,
    repeats: bool,
    weight: u32,
    cgroup: String,
    cpus: CpuSet,
    hint: Option<usize>,
    name: String,
    pub(super) process: Option<String>,
    user: String,
}

impl Job {
    /// Needs this much CPU time. It arrives at the start, in the root cgroup, at nice 0.
    pub fn new(work: Span) -> Self {
        Self::of([Step::Run(work)])
    }

    /// The same, with these steps.
    pub fn of(steps: impl IntoIterator<Item = Step>) -> Self {
        Self {
            arrival: Time(0),
            steps: steps.into_iter().collect(),
            repeats: false,
            weight: 100,
            cgroup: String::new(),
            cpus: CpuSet::ALL,
            hint: None,
            name: "job".to_owned(),
            process: None,
            user: "root".to_owned(),
        }
    }

    /// Goes through its steps again and again. It panics unless one of them takes time.
    #[must_use]
    pub fn forever(self) -> Self {
        let lasts = |step: &Step| matches!(step, Step::Run(Span(1..)) | Step::Sleep(Span(1..)));
        assert!(self.steps.iter().any(lasts), "a job that repeats must run or sleep");
        Self { repeats: true, ..self }
    }

    /// Arrives this long after the start.
    #[must_use]
    pub fn after(self, delay: Span) -> Self {
        Self { arrival: Time(delay.0), ..self }
    }

    /// Has this weight. An order by weight goes by the nearest nice value, as the kernel has no other.
    #[must_use]
    pub fn weight(self, weight: u32) -> Self {
        Self { weight: weight.max(1), ..self }
    }

    /// Is in the cgroup with this path.
    #[must_use]
    pub fn cgroup(self, path: &str) -> Self {
        Self { cgroup: path.to_owned(), ..self }
    }

    /// May run only on these CPUs.
    #[must_use]
    pub fn on(self, cpus: CpuSet) -> Self {
        Self { cpus, ..self }
    }

    /// Claims the class with this index.
    #[must_use]
    pub fn hint(self, class: usize) -> Self {
        Self { hint: Some(class), ..self }
    }

    /// Has this name, and so has its process unless it is given one.
    #[must_use]
    pub fn named(self, name: &str) -> Self {
        Self { name: name.to_owned(), ..self }
    }

    /// Is a thread of the process with this name. Otherwise it is a process of its own.
    #[must_use]
    pub fn process(self, name: &str) -> Self {
        Self { process: Some(name.to_owned()), ..self }
    }

    /// Belongs to the user with this name or number, and not to root.
    #[must_use]
    pub fn user(self, user: &str) -> Self {
        Self { user: user.to_owned(), ..self }
    }

    fn script(&self, machine: &mut Machine) -> Script {
        let mut script = Script::default();
        for step in &self.steps {
            match *step {
                Step::Run(span) => script.push(b'r', span.0),
                Step::Sleep(span) => script.push(b's', span.0),
                Step::Await => script.push(b'a', 0),
                Step::Wake(job) => script.push(b'w', job.task().0.into()),
                Step::Lock(number) => script.push(b'l', number.into()),
                Step::Unlock(number) => script.push(b'u', number.into()),
                Step::Request(port) => script.push(b'q', port.into()),
                Step::Due(span) => script.push(b'd', span.0),
                Step::Rename(name) => script.rename(name.as_bytes()),
                Step::Move(path) => script.push(b'm', machine.cgroup(path)),
            }
        }
        if self.repeats {
            script.push(b'b', 0);
        }
        script
    }

    /// `leader` is the first thread of its process, if there is one yet.
    pub(super) fn enter(&self, machine: &mut Machine, leader: Option<TaskId>) -> TaskId {
        let newcomer = Newcomer {
            name: self.name.as_bytes(),
            process: (leader, self.process.as_ref().unwrap_or(&self.name).as_bytes()),
            cgroup: &self.cgroup,
            nice: (100.0 / f64::from(self.weight)).log(1.25).round() as i32,
            weight: self.weight,
            policy: 0,
            user: machine.user(&self.user),
            kernel: false,
            cpus: self.cpus,
        };
        let (task, script, mut hint) =
            (machine.add_task(&newcomer), self.script(machine), Script::default());
        self.hint.into_iter().for_each(|class| hint.push(b'c', class.min(255) as u64));
        machine.prepare(task, &hint);
        machine.set_script(task, &script);
        machine.begin(task, self.arrival);
        task
    }
}
