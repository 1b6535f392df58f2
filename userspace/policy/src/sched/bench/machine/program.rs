//! Gets hold of the machine's program.
//!
//! It is GPL-2.0-only, as the scheduler is, so it cannot be linked into a policy's tests. Cargo keeps
//! its source beside this crate's, and the first test that needs it compiles it with the C compiler
//! that Rust links with. Where there is no source, an installed `trimtab` has the program inside.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

const SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../bpf");

fn digest(path: &Path, hasher: &mut DefaultHasher) -> io::Result<()> {
    if !path.is_dir() {
        return std::fs::read(path).map(|bytes| bytes.hash(hasher));
    }
    let entries = std::fs::read_dir(path)?.map(|entry| Ok(entry?.path()));
    let mut paths = entries.collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    paths.iter().try_for_each(|path| digest(path, hasher))
}

/// It is kept beside the test's own program, in Cargo's build folder.
fn compile(source: &Path) -> io::Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    digest(source, &mut hasher)?;
    let name = format!("trimtab-machine-{:016x}", hasher.finish());
    let program = std::env::current_exe()?.with_file_name(name);
    if !program.exists() {
        let draft = program.with_extension(std::process::id().to_string());
        let mut compiler = Command::new("cc");
        compiler.current_dir(source.join("bench")).arg("@flags");
        compiler
            .args(["-O1", "-w", "-I.", "-Dtrimtab_machine=main", "machine.c", "-o"])
            .arg(&draft);
        let output = compiler.output()?;
        if !output.status.success() {
            return Err(io::Error::other(String::from_utf8_lossy(&output.stderr)));
        }
        std::fs::rename(draft, &program)?;
    }
    Ok(program)
}

/// What starts a machine.
pub fn command() -> Result<Command, String> {
    static COMPILED: OnceLock<Result<PathBuf, String>> = OnceLock::new();
    if !Path::new(SOURCE).join("bench").is_dir() {
        let mut installed = Command::new("trimtab");
        installed.arg("machine");
        return Ok(installed);
    }
    let failed = |error| format!("cannot compile the bench's machine with cc: {error}");
    COMPILED.get_or_init(|| compile(Path::new(SOURCE)).map_err(failed)).clone().map(Command::new)
}
