//! A member's cgroup files: what they hold, and journalled writes to them.

use std::io;
use std::thread::JoinHandle;

use trimtab_policy::limits::Usage;
use trimtab_policy::{Bytes, Span};

use crate::abi::*;
use trimtab_machinery::Result;
use trimtab_machinery::cgroups::Cgroup;
use trimtab_machinery::journal::{Journal, Setting};

/// The kernel takes no smaller quota.
pub const LEAST_QUOTA: Span = Span::millis(1);
pub const UNLIMITED: u64 = TT_UNLIMITED as u64;
pub const ABSENT: u64 = TT_ABSENT as u64;

/// The number, unless the file says "max" or is missing.
pub fn finite(value: u64) -> Option<u64> {
    (value < ABSENT).then_some(value)
}

fn number(word: Option<&str>, scale: u64) -> u64 {
    match word.map(str::trim) {
        Some("max") => UNLIMITED,
        word => {
            word.and_then(|word| word.parse::<u64>().ok()?.checked_mul(scale)).unwrap_or(ABSENT)
        }
    }
}

fn spell(value: u64, scale: u64) -> String {
    finite(value).map_or("max".to_owned(), |value| (value / scale).to_string())
}

/// The quota and the period in `cpu.max`, in nanoseconds.
pub fn cpu_max(cgroup: &Cgroup) -> (u64, u64) {
    let text = cgroup.read("cpu.max").unwrap_or_default();
    let mut words = text.split(' ');
    (number(words.next(), 1000), number(words.next(), 1000))
}

pub fn bytes_in(cgroup: &Cgroup, file: &str) -> u64 {
    number(cgroup.read(file).as_deref(), 1)
}

/// An idle cgroup's reads as 0.
pub fn weight(cgroup: &Cgroup) -> u64 {
    finite(number(cgroup.read("cpu.weight").as_deref(), 1)).unwrap_or(100).max(1)
}

pub fn read(cgroup: &Cgroup) -> tt_files {
    let (quota_ns, period_ns) = cpu_max(cgroup);
    let [memory_high, memory_max] =
        ["memory.high", "memory.max"].map(|file| bytes_in(cgroup, file));
    tt_files { quota_ns, period_ns, memory_high, memory_max }
}

/// Its `refaulted` counts from the cgroup's making.
pub fn usage(cgroup: &Cgroup) -> Option<Usage> {
    let (stat, total) = (cgroup.read("memory.stat")?, finite(bytes_in(cgroup, "memory.current"))?);
    let (mut pinned, mut active, mut mapped, mut refaults) = (0i64, 0, 0i64, 0);
    for (key, value) in stat.lines().filter_map(|line| line.split_once(' ')) {
        let value = || value.parse::<i64>().unwrap_or(0);
        match key {
            "active_anon" | "inactive_anon" | "unevictable" | "kernel" | "sock" | "hugetlb" => {
                pinned += value()
            }
            "slab_reclaimable" => pinned -= value(),
            "active_file" => active = value(),
            "file_mapped" => mapped += value(),
            // What comes back from swap shows as pinned memory that grows, and may be memtier's doing.
            "workingset_refault_file" => refaults = value(),
            _ => {}
        }
    }
    let pinned = (pinned.max(0) as u64).min(total);
    Some(Usage {
        total: Bytes(total),
        pinned: Bytes(pinned),
        warm: Bytes((active.max(mapped) as u64).min(total - pinned)),
        refaulted: Bytes(refaults as u64 * rustix::param::page_size() as u64),
        breached: false,
    })
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum File {
    Cpu,
    High,
    Max,
}

impl File {
    pub fn name(self) -> &'static str {
        ["cpu.max", "memory.high", "memory.max"][self as usize]
    }

    /// What the kernel shows in it.
    pub fn text(self, files: &tt_files) -> String {
        match self {
            Self::Cpu => format!("{} {}", spell(files.quota_ns, 1000), files.period_ns / 1000),
            Self::High => spell(files.memory_high, 1),
            Self::Max => spell(files.memory_max, 1),
        }
    }

    pub fn with(self, mut files: tt_files, value: u64) -> tt_files {
        *[&mut files.quota_ns, &mut files.memory_high, &mut files.memory_max][self as usize] =
            value;
        files
    }
}

/// Writes a quota. The outer error is the journal's.
pub fn write_quota(cgroup: &Cgroup, text: &str, journal: &mut Journal) -> Result<io::Result<()>> {
    let (quota, burst) = (cgroup.setting("cpu.max"), cgroup.setting("cpu.max.burst"));
    let written = quota.write(text, false);
    // The kernel refuses a quota under the burst.
    match written.as_ref().err().and_then(|_| burst.read().ok()).filter(|burst| burst != "0") {
        Some(before) => {
            journal.intend(&burst, &before, "0")?;
            Ok(burst.write("0", false).and_then(|()| quota.write(text, false)))
        }
        None => Ok(written),
    }
}

/// A memory limit that is under the member's use, being written on a thread of its own. The kernel
/// sets the value first, and then has the writer reclaim, or for `memory.max` kill, down to it.
pub struct SlowWrite {
    pub file: File,
    pub value: u64,
    /// The file shows the value, though the writer may still be reclaiming.
    pub landed: bool,
    pub thread: JoinHandle<io::Result<()>>,
}

impl SlowWrite {
    pub fn start(setting: Setting, file: File, value: u64) -> io::Result<Self> {
        let write = move || {
            trimtab_machinery::crew::set_nice(trimtab_machinery::station::bulk_nice());
            setting.write(&value.to_string(), true)
        };
        let thread = trimtab_machinery::crew::spawn("trimtab-reclaim", write)?;
        Ok(Self { file, value, landed: false, thread })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_read_back_as_the_kernel_spells_them_and_cache_is_told_from_the_rest() {
        let folder = tempfile::tempdir().unwrap();
        let stat = "anon 700\nkernel 150\nslab_reclaimable 50\nactive_anon 300\ninactive_anon 500\n\
                    active_file 20\nfile_mapped 60\nworkingset_refault_file 0\n";
        for (file, text) in [
            ("cpu.max", "max 50000\n"),
            ("memory.high", "8192\n"),
            ("memory.current", "2000\n"),
            ("memory.stat", stat),
        ] {
            std::fs::write(folder.path().join(file), text).unwrap();
        }
        let cgroup = Cgroup::root_at(folder.path().into());
        let files = read(&cgroup);
        assert_eq!([File::Cpu, File::High].map(|file| file.text(&files)), ["max 50000", "8192"]);
        assert_eq!(File::Cpu.text(&File::Cpu.with(files, 2_000_000)), "2000 50000");
        assert_eq!(files.memory_max, ABSENT);
        let usage = usage(&cgroup).unwrap();
        assert_eq!([usage.pinned, usage.cache(), usage.warm], [900, 1100, 60].map(Bytes));
    }
}
