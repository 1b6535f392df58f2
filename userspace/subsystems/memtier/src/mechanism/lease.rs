//! Having DAMON: taking it over from DAMON_STAT, yielding it to anyone else, and giving it back.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use trimtab_memtier_pages::damon::{self, Damon, KDAMONDS, STAT_SWITCH, TARGETS};
use trimtab_policy::memtier::Memtier;
use trimtab_policy::{Span, Subsystem, Time};

use trimtab_machinery::journal::{Journal, Setting};
use trimtab_machinery::worker::Worker;
use trimtab_machinery::{Doing, Error, Result};

const RETAKE: Span = Span::secs(2);

/// Of a round.
pub enum Progress {
    /// Under the kdamond with this pid.
    Began(u32),
    /// With the target of each page that went to swap and back for that.
    Flushed(Vec<usize>),
    Ended,
}

type Scanner = Worker<Damon, std::io::Result<Progress>>;

struct Tenure {
    scanner: Scanner,
    count: Setting,
    state: Setting,
}

/// Dropping it puts DAMON back as it was.
pub struct Lease {
    /// Or why DAMON is not ours, and when to try again.
    tenure: std::result::Result<Tenure, (String, Time)>,
    bell: Arc<OwnedFd>,
    journal: Journal,
}

fn file(path: impl AsRef<Path>) -> Setting {
    Setting::new(&Path::new(KDAMONDS).join(path), None)
}

impl Lease {
    /// It does not have DAMON yet.
    pub fn new(bell: Arc<OwnedFd>) -> Result<Self> {
        // Each region has two files open.
        trimtab_machinery::raise_descriptor_limit();
        let tenure = Err(("it has not been configured".to_owned(), Time(u64::MAX)));
        Ok(Self { tenure, bell, journal: Journal::open(Memtier::NAME)? })
    }

    fn set(&mut self, setting: &Setting, before: &str, after: &str) -> Result<()> {
        self.journal.intend(setting, before, after)?;
        damon::patiently(|| setting.write(after, true))
            .doing(&format!("write {}", setting.path().display()))
    }

    fn try_take(&mut self) -> Result<Tenure> {
        damon::owner().map_or(Ok(()), |owner| Err(Error(owner)))?;
        if file(STAT_SWITCH).read().is_ok_and(|enabled| enabled == "Y") {
            self.set(&file(STAT_SWITCH), "Y", "N")?;
        }
        self.set(&file("nr_kdamonds"), "0", "1")?;
        let damon = Damon::configure().doing("set DAMON up")?;

        // Whoever takes DAMON from us makes its targets anew, and then it is no longer ours to undo.
        let last_target = file(format!("0/contexts/0/targets/{}", TARGETS - 1)).path();
        let count = file("nr_kdamonds").while_there_is(&last_target);
        let state = file("0/state").while_there_is(&file("0").path());
        self.journal.intend(&count, "0", "1")?;
        self.journal.intend(&state, "off", "on")?;
        let scanner = Worker::start("trimtab-damon", 0, damon, Arc::clone(&self.bell))
            .doing("start a thread")?;
        self.journal.forget(&file("nr_kdamonds"))?;
        Ok(Tenure { scanner, count, state })
    }

    /// Takes DAMON if it does not have it.
    pub fn take(&mut self, now: Time) -> Result<()> {
        if self.tenure.is_err() {
            let taken =
                self.try_take().inspect_err(|_| _ = self.journal.restore(&[&file("nr_kdamonds")]));
            self.tenure = taken.map_err(|cause| (cause.to_string(), now + RETAKE));
        }
        self.lapse().map_or(Ok(()), |cause| Err(Error(cause.to_owned())))
    }

    /// Stops our kdamond, and takes our settings away unless they are someone else's by now.
    pub fn release(&mut self, cause: String, now: Time) {
        if let Ok(Tenure { scanner, count, state }) =
            std::mem::replace(&mut self.tenure, Err((cause, now + RETAKE)))
        {
            scanner.finish();
            if let Err(error) = self.journal.forget(&state).and(self.journal.restore(&[&count])) {
                tracing::error!("memtier: {error}");
            }
        }
    }

    pub fn scanner(&mut self) -> Option<&mut Scanner> {
        Some(&mut self.tenure.as_mut().ok()?.scanner)
    }

    /// Why DAMON is not ours, if it is not.
    pub fn lapse(&self) -> Option<&str> {
        Some(&self.tenure.as_ref().err()?.0)
    }

    /// Fails if DAMON has just become someone else's, or our guardian has given it back.
    pub fn renew(&mut self, now: Time) -> Result<()> {
        let beaten = self.journal.beat(now);
        match &self.tenure {
            Ok(tenure) if tenure.count.is_witnessed() => beaten,
            Ok(_) => Err(Error("DAMON was taken over".to_owned())),
            Err((_, retry_at)) => {
                if *retry_at <= now && self.take(now).is_ok() {
                    tracing::info!("memtier: DAMON is ours again");
                }
                Ok(())
            }
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.release(String::new(), Time(0));
        // DAMON_STAT would shut out whoever has DAMON now.
        if damon::owner().is_some() {
            let _ = self.journal.forget(&file(STAT_SWITCH));
        }
    }
}
