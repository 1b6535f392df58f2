//! What a section of the config is checked with. A mistake is reported with its line, its cause and
//! the nearest valid spelling.

use std::net::SocketAddr;
use std::ops::{Range, RangeInclusive};
use std::path::Path;

use anyhow::anyhow;
use serde::de::{Deserialize, DeserializeOwned, Deserializer, Error as _};
use toml::Spanned;
use toml::de::{DeTable, DeValue, ValueDeserializer};
use trimtab_policy::{Param, Patterns, Value, did_you_mean};

use crate::{Home, Policies};

/// What is wrong, and at which bytes of the file.
pub struct Mistake(pub Range<usize>, pub String);

impl Mistake {
    /// At a value.
    pub fn at<T>(place: &Spanned<T>, cause: impl std::fmt::Display) -> Self {
        Self(place.span(), format!("{cause:#}"))
    }

    /// Of a key that is none of these.
    pub fn unknown_key(place: Range<usize>, key: &str, known: &[&str]) -> Self {
        Self(place, format!("unknown key `{key}`; {}", did_you_mean(key, known)))
    }

    /// As people read it, with the line of the file that it is on.
    pub fn locate(self, path: &Path, file: &[u8]) -> anyhow::Error {
        let number = file.iter().take(self.0.start).filter(|byte| **byte == b'\n').count();
        let line = file.split(|byte| *byte == b'\n').nth(number).unwrap_or_default();
        let line: String = String::from_utf8_lossy(line).trim().chars().take(120).collect();
        anyhow!("{}:{}: {}\n    {line}", path.display(), number + 1, self.1)
    }
}

/// A value that the file may leave out, but not put outside this range.
pub fn within<T: PartialOrd + std::fmt::Display>(
    written: Option<Spanned<T>>,
    range: RangeInclusive<T>,
) -> Result<Option<T>, Mistake> {
    match written {
        Some(value) if !range.contains(value.get_ref()) => {
            let (least, most) = range.into_inner();
            Err(Mistake::at(
                &value,
                format!("{} is out of range; choose from {least} to {most}", value.get_ref()),
            ))
        }
        written => Ok(written.map(Spanned::into_inner)),
    }
}

/// For `deserialize_with`: a number or a truth value that may be left out, or be in quotes.
pub fn number<'de, T: DeserializeOwned, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Spanned<T>>, D::Error> {
    let written = Spanned::<Value>::deserialize(deserializer)?;
    let number =
        Param::parse("", written.get_ref()).map_err(|error| D::Error::custom(error.cause))?;
    Ok(Some(Spanned::new(written.span(), number)))
}

/// Patterns of which none is the root, and that are not none.
pub fn below_the_root(
    written: Spanned<Patterns>,
    whose: &str,
    example: &str,
) -> Result<Patterns, Mistake> {
    let patterns = &written.get_ref().0;
    if patterns.is_empty() || patterns.iter().any(|it| it.is_root()) {
        return Err(Mistake::at(
            &written,
            format!("name the {whose}' cgroups, as in [{example:?}]"),
        ));
    }
    Ok(written.into_inner())
}

/// An IP address with a port.
pub fn address(written: &Spanned<Value>) -> Result<SocketAddr, Mistake> {
    const FORMS: &str = r#""0.0.0.0:8080", "192.0.2.1:8080" or "[::]:8080""#;
    let address = written.get_ref().as_str().and_then(|it| it.trim().parse().ok());
    let address = address.filter(|it: &SocketAddr| it.port() != 0).ok_or_else(|| {
        Mistake::at(written, format!("give an address and a port from 1 to 65535, as in {FORMS}"))
    })?;
    Ok(SocketAddr::new(address.ip().to_canonical(), address.port()))
}

/// A name goes into commands, logs and metrics.
pub fn check_name(name: &Spanned<String>, whose: &str) -> Result<(), Mistake> {
    let text = name.get_ref();
    let is_accent = |c| ('\u{300}'..='\u{36f}').contains(&c);
    match (1..=63).contains(&text.chars().count())
        && text.trim() == text
        && text.chars().all(|c| c.is_alphanumeric() || is_accent(c) || "-_. ".contains(c))
    {
        true => Ok(()),
        false => Err(Mistake::at(
            name,
            format!("{whose}'s name is up to 63 letters, digits, -, _, dots and inner spaces"),
        )),
    }
}

impl From<toml::de::Error> for Mistake {
    fn from(error: toml::de::Error) -> Self {
        // serde's wording is "unknown field `a`, expected one of `b`, `c`".
        let (message, place) = (error.message(), error.span().unwrap_or_default());
        match message.strip_prefix("unknown field `").and_then(|it| it.rsplit_once("`, expected")) {
            Some((key, known)) => Self::unknown_key(
                place,
                key,
                &known.split('`').skip(1).step_by(2).collect::<Vec<_>>(),
            ),
            None if message.contains("map, expected a sequence") => Self(
                place,
                "there can be several of these, so write its heading as [[...]]".to_owned(),
            ),
            None => Self(place, message.replace("missing field", "missing key")),
        }
    }
}

/// A file's keys and values, each with its place.
pub struct Document<'a>(DeTable<'a>);

impl<'a> Document<'a> {
    /// Fails if it is not TOML.
    pub fn parse(text: &'a str) -> Result<Self, Mistake> {
        Ok(Self(DeTable::parse(text)?.into_inner()))
    }

    /// Fails at the first key that is none of these.
    pub fn expect_only(&self, known: &[&str]) -> Result<(), Mistake> {
        let unknown = self.0.keys().filter(|key| !known.contains(&&**key.get_ref()));
        let first = unknown.min_by_key(|key| key.span().start);
        first.map_or(Ok(()), |key| Err(Mistake::unknown_key(key.span(), key.get_ref(), known)))
    }

    /// Gives it an empty section, unless it has one of that name.
    pub fn ensure(&mut self, name: &'a str) {
        let empty = Spanned::new(0..0, DeValue::Table(DeTable::new()));
        self.0.entry(Spanned::new(0..0, name.into())).or_insert(empty);
    }

    /// Takes a value out, if it is there.
    pub fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>, Mistake> {
        let value = self.0.remove(key).map(ValueDeserializer::from);
        Ok(value.map(T::deserialize).transpose()?)
    }

    /// Takes a subsystem's section out, and checks it.
    pub fn section<H: Home>(
        &mut self,
        folder: &Path,
        policies: Policies<H>,
    ) -> Result<Option<H::Config>, Mistake> {
        self.take(H::NAME)?.map(|written| H::check(written, folder, policies)).transpose()
    }
}

/// For a subsystem's tests: its section of a file named `t.toml`, or the message that refuses it.
pub fn sample<H: Home>(text: impl AsRef<str>) -> Result<H::Config, String> {
    let (text, path) = (text.as_ref(), Path::new("t.toml"));
    let section =
        Document::parse(text).and_then(|mut it| it.section::<H>(Path::new(""), H::POLICIES));
    let section = section.map_err(|mistake| mistake.locate(path, text.as_bytes()).to_string())?;
    section.ok_or_else(|| format!("there is no [{}] section", H::NAME))
}
