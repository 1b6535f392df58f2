//! A link over a socket, for a policy in a process of its own.
//!
//! Both sides send the preamble. The host sends an [`Offer`], and the engine a `Result` with its
//! policy's name. From then on each step and its events get a `Result` with the decisions.

use std::io::{BufReader, Write};
use std::os::unix::net::UnixStream;

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use trimtab_policy::{Decisions, Subsystem};

use crate::frame::{self, Format, FrameError};
use crate::{Closed, Link, Step};

/// The protocol.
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
}

impl Stream {
    /// Exchanges preambles.
    pub fn open(mut socket: UnixStream) -> Result<Self, FrameError> {
        socket.write_all(&FORMAT.preamble())?;
        FORMAT.expect(&mut socket)?;
        Ok(Self { socket: BufReader::new(socket), buffer: Vec::new() })
    }

    /// Sends one message.
    pub fn write(&mut self, message: &impl Serialize) -> Result<(), FrameError> {
        Ok(frame::write(self.socket.get_mut(), message, &mut self.buffer)?)
    }

    /// Waits for one message.
    pub fn read<T: DeserializeOwned>(&mut self) -> Result<T, FrameError> {
        frame::read(&mut self.socket, &mut self.buffer)
    }
}

impl<S: Subsystem> Link<S> for Stream {
    fn receive(&mut self, events: &mut Vec<S::Event>) -> Result<Step, Closed> {
        let (step, mut batch): (Step, Vec<S::Event>) = self.read().map_err(|_| Closed)?;
        events.append(&mut batch);
        Ok(step)
    }

    fn send(&mut self, decisions: &Decisions<S>) -> Result<(), Closed> {
        self.write(&Ok::<_, &str>(decisions)).map_err(|_| Closed)
    }

    fn fail(&mut self, cause: &str) -> Result<(), Closed> {
        self.write(&Err::<(), _>(cause)).map_err(|_| Closed)
    }
}
