//! Joins the scheduler to the limits subsystem while both run, whichever starts first, so that the
//! scheduler reports members' periods. See `bpf/sched/quotas.h`.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::Mutex;

use libbpf_rs::{MapCore, MapFlags, MapHandle};
use zerocopy::IntoBytes;

use crate::lock;

#[derive(Clone, Copy)]
pub enum Side {
    Sched,
    Limits,
}

/// Each side's maps: for the members, and for the reports. BPF's own state is per process too.
static SIDES: Mutex<[Option<[MapHandle; 2]>; 2]> = Mutex::new([None, None]);

pub fn is_joined() -> bool {
    lock(&SIDES).iter().all(Option::is_some)
}

/// Parts the two when dropped.
pub struct Feed(Side);

impl Feed {
    pub fn join(side: Side, maps: [MapHandle; 2]) -> libbpf_rs::Result<Self> {
        // In this order, so that on an error the lock is released before the feed is dropped.
        let feed = Self(side);
        let mut sides = lock(&SIDES);
        sides[side as usize] = Some(maps);
        if let [Some(outer), Some(inner)] = &*sides {
            for (outer, inner) in outer.iter().zip(inner) {
                outer.update(
                    0u32.as_bytes(),
                    inner.as_fd().as_raw_fd().as_bytes(),
                    MapFlags::ANY,
                )?;
            }
        }
        Ok(feed)
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        let mut sides = lock(&SIDES);
        if let [Some(outer), Some(_)] = &*sides {
            outer.iter().for_each(|outer| _ = outer.delete(0u32.as_bytes()));
        }
        sides[self.0 as usize] = None;
    }
}
