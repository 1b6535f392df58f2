//! Processes and threads, as /proc lists them.

use std::fs;
use std::path::{Path, PathBuf};

/// The folder of each process in /proc, or of each thread in a process's `task`.
pub fn numbered(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let is_number = |name: &str| name.parse::<u32>().is_ok();
    entries.filter(move |it| it.file_name().to_str().is_some_and(is_number)).map(|it| it.path())
}

/// The name of the one with this folder, or nothing if it has gone.
pub fn name_in(folder: &Path) -> String {
    let name = fs::read(folder.join("comm")).unwrap_or_default();
    String::from_utf8_lossy(name.strip_suffix(b"\n").unwrap_or(&name)).into_owned()
}
