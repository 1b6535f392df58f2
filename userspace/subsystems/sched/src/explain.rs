//! What `trimtab why` says about scheduling.

use std::collections::HashSet;

use crate::mechanism::{Enclave, GroupStats, Scheduler};
use trimtab_machinery::cgroups::Cgroup;
use trimtab_policy::sched::{Class, Plan, Refusal};
use trimtab_policy::{Patterns, Span, Time};

use super::config::Config;
use crate::attachment::Attachment;
use trimtab_machinery::Remark;
use trimtab_subsystem::Section;
use trimtab_subsystem::text::rough;

const TRANSACTIONS_SHOWN: usize = 10;

pub fn explain(config: &Config, attachment: &Attachment, cgroup: &Cgroup) -> Vec<Remark> {
    let scheduler = attachment.scheduler.as_ref();
    let territories = config.territories();
    let owner =
        Patterns::best_of(territories.iter().map(|territory| &territory.cgroups), &cgroup.path);
    let index = owner.map_or(0, |(enclave, _)| enclave + 1);
    let (name, choice) = config.choices()[index];
    let enclave = scheduler.and_then(|scheduler| scheduler.enclaves().get(index));
    let verb = if scheduler.is_some() { "runs" } else { "would run" };

    let mut notes = vec![match owner {
        Some((_, pattern)) => Remark::new(
            None,
            format!("{verb} in the enclave {name}, under {}", choice.policy),
            format!("the enclave's pattern {pattern} covers it"),
        ),
        None => Remark::new(
            None,
            format!("{verb} at the top level, under {}", choice.policy),
            "no enclave's pattern covers it".to_owned(),
        ),
    }];
    if let Some(enclave) = enclave.filter(|enclave| enclave.is_fallback()) {
        notes.push(Remark::new(
            None,
            "runs by the built-in plan for now".to_owned(),
            enclave.stats().last_fallback.unwrap_or_else(|| "the policy did not start".to_owned()),
        ));
    } else if let Some((plan, since)) = enclave.and_then(|enclave| enclave.plan()) {
        notes.extend(classes(&plan, Some(since), &cgroup.path));
    } else if let Some((_, plan)) = attachment.seated.get(&index) {
        notes.extend(classes(plan, None, &cgroup.path));
    }

    if !cgroup.path.is_empty() && cgroup.read("cpu.weight").is_none() {
        let reason = "it has no cpu controller; enable that in its parent's cgroup.subtree_control";
        notes.push(Remark::new(
            None,
            "shares an ancestor's weight and quota".to_owned(),
            reason.to_owned(),
        ));
    }
    let groups = scheduler.map(Scheduler::groups).unwrap_or_default();
    for above in cgroup.lineage() {
        notes.extend(
            groups
                .get(&above.id)
                .into_iter()
                .flat_map(|group| limits(group, &above.path, config.bounds().lag)),
        );
    }
    notes.extend(enclave.into_iter().flat_map(|enclave| transactions(enclave, cgroup)));
    notes
}

fn terms(class: &Class) -> String {
    let each = [
        Some(format!("the class {}, with a slice of {}", class.name, class.slice)),
        class.cpus.map(|cpus| format!("on CPUs [{cpus}]")),
        class.min_share.map(|share| format!("at least {share} of the CPU time")),
        class.max_share.map(|share| format!("at most {share} while others wait")),
        class.whole_cores.then(|| "on whole cores".to_owned()),
    ];
    each.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

/// What a class asks of a task beside its cgroup.
fn conditions(class: &Class) -> String {
    let each = [
        ("thread name", class.threads.to_string()),
        ("process name", class.processes.to_string()),
        ("user", class.users.to_string()),
        ("request's port", class.ports.to_string()),
    ];
    let given = each.into_iter().filter(|(_, list)| !list.is_empty());
    given.map(|(what, list)| format!("its {what} matches {list}")).collect::<Vec<_>>().join(" and ")
}

fn classes(plan: &Plan, since: Option<Time>, path: &str) -> Vec<Remark> {
    let mut notes = Vec::new();
    let mut ruled = Patterns::best_of(plan.classes.iter().map(|class| &class.cgroups), path);
    if plan.takes_first_match() {
        ruled = plan.classes.iter().enumerate().find_map(|(index, class)| {
            let cover = class.cgroups.closest(path).map(|(_, pattern)| (index, pattern));
            if class.conditions() > 0 && (cover.is_some() || class.cgroups.0.is_empty()) {
                let reason = format!("a thread is there if {}", conditions(class));
                notes.push(Remark::new(
                    since,
                    format!("may have threads in {}", terms(class)),
                    reason,
                ));
            }
            cover.filter(|_| class.conditions() == 0)
        });
    }
    let class = &plan.classes[ruled.map_or(plan.default_class, |(class, _)| class)];
    let reason = ruled.map_or("that is the plan's default class".to_owned(), |(_, pattern)| {
        format!("the class's pattern {pattern} covers it")
    });
    let verb = if notes.is_empty() { "is" } else { "is otherwise" };
    notes.push(Remark::new(since, format!("{verb} in {}", terms(class)), reason));
    for class in plan.classes.iter().filter(|_| plan.hints) {
        let claim = class.claimants.closest(path);
        notes.extend(claim.map(|(_, pattern)| {
            Remark::new(
                since,
                format!("may claim the class {} by a hint", class.name),
                format!("the pattern {pattern} allows it"),
            )
        }));
    }
    notes.extend(plan.tenants.closest(path).map(|(depth, pattern)| {
        let tenant: Vec<&str> = path.split('/').take(depth).collect();
        Remark::new(
            since,
            format!("belongs to the tenant {}", tenant.join("/")),
            format!("the tenant pattern {pattern} matches that"),
        )
    }));
    notes
}

fn limits(group: &GroupStats, path: &str, lag: Span) -> Vec<Remark> {
    let mut notes = Vec::new();
    if let (Some(quota), Some(period)) = (group.quota_ns, group.period_ns) {
        let (throttled, periods, held) =
            (group.throttled_periods, group.periods, rough(Span(group.throttled_ns)));
        let decision = format!(
            "was throttled in {throttled} of {periods} periods, for {held}; tasks held now: {}",
            group.held
        );
        let used = rough(Span(group.last_period_used_ns));
        notes.push(Remark::new(
            None,
            decision,
            format!(
                "cpu.max of {path} allows {} in {}, and it last used {used}",
                Span(quota),
                Span(period)
            ),
        ));
    }
    if group.ahead_ns > 0 {
        let decision = format!(
            "has been behind other cgroups for {}{}",
            rough(Span(group.ahead_ns)),
            if group.lead_ns > 0 { ", and is now" } else { "" }
        );
        notes.push(Remark::new(
            None,
            decision,
            format!(
                "{path} had {lag} more than its cpu.weight of {} allows while a sibling waited",
                group.weight
            ),
        ));
    }
    notes
}

fn transactions(enclave: &Enclave, cgroup: &Cgroup) -> Vec<Remark> {
    let lists: Vec<String> =
        cgroup.descendants().iter().filter_map(|cgroup| cgroup.read("cgroup.threads")).collect();
    let threads: HashSet<u32> =
        lists.iter().flat_map(|list| list.lines()).filter_map(|tid| tid.parse().ok()).collect();
    let ours =
        enclave.verdicts().into_iter().rev().filter(|verdict| threads.contains(&verdict.task.0));
    let describe = |verdict: crate::mechanism::Verdict| {
        let name = std::fs::read(format!("/proc/{}/comm", verdict.task.0)).unwrap_or_default();
        let task = format!(
            "task {} ({})",
            verdict.task.0,
            String::from_utf8_lossy(&name).trim_end_matches('\n')
        );
        let (verb, reason) = match verdict.refusal {
            None => ("ran", "the policy's transaction"),
            Some(Refusal::Stale) => ("did not run", "it had moved on since the policy heard of it"),
            Some(Refusal::Affinity) => ("did not run", "it may not run there"),
            Some(Refusal::CoreBusy) => ("did not run", "another tenant had the core"),
            Some(Refusal::Foreign) => ("did not run", "that CPU is not the enclave's"),
            Some(Refusal::Slice) => ("did not run", "the slice was out of range"),
            Some(Refusal::Full) => ("did not run", "the CPU had too much staged"),
            Some(_) => ("did not run", "another transaction of its group was refused"),
        };
        Remark::new(
            Some(verdict.at),
            format!("{task} {verb} on CPU {}", verdict.cpu.0),
            reason.to_owned(),
        )
    };
    ours.take(TRANSACTIONS_SHOWN).map(describe).collect()
}
