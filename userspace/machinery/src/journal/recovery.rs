//! Undoes the journals that a daemon has left.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::path::Path;

use super::format::{self, Header, Record, VERSION};
use super::{FOLDER, Journal, boot_id, undo_all};
use crate::{Doing, Error, Result};

/// Several times what the most members with long paths come to.
const MAX_BYTES: u64 = 256 << 20;
const DAMAGED: &str = "damaged";
const PATHS_NAMED: usize = 10;

#[derive(Clone, Copy)]
pub(super) enum Whose {
    /// Only this daemon's journal, which it goes on using if it comes back.
    Hung(u64),
    /// The same, but for `cpu.max`.
    Starved(u64),
    /// Only this daemon's.
    Dead(u64),
    Any,
    /// Any, for a daemon that is to go on. It sets a damaged one aside.
    Inherited,
}

/// What may be left, and what to do about it.
fn describe(path: &Path, left: &BTreeSet<String>, count: usize, kept: &Path) -> String {
    let mut paths: Vec<String> = left.iter().take(PATHS_NAMED).cloned().collect();
    paths.push(format!("any other setting of {}", path.file_name().unwrap_or_default().display()));
    format!(
        "the journal {} is damaged or cut short. Settings put back: {count}; these may be left as Trimtab set them: {}. Check them, and then remove {}",
        path.display(),
        paths.join(", "),
        kept.display()
    )
}

/// Undoes a journal that its daemon cannot, and says how many settings that changed.
pub(super) fn recover(path: &Path, whose: Whose) -> Result<usize> {
    let what = format!("read the journal {}", path.display());
    // A guardian and the next daemon may both be here.
    let turn = File::open(path.parent().unwrap_or(path)).doing(&what)?;
    turn.lock().doing(&what)?;
    if path.metadata().is_ok_and(|file| file.len() > MAX_BYTES) {
        return Err("it is over the limit of 256 MiB, so it is no journal; remove it").doing(&what);
    }
    let contents = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(0),
        bytes => format::read(&bytes.doing(&what)?),
    };
    let mut records = match (contents.header.clone(), whose) {
        (Some(Header { version, .. }), _) if version != VERSION => {
            return Err(Error(format!(
                "cannot {what}: it has version {version} and this Trimtab has {VERSION}; run the newer Trimtab's `trimtab restore`"
            )));
        }
        (Some(header), Whose::Hung(owner) | Whose::Starved(owner) | Whose::Dead(owner))
            if header.owner != owner =>
        {
            return Ok(0);
        }
        (Some(header), _) if header.boot != boot_id() => {
            return fs::remove_file(path).map(|()| 0).doing(&what);
        }
        _ => contents.records,
    };
    if matches!(whose, Whose::Starved(_)) {
        records.retain(|it| {
            !["cpu.max", "cpu.max.burst"].iter().any(|file| it.setting.path().ends_with(file))
        });
    }
    let damage = contents.damage;
    // A line that is merely cut short was most likely being written, for a change that was never made.
    let count = undo_all(records.clone(), damage.iter().any(|line| line.ends_with(b"\n")))?;
    let stays = |it: &&Record| {
        !damage.is_empty() && it.setting.read().is_ok_and(|value| value != it.original)
    };
    let doubtful = records.iter().filter(stays).map(|it| it.setting.path().display().to_string());
    let left: BTreeSet<String> =
        doubtful.chain(damage.iter().filter_map(|line| format::legible_path(line))).collect();
    match whose {
        Whose::Hung(_) | Whose::Starved(_) => {}
        _ if damage.is_empty() => fs::remove_file(path).doing(&what)?,
        Whose::Inherited => {
            let aside = path.with_extension(DAMAGED);
            fs::rename(path, &aside).doing(&what)?;
            tracing::error!("{}", describe(path, &left, count, &aside).escape_debug());
        }
        Whose::Dead(_) | Whose::Any => {
            // Without the lines that are done with, or the next try would undo an operator's repairs.
            let header = contents.header.iter().map(|header| format::line(header).into_bytes());
            Journal::replace(
                path,
                header.chain(damage.iter().cloned()).flatten().collect::<Vec<_>>(),
            )
            .doing(&what)?;
            return Err(Error(describe(path, &left, count, path)));
        }
    }
    Ok(count)
}

/// Undoes every journal that a dead daemon left. The caller holds the daemon's lock.
pub fn restore() -> Result<usize> {
    let count = recover_all(Whose::Any)?;
    set_aside().next().map_or(Ok(count), |warning| Err(Error(warning)))
}

/// A warning for each damaged journal that a daemon has set aside, and that nobody has seen to.
pub fn set_aside() -> impl Iterator<Item = String> {
    let paths = fs::read_dir(FOLDER).into_iter().flatten().flatten().map(|entry| entry.path());
    paths.filter(|path| path.extension() == Some(DAMAGED.as_ref())).map(|path| {
        format!(
            "the journal {} is damaged or cut short, so settings that it names may be left as Trimtab set them. Check them, and then remove it",
            path.display()
        )
    })
}

/// The same for a daemon that is starting, which a damaged journal must not stop.
pub fn inherit() -> Result<usize> {
    recover_all(Whose::Inherited)
}

fn recover_all(whose: Whose) -> Result<usize> {
    let paths = fs::read_dir(FOLDER).into_iter().flatten().flatten().map(|entry| entry.path());
    let (others, journals): (Vec<_>, Vec<_>) = paths.partition(|path| path.extension().is_some());
    others
        .iter()
        .filter(|path| path.extension() == Some("new".as_ref()))
        .for_each(|draft| _ = fs::remove_file(draft));
    let results: Vec<_> = journals.iter().map(|path| recover(path, whose)).collect();
    let causes: Vec<&str> = results.iter().filter_map(|it| Some(&*it.as_ref().err()?.0)).collect();
    if causes.is_empty() { results.into_iter().sum() } else { Err(Error(causes.join("\n"))) }
}
