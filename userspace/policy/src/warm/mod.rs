//! The words of the warm subsystem: an idle service is made ready just before it is called.
//!
//! A policy hears when each target is called, and says when to expect a call. The host knows which
//! pages that needs, and stops heeding a policy whose guesses about a target keep being wrong.

mod bench;

use serde::{Deserialize, Serialize};

use crate::{Decisions, Nested, Span, Subsystem, Time};
pub use bench::{Bench, Service};

/// What to make ready, and when.
#[derive(Debug, Clone, Copy)]
pub struct Warm;

impl Subsystem for Warm {
    const NAME: &str = "warm";
    type Event = Event;
    type Decision = Decision;
    const ENUMS: &[Nested] = &[Nested::of::<Refusal>()];
}

/// The longest that a call can be expected for.
pub const LONGEST_WAIT: Span = Span::secs(60);

/// A service. This is its cgroup's id.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TargetId(pub u64);

/// What the host tells a policy. A briefing is the targets.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Event {
    /// There is such a target.
    Target(TargetId),
    /// It has gone.
    Gone(TargetId),
    /// At that time a connection or a request reached it, after 300 ms or more with none.
    Called(TargetId, Time),
    /// Its pages are back, which took this long.
    Warmed(TargetId, Span),
    /// The call that was expected has not come.
    Missed(TargetId),
    /// A guess was not acted on.
    Refused(TargetId, Refusal),
}

/// What stood in a guess's way.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Refusal {
    /// There is no such target.
    Unknown,
    /// The wait is over [`LONGEST_WAIT`].
    Bounds,
    /// Too many guesses about it have been wrong.
    Unpredictable,
    /// Its pages would take memory that others use, so some or all of them stay away.
    Room,
}

/// What a policy wants.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Decision {
    /// Makes a target ready now, for a call within this time. While one is expected it does nothing.
    Expect(TargetId, Span),
}

impl Decisions<Warm> {
    /// Makes a target ready now, for a call within this time.
    pub fn expect(&mut self, target: TargetId, within: Span) {
        self.push(Decision::Expect(target, within));
    }
}

/// The host's account of the guesses about one target.
#[derive(Debug, Clone, Default)]
pub struct Credit {
    /// A bit for each of the last eight, set if it was wrong.
    wrong: u8,
    bans: u32,
    banned_until: Time,
}

impl Credit {
    /// Three wrong guesses in eight stop them for a minute, and each time after for twice as long, up to
    /// about an hour.
    pub fn note(&mut self, right: bool, now: Time) {
        self.wrong = self.wrong << 1 | u8::from(!right);
        if !right && self.wrong.count_ones() >= 3 {
            self.banned_until = now + Span::secs(60 << self.bans.min(6));
            self.bans += 1;
        } else if self.wrong == 0 {
            self.bans = 0;
        }
    }

    /// Why a guess may not be acted on now, if so.
    pub fn refusal(&self, within: Span, now: Time) -> Option<Refusal> {
        let bounds = (within > LONGEST_WAIT).then_some(Refusal::Bounds);
        bounds.or((now < self.banned_until).then_some(Refusal::Unpredictable))
    }
}
