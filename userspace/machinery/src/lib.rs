//! What Trimtab's mechanisms share. It depends on no subsystem.

/// Declares a structure of counters, whose doc comments are also their help in the metrics.
#[macro_export]
macro_rules! counters {
    ($(#[$meta:meta])* pub struct $type:ident { $(#[doc = $help:literal] $name:ident,)+ }) => {
        $(#[$meta])*
        #[derive(Debug, Clone, Default, serde::Serialize, serde::Deserialize)]
        #[serde(default)]
        #[non_exhaustive]
        pub struct $type {
            $(#[doc = $help] pub $name: u64,)+
        }

        impl $type {
            /// Each counter's name, help and value.
            pub fn each(&self) -> Vec<(&'static str, &'static str, u64)> {
                vec![$((stringify!($name), $help.trim(), self.$name),)+]
            }
        }
    };
}

/// Declares the module `abi`, with the types that the crate's build script made of its `abi.h`.
#[macro_export]
macro_rules! abi {
    () => {
        #[allow(non_camel_case_types, non_upper_case_globals, dead_code, missing_docs, clippy::all)]
        mod abi {
            include!(concat!(env!("OUT_DIR"), "/abi.rs"));
        }
    };
}

mod backoff;
pub mod bell;
pub mod board;
pub mod bpf;
pub mod cgroups;
pub mod cpufreq;
pub mod crew;
pub mod feed;
pub mod heap;
pub mod hooks;
pub mod journal;
pub mod local_agent;
pub mod mapped;
pub mod probe;
pub mod procfs;
pub mod qdisc;
mod skeleton;
pub mod station;
pub mod topology;
pub mod waited;
mod waits;
pub mod worker;

use std::sync::{Mutex, MutexGuard, PoisonError};

use trimtab_policy::Time;

pub use backoff::Backoff;
pub use waits::Waits;

/// Where the maps are pinned.
pub const PIN_DIR: &str = "/sys/fs/bpf/trimtab";

/// Something that the host could not do, with the cause and, if there is one, the way out.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub String);

/// The result of a mechanism's operations.
pub type Result<T> = std::result::Result<T, Error>;

/// Puts what was being done in front of a cause.
pub trait Doing<T> {
    /// Says what could not be done, in words that follow "cannot".
    fn doing(self, what: &str) -> Result<T>;
}

impl<T, E: std::fmt::Display> Doing<T> for std::result::Result<T, E> {
    fn doing(self, what: &str) -> Result<T> {
        self.map_err(|cause| Error(format!("cannot {what}: {cause:#}")))
    }
}

/// A decision about a cgroup, in words that follow its name.
#[derive(Debug, Clone)]
pub struct Remark {
    /// When, if it was at one moment.
    pub at: Option<Time>,
    /// What.
    pub decision: String,
    /// Why.
    pub reason: String,
}

impl Remark {
    /// From anything that is text.
    pub fn new(at: Option<Time>, decision: impl Into<String>, reason: impl Into<String>) -> Self {
        Self { at, decision: decision.into(), reason: reason.into() }
    }
}

/// The host's monotonic clock.
pub fn now() -> Time {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    Time(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
}

/// Locks, poisoned or not: after a panic the mechanism is only dropped, which must still restore.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The usual soft limit of 1,024 is only there for programs that use select(2).
pub fn raise_descriptor_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

    let most = getrlimit(Resource::Nofile).maximum;
    // Root may raise the hard limit too, which some hosts have as low as 4,096.
    let _ = [most.map(|most| most.max(16384)), most].into_iter().find(|limit| {
        setrlimit(Resource::Nofile, Rlimit { current: *limit, maximum: *limit }).is_ok()
    });
}
