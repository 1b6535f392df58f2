//! The default: one plan, and no further word from the policy.

use trimtab_policy::sched::{Class, Event, Order, Plan, SLICE_RANGE, Sched};
use trimtab_policy::{Decisions, Policy, Span, Time, params};

params! {
    /// Settings of [`Fair`].
    pub struct Params {
        /// How long a task runs while others wait, and the most credit that sleep earns.
        slice: Span = Span::millis(3) => SLICE_RANGE,
        /// Whether a task that wakes with credit takes the CPU at once.
        preempt: bool = true,
    }
}

params! {
    /// The further settings of [`Paced`].
    #[non_exhaustive]
    pub struct Pace {
        /// Whether work keeps to the fewest CPUs, little ones first, so that the others can sleep.
        pack: bool = false,
        /// The least frequency for a busy CPU, in percent of its highest. It needs schedutil.
        min_speed: u8 = 0 => 0..=100,
        /// The most frequency, likewise.
        max_speed: u8 = 100 => 1..=100,
    }
}

/// Weighted virtual time.
pub struct Fair(Params);

impl Fair {
    fn class(&self) -> Class {
        let mut class = Class::new("fair", Order::VirtualTime, self.0.slice);
        class.preempts_own = self.0.preempt;
        class
    }
}

impl Policy for Fair {
    type Subsystem = Sched;
    type Params = Params;
    const NAME: &str = "fair";
    const PURPOSE: &str = "Shares CPU time by nice value, and favours tasks that sleep.";

    fn new(params: Params, _seed: u64) -> Self {
        Self(params)
    }

    fn event(&mut self, _now: Time, event: &Event, out: &mut Decisions<Sched>) {
        if let Event::Start(_) = event {
            out.plan(Plan::new([self.class()]));
        }
    }
}

/// [`Fair`] with a say in the CPUs' frequency, which is what the name `fair` runs.
pub struct Paced(Fair, Pace);

impl Policy for Paced {
    type Subsystem = Sched;
    type Params = (Params, Pace);
    const NAME: &str = Fair::NAME;
    const PURPOSE: &str = Fair::PURPOSE;

    fn new((params, pace): Self::Params, _seed: u64) -> Self {
        Self(Fair(params), pace)
    }

    fn event(&mut self, _now: Time, event: &Event, out: &mut Decisions<Sched>) {
        if let Event::Start(_) = event {
            let mut class = self.0.class().speed(self.1.min_speed..=self.1.max_speed);
            class.packs = self.1.pack;
            out.plan(Plan::new([class]));
        }
    }
}
