//! Warnings of cgroup patterns that match nothing on this host.

use trimtab_machinery::cgroups::Cgroup;
use trimtab_policy::{Pattern, did_you_mean};

/// Further ones are only counted.
const MOST: usize = 100;

/// The nearest spelling, at the first level where the pattern stops matching.
fn advice(root: &Cgroup, pattern: &Pattern) -> Option<String> {
    let mut parent = root.clone();
    for level in pattern.levels().take_while(|level| !level.contains(['*', '?'])) {
        let Some(child) = parent.child(level) else {
            let children: Vec<Cgroup> = parent.children().collect();
            let names: Vec<&str> =
                children.iter().filter_map(|it| it.path.rsplit('/').next()).collect();
            return Some(did_you_mean(level, &names)).filter(|advice| advice.ends_with('?'));
        };
        parent = child;
    }
    None
}

fn under(root: &Cgroup, patterns: &[(String, Pattern)]) -> Vec<String> {
    let mut unmatched = patterns.iter().filter(|(_, pattern)| root.matching(pattern).is_empty());
    let warn = |(place, pattern): &(String, Pattern)| {
        let advice = advice(root, pattern).map_or(String::new(), |advice| format!("; {advice}"));
        format!("{place}: the cgroup `{pattern}` matches nothing yet{advice}")
    };
    let mut warnings: Vec<String> = unmatched.by_ref().take(MOST).map(warn).collect();
    warnings.extend(
        Some(unmatched.count())
            .filter(|rest| *rest > 0)
            .map(|rest| format!("{rest} more cgroup patterns match nothing")),
    );
    warnings
}

/// One for each such pattern, with where it is used.
pub fn cgroups(patterns: &[(String, Pattern)]) -> Vec<String> {
    match Cgroup::root() {
        _ if patterns.is_empty() => Vec::new(),
        Ok(root) => under(&root, patterns),
        Err(cause) => vec![format!("every cgroup pattern matches nothing: {cause}")],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slip_of_the_keys_gets_the_nearest_spelling() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(folder.path().join("jobs/batch")).unwrap();
        let patterns = ["jobs/*", "jobs/bacth", "web"].map(|it| ("a".into(), it.parse().unwrap()));
        assert_eq!(
            under(&Cgroup::root_at(folder.path().into()), &patterns),
            [
                "a: the cgroup `jobs/bacth` matches nothing yet; did you mean `batch`?",
                "a: the cgroup `web` matches nothing yet"
            ]
        );
    }
}
