//! Runs a user's command, and keeps the end of what it prints.

use std::ffi::OsString;
use std::io::Read;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

const KEPT: usize = 1 << 20;

/// Under sudo it runs as the user who called sudo. It fails if the command does.
pub fn output_of(words: &[OsString]) -> Result<String> {
    let (mut reader, writer) = std::io::pipe()?;
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
    if let Some((user, group)) = crate::commands::sudo::invoking_user() {
        command.uid(user).gid(group);
    }
    let mut child =
        command.spawn().with_context(|| format!("cannot run {}", words[0].display()))?;
    drop(command);
    let mut output = Vec::new();
    while reader.by_ref().take(KEPT as u64).read_to_end(&mut output)? > 0 {
        output.drain(..output.len().saturating_sub(KEPT));
    }
    let (status, output) = (child.wait()?, String::from_utf8_lossy(&output));
    let last: Vec<&str> = output.lines().rev().take(5).collect();
    ensure!(
        status.success(),
        "the command failed ({status})\n{}",
        last.into_iter().rev().collect::<Vec<_>>().join("\n")
    );
    Ok(output.into_owned())
}
