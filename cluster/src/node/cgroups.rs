//! Pods' cgroups, under the kubelet's systemd and cgroupfs layouts alike.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

/// A kubelet may have a cgroup root of its own, as under kind.
const DEEPEST: usize = 5;

/// The uid in a pod cgroup's name: `pod<uid>`, or `kubepods-burstable-pod<uid>.slice` with `_` for `-`.
pub fn uid_in(name: &str) -> Option<String> {
    let uid = match name.strip_suffix(".slice") {
        Some(slice) => slice.rsplit_once("-pod")?.1,
        None => name.strip_prefix("pod")?,
    };
    (uid.len() >= 32).then(|| uid.replace('_', "-"))
}

/// Each pod's path from the root, by uid. It looks only where a kubelet puts them, and never inside one.
pub fn find_pods(root: &Path) -> BTreeMap<String, String> {
    let (mut found, mut folders) = (BTreeMap::new(), vec![PathBuf::new()]);
    while let Some(folder) = folders.pop() {
        let entries = fs::read_dir(root.join(&folder)).into_iter().flatten().flatten();
        for entry in entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())) {
            let (name, path) =
                (entry.file_name().to_string_lossy().into_owned(), folder.join(entry.file_name()));
            if let Some(uid) =
                uid_in(&name).filter(|_| folder.to_string_lossy().contains("kubepods"))
            {
                found.insert(uid, path.to_string_lossy().into_owned());
            } else if ["kube", "burstable", "besteffort"].iter().any(|word| name.contains(word))
                && path.components().count() < DEEPEST
            {
                folders.push(path);
            }
        }
    }
    found
}

/// What the kernel says of a cgroup.
#[derive(Debug, Clone, Copy, Default)]
pub struct Reading {
    pub cpu_micros: u64,
    pub memory: u64,
    /// Without the cache that has not been used twice.
    pub working_set: u64,
    /// Without any cache.
    pub pinned: u64,
}

/// `None` if it has gone.
pub fn read(folder: &Path) -> Option<Reading> {
    let text = |file: &str| fs::read_to_string(folder.join(file)).ok();
    let field = |text: &str, key: &str| {
        text.lines()
            .find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok())
            .unwrap_or(0u64)
    };
    let memory = text("memory.current").and_then(|text| text.trim().parse().ok()).unwrap_or(0u64);
    let stat = text("memory.stat").unwrap_or_default();
    let working_set = memory.saturating_sub(field(&stat, "inactive_file"));
    Some(Reading {
        cpu_micros: field(&text("cpu.stat")?, "usage_usec"),
        memory,
        working_set,
        pinned: working_set.saturating_sub(field(&stat, "active_file")),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_pods_in_every_layout_and_not_inside_another() {
        let (root, uid) = (tempfile::tempdir().unwrap(), |n: usize| {
            format!("{n}f9c2d1e-0a6b-4c55-9d7e-3b1a2c4d5e6f")
        });
        let slice = |n| uid(n).replace('-', "_");
        let paths = [
            format!("kubepods/pod{}", uid(0)),
            format!("kubepods/besteffort/pod{}", uid(1)),
            format!("kubepods.slice/kubepods-pod{}.slice", slice(2)),
            format!(
                "kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{}.slice",
                slice(3)
            ),
            format!("kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-pod{}.slice", slice(4)),
        ];
        let decoys =
            [format!("{}/kubepods/pod{}", paths[0], uid(5)), format!("user.slice/pod{}", uid(6))];
        paths
            .iter()
            .chain(&decoys)
            .for_each(|path| fs::create_dir_all(root.path().join(path)).unwrap());
        assert_eq!(find_pods(root.path()), (0..).map(uid).zip(paths).collect());
    }
}
