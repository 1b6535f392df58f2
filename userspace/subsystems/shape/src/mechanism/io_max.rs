//! A flow's line in io.max.
//!
//! The kernel limits reads and writes apart, so a flow's limit is divided between them by what it
//! does. Each write also starts the kernel's slice anew, so small changes are not written.

use super::meter::{Amounts, Limits};
use super::place::Disk;
use trimtab_machinery::Result;
use trimtab_machinery::cgroups::Cgroup;
use trimtab_machinery::journal::{Journal, Part, Setting, is_gone};

const KEYS: [[&str; 2]; 2] = [["riops", "wiops"], ["rbps", "wbps"]];
const UNLIMITED: &str = "rbps=max wbps=max riops=max wiops=max";
/// A way that the flow does not use keeps this much on top, so that it can begin to.
const IDLE_WAY: f64 = 0.05;
/// The kernel takes no less.
const LEAST: [f64; 2] = [2.0, 4096.0];
const TICKS_TO_A_DIVISION: u32 = 3;

/// How one limit is divided between reads and writes.
pub struct Division {
    writes: f64,
    done: [f64; 2],
    seconds: f64,
}

impl Division {
    fn parts(&self) -> [f64; 2] {
        [1.0 - self.writes, self.writes].map(|part| part.max(IDLE_WAY))
    }

    fn revise(&mut self, limit: f64) {
        let (parts, seconds) = (self.parts(), std::mem::take(&mut self.seconds));
        let used = std::mem::take(&mut self.done).map(|done| done / (limit * seconds));
        let wanted = match [0, 1].map(|way| used[way] >= 0.95 * parts[way]) {
            [true, true] if self.writes < 0.5 => (parts[1] * 1.25).min(0.5),
            [true, true] => 1.0 - (parts[0] * 1.25).min(0.5),
            [true, false] => used[1] * 1.1,
            [false, true] => 1.0 - used[0] * 1.1,
            _ if used == [0.0; 2] => self.writes,
            _ => used[1] / (used[0] + used[1]),
        };
        self.writes = wanted.clamp(0.0, 1.0);
    }
}

pub struct IoMax {
    setting: Setting,
    divisions: [Division; 2],
    ticks: u32,
    /// The kernel splits a request that is larger than this, and counts each piece as an operation.
    largest: f64,
    /// The pieces in its latest reads, and in its latest writes.
    pieces: [f64; 2],
    /// What we last wrote, as numbers and as text.
    written: Option<([[f64; 2]; 2], String)>,
    /// Why the limit is not in force.
    pub obstacle: Option<String>,
}

/// The kernel rounds a limit down to a whole number in each tenth of a second, which would break a promise.
fn in_whole_slices(limit: f64) -> f64 {
    if limit > 10.0 { (limit / 10.0).ceil() * 10.0 } else { limit }
}

fn value(line: &str, key: &str) -> f64 {
    let text = line.split(' ').find_map(|word| word.strip_prefix(key)?.strip_prefix('='));
    text.and_then(|text| text.parse().ok()).unwrap_or(f64::INFINITY)
}

impl IoMax {
    pub fn new(cgroup: &Cgroup, disk: &Disk, reads: f64) -> Self {
        let part = Part::Line { key: disk.number.clone(), absent: UNLIMITED.to_owned() };
        Self {
            setting: cgroup.setting("io.max").part(part),
            divisions: [(); 2].map(|()| Division {
                writes: 1.0 - reads,
                done: [0.0; 2],
                seconds: 0.0,
            }),
            ticks: 0,
            largest: disk.queue("max_sectors_kb").map_or(f64::INFINITY, |kib| kib as f64 * 1024.0),
            pieces: [1.0; 2],
            written: None,
            obstacle: None,
        }
    }

    pub fn note(&mut self, done: Amounts, seconds: f64, limits: Limits) {
        self.ticks += 1;
        let [ops, bytes] = done;
        for way in (0..2).filter(|way| ops[*way] > 0.0) {
            self.pieces[way] = (bytes[way] / ops[way] / self.largest).ceil().max(1.0);
        }
        for ((division, done), limit) in self.divisions.iter_mut().zip(done).zip(limits) {
            division.done = [0, 1].map(|way| division.done[way] + done[way]);
            division.seconds += seconds;
            if self.ticks.is_multiple_of(TICKS_TO_A_DIVISION) {
                division.revise(limit.unwrap_or(f64::INFINITY));
            }
        }
    }

    /// Brings the file within `tolerance` of these limits. With `look`, it is read even if nothing has
    /// changed. Says whether it wrote; an error is the journal's.
    pub fn enforce(
        &mut self,
        limits: Limits,
        tolerance: f64,
        look: bool,
        journal: &mut Journal,
    ) -> Result<bool> {
        let wanted = [0, 1].map(|unit| {
            let limit = limits[unit].unwrap_or(f64::INFINITY);
            let (parts, pieces) = (self.divisions[unit].parts(), [self.pieces, [1.0; 2]][unit]);
            [0, 1].map(|way| {
                in_whole_slices((limit * parts[way] * pieces[way]).max(LEAST[unit]).round())
            })
        });
        let is_near = |(ours, theirs): (&f64, &f64)| {
            ours == theirs || (ours / theirs - 1.0).abs() <= tolerance
        };
        let is_fresh = (self.written.as_ref()).is_some_and(|(written, _)| {
            written.as_flattened().iter().zip(wanted.as_flattened()).all(is_near)
        });
        if !look && (is_fresh || self.obstacle.is_some()) {
            return Ok(false);
        }
        let Ok(present) = self.setting.read() else {
            self.obstacle = Some(
                "it has no io controller; enable it in the parent's cgroup.subtree_control".into(),
            );
            self.written = None;
            return Ok(false);
        };
        let original = journal.original(&self.setting).unwrap_or(&present).to_owned();
        match &self.written {
            Some((_, ours)) if *ours == present && is_fresh => return Ok(false),
            // The guardian, and systemd on a reload, put the original back.
            Some((_, ours))
                if ![ours, journal.original(&self.setting).unwrap_or(ours), UNLIMITED]
                    .contains(&&*present) =>
            {
                self.obstacle =
                    Some("someone else has set its io.max; clear that, or reload".into());
                return journal.forget(&self.setting).map(|()| false);
            }
            _ => {}
        }
        // A limit that the cgroup had is a ceiling.
        let words = [1, 0]
            .into_iter()
            .flat_map(|unit| [0, 1].map(|way| (KEYS[unit][way], wanted[unit][way])));
        let words = words.map(|(key, limit)| match limit.min(value(&original, key)) {
            // The kernel takes this many operations for no limit.
            limit if limit.is_infinite() || (key.ends_with("iops") && limit >= u32::MAX.into()) => {
                format!("{key}=max")
            }
            limit => format!("{key}={limit}"),
        });
        let line = words.collect::<Vec<_>>().join(" ");
        journal.intend(&self.setting, &present, &line)?;
        self.obstacle = self.setting.write(&line, true).err().map(|error| match is_gone(&error) {
            true => "its cgroup or its disk has gone".to_owned(),
            false => format!("the kernel refuses its io.max: {error}"),
        });
        self.written = self.obstacle.is_none().then_some((wanted, line));
        Ok(self.obstacle.is_none())
    }

    /// Takes a line that someone else has set for the cgroup's own limit.
    pub fn reclaim(&mut self) {
        if self.obstacle.take().is_some() {
            self.written = None;
        }
    }

    pub fn restore(self, journal: &mut Journal) -> Result<()> {
        journal.restore(&[&self.setting])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What a flow gets each way of a limit of 100, once it has settled.
    fn settle(offer: impl Fn([f64; 2]) -> [f64; 2]) -> [f64; 2] {
        let mut division = Division { writes: 0.0, done: [0.0; 2], seconds: 0.0 };
        for _ in 0..40 {
            (division.done, division.seconds) =
                (offer(division.parts().map(|part| part * 100.0)), 1.0);
            division.revise(100.0);
        }
        offer(division.parts().map(|part| part * 100.0)).map(f64::round)
    }

    #[test]
    fn a_limit_is_divided_as_the_flow_needs() {
        assert_eq!(settle(|[reads, _]| [reads, 0.0]), [100.0, 0.0]);
        assert_eq!(settle(|[_, writes]| [0.0, writes]), [0.0, 100.0]);
        assert_eq!(settle(|both| both), [50.0, 50.0]);
        assert_eq!(settle(|[reads, writes]| [reads, writes.min(20.0)]), [78.0, 20.0]);
        let coupled =
            settle(|[reads, writes]| [0.7, 0.3].map(|part| part * (reads / 0.7).min(writes / 0.3)));
        assert!((95.0..=100.0).contains(&(coupled[0] + coupled[1])), "{coupled:?}");
    }
}
