//! What members and applications would use with no limit, the most of that so far, and the budget
//! that would have held it.

use serde::{Deserialize, Serialize};
use trimtab_policy::{Bytes, Cpus, Span, Time};

use super::Limiter;
use super::member::{Member, Resource};

/// CPU demand is a mean in which older periods count for less, by 1/e in this time.
const MEMORY_OF_CPU: Span = Span::millis(500);
const MARGIN: f64 = 1.1;
/// What each member needs above its use, at the least.
const LEAST_CPU: f64 = 0.01;
const LEAST_MEMORY: Bytes = Bytes::mib(8);

/// One resource: CPUs, or bytes.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Need<T> {
    /// What it would use now with no limit.
    pub demand: T,
    /// The most that this has been.
    pub peak: T,
    /// The budget that would have held that.
    pub needed: T,
}

/// An application's, by its name, or a member's, by its cgroup. A resource that is not measured has none.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Needs {
    pub name: String,
    pub cpu: Option<Need<f64>>,
    pub memory: Option<Need<u64>>,
    /// The oldest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub members: Vec<Needs>,
}

#[derive(Debug, Clone, Default)]
pub struct Meter {
    cpu: f64,
    at: Time,
    cpu_peak: f64,
    pub memory: Bytes,
    memory_peak: Bytes,
}

fn fading(span: Span) -> f64 {
    (-(span.0 as f64) / MEMORY_OF_CPU.0 as f64).exp()
}

impl Meter {
    /// For a stretch of this length that has just ended.
    pub fn add_cpu(&mut self, rate: Cpus, length: Span, now: Time) {
        self.cpu = self.cpu * fading(now - self.at) + f64::from(rate) * (1.0 - fading(length));
        (self.at, self.cpu_peak) = (now, self.cpu_peak.max(self.cpu));
    }

    pub fn replace_memory(&mut self, old: Bytes, new: Bytes) {
        self.memory = self.memory + new - old;
        self.memory_peak = self.memory_peak.max(self.memory);
    }

    fn needs(&self, name: &str, members: usize, [cpu, memory]: [bool; 2], now: Time) -> Needs {
        let round = |cpus: f64| (cpus * 1e3).round() / 1e3;
        Needs {
            name: name.to_owned(),
            cpu: cpu.then(|| Need {
                demand: round(self.cpu * fading(now - self.at - Span::millis(100))),
                peak: round(self.cpu_peak),
                needed: round(self.cpu_peak * MARGIN + LEAST_CPU * members as f64),
            }),
            memory: memory.then(|| Need {
                demand: self.memory.0,
                peak: self.memory_peak.0,
                needed: (self.memory_peak * MARGIN + LEAST_MEMORY * members as f64).0,
            }),
            members: Vec::new(),
        }
    }
}

impl Needs {
    /// For `status`.
    pub fn in_words(&self) -> String {
        let spell = |what: &str, [demand, peak, needed]: [String; 3]| {
            format!("{what} {demand} now and {peak} at its peak, which needs a budget of {needed}")
        };
        let cpu = self
            .cpu
            .map(|it| spell("CPU", [it.demand, it.peak, it.needed].map(|it| format!("{it:.2}"))));
        let memory = self.memory.map(|it| {
            spell("memory", [it.demand, it.peak, it.needed].map(trimtab_subsystem::text::size))
        });
        cpu.into_iter().chain(memory).collect::<Vec<_>>().join("; ")
    }
}

impl Limiter {
    /// With no quota the kernel has no periods, and `cpu.stat` is read only when observing.
    fn measured(&self, app: usize) -> [bool; 2] {
        [self.custody.observing || self.configured(app, Resource::Cpu).is_some(), true]
    }

    pub(super) fn needs_of(&self, member: &Member, now: Time) -> Needs {
        member.meter.needs(&member.cgroup.path, 1, self.measured(member.app), now)
    }

    pub(super) fn needs_of_app(&self, app: usize, members: usize, now: Time) -> Needs {
        let meter = self.accounts.get(app).map(|it| it.meter.clone()).unwrap_or_default();
        meter.needs(&self.apps[app].name, members, self.measured(app), now)
    }

    /// Each application's, in the config's order.
    pub fn needs(&self) -> Vec<Needs> {
        let (now, mut members) = (trimtab_machinery::now(), vec![Vec::new(); self.apps.len()]);
        self.members.values().for_each(|it| members[it.app].push(self.needs_of(it, now)));
        let describe = |(app, members): (usize, Vec<Needs>)| {
            let whole = self.needs_of_app(app, members.len(), now);
            Needs { members, ..whole }
        };
        members.into_iter().enumerate().map(describe).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn members_periods_add_up_and_the_peak_outlasts_the_demand() {
        let (mut meter, period) = (Meter::default(), Span::millis(100));
        for step in 0..100 {
            meter.add_cpu(Cpus::millis(500), period, Time(0) + period * (step / 2));
        }
        let cpu = meter.needs("", 2, [true; 2], Time(0) + Span::secs(60)).cpu.unwrap();
        assert_eq!([cpu.demand, cpu.peak, cpu.needed], [0.0, 1.0, 1.12]);
    }
}
