//! Pauses that grow while something keeps failing.

use trimtab_policy::{Span, Time};

/// Doubles with each failure, and starts over after a healthy stretch as long as the longest pause.
#[derive(Debug)]
pub struct Backoff {
    first: Span,
    longest: Span,
    last: Option<(Time, Span)>,
}

impl Backoff {
    /// With no failure so far.
    pub fn new(first: Span, longest: Span) -> Self {
        Self { first, longest, last: None }
    }

    /// Notes a failure, and says how long to pause.
    pub fn next(&mut self, now: Time) -> Span {
        let recent = self.last.filter(|(at, pause)| now - (*at + *pause) < self.longest);
        let pause = recent.map_or(self.first, |(_, pause)| (pause * 2).min(self.longest));
        self.last = Some((now, pause));
        pause
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn doubles_up_to_the_limit_and_forgives() {
        let mut backoff = Backoff::new(Span(1), Span(5));
        assert_eq!([0, 1, 3, 7, 12, 30].map(|at| backoff.next(Time(at)).0), [1, 2, 4, 5, 5, 1]);
    }
}
