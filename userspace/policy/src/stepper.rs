//! Steps a policy against a model of its host, on a virtual clock. The benches share it.

use crate::{Decisions, Instance, Policy, Span, Subsystem, Time};

/// Steps take no time, so a policy that answers every refusal with another mistake would stop the
/// clock. After this many in one moment it waits for [`PAUSE`].
const STEPS_AT_ONCE: u32 = 16;
const PAUSE: Span = Span::millis(1);

/// A mechanism in outline, together with the kernel and the workload beneath it.
pub trait Host<S: Subsystem> {
    /// Does what is due, and says when more is. That must be later than `now`.
    fn tend(&mut self, now: Time, events: &mut Vec<S::Event>) -> Time;

    fn take(&mut self, now: Time, decision: &S::Decision, events: &mut Vec<S::Event>);
}

pub struct Stepper<S: Subsystem> {
    policy: Box<dyn Instance<S>>,
    out: Decisions<S>,
    now: Time,
    /// The next batch. Whatever is here when the first run begins is part of the briefing.
    pub pending: Vec<S::Event>,
    /// In the last run.
    pub heard: Vec<S::Event>,
    pub said: Vec<S::Decision>,
}

impl<S: Subsystem> Stepper<S> {
    pub fn new<P: Policy<Subsystem = S>>(params: P::Params) -> Self {
        let mut out = Decisions::default();
        // A briefing is a step even if it has no events.
        out.wake_at(Time(0));
        let (pending, heard, said) = Default::default();
        Self { policy: Box::new(P::new(params, 0)), out, now: Time(0), pending, heard, said }
    }

    /// What falls due at the very end is done too, and answered.
    pub fn run(&mut self, host: &mut impl Host<S>, span: Span) {
        self.heard.clear();
        self.said.clear();
        let (end, mut steps) = (self.now + span, 0);
        loop {
            let due = host.tend(self.now, &mut self.pending);
            let wake = if self.pending.is_empty() { self.out.wake() } else { Some(self.now) };
            let next = match wake {
                Some(wake) if wake > self.now => wake.min(due),
                Some(_) if steps == STEPS_AT_ONCE => (self.now + PAUSE).min(due),
                Some(_) => {
                    steps += 1;
                    self.step(host);
                    continue;
                }
                None => due,
            };
            if self.now == end {
                return;
            }
            (self.now, steps) = (next.min(end), 0);
        }
    }

    fn step(&mut self, host: &mut impl Host<S>) {
        self.out.clear();
        self.policy.step(self.now, &self.pending, &mut self.out);
        self.heard.append(&mut self.pending);
        for decision in self.out.items() {
            host.take(self.now, decision, &mut self.pending);
            self.said.push(decision.clone());
        }
    }
}

/// The methods of a bench that tell what passed between its `stepper` and its host. The pattern
/// picks the refusal out of an event.
macro_rules! transcript {
    ($refused:pat => $refusal:ident) => {
        /// What the policy heard in the last run.
        pub fn heard(&self) -> &[Event] {
            &self.stepper.heard
        }

        /// What it decided in the last run.
        pub fn said(&self) -> &[Decision] {
            &self.stepper.said
        }

        /// The refusals among what it [heard](Self::heard).
        pub fn refusals(&self) -> Vec<Refusal> {
            let refusal = |event: &Event| match *event {
                $refused => Some($refusal),
                _ => None,
            };
            self.heard().iter().filter_map(refusal).collect()
        }
    };
}
pub(crate) use transcript;

#[cfg(test)]
pub mod tests {
    use std::marker::PhantomData;

    use super::*;
    use crate::CpuId;
    use crate::wake::{Bench, Event, Irq, Wake};

    /// Decides nothing, so that a test can speak in its place.
    pub struct Mute<S>(PhantomData<fn() -> S>);

    impl<S: Subsystem> Policy for Mute<S> {
        type Subsystem = S;
        type Params = ();
        const NAME: &str = "mute";
        const PURPOSE: &str = "";

        fn new((): (), _: u64) -> Self {
            Self(PhantomData)
        }

        fn event(&mut self, _: Time, _: &S::Event, _: &mut Decisions<S>) {}
    }

    impl<S: Subsystem> Stepper<S> {
        /// Returns what the policy hears in answer.
        pub fn say(&mut self, host: &mut impl Host<S>, decision: S::Decision) -> Vec<S::Event> {
            self.run(host, Span::ZERO);
            host.take(self.now, &decision, &mut self.pending);
            self.run(host, Span::ZERO);
            self.heard.clone()
        }
    }

    /// Makes a mistake at each event, or with `ALARM` at each step, which it asks for every 30 ms.
    struct Stubborn<const ALARM: bool>(Time);

    impl<const ALARM: bool> Policy for Stubborn<ALARM> {
        type Subsystem = Wake;
        type Params = ();
        const NAME: &str = "stubborn";
        const PURPOSE: &str = "";

        fn new((): (), _: u64) -> Self {
            Self(Time(0))
        }

        fn event(&mut self, _: Time, _: &Event, _: &mut Decisions<Wake>) {}

        fn decide(&mut self, now: Time, out: &mut Decisions<Wake>) {
            if !ALARM || self.0 == now {
                self.0 = now + Span::millis(30);
                out.steer(Irq(1), CpuId(0));
            }
            out.wake_at(self.0);
        }
    }

    #[test]
    fn a_policy_is_stepped_at_the_very_time_that_it_asks_for() {
        let mut bench = Bench::new::<Stubborn<true>>((), 1);
        bench.run(Span::millis(50));
        assert_eq!(bench.said().len(), 2);
        bench.run(Span::millis(100));
        assert_eq!(bench.said().len(), 4);
    }

    #[test]
    fn a_policy_that_argues_with_every_refusal_does_not_stop_the_clock() {
        let mut bench = Bench::new::<Stubborn<false>>((), 1);
        bench.run(PAUSE * 9);
        assert_eq!(bench.said().len(), 10 * STEPS_AT_ONCE as usize);
    }
}
