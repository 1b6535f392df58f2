//! Works out what every node's lease should say, from the roster and from the leases as they are.

use std::collections::BTreeMap;

use kube::ResourceExt;
use serde_json::json;

use super::divide::{Claim, divide};
use super::roster::{LEAST, Members, Roster};
use crate::api::{
    Bounds, BudgetLease, BudgetLeaseSpec, Each, Grant, RESOURCES, Report, Resource, Share,
};

/// An annotation of a lease: by budget, a higher CPU floor of an earlier spec, which the node may still
/// have until it reports on this one.
const EARLIER_FLOORS: &str = "trimtab.dev/earlier-floors";

/// A node's lease as the controller has seen it.
pub struct Seen<'a> {
    pub lease: &'a BudgetLease,
    /// It has not been renewed for its whole duration.
    pub silent: bool,
    earlier_floors: BTreeMap<String, u64>,
}

impl<'a> Seen<'a> {
    pub fn new(lease: &'a BudgetLease, silent: bool) -> Self {
        let noted = lease.annotations().get(EARLIER_FLOORS);
        let earlier_floors = noted.and_then(|text| serde_json::from_str(text).ok());
        Self { lease, silent, earlier_floors: earlier_floors.unwrap_or_default() }
    }

    pub fn report(&self, budget: &str) -> Option<Each<Report>> {
        self.lease.status.as_ref()?.reports.get(budget).copied()
    }

    fn has_answered(&self) -> bool {
        let observed = self.lease.status.as_ref().map(|status| status.observed_generation);
        observed.is_some() && observed == self.lease.metadata.generation
    }

    /// The most CPU that the node would keep if its lease ran out now.
    fn floor(&self, budget: &str) -> u64 {
        let earlier = self.earlier_floors.get(budget).copied().filter(|_| !self.has_answered());
        cpu_floor(&self.lease.spec, budget).max(earlier.unwrap_or(0))
    }

    /// The lease with a new spec, of which the node may never hear.
    pub fn with(&self, spec: BudgetLeaseSpec) -> BudgetLease {
        let floors = spec.shares.keys().map(|budget| (budget, self.floor(budget)));
        let earlier: BTreeMap<_, _> =
            floors.filter(|(budget, floor)| *floor > cpu_floor(&spec, budget)).collect();
        let mut lease = self.lease.clone();
        lease.annotations_mut().remove(EARLIER_FLOORS);
        if !earlier.is_empty() {
            lease.annotations_mut().insert(EARLIER_FLOORS.into(), json!(earlier).to_string());
        }
        BudgetLease { spec, ..lease }
    }

    /// A grant as it stands, with `held` brought up to date.
    fn grant(&self, budget: &str, resource: Resource, has_pods: bool) -> Grant {
        let share = self.lease.spec.shares.get(budget);
        let grant = share.and_then(|share| share.grants[resource]).unwrap_or_default();
        let holding = self.report(budget).map_or(0, |report| report[resource].holding);
        match (self.silent, resource) {
            // Kubernetes has given its pods up.
            (true, _) if !has_pods => Grant::default(),
            (true, Resource::Cpu) => {
                Grant { share: grant.floor, held: self.floor(budget).min(grant.held), ..grant }
            }
            (false, _) if self.has_answered() => Grant { held: grant.share.max(holding), ..grant },
            _ => grant,
        }
    }
}

fn cpu_floor(spec: &BudgetLeaseSpec, budget: &str) -> u64 {
    spec.shares.get(budget).and_then(|share| share.grants.cpu).map_or(0, |grant| grant.floor)
}

fn claim(
    grant: Grant,
    seen: &Seen<'_>,
    report: Option<Report>,
    pods: &BTreeMap<String, Bounds>,
    resource: Resource,
    fair: u64,
) -> Claim {
    let sum = |of: &dyn Fn(&Bounds) -> u64| pods.values().map(of).fold(0, u64::saturating_add);
    let ceiling = sum(&|pod| pod.ceiling[resource].unwrap_or(u64::MAX));
    Claim {
        pods: pods.len() as u64,
        share: grant.share,
        held: grant.held.max(grant.share),
        pinned: report.map_or(0, |report| report.pinned),
        least: sum(&|pod| pod.floor[resource].max(LEAST[resource])),
        wanted: report.map_or(fair, |report| report.wanted.unwrap_or(u64::MAX)).min(ceiling),
        silent: seen.silent,
    }
}

/// `nodes` are those that have pods of the budget, or still hold some of it.
fn divide_budget(key: &str, members: &Members, nodes: &[(&String, &Seen<'_>)]) -> Vec<Share> {
    let pods = |node: &String| members.pods.get(node).cloned().unwrap_or_default();
    let mut shares: Vec<Share> = nodes
        .iter()
        .map(|(node, _)| Share { observe: members.observe, pods: pods(node), ..Share::default() })
        .collect();
    let all_pods = members.pods.values().map(BTreeMap::len).sum::<usize>().max(1) as u128;
    for resource in RESOURCES {
        let Some(amount) = members.amounts[resource] else { continue };
        let fair =
            |share: &Share| (u128::from(amount) * share.pods.len() as u128 / all_pods) as u64;
        let claims = nodes.iter().zip(&shares).map(|((_, seen), share)| {
            let grant = seen.grant(key, resource, !share.pods.is_empty());
            claim(
                grant,
                seen,
                seen.report(key).map(|report| report[resource]),
                &share.pods,
                resource,
                fair(share),
            )
        });
        let claims: Vec<Claim> = claims.collect();
        for (((outcome, claim), share), (_, seen)) in
            divide(amount, &claims).iter().zip(&claims).zip(&mut shares).zip(nodes)
        {
            let before = seen
                .lease
                .spec
                .shares
                .get(key)
                .and_then(|share| share.grants[resource])
                .unwrap_or_default();
            // A floor is left as it is unless the share moves, so that one new pod does not rewrite every node.
            let floor = match resource {
                Resource::Memory => outcome.share,
                Resource::Cpu if claim.silent || outcome.share == before.share => {
                    before.floor.min(outcome.share)
                }
                Resource::Cpu => outcome.share.min(fair(share).max(claim.least)),
            };
            let exhausted = resource == Resource::Memory && outcome.exhausted && !claim.silent;
            share.grants[resource] = Some(Grant {
                share: outcome.share,
                floor,
                held: claim.held.max(outcome.share),
                exhausted,
            });
        }
    }
    shares
}

/// The spec that each lease should have, but for its term and duration.
pub fn plan(
    roster: &Roster,
    leases: &BTreeMap<String, Seen<'_>>,
) -> BTreeMap<String, BudgetLeaseSpec> {
    let blank = |node: &String| BudgetLeaseSpec {
        classes: roster.classes.get(node).cloned().unwrap_or_default(),
        ..Default::default()
    };
    let mut specs: BTreeMap<_, _> = leases.keys().map(|node| (node.clone(), blank(node))).collect();
    let mut holders = BTreeMap::<&String, Vec<&String>>::new();
    for (node, seen) in leases {
        seen.lease.spec.shares.keys().for_each(|key| holders.entry(key).or_default().push(node));
    }
    for (key, members) in &roster.budgets {
        let leavers = holders
            .get(key)
            .into_iter()
            .flatten()
            .copied()
            .filter(|node| !members.pods.contains_key(*node));
        let nodes: Vec<_> = members
            .pods
            .keys()
            .chain(leavers)
            .filter_map(|node| leases.get_key_value(node))
            .collect();
        for ((node, _), share) in nodes.iter().zip(divide_budget(key, members, &nodes)) {
            let holds = RESOURCES
                .iter()
                .any(|resource| share.grants[*resource].is_some_and(|grant| grant.held > 0));
            if let Some(spec) = specs.get_mut(*node).filter(|_| holds || !share.pods.is_empty()) {
                spec.shares.insert(key.clone(), share);
            }
        }
    }
    specs
}

/// Whether a spec says anything new. That less is held is not worth a write, since the report says it.
pub fn differs(wanted: &BudgetLeaseSpec, seen: &Seen<'_>) -> bool {
    let outline = |spec: &BudgetLeaseSpec| {
        let mut spec = spec.clone();
        for share in spec.shares.values_mut() {
            RESOURCES.into_iter().for_each(|resource| {
                share.grants[resource].iter_mut().for_each(|grant| grant.held = 0)
            });
        }
        spec
    };
    // What a silent node is taken to have lost must be written, in case it has just renewed.
    if seen.silent {
        *wanted != seen.lease.spec
    } else {
        outline(wanted) != outline(&seen.lease.spec)
    }
}

/// The part of a plan that only takes from a silent node. Until that write has succeeded, which proves
/// that the node has not renewed, nothing that it had may be given to another.
pub fn revocation(seen: &Seen<'_>, roster: &Roster, node: &str) -> Option<BudgetLeaseSpec> {
    let mut spec = seen.silent.then(|| seen.lease.spec.clone())?;
    for (key, share) in &mut spec.shares {
        let has_pods =
            roster.budgets.get(key).is_some_and(|members| members.pods.contains_key(node));
        for resource in RESOURCES {
            share.grants[resource] =
                share.grants[resource].map(|_| seen.grant(key, resource, has_pods));
        }
    }
    (spec != seen.lease.spec).then_some(spec)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::BudgetLeaseStatus;

    struct Cluster {
        roster: Roster,
        leases: BTreeMap<String, (BudgetLease, bool)>,
    }

    impl Cluster {
        fn new() -> Self {
            let pods = ["a", "b"]
                .map(|node| (node.to_owned(), [(node.to_owned(), Bounds::default())].into()));
            let members = Members {
                amounts: Each { cpu: Some(1000), memory: Some(1 << 30) },
                pods: pods.into(),
                ..Default::default()
            };
            let lease =
                |node: &str| (node.to_owned(), (BudgetLease::new(node, Default::default()), false));
            Self {
                roster: Roster {
                    budgets: [("s/b".to_owned(), members)].into(),
                    ..Default::default()
                },
                leases: ["a", "b"].map(lease).into(),
            }
        }

        /// Returns each node's CPU share, and how many leases were written.
        fn round(&mut self) -> ([u64; 2], usize) {
            let seen: BTreeMap<_, _> = self
                .leases
                .iter()
                .map(|(node, (lease, silent))| (node.clone(), Seen::new(lease, *silent)))
                .collect();
            let mut specs = plan(&self.roster, &seen);
            specs.retain(|node, spec| differs(spec, &seen[node]));
            let written: Vec<_> =
                specs.iter().map(|(node, spec)| (node, seen[node].with(spec.clone()))).collect();
            for (node, mut lease) in written {
                lease.metadata.generation = Some(lease.metadata.generation.unwrap_or(0) + 1);
                self.leases.get_mut(node).unwrap().0 = lease;
            }
            (["a", "b"].map(|node| self.grant(node, Resource::Cpu).share), specs.len())
        }

        fn grant(&self, node: &str, resource: Resource) -> Grant {
            self.leases[node]
                .0
                .spec
                .shares
                .get("s/b")
                .and_then(|share| share.grants[resource])
                .unwrap_or_default()
        }

        fn answer(&mut self, node: &str, wanted: Option<u64>) {
            let report = Each {
                cpu: Report { wanted, ..Default::default() },
                memory: Report { wanted: Some(0), ..Default::default() },
            };
            let lease = &mut self.leases.get_mut(node).unwrap().0;
            let observed_generation = lease.metadata.generation.unwrap();
            lease.status = Some(BudgetLeaseStatus {
                observed_generation,
                reports: [("s/b".to_owned(), report)].into(),
                ..Default::default()
            });
        }
    }

    #[test]
    fn a_silent_node_is_left_the_floor_that_it_last_heard_of() {
        for (has_heard, others) in [(false, 500), (true, 900)] {
            let mut cluster = Cluster::new();
            cluster.round();
            cluster.answer("a", Some(100));
            cluster.answer("b", None);
            assert_eq!(cluster.round().0, [100, 500]);
            if has_heard {
                cluster.answer("a", Some(100));
            }
            cluster.leases.get_mut("a").unwrap().1 = true;
            cluster.round();
            assert_eq!(cluster.round(), ([100, others], 0));

            cluster.leases.get_mut("a").unwrap().1 = false;
            cluster.answer("a", Some(100));
            assert_eq!(cluster.round().0, [100, 900]);
        }
    }

    #[test]
    fn a_share_is_passed_on_after_its_release_or_its_lease_and_floors_stay() {
        let mut cluster = Cluster::new();
        assert_eq!(cluster.round(), ([500, 500], 2));
        cluster.answer("a", Some(100));
        cluster.answer("b", None);
        assert_eq!([cluster.round(), cluster.round()], [([100, 500], 1), ([100, 500], 0)]);
        cluster.answer("a", Some(100));
        assert_eq!([cluster.round(), cluster.round()], [([100, 900], 1), ([100, 900], 0)]);

        cluster.answer("a", None);
        assert_eq!([cluster.round().0, cluster.round().0], [[100, 500]; 2]);
        cluster.leases.get_mut("b").unwrap().1 = true;
        assert_eq!(cluster.round().0, [500, 500]);
        assert_eq!(cluster.grant("b", Resource::Memory).share, 1 << 29);

        cluster.roster.budgets.get_mut("s/b").unwrap().pods.remove("b");
        assert_eq!(cluster.round().0, [1000, 0]);
        assert!(cluster.leases["b"].0.spec.shares.is_empty());
    }
}
