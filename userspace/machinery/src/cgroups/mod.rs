//! The cgroup v2 tree. It is written only through a journal.

mod follower;
mod names;
mod paths;
mod watch;

use std::fs;
use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use trimtab_policy::{Cpus, Pattern, Span};

pub use names::spell;
pub use paths::Paths;
pub use watch::Watch;

use crate::journal::Setting;
use crate::{Error, Result};

/// Where the tree is mounted.
pub const MOUNT: &str = "/sys/fs/cgroup";

const CGROUP2_MAGIC: u64 = 0x6367_7270;

/// A cgroup at the moment that it was listed.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cgroup {
    /// From the root, with no slash at either end. Bytes that are not UTF-8 are [`spell`]ed.
    pub path: String,
    /// Its folder's inode number, which is what BPF knows it by.
    pub id: u64,
    folder: PathBuf,
}

/// A number from a file of keys and values, or 0 if this kernel has no such key.
pub fn field(text: &str, key: &str) -> u64 {
    let value = |line: &str| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok();
    text.lines().find_map(value).unwrap_or(0)
}

/// Each node, with its bytes of one kind, from the text of `memory.numa_stat`.
pub fn by_node(text: &str, kind: &str) -> impl Iterator<Item = (u32, u64)> {
    let line = text.lines().find_map(|line| line.strip_prefix(kind)?.strip_prefix(' '));
    line.unwrap_or_default().split(' ').filter_map(|word| {
        let (node, bytes) = word.strip_prefix('N')?.split_once('=')?;
        node.parse().ok().zip(bytes.parse().ok())
    })
}

impl Cgroup {
    /// One of its files, or `None` if the file or the cgroup is gone.
    pub fn read(&self, file: &str) -> Option<String> {
        fs::read_to_string(self.folder.join(file)).ok()
    }

    /// One of its files, if that holds a number. `max` is none.
    pub fn number<T: FromStr>(&self, file: &str) -> Option<T> {
        self.read(file)?.trim().parse().ok()
    }

    /// Whether any process is in it or below it.
    pub fn is_populated(&self) -> bool {
        self.read("cgroup.events").is_some_and(|text| field(&text, "populated") > 0)
    }

    /// One of its files, for a journal.
    pub fn setting(&self, file: &str) -> Setting {
        Setting::new(&self.folder.join(file), Some(self.id))
    }

    /// Whether a path is its own or a descendant's.
    pub fn holds(&self, path: &str) -> bool {
        let rest = path.strip_prefix(&self.path);
        self.path.is_empty() || rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    }

    /// The path of a process's cgroup. `process` is its id, or `self`.
    pub fn path_of(process: &str) -> Option<String> {
        Self::path_in(&Path::new("/proc").join(process))
    }

    /// The same, by the process's folder in /proc.
    pub fn path_in(process: &Path) -> Option<String> {
        spell(&fs::read(process.join("cgroup")).ok()?)
            .lines()
            .find_map(|line| line.strip_prefix("0::/"))
            .map(str::to_owned)
    }

    /// On the root: the cgroup that a process or a thread is in.
    pub fn home_of(&self, pid: u32) -> Option<Self> {
        self.child(&Self::path_of(&pid.to_string())?)
    }

    /// The CPU time that it and its descendants have had, in microseconds.
    pub fn usage_usec(&self) -> Option<u64> {
        Some(field(&self.read("cpu.stat")?, "usage_usec"))
    }

    /// The memory that it and its descendants have, in bytes.
    pub fn memory(&self) -> Option<u64> {
        self.number("memory.current")
    }

    /// How much more `current` may hold under these limits, its own and those above it.
    pub fn room_under(&self, limits: &[&str], current: &str) -> u64 {
        let own = |cgroup: &Self| {
            let limit: u64 = limits.iter().filter_map(|file| cgroup.number(file)).min()?;
            Some(limit.saturating_sub(cgroup.number(current)?))
        };
        self.lineage().iter().filter_map(own).min().unwrap_or(u64::MAX)
    }

    /// How much more memory it can take before it or an ancestor must give some up.
    pub fn memory_room(&self) -> u64 {
        self.room_under(&["memory.high", "memory.max"], "memory.current")
    }

    /// Its `cpu.max`, if that is a limit.
    pub fn quota(&self) -> Option<Cpus> {
        let text = self.read("cpu.max")?;
        let (quota, period) = text.trim().split_once(' ')?;
        Some(Cpus::of(Span::micros(quota.parse().ok()?), Span::micros(period.parse().ok()?)))
    }

    /// Those in it and below it.
    pub fn processes(&self) -> Vec<u32> {
        let lists: String =
            self.descendants().iter().filter_map(|it| it.read("cgroup.procs")).collect();
        lists.lines().filter_map(|pid| pid.parse().ok()).collect()
    }

    /// Its folder, to attach BPF to.
    pub fn open(&self) -> std::io::Result<fs::File> {
        fs::File::open(&self.folder)
    }

    /// Those that are inside no other, in order.
    pub fn outermost(mut all: Vec<Self>) -> Vec<Self> {
        all.sort_by(|a, b| a.path.split('/').cmp(b.path.split('/')));
        all.dedup_by(|later, earlier| earlier.holds(&later.path));
        all
    }

    /// Its children.
    pub fn children(&self) -> impl Iterator<Item = Self> + use<> {
        let parent = self.path.clone();
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(
            move |entry| {
                let separator = if parent.is_empty() { "" } else { "/" };
                let path =
                    format!("{parent}{separator}{}", spell(entry.file_name().as_encoded_bytes()));
                Self { path, id: entry.ino(), folder: entry.path() }
            },
        )
    }

    /// The one at this path below it.
    pub fn child(&self, name: &str) -> Option<Self> {
        let mut folder = self.folder.join(name);
        if name.contains("\\x{") && !folder.exists() {
            folder = self.folder.join(names::unspell(name));
        }
        let id = fs::metadata(&folder).ok().filter(fs::Metadata::is_dir)?.ino();
        Some(Self {
            path: format!("{}/{name}", self.path).trim_start_matches('/').to_owned(),
            id,
            folder,
        })
    }

    /// Itself and its ancestors, up to but without the root.
    pub fn lineage(&self) -> Vec<Self> {
        let above = |cgroup: &Self| {
            let path = cgroup.path.rsplit_once('/')?.0.to_owned();
            Some(Self { path, ..Self::root_at(cgroup.folder.parent()?.to_owned()) })
        };
        std::iter::successors(Some(self.clone()), above)
            .filter(|cgroup| !cgroup.path.is_empty())
            .collect()
    }

    /// Itself and everything below, parents first.
    pub fn descendants(&self) -> Vec<Self> {
        let mut found = vec![self.clone()];
        let mut next = 0;
        while let Some(cgroup) = found.get(next) {
            found.extend(cgroup.children());
            next += 1;
        }
        found
    }

    /// For the root: the cgroups that a pattern matches now. A [`Watch`] follows them.
    pub fn matching(&self, pattern: &Pattern) -> Vec<Self> {
        self.walk(pattern, |_, _| {})
    }

    /// `enter` hears of each cgroup before its children are held against a level of the pattern.
    fn walk(&self, pattern: &Pattern, mut enter: impl FnMut(&Self, &str)) -> Vec<Self> {
        pattern.levels().fold(vec![self.clone()], |parents, level| {
            parents.iter().for_each(|parent| enter(parent, level));
            if !level.contains(['*', '?']) {
                return parents.iter().filter_map(|parent| parent.child(level)).collect();
            }
            let children = parents.iter().flat_map(Self::children);
            children
                .filter(|child| {
                    Pattern::level_matches(level, child.path.rsplit('/').next().unwrap_or(""))
                })
                .collect()
        })
    }

    /// The root of this host's tree, or why cgroups cannot be named here.
    pub fn root() -> Result<Self> {
        if rustix::fs::statfs(MOUNT).ok().is_none_or(|fs| fs.f_type as u64 != CGROUP2_MAGIC) {
            return Err(Error(format!(
                "{MOUNT} is not cgroup v2; boot with systemd.unified_cgroup_hierarchy=1"
            )));
        }
        let root = Self::root_at(MOUNT.into());
        if root.id != 1 {
            return Err(Error(format!(
                "{MOUNT} shows only a cgroup namespace's part of the tree; run Trimtab in the host's cgroup namespace"
            )));
        }
        Ok(root)
    }

    /// Takes any folder for the root, as tests do.
    pub fn root_at(folder: PathBuf) -> Self {
        Self {
            path: String::new(),
            id: fs::metadata(&folder).map_or(0, |folder| folder.ino()),
            folder,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_that_are_not_text_are_told_apart_and_found_again() {
        let folder = tempfile::tempdir().unwrap();
        for name in [&b"caf\xe8"[..], b"caf\xe9", br"a\x2db\x{2f}"] {
            let name: &std::ffi::OsStr = std::os::unix::ffi::OsStrExt::from_bytes(name);
            fs::create_dir(folder.path().join(name)).unwrap();
        }
        let root = Cgroup::root_at(folder.path().into());
        let all = Cgroup::outermost(root.children().collect());
        assert!(all.iter().map(|it| &it.path).eq([r"a\x2db\x{2f}", r"caf\x{e8}", r"caf\x{e9}"]));
        assert!(all.iter().all(|it| root.matching(&it.path.parse().unwrap()) == [it.clone()]));
    }

    #[test]
    fn patterns_expand_to_folders_only() {
        let folder = tempfile::tempdir().unwrap();
        for path in ["shop/a.scope/inner", "shop/b c.scope", "shop/other", "лавка/x.scope"] {
            fs::create_dir_all(folder.path().join(path)).unwrap();
        }
        fs::write(folder.path().join("shop/file.scope"), "").unwrap();
        let root = Cgroup::root_at(folder.path().into());
        let paths = |pattern: &str| {
            let mut paths: Vec<_> = root
                .matching(&pattern.parse().unwrap())
                .into_iter()
                .map(|cgroup| cgroup.path)
                .collect();
            paths.sort();
            paths
        };
        assert_eq!(paths("*/*.scope"), ["shop/a.scope", "shop/b c.scope", "лавка/x.scope"]);
        assert_eq!(paths("shop/other"), ["shop/other"]);
        assert_eq!(paths("/"), [""]);
        assert!(paths("shop/file.scope").is_empty());
        assert_eq!(root.descendants().len(), 8);
    }
}
