//! Numbers with units, as load generators print them.

use anyhow::{Result, anyhow, ensure};

#[derive(Debug, Clone, Copy, PartialEq)]
enum Kind {
    Count,
    Time,
    Bytes,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Unit {
    /// Empty for a bare number.
    pub name: String,
    kind: Kind,
    /// In nanoseconds, bytes or ones.
    size: f64,
}

impl Unit {
    fn bare() -> Self {
        Self { name: String::new(), kind: Kind::Count, size: 1.0 }
    }

    /// `None` if the word is no unit. Any "/s" is kept in the name, and changes nothing else.
    pub fn named(name: &str) -> Option<Self> {
        let word = name.split('/').next()?;
        let multiple = |prefix: &str, base: f64| match prefix {
            "" => Some(1.0),
            "k" => Some(base),
            _ => Some(
                base.powi(["K", "M", "G", "T"].iter().position(|it| *it == prefix)? as i32 + 1),
            ),
        };
        let (kind, size) = match word {
            "" => return None,
            "ns" | "nsec" | "nsecs" | "nanoseconds" => (Kind::Time, 1.0),
            "us" | "µs" | "μs" | "usec" | "usecs" | "microseconds" => (Kind::Time, 1e3),
            "ms" | "msec" | "msecs" | "milliseconds" => (Kind::Time, 1e6),
            "s" | "sec" | "secs" | "seconds" => (Kind::Time, 1e9),
            "m" | "min" | "minutes" => (Kind::Time, 60e9),
            "h" | "hours" => (Kind::Time, 3600e9),
            _ => match (word.strip_suffix("iB"), word.strip_suffix('B')) {
                (Some(prefix), _) => (Kind::Bytes, multiple(prefix, 1024.0)?),
                (_, Some(prefix)) => (Kind::Bytes, multiple(prefix, 1000.0)?),
                _ => (Kind::Count, multiple(word, 1000.0)?),
            },
        };
        Some(Self { name: name.to_owned(), kind, size })
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Quantity {
    pub number: f64,
    pub unit: Option<Unit>,
}

impl Quantity {
    /// The one at the start of a text, or `None`. A comma could be a decimal or a thousands mark.
    pub fn leading(text: &str) -> Option<Result<Self>> {
        let length =
            text.find(|c: char| !c.is_ascii_digit() && !".,-+eE".contains(c)).unwrap_or(text.len());
        let digits = text[..length].trim_end_matches(|c: char| !c.is_ascii_digit());
        if !digits.starts_with(|c: char| c.is_ascii_digit() || ".-+".contains(c)) {
            return None;
        }
        let rest = &text[digits.len()..];
        let rest = rest.strip_prefix(' ').unwrap_or(rest);
        let (word, after) = rest
            .split_at(rest.find(|c: char| !c.is_alphabetic() && c != '/').unwrap_or(rest.len()));
        // In "5 min=1", that word is the next figure's label.
        let unit = Unit::named(word).filter(|_| !after.starts_with(['=', ':']));
        let number = digits.parse().ok().filter(|it: &f64| it.is_finite());
        Some(
            number
                .map(|number| Self { number, unit })
                .ok_or_else(|| anyhow!("{digits:?} is no plain number")),
        )
    }
}

/// Puts each reading of one metric into the unit of the first.
#[derive(Default)]
pub struct Scale(Option<Unit>);

impl Scale {
    pub fn convert(&mut self, Quantity { number, unit }: Quantity) -> Result<f64> {
        let unit = unit.unwrap_or_else(Unit::bare);
        let first = self.0.get_or_insert_with(|| {
            if unit.kind == Kind::Count { Unit::bare() } else { unit.clone() }
        });
        let name = |unit: &Unit| {
            if unit.name.is_empty() { "no unit".to_owned() } else { unit.name.clone() }
        };
        ensure!(
            first.kind == unit.kind || number == 0.0,
            "it has {} now, and had {} at first",
            name(&unit),
            name(first)
        );
        Ok(number * (unit.size / first.size))
    }

    pub fn unit(&self) -> &str {
        self.0.as_ref().map_or("", |unit| &unit.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn series<const N: usize>(texts: [&str; N]) -> [Result<f64, String>; N] {
        let mut scale = Scale::default();
        texts.map(|text| {
            Quantity::leading(text)
                .unwrap()
                .and_then(|it| scale.convert(it))
                .map_err(|it| it.to_string())
        })
    }

    #[test]
    fn readings_take_the_unit_of_the_first() {
        assert_eq!(
            series(["2.10ms", "900.00us", "1.5 s.", "0"]),
            [Ok(2.1), Ok(0.9), Ok(1500.0), Ok(0.0)]
        );
        assert_eq!(
            series(["12.5k, BW", "980 requests", "2.5e1,", "5 min=1"]),
            [Ok(12500.0), Ok(980.0), Ok(25.0), Ok(5.0)]
        );
        assert_eq!(series(["1MiB/s", "512KiB/s"]), [Ok(1.0), Ok(0.5)]);
    }

    #[test]
    fn what_could_mean_two_things_is_refused() {
        let [_, other, comma] = series(["1ms", "2", "1,234ms"]);
        assert_eq!(other.unwrap_err(), "it has no unit now, and had ms at first");
        assert!(comma.unwrap_err().contains("1,234"));
    }
}
