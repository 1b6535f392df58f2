//! Microsecond preemption, after Shinjuku, for applications that say nothing about their requests.
//!
//! The CPU time that a thread has had since it woke, or took a request from a socket, stands for the
//! length of its request. Plain round robin with so short a slice would spend a busy CPU on switching
//! between long requests, so those take long turns among themselves and yield within a slice to any
//! that is younger.

use trimtab_policy::sched::{Class, Event, Order, Plan, SLICE_RANGE, Sched};
use trimtab_policy::{Decisions, Policy, Span, Time, params};

params! {
    /// Settings of [`Shinjuku`].
    pub struct Params {
        /// The longest that a new request waits behind any one other.
        slice: Span = Span::micros(30) => SLICE_RANGE,
    }
}

params! {
    /// The further settings of [`Serving`].
    #[non_exhaustive]
    pub struct Sockets {
        /// Whether a thread that takes a request from a socket starts afresh, though it has not slept.
        requests: bool = true,
    }
}

/// Least attained service.
pub struct Shinjuku(Params);

impl Shinjuku {
    fn plan(&self) -> Plan {
        Plan::new([Class::new("requests", Order::LeastService, self.0.slice).preemptive()])
    }
}

impl Policy for Shinjuku {
    type Subsystem = Sched;
    type Params = Params;
    const NAME: &str = "shinjuku";
    const PURPOSE: &str =
        "Preempts within microseconds, so that short requests never wait behind long ones.";

    fn new(params: Params, _seed: u64) -> Self {
        Self(params)
    }

    fn event(&mut self, _now: Time, event: &Event, out: &mut Decisions<Sched>) {
        if let Event::Start(_) = event {
            out.plan(self.plan());
        }
    }
}

/// [`Shinjuku`] with a say over sockets, which is what the name `shinjuku` runs.
pub struct Serving(Shinjuku, Sockets);

impl Policy for Serving {
    type Subsystem = Sched;
    type Params = (Params, Sockets);
    const NAME: &str = Shinjuku::NAME;
    const PURPOSE: &str = Shinjuku::PURPOSE;

    fn new((params, sockets): Self::Params, _seed: u64) -> Self {
        Self(Shinjuku(params), sockets)
    }

    fn event(&mut self, _now: Time, event: &Event, out: &mut Decisions<Sched>) {
        if let Event::Start(_) = event {
            let mut plan = self.0.plan();
            plan.ignores_requests = !self.1.requests;
            out.plan(plan);
        }
    }
}
