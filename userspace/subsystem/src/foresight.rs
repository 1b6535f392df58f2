//! What a config would do to this host, for a reload to warn of.

use serde::{Deserialize, Serialize};
use trimtab_machinery::cgroups::{Cgroup, field};
use trimtab_machinery::now;
use trimtab_policy::{Bytes, Cpus, Patterns, Span};

use crate::text::size;

/// CPU use is measured for this long.
const GLANCE: Span = Span::millis(400);

/// The most that some cgroups could use.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[allow(missing_docs)]
pub struct Ceiling {
    /// What sets it, as the subject of a sentence.
    pub what: String,
    pub cgroups: Patterns,
    /// It is for each of them, and not for all together.
    pub each: bool,
    pub cpu: Option<Cpus>,
    pub memory: Option<Bytes>,
}

fn total(cgroups: &[Cgroup], of: impl Fn(&Cgroup) -> Option<u64>) -> u64 {
    cgroups.iter().filter_map(of).sum()
}

/// Its memory, but for the page cache that the kernel can drop.
pub fn pinned_memory(cgroup: &Cgroup) -> Option<u64> {
    let stat = cgroup.read("memory.stat")?;
    Some(
        cgroup
            .memory()?
            .saturating_sub(field(&stat, "active_file") + field(&stat, "inactive_file")),
    )
}

fn memory_harm(what: &str, most: Bytes, cgroups: &[Cgroup]) -> Option<String> {
    let (used, pinned) = (total(cgroups, Cgroup::memory), total(cgroups, pinned_memory));
    let outcome = match pinned > most.0 {
        true => format!("{} of that is not page cache, so a process could be killed", size(pinned)),
        false => "page cache would be evicted".to_owned(),
    };
    (used > most.0)
        .then(|| format!("{what} is {most} of memory, below the {} in use; {outcome}", size(used)))
}

/// A warning for each that is below present use. It takes a moment if one is of CPU time.
pub fn harms(ceilings: &[Ceiling], root: &Cgroup) -> Vec<String> {
    let mut groups: Vec<(String, &Ceiling, Vec<Cgroup>)> = Vec::new();
    for ceiling in ceilings {
        let found =
            Cgroup::outermost(ceiling.cgroups.0.iter().flat_map(|it| root.matching(it)).collect());
        let alone =
            |it: &Cgroup| (format!("{} for /{}", ceiling.what, it.path), ceiling, vec![it.clone()]);
        match ceiling.each {
            true => groups.extend(found.iter().map(alone)),
            false => groups.push((ceiling.what.clone(), ceiling, found)),
        }
    }
    let read = |cgroups: &[Cgroup]| (now(), Span::micros(total(cgroups, Cgroup::usage_usec)));
    let before: Vec<_> = groups.iter().map(|(.., cgroups)| read(cgroups)).collect();
    if groups.iter().any(|(_, ceiling, cgroups)| ceiling.cpu.is_some() && !cgroups.is_empty()) {
        std::thread::sleep(GLANCE.into());
    }
    let mut warnings = Vec::new();
    for ((what, ceiling, cgroups), (then, had)) in groups.iter().zip(before) {
        let (now, has) = read(cgroups);
        let cpus = |amount: Cpus| amount.0 as f64 / Cpus::ONE.0 as f64;
        let used = cpus(Cpus::of(has - had, now - then));
        warnings.extend(ceiling.cpu.map(cpus).filter(|most| used > 1.05 * most).map(|most| {
            format!("{what} is {most} CPUs, below the {used:.2} in use; its threads would wait")
        }));
        warnings.extend(ceiling.memory.and_then(|most| memory_harm(what, most, cgroups)));
    }
    warnings
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_budget_is_held_against_the_sum_and_a_ceiling_against_each() {
        let tree = tempfile::tempdir().unwrap();
        for (path, cache) in [("shop/a", 0), ("shop/b", 90 << 20)] {
            let folder = tree.path().join(path);
            std::fs::create_dir_all(&folder).unwrap();
            std::fs::write(folder.join("memory.current"), format!("{}\n", 100 << 20)).unwrap();
            std::fs::write(folder.join("memory.stat"), format!("inactive_file {cache}\n")).unwrap();
        }
        let warnings = |mib, each| {
            let (cgroups, memory) = ("shop/*, shop/a".parse().unwrap(), Some(Bytes::mib(mib)));
            harms(
                &[Ceiling { what: "it".into(), cgroups, each, memory, cpu: None }],
                &Cgroup::root_at(tree.path().into()),
            )
        };
        assert!(warnings(200, false).is_empty() && warnings(100, true).is_empty());
        assert_eq!(
            warnings(150, false),
            ["it is 150MiB of memory, below the 200.0MiB in use; page cache would be evicted"]
        );
        let each = warnings(50, true);
        assert!(
            each[0].starts_with("it for /shop/a")
                && each[0].ends_with("killed")
                && each[1].ends_with("evicted")
        );
    }
}
