//! Messages on a byte stream or in a file.
//!
//! A stream begins with eight bytes of magic and a version. Each frame is then the length of its
//! body, the body's CRC-32, and the body in postcard's encoding. Numbers are 32-bit little-endian.
//! A frame whose length has its top bit set is no message: it holds the schema of those that follow.

use std::io::{self, Read, Write};

use serde::{Serialize, de::DeserializeOwned};

use crate::codec::Misfit;

/// The longest body: room for a briefing of 100,000 tasks on 1,024 CPUs.
pub const MAX_BODY: usize = 32 << 20;

const SCHEMA: u32 = 1 << 31;

/// Why a stream cannot be read any further.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum FrameError {
    /// It ended between two frames.
    #[error("it has ended")]
    End,
    /// It ended inside a frame.
    #[error("it is cut short")]
    Truncated,
    /// A frame is not what was written.
    #[error("it is damaged")]
    Damaged,
    /// It does not begin with the magic.
    #[error("it is not a {0}")]
    Foreign(&'static str),
    /// It has another version.
    #[error(
        "it has version {found} of the format and this Trimtab has {known}; use the newer Trimtab on both sides"
    )]
    Version {
        /// The stream's.
        found: u32,
        /// Ours.
        known: u32,
    },
    /// Its schema cannot be used.
    #[error(transparent)]
    Misfit(#[from] Misfit),
    /// The system could not read it.
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// A kind of stream.
#[derive(Debug, Clone, Copy)]
pub struct Format {
    /// What to call it in an error.
    pub name: &'static str,
    /// Its first bytes.
    pub magic: [u8; 8],
    /// The version that we write.
    pub version: u32,
}

impl Format {
    /// The start of a stream.
    pub fn preamble(&self) -> Vec<u8> {
        [&self.magic[..], &self.version.to_le_bytes()].concat()
    }

    /// Reads the start of a stream, and checks that it is of our version or an earlier one.
    pub fn expect(&self, reader: &mut impl Read) -> Result<(), FrameError> {
        let mut bytes = Vec::new();
        reader.take(12).read_to_end(&mut bytes)?;
        let version = bytes.strip_prefix(&self.magic).and_then(|rest| rest.try_into().ok());
        match version.map(u32::from_le_bytes) {
            None => Err(FrameError::Foreign(self.name)),
            Some(found) if !(1..=self.version).contains(&found) => {
                Err(FrameError::Version { found, known: self.version })
            }
            Some(_) => Ok(()),
        }
    }
}

/// Replaces the buffer's contents with one frame.
pub fn encode(message: &impl Serialize, buffer: &mut Vec<u8>) -> io::Result<()> {
    let mut written = Ok(());
    encode_with(buffer, |body| written = postcard::to_io(message, body).map(drop))?;
    written.map_err(io::Error::other)
}

/// The same, for a body that `fill` appends.
pub fn encode_with(buffer: &mut Vec<u8>, fill: impl FnOnce(&mut Vec<u8>)) -> io::Result<()> {
    buffer.clear();
    buffer.extend([0; 8]);
    fill(buffer);
    let (head, body) = buffer.split_at_mut(8);
    if body.len() > MAX_BODY {
        return Err(io::Error::other(format!(
            "a message is over the limit of {} MiB",
            MAX_BODY >> 20
        )));
    }
    head[..4].copy_from_slice(&(body.len() as u32).to_le_bytes());
    head[4..].copy_from_slice(&crc32fast::hash(body).to_le_bytes());
    Ok(())
}

/// The frame that states a schema.
pub fn of_schema(schema: &str) -> io::Result<Vec<u8>> {
    let mut frame = Vec::new();
    encode_with(&mut frame, |body| body.extend(schema.as_bytes()))?;
    frame[..4].copy_from_slice(&(schema.len() as u32 | SCHEMA).to_le_bytes());
    Ok(frame)
}

/// Writes one frame, with the buffer as scratch space.
pub fn write(
    writer: &mut impl Write,
    message: &impl Serialize,
    buffer: &mut Vec<u8>,
) -> io::Result<()> {
    encode(message, buffer)?;
    writer.write_all(buffer)
}

/// Reads one message, with the buffer as scratch space. It takes no notice of schemas.
pub fn read<T: DeserializeOwned>(
    reader: &mut impl Read,
    buffer: &mut Vec<u8>,
) -> Result<T, FrameError> {
    postcard::from_bytes(read_body(reader, buffer)?).map_err(|_| FrameError::Damaged)
}

/// The same, but leaves the decoding to the caller.
pub fn read_body<'a>(
    reader: &mut impl Read,
    buffer: &'a mut Vec<u8>,
) -> Result<&'a [u8], FrameError> {
    while read_any(reader, buffer)? == Kind::Schema {}
    Ok(buffer)
}

/// What a frame holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// A message.
    Message,
    /// The schema of those that follow.
    Schema,
}

/// Reads the body of one frame of either kind into the buffer.
pub fn read_any(reader: &mut impl Read, buffer: &mut Vec<u8>) -> Result<Kind, FrameError> {
    buffer.clear();
    reader.take(8).read_to_end(buffer)?;
    let (length, crc) = match buffer[..] {
        [] => return Err(FrameError::End),
        [a, b, c, d, e, f, g, h] => {
            (u32::from_le_bytes([a, b, c, d]), u32::from_le_bytes([e, f, g, h]))
        }
        _ => return Err(FrameError::Truncated),
    };
    let kind = if length & SCHEMA == 0 { Kind::Message } else { Kind::Schema };
    let length = length & !SCHEMA;
    if length as usize > MAX_BODY {
        return Err(FrameError::Damaged);
    }
    buffer.clear();
    if reader.take(length.into()).read_to_end(buffer)? < length as usize {
        return Err(FrameError::Truncated);
    }
    if crc32fast::hash(buffer) != crc {
        return Err(FrameError::Damaged);
    }
    Ok(kind)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use trimtab_policy::{Decisions, sched::Sched};

    use super::*;

    const FORMAT: Format = Format { name: "sample", magic: *b"TTSAMPLE", version: 2 };

    #[test]
    fn a_stream_of_another_kind_or_version_is_named() {
        let newer = Format { version: 3, ..FORMAT }.preamble();
        assert!(FORMAT.expect(&mut &FORMAT.preamble()[..]).is_ok());
        assert!(matches!(
            FORMAT.expect(&mut &newer[..]),
            Err(FrameError::Version { found: 3, known: 2 })
        ));
        assert_eq!(
            FORMAT.expect(&mut &b"#!/bin/sh"[..]).unwrap_err().to_string(),
            "it is not a sample"
        );
    }

    proptest! {
        #[test]
        fn a_changed_or_cut_frame_is_never_taken_for_a_message(text: String, at: usize, flip in 1..=255u8) {
            let mut frame = Vec::new();
            encode(&text, &mut frame).unwrap();
            prop_assert_eq!(read::<String>(&mut &frame[..], &mut Vec::new()).unwrap(), text);
            let at = at % frame.len();
            prop_assert!(read::<String>(&mut &frame[..at], &mut Vec::new()).is_err());
            frame[at] ^= flip;
            prop_assert!(read::<String>(&mut &frame[..], &mut Vec::new()).is_err());
        }

        #[test]
        fn any_bytes_with_a_true_checksum_decode_or_are_damaged(body: Vec<u8>) {
            let frame = [&(body.len() as u32).to_le_bytes()[..], &crc32fast::hash(&body).to_le_bytes(), &body].concat();
            let decoded = read::<Decisions<Sched>>(&mut &frame[..], &mut Vec::new());
            prop_assert!(matches!(decoded, Ok(_) | Err(FrameError::Damaged)));
        }
    }
}
