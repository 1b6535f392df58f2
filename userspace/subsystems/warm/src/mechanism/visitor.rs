//! The short-lived process that brings a service's pages back, and how the daemon runs it.

use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use trimtab_machinery::board::VISITORS;
use trimtab_machinery::cgroups::Cgroup;
use trimtab_memtier_pages::fetch;

use super::footprint::Errand;

/// A disk or a file system may never answer.
const LONGEST_VISIT: Duration = Duration::from_secs(10);

/// The whole of a visitor's process. It enters the service's cgroup, so that the pages, the reading and
/// the CPU time are charged to that and held to its limits.
pub fn visit() -> Result<()> {
    let errands: Vec<Errand> = serde_json::from_reader(std::io::stdin().lock())?;
    for Errand { pid, cached, mapped } in errands {
        // The process may have exited since.
        let Some(home) = Cgroup::path_of(&pid.to_string()) else { continue };
        let Some(home) = Cgroup::root()?.child(&home) else { continue };
        home.setting("cgroup.procs").write("0", true).context("cannot enter its cgroup")?;
        match fetch(pid, &cached, &mapped) {
            Err(_) if Cgroup::path_of(&pid.to_string()).is_none() => {}
            fetched => fetched.context("cannot reach its pages")?,
        }
    }
    Ok(())
}

pub fn send(errands: &[Errand]) -> Result<()> {
    let (ours, theirs) = UnixStream::pair()?;
    let mut child = Command::new("/proc/self/exe")
        .arg0("trimtab-visit")
        .arg("visit")
        .stdin(OwnedFd::from(theirs.try_clone()?))
        .stderr(OwnedFd::from(theirs))
        .stdout(Stdio::null())
        .spawn()?;
    let (_known, mut said) = (VISITORS.post(child.id()), String::new());
    let heard = (|| {
        ours.set_read_timeout(Some(LONGEST_VISIT))?;
        std::io::Write::write_all(&mut &ours, &serde_json::to_vec(errands)?)?;
        ours.shutdown(std::net::Shutdown::Write)?;
        (&ours).read_to_string(&mut said)
    })();
    if heard.is_err() {
        child.kill()?;
    }
    let status = child.wait()?;
    ensure!(said.is_empty(), "{}", said.trim().trim_start_matches("error: "));
    heard.with_context(|| format!("its pages did not come back in {LONGEST_VISIT:?}"))?;
    ensure!(status.success(), "the process that fetched its pages ended with {status}");
    Ok(())
}
