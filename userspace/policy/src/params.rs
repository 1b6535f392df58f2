//! A policy's settings: typed fields, read from the config or from `KEY=VALUE` words.

use std::{fmt::Display, ops::RangeInclusive};

use serde::{Serialize, de::DeserializeOwned};
pub use toml::{Table, Value};

/// One setting, as `trimtab policies` shows it.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Param {
    /// Its key.
    pub name: &'static str,
    /// Its value, normalised.
    pub value: Value,
    /// Its doc comment.
    pub help: &'static str,
}

impl Param {
    #[doc(hidden)]
    pub fn new(name: &'static str, value: &impl Serialize, help: &'static str) -> Self {
        // TOML has no null, and no integer past i64.
        let value = Value::try_from(value).unwrap_or_else(|_| Value::String(String::new()));
        Self { name, value, help: help.trim() }
    }

    #[doc(hidden)]
    pub fn bound<T: PartialOrd + Display>(
        key: &str,
        value: &T,
        range: RangeInclusive<T>,
    ) -> Result<(), ParamError> {
        let cause =
            || format!("{value} is out of range; choose from {} to {}", range.start(), range.end());
        if range.contains(value) {
            Ok(())
        } else {
            Err(ParamError { key: key.to_owned(), cause: cause() })
        }
    }

    #[doc(hidden)]
    pub fn parse<T: DeserializeOwned>(key: &str, value: &Value) -> Result<T, ParamError> {
        // A number or a truth value may be in quotes.
        let bare = || value.as_str()?.trim().to_lowercase().parse::<Value>().ok()?.try_into().ok();
        value.clone().try_into().or_else(|error| bare().ok_or(error)).map_err(
            |error: toml::de::Error| ParamError {
                key: key.to_owned(),
                cause: error.message().to_owned(),
            },
        )
    }
}

/// A key that the policy does not have, or a value that does not suit it.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("parameter `{key}`: {cause}")]
#[non_exhaustive]
pub struct ParamError {
    /// The key as it was given.
    pub key: String,
    /// What is wrong, and the way out.
    pub cause: String,
}

/// Implemented by [`params!`](crate::params).
pub trait Params: Default {
    /// Every field.
    fn describe(&self) -> Vec<Param>;

    /// Sets one field. Returns false if there is none of that name.
    fn set(&mut self, key: &str, value: &Value) -> Result<bool, ParamError>;

    /// The defaults, overridden by the table.
    fn from_table(table: &Table) -> Result<Self, ParamError> {
        let mut params = Self::default();
        for (key, value) in table {
            if !params.set(key, value)? {
                let known: Vec<&str> = params.describe().iter().map(|param| param.name).collect();
                let cause = match known.as_slice() {
                    [] => "this policy has no parameters".to_owned(),
                    known => format!("unknown; {}", did_you_mean(key, known)),
                };
                return Err(ParamError { key: key.clone(), cause });
            }
        }
        Ok(params)
    }
}

/// Two sets as one. That adds to a set which cannot gain fields, because programs build it by hand.
impl<A: Params, B: Params> Params for (A, B) {
    fn describe(&self) -> Vec<Param> {
        self.0.describe().into_iter().chain(self.1.describe()).collect()
    }

    fn set(&mut self, key: &str, value: &Value) -> Result<bool, ParamError> {
        Ok(self.0.set(key, value)? || self.1.set(key, value)?)
    }
}

impl Params for () {
    fn describe(&self) -> Vec<Param> {
        Vec::new()
    }

    fn set(&mut self, _: &str, _: &Value) -> Result<bool, ParamError> {
        Ok(false)
    }
}

/// The nearest valid spelling if one is near, or else all of them.
pub fn did_you_mean(word: &str, known: &[&str]) -> String {
    let word: String = word.trim().to_lowercase().chars().take(64).collect();
    let distance = |name: &str| strsim::damerau_levenshtein(&word, name);
    match known.iter().min_by_key(|name| distance(name)) {
        Some(name) if distance(name) <= 1 + name.len() / 3 => format!("did you mean `{name}`?"),
        _ => format!("choose from `{}`", known.join("`, `")),
    }
}

/// Declares a policy's parameters, each with its help, its default and, after `=>`, any bounds.
///
/// ```
/// # use trimtab_policy::{Span, params};
/// params! {
///     /// Settings of my policy.
///     pub struct Params {
///         /// How long a task runs while others wait.
///         slice: Span = Span::millis(3),
///         /// How many tasks to stage.
///         depth: usize = 4 => 0..=15,
///     }
/// }
/// assert_eq!(Params::default().slice, Span::millis(3));
/// ```
#[macro_export]
macro_rules! params {
    (
        $(#[$meta:meta])*
        $vis:vis struct $name:ident {
            $($(#[doc = $help:literal])+ $field:ident: $type:ty = $default:expr $(=> $range:expr)?),+ $(,)?
        }
    ) => {
        $(#[$meta])*
        #[derive(Debug, Clone)]
        $vis struct $name {
            $($(#[doc = $help])+ pub $field: $type,)+
        }

        impl Default for $name {
            fn default() -> Self {
                Self { $($field: $default,)+ }
            }
        }

        impl $crate::Params for $name {
            fn describe(&self) -> Vec<$crate::Param> {
                vec![$($crate::Param::new(stringify!($field), &self.$field, concat!($($help),+)),)+]
            }

            fn set(&mut self, key: &str, value: &$crate::Value) -> Result<bool, $crate::ParamError> {
                match key {
                    $(stringify!($field) => {
                        self.$field = $crate::Param::parse(key, value)?;
                        $($crate::Param::bound(key, &self.$field, $range)?;)?
                    })+
                    _ => return Ok(false),
                }
                Ok(true)
            }
        }
    };
}

#[cfg(test)]
mod tests {
    use super::{Params as _, *};
    use crate::Span;

    params! {
        struct Sample {
            /// First line
            /// and second.
            slice: Span = Span::millis(3),
            /// How deep.
            depth: u32 = 4 => 1..=8,
        }
    }

    fn read(text: &str) -> Result<Sample, String> {
        Sample::from_table(&text.parse().unwrap()).map_err(|error| error.to_string())
    }

    #[test]
    fn a_table_overrides_only_what_it_names() {
        let sample = read("slice = '50 us'").unwrap();
        assert_eq!((sample.slice, sample.depth), (Span::micros(50), 4));
        assert_eq!(sample.describe()[0], Param::new("slice", &"50us", "First line and second."));
    }

    #[test]
    fn mistakes_name_the_key_and_the_way_out() {
        assert_eq!(
            read("slcie = 1").unwrap_err(),
            "parameter `slcie`: unknown; did you mean `slice`?"
        );
        assert!(read("colour = 1").unwrap_err().ends_with("choose from `slice`, `depth`"));
        assert!(read("slice = 30").unwrap_err().contains("with its unit"));
        assert!(read("depth = -1").unwrap_err().starts_with("parameter `depth`"));
        assert!(read("depth = 9").unwrap_err().ends_with("choose from 1 to 8"));
    }
}
