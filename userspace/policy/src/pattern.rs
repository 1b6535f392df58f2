//! Patterns that name cgroups.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use wildmatch::WildMatch;

use crate::ParseError;

/// A path from the cgroup root, in which `*` and `?` stand for parts of one name.
///
/// It covers the cgroups that it matches and all below them. A backslash is an ordinary character,
/// since systemd's names have them.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Pattern(String);

impl Pattern {
    /// One piece for each level, from the root down.
    pub fn levels(&self) -> impl Iterator<Item = &str> {
        self.0.split('/').filter(|level| !level.is_empty())
    }

    /// Whether it is `/`, and so covers everything.
    pub fn is_root(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether a cgroup's name matches one of [`Self::levels`].
    pub fn level_matches(level: &str, name: &str) -> bool {
        if level.contains(['*', '?']) { WildMatch::new(level).matches(name) } else { level == name }
    }

    /// If the pattern covers the path, the depth of the cgroup that it matches.
    pub fn covers(&self, path: &str) -> Option<usize> {
        let mut names = path.split('/').filter(|name| !name.is_empty());
        self.levels().try_fold(0, |depth, level| {
            Self::level_matches(level, names.next()?).then_some(depth + 1)
        })
    }

    /// Whether it may match a cgroup below the one at this path.
    pub fn reaches_below(&self, path: &str) -> bool {
        let mut levels = self.levels();
        let mut names = path.split('/').filter(|name| !name.is_empty());
        names.all(|name| levels.next().is_some_and(|level| Self::level_matches(level, name)))
            && levels.next().is_some()
    }
}

impl FromStr for Pattern {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let wrong = |cause: &str| Err(ParseError(format!("the cgroup {text:?} {cause}")));
        let path = text.trim();
        if path.is_empty() {
            return wrong("is empty; write \"/\" for the root");
        }
        let path = path.strip_prefix("0::").unwrap_or(path);
        let path = path
            .strip_prefix("/sys/fs/cgroup")
            .filter(|rest| rest.is_empty() || rest.starts_with('/'))
            .unwrap_or(path);
        let levels: Vec<&str> =
            path.split('/').filter(|level| !matches!(*level, "" | ".")).collect();
        if levels.contains(&"..") {
            return wrong("has \"..\"; write the path from the cgroup root");
        }
        if path.contains("**") {
            return wrong("has \"**\"; a pattern already covers everything below what it matches");
        }
        if path.contains(['\0', '\n']) || path.len() > 4096 {
            return wrong("is no valid path");
        }
        Ok(Self(levels.join("/")))
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Slashes keep what reading would otherwise take off the ends.
        match self.0.as_str() {
            "" => f.pad("/"),
            path if path.trim() != path || path.starts_with("0::") => f.pad(&format!("./{path}/")),
            path => f.pad(path),
        }
    }
}

impl fmt::Debug for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_string().fmt(f)
    }
}

impl Serialize for Pattern {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Pattern {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        crate::parse_text(deserializer, "a cgroup's path, such as \"web.slice\"")
    }
}

/// A list of patterns. In text it may also be one string, with commas between them.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
#[serde(transparent)]
pub struct Patterns(pub Vec<Pattern>);

impl Patterns {
    /// The pattern that covers the path most closely, with its depth.
    pub fn closest(&self, path: &str) -> Option<(usize, &Pattern)> {
        self.0
            .iter()
            .filter_map(|pattern| Some((pattern.covers(path)?, pattern)))
            .max_by_key(|(depth, _)| *depth)
    }

    /// Of several lists, the index of the one that covers the path most closely. The first wins a tie.
    pub fn best_of<'a>(
        lists: impl IntoIterator<Item = &'a Self>,
        path: &str,
    ) -> Option<(usize, &'a Pattern)> {
        let covering = lists
            .into_iter()
            .enumerate()
            .filter_map(|(index, list)| Some((index, list.closest(path)?)));
        covering
            .min_by_key(|(_, (depth, _))| usize::MAX - depth)
            .map(|(index, (_, pattern))| (index, pattern))
    }
}

impl FromStr for Patterns {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        text.split(',')
            .filter(|part| !part.trim().is_empty())
            .map(str::parse)
            .collect::<Result<_, _>>()
            .map(Self)
    }
}

impl<'de> Deserialize<'de> for Patterns {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct OneOrMany;

        impl<'de> de::Visitor<'de> for OneOrMany {
            type Value = Patterns;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a list of cgroups, such as [\"web.slice\"]")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Patterns, E> {
                text.parse().map_err(E::custom)
            }

            fn visit_seq<A: de::SeqAccess<'de>>(self, list: A) -> Result<Patterns, A::Error> {
                Vec::deserialize(de::value::SeqAccessDeserializer::new(list)).map(Patterns)
            }
        }

        if deserializer.is_human_readable() {
            deserializer.deserialize_any(OneOrMany)
        } else {
            deserializer.deserialize_seq(OneOrMany)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pattern(text: &str) -> Pattern {
        text.parse().unwrap()
    }

    #[test]
    fn every_way_to_write_a_path_is_the_same_pattern() {
        for text in [
            "/web.slice/a",
            "web.slice//a/",
            "/sys/fs/cgroup/web.slice/a",
            "0::/web.slice/a",
            "./web.slice/a",
        ] {
            assert_eq!(pattern(text), pattern("web.slice/a"), "{text}");
        }
        for text in ["", "../a", "a/**"] {
            assert!(text.parse::<Pattern>().is_err(), "{text}");
        }
    }

    #[test]
    fn covers_what_it_matches_and_all_below() {
        let shop = pattern("shop.slice/*.scope");
        assert_eq!(shop.covers("shop.slice/a b.scope/inner"), Some(2));
        assert_eq!(shop.covers("shop.slice"), None);
        assert_eq!(shop.covers("shop.slice/x/a.scope"), None);
        assert_eq!(pattern(r"a\x2db").covers(r"a\x2db"), Some(1));
        assert_eq!(pattern("/").covers("any"), Some(0));
    }

    #[test]
    fn the_closest_list_wins_and_then_the_first() {
        let lists: Vec<Patterns> =
            ["a", "a/*", "a/b"].iter().map(|text| text.parse().unwrap()).collect();
        let best = |path| Patterns::best_of(&lists, path).map(|(index, _)| index);
        assert_eq!([best("a"), best("a/b"), best("z")], [Some(0), Some(1), None]);
    }
}
