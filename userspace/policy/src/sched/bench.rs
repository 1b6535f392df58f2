//! A small machine on a virtual clock, for testing policies without a kernel.
//!
//! It carries out plans and transactions as BPF does, in outline. Switches cost nothing, and it has
//! no quotas, cgroup weights, watchdog or bound on waiting: what it shows is the policy's own doing.

use std::collections::VecDeque;

use super::{
    Cpu, Decision, Event, Load, Order, Plan, PlanError, Refusal, Sched, Task, TaskId, TenantId,
    Txn, When,
};
use crate::{CpuId, CpuSet, Decisions, Instance, Patterns, Policy, Span, Time};

const TICK: Span = Span::micros(5);

/// A task that wakes once, needs some CPU time, and exits.
#[derive(Debug, Clone)]
pub struct Job {
    arrival: Time,
    work: Span,
    weight: u32,
    cgroup: String,
    cpus: CpuSet,
    hint: Option<usize>,
}

impl Job {
    /// Arrives at the start, in the root cgroup, at nice 0.
    pub fn new(work: Span) -> Self {
        Self {
            arrival: Time(0),
            work,
            weight: 100,
            cgroup: String::new(),
            cpus: CpuSet::ALL,
            hint: None,
        }
    }

    /// Arrives this long after the start.
    #[must_use]
    pub fn after(self, delay: Span) -> Self {
        Self { arrival: Time(delay.0), ..self }
    }

    /// Has this weight.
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
}

/// Names a job on its bench.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct JobId(usize);

#[derive(Debug)]
struct State {
    job: Job,
    task: Task,
    vtime: u64,
    waiting_since: Option<Time>,
    longest_wait: Span,
    finished: Option<Time>,
}

#[derive(Debug, Default)]
struct Processor {
    /// The job and the end of its slice.
    running: Option<(usize, Time)>,
    staged: VecDeque<Txn>,
    told_idle: bool,
}

/// Runs one policy over jobs. It panics if the policy's plan would be refused.
pub struct Bench {
    policy: Box<dyn Instance<Sched>>,
    cpus: Vec<Cpu>,
    processors: Vec<Processor>,
    jobs: Vec<State>,
    tenants: Vec<String>,
    plan: Plan,
    events: Vec<Event>,
    out: Decisions<Sched>,
    loads: (Time, Vec<Load>),
    now: Time,
}

impl Bench {
    /// Starts a policy on a machine of so many cores, each with so many CPUs.
    pub fn new<P: Policy<Subsystem = Sched>>(params: P::Params, cores: u32, threads: u32) -> Self {
        let cpus = Cpu::uniform(cores, threads);
        let mut bench = Self {
            policy: Box::new(P::new(params, 0)),
            processors: cpus.iter().map(|_| Processor::default()).collect(),
            events: vec![Event::Start(cpus.clone())],
            cpus,
            jobs: Vec::new(),
            tenants: Vec::new(),
            plan: Plan::new([]),
            out: Decisions::default(),
            loads: (Time(0), vec![Load::default(); super::MAX_CLASSES]),
            now: Time(0),
        };
        bench.step_policy();
        assert!(!bench.plan.classes.is_empty(), "{}", PlanError::Missing);
        bench
    }

    /// Adds a job.
    pub fn add(&mut self, job: Job) -> JobId {
        let mut task = Task {
            weight: job.weight,
            cpus: Some((job.cpus & self.all_cpus()).into()),
            ..Task::default()
        };
        task.ticket.task = TaskId(self.jobs.len() as u32);
        self.jobs.push(State {
            job,
            task,
            vtime: 0,
            waiting_since: None,
            longest_wait: Span::ZERO,
            finished: None,
        });
        JobId(self.jobs.len() - 1)
    }

    /// Advances the clock.
    pub fn run(&mut self, span: Span) {
        let end = self.now + span;
        while self.now < end {
            self.tick();
        }
    }

    /// From the job's arrival to its end, if it has ended.
    pub fn latency(&self, id: JobId) -> Option<Span> {
        Some(self.jobs[id.0].finished? - self.jobs[id.0].job.arrival)
    }

    /// The CPU time that the job has had.
    pub fn received(&self, id: JobId) -> Span {
        self.jobs[id.0].task.runtime
    }

    /// The longest of the job's finished waits for a CPU.
    pub fn longest_wait(&self, id: JobId) -> Span {
        self.jobs[id.0].longest_wait
    }

    /// The job on each CPU.
    pub fn running(&self) -> Vec<Option<JobId>> {
        self.processors.iter().map(|cpu| cpu.running.map(|(job, _)| JobId(job))).collect()
    }

    /// The plan in force.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    fn all_cpus(&self) -> CpuSet {
        self.cpus.iter().map(|cpu| cpu.id).collect()
    }

    fn tick(&mut self) {
        for index in 0..self.jobs.len() {
            if self.jobs[index].task.ticket.seq == 0 && self.jobs[index].job.arrival <= self.now {
                self.admit(index);
            }
        }
        if self.plan.feedback.is_some_and(|interval| self.now - self.loads.0 >= interval) {
            self.events.push(Event::Load(
                self.now - self.loads.0,
                self.loads.1[..self.plan.classes.len()].to_vec(),
            ));
            self.loads.0 = self.now;
            self.loads.1.fill(Load::default());
        }
        if !self.events.is_empty() || self.out.wake().is_some_and(|wake| wake <= self.now) {
            self.step_policy();
        }
        // Idle CPUs first, so that nobody is preempted while one is free.
        let mut order: Vec<usize> = (0..self.cpus.len()).collect();
        order.sort_by_key(|cpu| self.processors[*cpu].running.is_some());
        order.into_iter().for_each(|cpu| self.dispatch(cpu));

        self.now = self.now + TICK;
        for processor in &mut self.processors {
            let Some((index, _)) = processor.running else { continue };
            let state = &mut self.jobs[index];
            state.task.runtime += TICK;
            state.vtime += TICK.0 * 100 / u64::from(state.job.weight);
            self.loads.1[usize::from(state.task.class)].ran += TICK;
            if state.task.runtime >= state.job.work {
                state.finished = Some(self.now);
                processor.running = None;
            }
        }
    }

    fn admit(&mut self, index: usize) {
        let job = self.jobs[index].job.clone();
        let ruled =
            Patterns::best_of(self.plan.classes.iter().map(|class| &class.cgroups), &job.cgroup);
        let ruled = ruled.map_or(self.plan.default_class, |(class, _)| class);
        let allowed = |claim: &usize| {
            self.plan.classes.get(*claim).is_some_and(|class| {
                *claim >= ruled || class.claimants.closest(&job.cgroup).is_some()
            })
        };
        let class = job.hint.filter(|_| self.plan.hints).filter(allowed).unwrap_or(ruled);

        let depth = self.plan.tenants.closest(&job.cgroup).map_or(0, |(depth, _)| depth);
        let tenant = job.cgroup.split('/').take(depth).collect::<Vec<_>>().join("/");
        if !self.tenants.contains(&tenant) {
            self.tenants.push(tenant.clone());
        }
        let live =
            self.jobs.iter().filter(|other| other.task.ticket.seq > 0 && other.finished.is_none());
        let clock = live
            .map(|other| other.vtime)
            .min()
            .unwrap_or(self.now.0 + self.plan.classes[class].slice.0);

        let state = &mut self.jobs[index];
        state.task.class = class as u8;
        state.task.tenant =
            TenantId(self.tenants.iter().take_while(|other| **other != tenant).count() as u32 + 1);
        state.vtime = clock.saturating_sub(self.plan.classes[class].slice.0);
        self.enqueue(index, true);
    }

    fn enqueue(&mut self, index: usize, woke: bool) {
        let state = &mut self.jobs[index];
        state.task.ticket.seq += 1;
        state.task.woke = woke;
        state.waiting_since = Some(self.now);
        if self.plan.watch || self.plan.engine_class() == Some(state.task.class.into()) {
            self.events.push(Event::Runnable(state.task.clone()));
        }
    }

    fn step_policy(&mut self) {
        self.out.clear();
        self.policy.step(self.now, &std::mem::take(&mut self.events), &mut self.out);
        let mut group = Vec::new();
        for decision in self.out.items().to_vec() {
            match decision {
                Decision::Plan(plan) => {
                    plan.check(&self.all_cpus()).unwrap_or_else(|error| panic!("{error}"));
                    self.plan = *plan;
                }
                Decision::Run(txn) if txn.linked => group.push(txn),
                Decision::Run(txn) => {
                    group.push(txn);
                    self.stage(&std::mem::take(&mut group));
                }
            }
        }
    }

    fn stage(&mut self, group: &[Txn]) {
        let failed = group.iter().any(|txn| self.judge(txn).is_err());
        for txn in group {
            if failed {
                self.events.push(Event::Refused(
                    txn.ticket,
                    txn.cpu,
                    self.judge(txn).err().unwrap_or(Refusal::Group),
                ));
            } else if txn.when == When::Now {
                self.processors[txn.cpu.0 as usize].staged.push_front(*txn);
            } else {
                self.processors[txn.cpu.0 as usize].staged.push_back(*txn);
            }
        }
    }

    fn judge(&self, txn: &Txn) -> Result<usize, Refusal> {
        let index = txn.ticket.task.0 as usize;
        let waits =
            |state: &&State| state.task.ticket == txn.ticket && state.waiting_since.is_some();
        if !self.all_cpus().contains(txn.cpu) {
            return Err(Refusal::Foreign);
        }
        if txn.slice.is_some_and(|slice| !super::SLICE_RANGE.contains(&slice)) {
            return Err(Refusal::Slice);
        }
        let state = self.jobs.get(index).filter(waits).ok_or(Refusal::Stale)?;
        if self.may_run(state, txn.cpu) { Ok(index) } else { Err(Refusal::Affinity) }
    }

    fn may_run(&self, state: &State, cpu: CpuId) -> bool {
        state.task.may_run_on(cpu)
            && self.plan.classes[usize::from(state.task.class)]
                .cpus
                .is_none_or(|cpus| cpus.contains(cpu))
    }

    /// The CPUs of this one's core that run a tenant other than the job's.
    fn rivals(&self, cpu: usize, job: usize) -> Vec<usize> {
        let differs = |other: &usize| {
            self.processors[*other].running.is_some_and(|(running, _)| {
                self.jobs[running].task.tenant != self.jobs[job].task.tenant
            })
        };
        let siblings = (0..self.cpus.len())
            .filter(|other| *other != cpu && self.cpus[*other].core == self.cpus[cpu].core);
        siblings.filter(|_| self.plan.exclusive).filter(differs).collect()
    }

    fn rank(&self, state: &State) -> (u8, u64) {
        let since = state.waiting_since.unwrap_or(self.now).0;
        let key = match self.plan.classes[usize::from(state.task.class)].order {
            Order::VirtualTime => state.vtime,
            Order::LeastService => state.task.runtime.0,
            Order::Fifo | Order::Deadline(_) | Order::Transactions => since,
        };
        (state.task.class, key)
    }

    fn dispatch(&mut self, cpu: usize) {
        let id = CpuId(cpu as u32);
        if self.processors[cpu].running.is_some_and(|(job, _)| !self.may_run(&self.jobs[job], id)) {
            self.stop(cpu);
        }
        let running = self.processors[cpu].running;
        let free = running.is_none_or(|(_, end)| end <= self.now);
        while let Some(txn) =
            self.processors[cpu].staged.front().copied().filter(|txn| free || txn.when == When::Now)
        {
            self.processors[cpu].staged.pop_front();
            self.processors[cpu].told_idle = false;
            match self.judge(&txn) {
                Ok(job) if txn.when == When::Next && !self.rivals(cpu, job).is_empty() => {
                    self.events.push(Event::Refused(txn.ticket, id, Refusal::CoreBusy))
                }
                Ok(job) => {
                    self.rivals(cpu, job).into_iter().for_each(|rival| self.stop(rival));
                    self.events.push(Event::Committed(txn.ticket, id));
                    return self.start(cpu, job, txn.slice);
                }
                Err(refusal) => self.events.push(Event::Refused(txn.ticket, id, refusal)),
            }
        }

        let waiting = (0..self.jobs.len()).filter(|job| {
            self.jobs[*job].waiting_since.is_some() && self.may_run(&self.jobs[*job], id)
        });
        let placed =
            |job: usize| self.plan.engine_class() == Some(self.jobs[job].task.class.into());
        let best = waiting
            .filter(|job| placed(*job) || self.rivals(cpu, *job).is_empty())
            .min_by_key(|job| self.rank(&self.jobs[*job]));
        match (best, running) {
            (Some(job), _) if placed(job) && free => self.stop(cpu),
            (Some(job), _) if placed(job) => {}
            (Some(job), None) => self.start(cpu, job, None),
            (Some(job), Some((present, _))) if self.displaces(job, present, free) => {
                self.start(cpu, job, None)
            }
            _ => {}
        }
        let processor = &mut self.processors[cpu];
        if processor.running.is_none()
            && self.plan.engine_class().is_some()
            && !std::mem::replace(&mut processor.told_idle, true)
        {
            self.events.push(Event::Idle(id));
        }
    }

    fn displaces(&self, job: usize, present: usize, slice_over: bool) -> bool {
        let (job, present) = (&self.jobs[job], &self.jobs[present]);
        let class = &self.plan.classes[usize::from(job.task.class)];
        let preempts = match class.order {
            _ if job.task.class != present.task.class => class.preempts_later,
            Order::LeastService => {
                class.preempts_own
                    && (present.task.runtime >= class.slice * 2
                        || job.waiting_since.is_some_and(|since| self.now - since >= class.slice))
            }
            Order::VirtualTime => class.preempts_own,
            _ => false,
        };
        self.rank(job) <= self.rank(present) && (slice_over || (job.task.woke && preempts))
    }

    fn stop(&mut self, cpu: usize) {
        if let Some((job, _)) = self.processors[cpu].running.take() {
            self.enqueue(job, false);
        }
    }

    fn start(&mut self, cpu: usize, job: usize, slice: Option<Span>) {
        self.stop(cpu);
        let state = &mut self.jobs[job];
        let class = usize::from(state.task.class);
        let waited = self.now - state.waiting_since.take().unwrap_or(self.now);
        state.longest_wait = state.longest_wait.max(waited);
        state.task.cpu = CpuId(cpu as u32);
        if self.plan.watch && self.plan.engine_class() != Some(class) {
            self.events.push(Event::Gone(state.task.ticket));
        }
        self.loads.1[class].dispatches += 1;
        self.loads.1[class].waited += waited;
        self.processors[cpu].running =
            Some((job, self.now + slice.unwrap_or(self.plan.classes[class].slice)));
    }
}
