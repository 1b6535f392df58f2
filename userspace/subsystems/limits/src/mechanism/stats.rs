//! What the limits mechanism says of itself, for `status` and `why`. The fields are a contract.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use trimtab_policy::limits::{Reason, Refusal};
use trimtab_policy::{Bytes, Cpus, Time};

use super::Limiter;
use super::member::{Cause, Member, RESOURCES, Resource};
use trimtab_machinery::cgroups::Cgroup;
use trimtab_machinery::{Remark, now};

trimtab_machinery::counters! {
    /// Since the subsystem started.
    pub struct Counters {
        /// CPU periods in which a member ran.
        periods,
        /// Those that it ended throttled.
        throttled_periods,
        /// Times that a member ran out of a quota, if only for a moment.
        exhaustions,
        /// CPU time that writes of cpu.max gave away, which the budgets paid for.
        refill_ns,
        /// Times that a member was seen at its memory limit.
        breaches,
        /// Times that memory.max was lowered to end a crawl.
        hard_limits,
        /// Members' processes that the kernel killed for want of memory.
        oom_kills,
        /// Limits that were moved.
        changes,
        /// Times that someone else wrote a file that Trimtab had.
        outside_changes,
        /// Writes that the kernel refused.
        failed_writes,
        /// Reports that did not fit in the ring.
        events_dropped,
    }
}

/// One resource of an application.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Total<T> {
    /// As configured.
    pub budget: T,
    /// The sum of the members' limits.
    pub limit: T,
    /// The sum of their use.
    pub used: T,
}

/// A member. CPU is in CPUs, and memory in bytes.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
#[allow(missing_docs)]
pub struct MemberStats {
    pub cgroup: String,
    pub cpu_limit: Option<f64>,
    /// In its last period.
    pub cpu_used: f64,
    pub periods: u64,
    pub throttled_periods: u64,
    pub exhaustions: u64,
    pub memory_limit: Option<u64>,
    pub memory_used: u64,
    pub memory_pinned: u64,
    pub breaches: u64,
    pub oom_kills: u64,
    /// What keeps a limit of its from being managed.
    pub notes: Vec<String>,
}

/// An application.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
#[allow(missing_docs)]
pub struct AppStats {
    pub name: String,
    pub cpu: Option<Total<f64>>,
    pub memory: Option<Total<u64>>,
    pub members: Vec<MemberStats>,
}

/// The whole subsystem.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct LimitsStats {
    /// Why nothing is being limited, if so.
    pub halted: Option<String>,
    /// False under a sched_ext scheduler that is not Trimtab's.
    pub cpu_enforced: bool,
    /// What an operator should know of, apart from the members' own notes.
    pub warnings: Vec<String>,
    /// See [`Counters`].
    #[serde(flatten)]
    pub counters: Counters,
    /// Decisions that were not carried out as they stood.
    pub refused: BTreeMap<Refusal, u64>,
    /// In the config's order.
    pub apps: Vec<AppStats>,
}

impl Cause {
    fn words(self) -> &'static str {
        match self {
            Self::Policy(Reason::Pressure) => "it ran into its limit",
            Self::Policy(Reason::Growth) => "its use was rising",
            Self::Policy(Reason::Slack) => "it had more than it used",
            Self::Policy(Reason::Idle) => "it was idle",
            Self::Policy(Reason::Refaults) => "it was reading back what had been evicted",
            Self::Policy(_) => "another member needed it",
            Self::Budget => "that is its fair part of a budget that has run out",
            Self::Floor => "that is its floor",
            Self::Ceiling => "that is its ceiling",
            Self::InUse => "it has nearly that much that cannot be dropped",
            Self::Start => "that is its starting value",
            Self::Call => "a call to it was expected",
            Self::Fallback => "no policy was deciding, so the budget was split evenly",
        }
    }
}

impl Limiter {
    pub(super) fn scheduler_warning(&self) -> Option<String> {
        let name = self.foreign_scheduler.as_ref()?;
        Some(format!(
            "CPU limits are not enforced, because the sched_ext scheduler {name:?} is attached"
        ))
    }

    fn notes(&self, member: &Member) -> Vec<String> {
        let note = |resource: Resource| {
            self.configured(member.app, resource)?;
            let (dial, file) = (&member.dials[resource as usize], resource.file().name());
            let (controller, property) =
                [("cpu", "CPUWeight=100"), ("memory", "MemoryAccounting=yes")][resource as usize];
            match dial.theirs {
                _ if !member.has_controller(resource) => Some(format!(
                    "has no {controller} controller; enable it in the parent's cgroup.subtree_control, or give its unit {property}"
                )),
                Some(Time(u64::MAX)) => Some(format!(
                    "has its {file} from someone else, until they write \"max\" or Trimtab reloads"
                )),
                Some(_) => Some(format!(
                    "has its {file} left alone for a minute, because something keeps putting it back"
                )),
                None => Some(dial.failure.as_ref()?.0.clone()),
            }
        };
        let grace = (member.grace > 0)
            .then(|| "was over its memory ceiling already, and may keep what it had".to_owned());
        let stuck = member.stuck.then(|| super::crawl::STUCK.to_owned());
        RESOURCES.into_iter().filter_map(note).chain(grace).chain(stuck).collect()
    }

    fn member_stats(&self, member: &Member, now: Time) -> MemberStats {
        MemberStats {
            cgroup: member.cgroup.path.clone(),
            cpu_limit: self.limit_of(member, Resource::Cpu).map(|limit| Cpus(limit).into()),
            cpu_used: member.cpu_used(now).into(),
            periods: member.periods,
            throttled_periods: member.throttled_periods,
            exhaustions: member.exhaustions,
            memory_limit: self.limit_of(member, Resource::Memory),
            memory_used: member.usage.total.0,
            memory_pinned: member.usage.pinned.0,
            breaches: member.breaches,
            oom_kills: member.oom_kills,
            notes: self.notes(member),
        }
    }

    fn app_warnings(&self, index: usize) -> Vec<String> {
        let (account, name) = (&self.accounts[index], &self.apps[index].name);
        let mut warnings = Vec::new();
        if account.grace > 0 {
            warnings.push(format!(
                "{name} was over its memory budget already, and may keep {:.1} until it shrinks",
                Bytes(account.grace)
            ));
        }
        for resource in RESOURCES {
            let ledger = &account.ledgers[resource as usize];
            let waiting = ledger.seats.values().filter(|seat| seat.limit.is_none()).count();
            if waiting > 0 {
                warnings.push(format!(
                    "{waiting} of the {} members of {name} still wait for their first {}",
                    ledger.seats.len(),
                    resource.file().name()
                ));
            }
            let floors = ledger.seats.values().map(|seat| seat.floor).fold(0, u64::saturating_add);
            if floors > ledger.budget {
                warnings.push(format!(
                    "the floors of {name}'s members come to {}, which is more than the {} that they share",
                    resource.spell(floors),
                    resource.spell(ledger.budget)
                ));
            }
        }
        warnings
    }

    /// The present state.
    pub fn stats(&self) -> LimitsStats {
        let (now, mut members) = (now(), vec![Vec::new(); self.apps.len()]);
        self.members
            .values()
            .for_each(|member| members[member.app].push(self.member_stats(member, now)));
        let describe = |(app, mut members): (&super::App, Vec<MemberStats>)| {
            members.sort_by(|a, b| a.cgroup.cmp(&b.cgroup));
            AppStats {
                name: app.name.clone(),
                cpu: app.cpu.map(|budget| Total {
                    budget: budget.into(),
                    limit: members
                        .iter()
                        .filter_map(|member| member.cpu_limit)
                        .fold(0.0, |a, b| a + b),
                    used: members.iter().fold(0.0, |sum, member| sum + member.cpu_used),
                }),
                memory: app.memory.map(|budget| Total {
                    budget: budget.0,
                    limit: members
                        .iter()
                        .filter_map(|member| member.memory_limit)
                        .fold(0, u64::saturating_add),
                    used: members.iter().map(|member| member.memory_used).sum(),
                }),
                members,
            }
        };
        let warnings = (self.scheduler_warning().into_iter())
            .chain(self.kernel.warnings())
            .chain(self.lease_warning())
            .chain(self.ancestors.binding(None).cloned())
            .chain((0..self.accounts.len()).flat_map(|index| self.app_warnings(index)))
            .chain(self.passed_over.iter().cloned());
        LimitsStats {
            halted: self.custody.halted(),
            cpu_enforced: self.foreign_scheduler.is_none() && self.custody.journal.is_some(),
            warnings: warnings.collect(),
            counters: Counters { events_dropped: self.kernel.dropped, ..self.counters.clone() },
            refused: self.refused.clone(),
            apps: self.apps.iter().zip(members).map(describe).collect(),
        }
    }

    /// The latest decisions about a cgroup, or about the member that it is in.
    pub fn explain(&self, cgroup: &Cgroup) -> Vec<Remark> {
        let Some(member) = cgroup.lineage().iter().find_map(|cgroup| self.members.get(&cgroup.id))
        else {
            let passed =
                self.passed_over.iter().find(|why| why.starts_with(&format!("{} is", cgroup.path)));
            let reason = passed.map_or("no application's pattern matches it", String::as_str);
            return vec![Remark::new(None, "is not limited", reason)];
        };
        let (path, app) = (&member.cgroup.path, &self.apps[member.app]);
        let pattern =
            app.cgroups.closest(path).map_or(String::new(), |(_, pattern)| pattern.to_string());
        let mut remarks = vec![Remark::new(
            None,
            format!("shares the budget of {}", app.name),
            format!("its pattern {pattern} matches {path}"),
        )];
        let outside = self.ancestors.binding(Some(path)).cloned().chain(self.scheduler_warning());
        remarks.extend(
            outside.map(|why| Remark::new(None, "does not get what its own limits say", why)),
        );
        let notes = self.notes(member).into_iter();
        remarks.extend(
            notes.map(|note| Remark::new(None, "is not wholly managed", format!("it {note}"))),
        );
        let fellows = self.members.values().filter(|it| it.app == member.app).count();
        remarks.push(Remark::new(
            None,
            format!("wants {}", self.needs_of(member, now()).in_words()),
            format!("its app wants {}", self.needs_of_app(member.app, fellows, now()).in_words()),
        ));
        remarks.extend(member.opening.iter().map(|_| {
            Remark::new(None, "is shown its whole allowance", "a program has just started in it")
        }));
        remarks.extend(
            member.walled.iter().map(|(at, why)| {
                Remark::new(Some(*at), "had memory.max lowered for a moment", why)
            }),
        );
        let verb = if self.custody.observing { "would have had" } else { "had" };
        for resource in RESOURCES {
            remarks.extend(member.dials[resource as usize].changes.iter().map(|change| {
                let decision = format!(
                    "{verb} {} set to {}",
                    resource.file().name(),
                    resource.spell(change.limit)
                );
                Remark::new(Some(change.at), decision, change.cause.words())
            }));
        }
        remarks
    }
}
