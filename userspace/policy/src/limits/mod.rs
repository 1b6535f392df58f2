//! The words of the limits subsystem: the members of an application share a CPU and memory budget.
//!
//! A policy says what each member should have. The host holds that to the member's floor and
//! ceiling and to the budget, which it splits fairly when the wishes come to more. A wish stands
//! until the next, so one that does not fit is granted as room appears.

mod bench;
mod split;

use serde::{Deserialize, Serialize};

use crate::{Bytes, Cpus, Decisions, Nested, Span, Subsystem};
pub use bench::{Bench, Load, Outcome};
pub use split::Split;

/// CPU quotas and memory limits.
#[derive(Debug, Clone, Copy)]
pub struct Limits;

impl Subsystem for Limits {
    const NAME: &str = "limits";
    type Event = Event;
    type Decision = Decision;
    const ENUMS: &[Nested] = &[Nested::of::<Refusal>(), Nested::of::<Reason>()];
    const VERSION_1: &str = include_str!("../version-1/limits.json");
}

/// An application, by its place in the config.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct AppId(pub u32);

/// A member, by its cgroup's id. A service that restarts is a new member.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct MemberId(pub u64);

/// A member's standing in one resource.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Share<T> {
    /// It never has less, while the floors fit the budget.
    pub floor: T,
    /// It never has more.
    pub ceiling: T,
    /// What it has now.
    pub limit: T,
}

/// A cgroup that an application's pattern matches.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    /// Which.
    pub id: MemberId,
    /// Whose.
    pub app: AppId,
    /// The period of its quota.
    pub period: Span,
    /// `None` if its CPU is not the policy's to limit.
    pub cpu: Option<Share<Cpus>>,
    /// Likewise.
    pub memory: Option<Share<Bytes>>,
}

/// What a member's memory is made of.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// All of it.
    pub total: Bytes,
    /// The part that cannot simply be dropped: anonymous, shared, locked and kernel memory.
    pub pinned: Bytes,
    /// The part of the page cache that is mapped or has been used twice.
    pub warm: Bytes,
    /// How much page cache that was evicted has been read back since the last report.
    pub refaulted: Bytes,
    /// It has run into its limit since the last report.
    pub breached: bool,
}

impl Usage {
    /// The part that can be dropped.
    pub fn cache(&self) -> Bytes {
        self.total - self.pinned
    }
}

/// What the host tells a policy. A briefing is each budget, then each member with its memory.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Event {
    /// What an application's members may share from now on.
    Budget(AppId, Cpus, Bytes),
    /// A member has joined, or its standing has changed.
    Member(Member),
    /// A member is gone.
    Left(MemberId),
    /// One of its CPU periods has ended. A member that is idle has none, and one that uses under
    /// 0.5 ms in each has one for 5 s of them.
    Period {
        /// Whose.
        member: MemberId,
        /// What it used, as a rate over the period.
        used: Cpus,
        /// Whether it was waiting for more as the period ended.
        throttled: bool,
    },
    /// It has just run out of quota, at this rate since its period began. A higher limit lets it
    /// go on at once. This is not repeated for a member that stays throttled under the same limit.
    Exhausted(MemberId, Cpus),
    /// Its memory has changed. This comes at once when it has used a quarter of its headroom.
    Memory(MemberId, Usage),
    /// The kernel has killed one of its processes for want of memory.
    Killed(MemberId),
    /// This CPU limit is now in force.
    CpuLimit(MemberId, Cpus),
    /// This memory limit is now in force.
    MemoryLimit(MemberId, Bytes),
    /// A decision about it was not carried out as it stood.
    Refused(MemberId, Refusal),
}

/// What stood in a decision's way. But for `Unknown`, the host grants the nearest that it can.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Refusal {
    /// There is no such member, or that resource of it is not the policy's.
    Unknown,
    /// It was under the member's floor.
    Floor,
    /// It was over the member's ceiling.
    Ceiling,
    /// The budget has no room.
    Budget,
    /// It was under the member's pinned memory.
    InUse,
}

/// Why a limit moves, for `trimtab why`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reason {
    /// It ran into its limit.
    Pressure,
    /// Its use is rising.
    Growth,
    /// It has had more than it used.
    Slack,
    /// It is doing nothing.
    Idle,
    /// It is reading back what was evicted.
    Refaults,
    /// Another member needs it.
    Demand,
}

/// What a member should have.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Decision {
    /// Its `cpu.max`.
    Cpu(MemberId, Cpus, Reason),
    /// Its `memory.high`. Under its use, the kernel evicts its page cache to fit.
    Memory(MemberId, Bytes, Reason),
}

impl Decisions<Limits> {
    /// Asks for a CPU limit.
    pub fn cpu(&mut self, member: MemberId, limit: Cpus, reason: Reason) {
        self.push(Decision::Cpu(member, limit, reason));
    }

    /// Asks for a memory limit.
    pub fn memory(&mut self, member: MemberId, limit: Bytes, reason: Reason) {
        self.push(Decision::Memory(member, limit, reason));
    }
}
