//! Recordings: a header, then each step with its events and the decisions that were made.
//!
//! A recording begins with a briefing, so the same policy replays to the same decisions.

use std::io::Read;
use std::sync::mpsc::SyncSender;

use serde::{Deserialize, Serialize};
use trimtab_link::Step;
use trimtab_link::frame::{self, Format, FrameError};
use trimtab_policy::{Decisions, Subsystem, Time};

use crate::{Driver, Fault};

/// The file's format.
pub const FORMAT: Format = Format { name: "Trimtab recording", magic: *b"TTRECORD", version: 1 };

/// What was recorded.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Header {
    /// See [`Subsystem::NAME`].
    pub subsystem: String,
    /// The policy's name, or its program's path.
    pub policy: String,
    /// Its parameters, as TOML.
    pub params: String,
}

impl Header {
    /// The bytes with which a recording begins.
    pub fn encode(&self) -> std::io::Result<Vec<u8>> {
        let mut frame = Vec::new();
        frame::encode(self, &mut frame)?;
        Ok([FORMAT.preamble(), frame].concat())
    }

    /// Reads the start of a recording.
    pub fn read(reader: &mut impl Read) -> Result<Self, FrameError> {
        FORMAT.expect(reader)?;
        frame::read(reader, &mut Vec::new())
    }
}

/// Copies a policy's steps to a channel. It never waits: when the channel is full or closed, the
/// recording ends there and the policy goes on.
pub struct Recorder<S: Subsystem> {
    inner: Box<dyn Driver<S>>,
    frames: Option<SyncSender<Vec<u8>>>,
}

impl<S: Subsystem> Recorder<S> {
    /// Wraps a driver that is about to be briefed.
    pub fn new(inner: Box<dyn Driver<S>>, frames: SyncSender<Vec<u8>>) -> Self {
        Self { inner, frames: Some(frames) }
    }
}

impl<S: Subsystem> Driver<S> for Recorder<S> {
    fn step(
        &mut self,
        step: Step,
        events: &[S::Event],
        out: &mut Decisions<S>,
    ) -> Result<(), Fault> {
        let result = self.inner.step(step, events, out);
        self.frames.take_if(|frames| {
            let mut frame = Vec::new();
            let decided = result.is_ok().then_some(&*out);
            frame::encode(&(step, events, decided), &mut frame).is_err()
                || frames.try_send(frame).is_err()
        });
        result
    }
}

/// How a replay went.
#[derive(Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Replay {
    /// The intact steps.
    pub steps: u64,
    /// Their events.
    pub events: u64,
    /// The nanoseconds from the first step to the last.
    pub duration_ns: u64,
    /// The decisions in the recording.
    pub recorded_decisions: u64,
    /// The decisions made now.
    pub decisions: u64,
    /// The steps in which the two differ.
    pub differing_steps: u64,
    /// The number of the first of those, from 1.
    pub first_difference: Option<u64>,
    /// Why the replayed policy was first lost, if it was.
    pub fault: Option<String>,
    /// Why the file could not be read to its end, if so.
    pub damage: Option<String>,
}

/// Runs a policy over what follows a [`Header`], and shows `each` the steps as they go.
pub fn replay<S: Subsystem>(
    reader: &mut impl Read,
    driver: &mut dyn Driver<S>,
    mut each: impl FnMut(Time, &[S::Event], &Decisions<S>),
) -> Replay {
    let (mut report, mut buffer, mut out, mut start) =
        (Replay::default(), Vec::new(), Decisions::default(), None);
    loop {
        let (step, events, recorded): (Step, Vec<S::Event>, Option<Decisions<S>>) =
            match frame::read(reader, &mut buffer) {
                Ok(frame) => frame,
                Err(FrameError::End) => return report,
                Err(error) => return Replay { damage: Some(error.to_string()), ..report },
            };
        out.clear();
        let result = driver.step(step, &events, &mut out);
        report.steps += 1;
        report.events += events.len() as u64;
        report.duration_ns = (step.now - *start.get_or_insert(step.now)).0;
        report.recorded_decisions +=
            recorded.as_ref().map_or(0, |recorded| recorded.items().len() as u64);
        if recorded.as_ref() != result.is_ok().then_some(&out) {
            report.differing_steps += 1;
            report.first_difference.get_or_insert(report.steps);
        }
        match result {
            Ok(()) => {
                report.decisions += out.items().len() as u64;
                each(Time(report.duration_ns), &events, &out);
            }
            Err(fault) => _ = report.fault.get_or_insert(fault.0),
        }
    }
}
