//! Makes the moves that are waiting: at each target's rate, and only into a tier that has room.

use std::io;

use trimtab_memtier_pages::{Direction, Moved, Mover, Order, Tier, page_size};
use trimtab_policy::memtier::{Batches, Event, Refusal};
use trimtab_policy::{Pattern, Span, Time};

use super::census::has_exited;
use super::reading::headroom;
use super::{Key, Movers, Segment, Tierer};
use trimtab_machinery::cgroups::Cgroup;
use trimtab_machinery::journal::Setting;

/// One job moves no more than the rate allows in this time, or else one batch.
const BURST: Span = Span::millis(100);

const HUGE_PAGE: u64 = 2 << 20;

/// Moves as many of the batches, each of `batch` bytes, as the cgroup's own limits have room for.
fn carry_out(
    mut order: Order,
    batch: u64,
    (root, pattern): (&Cgroup, &Pattern),
    mover: &mut Mover,
) -> io::Result<Vec<Moved>> {
    // A pid can be used again, and a process can leave its cgroup, between a survey and a move.
    let path =
        Cgroup::path_of(&order.pid.to_string()).filter(|path| pattern.covers(path).is_some());
    let path = path.ok_or(io::ErrorKind::NotFound)?;
    if let Some(cgroup) = root.child(&path).filter(|_| order.tier == Tier::Swap) {
        order.batches.truncate((headroom(&cgroup, order.direction) / batch) as usize);
    }
    if order.batches.is_empty() {
        return Err(io::ErrorKind::StorageFull.into());
    }
    mover.run(&order)
}

/// Only `max`, since Linux 6.16, keeps the classic LRU from taking page cache instead.
fn reclaim_anonymous(file: &Setting, bytes: u64) {
    let write = |swappiness: &str| file.write(&format!("{bytes} swappiness={swappiness}"), true);
    if write("max").is_err_and(|error| error.kind() == io::ErrorKind::InvalidInput) {
        let _ = write("200");
    }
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
            (share > 0).then(|| (cgroup.setting("memory.reclaim"), share))
        });
        let shares: Vec<_> = shares.collect();
        self.delegate(
            move |_| shares.iter().for_each(|(file, amount)| reclaim_anonymous(file, *amount)),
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
        let ready = |segment: &Segment| self.wards[segment.target].move_at;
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
        let (direction, waiting, room) = match segment.promote.is_empty() {
            true => (Direction::Demote, segment.demote, tier.room().0),
            false => (
                Direction::Promote(ward.reading.home),
                segment.promote,
                tier.room_in_dram(ward.reading.home).0,
            ),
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
        let (root, batch) = (self.root.clone(), segment.batch);
        let new_placement =
            ward.moved_at[0].is_none_or(|at| (now - at).0 > ward.config.epoch.0 / 4);
        let job = move |movers: &mut Movers| {
            movers.retain(|other, _| *other != target || !new_placement);
            carry_out(order, batch, (&root, &pattern), movers.entry(target).or_default())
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
        outcome: io::Result<Vec<Moved>>,
        (began, now): (Time, Time),
        events: &mut Vec<Event>,
    ) {
        let Some(segment) = self.segments.get_mut(&key) else { return };
        let (id, ward) = (segment.id, &mut self.wards[segment.target]);
        let moves = match outcome {
            Ok(moves) => moves,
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
        let with = |count: fn(&Moved) -> u32| {
            batches
                .iter()
                .zip(&moves)
                .filter(|(_, moved)| count(moved) > 0)
                .map(|(index, _)| index)
                .collect()
        };
        self.refuse(id, with(|moved| moved.shared), Refusal::Shared, events);
        self.refuse(id, with(|moved| moved.stuck), Refusal::Stuck, events);
    }
}
