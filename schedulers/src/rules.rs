//! A plan that is written in the config, as `[[sched.class]]` sections.

use serde::{Deserialize, Serialize};
use trimtab_policy::sched::{Class, Event, List, MAX_CLASSES, Names, Order, Plan, Ports};
use trimtab_policy::sched::{DEFAULT_LOAN, Sched, Share, Users};
use trimtab_policy::{CpuSet, Decisions, Patterns, Policy, Span, Time, did_you_mean, params};

/// The last class, for the tasks that no rule takes.
pub const REST: &str = "rest";

params! {
    /// Settings of [`Rules`].
    #[non_exhaustive]
    pub struct Params {
        /// The classes, in order of priority. A config has them as `[[sched.class]]` sections.
        class: Table = Table::default(),
        /// The most CPU time that a lock's holder gets in the class of a thread that waits for it.
        loan: Span = DEFAULT_LOAN => Span::ZERO..=Span::secs(1),
    }
}

/// The order within a class, as a config spells it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", try_from = "String")]
#[non_exhaustive]
pub enum Ordering {
    /// [`Order::VirtualTime`].
    #[default]
    Fair,
    /// [`Order::Fifo`].
    Fifo,
    /// [`Order::LeastService`].
    LeastService,
    /// [`Order::Deadline`].
    Deadline,
}

impl TryFrom<String> for Ordering {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match &*text.to_lowercase().replace(['_', '-', ' '], "") {
            "fair" | "virtualtime" => Ok(Self::Fair),
            "fifo" => Ok(Self::Fifo),
            "leastservice" => Ok(Self::LeastService),
            "deadline" => Ok(Self::Deadline),
            _ => {
                let advice = did_you_mean(&text, &["fair", "fifo", "least_service", "deadline"]);
                Err(format!("there is no order `{text}`; {advice}"))
            }
        }
    }
}

/// One class. docs/rules.md describes each key.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[sched.class]] section")]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Rule {
    pub name: String,
    pub threads: Option<Names>,
    pub processes: Option<Names>,
    pub users: Option<Users>,
    pub cgroups: Option<Patterns>,
    pub ports: Option<List<Ports>>,
    pub min_share: Option<Share>,
    pub max_share: Option<Share>,
    #[serde(default)]
    pub order: Ordering,
    pub deadline: Option<Span>,
    pub slice: Option<Span>,
    pub cpus: Option<CpuSet>,
    #[serde(default = "yes")]
    pub preempt: bool,
    #[serde(default)]
    pub whole_cores: bool,
}

fn yes() -> bool {
    true
}

impl Rule {
    /// Each key that chooses tasks and is given, with whether it is empty.
    fn conditions(&self) -> impl Iterator<Item = (&'static str, bool)> {
        let each = [
            ("threads", self.threads.as_ref().map(List::is_empty)),
            ("processes", self.processes.as_ref().map(List::is_empty)),
            ("users", self.users.as_ref().map(List::is_empty)),
            ("cgroups", self.cgroups.as_ref().map(|list| list.0.is_empty())),
            ("ports", self.ports.as_ref().map(List::is_empty)),
        ];
        each.into_iter().filter_map(|(key, empty)| Some((key, empty?)))
    }

    fn takes_all(&self) -> bool {
        self.conditions().next().is_none()
    }

    /// What a plan's own check cannot see.
    fn check(&self, earlier: &[Self]) -> Result<(), String> {
        let cpus = self.cpus.map(|cpus| ("cpus", cpus.is_empty()));
        if let Some((key, _)) = self.conditions().chain(cpus).find(|(_, empty)| *empty) {
            Err(format!("`{key}` is empty, so nothing could match; fill it in or leave it out"))
        } else if let Some(all) = earlier.iter().find(|rule| rule.takes_all()) {
            Err(format!(
                "no task can reach it, since the class {:?} before it names no threads, processes, users, cgroups or ports and so takes all; put that one last",
                all.name
            ))
        } else if earlier.len() + usize::from(!self.takes_all()) >= MAX_CLASSES {
            Err(format!("there can be at most {} classes before the last", MAX_CLASSES - 1))
        } else if self.name == REST && !self.takes_all() {
            Err(format!("`{REST}` is the class of the tasks that no other takes; rename it"))
        } else if self.deadline.is_some() && self.order != Ordering::Deadline {
            Err("`deadline` has no effect without order = \"deadline\"".to_owned())
        } else {
            Ok(())
        }
    }

    fn class(&self, enclave: CpuSet) -> Class {
        let (order, slice) = match self.order {
            Ordering::Fair => (Order::VirtualTime, Span::millis(3)),
            Ordering::Fifo => (Order::Fifo, Span::millis(3)),
            Ordering::LeastService => (Order::LeastService, Span::micros(30)),
            Ordering::Deadline => {
                (Order::Deadline(self.deadline.unwrap_or(Span::millis(10))), Span::millis(1))
            }
        };
        let mut class = Class::new(&self.name, order, self.slice.unwrap_or(slice));
        class.threads = self.threads.clone().unwrap_or_default();
        class.processes = self.processes.clone().unwrap_or_default();
        class.users = self.users.clone().unwrap_or_default();
        class.cgroups = self.cgroups.clone().unwrap_or_default();
        class.ports = self.ports.clone().unwrap_or_default();
        (class.min_share, class.max_share) = (self.min_share, self.max_share);
        // With all of its CPUs offline it must still run somewhere.
        class.cpus = self.cpus.map(|cpus| cpus & enclave).filter(|cpus| !cpus.is_empty());
        (class.preempts_later, class.preempts_own) = (self.preempt, self.preempt);
        class.whole_cores = self.whole_cores;
        class
    }
}

/// Rules that make a valid plan together.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Vec<Rule>")]
pub struct Table(Vec<Rule>);

impl Table {
    /// Adds a rule after the others, or says why it cannot stand there.
    pub fn push(&mut self, rule: Rule) -> Result<(), String> {
        rule.check(&self.0).map_err(|cause| format!("the class {:.40?}: {cause}", rule.name))?;
        self.0.push(rule);
        let checked = self.plan(CpuSet::ALL).check(&CpuSet::ALL);
        checked.map_err(|error| error.to_string()).inspect_err(|_| _ = self.0.pop())
    }

    /// In order of priority.
    pub fn rules(&self) -> &[Rule] {
        &self.0
    }

    fn plan(&self, enclave: CpuSet) -> Plan {
        let rest = Class::new(REST, Order::VirtualTime, Span::millis(3)).preemptive();
        let rest = (!self.0.iter().any(Rule::takes_all)).then_some(rest);
        let mut plan = Plan::new(self.0.iter().map(|rule| rule.class(enclave)).chain(rest));
        (plan.first_match, plan.default_class) = (true, plan.classes.len() - 1);
        plan
    }
}

impl TryFrom<Vec<Rule>> for Table {
    type Error = String;

    fn try_from(rules: Vec<Rule>) -> Result<Self, String> {
        let mut table = Self::default();
        rules.into_iter().try_for_each(|rule| table.push(rule)).map(|()| table)
    }
}

/// One plan, and no further word from the policy.
pub struct Rules(Params);

impl Policy for Rules {
    type Subsystem = Sched;
    type Params = Params;
    const NAME: &str = "rules";
    const PURPOSE: &str =
        "Runs the classes that the config lists, chosen by thread, process, user, cgroup or port.";

    fn new(params: Params, _seed: u64) -> Self {
        Self(params)
    }

    fn event(&mut self, _now: Time, event: &Event, out: &mut Decisions<Sched>) {
        if let Event::Start(cpus) = event {
            let mut plan = self.0.class.plan(cpus.iter().map(|cpu| cpu.id).collect());
            plan.loan = Some(self.0.loan);
            out.plan(plan);
        }
    }
}
