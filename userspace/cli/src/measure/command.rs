//! Runs a user's command, and keeps the end of what it prints.

use std::ffi::OsString;
use std::io::{self, Read};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Mutex, mpsc};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process_group};
use trimtab_machinery::lock;
use trimtab_policy::Span;

const KEPT: usize = 1 << 20;

/// The process group of the command that is running against a limit.
static GROUP: Mutex<Option<Pid>> = Mutex::new(None);

/// Kills that command, with all that it has started.
pub fn abandon() {
    if let Some(group) = lock(&GROUP).take() {
        let _ = kill_process_group(group, Signal::KILL);
    }
}

fn finish(mut reader: io::PipeReader, mut child: Child) -> io::Result<(ExitStatus, Vec<u8>)> {
    let mut output = Vec::new();
    while reader.by_ref().take(KEPT as u64).read_to_end(&mut output)? > 0 {
        output.drain(..output.len().saturating_sub(KEPT));
    }
    Ok((child.wait()?, output))
}

/// Under sudo it runs as the user who called sudo. It fails if the command does, or outlasts the limit.
pub fn output_of(words: &[OsString], limit: Option<Span>) -> Result<String> {
    let (reader, writer) = io::pipe()?;
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
    if let Some((user, group)) = crate::commands::sudo::invoking_user() {
        command.uid(user).gid(group);
    }
    if limit.is_some() {
        command.process_group(0);
    }
    let child = command.spawn().with_context(|| format!("cannot run {}", words[0].display()))?;
    drop(command);
    *lock(&GROUP) = limit.map(|_| Pid::from_child(&child));
    let (done, ended) = mpsc::channel();
    std::thread::spawn(move || done.send(finish(reader, child)));
    let (status, output) = ended
        .recv_timeout(limit.map_or(Duration::MAX, Into::into))
        .ok()
        .with_context(|| format!("the command has not ended in {}", limit.unwrap_or_default()))
        .inspect_err(|_| abandon())??;
    *lock(&GROUP) = None;
    let output = String::from_utf8_lossy(&output);
    let last: Vec<&str> = output.lines().rev().take(5).collect();
    ensure!(
        status.success(),
        "the command failed ({status})\n{}",
        last.into_iter().rev().collect::<Vec<_>>().join("\n")
    );
    Ok(output.into_owned())
}
