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
    /// Each claimant that is still short in this round, by how much, and its weight.
    short: Vec<(usize, u64, u64)>,
}

impl Split {
    /// With nothing given yet.
    pub fn new(budget: u64, claimants: usize) -> Self {
        Self { left: budget, given: vec![0; claimants], short: Vec::new() }
    }

    /// One round: brings each claimant up towards its target. None loses what it has.
    pub fn raise_to(&mut self, targets: impl IntoIterator<Item = u64>) -> &mut Self {
        self.raise_by_weight(targets.into_iter().map(|target| (target, 1)))
    }

    /// The same, but each gains in proportion to a weight, which follows its target. Zero counts as one.
    pub fn raise_by_weight(&mut self, claims: impl IntoIterator<Item = (u64, u64)>) -> &mut Self {
        let each = self.given.iter().zip(claims).enumerate();
        let gaps =
            each.map(|(at, (given, (to, weight)))| (at, to.saturating_sub(*given), weight.max(1)));
        self.short.clear();
        self.short.extend(gaps.filter(|(_, gap, _)| *gap > 0));
        let fits = self.short.iter().map(|it| u128::from(it.1)).sum::<u128>() <= self.left.into();
        let times = |a: u64, b: u64| u128::from(a) * u128::from(b);
        if !fits {
            self.short.sort_unstable_by(|a, b| (times(a.1, b.2), a.0).cmp(&(times(b.1, a.2), b.0)));
        }
        let mut weights: u128 = self.short.iter().map(|it| u128::from(it.2)).sum();
        for (index, gap, weight) in &self.short {
            let gain =
                if fits { *gap } else { ((times(self.left, *weight) / weights) as u64).min(*gap) };
            self.given[*index] += gain;
            self.left -= gain;
            weights -= u128::from(*weight);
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

    #[test]
    fn weights_decide_among_those_that_want_more() {
        let mut split = Split::new(100, 3);
        assert_eq!(split.raise_by_weight([(99, 300), (99, 100), (20, 900)]).given(), [60, 20, 20]);
    }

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
