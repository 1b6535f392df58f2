//! Runs DAMON for one sample at a time, over exactly the regions that it is given.
//!
//! A kdamond is started for each round and stopped at its end, which makes it check and report at
//! once. A `commit` would instead lose the sample that was under way. Setting a target's regions takes
//! quadratic time, so a window is many small targets, several to a process if need be.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use trimtab_policy::Span;

use crate::{Addresses, page_size, read};

/// The folder of the sysfs interface.
pub const KDAMONDS: &str = "/sys/kernel/mm/damon/admin/kdamonds";
/// DAMON_STAT has DAMON from boot on some kernels, for statistics only.
pub const STAT_SWITCH: &str = "/sys/module/damon_stat/parameters/enabled";
/// How many targets a window has at most.
pub const TARGETS: usize = 64;
/// How many regions each of them has at most.
pub const REGIONS: usize = 32;

/// kthreadd has no memory, so a target that is not in use costs next to nothing.
const NOBODY: u64 = 2;
/// Above every address space. Spare regions lie here, since making their folders is what costs.
const NOWHERE: u64 = 1 << 62;
const ROUNDS_KEPT: u32 = 32;

/// Tries again for a moment on EBUSY. DAMON's files give that while anyone else is reading one.
pub fn patiently<T>(mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    for _ in 0..50 {
        match attempt() {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
                std::thread::sleep(Span::millis(2).into())
            }
            result => return result,
        }
    }
    attempt()
}

/// Who is using DAMON, and how to stop them, if anyone is but DAMON_STAT.
pub fn owner() -> Option<String> {
    owner_under(Path::new(KDAMONDS), Path::new("/sys/module"))
}

fn owner_under(kdamonds: &Path, modules: &Path) -> Option<String> {
    for module in ["damon_reclaim", "damon_lru_sort"] {
        let switch = modules.join(module).join("parameters/enabled");
        if read(&switch).is_ok_and(|enabled| enabled.trim() == "Y") {
            return Some(format!(
                "{} has DAMON; to take it over, write N to {}",
                module.to_uppercase(),
                switch.display()
            ));
        }
    }
    let count = kdamonds.join("nr_kdamonds");
    let number = |path: PathBuf| patiently(|| read(&path)).ok()?.trim().parse::<u32>().ok();
    let configured = number(count.clone()).filter(|count| *count > 0)?;
    Some(match (0..configured).find_map(|index| number(kdamonds.join(format!("{index}/pid")))) {
        Some(pid) => format!(
            "another program, such as damo, has DAMON: its kdamond is process {pid}; stop it, and write 0 to {}",
            count.display()
        ),
        None => format!(
            "another program has left its settings in DAMON; to drop them, write 0 to {}",
            count.display()
        ),
    })
}

/// A file that is kept open, and written only when its number changes.
struct Knob(File, Option<u64>);

impl Knob {
    fn open(path: PathBuf) -> io::Result<Self> {
        Ok(Self(File::options().write(true).open(path)?, None))
    }

    fn set(&mut self, value: u64) -> io::Result<()> {
        if self.1.take() != Some(value) {
            self.0.write_all_at(value.to_string().as_bytes(), 0)?;
        }
        self.1 = Some(value);
        Ok(())
    }
}

struct Target {
    folder: PathBuf,
    pid: Knob,
    regions: Vec<[Knob; 2]>,
    idle_rounds: u32,
}

impl Target {
    fn resize(&mut self, count: usize) -> io::Result<()> {
        self.regions.clear();
        patiently(|| fs::write(self.folder.join("regions/nr_regions"), count.to_string()))?;
        for index in 0..count {
            let knob = |name: &str| Knob::open(self.folder.join(format!("regions/{index}/{name}")));
            self.regions.push([knob("start")?, knob("end")?]);
        }
        Ok(())
    }

    fn aim(&mut self, watch: Option<&Watch>) -> io::Result<()> {
        let Some(Watch { pid, regions }) = watch else {
            self.idle_rounds = self.idle_rounds.saturating_add(1);
            if self.idle_rounds == ROUNDS_KEPT {
                self.resize(0)?;
            }
            return self.pid.set(NOBODY);
        };
        self.idle_rounds = 0;
        if self.regions.is_empty() {
            self.resize(REGIONS)?;
        }
        for (index, [start, end]) in self.regions.iter_mut().enumerate() {
            let spare = NOWHERE + 2 * index as u64 * page_size();
            let region = regions.get(index).cloned().unwrap_or(spare..spare + page_size());
            // Some kernels refuse a start past the end at once, so the one that keeps the order goes first.
            if end.1.is_some_and(|end| region.start < end) {
                start.set(region.start)?;
            }
            end.set(region.end)?;
            start.set(region.start)?;
        }
        self.pid.set((*pid).into())
    }
}

/// Up to [`REGIONS`] regions of one process, in order. DAMON merges regions that touch.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub struct Watch {
    pub pid: u32,
    pub regions: Vec<Addresses>,
}

/// Its files stay open, so it fails if someone replaces the kdamond and never disturbs theirs.
pub struct Damon {
    state: File,
    pid: File,
    running: Option<u32>,
    intervals: [Knob; 2],
    targets: Vec<Target>,
}

impl Damon {
    /// Sets up kdamond 0, which the caller has made.
    pub fn configure() -> io::Result<Self> {
        let kdamond = Path::new(KDAMONDS).join("0");
        let context = kdamond.join("contexts/0");
        patiently(|| fs::write(kdamond.join("contexts/nr_contexts"), "1"))?;
        // With so few allowed, it splits no region, except from Linux 7.1 one over a third of them all.
        for (file, value) in [
            ("operations", "fvaddr"),
            ("monitoring_attrs/nr_regions/min", "3"),
            ("monitoring_attrs/nr_regions/max", "3"),
            ("targets/nr_targets", &TARGETS.to_string()),
        ] {
            patiently(|| fs::write(context.join(file), value))?;
        }
        let target = |index: usize| {
            let folder = context.join(format!("targets/{index}"));
            Ok(Target {
                pid: Knob::open(folder.join("pid_target"))?,
                folder,
                regions: Vec::new(),
                idle_rounds: ROUNDS_KEPT,
            })
        };
        let interval =
            |name: &str| Knob::open(context.join("monitoring_attrs/intervals").join(name));
        Ok(Self {
            state: File::options().write(true).open(kdamond.join("state"))?,
            pid: File::open(kdamond.join("pid"))?,
            running: None,
            intervals: [interval("sample_us")?, interval("aggr_us")?],
            targets: (0..TARGETS).map(target).collect::<io::Result<_>>()?,
        })
    }

    /// Starts a sample that [`Self::stop`] is to end after `length`. Returns the kdamond's pid. On the
    /// tracepoint, a target's id is its index in the window.
    pub fn start(&mut self, window: &[Watch], length: Span) -> io::Result<u32> {
        // The kernel's sleep can be cut short only if it is over 20 ms.
        let interval = (length * 2).max(Span::millis(50));
        self.intervals.iter_mut().try_for_each(|knob| knob.set(interval.0 / 1000))?;
        for (index, target) in self.targets.iter_mut().enumerate() {
            target.aim(window.get(index))?;
        }
        // A process that has gone makes the kernel refuse the whole window.
        while let Err(error) = patiently(|| self.state.write_all_at(b"on", 0)) {
            let gone = |target: &&mut Target| {
                target.pid.1.is_some_and(|pid| !Path::new(&format!("/proc/{pid}")).exists())
            };
            self.targets.iter_mut().find(gone).ok_or(error)?.pid.set(NOBODY)?;
        }
        self.kdamond().inspect(|pid| self.running = Some(*pid))
    }

    fn kdamond(&self) -> io::Result<u32> {
        let mut text = [0; 24];
        let length = patiently(|| self.pid.read_at(&mut text, 0))?;
        String::from_utf8_lossy(&text[..length]).trim().parse().map_err(io::Error::other)
    }

    /// When this returns, the sample has been through the tracepoint.
    pub fn stop(&mut self) -> io::Result<()> {
        if self.running.is_none() || self.running.take() != Some(self.kdamond()?) {
            return Err(io::Error::other("someone else has stopped the kdamond"));
        }
        patiently(|| self.state.write_all_at(b"off", 0))
    }
}

impl Drop for Damon {
    fn drop(&mut self) {
        let _ = self.stop();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_owner_is_named() {
        let folder = tempfile::tempdir().unwrap();
        let after = |path: &str, text: &str| {
            let path = folder.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
            owner_under(folder.path(), folder.path()).unwrap_or_default()
        };
        assert_eq!(after("nr_kdamonds", "0\n"), "");
        assert_eq!(after("damon_stat/parameters/enabled", "Y\n"), "");
        assert!(after("nr_kdamonds", "2\n").contains("left its settings"));
        assert!(after("0/pid", "-1\n").contains("left its settings"));
        assert!(after("1/pid", "77\n").contains("process 77"));
        assert!(after("damon_reclaim/parameters/enabled", "Y\n").starts_with("DAMON_RECLAIM has"));
    }
}
