//! The pages that a service's calls touch.
//!
//! The kernel does not say which pages were used, only which are mapped. So a page is learnt when a
//! call brings it back. One that we have mapped tells nothing, and so each time a few are only read
//! into the cache: using those costs a minor fault, and shows.

use std::collections::BTreeMap;

use trimtab_memtier_pages::{Addresses, Residence, includes, page_size};
use trimtab_policy::Bytes;

/// One run of pages in so many is left unmapped.
const PROBED: u64 = 16;
/// The kernel maps a file's pages so many at a time.
const RUN: u64 = 16;
/// A page is forgotten after so many calls running that could have shown it in use, and did not.
const MISSES: u64 = 4;

/// A page's address, with its misses and a flag in the low bits.
#[derive(Clone, Copy)]
struct Page(u64);

impl Page {
    const MAPPED_BY_US: u64 = 1 << 8;

    fn address(self) -> u64 {
        self.0 & !0xfff
    }
}

#[derive(Default)]
struct Process {
    /// In order.
    pages: Vec<Page>,
    /// What it had mapped when it was last seen idle.
    baseline: Vec<Addresses>,
}

/// What to bring back for one process.
#[derive(Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Errand {
    pub pid: u32,
    pub cached: Vec<u64>,
    /// Among those.
    pub mapped: Vec<u64>,
}

/// A look at each of a service's processes, by pid.
pub type Looks = BTreeMap<u32, Residence>;

#[derive(Default)]
pub struct Footprint {
    processes: BTreeMap<u32, Process>,
    round: u64,
}

impl Footprint {
    pub fn size(&self) -> Bytes {
        Bytes(self.processes.values().map(|it| it.pages.len() as u64).sum::<u64>() * page_size())
    }

    /// What was mapped when it was last seen idle.
    pub fn resident(&self) -> Bytes {
        Bytes(self.processes.values().flat_map(|it| &it.baseline).map(|it| it.end - it.start).sum())
    }

    /// For a service that has not been called since it last learnt.
    pub fn rest(&mut self, looks: Looks) {
        self.processes.retain(|pid, _| looks.contains_key(pid));
        for (pid, look) in looks {
            self.processes.entry(pid).or_default().baseline = look.present;
        }
    }

    /// For one whose call has just ended. A process that was not there before it teaches nothing.
    pub fn learn(&mut self, looks: Looks, most: Bytes) {
        let mut room = (most.0 / page_size()) as usize;
        for (pid, Process { pages, baseline }) in &mut self.processes {
            let Some(look) = looks.get(pid) else { continue };
            let judge = |page: Page| match page.address() {
                _ if page.0 & Page::MAPPED_BY_US != 0 => Some(Page(page.0 & !Page::MAPPED_BY_US)),
                address if includes(&look.present, address) => Some(Page(address)),
                address => (page.0 - address + 1 < MISSES).then_some(Page(page.0 + 1)),
            };
            let mut kept: Vec<Page> = pages.iter().copied().filter_map(judge).take(room).collect();
            let is_new = |address: &u64| {
                !includes(baseline, *address)
                    && pages.binary_search_by_key(address, |it| it.address()).is_err()
            };
            let present =
                look.present.iter().flat_map(|run| run.clone().step_by(page_size() as usize));
            kept.extend(present.filter(is_new).take(room - kept.len()).map(Page));
            kept.sort_unstable_by_key(|page| page.0);
            kept.shrink_to_fit();
            (room, *pages) = (room - kept.len(), kept);
        }
        self.rest(looks);
    }

    /// The known pages that are away.
    pub fn missing(&self, looks: &Looks) -> Bytes {
        let each = looks.iter().filter_map(|(pid, look)| {
            Some(
                self.processes
                    .get(pid)?
                    .pages
                    .iter()
                    .filter(|it| look.is_away(it.address()))
                    .count(),
            )
        });
        Bytes(each.sum::<usize>() as u64 * page_size())
    }

    /// As many of those as there is room for, and into the cache at most as many of their neighbours.
    pub fn plan(&mut self, looks: &Looks, room: Bytes) -> Vec<Errand> {
        let (mut room, mut errands) = ((room.0 / page_size()) as usize, Vec::new());
        self.round += 1;
        for (pid, process) in &mut self.processes {
            let Some(look) = looks.get(pid) else { continue };
            let mut errand = Errand { pid: *pid, ..Errand::default() };
            for page in process.pages.iter_mut().filter(|it| look.is_away(it.address())).take(room)
            {
                errand.cached.push(page.address());
                if !(page.address() / page_size() / RUN + self.round).is_multiple_of(PROBED) {
                    errand.mapped.push(page.address());
                    page.0 |= Page::MAPPED_BY_US;
                }
            }
            room -= errand.cached.len();
            errands.extend((!errand.cached.is_empty()).then_some(errand));
        }
        // No two calls allocate in just the same places. Half of the room is left for the call itself.
        room /= 2;
        for Errand { pid, cached, .. } in &mut errands {
            let mut runs: Vec<u64> = cached.iter().map(|it| it / page_size() / RUN).collect();
            runs.dedup();
            let near = runs.iter().flat_map(|run| run * RUN..(run + 1) * RUN);
            let is_extra =
                |it: &u64| includes(&looks[pid].swapped, *it) && cached.binary_search(it).is_err();
            let extra = near.map(|page| page * page_size()).filter(is_extra);
            let extra: Vec<u64> = extra.take(room.min(cached.len())).collect();
            room -= extra.len();
            cached.extend(extra);
            cached.sort_unstable();
        }
        errands
    }

    /// Takes back what we have mapped for a call that never came.
    pub fn retract(&mut self) -> Vec<(u32, Vec<u64>)> {
        let retract = |(pid, process): (&u32, &mut Process)| {
            let ours = process.pages.iter_mut().filter(|it| it.0 & Page::MAPPED_BY_US != 0);
            let each = ours.map(|page| {
                page.0 &= !Page::MAPPED_BY_US;
                page.address()
            });
            (*pid, each.collect())
        };
        self.processes.iter_mut().map(retract).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MOST: Bytes = Bytes::mib(256);

    /// Of a process with a thousand pages, of which these are mapped and the rest in swap.
    fn look(is_present: impl Fn(u64) -> bool) -> Looks {
        let (present, swapped) = (0..1000)
            .map(|it| it * page_size()..(it + 1) * page_size())
            .partition(|it| is_present(it.start / page_size()));
        [(7, Residence { present, swapped, files: Vec::new() })].into()
    }

    fn pages(bytes: Bytes) -> u64 {
        bytes.0 / page_size()
    }

    #[test]
    fn what_a_call_brings_back_is_learnt_and_what_calls_no_longer_use_is_forgotten() {
        let mut footprint = Footprint::default();
        footprint.rest(look(|page| page >= 900));
        footprint.learn(look(|page| !(400..900).contains(&page)), MOST);
        assert_eq!(pages(footprint.size()), 400);
        for _ in 0..PROBED * MISSES {
            footprint.rest(look(|_| false));
            let mapped = footprint.plan(&look(|_| false), MOST).remove(0).mapped;
            footprint
                .learn(look(|page| page < 100 || mapped.contains(&(page * page_size()))), MOST);
        }
        assert_eq!(pages(footprint.size()), 100);
    }

    #[test]
    fn scattered_pages_bring_as_many_neighbours_into_the_cache_if_there_is_room() {
        let mut footprint = Footprint::default();
        footprint.rest(look(|_| false));
        footprint.learn(look(|page| page.is_multiple_of(100)), MOST);
        for (room, cached) in [(1000, 20), (14, 12), (10, 10)] {
            let errand = footprint.plan(&look(|_| false), Bytes(room * page_size())).remove(0);
            assert_eq!(errand.cached.len(), cached);
            assert!(errand.mapped.iter().all(|it| (it / page_size()).is_multiple_of(100)));
        }
    }

    #[test]
    fn it_keeps_to_its_bounds_and_takes_back_only_what_it_mapped() {
        let mut footprint = Footprint::default();
        footprint.rest(look(|_| false));
        footprint.learn(look(|_| true), Bytes(300 * page_size()));
        assert_eq!(pages(footprint.missing(&look(|page| page < 100))), 200);
        let errand = footprint.plan(&look(|page| page < 100), Bytes(50 * page_size())).remove(0);
        assert_eq!((errand.cached.len(), footprint.retract()), (50, vec![(7, errand.mapped)]));
    }
}
