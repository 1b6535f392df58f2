//! Points and lengths of time, in nanoseconds. Arithmetic saturates, so it never panics.

use std::{fmt, ops, str::FromStr, time::Duration};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::ParseError;

/// A moment on the host's monotonic clock, or on a test's virtual one.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Time(pub u64);

/// A length of time. In text it has a unit: `30us`, `1.5ms`, `2 s`.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Span(pub u64);

const UNITS: [(u64, &[&str]); 6] = [
    (3_600_000_000_000, &["h", "hr", "hour", "hours"]),
    (60_000_000_000, &["min", "m", "minute", "minutes"]),
    (1_000_000_000, &["s", "sec", "second", "seconds"]),
    (1_000_000, &["ms", "msec"]),
    (1_000, &["us", "usec", "µs", "μs"]),
    (1, &["ns", "nsec"]),
];

impl Span {
    /// No time.
    pub const ZERO: Self = Self(0);

    /// So many microseconds.
    pub const fn micros(count: u64) -> Self {
        Self(count.saturating_mul(1_000))
    }

    /// So many milliseconds.
    pub const fn millis(count: u64) -> Self {
        Self(count.saturating_mul(1_000_000))
    }

    /// So many seconds.
    pub const fn secs(count: u64) -> Self {
        Self(count.saturating_mul(1_000_000_000))
    }
}

impl From<Span> for Duration {
    fn from(span: Span) -> Self {
        Self::from_nanos(span.0)
    }
}

impl FromStr for Span {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let scale_of = |unit: &str| Some(UNITS.iter().find(|(_, names)| names.contains(&unit))?.0);
        let advice = "length of time; write a number and ns, us, ms, s, min or h, as in \"20ms\"";
        crate::amounts::scaled(text, scale_of, advice).map(Self)
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (scale, names) =
            UNITS[2..].iter().find(|(scale, _)| self.0 >= *scale).unwrap_or(&UNITS[2]);
        let fraction = format!("{:01$}", self.0 % scale, scale.ilog10() as usize);
        match fraction.trim_end_matches('0') {
            "" => f.pad(&format!("{}{}", self.0 / scale, names[0])),
            fraction => f.pad(&format!("{}.{fraction}{}", self.0 / scale, names[0])),
        }
    }
}

impl fmt::Debug for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Serialize for Span {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            serializer.collect_str(self)
        } else {
            self.0.serialize(serializer)
        }
    }
}

impl<'de> Deserialize<'de> for Span {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            crate::parse_text(deserializer, "a length of time with its unit, such as \"20ms\"")
        } else {
            u64::deserialize(deserializer).map(Self)
        }
    }
}

saturating! {
    Time Add::add Span = Time by saturating_add;
    Time Sub::sub Time = Span by saturating_sub;
    Span Add::add Span = Span by saturating_add;
    Span Sub::sub Span = Span by saturating_sub;
}

impl ops::AddAssign for Span {
    fn add_assign(&mut self, right: Self) {
        *self = *self + right;
    }
}

impl ops::Mul<u64> for Span {
    type Output = Self;

    fn mul(self, factor: u64) -> Self {
        Self(self.0.saturating_mul(factor))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn reads_the_spellings_that_people_use() {
        for (text, nanos) in [
            ("30us", 30_000),
            ("30 µs", 30_000),
            (" 1.5ms ", 1_500_000),
            ("38.4s", 38_400_000_000),
            ("2min", 120_000_000_000),
            (".5s", 500_000_000),
        ] {
            assert_eq!(text.parse(), Ok(Span(nanos)), "{text}");
        }
    }

    #[test]
    fn refuses_to_guess() {
        for text in
            ["", "20", "ms", "-1ms", "1,5ms", "1.2.3s", ".s", "1e3ms", "99999999999999h", "20 MS"]
        {
            assert!(text.parse::<Span>().is_err(), "{text}");
        }
    }

    proptest! {
        #[test]
        fn prints_what_it_reads(nanos: u64) {
            prop_assert_eq!(Span(nanos).to_string().parse(), Ok(Span(nanos)));
        }

        #[test]
        fn any_text_is_read_or_named(text in "[0-9.]{0,45} ?[a-zµ]{0,3}") {
            if let Err(error) = text.parse::<Span>() {
                prop_assert!(error.to_string().contains(&text));
            }
        }
    }
}
