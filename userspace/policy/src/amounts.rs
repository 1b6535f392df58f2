//! Amounts of memory, CPU and bandwidth, spelled as systemd, Kubernetes and tc spell them.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::{ParseError, Span};

/// An amount of memory. In text it has a unit: `2GiB`, `2Gi`, `2G` and `2048 MiB` are the same.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Bytes(pub u64);

/// A rate of CPU time, in millionths of a CPU. In text, `1.5`, `1500m` and `150%` are the same.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Cpus(pub u64);

/// Bytes a second. In text, `800Mbit`, `800Mbps`, `100MB` and `100 MB/s` are the same.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Rate(pub u64);

impl Bytes {
    /// So many kibibytes.
    pub const fn kib(count: u64) -> Self {
        Self(count.saturating_mul(1 << 10))
    }

    /// So many mebibytes.
    pub const fn mib(count: u64) -> Self {
        Self(count.saturating_mul(1 << 20))
    }
}

impl Cpus {
    /// One whole CPU.
    pub const ONE: Self = Self(1_000_000);

    /// So many thousandths of a CPU.
    pub const fn millis(count: u64) -> Self {
        Self(count.saturating_mul(1_000))
    }

    /// The rate at which `used` is had in `window`.
    pub fn of(used: Span, window: Span) -> Self {
        Self(used.0.saturating_mul(Self::ONE.0) / window.0.max(1))
    }

    /// The CPU time that it comes to in a window.
    pub fn over(self, window: Span) -> Span {
        Span((u128::from(self.0) * u128::from(window.0) / u128::from(Self::ONE.0)) as u64)
    }
}

/// A decimal number times the scale of its unit. `advice` follows "is no".
pub(crate) fn scaled(
    text: &str,
    scale_of: impl Fn(&str) -> Option<u64>,
    advice: &str,
) -> Result<u64, ParseError> {
    let wrong = |cause: &str| ParseError(format!("{text:?} {cause}"));
    let trimmed = text.trim();
    let digits = trimmed.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(trimmed.len());
    let (number, unit) = trimmed.split_at(digits);
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let (Some(scale), false) = (scale_of(unit.trim()), number.is_empty()) else {
        return Err(wrong(&format!("is no {advice}")));
    };
    if fraction.len() > 18 {
        return Err(wrong("has too many digits"));
    }
    let digits: u128 =
        format!("{whole}{fraction}").parse().map_err(|_| wrong("has no valid number"))?;
    let amount = digits.saturating_mul(scale.into()) / 10u128.pow(fraction.len() as u32);
    amount.try_into().map_err(|_| wrong("is too large"))
}

const PREFIXES: [&str; 5] = ["K", "M", "G", "T", "P"];

impl FromStr for Bytes {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let scale_of = |unit: &str| {
            let upper = unit.to_ascii_uppercase();
            let (power, prefix) = (1..).zip(PREFIXES).find(|(_, name)| upper.starts_with(name))?;
            match &upper[prefix.len()..] {
                "" | "I" | "IB" => Some(1 << (10 * power)),
                "B" => Some(1000u64.pow(power)),
                _ => None,
            }
        };
        let advice = "amount of memory; write a number and B, KiB, MiB, GiB or TiB, as in \"2GiB\"";
        scaled(text, |unit| if unit == "B" { Some(1) } else { scale_of(unit) }, advice).map(Self)
    }
}

impl FromStr for Rate {
    type Err = ParseError;

    /// A bare `G`, or `Gb`, could be bits or bytes, and is refused.
    fn from_str(text: &str) -> Result<Self, ParseError> {
        let bits_in = |unit: &str| {
            let unit = unit.strip_suffix("/s").unwrap_or(unit);
            let suffixes = [("bit", 1), ("bps", 1), ("B", 8)];
            let (prefix, bits) = suffixes
                .iter()
                .find_map(|(suffix, bits)| Some((unit.strip_suffix(suffix)?, bits)))?;
            let (letter, base) =
                prefix.strip_suffix('i').map_or((prefix, 1000u64), |it| (it, 1024));
            let power = (1..).zip(PREFIXES).find(|(_, name)| name.eq_ignore_ascii_case(letter));
            Some(bits * if prefix.is_empty() { 1 } else { base.pow(power?.0) })
        };
        let advice = "rate; write it in bits or bytes a second, as in \"10Gbit\" or \"100MiB\"";
        scaled(text, bits_in, advice).map(|bits| Self(bits / 8))
    }
}

/// In bits where that is a round number, and otherwise in bytes.
impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bits = u128::from(self.0) * 8;
        let round =
            (1..=4).rev().find(|power| bits > 0 && bits.is_multiple_of(1000u128.pow(*power)));
        match round.filter(|_| !self.0.is_multiple_of(1 << 20)) {
            Some(power) => {
                write!(f, "{}{}bit", bits / 1000u128.pow(power), PREFIXES[power as usize - 1])
            }
            None => write!(f, "{}", Bytes(self.0)),
        }
    }
}

impl FromStr for Cpus {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let scale_of = |unit: &str| match unit {
            "" => Some(1_000_000),
            "%" => Some(10_000),
            "m" => Some(1_000),
            _ => None,
        };
        scaled(text, scale_of, "amount of CPU; write it as 1.5, \"1500m\" or \"150%\"").map(Self)
    }
}

/// Exact, so that it reads back the same. With a precision, as in `{:.1}`, it is rounded instead.
impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fits = |power: &u32| {
            self.0 >> (10 * power) > 0
                && (f.precision().is_some() || self.0.trailing_zeros() >= 10 * power)
        };
        let Some(power) = (1..=5).rev().find(fits) else { return write!(f, "{}B", self.0) };
        let prefix = PREFIXES[power as usize - 1];
        match f.precision() {
            Some(digits) => {
                write!(f, "{:.digits$}{prefix}iB", self.0 as f64 / (1u64 << (10 * power)) as f64)
            }
            None => write!(f, "{}{prefix}iB", self.0 >> (10 * power)),
        }
    }
}

impl fmt::Display for Cpus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f64::from(*self).fmt(f)
    }
}

impl From<Cpus> for f64 {
    fn from(cpus: Cpus) -> Self {
        cpus.0 as f64 / Cpus::ONE.0 as f64
    }
}

/// Takes a number as it takes the same digits in quotes.
struct Spelled<T>(&'static str, std::marker::PhantomData<T>);

impl<T: FromStr<Err = ParseError>> de::Visitor<'_> for Spelled<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }
}

macro_rules! amount {
    ($type:ident, $expecting:literal, $spell:expr) => {
        impl fmt::Debug for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{self}")
            }
        }

        impl Serialize for $type {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                if serializer.is_human_readable() {
                    $spell(*self).serialize(serializer)
                } else {
                    self.0.serialize(serializer)
                }
            }
        }

        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                if deserializer.is_human_readable() {
                    deserializer.deserialize_any(Spelled($expecting, std::marker::PhantomData))
                } else {
                    u64::deserialize(deserializer).map(Self)
                }
            }
        }

        saturating! {
            $type Add::add $type = $type by saturating_add;
            $type Sub::sub $type = $type by saturating_sub;
        }

        impl std::ops::Mul<f64> for $type {
            type Output = Self;

            fn mul(self, factor: f64) -> Self {
                Self((self.0 as f64 * factor) as u64)
            }
        }

        impl std::iter::Sum for $type {
            fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
                amounts.fold(Self(0), std::ops::Add::add)
            }
        }
    };
}

amount!(Bytes, "an amount of memory with its unit, such as \"2GiB\"", |bytes: Bytes| bytes
    .to_string());
amount!(Rate, "a rate with its unit, such as \"10Gbit\"", |rate: Rate| rate.to_string());
amount!(Cpus, "an amount of CPU, such as 1.5 or \"1500m\"", f64::from);

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn reads_the_units_of_systemd_kubernetes_and_docker() {
        for text in ["2GiB", "2Gi", "2G", "2g", "2048 MiB", "2048m", "2147483648B"] {
            assert_eq!(text.parse(), Ok(Bytes(2 << 30)), "{text}");
        }
        assert_eq!("1.5GB".parse(), Ok(Bytes(1_500_000_000)));
        for text in ["1.5", "1500m", "150%", " 150 % "] {
            assert_eq!(text.parse(), Ok(Cpus(1_500_000)), "{text}");
        }
        for text in ["", "2", "-1G", "2Gbit", "2,5G", "99999P", "max"] {
            assert!(text.parse::<Bytes>().is_err(), "{text}");
        }
        for text in ["", "1,5", "2M", "-1", "NaN", "2 cores"] {
            assert!(text.parse::<Cpus>().is_err(), "{text}");
        }
        assert_eq!(format!("{:.1} {}", Bytes::mib(1536), Bytes::mib(1536)), "1.5GiB 1536MiB");
    }

    #[test]
    fn a_rate_says_whether_it_is_bits_or_bytes() {
        for text in
            ["800Mbit", "800mbit", "0.8 Gbit/s", "800Mbps", "100MB", "100 MB/s", "100000000B"]
        {
            assert_eq!(text.parse(), Ok(Rate(100_000_000)), "{text}");
        }
        assert_eq!("2MiB/s".parse(), Ok(Rate(2 << 20)));
        for text in ["", "10", "10G", "10Gb", "10iB", "-1Mbit", "1,5Gbit"] {
            assert!(text.parse::<Rate>().is_err(), "{text}");
        }
        assert_eq!(format!("{} {}", Rate(1_250_000_000), Rate(2 << 20)), "10Gbit 2MiB");
    }

    proptest! {
        #[test]
        fn prints_what_it_reads(number: u64, shift in 0..64u32) {
            let (bytes, cpus) = (Bytes(number << shift), Cpus(number >> 20));
            prop_assert_eq!(bytes.to_string().parse(), Ok(bytes));
            prop_assert_eq!(cpus.to_string().parse(), Ok(cpus));
            let rate = Rate(bytes.0 >> 3);
            prop_assert_eq!(rate.to_string().parse(), Ok(rate));
        }

        #[test]
        fn any_text_is_read_or_refused(text in "[0-9.]{0,45} ?\\PC{0,3}") {
            for error in [text.parse::<Bytes>().err(), text.parse::<Cpus>().err()].iter().flatten() {
                let quoted = format!("{text:?}");
                prop_assert!(error.to_string().starts_with(&quoted));
            }
        }
    }
}
