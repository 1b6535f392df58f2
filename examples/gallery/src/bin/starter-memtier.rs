//! A tiering policy to copy and change: a batch goes once many scans running have found it idle.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;

use trimtab_policy::memtier::{Batches, Event, Memtier, Pace, Segment, SegmentId};
use trimtab_policy::{Decisions, Policy, Time, params};

params! {
    struct Params {
        /// How many scans running must find a batch idle. There are 32 in an epoch.
        patience: u32 = 32 => 1..=100_000,
    }
}

struct Starter {
    params: Params,
    /// Where each segment's batches are, and how many scans running have found each idle.
    segments: BTreeMap<SegmentId, (Segment, [u32; Batches::PER_SEGMENT])>,
}

impl Policy for Starter {
    type Subsystem = Memtier;
    type Params = Params;
    const NAME: &str = "starter";
    const PURPOSE: &str =
        "Demotes what scans keep finding idle, and promotes what they find in use.";

    fn new(params: Params, _seed: u64) -> Self {
        Self { params, segments: BTreeMap::new() }
    }

    fn event(&mut self, _now: Time, event: &Event, out: &mut Decisions<Memtier>) {
        match *event {
            Event::Segment(segment) => {
                self.segments.entry(segment.id).or_insert((segment, [0; _])).0 = segment;
                out.scan(segment.id, segment.fast | segment.slow, Pace(2));
            }
            Event::Gone(id) => _ = self.segments.remove(&id),
            Event::Scanned { segment: id, looked, hit } => {
                let Some((segment, idle)) = self.segments.get_mut(&id) else { return };
                looked.iter().for_each(|at| idle[at] += 1);
                let cold: Batches =
                    looked.iter().filter(|at| idle[*at] >= self.params.patience).collect();
                // Counting afresh keeps a batch that is refused, or refaults, from going again at once.
                (hit | cold).iter().for_each(|at| idle[at] = 0);
                out.place(id, (cold - hit) & segment.fast, hit & segment.slow);
            }
            _ => {}
        }
    }
}

fn main() -> std::process::ExitCode {
    trimtab_engine::serve::<Starter>()
}

#[cfg(test)]
mod tests {
    use trimtab_policy::memtier::{Bench, Load, Target};

    use super::*;

    #[test]
    fn the_cold_batches_go_and_the_hot_ones_stay() {
        let mut bench = Bench::new::<Starter>(Params::default(), Target::default());
        let heap = bench.add(Load::hot((0..16).collect()));
        bench.run(Target::default().epoch * 2);
        assert_eq!(bench.slow(heap), (16..64).collect());
        assert_eq!(bench.outcome().slow_uses, 0);
    }
}
