//! The limits mechanism: follows each application's members, and moves their `cpu.max` and
//! `memory.high` within its budget.

mod ancestors;
mod budgets;
mod crawl;
mod enforce;
mod files;
mod herald;
mod kernel;
mod lease;
mod ledger;
mod lifts;
mod member;
mod membership;
mod needs;
mod observe;
mod opening;
mod roster;
mod stats;
mod victim;

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::AsFd;

use trimtab_policy::limits::{Decision, Event, Limits, MemberId, Refusal};
use trimtab_policy::{Span, Subsystem, Time};

use ancestors::Ancestors;
use herald::Herald;
use kernel::Kernel;
use lease::Lease;
pub use lease::Leased;
use ledger::Ledger;
use member::{Member, Resource};
use needs::Meter;
pub use needs::{Need, Needs};
pub use roster::{App, Bounds};
pub use stats::{AppStats, Counters, LimitsStats, MemberStats, Total};

use trimtab_machinery::cgroups::{Cgroup, Watch};
use trimtab_machinery::feed::{self, Partner};
use trimtab_machinery::journal::Custody;
use trimtab_machinery::station::Mechanism;
use trimtab_machinery::{Doing, Error, Result};

/// How often BPF looks at the members' memory and files.
const TICK: Span = Span::millis(100);
/// How long BPF may hold back reports that are not urgent; see `bpf/include/periods.h`.
const BATCH: Span = Span::millis(10);
const CHORES: Span = Span::secs(1);

/// An application's two budgets.
struct Account {
    name: String,
    meter: Meter,
    /// Until this time its members have next to no margin, since one has nothing else to grow into.
    squeezed: Option<Time>,
    ledgers: [Ledger; 2],
    /// Its pinned memory was over the budget when that was set, and may stay this large.
    grace: u64,
    /// The budgets that the policy last heard of.
    announced: Option<[u64; 2]>,
}

/// See the module.
pub struct Limiter {
    herald: Herald,
    kernel: Kernel,
    custody: Custody,
    cgroups: Watch,
    /// The config's, and then the lease's.
    apps: Vec<App>,
    nr_configured: usize,
    lease: Lease,
    lifts: lifts::Lifts,
    accounts: Vec<Account>,
    members: BTreeMap<u64, Member>,
    covering: bool,
    passed_over: Vec<String>,
    ancestors: Ancestors,
    foreign_scheduler: Option<String>,
    /// No reports of periods come: their hook is missing, or they go to another Trimtab process.
    unreported: bool,
    counters: Counters,
    refused: BTreeMap<Refusal, u64>,

    /// Members whose standing the policy has yet to hear of.
    unannounced: BTreeSet<u64>,
    /// Members whose memory has changed in no hurry.
    unmeasured: BTreeSet<u64>,
    /// Members that have a slow write.
    reclaiming: BTreeSet<u64>,
    /// The wishes of the last step, to be answered if the budget has no room for them.
    wishes: Vec<(u64, Resource)>,
    /// Members that have just run into their memory limits.
    breached: Vec<u64>,
    /// Members in which a program is starting.
    openings: BTreeSet<u64>,
    /// A quota has been raised, and Trimtab's scheduler has yet to be told.
    risen: bool,
    last_measured: u64,
    last_refreshed: u64,
    tick_at: Time,
    chores_at: Time,
}

impl Limiter {
    /// Loads the BPF program and opens the journal. It changes nothing until it is configured.
    pub fn open(observe: bool) -> Result<Self> {
        let kernel = Kernel::load()?;
        Ok(Self {
            herald: Herald::start(kernel.alarms().doing("share a ring")?)
                .doing("start a thread")?,
            cgroups: Watch::new(Some(Cgroup::root()?))?,
            custody: Custody::open(Limits::NAME, observe)?,
            kernel,
            apps: Vec::new(),
            nr_configured: 0,
            lease: Lease::default(),
            lifts: Default::default(),
            accounts: Vec::new(),
            members: BTreeMap::new(),
            covering: false,
            passed_over: Vec::new(),
            ancestors: Ancestors::default(),
            foreign_scheduler: None,
            counters: Counters::default(),
            refused: BTreeMap::new(),
            unannounced: BTreeSet::new(),
            unmeasured: BTreeSet::new(),
            reclaiming: BTreeSet::new(),
            wishes: Vec::new(),
            breached: Vec::new(),
            openings: BTreeSet::new(),
            risen: false,
            unreported: false,
            last_measured: 0,
            last_refreshed: 0,
            tick_at: Time(0),
            chores_at: Time(0),
        })
    }

    /// Takes up these applications. Members that are in none any more get their values back, and
    /// limits that an operator had taken over become starting values.
    pub fn configure(&mut self, apps: &[App]) -> Result<()> {
        (self.apps, self.nr_configured) = ([apps, &self.leased_apps()].concat(), apps.len());
        let result = self.rebuild(trimtab_machinery::now());
        result.inspect_err(|error| self.halt(error))
    }

    fn ledger(&mut self, app: usize, resource: Resource) -> &mut Ledger {
        &mut self.accounts[app].ledgers[resource as usize]
    }

    /// Limits that cannot move would strangle members, so with no journal there are none.
    fn halt(&mut self, cause: &Error) {
        self.await_landings();
        self.custody.halt(cause);
        for id in self.members.keys().copied().collect::<Vec<_>>() {
            // With no journal there is nothing left that could fail.
            let _ = self.dismiss(id);
        }
    }

    fn chores(&mut self, now: Time) -> Result<()> {
        self.chores_at = now + CHORES;
        let attached =
            trimtab_machinery::probe::attached_scheduler().filter(|name| !name.is_empty());
        let foreign = attached.clone().filter(|name| !name.starts_with("trimtab"));
        self.unreported = match attached {
            Some(_) => foreign.is_none() && !feed::is_joined(Partner::Limits),
            None => self.kernel.lacks(kernel::PERIOD_HOOK),
        };
        if foreign != self.foreign_scheduler {
            self.foreign_scheduler = foreign;
            self.scheduler_warning().iter().for_each(|warning| tracing::warn!("limits: {warning}"));
        }
        self.ancestors.measure(now);
        self.review_standings(now);
        for app in 0..self.accounts.len() {
            if self.accounts[app].squeezed.is_some_and(|until| until <= now) {
                self.squeeze(app, None);
            }
        }
        // What memory is made of can change with no change in its sum.
        let next = self.members.range(self.last_refreshed + 1..).take(8).map(|(id, _)| *id);
        self.last_refreshed =
            next.inspect(|id| _ = self.unmeasured.insert(*id)).last().unwrap_or(0);
        Ok(())
    }

    fn turn(&mut self, now: Time, events: &mut Vec<Event>) -> Result<Time> {
        // A node that is merely starved must not give its pods more than the cluster has for them.
        let is_lent = self.apps.len() > self.nr_configured;
        self.custody.journal.iter_mut().for_each(|it| it.keep_quotas_in_a_hang(is_lent));
        if self.custody.renew(now)? {
            self.rebuild(now)?;
        }
        self.expire_lease(now)?;
        if self.chores_at <= now {
            self.chores(now)?;
        }
        let landing = self.follow_slow_writes(now, events)?;
        let ticked = self.tick_at <= now;
        if ticked {
            self.tick_at = now + TICK;
            self.sample(now, events);
        }
        let heard = self.read_reports(now, events)?;
        if self.cgroups.refresh(now) {
            self.follow_roster(Some(now))?;
        }
        self.review_openings(now, ticked)?;
        self.follow_forecasts(now);
        let hurried = self.settle(now, ticked, events)?;
        std::mem::take(&mut self.breached)
            .into_iter()
            .try_for_each(|id| self.end_crawl(id, now))?;
        self.announce(events);
        let soon = [
            (landing || hurried).then(|| now + Span::millis(1)),
            (heard || !self.reclaiming.is_empty()).then(|| now + BATCH),
            self.cgroups.due(),
        ];
        Ok(soon.into_iter().flatten().fold(self.tick_at, Time::min))
    }

    fn take_wish(&mut self, decision: &Decision) -> Option<(u64, Option<Refusal>)> {
        let (id, resource, wish, reason) = match *decision {
            Decision::Cpu(id, limit, reason) => (id.0, Resource::Cpu, limit.0, reason),
            Decision::Memory(id, limit, reason) => (id.0, Resource::Memory, limit.0, reason),
            _ => return None,
        };
        let seated = self.members.get_mut(&id).and_then(|member| {
            let seat = self.accounts[member.app].ledgers[resource as usize].seat(id)?;
            Some((&mut member.dials[resource as usize], seat))
        });
        let Some((dial, seat)) = seated else { return Some((id, Some(Refusal::Unknown))) };
        (seat.wish, seat.ripe, dial.reason) = (wish, true, Some(reason));
        let refusal = match () {
            () if wish > seat.ceiling => Some(Refusal::Ceiling),
            () if wish < seat.floor => Some(Refusal::Floor),
            () => (wish < seat.need.min(seat.ceiling)).then_some(Refusal::InUse),
        };
        if refusal.is_none() {
            self.wishes.push((id, resource));
        }
        Some((id, refusal))
    }

    fn refuse(&mut self, id: u64, refusal: Refusal, events: &mut Vec<Event>) {
        *self.refused.entry(refusal).or_default() += 1;
        events.push(Event::Refused(MemberId(id), refusal));
    }
}

impl Mechanism for Limiter {
    type Subsystem = Limits;
    const DEADLINE: Span = Span::millis(500);
    const NICE: i32 = -10;

    fn doorbell(&self) -> Option<impl AsFd> {
        Some(self.kernel.doorbell())
    }

    fn cgroups(&self) -> Option<&Watch> {
        Some(&self.cgroups)
    }

    fn tend(&mut self, now: Time, events: &mut Vec<Event>) -> Time {
        let hurried = self.herald.begin_turn();
        let due = self.turn(now, events).unwrap_or_else(|cause| {
            events.extend(self.members.keys().map(|id| Event::Left(MemberId(*id))));
            self.halt(&cause);
            now + TICK
        });
        self.herald.end_turn(hurried);
        due
    }

    fn brief(&mut self, _now: Time, events: &mut Vec<Event>) {
        self.accounts.iter_mut().for_each(|account| account.announced = None);
        self.unannounced = self.members.keys().copied().collect();
        self.announce(events);
    }

    fn submit(&mut self, _now: Time, decisions: &[Decision], events: &mut Vec<Event>) {
        for decision in decisions {
            if let Some((id, Some(refusal))) = self.take_wish(decision) {
                self.refuse(id, refusal, events);
            }
        }
    }

    fn cover(&mut self, covering: bool) {
        self.covering = covering;
        for ledger in self.accounts.iter_mut().flat_map(|account| &mut account.ledgers) {
            (ledger.covering, ledger.stale) = (covering, true);
            ledger.seats.values_mut().for_each(|seat| seat.ripe = true);
        }
    }
}

impl Drop for Limiter {
    fn drop(&mut self) {
        self.await_landings();
    }
}
