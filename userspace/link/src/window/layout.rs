//! Where things are in the region, in lines, and how the two sides introduce themselves.

use super::area::Area;
use super::bus::{Bus, Doorbell, Line, seal, unseal};
use super::ring::Ring;

/// Of the layout and of the messages in it. The two sides must have the same.
pub const VERSION: u64 = 1;
/// The least size of a region.
pub const REGION_BYTES: usize = 1 << 20;
/// How many engines a link can have.
pub const CHANNELS: usize = 16;

pub const MAGIC: u64 = u64::from_le_bytes(*b"TTWINDOW");
pub const HOST_HELLO: usize = 0;
pub const AGENT_HELLO: usize = 1;
pub const AGENT_BEAT: usize = 2;
pub const AGENT_BELL: usize = 3;

/// From the host. The first never waits behind the second.
pub const URGENT: Ring = Ring { head: 4, first: 2048, lines: 2048 };
pub const BULK: Ring = Ring { head: 5, first: 4096, lines: 4096 };

/// The streams'. An agent or a host that has none leaves these lines alone.
pub const TO_CARD: Area = Area { head: 6, bell: 8, first: 64, lines: 1600 };
pub const TO_HOST: Area = Area { head: 7, bell: 9, first: 1664, lines: 384 };

/// From the agent. Each engine has its own, so that a host thread reads only its own answers.
pub const fn replies(channel: usize) -> Ring {
    Ring { head: 16 + channel, first: 8192 + 512 * channel, lines: 512 }
}

pub const fn host_bell(channel: usize) -> usize {
    32 + channel
}

/// The magic and the version come first in every version.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Hello {
    /// The agent's process, or for the host the one that it has accepted.
    pub agent: u64,
    /// The host's alone. Every other line is sealed with it.
    pub session: u64,
    pub futex: bool,
    /// The host's changes for as long as it runs.
    pub count: u64,
}

pub enum Greeting {
    Hello(Hello),
    Version(u64, Line),
    Nothing,
}

impl Hello {
    pub fn write(&self, bus: &impl Bus, line: usize) {
        let words = [MAGIC, VERSION, self.agent, self.session, self.futex.into(), self.count, 0, 0];
        bus.write(line, &seal(words, 0, line as u64, 0));
        bus.flush();
    }

    pub fn read(bus: &impl Bus, line: usize) -> Greeting {
        match bus.read(line) {
            words @ [MAGIC, VERSION, agent, session, futex, count, ..]
                if unseal(&words, 0, line as u64).is_some() =>
            {
                Greeting::Hello(Self { agent, session, futex: futex != 0, count })
            }
            words @ [MAGIC, version, ..] if version != VERSION && version != 0 => {
                Greeting::Version(version, words)
            }
            _ => Greeting::Nothing,
        }
    }

    /// Whether the side that said this can wake us.
    pub fn wakes(&self, ours: &impl Bus) -> bool {
        ours.doorbell() == Doorbell::Interrupt || (ours.doorbell() == Doorbell::Futex && self.futex)
    }
}

pub fn mismatch(other: &str, version: u64) -> String {
    format!(
        "the {other} has version {version} of the link and this side has {VERSION}; run the same Trimtab on both"
    )
}
