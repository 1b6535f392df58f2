//! A budget's status, and when it is worth a write.

use std::collections::BTreeMap;

use super::plan::Seen;
use super::roster::Members;
use crate::api::{BudgetStatus, Each, NodeStanding, RESOURCES, Resource, Standing};
use crate::quantity::{self, Shown};

const LISTED: usize = 32;
const WARNINGS: usize = 8;

pub fn describe(
    key: &str,
    generation: i64,
    members: &Members,
    leases: &BTreeMap<String, Seen<'_>>,
) -> BudgetStatus {
    let (mut warnings, mut nodes, mut totals) =
        (members.warnings.clone(), Vec::new(), Each::<[u64; 2]>::default());
    let shown = |resource: Resource, [used, granted]: [u64; 2]| {
        let show = |amount| Shown(resource, amount).to_string();
        members.amounts[resource].map(|_| Standing { used: show(used), granted: show(granted) })
    };
    for (node, pods) in &members.pods {
        let Some(seen) = leases.get(node) else { continue };
        let amounts = Each::from_fn(|resource| {
            let grant = seen.lease.spec.shares.get(key).and_then(|share| share.grants[resource]);
            [
                seen.report(key).map_or(0, |report| report[resource].used),
                grant.map_or(0, |grant| grant.share),
            ]
        });
        for resource in RESOURCES {
            totals[resource] =
                [0, 1].map(|at| totals[resource][at].saturating_add(amounts[resource][at]));
        }
        let problem = seen.lease.status.as_ref().and_then(|status| status.problem.as_deref());
        let problem = if seen.silent { Some("its lease has run out") } else { problem };
        warnings.extend(problem.map(|problem| format!("the node {node}: {problem}")));
        let (cpu, memory) =
            (shown(Resource::Cpu, amounts.cpu), shown(Resource::Memory, amounts.memory));
        nodes.push((
            (amounts.cpu[1], amounts.memory[1]),
            NodeStanding { name: node.clone(), pods: pods.len(), cpu, memory },
        ));
    }
    for resource in RESOURCES {
        let requests = members
            .pods
            .values()
            .flat_map(BTreeMap::values)
            .map(|pod| pod.floor[resource])
            .fold(0, u64::saturating_add);
        if members.amounts[resource].is_some_and(|amount| requests > amount) {
            warnings.push(format!(
                "its pods request {}, which is more than it has",
                Shown(resource, requests)
            ));
        }
    }
    nodes.sort_by_key(|(shares, _)| std::cmp::Reverse(*shares));
    warnings.truncate(WARNINGS);
    BudgetStatus {
        observed_generation: generation,
        pods: members.pods.values().map(BTreeMap::len).sum(),
        node_count: members.pods.len(),
        cpu: shown(Resource::Cpu, totals.cpu),
        memory: shown(Resource::Memory, totals.memory),
        nodes: nodes.into_iter().take(LISTED).map(|(_, node)| node).collect(),
        warnings,
    }
}

/// Use that has moved by less than a tenth of the budget is not news.
pub fn is_news(new: &BudgetStatus, old: &BudgetStatus, members: &Members) -> bool {
    let without_use = |status: &BudgetStatus| {
        let mut status = status.clone();
        let nodes = status.nodes.iter_mut().flat_map(|node| [&mut node.cpu, &mut node.memory]);
        nodes.chain([&mut status.cpu, &mut status.memory]).flatten().for_each(|it| it.used.clear());
        status
    };
    let has_moved = |resource: Resource, pair: [&Option<Standing>; 2], scale: u64| {
        let [new, old] =
            pair.map(|it| it.as_ref().and_then(|it| quantity::parse(&it.used, scale)).unwrap_or(0));
        // The first report is news too.
        members.amounts[resource].is_some_and(|amount| {
            new.abs_diff(old) > amount / 10 || (old == 0 && new > amount / 100)
        })
    };
    without_use(new) != without_use(old)
        || has_moved(Resource::Cpu, [&new.cpu, &old.cpu], 1000)
        || has_moved(Resource::Memory, [&new.memory, &old.memory], 1)
}
