//! Counts a process's pages, batch by batch.

use std::collections::BTreeMap;
use std::io;

use trimtab_policy::memtier::Batches;

use crate::maps::{self, Mapping};
use crate::pagemap::{Pagemap, move_pages};
use crate::{Addresses, Tier, page_size};

/// The bytes that no tier can take.
#[derive(Debug, Clone, Copy, Default)]
#[allow(missing_docs)]
pub struct Immovable {
    pub locked: u64,
    pub hugetlb: u64,
    /// Hugetlb pages that other processes map too.
    pub shared_hugetlb: u64,
}

/// One batch's pages.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Census {
    /// How many are in DRAM.
    pub fast: u32,
    /// How many are in the slow tier. A file's or shared memory's cannot be seen there if it is swap.
    pub slow: u32,
    /// From the first of them to past the last, in pages from the start of the batch.
    pub span: (u32, u32),
}

/// One segment.
#[derive(Debug, Clone, PartialEq)]
pub struct Layout {
    /// Each batch.
    pub batches: [Census; Batches::PER_SEGMENT],
    /// Those with a part in a mapping of a file or of shared memory.
    pub backed: Batches,
    /// Of those, the ones with a part in a file's.
    pub files: Batches,
    /// The parts that are mapped and may be moved, in order.
    pub movable: Vec<Addresses>,
}

impl Default for Layout {
    fn default() -> Self {
        Self {
            batches: [Census::default(); Batches::PER_SEGMENT],
            backed: Batches(0),
            files: Batches(0),
            movable: Vec::new(),
        }
    }
}

/// One process.
#[derive(Debug, Default)]
pub struct Survey {
    /// By first address.
    pub segments: BTreeMap<u64, Layout>,
    /// See [`Immovable`].
    pub immovable: Immovable,
}

/// Cuts a range at each multiple of `size`.
pub(crate) fn pieces(range: Addresses, size: u64) -> impl Iterator<Item = Addresses> {
    let next = move |start: u64| {
        (start < range.end).then(|| start..((start / size + 1) * size).min(range.end))
    };
    std::iter::successors(next(range.start), move |piece| next(piece.end))
}

/// Looks at the segments that have pages, and at those of `known` that are still mapped.
pub fn survey(pid: u32, batch: u64, tier: Tier, known: &[u64]) -> io::Result<Survey> {
    let (mut survey, page, size) =
        (Survey::default(), page_size(), batch * Batches::PER_SEGMENT as u64);
    let mappings = maps::movable(pid, &mut survey.immovable)?;
    if mappings.is_empty() {
        return Ok(survey);
    }
    survey.segments.extend(known.iter().map(|base| (*base, Layout::default())));
    let mut pagemap = Pagemap::open(pid)?;
    for Mapping { addresses, .. } in &mappings {
        pagemap.runs(addresses.clone(), |run, present| {
            // Pages in swap are none of a node tier's business.
            for piece in pieces(run, batch).filter(|_| present || tier == Tier::Swap) {
                let layout = survey.segments.entry(piece.start / size * size).or_default();
                let census = &mut layout.batches[(piece.start % size / batch) as usize];
                let (first, count) = (
                    (piece.start % batch / page) as u32,
                    ((piece.end - piece.start) / page) as u32,
                );
                if census.fast + census.slow == 0 {
                    census.span.0 = first;
                }
                census.span.1 = first + count;
                *if present { &mut census.fast } else { &mut census.slow } += count;
            }
        })?;
    }
    for Mapping { addresses, backed, file } in &mappings {
        for (base, layout) in
            survey.segments.range_mut(addresses.start / size * size..addresses.end)
        {
            let part = addresses.start.max(*base)..addresses.end.min(base + size);
            let batches =
                ((part.start - base) / batch) as usize..(part.end - base).div_ceil(batch) as usize;
            layout.files = layout.files | batches.clone().filter(|_| *file).collect();
            layout.backed = layout.backed | batches.filter(|_| *backed).collect();
            layout.movable.push(part);
        }
    }
    survey.segments.retain(|_, layout| !layout.movable.is_empty());

    if let Tier::Node(slow) = tier {
        for (base, layout) in &mut survey.segments {
            locate(pid, *base, batch, slow as i32, layout)?;
        }
    }
    Ok(survey)
}

/// Counts the pages that are on the slow node. Asking for a page's node is dear, so a batch whose
/// first and last pages are in the same tier is taken to be all there.
fn locate(pid: u32, base: u64, batch: u64, slow: i32, layout: &mut Layout) -> io::Result<()> {
    let page = page_size();
    let address =
        |index: usize, offset: u32| base + index as u64 * batch + u64::from(offset) * page;
    let mut batches: Vec<_> =
        layout.batches.iter_mut().enumerate().filter(|(_, census)| census.fast > 0).collect();
    let ends: Vec<u64> = batches
        .iter()
        .flat_map(|(index, census)| {
            [census.span.0, census.span.1 - 1].map(|end| address(*index, end))
        })
        .collect();
    for ((index, census), nodes) in batches.iter_mut().zip(move_pages(pid, &ends, None)?.chunks(2))
    {
        census.slow = match nodes.iter().filter(|node| **node == slow).count() {
            0 => 0,
            2 => census.fast,
            _ => {
                let pages: Vec<u64> =
                    (census.span.0..census.span.1).map(|offset| address(*index, offset)).collect();
                (move_pages(pid, &pages, None)?.iter().filter(|node| **node == slow).count() as u32)
                    .min(census.fast)
            }
        };
        census.fast -= census.slow;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_are_cut_at_batch_boundaries() {
        assert_eq!(pieces(3..25, 10).collect::<Vec<_>>(), [3..10, 10..20, 20..25]);
        assert_eq!(pieces(10..10, 10).count(), 0);
    }
}
