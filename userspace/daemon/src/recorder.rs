//! Runs the flight recorder, and saves it when one of the config's triggers fires.

use std::fs::{self, File};
use std::io::{self, BufWriter};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use anyhow::Result;
use tracing::{error, warn};
use trimtab_machinery::cgroups::Paths;
use trimtab_machinery::{Backoff, lock, now};
use trimtab_policy::{Span, Time};
use trimtab_subsystem::text::{plain, rough};
use trimtab_watch::{Flight, Timeline, Watcher};

use crate::watch_config::{EJECTION, FALLBACK, KEEP, Trace};

const PREFIX: &str = "trimtab-";
const EXTENSION: &str = "pftrace";
const WAIT: &str = "wait";

/// One that keeps firing is heeded less and less often, so that saving cannot become the host's load.
struct Trigger {
    name: &'static str,
    backoff: Backoff,
    rested_at: Time,
}

pub struct Recorder {
    pub timeline: Arc<Timeline>,
    config: Option<Trace>,
    /// How many commands want it on, whatever the config says.
    askers: usize,
    /// The longest that any of them has asked for.
    asked: Span,
    /// For a fallback, an ejection and a long wait.
    triggers: [Trigger; 3],
    /// How many of the first two there had been.
    lapses: [u64; 2],
    paths: Paths,
    /// Why the last trace could not be saved. A save holds `saving`.
    failure: Arc<Mutex<Option<String>>>,
    saving: Arc<Mutex<()>>,
}

/// Removes the oldest of our files past the limit. Their names begin with the time.
fn prune(folder: &Path, files: usize) -> io::Result<()> {
    let is_ours = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        name.strip_prefix(PREFIX).is_some_and(|rest| {
            rest.starts_with(|c: char| c.is_ascii_digit()) && rest.ends_with(EXTENSION)
        })
    };
    let mut ours: Vec<PathBuf> =
        fs::read_dir(folder)?.flatten().map(|it| it.path()).filter(is_ours).collect();
    ours.sort();
    ours.iter().rev().skip(files).try_for_each(fs::remove_file)
}

fn save(flight: &Flight, config: &Trace, trigger: &str) -> io::Result<PathBuf> {
    let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis();
    let path = config.folder.join(format!("{PREFIX}{time}-{trigger}.{EXTENSION}"));
    let draft = path.with_extension("part");
    fs::create_dir_all(&config.folder)?;
    let file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
    let written = flight.write(BufWriter::new(file)).and_then(|()| fs::rename(&draft, &path));
    written.inspect_err(|_| _ = fs::remove_file(&draft))?;
    prune(&config.folder, config.files).map(|()| path)
}

/// For a thread that writes a trace, which should not run ahead of others as the daemon's threads do.
pub fn step_back() {
    let thread = Some(rustix::thread::gettid());
    let _ = rustix::process::getpriority_process(thread)
        .and_then(|nice| rustix::process::setpriority_process(thread, nice + 1));
}

impl Recorder {
    pub fn new() -> Self {
        let trigger = |name| Trigger {
            name,
            backoff: Backoff::new(Span::secs(2), Span::secs(300)),
            rested_at: Time(0),
        };
        let (timeline, config, askers, lapses, paths, failure, saving) = Default::default();
        Self {
            timeline,
            config,
            askers,
            asked: Span::ZERO,
            triggers: [FALLBACK, EJECTION, WAIT].map(trigger),
            lapses,
            paths,
            failure,
            saving,
        }
    }

    pub fn config(&self) -> Option<&Trace> {
        self.config.as_ref()
    }

    pub fn failure(&self) -> Option<String> {
        lock(&self.failure).clone()
    }

    fn switch(&mut self, watcher: &mut Watcher) -> Result<()> {
        let asked = (self.askers > 0).then(|| Trace { keep: *KEEP.end(), ..Trace::default() });
        let config = self.config.as_ref().or(asked.as_ref());
        self.timeline.keep(config.map(|it| it.keep.max(self.asked).min(*KEEP.end())));
        watcher.record(config.map(|it| it.memory))
    }

    pub fn configure(
        &mut self,
        config: Option<Trace>,
        watcher: &mut Watcher,
        lapses: [u64; 2],
    ) -> Result<()> {
        (self.config, self.lapses, *lock(&self.failure)) = (config, lapses, None);
        self.switch(watcher)
    }

    /// Keeps it on until [`Self::release`], and says whether it had been on already.
    pub fn hold(&mut self, watcher: &mut Watcher, length: Span) -> Result<bool> {
        (self.askers, self.asked) = (self.askers + 1, self.asked.max(length));
        self.switch(watcher).inspect_err(|_| self.askers -= 1).map(|()| self.config.is_some())
    }

    pub fn release(&mut self, watcher: &mut Watcher) -> Result<Flight> {
        let flight = self.timeline.flight(watcher);
        self.askers -= 1;
        if self.askers == 0 {
            self.asked = Span::ZERO;
        }
        self.switch(watcher).map(|()| flight)
    }

    fn fire(&mut self, trigger: usize, cause: String, watcher: &mut Watcher) {
        self.timeline.note(&cause);
        let Trigger { name, backoff, rested_at } = &mut self.triggers[trigger];
        let Some(config) = self.config.clone().filter(|_| *rested_at <= now()) else { return };
        *rested_at = now() + backoff.next(now());
        let (name, flight) = (*name, self.timeline.flight(watcher));
        let (failure, saving) = (Arc::clone(&self.failure), Arc::clone(&self.saving));
        let writer = move || {
            step_back();
            let _turn = lock(&saving);
            let saved = save(&flight, &config, name).map_err(|error| {
                format!("cannot save a trace in {}: {error}", config.folder.display())
            });
            match &saved {
                Ok(path) => warn!("{}; saved {}", plain(&cause), path.display()),
                Err(failure) => error!("{}; {failure}", plain(&cause)),
            }
            *lock(&failure) = saved.err();
        };
        if let Err(cause) = std::thread::Builder::new().name("trimtab-trace".into()).spawn(writer) {
            error!("cannot save a trace: {cause}");
        }
    }

    /// `lapses` are the fallbacks and the ejections so far. Says when to call it again.
    pub fn tend(
        &mut self,
        watcher: &mut Watcher,
        lapses: impl FnOnce() -> [u64; 2],
    ) -> Option<Time> {
        let alarms = watcher.alarms();
        let Some(Trace { on, waits, .. }) = self.config.clone() else {
            watcher.set_alarm(None);
            return None;
        };
        let before = std::mem::replace(&mut self.lapses, lapses());
        for (index, cause) in ["a policy has fallen back", "the kernel has ejected the scheduler"]
            .into_iter()
            .enumerate()
        {
            if self.lapses[index] > before[index] && on.contains(&self.triggers[index].name) {
                self.fire(index, cause.to_owned(), watcher);
            }
        }
        let cause = alarms.iter().find_map(|alarm| {
            let path = self.paths.of(alarm.cgroup, alarm.thread)?;
            let fires = waits
                .iter()
                .any(|it| alarm.waited >= it.over && it.cgroups.closest(&path).is_some());
            fires.then(|| {
                format!("thread {} of /{path} has waited {}", alarm.thread, rough(alarm.waited))
            })
        });
        cause.into_iter().for_each(|cause| self.fire(2, cause, watcher));
        let resting = Some(self.triggers[2].rested_at).filter(|at| *at > now());
        watcher.set_alarm(waits.iter().map(|it| it.over).min().filter(|_| resting.is_none()));
        resting
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_oldest_of_our_own_files_are_removed() {
        let folder = tempfile::tempdir().unwrap();
        let names =
            ["trimtab-1-wait.pftrace", "trimtab-2-wait.pftrace", "trimtab-mine.pftrace", "a"];
        names.iter().for_each(|name| fs::write(folder.path().join(name), "").unwrap());
        prune(folder.path(), 1).unwrap();
        assert_eq!(names.map(|name| folder.path().join(name).exists()), [false, true, true, true]);
    }
}
