//! Finds the cgroups that an operator means by a word.

use std::fs;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use trimtab_machinery::cgroups::Cgroup;
use trimtab_machinery::procfs;
use trimtab_policy::sched::Name;
use trimtab_policy::{Pattern, Patterns};
use trimtab_subsystem::text::{fit, plain};

/// As Docker and Podman print one.
const SHORT_ID: usize = 12;

/// What is asked about.
#[derive(Debug)]
pub struct Subject {
    /// What to call it in a sentence.
    pub name: String,
    /// At least one, and none inside another. The root stands for its own threads alone.
    pub cgroups: Vec<Cgroup>,
}

fn last_name(cgroup: &Cgroup) -> &str {
    cgroup.path.rsplit('/').next().unwrap_or_default()
}

/// Those that stand for all below them too.
pub fn but_the_root(cgroups: &[Cgroup]) -> Vec<Cgroup> {
    cgroups.iter().filter(|it| !it.path.is_empty()).cloned().collect()
}

impl Subject {
    /// `what` is said beside the cgroups, unless it is empty.
    fn new(what: &str, all: Vec<Cgroup>) -> Option<Self> {
        let root = all.iter().find(|it| it.path.is_empty()).cloned();
        let all: Vec<Cgroup> =
            Cgroup::outermost(but_the_root(&all)).into_iter().chain(root).collect();
        let place = match &all[..] {
            [] => return None,
            [one] => fit(&format!("/{}", one.path)),
            many => format!("{} cgroups", many.len()),
        };
        Some(Self {
            name: if what.is_empty() { place } else { format!("{what} ({place})") },
            cgroups: all,
        })
    }
}

/// Takes the word for a cgroup's path, an app, a unit, a pid, a process's name and a container's id, in
/// that order. `app` has the patterns of the app that it names, if any.
pub fn find(word: &str, app: Option<&Patterns>, root: &Cgroup, proc: &Path) -> Result<Subject> {
    let word = word.trim();
    let id = word.split_once("://").map_or(word, |(_, id)| id);
    let pattern = word.parse::<Pattern>();
    let by_path = pattern.as_ref().map(|pattern| root.matching(pattern)).unwrap_or_default();
    let members =
        || app.into_iter().flat_map(|app| &app.0).flat_map(|it| root.matching(it)).collect();
    if let Some(found) =
        Subject::new("", by_path).or_else(|| Subject::new(&format!("the app {word}"), members()))
    {
        return Ok(found);
    }
    let tree = root.descendants();
    let those = |holds: &dyn Fn(&Cgroup) -> bool| {
        tree.iter().filter(|it| holds(it)).cloned().collect::<Vec<_>>()
    };
    let home = |process: &Path| root.child(&Cgroup::path_in(process)?);
    let as_printed =
        || Subject::new("", those(&|it| plain(&it.path) == word.trim_start_matches('/')));
    let unit = || {
        let names = [word.to_owned(), format!("{word}.service")];
        let names = &names[usize::from(!word.contains('.'))..];
        Subject::new("", those(&|it| names.iter().any(|name| name == last_name(it))))
    };
    let pid = || {
        let process = proc.join(word.parse::<u32>().ok()?.to_string());
        Subject::new(
            &format!("the cgroup of {} {word}", procfs::name_in(&process)),
            vec![home(&process)?],
        )
    };
    let named = || {
        let name: Name = word.parse().ok()?;
        let program =
            |process: &Path| fs::read_link(process.join("exe")).is_ok_and(|it| it.ends_with(word));
        let processes =
            procfs::numbered(proc).filter(|it| name.matches(&procfs::name_in(it)) || program(it));
        Subject::new(word, processes.filter_map(|it| home(&it)).collect())
    };
    if let Some(found) = as_printed().or_else(unit).or_else(pid).or_else(named) {
        return Ok(found);
    }
    let is_id = id.len() >= 4 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
    let has_id = |it: &Cgroup| {
        let is_its =
            |part: &str| part.len() >= SHORT_ID && part.starts_with(&id.to_ascii_lowercase());
        // Podman and CRI-O give a container's monitor a cgroup with the same id.
        is_id
            && !last_name(it).contains("conmon")
            && last_name(it).split(['-', '.', ':']).any(is_its)
    };
    let Some(found) = Subject::new(&format!("the container {id:.SHORT_ID$}"), those(&has_id))
    else {
        pattern?;
        bail!("there is no cgroup {word}, and no app, unit, process or container of that name");
    };
    ensure!(
        found.cgroups.len() == 1,
        "{} containers' ids begin with {id}; give more of it",
        found.cgroups.len()
    );
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_way_to_name_a_service_finds_its_cgroups() {
        let (tree, proc) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let [first, second] =
            ["0123456789abcdef", "0123ffffffffffff"].map(|id| format!("docker-{id}.scope"));
        for path in
            ["system.slice/redis.service/inner", "shop/a", "shop/b", "e\x1bvil", &first, &second]
        {
            fs::create_dir_all(tree.path().join(path)).unwrap();
        }
        for (pid, name, cgroup) in [
            (7, "nginx", "shop/a"),
            (8, "nginx", "shop/b"),
            (6, "nginx", ""),
            (9, "a-very-long-nam", "shop/b"),
        ] {
            let process = proc.path().join(pid.to_string());
            fs::create_dir(&process).unwrap();
            fs::write(process.join("comm"), format!("{name}\n")).unwrap();
            fs::write(process.join("cgroup"), format!("0::/{cgroup}\n")).unwrap();
        }
        let (root, app) = (Cgroup::root_at(tree.path().into()), "shop/*".parse().unwrap());
        let name = |word: &str| {
            let found = find(word, (word == "Café shop").then_some(&app), &root, proc.path());
            found.map_or_else(|error| error.to_string(), |it| it.name)
        };
        for (word, expected) in [
            ("/sys/fs/cgroup/shop/a/", "/shop/a"),
            ("Café shop", "the app Café shop (2 cgroups)"),
            ("redis", "/system.slice/redis.service"),
            ("redis.service", "/system.slice/redis.service"),
            ("7", "the cgroup of nginx 7 (/shop/a)"),
            ("nginx", "nginx (3 cgroups)"),
            ("a-very-long-name-indeed", "a-very-long-name-indeed (/shop/b)"),
            (
                "docker://0123456789AB",
                "the container 0123456789AB (/docker-0123456789abcdef.scope)",
            ),
            (r"/e\u{1b}vil", "/e\x1bvil"),
            ("0123", "2 containers' ids begin with 0123; give more of it"),
            (
                "inner",
                "there is no cgroup inner, and no app, unit, process or container of that name",
            ),
        ] {
            assert_eq!(name(word), expected);
        }
    }
}
