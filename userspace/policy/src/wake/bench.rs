//! Completion queues on a virtual clock, for testing wake policies without a kernel.
//!
//! It checks plans and moves of interrupts as the host does, and counts which wake-ups a plan boosts.
//!
//! It leaves out the scheduler. Wake-ups are counted by the tick and not run one by one, every CPU is
//! taken to be busy, and no quota, enclave or real-time task stands in a boost's way. So its
//! latencies are fixed figures, good for ranking plans and not for predicting them. It does not show
//! what boosts and polling cost other tasks, or what becomes of a thread that outlasts its slice.

use std::collections::BTreeMap;

use super::{Activity, Decision, Event, Irq, Plan, QueueId, Refusal, Source, Wake};
use crate::stepper::{Host, Stepper, transcript};
use crate::{CpuId, CpuSet, Patterns, Policy, Span, Time};

const TICK: Span = Span::millis(100);
const TICKS_PER_SECOND: u64 = 10;
/// How long an interrupt stays where it has been moved.
const DWELL: Span = Span::millis(500);
/// The latency of a boosted thread, and of one that waits its turn.
const BOOSTED: Span = Span::micros(5);
const QUEUED: Span = Span::millis(1);
/// What crossing to another CPU adds, and what polling saves.
const CROSSING: Span = Span::micros(5);
const POLLING: Span = Span::micros(2);

/// A queue's completions, and the thread that each one wakes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Load {
    /// By default an application's queue.
    pub source: Source,
    /// Wake-ups a second; by default 1,000.
    pub rate: u64,
    /// How long the thread runs each time; by default 10 µs.
    pub work: Span,
    /// The path of the thread's cgroup; by default the root.
    pub cgroup: String,
    /// Where the thread runs, unless a boost brings it to its completion; by default CPU 0.
    pub cpu: CpuId,
    /// It may run nowhere else.
    pub pinned: bool,
    /// What carries the completions. It starts on CPU 0. With none, they arrive on the thread's CPU.
    pub irq: Option<Irq>,
    /// The application has the shim, so on a CPU that polls its completions come as hand-offs.
    pub shim: bool,
}

impl Default for Load {
    fn default() -> Self {
        Self {
            source: Source::User,
            rate: 1000,
            work: Span::micros(10),
            cgroup: String::new(),
            cpu: CpuId(0),
            pinned: false,
            irq: None,
            shim: false,
        }
    }
}

/// A queue's wake-ups in the last run.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Outcome {
    /// All of them.
    pub wakeups: u64,
    /// Those that were boosted.
    pub boosted: u64,
    /// Those that the plan favours, but had no budget left for.
    pub over_budget: u64,
    /// Those on the CPU that took the completion.
    pub same_cpu: u64,
    /// Those that a dispatcher found by polling.
    pub polled: u64,
}

/// A queue's way through one tick.
struct Route {
    wakeups: u64,
    polled: bool,
    /// The CPU that takes its completions, and the one on which its thread runs if not boosted.
    taker: CpuId,
    home: CpuId,
    /// Where the plan would have it boosted.
    boost: Option<CpuId>,
}

#[derive(Default)]
struct Interrupt {
    /// Where someone other than the policy last put it.
    cpu: CpuId,
    /// Where the policy last put it and when, and whether someone has moved it since.
    steered: Option<(CpuId, Time)>,
    overridden: bool,
    known: bool,
    fixed: bool,
    obstacle: Option<Refusal>,
}

#[derive(Default)]
struct Machine {
    online: CpuSet,
    plan: Plan,
    queues: BTreeMap<QueueId, (Load, Outcome)>,
    irqs: BTreeMap<Irq, Interrupt>,
    ticked_at: Time,
}

impl Machine {
    fn or_online(&self, cpu: CpuId) -> CpuId {
        self.online.iter().next().filter(|_| !self.online.contains(cpu)).unwrap_or(cpu)
    }

    fn irq_cpu(&self, irq: Irq) -> CpuId {
        let cpu = |it: &Interrupt| it.steered.filter(|_| !it.overridden).map_or(it.cpu, |to| to.0);
        self.or_online(self.irqs.get(&irq).map(cpu).unwrap_or_default())
    }

    fn route(&self, load: &Load, now: Time) -> Route {
        let (plan, home) = (&self.plan, self.or_online(load.cpu));
        let polled = load.shim && load.source == Source::User && plan.poll.contains(home);
        let handed = polled || load.source == Source::Handoff;
        let taker = load.irq.filter(|_| !handed).map_or(home, |irq| self.irq_cpu(irq));
        let covers = |patterns: &Patterns| patterns.closest(&load.cgroup).is_some();
        let favoured = match load.source {
            Source::Kernel => plan.workers,
            _ if handed => {
                covers(&plan.handoff) || (plan.poll.contains(taker) && covers(&plan.cgroups))
            }
            _ => covers(&plan.cgroups),
        };
        let boost = (favoured && plan.budget > Span::ZERO).then_some(if load.pinned {
            home
        } else {
            taker
        });
        // By the place of the tick in its second, so that a rate under ten is not rounded away.
        let nth = now.0 / TICK.0 % TICKS_PER_SECOND;
        let wakeups = load.rate / TICKS_PER_SECOND + u64::from(nth < load.rate % TICKS_PER_SECOND);
        Route { wakeups, polled, taker, home, boost }
    }

    fn tick(&mut self, now: Time, events: &mut Vec<Event>) {
        let routes: Vec<Route> =
            self.queues.values().map(|(load, _)| self.route(load, now)).collect();
        let mut asked = BTreeMap::<CpuId, Span>::new();
        for ((load, _), route) in self.queues.values().zip(&routes) {
            if let Some(cpu) = route.boost {
                *asked.entry(cpu).or_default() += load.work.min(self.plan.slice) * route.wakeups;
            }
        }
        let budget = (TICK * self.plan.budget.0).0 / self.plan.period.0.max(1);
        for ((&queue, (load, outcome)), route) in self.queues.iter_mut().zip(routes) {
            let Route { wakeups, polled, taker, home, boost } = route;
            if wakeups == 0 {
                continue;
            }
            let boosted = boost.map_or(0, |cpu| match asked[&cpu].0 {
                asked if asked > budget => wakeups.saturating_mul(budget) / asked,
                _ => wakeups,
            });
            let (queued, there) = (wakeups - boosted, boost.unwrap_or(home));
            let on = |cpu| u64::from(cpu == there) * boosted + u64::from(cpu == home) * queued;
            let same_cpu = on(taker);
            outcome.wakeups += wakeups;
            outcome.boosted += boosted;
            outcome.over_budget += boost.map_or(0, |_| queued);
            outcome.same_cpu += same_cpu;
            outcome.polled += u64::from(polled) * wakeups;

            let source = if polled { Source::Handoff } else { load.source };
            let irq = load.irq.filter(|_| source != Source::Handoff);
            irq.into_iter().for_each(|irq| self.irqs.entry(irq).or_default().known = true);
            let waited = BOOSTED * boosted + QUEUED * queued + CROSSING * (wakeups - same_cpu);
            events.push(Event::Activity(Activity {
                queue,
                source,
                wakeups,
                same_cpu,
                latency: Span(waited.0 / wakeups) - POLLING * u64::from(polled),
                thread_cpu: [there, home].into_iter().find(|cpu| on(*cpu) * 4 >= wakeups * 3),
                irq,
            }));
        }
    }

    fn steer(&mut self, irq: Irq, cpu: CpuId, now: Time) -> Option<Refusal> {
        let Some(it) = self.irqs.get_mut(&irq).filter(|it| it.known) else {
            return Some(Refusal::Unknown);
        };
        if !self.online.contains(cpu) {
            return Some(Refusal::Offline);
        }
        if it.obstacle.is_some() || it.steered.is_some_and(|(_, at)| now - at < DWELL) {
            return it.obstacle.or(Some(Refusal::TooSoon));
        }
        if it.steered.is_some_and(|(ours, _)| it.overridden && ours != it.cpu) {
            (it.steered, it.obstacle) = (None, Some(Refusal::Taken));
        } else if it.fixed {
            it.obstacle = Some(Refusal::Fixed);
        } else {
            (it.steered, it.overridden) = (Some((cpu, now)), false);
        }
        it.obstacle
    }
}

impl Host<Wake> for Machine {
    fn tend(&mut self, now: Time, events: &mut Vec<Event>) -> Time {
        if self.ticked_at + TICK <= now {
            self.ticked_at = now;
            self.tick(now, events);
        }
        self.ticked_at + TICK
    }

    fn take(&mut self, now: Time, decision: &Decision, events: &mut Vec<Event>) {
        match decision {
            Decision::Plan(plan) if plan.is_valid() => self.plan = (**plan).clone(),
            Decision::Plan(_) => events.push(Event::PlanRefused(Refusal::Bounds)),
            Decision::Steer(irq, cpu) => {
                events.extend(self.steer(*irq, *cpu, now).map(|why| Event::Refused(*irq, why)));
            }
        }
    }
}

/// Runs one policy over queues. The first run begins with the briefing.
///
/// It has no scheduler, so the latencies that the policy hears rank plans and predict nothing. A
/// method that is given a queue which is not there panics.
pub struct Bench {
    stepper: Stepper<Wake>,
    machine: Machine,
}

impl Bench {
    /// Starts a policy on a machine of so many CPUs.
    pub fn new<P: Policy<Subsystem = Wake>>(params: P::Params, cpus: u32) -> Self {
        let mut bench = Self { stepper: Stepper::new::<P>(params), machine: Machine::default() };
        bench.set_online((0..cpus).map(CpuId).collect());
        bench
    }

    /// Changes which CPUs are online. An interrupt that was moved to one that goes is put back.
    pub fn set_online(&mut self, cpus: CpuSet) {
        assert!(!cpus.is_empty(), "a machine needs at least one CPU");
        if std::mem::replace(&mut self.machine.online, cpus) != cpus {
            self.stepper.pending.push(Event::Cpus(cpus));
        }
        for irq in self.machine.irqs.values_mut() {
            irq.steered.take_if(|(cpu, _)| !cpus.contains(*cpu));
        }
    }

    /// Adds a queue.
    pub fn add(&mut self, load: Load) -> QueueId {
        let id = QueueId(self.machine.queues.len() as u64 + 1);
        self.machine.queues.insert(id, (load, Outcome::default()));
        id
    }

    /// A queue's load, to change between runs. At a rate of 0 it is as good as gone.
    pub fn load(&mut self, id: QueueId) -> &mut Load {
        &mut self.machine.queues.get_mut(&id).expect("no such queue").0
    }

    /// Moves an interrupt behind the policy's back, as irqbalance does.
    pub fn move_irq(&mut self, irq: Irq, cpu: CpuId) {
        let it = self.machine.irqs.entry(irq).or_default();
        (it.cpu, it.overridden) = (cpu, true);
    }

    /// Makes an interrupt one that the kernel does not let the policy move.
    pub fn fix_irq(&mut self, irq: Irq) {
        self.machine.irqs.entry(irq).or_default().fixed = true;
    }

    /// Advances the clock. Wake-ups are counted at each 100 ms.
    pub fn run(&mut self, span: Span) {
        self.machine.queues.values_mut().for_each(|(_, outcome)| *outcome = Outcome::default());
        self.stepper.run(&mut self.machine, span);
    }

    /// The plan that is in force.
    pub fn plan(&self) -> &Plan {
        &self.machine.plan
    }

    /// The CPU that takes an interrupt now.
    pub fn irq_cpu(&self, irq: Irq) -> CpuId {
        self.machine.irq_cpu(irq)
    }

    /// A queue's wake-ups in the last run.
    pub fn outcome(&self, id: QueueId) -> Outcome {
        self.machine.queues.get(&id).expect("no such queue").1
    }

    transcript!(Event::Refused(_, refusal) | Event::PlanRefused(refusal) => refusal);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stepper::tests::Mute;

    const IRQ: Irq = Irq(40);

    fn say(bench: &mut Bench, decision: Decision) -> Vec<Refusal> {
        bench.stepper.say(&mut bench.machine, decision);
        bench.refusals()
    }

    fn steer(bench: &mut Bench, cpu: u32) -> Vec<Refusal> {
        say(bench, Decision::Steer(IRQ, CpuId(cpu)))
    }

    fn plan() -> Plan {
        Plan {
            cgroups: "db".parse().unwrap(),
            slice: Span::micros(100),
            budget: Span::millis(1),
            period: Span::millis(10),
            ..Plan::default()
        }
    }

    fn with_an_interrupt() -> Bench {
        let mut bench = Bench::new::<Mute<Wake>>((), 4);
        bench.add(Load { irq: Some(IRQ), ..Load::default() });
        assert_eq!(steer(&mut bench, 1), [Refusal::Unknown]);
        bench.run(TICK);
        bench
    }

    #[test]
    fn a_plan_out_of_bounds_leaves_the_last_one_standing() {
        let mut bench = Bench::new::<Mute<Wake>>((), 1);
        assert_eq!(say(&mut bench, Decision::Plan(plan().into())), []);
        let greedy = Plan { budget: Span::millis(10), ..plan() };
        assert_eq!(say(&mut bench, Decision::Plan(greedy.into())), [Refusal::Bounds]);
        assert_eq!(*bench.plan(), plan());
    }

    #[test]
    fn an_interrupt_moves_to_online_cpus_twice_a_second_until_someone_takes_it() {
        let mut bench = with_an_interrupt();
        assert_eq!(steer(&mut bench, 4), [Refusal::Offline]);
        assert_eq!(steer(&mut bench, 3), []);
        assert_eq!((steer(&mut bench, 2), bench.irq_cpu(IRQ)), (vec![Refusal::TooSoon], CpuId(3)));
        bench.set_online("0-2".parse().unwrap());
        assert_eq!((bench.irq_cpu(IRQ), steer(&mut bench, 2)), (CpuId(0), vec![]));
        bench.move_irq(IRQ, CpuId(1));
        bench.run(DWELL);
        assert_eq!((steer(&mut bench, 0), bench.irq_cpu(IRQ)), (vec![Refusal::Taken], CpuId(1)));
    }

    #[test]
    fn a_fixed_interrupt_stays() {
        let mut bench = with_an_interrupt();
        bench.fix_irq(IRQ);
        assert_eq!((steer(&mut bench, 1), bench.irq_cpu(IRQ)), (vec![Refusal::Fixed], CpuId(0)));
    }

    #[test]
    fn boosts_go_to_whom_the_plan_names_and_end_with_each_cpus_budget() {
        let mut bench = Bench::new::<Mute<Wake>>((), 2);
        let db = Load { cgroup: "db/a".into(), cpu: CpuId(1), irq: Some(IRQ), ..Load::default() };
        let ids = [
            db.clone(),
            Load { pinned: true, rate: 2000, work: Span::millis(5), ..db.clone() },
            Load { cgroup: "web".into(), rate: 3, ..db.clone() },
            Load { source: Source::Kernel, ..db.clone() },
            Load { source: Source::Handoff, ..db },
        ]
        .map(|load| bench.add(load));
        say(&mut bench, Decision::Plan(plan().into()));
        bench.run(Span::secs(1));
        let counts = ids
            .map(|id| bench.outcome(id))
            .map(|it| [it.wakeups, it.boosted, it.over_budget, it.same_cpu]);
        let expected = [
            [1000, 1000, 0, 1000],
            [2000, 1000, 1000, 0],
            [3, 0, 0, 0],
            [1000, 0, 0, 0],
            [1000, 0, 0, 1000],
        ];
        assert_eq!(counts, expected);
    }
}
