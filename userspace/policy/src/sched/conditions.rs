//! What a class can ask of a task beside its cgroup: its names, its user and its request's port.

use std::{fmt, marker::PhantomData, str::FromStr};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::ParseError;

/// The kernel keeps this many bytes of a name.
const KEPT: usize = 15;
const MAX_TEXT: usize = 256;

/// An item of a [`List`].
pub trait Condition: FromStr<Err = ParseError> + Serialize + de::DeserializeOwned {
    /// What an error says that a list should look like.
    const EXAMPLE: &'static str;
}

/// Any one of these must match. In text it may also be one string, with commas between them.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(transparent)]
pub struct List<T>(pub Vec<T>);

/// Patterns for the names of threads or processes.
pub type Names = List<Name>;
/// Users.
pub type Users = List<User>;

/// A pattern for a name, in which `*` stands for any text and `?` for one character.
///
/// The kernel keeps 15 bytes of a name, so `systemd-journald` also matches what is left of that.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Name(String);

/// A user's name or number.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct User(String);

/// A port, or a range of them such as `8000-8099`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Ports {
    /// The lowest.
    pub first: u16,
    /// The highest.
    pub last: u16,
}

impl Name {
    /// The pattern as far as it can meet a name that the kernel has cut.
    pub(super) fn kept(&self) -> &[u8] {
        let bytes = self.0.as_bytes();
        bytes.get(..KEPT).filter(|head| !head.contains(&b'*')).unwrap_or(bytes)
    }

    /// Whether it matches a name as the kernel has it.
    pub fn matches(&self, name: &str) -> bool {
        wildmatch::WildMatch::new(&String::from_utf8_lossy(self.kept())).matches(name)
    }
}

impl TryFrom<String> for Name {
    type Error = ParseError;

    fn try_from(text: String) -> Result<Self, ParseError> {
        let name = Self(text);
        let wrong = |cause: &str| Err(ParseError(format!("the name {:.64?} {cause}", name.0)));
        if name.0.is_empty() {
            return wrong("is empty; write \"*\" for any");
        }
        if name.0.contains('\0') || name.0.len() > MAX_TEXT {
            return wrong("is no valid name");
        }
        if name.kept().iter().filter(|byte| **byte != b'*').count() > KEPT {
            return wrong(
                "can match nothing, since the kernel keeps only a name's first 15 bytes; end it sooner with *",
            );
        }
        Ok(name)
    }
}

impl User {
    /// Its id, if it is a number.
    pub fn id(&self) -> Option<u32> {
        self.0.parse().ok()
    }
}

impl TryFrom<String> for User {
    type Error = ParseError;

    fn try_from(text: String) -> Result<Self, ParseError> {
        let user = text.trim();
        let is_odd = |c: char| c.is_control() || "*?:".contains(c);
        if user.is_empty()
            || user.len() > MAX_TEXT
            || user.starts_with('-')
            || user.contains(is_odd)
        {
            let advice = "write a name or a number, with no wildcard";
            return Err(ParseError(format!("{text:.64?} is no user; {advice}")));
        }
        Ok(Self(user.to_owned()))
    }
}

macro_rules! texts {
    ($($type:ident $example:literal,)+) => {$(
        impl FromStr for $type {
            type Err = ParseError;

            fn from_str(text: &str) -> Result<Self, ParseError> {
                text.to_owned().try_into()
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }

        impl Condition for $type {
            const EXAMPLE: &str = $example;
        }
    )+};
}

texts! {
    Name "a list of names, such as [\"worker-*\"]",
    User "a list of users, such as [\"www-data\", 1000]",
}

impl Condition for Ports {
    const EXAMPLE: &str = "a list of ports, such as [443, \"8000-8099\"]";
}

impl FromStr for Ports {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        match [first, last].map(|port| port.trim().parse()) {
            [Ok(first @ 1..), Ok(last)] if first <= last => Ok(Self { first, last }),
            _ => Err(ParseError(format!(
                "{text:.64?} is no port; write one from 1 to 65535, or a range as in \"8000-8099\""
            ))),
        }
    }
}

impl fmt::Display for Ports {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.first == self.last {
            true => write!(f, "{}", self.first),
            false => write!(f, "{}-{}", self.first, self.last),
        }
    }
}

impl Serialize for Ports {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match serializer.is_human_readable() {
            true if self.first == self.last => self.first.serialize(serializer),
            true => serializer.collect_str(self),
            false => (self.first, self.last).serialize(serializer),
        }
    }
}

impl<'de> Deserialize<'de> for Ports {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match deserializer.is_human_readable() {
            true => Item::deserialize(deserializer).map(|Item(ports)| ports),
            false => {
                Deserialize::deserialize(deserializer).map(|(first, last)| Self { first, last })
            }
        }
    }
}

impl<T> Default for List<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> List<T> {
    /// Whether it asks for nothing.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl<T: Condition> FromStr for List<T> {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let parts = text.split(',').map(str::trim).filter(|part| !part.is_empty());
        parts.map(str::parse).collect::<Result<_, _>>().map(Self)
    }
}

impl<T: fmt::Display> fmt::Display for List<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0.iter().map(T::to_string).collect::<Vec<_>>().join(", "))
    }
}

/// Reads a `T` from a string or a number.
struct Scalar<T>(&'static str, PhantomData<T>);

impl<T: FromStr<Err = ParseError>> de::Visitor<'_> for Scalar<T> {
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
}

struct Item<T>(T);

impl<'de, T: Condition> Deserialize<'de> for Item<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Scalar(T::EXAMPLE, PhantomData)).map(Self)
    }
}

struct OneOrMany<T>(PhantomData<T>);

impl<'de, T: Condition> de::Visitor<'de> for OneOrMany<T> {
    type Value = List<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(T::EXAMPLE)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<List<T>, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<List<T>, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<List<T>, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, list: A) -> Result<List<T>, A::Error> {
        let items = Vec::deserialize(de::value::SeqAccessDeserializer::new(list))?;
        Ok(List(items.into_iter().map(|Item(item)| item).collect()))
    }
}

impl<'de, T: Condition> Deserialize<'de> for List<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match deserializer.is_human_readable() {
            true => deserializer.deserialize_any(OneOrMany(PhantomData)),
            false => Vec::deserialize(deserializer).map(Self),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Value;

    fn read<T: Condition + fmt::Display>(toml: &str) -> Result<String, String> {
        let list = toml.parse::<Value>().unwrap().try_into::<List<T>>();
        list.map(|list| list.to_string()).map_err(|error| error.message().to_owned())
    }

    #[test]
    fn a_list_is_read_however_it_is_typed() {
        for toml in ["[80, '8000-8099']", "['80', ' 8000 - 8099']", "'80, 8000-8099'"] {
            assert_eq!(read::<Ports>(toml).unwrap(), "80, 8000-8099");
        }
        assert_eq!(read::<Ports>("80").unwrap(), "80");
        assert_eq!(read::<User>("[33, 'www-data']").unwrap(), "33, www-data");
        for toml in ["0", "65536", "'9-8'", "'http'", "[1.5]"] {
            assert!(read::<Ports>(toml).unwrap_err().contains("8000-8099"), "{toml}");
        }
        assert!(read::<User>("'www*'").unwrap_err().contains("no wildcard"));
    }

    #[test]
    fn a_long_name_matches_what_the_kernel_keeps_of_it_or_is_refused() {
        for pattern in ["systemd-journald", "systemd-journald-*", "systemd-j*"] {
            assert!(pattern.parse::<Name>().unwrap().matches("systemd-journal"), "{pattern}");
        }
        assert!(!"systemd".parse::<Name>().unwrap().matches("systemd-journal"));
        assert!(read::<Name>("'pool-*-thread-worker'").unwrap_err().contains("first 15 bytes"));
    }
}
