//! The applications as the config gives them, and which cgroups are their members.

use std::collections::{BTreeMap, HashSet};

use serde::{Deserialize, Serialize};
use trimtab_policy::{Bytes, Cpus, Patterns};

use trimtab_machinery::cgroups::{Cgroup, Watch};

/// An application.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct App {
    /// What to call it.
    pub name: String,
    /// Each cgroup that one of these matches is a member.
    pub cgroups: Patterns,
    /// Without one, its members' CPU is left alone.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu: Option<Cpus>,
    /// Likewise.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<Bytes>,
    /// A member has the bounds of the one that covers it most closely.
    #[serde(rename = "member", skip_serializing_if = "Vec::is_empty")]
    pub bounds: Vec<Bounds>,
}

/// Floors and ceilings for each of some members.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Bounds {
    pub cgroups: Patterns,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu_floor: Option<Cpus>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu_ceiling: Option<Cpus>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_floor: Option<Bytes>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_ceiling: Option<Bytes>,
}

impl App {
    pub(super) fn bounds_of(&self, path: &str) -> Bounds {
        let best = Patterns::best_of(self.bounds.iter().map(|bounds| &bounds.cgroups), path);
        best.map(|(index, _)| self.bounds[index].clone()).unwrap_or_default()
    }
}

#[derive(Default)]
pub struct Roster {
    /// Each with its application's index.
    pub members: BTreeMap<u64, (usize, Cgroup)>,
    /// Why some that match are not members.
    pub passed_over: Vec<String>,
}

impl Roster {
    /// `own` is the path of Trimtab's cgroup.
    pub fn take(cgroups: &Watch, apps: &[App], own: &str) -> Self {
        let mut matched = BTreeMap::new();
        for (index, app) in apps.iter().enumerate() {
            for cgroup in app.cgroups.0.iter().flat_map(|pattern| cgroups.matching(pattern)) {
                matched.entry(cgroup.clone()).or_insert(index);
            }
        }
        let (mut roster, mut paths) = (Self::default(), HashSet::new());
        // In order of path, so each comes after its ancestors.
        for (cgroup, app) in matched {
            let path = &cgroup.path;
            let outer = path
                .match_indices('/')
                .map(|(at, _)| &path[..at])
                .find(|outer| paths.contains(*outer));
            if cgroup.holds(own) {
                roster
                    .passed_over
                    .push(format!("{path} is left alone, because Trimtab runs in it"));
            } else if let Some(outer) = outer {
                roster
                    .passed_over
                    .push(format!("{path} is left alone, because it is inside the member {outer}"));
            } else {
                paths.insert(path.clone());
                roster.members.insert(cgroup.id, (app, cgroup));
            }
        }
        roster
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cgroup_has_one_owner_and_trimtab_has_none() {
        let folder = tempfile::tempdir().unwrap();
        for path in ["s/a/inner", "s/b", "s/trimtab/sub", "s/trim"] {
            std::fs::create_dir_all(folder.path().join(path)).unwrap();
        }
        let apps = ["s/b,s/a/*", "s/*"]
            .map(|list| App { cgroups: list.parse().unwrap(), ..App::default() });
        let mut cgroups = Watch::new(Some(Cgroup::root_at(folder.path().into()))).unwrap();
        cgroups.follow(apps.iter().flat_map(|app| &app.cgroups.0));
        let roster = Roster::take(&cgroups, &apps, "s/trimtab/sub");
        let mut members: Vec<_> =
            roster.members.values().map(|(app, cgroup)| (&*cgroup.path, *app)).collect();
        members.sort();
        assert_eq!(members, [("s/a", 1), ("s/b", 0), ("s/trim", 1)]);
        assert_eq!(roster.passed_over.len(), 2);
        std::fs::create_dir_all(folder.path().join("s/new/inner")).unwrap();
        cgroups.follow(&apps[1].cgroups.0);
        let has = |path| cgroups.matching(&apps[1].cgroups.0[0]).iter().any(|it| it.path == path);
        assert!(has("s/new") && !has("s/new/inner"));
    }
}
