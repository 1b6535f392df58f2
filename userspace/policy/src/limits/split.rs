//! Dividing a budget fairly, the most pressing claims first.

/// Hands a budget out in rounds. Within a round it is max-min fair: every claimant gains the same,
/// and what a modest one does not want goes to the others.
///
/// ```
/// # use trimtab_policy::limits::Split;
/// let mut split = Split::new(100, 3);
/// split.raise_to([10, 0, 0]).raise_to([500, 500, 20]);
/// assert_eq!(split.given(), [45, 35, 20]);
/// ```
#[derive(Debug, Clone)]
pub struct Split {
    left: u64,
    given: Vec<u64>,
    /// Each claimant that is still short in this round, and by how much.
    short: Vec<(usize, u64)>,
}

impl Split {
    /// With nothing given yet.
    pub fn new(budget: u64, claimants: usize) -> Self {
        Self { left: budget, given: vec![0; claimants], short: Vec::new() }
    }

    /// One round: brings each claimant up towards its target. None loses what it has.
    pub fn raise_to(&mut self, targets: impl IntoIterator<Item = u64>) -> &mut Self {
        let gaps = self.given.iter().zip(targets).map(|(given, to)| to.saturating_sub(*given));
        self.short.clear();
        self.short.extend(gaps.enumerate().filter(|(_, gap)| *gap > 0));
        if self.short.iter().fold(0u64, |sum, (_, gap)| sum.saturating_add(*gap)) > self.left {
            self.short.sort_unstable_by_key(|(index, gap)| (*gap, *index));
            for (served, (index, gap)) in self.short.iter().enumerate() {
                let gain = (self.left / (self.short.len() - served) as u64).min(*gap);
                self.given[*index] += gain;
                self.left -= gain;
            }
        } else {
            for (index, gap) in &self.short {
                let gain = self.left.min(*gap);
                self.given[*index] += gain;
                self.left -= gain;
            }
        }
        self
    }

    /// What each has so far.
    pub fn given(&self) -> &[u64] {
        &self.given
    }

    /// What nobody has.
    pub fn left(&self) -> u64 {
        self.left
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_round_is_max_min_fair(budget in 0..1000u64, wants in prop::collection::vec(0..400u64, 0..9)) {
            let mut split = Split::new(budget, wants.len());
            let given = split.raise_to(wants.iter().copied()).given().to_vec();
            prop_assert_eq!(given.iter().sum::<u64>(), budget.min(wants.iter().sum()));
            let most = given.iter().copied().max().unwrap_or(0);
            for (given, want) in given.iter().zip(&wants) {
                prop_assert!(given == want || (given < want && given + 1 >= most));
            }
        }
    }
}
