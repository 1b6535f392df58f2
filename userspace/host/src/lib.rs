//! The released paths of Trimtab's mechanisms. Each now lives with the rest of its subsystem, and what
//! they share in [`trimtab_machinery`].

pub use trimtab_daemon::remove_leftovers;
pub use trimtab_machinery::{
    Backoff, Error, PIN_DIR, Remark, Result, cgroups, journal, now, station, topology,
};
pub use trimtab_subsystem_limits::mechanism as limits;
pub use trimtab_subsystem_memtier::mechanism as memtier;
pub use trimtab_subsystem_sched::mechanism as sched;
pub use trimtab_subsystem_shape::mechanism as shape;
pub use trimtab_subsystem_wake::mechanism as wake;

/// What this host supports, and how to get what it lacks.
pub mod probe {
    pub use trimtab_daemon::SUBSYSTEMS;
    pub use trimtab_daemon::doctor::{Finding, examine, require};
    pub use trimtab_machinery::probe::{attached_scheduler, sched_ext_enabled};
}
