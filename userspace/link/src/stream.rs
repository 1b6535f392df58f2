//! A link over a socket, for a policy in a process of its own.
//!
//! Both sides send the preamble. The host sends an [`Offer`], and the engine a `Result` with its
//! policy's name. Each of those two is followed in its frame by its writer's schema, which a side of
//! version 1 neither writes nor reads. From then on each step and its events get a `Result` with the
//! decisions, as [`crate::codec`] writes them.

use std::any::Any;
use std::io::{BufReader, Write};
use std::os::unix::net::UnixStream;

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use trimtab_policy::{Decisions, Subsystem};

use crate::codec::{self, Codec};
use crate::frame::{self, Format, FrameError};
use crate::{Closed, Link, Step};

/// The framing. A program of version 1 refuses any other number, so the schemas are what tell the
/// versions of the link apart.
pub const FORMAT: Format = Format { name: "Trimtab policy", magic: *b"TTPOLICY", version: 1 };

/// What the host wants of an engine.
#[derive(Debug, Serialize, Deserialize)]
pub struct Offer {
    /// See [`Subsystem::NAME`].
    pub subsystem: String,
    /// The policy's parameters, as TOML.
    pub params: String,
}

/// Either end of the socket.
pub struct Stream {
    socket: BufReader<UnixStream>,
    buffer: Vec<u8>,
    codec: Untyped,
}

impl Stream {
    /// Exchanges preambles.
    pub fn open(mut socket: UnixStream) -> Result<Self, FrameError> {
        socket.write_all(&FORMAT.preamble())?;
        FORMAT.expect(&mut socket)?;
        Ok(Self { socket: BufReader::new(socket), buffer: Vec::new(), codec: None })
    }

    /// Sends one message.
    pub fn write(&mut self, message: &impl Serialize) -> Result<(), FrameError> {
        Ok(frame::write(self.socket.get_mut(), message, &mut self.buffer)?)
    }

    /// Waits for one message.
    pub fn read<T: DeserializeOwned>(&mut self) -> Result<T, FrameError> {
        frame::read(&mut self.socket, &mut self.buffer)
    }

    /// Sends this side's first message, with its schema.
    pub fn greet<S: Subsystem>(&mut self, message: &impl Serialize) -> Result<(), FrameError> {
        self.write(&(message, &*codec::schema::<S>()))
    }

    /// Waits for the other side's first message, and gives its schema unless it speaks version 1.
    pub fn hear<T: DeserializeOwned>(&mut self) -> Result<(T, Option<String>), FrameError> {
        let mut body = frame::read_body(&mut self.socket, &mut self.buffer)?;
        Ok((codec::take(&mut body).ok_or(FrameError::Damaged)?, codec::take(&mut body)))
    }

    /// Has steps carried by this codec. Without one, the stream speaks version 1.
    pub fn agree<S: Subsystem>(&mut self, codec: Codec<S>) {
        self.codec = Some(Box::new(codec));
    }

    fn put<S: Subsystem>(
        &mut self,
        fill: impl FnOnce(&mut Codec<S>, &mut Vec<u8>),
    ) -> Result<(), FrameError> {
        let codec = typed(&mut self.codec)?;
        frame::encode_with(&mut self.buffer, |body| fill(codec, body))?;
        Ok(self.socket.get_mut().write_all(&self.buffer)?)
    }

    fn take<S: Subsystem, T>(
        &mut self,
        take: impl FnOnce(&mut Codec<S>, &mut &[u8]) -> Option<T>,
    ) -> Result<T, FrameError> {
        let mut body = frame::read_body(&mut self.socket, &mut self.buffer)?;
        take(typed(&mut self.codec)?, &mut body).ok_or(FrameError::Damaged)
    }

    /// The host's side of one step.
    pub fn ask<S: Subsystem>(
        &mut self,
        step: Step,
        events: &[S::Event],
    ) -> Result<Result<Decisions<S>, String>, FrameError> {
        self.put::<S>(|codec, body| {
            codec::put(&step, body);
            codec.put_events(events, body);
        })?;
        self.take(Codec::take_answer)
    }
}

/// A stream learns its subsystem only from its first step.
type Untyped = Option<Box<dyn Any + Send + Sync>>;

fn typed<S: Subsystem>(codec: &mut Untyped) -> Result<&mut Codec<S>, FrameError> {
    if codec.is_none() {
        *codec = Some(Box::new(Codec::<S>::new(None)?));
    }
    codec.as_mut().and_then(|codec| codec.downcast_mut()).ok_or(FrameError::Damaged)
}

impl<S: Subsystem> Link<S> for Stream {
    fn receive(&mut self, events: &mut Vec<S::Event>) -> Result<Step, Closed> {
        let taken =
            self.take::<S, _>(|codec, body| Some((codec::take(body)?, codec.take_events(body)?)));
        let (step, mut batch) = taken.map_err(|_| Closed)?;
        events.append(&mut batch);
        Ok(step)
    }

    fn send(&mut self, decisions: &Decisions<S>) -> Result<(), Closed> {
        self.put(|codec, body| codec.put_answer(Ok::<_, &str>(decisions), body)).map_err(|_| Closed)
    }

    fn fail(&mut self, cause: &str) -> Result<(), Closed> {
        self.write(&Err::<(), _>(cause)).map_err(|_| Closed)
    }
}
