//! Answers the questions of `why`, `top`, `trace` and `reload --dry-run`.

use std::path::Path;

use anyhow::{Result, anyhow};
use serde_json::json;
use trimtab_machinery::cgroups::Cgroup;
use trimtab_machinery::{Remark, Waits, now};
use trimtab_policy::Span;
use trimtab_subsystem::control::{Note, Preview, VERDICT};
use trimtab_subsystem::unmatched;
use trimtab_watch::subject::{self, Subject};
use trimtab_watch::{Flight, Tally, Watcher, losses, verdict};

use super::State;
use crate::changes;
use crate::config::Config;

/// Of the cgroups that a word stands for, only so many have their decisions listed.
const CGROUPS_EXPLAINED: usize = 8;

pub(super) fn watching(watcher: &mut Result<Watcher, String>) -> Result<&mut Watcher> {
    watcher.as_mut().map_err(|cause| anyhow!("{cause}"))
}

impl State {
    fn verdict(&mut self, root: &Cgroup, Subject { name, cgroups }: &Subject) -> Note {
        let (losses, [decision, reason]) = match &self.watcher {
            Err(cause) => (None, [format!("What {name} has lost is not known."), cause.clone()]),
            Ok(watcher) => {
                let mut losses = losses::of(watcher, root, cgroups);
                let cgroups = &subject::but_the_root(cgroups);
                losses.lost.shaping =
                    self.services.iter_mut().map(|it| it.delay(cgroups).0 as f64 / 1e9).sum();
                let words = verdict::of(name, &losses, cgroups);
                (Some(losses), words)
            }
        };
        Note { subsystem: VERDICT.to_owned(), age_ns: None, decision, reason, losses }
    }

    pub fn explain(&mut self, word: &str) -> Result<Vec<Note>> {
        let (root, app) =
            (Cgroup::root()?, self.services.iter().find_map(|it| it.app(word.trim())));
        let subject = subject::find(word, app.as_ref(), &root, Path::new("/proc"))?;
        let mut notes = vec![self.verdict(&root, &subject)];
        for cgroup in subject.cgroups.iter().take(CGROUPS_EXPLAINED) {
            let whose = if subject.cgroups.len() > 1 {
                format!("/{} ", cgroup.path)
            } else {
                String::new()
            };
            for service in &mut self.services {
                for Remark { at, decision, reason } in service.explain(cgroup)? {
                    let (subsystem, age_ns) =
                        (service.name().to_owned(), at.map(|at| (now() - at).0));
                    notes.push(Note {
                        subsystem,
                        age_ns,
                        decision: format!("{whose}{decision}"),
                        reason,
                        losses: None,
                    });
                }
            }
        }
        Ok(notes)
    }

    pub fn waits(&mut self, cgroups: &[u64], threads: &[u32]) -> Result<(Vec<Tally>, Vec<Waits>)> {
        let watcher = watching(&mut self.watcher)?;
        Ok((
            cgroups.iter().map(|id| watcher.cgroup(*id)).collect(),
            threads.iter().map(|id| watcher.thread(*id)).collect(),
        ))
    }

    /// Says whether the recorder has a past to show already.
    pub fn begin_trace(&mut self, length: Span) -> Result<bool> {
        self.recorder.hold(watching(&mut self.watcher)?, length)
    }

    pub fn end_trace(&mut self) -> Result<Flight> {
        self.recorder.release(watching(&mut self.watcher)?)
    }

    pub fn preview(&mut self, thorough: bool) -> Result<Preview> {
        let mut config = Config::of(&self.source, self.catalogue)?;
        if thorough {
            let prepared = self.prepare(&mut config);
            self.services.iter_mut().for_each(|service| service.abandon());
            prepared?;
        }
        let mut preview = Preview::default();
        let mut present = json!({ "link": self.offload.config(), "metrics": self.metrics_config, "trace": self.recorder.config() });
        present["card"] = json!(Some(self.cards.config()).filter(|cards| !cards.is_empty()));
        for service in &mut self.services {
            present[service.name()] = service.foresee(&config, &mut preview)?;
        }
        let mut next = serde_json::to_value(&config)?;
        next["version"].take();
        preview.changes.extend(changes::between(&present, &next));
        preview.unmatched.extend(unmatched::cgroups(&config.own_patterns()));
        Ok(preview)
    }
}
