//! A plan for BPF.

use zerocopy::{FromZeros, IntoBytes};

use super::abi::*;
use crate::CpuSet;
use crate::sched::{Class, DEFAULT_LOAN, Name, Order, Plan, Share, User};

/// Far more than any queue key, so that keys of an earlier plan all sort first.
pub const KEY_STEP: u64 = 1 << 56;
/// A smaller share would have a cost too great for its field.
const LEAST_SHARE: u32 = 1000;

/// A plan, but for what its host counts: its revision, epoch, bank and base of keys, and its lease.
pub struct Encoded {
    /// What each switch may read.
    pub plan: tt_plan,
    /// Its classes' names, users and ports.
    pub matches: Vec<tt_match>,
}

/// Fills a C array, and leaves room for a NUL.
pub fn copy_text(text: &str, into: &mut [u8]) {
    let length = text.len().min(into.len() - 1);
    into[..length].copy_from_slice(&text.as_bytes()[..length]);
}

fn condition(subject: tt_subject, class: usize, first: u32, last: u32) -> tt_match {
    tt_match { subject: subject as u8, classes: 1 << class, first, last, ..tt_match::new_zeroed() }
}

fn name_condition(subject: tt_subject, class: usize, name: &Name) -> tt_match {
    let mut it = condition(subject, class, 0, 0);
    for byte in name.kept() {
        let place = 1 << it.last;
        match byte {
            b'*' => it.stars |= place,
            b'?' => it.anys |= place,
            _ => {
                it.lows[usize::from(byte & 15)] |= place;
                it.highs[usize::from(byte >> 4)] |= place;
            }
        }
        it.last += u32::from(*byte != b'*');
    }
    it
}

impl Encoded {
    fn add_class(&mut self, index: usize, class: &Class, enclave: &CpuSet, online: &CpuSet) {
        let (plan, cpus) = (&mut self.plan, class.cpus.unwrap_or(*enclave));
        let into = &mut plan.classes[index];
        copy_text(&class.name, into.name.as_mut_bytes());
        into.slice_ns = class.slice.0;
        (into.order, into.deadline_ns) = match class.order {
            Order::Fifo => (TT_ORDER_FIFO, 0),
            Order::VirtualTime => (TT_ORDER_VIRTUAL_TIME, 0),
            Order::LeastService => (TT_ORDER_LEAST_SERVICE, 0),
            Order::Deadline(deadline) => (TT_ORDER_DEADLINE, deadline.0),
            Order::Transactions => (TT_ORDER_TRANSACTIONS, 0),
        };
        let later = (1 << TT_MAX_CLASSES) - (2 << index);
        into.preempts =
            (u32::from(class.preempts_own) << index) | if class.preempts_later { later } else { 0 };
        (into.cpus, into.nr_cpus) = (cpus.words(), cpus.len() as u32);
        into.everywhere = (cpus == *online).into();
        let scaled = |percent: u8| (u32::from(percent) * TT_FULL_SPEED / 100) as u16;
        plan.least_speeds[index] = class.min_speed.map_or(0, scaled);
        plan.most_speeds[index] = class.max_speed.map_or(0, scaled);
        plan.packs[index] = class.packs.into();

        let cost = |share: Share| {
            let cpus = u64::from(share.0.max(LEAST_SHARE)) * enclave.len().max(1) as u64;
            ((u64::from(Share::ALL.0) << TT_COST_SHIFT) / cpus) as u32
        };
        plan.least_costs[index] = class.min_share.filter(|share| share.0 > 0).map_or(0, cost);
        plan.most_costs[index] = class.max_share.filter(|it| *it < Share::ALL).map_or(0, cost);
        plan.has_shares |= u8::from(plan.least_costs[index] | plan.most_costs[index] != 0);
        plan.whole_cores |= u8::from(class.whole_cores) << index;
    }

    fn add_conditions(
        &mut self,
        index: usize,
        class: &Class,
        find_user: &mut impl FnMut(&User) -> Option<u32>,
    ) {
        let unasked = [
            (TT_BY_THREAD, class.threads.is_empty()),
            (TT_BY_PROCESS, class.processes.is_empty()),
            (TT_BY_USER, class.users.is_empty()),
            (TT_BY_PORT, class.ports.is_empty()),
            (TT_BY_CGROUP, class.cgroups.0.is_empty()),
        ];
        if unasked.iter().all(|(_, unasked)| *unasked) {
            return;
        }
        for (subject, unasked) in unasked {
            self.plan.unasked[subject as usize] |= u8::from(unasked) << index;
        }
        for (subject, names) in [(TT_BY_THREAD, &class.threads), (TT_BY_PROCESS, &class.processes)]
        {
            self.matches.extend(names.0.iter().map(|name| name_condition(subject, index, name)));
        }
        let users = class.users.0.iter().filter_map(|user| user.id().or_else(|| find_user(user)));
        self.matches.extend(users.map(|id| condition(TT_BY_USER, index, id, 0)));
        // A task that has taken no request has the port 0.
        let ports = class.ports.0.iter().map(|ports| (ports.first.max(1), ports.last));
        let ports = ports.filter(|(first, last)| first <= last);
        self.matches.extend(
            ports.map(|(first, last)| condition(TT_BY_PORT, index, first.into(), last.into())),
        );
    }
}

fn hooks(plan: &Plan) -> u8 {
    let any = |holds: fn(&Class) -> bool| plan.classes.iter().any(holds);
    let counts_service = !plan.ignores_requests && any(|it| it.order == Order::LeastService);
    let needs = [
        (TT_HOOK_REQUESTS, counts_service || any(|it| !it.ports.is_empty())),
        (TT_HOOK_RENAMES, any(|it| it.conditions() > it.ports.0.len())),
        (TT_HOOK_WAKERS, plan.threads && (plan.watch || plan.engine_class().is_some())),
        (TT_HOOK_MOVES, any(|it| !it.cgroups.0.is_empty())),
    ];
    needs.into_iter().filter(|(_, needed)| *needed).map(|(hook, _)| hook as u8).sum()
}

/// For a plan that has passed its check. A user that `find_user` does not know matches nobody.
pub fn encode_plan(
    plan: &Plan,
    enclave: &CpuSet,
    online: &CpuSet,
    mut find_user: impl FnMut(&User) -> Option<u32>,
) -> Encoded {
    let mut encoded = Encoded { plan: tt_plan::new_zeroed(), matches: Vec::new() };
    for (index, class) in plan.classes.iter().enumerate() {
        encoded.add_class(index, class, enclave, online);
        encoded.add_conditions(index, class, &mut find_user);
    }
    let into = &mut encoded.plan;
    into.nr_classes = plan.classes.len() as u32;
    into.default_class = plan.default_class as u32;
    into.engine_class = plan.engine_class().map_or(TT_NO_CLASS, |class| class as u32);
    (into.hints, into.exclusive) = (plan.hints.into(), plan.exclusive.into());
    (into.prompt, into.watch) = (plan.prompt.into(), plan.watch.into());
    (into.first_match, into.introduces) = (plan.takes_first_match().into(), plan.threads.into());
    into.has_ports = plan.classes.iter().any(|class| !class.ports.is_empty()).into();
    into.loan_ns = if plan.classes.len() > 1 { plan.loan.unwrap_or(DEFAULT_LOAN).0 } else { 0 };
    (into.nr_matches, into.hooks) = (encoded.matches.len() as u16, hooks(plan));
    encoded
}

/// Whether queue keys change their meaning from one plan to the next.
pub fn reorders(old: &Plan, new: &Plan) -> bool {
    !old.classes.iter().map(|it| it.order).eq(new.classes.iter().map(|it| it.order))
}

/// Whether a task may be in another class under the new plan.
pub fn regroups(old: &Plan, new: &Plan) -> bool {
    let alike = |(a, b): (&Class, &Class)| {
        (&a.cgroups, &a.threads, &a.processes, &a.users, &a.ports)
            == (&b.cgroups, &b.threads, &b.processes, &b.users, &b.ports)
    };
    let shape = |plan: &Plan| (plan.classes.len(), plan.default_class, plan.takes_first_match());
    shape(old) != shape(new) || !old.classes.iter().zip(&new.classes).all(alike)
}

/// The CPUs that a class has gained or lost. Only they need to look again.
pub fn moved_cpus(old: &Plan, new: &Plan, enclave: &CpuSet) -> CpuSet {
    let cpus = |class: &Class| class.cpus.unwrap_or(*enclave);
    let changes = old.classes.iter().map(cpus).zip(new.classes.iter().map(cpus));
    changes.flat_map(|(old, new)| (old - new).iter().chain((new - old).iter())).collect()
}
