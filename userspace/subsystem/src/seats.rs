//! A running mechanism as its supervisor sees it: seats, each of which one policy has at a time.

use std::os::fd::BorrowedFd;

use anyhow::Result;
use trimtab_link::Link;
use trimtab_machinery::station::{Mechanism, Port, Standing, Station};
use trimtab_policy::{Subsystem, Time};

use crate::trial::Tried;

/// See the module. A [`Station`] has one seat, and the scheduler one for each enclave.
pub trait Seats<S: Subsystem> {
    /// The engine's end of its link to a seat.
    type Link: Link<S> + Send + 'static;
    /// The most that it can have. Each takes a channel of the link to an agent.
    const MOST: usize = 1;
    /// Whether its steps must never wait behind others' on that link.
    const URGENT: bool = false;
    /// The name of its engines' threads.
    const THREAD: &str = "trimtab-engine";

    /// A number that changes whenever the seats are emptied, or else why there are none for now.
    fn seating(&self) -> Result<u64, &'static str> {
        Ok(0)
    }

    /// Closes the link of the policy that has a seat, and opens one for this. `None` if it is only
    /// to be noted, and not run.
    fn open(
        &mut self,
        seat: usize,
        tried: &Tried<S>,
        recording: bool,
    ) -> Result<Option<Self::Link>>;

    /// Waits until that policy has answered its briefing, or has failed to.
    fn await_start(&self, seat: usize) -> Result<()>;

    /// How it is doing.
    fn standing(&self, seat: usize) -> Standing;

    /// How often the kernel has thrown the mechanism out.
    fn ejections(&self) -> u64 {
        0
    }

    /// Whether it hangs, so that its process should be killed if it has one.
    fn gives_up_on(&self, seat: usize) -> bool {
        self.standing(seat).hung
    }

    /// Whether the host has changed under it, so that a reload must start it anew.
    fn is_outdated(&self, _seat: usize) -> bool {
        false
    }

    /// Whether no policy can hear of anything before the next swap or reload, and so none can hang.
    fn is_dormant(&self) -> bool {
        false
    }

    /// What to do when a recording of a seat ends, or why there can be none.
    fn after_recording(&self, _seat: usize) -> Result<Box<dyn FnOnce() + Send>> {
        Ok(Box::new(|| {}))
    }

    /// Readable when [`Self::tend`] has work.
    fn doorbell(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Does its chores on the daemon's thread, and says when it next has some. An error ends the daemon.
    fn tend(&mut self) -> Result<Option<Time>> {
        Ok(None)
    }
}

impl<M: Mechanism> Seats<M::Subsystem> for Station<M> {
    type Link = Port<M>;

    fn open(&mut self, _: usize, tried: &Tried<M::Subsystem>, _: bool) -> Result<Option<Port<M>>> {
        Ok(Some(Self::open(self, &tried.name)))
    }

    fn await_start(&self, _: usize) -> Result<()> {
        Ok(Self::await_start(self)?)
    }

    fn standing(&self, _: usize) -> Standing {
        self.look(|_, standing| standing.clone())
    }
}
