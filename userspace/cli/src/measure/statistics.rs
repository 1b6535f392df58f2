//! Tells a difference from noise.

use distrs::StudentsT;
use serde::Serialize;

/// Of buckets with their lower bounds, upper bounds and counts. Within one, the values are taken to be even.
pub fn quantile(buckets: &[[f64; 3]], share: f64) -> Option<f64> {
    let mut rest = share * buckets.iter().map(|[.., count]| count).sum::<f64>();
    buckets.iter().filter(|[.., count]| *count > 0.0).find_map(|[lower, upper, count]| {
        rest -= count;
        (rest <= 0.0).then(|| upper + (upper - lower) * rest / count)
    })
}

/// How many standard errors an interval of this confidence reaches to each side.
pub fn reach(confidence: f64, freedom: f64) -> f64 {
    StudentsT::ppf(0.5 + confidence / 2.0, freedom.max(1.0))
}

/// From the first figure of each pair to the second.
#[derive(Debug, Serialize)]
pub struct Difference {
    /// Of each side. They are geometric where every figure is above 0.
    #[serde(skip)]
    pub means: [f64; 2],
    /// This and its interval are in percent of the first mean or, if that is 0, of the second.
    pub change_percent: f64,
    pub interval_percent: [f64; 2],
}

impl Difference {
    /// By Student's t. Ratios are compared where they can be, so that one very slow slice does not hide all else.
    pub fn of(pairs: &[[f64; 2]], confidence: f64) -> Option<Self> {
        let by_ratio = pairs.iter().flatten().all(|it| *it > 0.0);
        let scaled: Vec<[f64; 2]> =
            pairs.iter().map(|pair| if by_ratio { pair.map(f64::ln) } else { *pair }).collect();
        let count = Some(pairs.len() as f64).filter(|count| *count >= 2.0)?;
        let means = [0, 1].map(|side| scaled.iter().map(|pair| pair[side]).sum::<f64>() / count);
        let change = means[1] - means[0];
        let variance =
            scaled.iter().map(|[a, b]| (b - a - change).powi(2)).sum::<f64>() / (count - 1.0);
        let margin = reach(confidence, count - 1.0) * (variance / count).sqrt();
        let base = means.into_iter().find(|it| *it != 0.0).unwrap_or(1.0).abs();
        let percent = |change: f64| 100.0 * if by_ratio { change.exp_m1() } else { change / base };
        Some(Self {
            means: if by_ratio { means.map(f64::exp) } else { means },
            change_percent: percent(change),
            interval_percent: [change - margin, change + margin].map(percent),
        })
    }

    /// Whether the second side is higher, if the whole interval says the same.
    pub fn rises(&self) -> Option<bool> {
        let [low, high] = self.interval_percent;
        (low > 0.0 || high < 0.0).then_some(low > 0.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_halving_is_found_through_drift_and_noise_is_seldom_taken_for_one() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut trial = |factor: f64| {
            let pairs: Vec<[f64; 2]> = (1..=12)
                .map(|load| [1.0, factor].map(|it| it * f64::from(load) * random.f64().exp()))
                .collect();
            Difference::of(&pairs, 0.99).unwrap().rises()
        };
        assert!((0..1000).filter(|_| trial(0.5) == Some(false)).count() > 970);
        assert!((2..=20).contains(&(0..1000).filter(|_| trial(1.0).is_some()).count()));
    }

    #[test]
    fn counts_that_may_be_nought_are_compared_by_their_differences() {
        let it = Difference::of(&[[4.0, 0.0], [6.0, 2.0]], 0.99).unwrap();
        assert_eq!((it.change_percent, it.rises()), (-80.0, Some(false)));
        assert_eq!(Difference::of(&[[0.0; 2]; 5], 0.99).unwrap().rises(), None);
    }
}
