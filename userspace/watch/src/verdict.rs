//! Losses in a sentence, and what would help in another.

use trimtab_machinery::cgroups::Cgroup;
use trimtab_policy::Span;
use trimtab_subsystem::control::{Losses, Lost};
use trimtab_subsystem::text::{fit, rough};

use crate::losses::{GONE, memory_bound};

const CULPRITS_NAMED: usize = 3;
/// Of the time that was watched: a smaller loss calls for nothing.
const NEGLIGIBLE: f64 = 0.005;

#[derive(Clone, Copy, PartialEq)]
enum Cause {
    Others,
    Own,
    Quota,
    Memory,
    Refaults,
    Shaping,
    Idle,
}

fn time(seconds: f64) -> String {
    rough(Span((seconds * 1e9) as u64))
}

/// The greatest first.
fn causes(it: &Lost) -> Vec<(Cause, f64)> {
    let mut each = vec![
        (Cause::Others, it.other_cgroups),
        (Cause::Own, it.own_threads),
        (Cause::Quota, it.quota),
        (Cause::Memory, it.memory_limits),
        (Cause::Refaults, it.refaults),
        (Cause::Shaping, it.shaping),
        (Cause::Idle, it.idle_cpus),
    ];
    each.sort_by(|a, b| b.1.total_cmp(&a.1));
    each
}

fn words(cause: Cause, losses: &Losses) -> String {
    match cause {
        Cause::Others => {
            let share = |seconds: f64| 100.0 * seconds / losses.lost.other_cgroups;
            let named =
                losses.waited_for.iter().take(CULPRITS_NAMED).filter(|it| share(it.seconds) >= 1.0);
            let named: Vec<String> =
                named.map(|it| format!("{} {:.0}%", fit(&it.cgroup), share(it.seconds))).collect();
            match named.is_empty() {
                true => format!("{} other cgroups", losses.waited_for.len()),
                false => format!("other cgroups ({})", named.join(", ")),
            }
        }
        Cause::Own => "its own threads".into(),
        Cause::Quota => "its quota".into(),
        Cause::Memory => "memory limits".into(),
        Cause::Refaults => "refaults".into(),
        Cause::Shaping => "shaping".into(),
        Cause::Idle => "waiting while a CPU was idle".into(),
    }
}

/// Weights count only among siblings, so the one to change is just below where two paths part.
fn lever(victim: &str, culprit: &str) -> String {
    let shared = victim.split('/').zip(culprit.split('/')).take_while(|(a, b)| a == b).count();
    let branch = |path: &str| {
        let names: Vec<&str> = path.split('/').take(shared + 1).collect();
        names.get(shared).filter(|name| !["", GONE].contains(name)).map(|_| fit(&names.join("/")))
    };
    match (branch(culprit), branch(victim)) {
        (Some(theirs), _) => format!("A lower cpu.weight for {theirs}"),
        (_, Some(ours)) => format!("A higher cpu.weight for {ours}"),
        _ => "A cgroup of its own with a higher cpu.weight".to_owned(),
    }
}

fn remedy(cause: Cause, losses: &Losses, cgroups: &[Cgroup]) -> String {
    let name = |cgroup: &Cgroup| fit(&format!("/{}", cgroup.path));
    let within = || cgroups.iter().flat_map(Cgroup::descendants);
    match cause {
        Cause::Others => {
            let pair = losses.cgroups.first().zip(losses.waited_for.first());
            let lever = pair.map_or("A higher cpu.weight".to_owned(), |(victim, first)| lever(victim, &first.cgroup));
            format!("{lever} would help, or a policy that puts this first; `trimtab advise` drafts one.")
        }
        Cause::Own => "More CPUs or fewer busy threads would help, or the policy shinjuku if its short requests wait behind long ones.".into(),
        Cause::Quota => {
            let has_quota = |it: &Cgroup| it.quota().is_some();
            let capped = within().flat_map(|it| it.lineage()).find(has_quota);
            format!("A higher cpu.max{}, or a larger budget if it has one, would help.", capped.map_or(String::new(), |it| format!(" for {}", name(&it))))
        }
        Cause::Memory => {
            let bound = within().find_map(|it| memory_bound(&it));
            format!("A higher memory limit{}, or a larger budget if it has one, would help.", bound.map_or(String::new(), |it| format!(" for {}", name(&it))))
        }
        Cause::Refaults => "It reads back pages that were taken from it; memory.low would keep them, and so would tiering it less.".into(),
        Cause::Shaping => "A higher rate for its flow would help.".into(),
        Cause::Idle => "That is the time that a CPU takes to wake, or else its affinity, its enclave or its class keeps it from the idle ones.".into(),
    }
}

/// What was lost, and what would help. `subject` is what to call these cgroups.
pub fn of(subject: &str, losses: &Losses, cgroups: &[Cgroup]) -> [String; 2] {
    let causes = causes(&losses.lost);
    let total: f64 = causes.iter().map(|(_, seconds)| seconds).sum();
    let window = format!("in the last {:.0}s", losses.window_seconds.max(1.0));
    if total == 0.0 {
        return [format!("{subject} lost no time {window}."), "Nothing is holding it up.".into()];
    }
    let named = causes.iter().filter(|(_, seconds)| *seconds >= total / 100.0);
    let parts: Vec<String> = named
        .map(|(cause, seconds)| format!("{} to {}", time(*seconds), words(*cause, losses)))
        .collect();
    let help = match total < NEGLIGIBLE * losses.window_seconds {
        true => "That is next to nothing.".into(),
        false => remedy(causes[0].0, losses, cgroups),
    };
    [format!("{subject} lost {} {window}: {}.", time(total), parts.join(", ")), help]
}

#[cfg(test)]
mod tests {
    use trimtab_subsystem::control::WaitedFor;

    use super::*;

    #[test]
    fn the_weight_to_change_is_one_that_parts_the_two() {
        for (victim, culprit, expected) in [
            ("/system/redis", "/batch/job/1", "A lower cpu.weight for /batch"),
            ("/system/redis", "/system/cron", "A lower cpu.weight for /system/cron"),
            ("/system/redis", "/system/(gone)", "A higher cpu.weight for /system/redis"),
            ("/system/redis", "/", "A higher cpu.weight for /system"),
            ("/", "/batch/job", "A lower cpu.weight for /batch"),
        ] {
            assert_eq!(lever(victim, culprit), expected);
        }
    }

    #[test]
    fn the_greatest_loss_comes_first_and_decides_the_advice() {
        let mut losses = Losses::default();
        (losses.window_seconds, losses.cgroups) = (60.0, vec!["/web".into()]);
        assert_eq!(of("web", &losses, &[])[0], "web lost no time in the last 60s.");
        (losses.lost.own_threads, losses.lost.other_cgroups, losses.lost.idle_cpus) =
            (2.0, 10.0, 0.01);
        losses.waited_for = [("/a", 9.0), ("/b", 1.0)]
            .map(|(it, seconds)| WaitedFor { cgroup: it.into(), seconds })
            .into();
        let [lost, help] = of("web", &losses, &[]);
        assert_eq!(
            lost,
            "web lost 12s in the last 60s: 10s to other cgroups (/a 90%, /b 10%), 2s to its own threads."
        );
        assert!(help.starts_with("A lower cpu.weight for /a"));
        losses.lost.shaping = 11.0;
        assert!(of("web", &losses, &[])[1].contains("rate for its flow"));
    }
}
