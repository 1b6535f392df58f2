//! A set of NUMA nodes.

use std::{fmt, ops};

use serde::{Deserialize, Serialize};

use crate::{CpuId, CpuSet};

/// Nodes are numbered below this.
pub const MAX_NODES: u32 = 64;

/// A bit for each.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Nodes(pub u64);

impl Nodes {
    /// It is empty for a number that is too high.
    pub fn one(node: u32) -> Self {
        Self(1u64.checked_shl(node).unwrap_or(0))
    }

    /// Whether it has that one.
    pub fn contains(self, node: u32) -> bool {
        !(self & Self::one(node)).is_empty()
    }

    /// How many it has.
    pub fn len(self) -> usize {
        self.0.count_ones() as usize
    }

    /// Whether it has none.
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// In order.
    pub fn iter(self) -> impl Iterator<Item = u32> {
        let rests = std::iter::successors(Some(self.0), |bits| Some(bits & bits.wrapping_sub(1)));
        rests.take_while(|bits| *bits != 0).map(u64::trailing_zeros)
    }
}

impl FromIterator<u32> for Nodes {
    fn from_iter<I: IntoIterator<Item = u32>>(nodes: I) -> Self {
        nodes.into_iter().map(Self::one).fold(Self(0), ops::BitOr::bitor)
    }
}

impl ops::BitOr for Nodes {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl ops::BitAnd for Nodes {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl ops::Sub for Nodes {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

/// As the kernel spells a list, which is the same for CPUs.
impl fmt::Display for Nodes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.iter().map(CpuId).collect::<CpuSet>().fmt(f)
    }
}
