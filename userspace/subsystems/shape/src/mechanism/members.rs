//! The cgroups that make up a flow, and how its limit on a disk is divided among them.
//!
//! A cgroup is in the flow whose pattern covers it most closely. BPF can tell that by itself, but
//! io.max holds a whole subtree and the root has none. So on a disk, a cgroup that has another flow
//! inside it is replaced by its children.

use trimtab_machinery::Result;
use trimtab_machinery::cgroups::Cgroup;
use trimtab_machinery::journal::{Journal, Setting};
use trimtab_policy::Pattern;
use trimtab_policy::limits::Split;

use super::io_max::IoMax;

const WHOLE: f64 = 1e9;
/// What an idle member may take of the limit, on top, while no other wants it all and while one does.
const IDLE_PARTS: [f64; 2] = [0.5, 0.05];
/// Of the resource. A member that has stopped falls under this in about a second.
const IDLE: f64 = 1e-4;

pub struct Member {
    pub cgroup: Cgroup,
    pub io_max: Option<IoMax>,
    /// Its `io.weight`, if we have set that.
    pub weight: Option<Setting>,
    /// Of the flow's limit.
    pub part: f64,
    /// Of the resource, lately.
    pub used: f64,
}

impl Member {
    pub fn is_idle(&self) -> bool {
        self.used <= IDLE
    }

    pub fn restore(self, journal: &mut Option<Journal>) -> Result<()> {
        let Some(journal) = journal else { return Ok(()) };
        self.weight.iter().try_for_each(|it| journal.restore(&[it]))?;
        self.io_max.map_or(Ok(()), |line| line.restore(journal))
    }
}

/// The index of the pattern that covers a path most closely: the deepest, and then the one that spells most out.
pub fn owner(patterns: &[&Pattern], path: &str) -> Option<usize> {
    let rank = |(index, pattern): (usize, &&Pattern)| {
        let spelled =
            || pattern.levels().flat_map(str::chars).filter(|c| !"*?".contains(*c)).count();
        Some((pattern.covers(path)?, spelled(), std::cmp::Reverse(index)))
    };
    Some(patterns.iter().enumerate().filter_map(rank).max()?.2.0)
}

/// The members of the flow at `index`, from its pattern's matches. `own` is Trimtab's cgroup.
pub fn find(
    patterns: &[&Pattern],
    index: usize,
    mut pending: Vec<Cgroup>,
    own: Option<&str>,
) -> Vec<Cgroup> {
    let mut members = Vec::new();
    while let Some(cgroup) = pending.pop() {
        let is_parted =
            |own| cgroup.holds(own) || patterns.iter().any(|it| it.reaches_below(&cgroup.path));
        match owner(patterns, &cgroup.path) == Some(index) {
            true if own.is_some_and(is_parted) => pending.extend(cgroup.children()),
            true => members.push(cgroup),
            false => {}
        }
    }
    members.sort();
    members
}

/// Gives each member a max-min fair part of a flow that is allowed this share.
pub fn divide(members: &mut [Member], allowed: f64) {
    if let [only] = members {
        return only.part = 1.0;
    }
    let is_hungry = |it: &Member| it.used > 0.85 * it.part * allowed;
    let idle_part = IDLE_PARTS[usize::from(members.iter().any(is_hungry))];
    let (mut active, idle): (Vec<_>, Vec<_>) = members.iter_mut().partition(|it| !it.is_idle());
    let wish = |it: &&mut Member| if is_hungry(it) { 1.0 } else { 1.25 * it.used / allowed };
    let mut split = Split::new(WHOLE as u64, active.len());
    split
        .raise_to(active.iter().map(|it| (wish(it) * WHOLE) as u64))
        .raise_to(active.iter().map(|_| u64::MAX));
    active.iter_mut().zip(split.given()).for_each(|(it, given)| it.part = *given as f64 / WHOLE);
    idle.into_iter().for_each(|it| it.part = idle_part);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flow_has_all_below_it_that_is_not_another_flows_or_trimtabs() {
        let folder = tempfile::tempdir().unwrap();
        for path in ["system/db/inner", "system/cron", "system/trimtab", "user", "jobs/a", "jobs/b"]
        {
            std::fs::create_dir_all(folder.path().join(path)).unwrap();
        }
        let root = Cgroup::root_at(folder.path().into());
        let patterns =
            ["/", "system/db", "jobs/*", "jobs/b"].map(|it| it.parse::<Pattern>().unwrap());
        let members = |index: usize, own| {
            let found = find(&patterns.each_ref(), index, root.matching(&patterns[index]), own);
            found.into_iter().map(|it| it.path).collect::<Vec<_>>().join(" ")
        };
        let on_disk = [0, 1, 2, 3].map(|index| members(index, Some("system/trimtab")));
        assert_eq!(on_disk, ["system/cron user", "system/db", "jobs/a", "jobs/b"]);
        assert_eq!([members(0, None), members(2, None)], ["", "jobs/a"]);
    }
}
