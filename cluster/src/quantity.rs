//! Kubernetes's quantities, in which `M` is decimal, `Mi` is binary and `m` is a thousandth.

use std::fmt;

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde::{Deserialize, Deserializer};

/// The amount times `scale`, rounded up as Kubernetes rounds.
pub fn parse(text: &str, scale: u64) -> Option<u64> {
    let text = text.strip_prefix('+').unwrap_or(text);
    let (number, suffix) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let position = |names: &[&str]| names.iter().position(|name| *name == suffix);
    let (binary, decimal) = match (
        position(&["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]),
        position(&["n", "u", "m", "", "k", "M", "G", "T", "P", "E"]),
    ) {
        (Some(power), _) => (10 * power, 0),
        (_, Some(power)) => (0, 3 * power as i32 - 9),
        _ => (0, suffix.strip_prefix(['e', 'E'])?.parse::<i8>().ok()?.into()),
    };
    let (amount, exponent) = (
        digits.checked_mul(u128::from(scale) << binary)?,
        decimal - i32::try_from(fraction.len()).ok()?,
    );
    let power = 10u128.checked_pow(exponent.unsigned_abs())?;
    if exponent < 0 { amount.div_ceil(power) } else { amount.checked_mul(power)? }.try_into().ok()
}

/// A field that may be written with or without quotes.
pub fn text_of(written: &IntOrString) -> String {
    match written {
        IntOrString::Int(number) => number.to_string(),
        IntOrString::String(text) => text.clone(),
    }
}

/// Such a field, in which the API server takes numbers that do not fit 32 bits.
pub(crate) fn of_any_size<'de, D: Deserializer<'de>>(
    reader: D,
) -> Result<Option<IntOrString>, D::Error> {
    let value = Option::<serde_json::Value>::deserialize(reader)?;
    Ok(value.map(|it| {
        IntOrString::deserialize(&it).unwrap_or_else(|_| IntOrString::String(it.to_string()))
    }))
}

/// Thousandths of a CPU, and bytes, for people to read.
pub struct Shown(pub crate::api::Resource, pub u64);

impl fmt::Display for Shown {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            crate::api::Resource::Cpu => write!(f, "{}m", self.1),
            crate::api::Resource::Memory => write!(f, "{}Mi", self.1 >> 20),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn reads_what_kubernetes_reads() {
        for (text, bytes) in [
            ("1Gi", 1 << 30),
            ("1G", 1_000_000_000),
            ("1.5Ki", 1536),
            ("129e6", 129_000_000),
            ("1E", 10u64.pow(18)),
            ("400m", 1),
        ] {
            assert_eq!(parse(text, 1), Some(bytes), "{text}");
        }
        assert_eq!(
            ["2", "1500m", ".25", "+1e-3"].map(|text| parse(text, 1000)),
            [2000, 1500, 250, 1].map(Some)
        );
        for text in ["", "Gi", "1GiB", "1K", "-1", "1 Gi", "1.2.3", "99Ei", "1e"] {
            assert_eq!(parse(text, 1), None, "{text}");
        }
    }

    #[test]
    fn a_bare_number_may_be_of_any_size() {
        let spec: crate::api::BudgetSpec =
            serde_json::from_str(r#"{ "cpu": 2, "memory": 4294967296 }"#).unwrap();
        let amounts = [spec.cpu, spec.memory].map(|it| parse(&text_of(&it.unwrap()), 1));
        assert_eq!(amounts, [Some(2), Some(1 << 32)]);
    }

    proptest! {
        #[test]
        fn a_larger_scale_never_gives_less(text in "[+]?[0-9.]{0,45}[a-zA-Z]{0,2}[-0-9]{0,4}") {
            if let Some(thousandths) = parse(&text, 1000) {
                prop_assert_eq!(parse(&text, 1), Some(thousandths.div_ceil(1000)));
            }
        }
    }
}
