//! Parts of an enclave's CPU time.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::ParseError;

/// A part of the whole, in millionths. In text it is a percentage: `80%`, `12.5 %`.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Share(pub u32);

impl Share {
    /// The whole.
    pub const ALL: Self = Self::percent(100);

    /// So many hundredths.
    pub const fn percent(count: u8) -> Self {
        Self(count as u32 * 10_000)
    }
}

impl FromStr for Share {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let advice = "share; write a percentage, as in \"80%\"";
        let millionths = crate::amounts::scaled(text, |it| (it == "%").then_some(10_000), advice)?;
        let share = u32::try_from(millionths).ok().map(Self).filter(|share| *share <= Self::ALL);
        share.ok_or_else(|| {
            ParseError(format!("{text:?} is over 100%; a share is of all the CPUs together"))
        })
    }
}

impl fmt::Display for Share {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}%", f64::from(self.0) / 1e4))
    }
}

impl fmt::Debug for Share {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Serialize for Share {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match serializer.is_human_readable() {
            true => serializer.collect_str(self),
            false => self.0.serialize(serializer),
        }
    }
}

impl<'de> Deserialize<'de> for Share {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match deserializer.is_human_readable() {
            true => crate::parse_text(deserializer, "a percentage, such as \"80%\""),
            false => u32::deserialize(deserializer).map(Self),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_share_is_a_percentage_and_nothing_that_could_mean_another() {
        assert_eq!(" 12.5 % ".parse(), Ok(Share(125_000)));
        assert_eq!(Share(125_000).to_string(), "12.5%");
        for text in ["80", "0.8", "150%", "-1%", "12,5%", ""] {
            assert!(text.parse::<Share>().is_err(), "{text}");
        }
    }
}
