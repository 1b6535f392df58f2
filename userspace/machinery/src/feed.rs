//! Puts another subsystem's maps in the scheduler's slots for them while both run, whichever starts
//! first. See `bpf/sched/quotas.h` and `bpf/sched/boost.h`.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Mutex;

use libbpf_rs::{MapCore, MapFlags, MapHandle, MapMut};
use zerocopy::IntoBytes;

use crate::lock;

/// The subsystem that shares maps with the scheduler.
#[derive(Clone, Copy)]
pub enum Partner {
    /// It hears of periods.
    Limits,
    /// It marks wake-ups.
    Wake,
}

/// Who joins.
#[derive(Clone, Copy)]
pub enum Side {
    /// It has the slots.
    Sched,
    /// It has the maps, in the same order.
    Partner,
}

/// BPF's own state is per process too.
static SIDES: Mutex<[[Vec<MapHandle>; 2]; 2]> = Mutex::new([const { [Vec::new(), Vec::new()] }; 2]);

/// By partner, the scheduler's program that has it look at once at what that one has changed.
static NUDGES: Mutex<[Option<OwnedFd>; 2]> = Mutex::new([None, None]);

/// Runs that program, if there is one.
pub fn nudge(partner: Partner) {
    if let Some(program) = &lock(&NUDGES)[partner as usize] {
        // The scheduler's next pass finds the change anyway.
        let _ = crate::bpf::call(program, 0u32);
    }
}

/// Whether both sides are there.
pub fn is_joined(partner: Partner) -> bool {
    lock(&SIDES)[partner as usize].iter().all(|maps| !maps.is_empty())
}

/// Parts the two when dropped.
pub struct Feed(Partner, Side);

impl Feed {
    /// Brings one side's maps.
    pub fn join(partner: Partner, side: Side, maps: &[&MapMut<'_>]) -> libbpf_rs::Result<Self> {
        // In this order, so that on an error the lock is released before the feed is dropped.
        let feed = Self(partner, side);
        let sides = &mut lock(&SIDES)[partner as usize];
        sides[side as usize] =
            maps.iter().map(|map| MapHandle::try_from(*map)).collect::<Result<_, _>>()?;
        for (slot, map) in sides[0].iter().zip(&sides[1]) {
            slot.update(0u32.as_bytes(), map.as_fd().as_raw_fd().as_bytes(), MapFlags::ANY)?;
        }
        Ok(feed)
    }

    /// Brings the scheduler's program for [`nudge`].
    pub fn offer_nudge(&self, program: impl AsFd) -> std::io::Result<()> {
        lock(&NUDGES)[self.0 as usize] = Some(program.as_fd().try_clone_to_owned()?);
        Ok(())
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        let sides = &mut lock(&SIDES)[self.0 as usize];
        sides[0].iter().zip(&sides[1]).for_each(|(slot, _)| _ = slot.delete(0u32.as_bytes()));
        sides[self.1 as usize].clear();
        lock(&NUDGES)[self.0 as usize].take_if(|_| matches!(self.1, Side::Sched));
    }
}
