//! CPUs and sets of them.

use std::{fmt, ops, str::FromStr};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error as _};

use crate::ParseError;

/// The most CPUs that a host may have.
pub const MAX_CPUS: usize = 1024;
const WORDS: usize = MAX_CPUS / 64;

/// A logical CPU, as the kernel numbers it.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct CpuId(pub u32);

/// A set of CPUs. In text it is the kernel's list form: `0-3,8`.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct CpuSet([u64; WORDS]);

impl CpuSet {
    /// Every CPU that there could be.
    pub const ALL: Self = Self([!0; WORDS]);

    /// From a bit mask with CPU 0 in the lowest bit of the first word.
    pub const fn from_words(words: [u64; WORDS]) -> Self {
        Self(words)
    }

    /// The bit mask.
    pub const fn words(&self) -> [u64; WORDS] {
        self.0
    }

    /// Whether the CPU is in the set.
    pub fn contains(&self, cpu: CpuId) -> bool {
        self.0.get(cpu.0 as usize / 64).is_some_and(|word| word >> (cpu.0 % 64) & 1 == 1)
    }

    /// Adds a CPU. One past [`MAX_CPUS`] cannot exist, and is left out.
    pub fn insert(&mut self, cpu: CpuId) {
        if let Some(word) = self.0.get_mut(cpu.0 as usize / 64) {
            *word |= 1 << (cpu.0 % 64);
        }
    }

    /// How many CPUs it has.
    pub fn len(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.0 == [0; WORDS]
    }

    /// The CPUs, lowest first.
    pub fn iter(&self) -> impl Iterator<Item = CpuId> + use<> {
        (0u32..).zip(self.0).flat_map(|(index, mut word)| {
            std::iter::from_fn(move || {
                let bit = (word != 0).then(|| word.trailing_zeros())?;
                word &= word - 1;
                Some(CpuId(index * 64 + bit))
            })
        })
    }
}

impl FromIterator<CpuId> for CpuSet {
    fn from_iter<I: IntoIterator<Item = CpuId>>(cpus: I) -> Self {
        let mut set = Self::default();
        cpus.into_iter().for_each(|cpu| set.insert(cpu));
        set
    }
}

impl ops::BitAnd for CpuSet {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(std::array::from_fn(|i| self.0[i] & other.0[i]))
    }
}

impl ops::Sub for CpuSet {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(std::array::from_fn(|i| self.0[i] & !other.0[i]))
    }
}

impl FromStr for CpuSet {
    type Err = ParseError;

    /// Commas or, as in systemd, spaces part the ranges.
    fn from_str(text: &str) -> Result<Self, ParseError> {
        let number = |word: &str| match word.parse::<u32>() {
            Ok(cpu) if (cpu as usize) < MAX_CPUS => Ok(cpu),
            Ok(cpu) => Err(ParseError(format!("CPU {cpu} is past the limit of {MAX_CPUS} CPUs"))),
            Err(_) => {
                Err(ParseError(format!("{text:?} is no list of CPUs; write it as in \"0-3,8\"")))
            }
        };
        let mut set = Self::default();
        for range in
            text.split(|c: char| c == ',' || c.is_whitespace()).filter(|range| !range.is_empty())
        {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let (first, last) = (number(first)?, number(last)?);
            if first > last {
                return Err(ParseError(format!(
                    "the range {range} runs backwards; write {last}-{first}"
                )));
            }
            (first..=last).for_each(|cpu| set.insert(CpuId(cpu)));
        }
        Ok(set)
    }
}

impl fmt::Display for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cpus: Vec<u32> = self.iter().map(|cpu| cpu.0).collect();
        let ranges = cpus.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        f.pad(&ranges.collect::<Vec<_>>().join(","))
    }
}

impl fmt::Debug for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{self}]")
    }
}

impl Serialize for CpuSet {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            return serializer.collect_str(self);
        }
        let used = self.0.iter().rposition(|word| *word != 0).map_or(0, |last| last + 1);
        self.0[..used].serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for CpuSet {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            return crate::parse_text(deserializer, "a list of CPUs in quotes, such as \"0-3,8\"");
        }
        let words = Vec::<u64>::deserialize(deserializer)?;
        let mut set = Self::default();
        set.0
            .get_mut(..words.len())
            .ok_or(D::Error::custom("too many CPUs"))?
            .copy_from_slice(&words);
        Ok(set)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn reads_the_kernels_and_systemds_lists() {
        assert_eq!("8 0-2,3, 1023\n".parse::<CpuSet>().unwrap().to_string(), "0-3,8,1023");
        for text in ["3-1", "1024", "0-", "a", "0..3"] {
            assert!(text.parse::<CpuSet>().is_err(), "{text}");
        }
    }

    proptest! {
        #[test]
        fn prints_what_it_reads(words: [u64; WORDS]) {
            let set = CpuSet(words);
            prop_assert_eq!(set.to_string().parse(), Ok(set));
            prop_assert_eq!(set.iter().count(), set.len());
        }
    }
}
