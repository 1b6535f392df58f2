//! The time that some cgroups' threads have lost in the last minute, by cause.

use std::collections::{BTreeMap, HashMap};

use trimtab_machinery::cgroups::{Cgroup, field};
use trimtab_policy::Span;
use trimtab_subsystem::control::{Losses, WaitedFor};

use crate::subject::but_the_root;
use crate::watcher::{Culprit, Watcher};

const MAX_DEPTH: usize = 32;
/// In place of the name of a cgroup that has been removed.
pub(crate) const GONE: &str = "(gone)";

fn seconds(span: Span) -> f64 {
    span.0 as f64 / 1e9
}

/// The seconds of the last minute in which one of its threads was stalled. The kernel keeps a mean in
/// which older time counts for less.
fn pressure(cgroup: &Cgroup, file: &str) -> f64 {
    let text = cgroup.read(file).unwrap_or_default();
    let percent =
        text.split_whitespace().find_map(|word| word.strip_prefix("avg60=")?.parse::<f64>().ok());
    percent.unwrap_or(0.0) * 0.6
}

/// With the multi-generation LRU, the kernel counts most waits for a file's evicted page as plain I/O.
fn memory_stall(cgroup: &Cgroup) -> f64 {
    let [memory, io] = ["memory.stat", "io.stat"].map(|file| cgroup.read(file).unwrap_or_default());
    let refaulted = field(&memory, "workingset_refault_file") * rustix::param::page_size() as u64;
    let moved = io
        .split_whitespace()
        .filter_map(|word| word.split_once("bytes=")?.1.parse::<u64>().ok())
        .sum::<u64>();
    let share = if moved == 0 { 0.0 } else { (refaulted as f64 / moved as f64).min(1.0) };
    pressure(cgroup, "memory.pressure").max(share * pressure(cgroup, "io.pressure"))
}

/// The cgroup at or above it that has run into a limit on memory and is still near one.
pub(crate) fn memory_bound(cgroup: &Cgroup) -> Option<Cgroup> {
    cgroup.lineage().into_iter().find(|it| {
        let (events, used) =
            (it.read("memory.events").unwrap_or_default(), it.memory().unwrap_or(0));
        let is_near = |file| it.number::<u64>(file).is_some_and(|limit| used >= limit / 2);
        field(&events, "high") + field(&events, "max") > 0
            && (is_near("memory.high") || is_near("memory.max"))
    })
}

/// Names cgroups by id, and one that has gone by the nearest above it that has not.
struct Tree<'a>(&'a Watcher, HashMap<u64, Option<String>>);

impl Tree<'_> {
    fn path(&mut self, id: u64) -> Option<String> {
        if !self.1.contains_key(&id) {
            let mut above =
                std::iter::successors(Some(id), |id| self.0.parent(*id)).take(MAX_DEPTH);
            let path = above.find_map(|id| self.1.get(&id).cloned().flatten());
            let below = |path: String| match path.as_str() {
                "" => GONE.to_owned(),
                _ if path.ends_with(GONE) => path,
                _ => format!("{path}/{GONE}"),
            };
            self.1.insert(id, path.map(below));
        }
        self.1[&id].clone()
    }
}

/// Of these cgroups and all below them, but for shaping.
pub fn of(watcher: &Watcher, root: &Cgroup, cgroups: &[Cgroup]) -> Losses {
    let known = root.descendants().into_iter().map(|it| (it.id, Some(it.path)));
    let mut tree = Tree(watcher, known.collect());
    let is_ours = |path: &str| {
        cgroups.iter().any(|it| if it.path.is_empty() { path.is_empty() } else { it.holds(path) })
    };
    let (window, each) = watcher.losses(|id| tree.path(id).is_some_and(|path| is_ours(&path)));
    let (mut losses, mut others) = (Losses::default(), BTreeMap::<String, f64>::new());
    losses.window_seconds = seconds(window);
    for (culprit, lost) in each {
        *match culprit {
            Culprit::Quota => &mut losses.lost.quota,
            Culprit::Nobody => &mut losses.lost.idle_cpus,
            Culprit::Cgroup(id) => match tree.path(id) {
                Some(path) if is_ours(&path) => &mut losses.lost.own_threads,
                path => others.entry(format!("/{}", path.as_deref().unwrap_or(GONE))).or_default(),
            },
        } += seconds(lost);
    }
    losses.lost.other_cgroups = others.values().fold(0.0, |sum, seconds| sum + seconds);
    losses.waited_for =
        others.into_iter().map(|(cgroup, seconds)| WaitedFor { cgroup, seconds }).collect();
    losses.waited_for.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    for cgroup in &but_the_root(cgroups) {
        let stall = memory_stall(cgroup);
        let is_limited =
            stall > 0.0 && cgroup.descendants().iter().any(|it| memory_bound(it).is_some());
        *if is_limited { &mut losses.lost.memory_limits } else { &mut losses.lost.refaults } +=
            stall;
    }
    losses.cgroups = cgroups.iter().map(|cgroup| format!("/{}", cgroup.path)).collect();
    losses
}
