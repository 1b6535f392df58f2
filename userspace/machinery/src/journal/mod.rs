//! Notes each kernel setting's original value before it is changed, and puts it back.
//!
//! A subsystem has one journal. It lives in /run, which the kernel forgets together with the
//! settings, so nothing is synced. A value that someone else has written since ours is left alone.

mod custody;
mod format;
mod guardian;
mod recovery;

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use trimtab_policy::{Span, Time};

pub use custody::Custody;
pub use format::Part;
pub use format::Setting;
use format::{Header, Record, VERSION};
use guardian::Guardian;
pub use guardian::guard;
use recovery::{Whose, recover};
pub use recovery::{inherit, restore, set_aside};

use crate::{Doing, Result, qdisc};

/// Where the journals are.
pub const FOLDER: &str = "/run/trimtab/journal";
/// A journal is written anew once it has this many lines more than twice its records.
const SPARE_LINES: usize = 1000;
/// How often a journal looks whether its file is still there.
const LOOK: Span = Span::millis(200);

fn boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().to_owned()
}

impl Setting {
    /// Its value, without the newline.
    pub fn read(&self) -> io::Result<String> {
        Ok(match &self.part {
            None => fs::read_to_string(self.path())?.trim_end().to_owned(),
            Some(Part::Line { key, absent }) => {
                let text = fs::read_to_string(self.path())?;
                let line = text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' '));
                line.unwrap_or(absent).to_owned()
            }
            Some(Part::Qdisc(index)) => qdisc::read(*index)?.name().to_owned(),
        })
    }

    /// Fails unless the file is that of the same cgroup. With `wait`, a memory limit is reclaimed
    /// down to before this returns; kernels before 6.16 always do that.
    pub fn write(&self, value: &str, wait: bool) -> io::Result<()> {
        let value = match &self.part {
            None => value.to_owned(),
            Some(Part::Line { key, .. }) => format!("{key} {value}"),
            Some(Part::Qdisc(index)) => return qdisc::write(*index, value),
        };
        let (path, flags) = (self.path(), if wait { 0 } else { libc::O_NONBLOCK });
        let mut file = File::options().write(true).custom_flags(flags).open(&path)?;
        // After opening, so that the descriptor cannot be a successor's.
        let same_cgroup =
            self.cgroup.is_none() || self.cgroup == path.parent().and_then(format::inode);
        if !same_cgroup || !self.is_witnessed() {
            return Err(io::ErrorKind::NotFound.into());
        }
        // Unit tests have ordinary files.
        #[cfg(test)]
        file.set_len(0)?;
        // The kernel never sees a write of no bytes.
        let written = file.write_all(if value.is_empty() { b"\n" } else { value.as_bytes() });
        match path.file_name().and_then(|name| whole_cpuset(name.to_str()?)) {
            Some(all) if written.is_err() && value.is_empty() => file.write_all(all.as_bytes()),
            _ => written,
        }
    }
}

/// For a cpuset's file, every CPU or node that there could be. The kernel does not let such a file be
/// emptied while its cgroup has tasks, and this list has the same effect.
fn whole_cpuset(file: &str) -> Option<String> {
    let kind =
        [("cpuset.cpus", "cpu"), ("cpuset.mems", "node")].into_iter().find(|it| it.0 == file)?.1;
    fs::read_to_string(format!("/sys/devices/system/{kind}/possible")).ok()
}

/// Whether this list in a cpuset's file leaves the choice to the parent.
pub fn is_unset_cpuset(file: &str, list: &str) -> bool {
    list.is_empty() || whole_cpuset(file).is_some_and(|all| all.trim() == list)
}

/// Whether it wrote. A setting that has gone needs nothing.
fn undo(record: &Record, whatever_it_holds: bool) -> io::Result<bool> {
    let attempt = || {
        let value = record.setting.read()?;
        let due = value != record.original && (whatever_it_holds || record.ours.contains(&value));
        if due { record.setting.write(&record.original, false).map(|()| true) } else { Ok(false) }
    };
    // DAMON's files are busy for the moment that anyone else reads one.
    let is_busy = |error: &io::Error| error.kind() == io::ErrorKind::ResourceBusy;
    let mut undone = attempt();
    for _ in 0..50 {
        if undone.as_ref().is_err_and(is_busy) {
            std::thread::sleep(std::time::Duration::from_millis(2));
            undone = attempt();
        }
    }
    match undone {
        Err(error) if is_gone(&error) => Ok(false),
        undone => undone,
    }
}

/// Whether an error says that the file's cgroup or controller has been removed.
pub fn is_gone(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::NotFound || error.raw_os_error() == Some(libc::ENODEV)
}

fn undo_all(mut records: Vec<Record>, damaged: bool) -> Result<usize> {
    // Before 6.16, a write that lowers a memory limit takes as long as the reclaim.
    let is_slow = |record: &Record| {
        record.original != "max" && record.setting.path().ends_with("memory.high")
    };
    records.sort_by_cached_key(|record| (is_slow(record), std::cmp::Reverse(record.order)));
    let mut count = 0;
    // Twice, since the kernel refuses some values until others are back: a burst over its quota.
    records
        .retain(|record| undo(record, damaged).map(|wrote| count += usize::from(wrote)).is_err());
    let mut result = Ok(());
    for record in &records {
        let what = format!("put {:?} back in {}", record.original, record.setting.path().display());
        match undo(record, damaged) {
            Ok(wrote) => count += usize::from(wrote),
            // What others have set or taken since rules it out, so it is no longer ours to restore.
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::InvalidInput | io::ErrorKind::ResourceBusy
                ) =>
            {
                tracing::warn!("cannot {what}: {error}; it stays as it is");
            }
            Err(error) => result = Err(error).doing(&what),
        }
    }
    result.map(|()| count)
}

/// Dropping it restores everything.
pub struct Journal {
    path: PathBuf,
    header: Header,
    file: File,
    records: HashMap<Setting, Record>,
    lines: usize,
    order: u64,
    guardian: Option<Guardian>,
    look_at: Time,
}

impl Journal {
    /// Starts a subsystem's journal, and its guardian.
    pub fn open(subsystem: &str) -> Result<Self> {
        let mut journal = Self::create(Path::new(FOLDER).join(subsystem))?;
        let guardian = Guardian::start(&journal.path, journal.header.owner);
        journal.guardian = Some(guardian.doing("start the guardian")?);
        Ok(journal)
    }

    fn create(path: PathBuf) -> Result<Self> {
        let what = format!("write the journal {}", path.display());
        path.parent().map(fs::create_dir_all).transpose().doing(&what)?;
        recover(&path, Whose::Inherited)?;
        let header = Header { version: VERSION, boot: boot_id(), owner: crate::now().0 };
        let file = Self::replace(&path, format::line(&header)).doing(&what)?;
        Ok(Self {
            path,
            header,
            file,
            records: HashMap::new(),
            lines: 0,
            order: 0,
            guardian: None,
            look_at: Time(0),
        })
    }

    fn replace(path: &Path, text: impl AsRef<[u8]>) -> io::Result<File> {
        let draft = path.with_extension("new");
        let mut file =
            File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        let replaced = file.write_all(text.as_ref()).and_then(|()| fs::rename(&draft, path));
        replaced.map(|()| file).inspect_err(|_| _ = fs::remove_file(&draft))
    }

    fn rewrite(&mut self, last: Option<&Record>) -> io::Result<()> {
        let lines = self.records.values().chain(last).map(format::line);
        let text: String = [format::line(&self.header)].into_iter().chain(lines).collect();
        self.path.parent().map(fs::create_dir_all).transpose()?;
        (self.file, self.lines) = (Self::replace(&self.path, text)?, self.records.len());
        Ok(())
    }

    fn append(&mut self, record: &Record) -> Result<()> {
        let written = if self.lines > 2 * self.records.len() + SPARE_LINES {
            self.rewrite(Some(record))
        } else {
            self.file.write_all(format::line(record).as_bytes())
        };
        // A write that fails may leave half a line, which the next must not be joined to.
        self.lines = if written.is_ok() { self.lines + 1 } else { usize::MAX };
        written.or_else(|error| {
            Err(error).doing(&format!("write the journal {}", self.path.display()))
        })
    }

    /// Notes that a setting which holds `before` is about to be given `after`, as the kernel will
    /// spell it. After an error, leave the setting as it is.
    pub fn intend(&mut self, setting: &Setting, before: &str, after: &str) -> Result<()> {
        self.order += 1;
        let (order, original) = match self.records.get(setting) {
            Some(record)
                if record.original == before || record.ours.iter().any(|ours| ours == before) =>
            {
                (record.order, record.original.clone())
            }
            _ => (self.order, before.to_owned()),
        };
        let ours = vec![before.to_owned(), after.to_owned()];
        let record = Record { setting: setting.clone(), order, original, ours };
        self.append(&record)?;
        self.records.insert(setting.clone(), record);
        self.beat(crate::now())
    }

    /// The value that it would put back.
    pub fn original(&self, setting: &Setting) -> Option<&str> {
        Some(&self.records.get(setting)?.original)
    }

    /// Gives up a setting that has gone, or that someone else has changed.
    pub fn forget(&mut self, setting: &Setting) -> Result<()> {
        let Some(record) = self.records.remove(setting) else { return Ok(()) };
        self.append(&Record { ours: Vec::new(), ..record })
    }

    /// Puts these settings back and gives them up.
    pub fn restore(&mut self, settings: &[&Setting]) -> Result<()> {
        let records = settings.iter().filter_map(|setting| self.records.get(setting).cloned());
        undo_all(records.collect(), false)?;
        settings.iter().try_for_each(|setting| self.forget(setting))
    }

    /// Whether every `cpu.max` is to stay as it is while the daemon hangs. A death still undoes them.
    pub fn keep_quotas_in_a_hang(&mut self, keep: bool) {
        self.guardian.iter_mut().for_each(|guardian| guardian.keeps_quotas = keep);
    }

    /// Call this at least twice a second, or the guardian takes the daemon for hung.
    pub fn beat(&mut self, now: Time) -> Result<()> {
        if self.look_at <= now {
            self.look_at = now + LOOK;
            if format::inode(&self.path) != self.file.metadata().ok().map(|file| file.ino()) {
                tracing::warn!(
                    "the journal {} has been removed; writing it again",
                    self.path.display()
                );
                self.rewrite(None).doing(&format!("write the journal {}", self.path.display()))?;
            }
        }
        self.guardian
            .as_mut()
            .map_or(Ok(()), |guardian| guardian.beat(now))
            .doing("start the guardian")
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        match undo_all(self.records.drain().map(|(_, record)| record).collect(), false) {
            Ok(_) => _ = fs::remove_file(&self.path),
            Err(error) => tracing::error!("{error}; `trimtab restore` tries again"),
        }
    }
}

#[cfg(test)]
mod tests;
