//! Recordings: a header, a schema, then each step with its events and the decisions that were made.
//!
//! A recording begins with a briefing, so the same policy replays to the same decisions. One of
//! version 1 has no schema.

use std::io::Read;
use std::sync::mpsc::SyncSender;

use serde::{Deserialize, Serialize};
use trimtab_link::Step;
use trimtab_link::codec::{self, Codec};
use trimtab_link::frame::{self, Format, FrameError, Kind};
use trimtab_policy::{Decisions, Subsystem, Time};

use crate::{Driver, Fault};

/// The file's format.
pub const FORMAT: Format = Format { name: "Trimtab recording", magic: *b"TTRECORD", version: 2 };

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
    /// The bytes with which a recording begins. They end in an empty schema, which stands for the
    /// reader's own types until a [`Recorder`] states the true one.
    pub fn encode(&self) -> std::io::Result<Vec<u8>> {
        let mut frame = Vec::new();
        frame::encode(self, &mut frame)?;
        Ok([FORMAT.preamble(), frame, frame::of_schema("")?].concat())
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
    /// The schema's frame, until it has gone out with the first step.
    schema: Vec<u8>,
}

impl<S: Subsystem> Recorder<S> {
    /// Wraps a driver that is about to be briefed.
    pub fn new(inner: Box<dyn Driver<S>>, frames: SyncSender<Vec<u8>>) -> Self {
        let schema = frame::of_schema(&codec::schema::<S>()).ok();
        Self {
            inner,
            frames: schema.is_some().then_some(frames),
            schema: schema.unwrap_or_default(),
        }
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
                || frames.try_send([std::mem::take(&mut self.schema), frame].concat()).is_err()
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
    /// The events and decisions of kinds that this release lacks, which the others leave out.
    pub skipped: u64,
    /// Why the replayed policy was first lost, if it was.
    pub fault: Option<String>,
    /// Why the file could not be read to its end, if so.
    pub damage: Option<String>,
}

/// A step, its events, and its decisions unless the policy was lost in it.
pub type Recorded<S> = (Step, Vec<<S as Subsystem>::Event>, Option<Decisions<S>>);

/// Reads what follows a [`Header`], of any version, as this release's types.
pub struct Steps<S> {
    codec: Option<Codec<S>>,
    buffer: Vec<u8>,
}

impl<S> Default for Steps<S> {
    fn default() -> Self {
        Self { codec: None, buffer: Vec::new() }
    }
}

impl<S: Subsystem> Steps<S> {
    /// The next, or [`FrameError::End`].
    pub fn read(&mut self, reader: &mut impl Read) -> Result<Recorded<S>, FrameError> {
        // A recorder writes its schema together with a step.
        let mut owed = false;
        loop {
            match frame::read_any(reader, &mut self.buffer) {
                Ok(Kind::Message) => break,
                Ok(Kind::Schema) => {
                    let schema = str::from_utf8(&self.buffer).map_err(|_| FrameError::Damaged)?;
                    (self.codec, owed) = (Some(Codec::new(Some(schema))?), !schema.is_empty());
                }
                Err(FrameError::End) if owed => return Err(FrameError::Truncated),
                Err(error) => return Err(error),
            }
        }
        let codec = match &mut self.codec {
            Some(codec) => codec,
            unstated => unstated.insert(Codec::new(None)?),
        };
        let body = &mut &self.buffer[..];
        let mut take = || {
            let (step, events) = (codec::take(body)?, codec.take_events(body)?);
            let decided = codec::take::<Option<()>>(body)?.is_some();
            Some((step, events, if decided { Some(codec.take_decisions(body)?) } else { None }))
        };
        take().ok_or(FrameError::Damaged)
    }
}

/// Runs a policy over what follows a [`Header`], and shows `each` the steps as they go.
pub fn replay<S: Subsystem>(
    reader: &mut impl Read,
    driver: &mut dyn Driver<S>,
    mut each: impl FnMut(Time, &[S::Event], &Decisions<S>),
) -> Replay {
    let (mut report, mut steps, mut out, mut start) =
        (Replay::default(), Steps::<S>::default(), Decisions::default(), None);
    loop {
        let (step, events, recorded) = match steps.read(reader) {
            Ok(recorded) => recorded,
            Err(FrameError::End) => return report,
            Err(error) => return Replay { damage: Some(error.to_string()), ..report },
        };
        report.skipped = steps.codec.as_ref().map_or(0, Codec::skipped);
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
