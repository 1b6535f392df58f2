//! A subsystem's right to change settings, which it has for as long as its journal can be written.

use trimtab_policy::{Span, Time};

use super::Journal;
use crate::{Backoff, Error, Result};

/// See the module.
pub struct Custody {
    subsystem: &'static str,
    /// `None` when observing or halted.
    pub journal: Option<Journal>,
    /// Nothing is to be changed.
    pub observing: bool,
    /// Why everything has been put back, and when to try again.
    halted: Option<(String, Time)>,
    backoff: Backoff,
}

impl Custody {
    /// Starts the journal, unless observing.
    pub fn open(subsystem: &'static str, observing: bool) -> Result<Self> {
        let journal = (!observing).then(|| Journal::open(subsystem)).transpose()?;
        let backoff = Backoff::new(Span::secs(1), Span::secs(60));
        Ok(Self { subsystem, journal, observing, halted: None, backoff })
    }

    /// Why nothing is changed for now, if so.
    pub fn halted(&self) -> Option<String> {
        self.halted.as_ref().map(|(cause, _)| cause.clone())
    }

    /// Puts every setting back.
    pub fn halt(&mut self, cause: &Error) {
        let (name, now) = (self.subsystem, crate::now());
        tracing::error!(
            "{name}: {cause}; its settings are back as they were until that works again"
        );
        (self.journal, self.halted) =
            (None, Some((cause.to_string(), now + self.backoff.next(now))));
    }

    /// Call this at least twice a second. It says whether a halt has just ended.
    pub fn renew(&mut self, now: Time) -> Result<bool> {
        self.journal.iter_mut().try_for_each(|journal| journal.beat(now))?;
        let Some((_, retry_at)) = self.halted.as_mut().filter(|(_, at)| *at <= now) else {
            return Ok(false);
        };
        if !self.observing {
            let Ok(journal) = Journal::open(self.subsystem) else {
                *retry_at = now + Span::secs(1);
                return Ok(false);
            };
            self.journal = Some(journal);
        }
        tracing::info!("{}: it is no longer halted", self.subsystem);
        self.halted = None;
        Ok(true)
    }
}
