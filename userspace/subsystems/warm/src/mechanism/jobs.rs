//! The work on a target's pages, each piece of which may block and has a thread of its own.

use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use trimtab_machinery::board::{FORECASTS, Forecast, Notice, VISITORS};
use trimtab_machinery::cgroups::{Cgroup, field};
use trimtab_machinery::now;
use trimtab_memtier_pages::{Residence, evict, fetch, page_size, unused_memory};
use trimtab_policy::{Bytes, Span, Time};

use super::footprint::{Errand, Footprint, Looks};

const MOST_PROCESSES: usize = 64;
/// A disk or a file system may never answer.
const LONGEST_VISIT: Duration = Duration::from_secs(10);
/// How long `limits` is given to raise a limit, which is a little over its tick.
const RAISING: Span = Span::millis(130);
/// What is left under a limit, for the visitor and for the page tables.
const SPARE: Bytes = Bytes::mib(1);

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Job {
    /// Notes what it has mapped while it is idle.
    Rest,
    /// Notes what a call has brought back.
    Learn,
    /// Brings its pages back, for a call until this time.
    Fetch(Time),
    /// Sends them away again.
    Retract,
}

#[derive(Default)]
pub struct Outcome {
    /// What was fetched, or sent away.
    pub bytes: Bytes,
    pub lacked_room: bool,
    pub failure: Option<String>,
    pub forecast: Option<Notice<Forecast>>,
}

fn look(cgroup: &Cgroup) -> Looks {
    let pids = cgroup.processes().into_iter().take(MOST_PROCESSES);
    pids.filter_map(|pid| Some((pid, Residence::of(pid).ok()?))).collect()
}

/// The whole of a visitor's process. It enters the service's cgroup, so that the pages, the reading and
/// the CPU time are charged to that and held to its limits.
pub fn visit() -> Result<()> {
    let errands: Vec<Errand> = serde_json::from_reader(std::io::stdin().lock())?;
    for Errand { pid, cached, mapped } in errands {
        // The process may have exited since.
        let Some(home) = Cgroup::path_of(&pid.to_string()) else { continue };
        let Some(home) = Cgroup::root()?.child(&home) else { continue };
        home.setting("cgroup.procs").write("0", true).context("cannot enter its cgroup")?;
        let _ = fetch(pid, &cached, &mapped);
    }
    Ok(())
}

fn send_visitor(errands: &[Errand]) -> Result<()> {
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
    child.wait()?;
    ensure!(said.is_empty(), "{}", said.trim().trim_start_matches("error: "));
    heard.map(drop).with_context(|| format!("its pages did not come back in {LONGEST_VISIT:?}"))
}

fn bring_back(cgroup: &Cgroup, footprint: &mut Footprint, until: Time) -> Outcome {
    let (looks, began) = (look(cgroup), now());
    let missing = footprint.missing(&looks);
    let forecast =
        FORECASTS.post(Forecast { cgroup: cgroup.id, memory: missing + SPARE * 4.0, until });
    let room = || Bytes(cgroup.memory_room()) - SPARE;
    while room() < missing && now() - began < RAISING {
        std::thread::sleep(Duration::from_millis(2));
    }
    let room = room().min(unused_memory());
    let mut outcome =
        Outcome { lacked_room: room < missing, forecast: Some(forecast), ..Outcome::default() };
    if missing > Bytes(0) && field(&cgroup.read("cgroup.events").unwrap_or_default(), "frozen") != 0
    {
        outcome.failure = Some("it is frozen; thaw it before it is warmed".to_owned());
        return outcome;
    }
    let errands = footprint.plan(&looks, room);
    match if errands.is_empty() { Ok(()) } else { send_visitor(&errands) } {
        Ok(()) => {
            let pages: usize = errands.iter().map(|it| it.cached.len()).sum();
            outcome.bytes = Bytes(pages as u64 * page_size());
        }
        Err(cause) => outcome.failure = Some(format!("{cause:#}")),
    }
    outcome
}

impl Job {
    pub fn run(self, cgroup: &Cgroup, footprint: &mut Footprint, most: Bytes) -> Outcome {
        let mut outcome = Outcome::default();
        match self {
            Self::Rest => footprint.rest(look(cgroup)),
            Self::Learn => footprint.learn(look(cgroup), most),
            Self::Fetch(until) => return bring_back(cgroup, footprint, until),
            Self::Retract => {
                let present = cgroup.processes();
                for (pid, pages) in
                    footprint.retract().into_iter().filter(|it| present.contains(&it.0))
                {
                    if evict(pid, &pages).is_ok() {
                        outcome.bytes = outcome.bytes + Bytes(pages.len() as u64 * page_size());
                    }
                }
            }
        }
        outcome
    }
}
