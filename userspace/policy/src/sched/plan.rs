//! Plans: classes of tasks, their order, and who preempts whom.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use super::{List, Names, Ports, Share, Users};
use crate::{CpuSet, Patterns, Span};

/// The most classes in a plan.
pub const MAX_CLASSES: usize = 8;
const MAX_PATTERNS: usize = 1024;
const MAX_MATCHES: usize = super::wire::abi::TT_MAX_MATCHES as usize;

/// The slices that the host accepts. Below this range a CPU would do little but switch.
pub const SLICE_RANGE: RangeInclusive<Span> = Span::micros(10)..=Span::millis(100);

/// What [`Plan::loan`] is unless a plan says.
pub const DEFAULT_LOAN: Span = Span::millis(50);

const LOAN_RANGE: RangeInclusive<Span> = Span::ZERO..=Span::secs(1);
const FEEDBACK_RANGE: RangeInclusive<Span> = Span::millis(1)..=Span::secs(10);
const DEADLINE_RANGE: RangeInclusive<Span> = Span::ZERO..=Span::secs(10);

/// The order in which a class's tasks run.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Order {
    /// As they arrive.
    Fifo,
    /// Least CPU time over weight first, down the cgroup tree. Sleep earns up to one slice of credit.
    VirtualTime,
    /// Least CPU time first, since waking or taking a request from a socket. Tasks that have had 16
    /// slices take long turns, by weight.
    LeastService,
    /// Earliest first. A task is due when its hint says or, with none, this long after it begins to wait.
    Deadline(Span),
    /// As the policy says, task by task. A plan may have one such class.
    Transactions,
}

/// Tasks that are treated alike.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Class {
    /// For `status` and `top`: up to 15 bytes.
    pub name: String,
    /// Who goes first within the class.
    pub order: Order,
    /// How long a task runs while others wait.
    pub slice: Span,
    /// The cgroups whose tasks belong here.
    pub cgroups: Patterns,
    /// Other cgroups whose threads may claim this class by a hint.
    pub claimants: Patterns,
    /// Where its tasks run. `None` is the whole enclave.
    pub cpus: Option<CpuSet>,
    /// Whether a waking task preempts those of later classes.
    pub preempts_later: bool,
    /// Whether a waking task preempts one of its own class that the order puts behind it.
    pub preempts_own: bool,
    /// The least frequency to ask for while its tasks run, in percent of the CPU's highest. Only the
    /// governor schedutil heeds this and the next.
    #[serde(default)]
    pub min_speed: Option<u8>,
    /// The most.
    #[serde(default)]
    pub max_speed: Option<u8>,
    /// Whether its tasks keep to the same few CPUs, little ones first, so that the others can sleep.
    /// A task still never waits while a CPU is idle.
    #[serde(default)]
    pub packs: bool,
    /// The names of the threads that belong here. With this or any of the next three, a plan goes by
    /// [`Plan::first_match`].
    #[serde(default)]
    pub threads: Names,
    /// The names of their processes.
    #[serde(default)]
    pub processes: Names,
    /// Their effective users.
    #[serde(default)]
    pub users: Users,
    /// The TCP or UDP ports from which they have taken their requests.
    #[serde(default)]
    pub ports: List<Ports>,
    /// While it has had less of the enclave's CPU time than this, it goes before the other classes.
    #[serde(default)]
    pub min_share: Option<Share>,
    /// While it has had more, it goes after them. It still gets the time that nobody else wants.
    #[serde(default)]
    pub max_share: Option<Share>,
    /// Whether later classes are kept off the SMT siblings of a CPU while it runs there.
    #[serde(default)]
    pub whole_cores: bool,
}

impl Class {
    /// A class that preempts nobody and that no cgroup belongs to.
    pub fn new(name: &str, order: Order, slice: Span) -> Self {
        Self {
            name: name.to_owned(),
            order,
            slice,
            cgroups: Patterns::default(),
            claimants: Patterns::default(),
            cpus: None,
            preempts_later: false,
            preempts_own: false,
            min_speed: None,
            max_speed: None,
            packs: false,
            threads: List::default(),
            processes: List::default(),
            users: List::default(),
            ports: List::default(),
            min_share: None,
            max_share: None,
            whole_cores: false,
        }
    }

    /// Sets [`Self::threads`].
    #[must_use]
    pub fn threads(self, threads: &Names) -> Self {
        Self { threads: threads.clone(), ..self }
    }

    /// Sets [`Self::processes`].
    #[must_use]
    pub fn processes(self, processes: &Names) -> Self {
        Self { processes: processes.clone(), ..self }
    }

    /// Sets [`Self::users`].
    #[must_use]
    pub fn users(self, users: &Users) -> Self {
        Self { users: users.clone(), ..self }
    }

    /// Sets [`Self::ports`].
    #[must_use]
    pub fn ports(self, ports: &List<Ports>) -> Self {
        Self { ports: ports.clone(), ..self }
    }

    /// Sets [`Self::min_share`].
    #[must_use]
    pub fn at_least(self, share: Share) -> Self {
        Self { min_share: Some(share), ..self }
    }

    /// Sets [`Self::max_share`].
    #[must_use]
    pub fn at_most(self, share: Share) -> Self {
        Self { max_share: Some(share), ..self }
    }

    /// Sets [`Self::whole_cores`].
    #[must_use]
    pub fn whole_cores(self) -> Self {
        Self { whole_cores: true, ..self }
    }

    /// How many names, users and ranges of ports it has.
    pub fn conditions(&self) -> usize {
        self.threads.0.len() + self.processes.0.len() + self.users.0.len() + self.ports.0.len()
    }

    /// Sets [`Self::cgroups`].
    #[must_use]
    pub fn cgroups(self, cgroups: &Patterns) -> Self {
        Self { cgroups: cgroups.clone(), ..self }
    }

    /// Sets [`Self::claimants`].
    #[must_use]
    pub fn claimants(self, claimants: &Patterns) -> Self {
        Self { claimants: claimants.clone(), ..self }
    }

    /// Sets [`Self::cpus`].
    #[must_use]
    pub fn on(self, cpus: CpuSet) -> Self {
        Self { cpus: Some(cpus), ..self }
    }

    /// Sets [`Self::min_speed`] and [`Self::max_speed`]. `0..=100` is no bound.
    #[must_use]
    pub fn speed(self, percent: RangeInclusive<u8>) -> Self {
        let (least, most) = percent.into_inner();
        Self {
            min_speed: (least != 0).then_some(least),
            max_speed: (most != 100).then_some(most),
            ..self
        }
    }

    /// Sets both [`Self::preempts_later`] and [`Self::preempts_own`].
    #[must_use]
    pub fn preemptive(self) -> Self {
        Self { preempts_later: true, preempts_own: true, ..self }
    }
}

/// How BPF schedules an enclave until the next plan.
///
/// Affinity, `cpu.max`, `cpu.weight` and the bound on waiting hold whatever a plan says.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Plan {
    /// In order of priority: a CPU serves the first that has a task waiting.
    pub classes: Vec<Class>,
    /// The index of the class for tasks that belong to no other.
    pub default_class: usize,
    /// Whether threads may choose their class by a hint. Any may step down to a later class.
    pub hints: bool,
    /// Each cgroup that one of these matches is a tenant.
    pub tenants: Patterns,
    /// Whether the CPUs of a core run one tenant at a time.
    pub exclusive: bool,
    /// Whether the policy hears of each waiting task at once. Otherwise it hears when a CPU needs it.
    pub prompt: bool,
    /// Whether the policy hears of the tasks of every class, in batches.
    pub watch: bool,
    /// How often the policy hears each class's load. If it then stalls, the built-in plan takes over.
    pub feedback: Option<Span>,
    /// Whether a task is in the first class whose every condition it meets, of cgroups, threads,
    /// processes, users and ports. A class with none has only the tasks that default to it or claim it.
    /// Otherwise a task is in the class whose cgroups cover it most closely.
    #[serde(default)]
    pub first_match: bool,
    /// The most CPU time that a lock's holder gets in the class of a task that sleeps on the lock.
    /// `None` is [`DEFAULT_LOAN`], and zero lends nothing.
    #[serde(default)]
    pub loan: Option<Span>,
    /// Whether [`Order::LeastService`] counts only from a wake-up, and not from a new request too.
    /// That spares every read from a socket a hook.
    #[serde(default)]
    pub ignores_requests: bool,
    /// Whether the policy hears who each thread is, when that changes, when it exits, and who wakes it.
    #[serde(default)]
    pub threads: bool,
    /// Whether each class's load has percentiles of its waits.
    #[serde(default)]
    pub percentiles: bool,
}

impl Plan {
    /// A plan whose first class is the default, and that asks for no events.
    pub fn new(classes: impl IntoIterator<Item = Class>) -> Self {
        Self {
            classes: classes.into_iter().collect(),
            default_class: 0,
            hints: false,
            tenants: Patterns::default(),
            exclusive: false,
            prompt: false,
            watch: false,
            feedback: None,
            first_match: false,
            loan: None,
            ignores_requests: false,
            threads: false,
            percentiles: false,
        }
    }

    /// Whether it goes by [`Self::first_match`], as asked or because a class needs that.
    pub fn takes_first_match(&self) -> bool {
        self.first_match || self.classes.iter().any(|class| class.conditions() > 0)
    }

    /// What BPF runs when there is no engine.
    pub fn built_in() -> Self {
        Self::new([Class::new("fair", Order::VirtualTime, Span::millis(3)).preemptive()])
    }

    /// The index of the class ordered by transactions.
    pub fn engine_class(&self) -> Option<usize> {
        self.classes.iter().position(|class| class.order == Order::Transactions)
    }

    /// The check that the host makes, for an enclave with these CPUs.
    pub fn check(&self, enclave: &CpuSet) -> Result<(), PlanError> {
        let within = |what: &str, value: Span, range: &RangeInclusive<Span>| {
            let (what, least, most) = (what.to_owned(), *range.start(), *range.end());
            if range.contains(&value) {
                Ok(())
            } else {
                Err(PlanError::Range { what, value, least, most })
            }
        };
        if !(1..=MAX_CLASSES).contains(&self.classes.len())
            || self.default_class >= self.classes.len()
        {
            return Err(PlanError::Classes);
        }
        let patterns =
            self.classes.iter().map(|class| class.cgroups.0.len() + class.claimants.0.len());
        if patterns.sum::<usize>() + self.tenants.0.len() > MAX_PATTERNS {
            return Err(PlanError::Patterns);
        }
        if self.classes.iter().map(Class::conditions).sum::<usize>() > MAX_MATCHES {
            return Err(PlanError::Conditions);
        }
        within("loan", self.loan.unwrap_or_default(), &LOAN_RANGE)?;
        let mut promised = Share::default();
        for (index, class) in self.classes.iter().enumerate() {
            let (least, most) = (class.min_share.unwrap_or_default(), class.max_share);
            promised.0 = promised.0.saturating_add(least.0);
            if most.is_some_and(|most| most < least || most > Share::ALL) {
                return Err(PlanError::Share(class.name.chars().take(40).collect()));
            } else if promised > Share::ALL {
                return Err(PlanError::Promised);
            }
            let earlier = &self.classes[..index];
            let plain = class
                .name
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
            if !plain
                || !(1..=15).contains(&class.name.len())
                || earlier.iter().any(|other| other.name == class.name)
            {
                return Err(PlanError::Name(class.name.chars().take(40).collect()));
            }
            within("slice", class.slice, &SLICE_RANGE)?;
            let most = class.max_speed.unwrap_or(100);
            if !(1..=100).contains(&most) || class.min_speed > Some(most) {
                return Err(PlanError::Speed(class.name.clone()));
            }
            match class.order {
                Order::Deadline(deadline) => within("deadline", deadline, &DEADLINE_RANGE)?,
                Order::Transactions if self.engine_class() != Some(index) => {
                    return Err(PlanError::Engines);
                }
                _ => {}
            }
            if class.cpus.is_some_and(|cpus| !(cpus - *enclave).is_empty()) {
                return Err(PlanError::Foreign(class.name.clone()));
            }
            if let Some(twice) = class
                .cgroups
                .0
                .iter()
                .find(|cgroup| earlier.iter().any(|other| other.cgroups.0.contains(cgroup)))
                .filter(|_| !self.takes_first_match())
            {
                return Err(PlanError::Cgroup(twice.to_string()));
            }
        }
        self.feedback
            .map_or(Ok(()), |interval| within("feedback interval", interval, &FEEDBACK_RANGE))
    }
}

/// Why the host refuses a plan.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum PlanError {
    /// The policy did not answer the start with a plan.
    #[error("the policy made no plan when it started")]
    Missing,
    /// Too few or too many classes, or no such default.
    #[error("a plan needs 1 to {MAX_CLASSES} classes, its default among them")]
    Classes,
    /// A class's name is unusable.
    #[error("the class name {0:?} must be unique, and 1 to 15 letters, digits, - or _")]
    Name(String),
    /// A length of time is out of bounds.
    #[error("a {what} of {value} is out of range; choose from {least} to {most}")]
    Range {
        /// Which.
        what: String,
        /// What the plan has.
        value: Span,
        /// The lower bound.
        least: Span,
        /// The upper bound.
        most: Span,
    },
    /// Two classes are ordered by transactions.
    #[error("only one class may be ordered by transactions")]
    Engines,
    /// A class has CPUs of another enclave.
    #[error("the class {0:?} has CPUs outside its enclave")]
    Foreign(String),
    /// Two classes name one cgroup.
    #[error("the cgroup {0:?} is in two classes; keep it in one")]
    Cgroup(String),
    /// The kernel could not take the plan.
    #[error("the kernel did not take the plan: {0}")]
    Kernel(String),
    /// Matching them would take too long.
    #[error("a plan can have at most {MAX_PATTERNS} cgroup patterns")]
    Patterns,
    /// A class's bounds on frequency make no range.
    #[error("the class {0:?} needs a max_speed from 1 to 100, and a min_speed no higher")]
    Speed(String),
    /// BPF has no room for them.
    #[error("a plan can have at most {MAX_MATCHES} names, users and ranges of ports in all")]
    Conditions,
    /// A class's bounds on its share make no range.
    #[error("the class {0:?} needs a max_share of at most 100%, and a min_share no higher")]
    Share(String),
    /// The least shares cannot all be had.
    #[error("the classes' min_share add up to more than 100%")]
    Promised,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_bound_is_checked() {
        let cpus = "0-1".parse().unwrap();
        let class = |name| Class::new(name, Order::Transactions, Span::millis(1));
        let fifo = |name| Class::new(name, Order::Fifo, Span::millis(1));
        let web = "web".parse().unwrap();
        let check = |classes: &[Class]| Plan::new(classes.to_vec()).check(&cpus);

        assert_eq!(Plan::built_in().check(&cpus), Ok(()));
        for (least, most) in [(0, 0), (60, 50), (0, 101), (101, 100)] {
            assert_eq!(check(&[fifo("a").speed(least..=most)]), Err(PlanError::Speed("a".into())));
        }
        let [little, most] = [41, 60].map(Share::percent);
        let backwards = fifo("a").at_least(most).at_most(little);
        assert_eq!(check(&[backwards]), Err(PlanError::Share("a".into())));
        assert_eq!(
            check(&[fifo("a").at_least(most), fifo("b").at_least(little)]),
            Err(PlanError::Promised)
        );
        let names = |count| vec!["w*"; count].join(",").parse().unwrap();
        assert_eq!(check(&[fifo("a").threads(&names(129))]), Err(PlanError::Conditions));
        assert_eq!(
            check(&[fifo("a").cgroups(&web).threads(&names(128)), fifo("b").cgroups(&web)]),
            Ok(())
        );
        assert_eq!(check(&[]), Err(PlanError::Classes));
        assert_eq!(check(&[class("a"), class("b")]), Err(PlanError::Engines));
        assert_eq!(check(&[fifo("a"), fifo("a")]), Err(PlanError::Name("a".into())));
        assert_eq!(check(&[fifo("\x1b[2J")]), Err(PlanError::Name("\x1b[2J".into())));
        assert_eq!(
            check(&[fifo("a").on("2".parse().unwrap())]),
            Err(PlanError::Foreign("a".into()))
        );
        assert_eq!(
            check(&[fifo("a").cgroups(&web), fifo("b").cgroups(&web)]),
            Err(PlanError::Cgroup("web".into()))
        );
        assert_eq!(
            check(&[Class::new("a", Order::Fifo, Span::ZERO)]).unwrap_err().to_string(),
            "a slice of 0s is out of range; choose from 10us to 100ms"
        );
    }
}
