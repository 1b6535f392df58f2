//! The paths that have moved since. `scripts/released.sh check` compiles the release's own programs
//! against today's crates, which shows that their signatures hold too.

#![expect(unused_imports, reason = "they need only resolve")]

use trimtab::{Catalogue, main, scx_main};
use trimtab_host::cgroups::{Cgroup, MOUNT};
use trimtab_host::journal::{FOLDER, Journal, Setting, guard, restore};
use trimtab_host::limits::{
    App, AppStats, Bounds as _, Counters as _, Leased, Limiter, LimitsStats, MemberStats, Total,
};
use trimtab_host::memtier::{
    Cell, Heat, MemtierStats, Target, TargetStats, Tier as _, Tierer, owner,
};
use trimtab_host::probe::{
    Finding, SUBSYSTEMS, attached_scheduler, examine, require, sched_ext_enabled,
};
use trimtab_host::sched::{
    Bounds, ClassStats, Counters, Enclave, EnclaveStats, Exit, GroupStats, HintPages, MAX_ENCLAVES,
    Scheduler, Session, Territory, Transactions, Verdict, Waits,
};
use trimtab_host::shape::{
    Admitted, Disk, Flow, FlowStats, MAX_FLOWS, MAX_RESOURCES, Place, Point, Profile, Promise,
    Resource, ResourceStats, ShapeStats, Shaper, admit, admit_all, interface_index,
};
use trimtab_host::station::{Decision, Event, Mechanism, Port, Standing, Station, demote};
use trimtab_host::topology::Topology;
use trimtab_host::wake::{Counters as _, IrqStats, QueueStats, WakeStats, Waker};
use trimtab_host::{Backoff, Error, PIN_DIR, Remark, Result, now, remove_leftovers};
use trimtab_memtier::damon::{Damon, KDAMONDS, patiently};
use trimtab_memtier::{
    Addresses, Census, Direction, Immovable, Layout, Moved, Mover, Order, Survey, Tier, page_size,
    survey,
};
use trimtab_tiering::{CATALOGUE, age::Age, sol::Sol};
