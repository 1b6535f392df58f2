//! Fair turns on whole cores for tenants such as virtual machines, after Tableau.
//!
//! A core goes to one tenant for a quantum, with that tenant's tasks committed to its CPUs as a
//! group. The tenant with the least core time goes next, unless another has waited too long.

use std::collections::{BTreeMap, VecDeque};

use trimtab_policy::sched::{Class, Event, Order, Plan, Refusal, Sched, Task, TenantId, Txn};
use trimtab_policy::{CpuId, Decisions, Patterns, Policy, Span, Time, params};

params! {
    /// Settings of [`Tableau`].
    pub struct Params {
        /// Each cgroup that one of these matches is a tenant. All other tasks together are one more.
        tenants: Patterns = "machine.slice/*".parse().unwrap_or_default(),
        /// How long a tenant keeps a core while others wait.
        quantum: Span = Span::millis(5) => Span::micros(100)..=Span::millis(50),
        /// A tenant that has had no core for this long gets the next, whatever it has had before.
        max_wait: Span = Span::millis(10),
    }
}

#[derive(Default)]
struct Tenant {
    core_time: Span,
    /// When it last had a core, or began to want one.
    served: Time,
    waiting: VecDeque<Task>,
}

#[derive(Default)]
struct Core {
    /// Each CPU, and whether it has a task.
    cpus: BTreeMap<CpuId, bool>,
    owner: TenantId,
    until: Time,
}

impl Core {
    fn is_busy(&self) -> bool {
        self.cpus.values().any(|busy| *busy)
    }

    fn suits(&self, task: &Task) -> bool {
        self.cpus.keys().any(|cpu| task.may_run_on(*cpu))
    }
}

/// Gang scheduling by transactions.
#[derive(Default)]
pub struct Tableau {
    params: Params,
    tenants: BTreeMap<TenantId, Tenant>,
    cores: Vec<Core>,
    staged: Vec<Task>,
    billed: Time,
}

impl Tableau {
    fn bill(&mut self, now: Time) {
        for core in self.cores.iter().filter(|core| core.is_busy()) {
            let tenant = self.tenants.entry(core.owner).or_default();
            tenant.core_time += now - self.billed;
            tenant.served = now;
        }
        self.billed = now;
    }

    fn admit(&mut self, now: Time, task: &Task) {
        // A tenant that has rested starts level with the others, and is forgotten in the end.
        let rested = |tenant: &Tenant| {
            tenant.waiting.is_empty() && now - tenant.served > self.params.quantum
        };
        self.tenants.retain(|_, tenant| !rested(tenant));
        let least = self.tenants.values().map(|tenant| tenant.core_time).min().unwrap_or_default();
        let new = || Tenant { core_time: least, served: now, waiting: VecDeque::new() };
        self.tenants.entry(task.tenant).or_insert_with(new).waiting.push_back(task.clone());
    }

    fn set_busy(&mut self, cpu: CpuId, busy: bool) {
        self.cores
            .iter_mut()
            .filter_map(|core| core.cpus.get_mut(&cpu))
            .for_each(|slot| *slot = busy);
    }
}

impl Policy for Tableau {
    type Subsystem = Sched;
    type Params = Params;
    const NAME: &str = "tableau";
    const PURPOSE: &str = "Gives tenants fair turns on whole cores, with a bounded wait.";

    fn new(params: Params, _seed: u64) -> Self {
        Self { params, ..Self::default() }
    }

    fn event(&mut self, now: Time, event: &Event, out: &mut Decisions<Sched>) {
        if now != self.billed {
            self.bill(now);
        }
        match event {
            Event::Start(cpus) => {
                let mut cores = BTreeMap::<CpuId, Core>::new();
                for cpu in cpus {
                    cores.entry(cpu.core).or_default().cpus.insert(cpu.id, false);
                }
                self.cores = cores.into_values().collect();
                // We end each turn ourselves. The slice only covers for an engine that is late.
                let mut plan = Plan::new([Class::new(
                    "tenants",
                    Order::Transactions,
                    self.params.quantum * 2,
                )]);
                plan.tenants = self.params.tenants.clone();
                (plan.exclusive, plan.prompt) = (true, true);
                out.plan(plan);
            }
            Event::Runnable(task) => self.admit(now, task),
            Event::Committed(ticket, cpu) => {
                self.staged.retain(|task| task.ticket != *ticket);
                self.set_busy(*cpu, true);
            }
            Event::Refused(ticket, cpu, refusal) => {
                let task = self.staged.extract_if(.., |task| task.ticket == *ticket).last();
                if let Some(task) = task.filter(|_| *refusal != Refusal::Stale) {
                    self.admit(now, &task);
                }
                self.set_busy(*cpu, false);
            }
            Event::Idle(cpu) => self.set_busy(*cpu, false),
            _ => {}
        }
    }

    fn decide(&mut self, now: Time, out: &mut Decisions<Sched>) {
        self.bill(now);
        // Free cores first, so that nobody is preempted while one is idle.
        self.cores.sort_by_key(Core::is_busy);
        for core in &mut self.cores {
            let turn_over = !core.is_busy() || now >= core.until;
            if turn_over {
                let owner = core.is_busy().then_some(core.owner);
                let wanting = self.tenants.iter().filter(|(id, tenant)| {
                    Some(**id) == owner || tenant.waiting.iter().any(|task| core.suits(task))
                });
                let overdue = |tenant: &Tenant| {
                    (now - tenant.served >= self.params.max_wait).then_some(tenant.served)
                };
                let next = wanting
                    .min_by_key(|(_, tenant)| (overdue(tenant).unwrap_or(now), tenant.core_time));
                let Some((next, _)) = next else { continue };
                if Some(*next) != owner {
                    core.cpus.values_mut().for_each(|busy| *busy = false);
                }
                (core.owner, core.until) = (*next, now + self.params.quantum);
            }
            let Some(tenant) = self.tenants.get_mut(&core.owner) else { continue };
            // A new turn also rotates the owner's own tasks.
            let open = core.cpus.iter_mut().filter(|(_, busy)| turn_over || !**busy);
            out.run_group(open.filter_map(|(cpu, busy)| {
                let first = tenant.waiting.iter().position(|task| task.may_run_on(*cpu))?;
                let task = tenant.waiting.remove(first)?;
                (*busy, tenant.served) = (true, now);
                self.staged.push(task.clone());
                Some(Txn::now(&task, *cpu))
            }));
        }
        if self.tenants.values().any(|tenant| !tenant.waiting.is_empty()) {
            self.cores
                .iter()
                .filter(|core| core.is_busy())
                .for_each(|core| out.wake_at(core.until));
        }
    }
}
