//! The work on a target's pages, each piece of which may block and has a thread of its own.

use std::sync::Mutex;
use std::time::Duration;

use trimtab_machinery::board::{FORECASTS, Forecast, Notice};
use trimtab_machinery::cgroups::{Cgroup, field};
use trimtab_machinery::{lock, now};
use trimtab_memtier_pages::{Residence, evict, page_size, unused_memory};
use trimtab_policy::{Bytes, Span, Time};

use super::footprint::{Footprint, Looks};
use super::visitor;

const MOST_PROCESSES: usize = 64;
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

/// By target, what the fetches that run now are about to take.
static CLAIMS: Mutex<Vec<(Cgroup, Bytes)>> = Mutex::new(Vec::new());

/// Under each limit and on the host, less what other fetches have claimed there.
fn unclaimed_room(cgroup: &Cgroup, claims: &[(Cgroup, Bytes)]) -> Bytes {
    let within = |above: &Cgroup| {
        let claimed = claims.iter().filter(|it| above.holds(&it.0.path)).map(|it| it.1 + SPARE);
        Bytes(above.memory_room()) - claimed.sum() - SPARE
    };
    let host = unused_memory() - claims.iter().map(|it| it.1).sum();
    cgroup.lineage().iter().map(within).fold(host, Bytes::min)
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
    let mut claims = lock(&CLAIMS);
    let room = unclaimed_room(cgroup, &claims);
    let mut outcome =
        Outcome { lacked_room: room < missing, forecast: Some(forecast), ..Outcome::default() };
    if missing > Bytes(0) && field(&cgroup.read("cgroup.events").unwrap_or_default(), "frozen") != 0
    {
        outcome.failure = Some("it is frozen; thaw it before it is warmed".to_owned());
        return outcome;
    }
    let errands = footprint.plan(&looks, room);
    let bytes = Bytes(errands.iter().map(|it| it.cached.len() as u64).sum::<u64>() * page_size());
    claims.push((cgroup.clone(), bytes));
    drop(claims);
    match if errands.is_empty() { Ok(()) } else { visitor::send(&errands) } {
        Ok(()) => outcome.bytes = bytes,
        Err(cause) => outcome.failure = Some(format!("{cause:#}")),
    }
    lock(&CLAIMS).retain(|it| it.0.id != cgroup.id);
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
