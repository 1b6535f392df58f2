//! Trimtab's mechanisms: they observe the kernel, and check and enforce what policies decide.

pub mod cgroups;
mod mapped;
pub mod probe;
pub mod sched;
pub mod topology;

/// The types of `bpf/include/abi.h`.
#[allow(non_camel_case_types, non_upper_case_globals, dead_code, missing_docs, clippy::all)]
mod abi {
    include!(concat!(env!("OUT_DIR"), "/abi.rs"));
}

use std::sync::{Mutex, MutexGuard, PoisonError};

use trimtab_policy::Time;

/// Where the maps are pinned.
pub const PIN_DIR: &str = "/sys/fs/bpf/trimtab";

/// Something that the host could not do, with the cause and, if there is one, the way out.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

/// The result of this crate's operations.
pub type Result<T> = std::result::Result<T, Error>;

trait Doing<T> {
    /// Says what could not be done, in words that follow "cannot".
    fn doing(self, what: &str) -> Result<T>;
}

impl<T, E: std::fmt::Display> Doing<T> for std::result::Result<T, E> {
    fn doing(self, what: &str) -> Result<T> {
        self.map_err(|cause| Error(format!("cannot {what}: {cause:#}")))
    }
}

/// The host's monotonic clock.
pub fn now() -> Time {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    Time(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
}

/// No policy code runs under our locks, so a poisoned one still guards whole data.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
