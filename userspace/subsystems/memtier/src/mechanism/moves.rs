//! Makes the moves that are waiting: at each target's rate, and only into a tier that has room.

use std::io;

use trimtab_memtier_pages::{
    Direction, Moved, Mover, Order, Swap, Tier, incompressible, origins, page_size,
};
use trimtab_policy::memtier::{Batches, Event, Refusal};
use trimtab_policy::{Pattern, Span, Time};

use super::census::has_exited;
use super::reading::{Holding, headroom};
use super::reclaim::reclaim_anonymous;
use super::{Key, Movers, Segment, Tierer};
use trimtab_machinery::board::Forecast;
use trimtab_machinery::cgroups::{Cgroup, field};

/// One job moves no more than the rate allows in this time, or else one batch.
pub const BURST: Span = Span::millis(100);

const HUGE_PAGE: u64 = 2 << 20;

/// What became of one batch.
#[derive(Clone, Copy, Default)]
struct Outcome {
    pages: Moved,
    origin: Option<u32>,
    incompressible: bool,
}

/// Moves as many of the batches, each of `batch` bytes, as the cgroup's own limits and its floor allow.
fn carry_out(
    mut order: Order,
    [batch, floor]: [u64; 2],
    (root, pattern): (&Cgroup, &Pattern),
    mover: &mut Mover,
) -> io::Result<Vec<Outcome>> {
    // A pid can be used again, and a process can leave its cgroup, between a survey and a move.
    let cgroup = root.home_of(order.pid).filter(|it| pattern.covers(&it.path).is_some());
    let cgroup = cgroup.ok_or(io::ErrorKind::NotFound)?;
    let mut keep_to = |room: u64, kind: io::ErrorKind| {
        order.batches.truncate((room / batch) as usize);
        if order.batches.is_empty() { Err(io::Error::from(kind)) } else { Ok(()) }
    };
    if order.tier == Tier::Swap {
        keep_to(headroom(&cgroup, order.direction), io::ErrorKind::StorageFull)?;
    }
    let matched = cgroup.lineage().into_iter().rfind(|it| pattern.covers(&it.path).is_some());
    if let Some(matched) = matched.filter(|_| floor > 0 && order.direction == Direction::Demote) {
        let cached = field(&matched.read("memory.stat").unwrap_or_default(), "swapcached");
        let fast = Holding::read(&matched, order.tier).fast;
        keep_to(fast.saturating_sub(floor + cached), io::ErrorKind::QuotaExceeded)?;
    }
    let (mut nodes, mut noise) = (Vec::new(), Vec::new());
    match (order.tier, order.direction) {
        (Tier::Swap, Direction::Demote) if Swap::read().compresses => {
            noise = incompressible(order.pid, &order.batches)?;
            for ((parts, noise), file) in order.batches.iter_mut().zip(&mut noise).zip(&order.files)
            {
                noise.take_if(|_| *file);
                parts.retain(|_| noise.is_none());
            }
        }
        (Tier::Node(slow), Direction::Demote) => nodes = origins(order.pid, &order.batches, slow)?,
        (Tier::Node(_), Direction::Promote(wanted)) => {
            order.direction =
                Direction::Promote(order.tier.way_home(order.pid, Some(wanted)).unwrap_or(wanted));
        }
        _ => {}
    }
    let describe = |(index, pages): (usize, Moved)| match noise.get(index).copied().flatten() {
        Some(stuck) => {
            Outcome { pages: Moved { stuck, ..pages }, origin: None, incompressible: true }
        }
        None => {
            Outcome { pages, origin: nodes.get(index).copied().flatten(), incompressible: false }
        }
    };
    Ok(mover.run(&order)?.into_iter().enumerate().map(describe).collect())
}

impl Tierer {
    /// For the guard: cancels a target's demotions, and undoes the latest quarter of those made.
    pub(super) fn bring_back(&mut self, target: usize, events: &mut Vec<Event>) {
        self.cancel(target, Direction::Demote, Refusal::Guard, events);
        let mut away: Vec<(Time, Key, usize)> = Vec::new();
        for (key, segment) in self.segments.iter().filter(|(_, segment)| segment.target == target) {
            away.extend(
                (segment.slow - segment.promote)
                    .iter()
                    .map(|index| (segment.demoted_at[index], *key, index)),
            );
        }
        away.sort_unstable();
        for (_, key, index) in &away[away.len() * 3 / 4..] {
            self.segments.entry(*key).and_modify(|segment| segment.promote.insert(*index));
        }
        self.moves.0 = true;
    }

    fn cancel(
        &mut self,
        target: usize,
        direction: Direction,
        refusal: Refusal,
        events: &mut Vec<Event>,
    ) {
        let mut cancelled = Vec::new();
        for segment in self.segments.values_mut().filter(|segment| segment.target == target) {
            let waiting = if direction == Direction::Demote {
                &mut segment.demote
            } else {
                &mut segment.promote
            };
            cancelled.push((segment.id, std::mem::take(waiting)));
            self.kernel.publish(segment.slot, &segment.plan());
        }
        cancelled.into_iter().for_each(|(id, batches)| self.refuse(id, batches, refusal, events));
    }

    /// Has the kernel reclaim what demotions have left in the swap cache. Says whether there was any.
    fn free_swap_cache(&mut self) -> bool {
        let mut wards = self.wards.iter_mut();
        let due = wards.find_map(|ward| Some((ward.swap_cache.take_freeable(HUGE_PAGE)?, ward)));
        let Some((mut left, ward)) = due else { return false };
        let cgroups = self.cgroups.matching(&ward.config.cgroup);
        let shares = cgroups.iter().filter_map(|cgroup| {
            let share = left.min(*ward.reading.swap_cached.get(&cgroup.id)?);
            left -= share;
            (share > 0).then(|| (cgroup.clone(), share))
        });
        let shares: Vec<_> = shares.collect();
        self.delegate(
            move |_| shares.iter().for_each(|(cgroup, amount)| reclaim_anonymous(cgroup, *amount)),
            |_, (), _, _| {},
        );
        true
    }

    /// Gives the worker a move, or says when the rate next allows one.
    pub(super) fn start_move(&mut self, now: Time, events: &mut Vec<Event>) -> Option<Time> {
        if self.free_swap_cache() || !self.moves.0 || self.observing {
            return None;
        }
        let all = || self.segments.range(self.moves.1..).chain(self.segments.range(..self.moves.1));
        // Demotions wait while a call is expected.
        let warmed = Forecast::warmed(now);
        let ready = |segment: &Segment| match self.census.processes.get(&segment.pid) {
            Some(it) if segment.promote.is_empty() && warmed.contains(&it.cgroup) => now + BURST,
            _ => self.wards[segment.target].move_at,
        };
        // Promotions first, since a task may be waiting on them.
        let next = (all()
            .find(|(_, segment)| !segment.promote.is_empty() && ready(segment) <= now))
        .or_else(|| all().find(|(_, segment)| !segment.demote.is_empty() && ready(segment) <= now));
        let Some((&key, segment)) = next else {
            let later = all()
                .filter(|(_, segment)| !(segment.demote | segment.promote).is_empty())
                .map(|(_, segment)| ready(segment))
                .min();
            self.moves.0 = later.is_some();
            return later;
        };
        let (target, ward) = (segment.target, &self.wards[segment.target]);
        let (tier, pattern) = (ward.config.slow, ward.config.cgroup.clone());
        let (direction, waiting, room) = match segment.promote.iter().next() {
            None => (Direction::Demote, segment.demote, tier.room().0),
            Some(first) => {
                let origin = segment.origins[first];
                let has_room = |node: &u32| tier.room_in_dram(*node).0 >= segment.batch;
                let home = origin.map(u32::from).filter(has_room).unwrap_or(ward.reading.home);
                let fellows = segment.promote.iter().filter(|it| segment.origins[*it] == origin);
                (Direction::Promote(home), fellows.collect(), tier.room_in_dram(home).0)
            }
        };
        let allowed = (ward.config.rate.0 as f64 * BURST.0 as f64 / 1e9) as u64;
        let batches: Batches = waiting
            .iter()
            .take((allowed / segment.batch).max(1).min(room / segment.batch) as usize)
            .collect();
        if batches.is_empty() {
            let full =
                if direction == Direction::Demote { tier.to_string() } else { "DRAM".to_owned() };
            self.wards[target].trouble = Some(format!("{full} has no room for more"));
            self.cancel(target, direction, Refusal::Full, events);
            return Some(now);
        }

        // A huge page goes to another node whole, so the batches that it may span go together.
        let per_page =
            if tier == Tier::Swap { 1 } else { (HUGE_PAGE / segment.batch).max(1) as usize };
        let last_page = batches.iter().last().map(|index| index / per_page);
        let batches: Batches =
            waiting.iter().take_while(|index| Some(index / per_page) <= last_page).collect();

        let order = Order {
            pid: key.0,
            tier,
            direction,
            batches: batches.iter().map(|index| segment.parts(index)).collect(),
            files: batches.iter().map(|index| segment.layout.files.contains(index)).collect(),
        };
        let (root, sizes) =
            (self.root.clone(), [segment.batch, ward.terms.floor.unwrap_or_default().0]);
        let new_placement =
            ward.moved_at[0].is_none_or(|at| (now - at).0 > ward.config.epoch.0 / 4);
        let job = move |movers: &mut Movers| {
            movers.retain(|other, _| *other != target || !new_placement);
            carry_out(order, sizes, (&root, &pattern), movers.entry(target).or_default())
        };
        self.moves.1 = key;
        self.segments.entry(key).and_modify(|segment| {
            (segment.demote, segment.promote) =
                (segment.demote - batches, segment.promote - batches)
        });
        self.delegate(job, move |tierer, outcome, ended, events| {
            tierer.take_moves(key, (direction, batches), outcome, (now, ended), events)
        });
        None
    }

    fn take_moves(
        &mut self,
        key: Key,
        (direction, batches): (Direction, Batches),
        outcome: io::Result<Vec<Outcome>>,
        (began, now): (Time, Time),
        events: &mut Vec<Event>,
    ) {
        let Some(segment) = self.segments.get_mut(&key) else { return };
        let (id, ward) = (segment.id, &mut self.wards[segment.target]);
        let outcomes = match outcome {
            Ok(outcomes) => outcomes,
            Err(error) if error.kind() == io::ErrorKind::QuotaExceeded => {
                let all = batches | std::mem::take(&mut segment.demote);
                self.kernel.publish(segment.slot, &segment.plan());
                return self.refuse(id, all, Refusal::Floor, events);
            }
            Err(error)
                if error.raw_os_error() == Some(libc::EACCES) && ward.config.slow != Tier::Swap =>
            {
                ward.trouble = Some(format!(
                    "the cpuset.mems of process {} lacks {}; add it there",
                    key.0, ward.config.slow
                ));
                return self.refuse(id, batches, Refusal::Stuck, events);
            }
            Err(error) if has_exited(&error) => {
                return self.refuse(id, batches, Refusal::Unknown, events);
            }
            Err(error) if error.kind() == io::ErrorKind::StorageFull => {
                let cause = match direction {
                    Direction::Demote => "its memory.swap.high has no room for demotions",
                    _ => "its own memory limit has no room for promotions",
                };
                ward.trouble = Some(cause.to_owned());
                let target = segment.target;
                self.refuse(id, batches, Refusal::Full, events);
                return self.cancel(target, direction, Refusal::Full, events);
            }
            Err(error) => {
                ward.trouble = Some(format!("cannot move the pages of process {}: {error}", key.0));
                return self.refuse(id, batches, Refusal::Stuck, events);
            }
        };
        let moves: Vec<Moved> = outcomes.iter().map(|it| it.pages).collect();
        let mut noise = Batches(0);
        for (index, outcome) in batches.iter().zip(&outcomes) {
            segment.origins[index] =
                outcome.origin.map(|node| node as u16).or(segment.origins[index]);
            noise.0 |= u64::from(outcome.incompressible) << index;
        }
        segment.incompressible = (segment.incompressible - batches) | noise;
        // The rest wait their turn again, by when the limit may have followed.
        let rest = batches.iter().skip(moves.len()).collect();
        let waiting =
            if direction == Direction::Demote { &mut segment.demote } else { &mut segment.promote };
        (*waiting, self.moves.0) = (*waiting | rest, true);
        let batches = batches - rest;
        let mut bytes = moves.iter().map(|moved| u64::from(moved.moved)).sum::<u64>() * page_size();
        if direction == Direction::Demote {
            ward.counters.demoted_bytes += bytes;
            ward.swap_cache.demoted += bytes;
        } else {
            if ward.config.slow == Tier::Swap {
                // What is read back to the page cache cannot be counted page by page.
                let shared = segment.layout.backed - segment.layout.files;
                bytes = bytes.max(segment.bytes(batches & shared)[1]);
                ward.promoted += bytes;
            }
            ward.counters.promoted_bytes += bytes;
        }
        ward.move_at = began + Span((bytes as f64 * 1e9 / ward.config.rate.0 as f64) as u64);
        ward.moved_at[usize::from(direction != Direction::Demote)] = Some(now);
        ward.trouble.take_if(|_| bytes > 0);
        if segment.note_moves(direction, batches.iter().zip(moves.iter().copied()), now) {
            events.push(Event::Segment(segment.describe()));
        }
        self.kernel.publish(segment.slot, &segment.plan());
        let with = |count: fn(&Moved) -> u32| -> Batches {
            batches
                .iter()
                .zip(&moves)
                .filter(|(_, moved)| count(moved) > 0)
                .map(|(index, _)| index)
                .collect()
        };
        self.refuse(id, with(|moved| moved.shared), Refusal::Shared, events);
        self.refuse(id, with(|moved| moved.stuck) - noise, Refusal::Stuck, events);
        self.refuse(id, noise, Refusal::Incompressible, events);
    }
}
