//! Achieved against promised. The JSON's fields are a contract.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use trimtab_policy::shape::{Allowance, Class, Reason, Refusal};

use super::members::owner;
use super::resource::{Resource, Stream};
use super::{Place, Promise, Shaper};
use trimtab_machinery::cgroups::Cgroup;
use trimtab_machinery::{Remark, Waits, now};
use trimtab_policy::{Pattern, Span};
use trimtab_subsystem::text::rough;

const STRANGERS_NAMED: usize = 3;

/// One flow. What is achieved is over the last second, and a share is of its resource's capacity.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct FlowStats {
    pub name: String,
    pub cgroup: String,
    pub class: Class,
    pub promised_iops: Option<u64>,
    /// In bytes a second, as the other rates are.
    pub promised_rate: Option<u64>,
    pub achieved_iops: f64,
    pub achieved_rate: f64,
    pub used_share: f64,
    pub allowed_share: f64,
    /// For a burst flow, how long it could now keep to its peak.
    pub credit_seconds: Option<f64>,
    pub reason: Reason,
    pub enforced: bool,
    /// Why it is not, or where it is not.
    pub notes: Vec<String>,
    /// Times that it was found waiting and short of its rate.
    pub violations: u64,
    /// Packets that were too far ahead of its rate.
    pub dropped: u64,
    /// Some of its packets get past the pacer, as its first note says.
    pub escapes: bool,
    /// Of its requests or its round trips, over the last five to ten seconds; and its goal for that.
    pub latency_p99_ns: Option<u64>,
    pub latency_goal_ns: Option<u64>,
    /// All of those so far, and their sum.
    pub latencies: Waits,
    pub latency_ns: u64,
}

/// One disk or interface.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct ResourceStats {
    pub name: String,
    pub is_interface: bool,
    /// What its reserved and burst flows were admitted for.
    pub promised_share: f64,
    pub used_share: f64,
    /// The part of that which is of no flow, or of one that is not enforced.
    pub unshaped_share: f64,
    pub flows: Vec<FlowStats>,
}

/// The whole subsystem.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct ShapeStats {
    pub resources: Vec<ResourceStats>,
    /// Of io.max.
    pub writes: u64,
    pub refused: BTreeMap<Refusal, u64>,
    pub halted: Option<String>,
}

impl FlowStats {
    /// What it has achieved and what it was promised, in the unit of its promise.
    pub fn against_promise(&self, in_bits: bool) -> [String; 2] {
        let rate = |bytes: f64| match in_bits {
            true => format!("{:.1}Mbit", bytes / 125e3),
            false => format!("{:.1}/s", trimtab_policy::Bytes(bytes as u64)),
        };
        match (self.promised_iops, self.promised_rate) {
            (Some(iops), _) => [format!("{:.0} IOPS", self.achieved_iops), format!("{iops} IOPS")],
            (None, promised) => {
                [rate(self.achieved_rate), promised.map_or("-".to_owned(), |it| rate(it as f64))]
            }
        }
    }
}

fn in_words(reason: Reason) -> &'static str {
    match reason {
        Reason::LowDemand => "it asks for less than its rate, and others have the difference",
        Reason::Violation => "it is waiting and short of its rate, so others are being slowed",
        Reason::Oversize => {
            "its requests cost more than its `size` and `reads` declare, and nothing is spare"
        }
        Reason::Burst => "it is spending credit",
        Reason::NoRoom => {
            "it holds no commitment, being idle or finding no room beside the others'"
        }
        Reason::Spare => "that is its part of what is spare",
        Reason::Yield => {
            "it gives way to a flow that is short of its rate, or that misses its goal for latency"
        }
        _ => "it was promised that",
    }
}

/// Who takes the share of a resource that is not shaped, if that is noticeable.
fn strangers(resource: &Resource) -> Option<Remark> {
    let mut all: Vec<(&u64, &f64)> =
        resource.strangers.iter().filter(|_| resource.unshaped >= 0.01).collect();
    all.sort_by(|a, b| b.1.total_cmp(a.1));
    let (total, tree) = (
        all.iter().map(|it| it.1).sum::<f64>(),
        all.first().and(Cgroup::root().ok())?.descendants(),
    );
    let name = |(id, rate): &(&u64, &f64)| {
        let found = tree.iter().find(|it| it.id == **id).map(|it| format!("/{}", it.path));
        let other = if **id == 0 { "forwarded traffic" } else { "a cgroup that has gone" };
        format!("{} {:.0}%", found.as_deref().unwrap_or(other), 100.0 * *rate / total)
    };
    let names: Vec<String> = all.iter().take(STRANGERS_NAMED).map(name).collect();
    Some(Remark::new(
        None,
        format!(
            "shares {} with traffic that is not shaped, which takes {:.0}% of it",
            resource.place,
            100.0 * resource.unshaped
        ),
        format!("no flow has {}; one with cgroup = \"/\" takes in everyone else", names.join(", ")),
    ))
}

impl Shaper {
    /// For how long in the last minute the flows of these cgroups have been held back.
    pub fn delay(&self, cgroups: &[Cgroup]) -> Span {
        let is_theirs = |flow: &Pattern| {
            cgroups.iter().any(|it| {
                it.holds(&flow.to_string()) || (!flow.is_root() && flow.covers(&it.path).is_some())
            })
        };
        let streams = self.resources.iter().flat_map(|resource| {
            resource.streams.iter().filter(|it| it.hindrance(resource).is_none())
        });
        let each = streams
            .filter(|it| !self.custody.observing && is_theirs(&it.flow.cgroup))
            .map(|it| it.meter.delay(now()));
        Span((each.sum::<f64>() * 1e9) as u64)
    }

    fn flow_stats(&self, resource: &Resource, stream: &Stream) -> FlowStats {
        let (flow, [achieved_iops, achieved_rate, used_share]) =
            (&stream.flow, stream.meter.achieved());
        let escape = self.escape(resource, stream);
        let (escapes, hindrance) = (escape.is_some(), escape.or(stream.hindrance(resource)));
        let (p99, goal) = (stream.tail.p99(), stream.terms.latency);
        // The percentile is the upper bound of a bucket.
        let missed = p99.zip(goal).filter(|(p99, goal)| Waits::start_of(p99.0) >= goal.0);
        let missed =
            missed.map(|(p99, goal)| format!("its p99 is {}, over its goal of {goal}", rough(p99)));
        let unsmoothed = resource
            .smoother
            .as_ref()
            .and_then(|it| it.obstacle.as_ref())
            .filter(|_| goal.is_some());
        let unsmoothed =
            unsmoothed.map(|cause| format!("others' requests may come in bursts, because {cause}"));
        let (promised_iops, promised_rate) = match flow.promise {
            Some(Promise::Iops(iops)) => (Some(iops), None),
            Some(Promise::Rate(rate)) => (None, Some(rate.0)),
            None => (None, None),
        };
        FlowStats {
            name: flow.name.clone(),
            cgroup: flow.cgroup.to_string(),
            class: flow.class,
            promised_iops,
            promised_rate,
            achieved_iops,
            achieved_rate,
            used_share,
            allowed_share: resource.describe(stream).allowed,
            credit_seconds: flow.credit.map(|_| stream.meter.credit.max(0.0)),
            reason: stream.reason.0,
            enforced: hindrance.is_none() && self.custody.journal.is_some(),
            notes: hindrance.map_or_else(
                || stream.notes.iter().cloned().chain(missed).chain(unsmoothed).collect(),
                |cause| vec![format!("not enforced: {cause}")],
            ),
            violations: stream.violations,
            dropped: stream.dropped,
            escapes,
            latency_p99_ns: p99.map(|it| it.0),
            latency_goal_ns: goal.map(|it| it.0),
            latencies: stream.tail.all.clone(),
            latency_ns: stream.tail.sum_ns,
        }
    }

    /// For `status`.
    pub fn stats(&self) -> ShapeStats {
        let describe = |resource: &Resource| {
            let flows: Vec<_> =
                resource.streams.iter().map(|stream| self.flow_stats(resource, stream)).collect();
            let guaranteed =
                resource.streams.iter().filter(|stream| stream.flow.class.is_guaranteed());
            let shaped = resource
                .streams
                .iter()
                .zip(&flows)
                .filter(|(stream, _)| stream.hindrance(resource).is_none());
            ResourceStats {
                name: resource.place.to_string(),
                is_interface: matches!(resource.place, Place::Interface(_)),
                promised_share: guaranteed
                    .fold(0.0, |sum, stream| sum + stream.flow.cost(&resource.profile)),
                used_share: shaped.fold(resource.unshaped, |sum, (_, flow)| sum + flow.used_share),
                unshaped_share: resource.unshaped,
                flows,
            }
        };
        ShapeStats {
            resources: self.resources.iter().map(describe).collect(),
            writes: self.writes,
            refused: self.refused.clone(),
            halted: self.custody.halted(),
        }
    }

    /// For `why`.
    pub fn explain(&self, cgroup: &Cgroup) -> Vec<Remark> {
        let mut remarks = Vec::new();
        for resource in &self.resources {
            let patterns: Vec<&Pattern> =
                resource.streams.iter().map(|it| &it.flow.cgroup).collect();
            if let Some(stream) =
                owner(&patterns, &cgroup.path).map(|index| &resource.streams[index])
            {
                let stats = self.flow_stats(resource, stream);
                let [achieved, promised] =
                    stats.against_promise(matches!(resource.place, Place::Interface(_)));
                let allowed = match stream.allowance {
                    Allowance::Promise => "its rate".to_owned(),
                    Allowance::Share(_) => format!("{:.1}% of it", 100.0 * stats.allowed_share),
                };
                let of = if stream.flow.promise.is_some() {
                    format!(" of {promised}")
                } else {
                    String::new()
                };
                let verb = if stats.enforced { "is" } else { "would be" };
                remarks.push(Remark::new(
                    Some(stream.reason.1),
                    format!(
                        "as the flow {} has {achieved}{of} on {}, and {verb} allowed {allowed}",
                        stats.name, resource.place
                    ),
                    [in_words(stats.reason).to_owned()]
                        .into_iter()
                        .chain(stats.notes)
                        .collect::<Vec<_>>()
                        .join("; "),
                ));
                remarks.extend(stats.latency_p99_ns.map(|p99| {
                    let goal = stream
                        .terms
                        .latency
                        .map_or("it has no `latency` to keep".to_owned(), |it| {
                            format!("its goal is {it}")
                        });
                    Remark::new(
                        None,
                        format!("has a p99 of {} on {}", rough(Span(p99)), resource.place),
                        goal,
                    )
                }));
                remarks.extend(strangers(resource));
            }
        }
        if remarks.is_empty() {
            remarks.push(Remark::new(None, "is not shaped", "no flow names it"));
        }
        remarks
    }
}
