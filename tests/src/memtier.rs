//! Slow tiers and workloads for the memtier subsystem.

use rustix::process::Signal;

use crate::cgroup::Cgroup;
use crate::guest::{Process, sh, wait_for};
use crate::load::hotset::Report;

pub const KDAMONDS: &str = "/sys/kernel/mm/damon/admin/kdamonds";
pub const DAMON_STAT: &str = "/sys/module/damon_stat/parameters/enabled";

/// Swap that lasts as long as a test. Make it before the workloads, so that it outlasts them.
pub struct Zram;

impl Zram {
    pub fn new(mib: u32) -> Self {
        sh(&format!("modprobe zram && echo {mib}M >/sys/block/zram0/disksize && mkswap -q /dev/zram0 && swapon /dev/zram0")).ok();
        Self
    }
}

impl Drop for Zram {
    fn drop(&mut self) {
        sh("swapoff /dev/zram0; echo 1 >/sys/block/zram0/reset");
    }
}

/// As [`reclaiming`], with only whole batches moved.
pub fn config(slow: &str, rest: &str) -> String {
    reclaiming(slow, &format!("reclaim = false\n{rest}"))
}

/// A config for the cgroup `db`, with `rest` under its `[[memtier.target]]`.
pub fn reclaiming(slow: &str, rest: &str) -> String {
    format!("[[memtier.target]]\ncgroup = 'db'\nslow = '{slow}'\nepoch = '2s'\n{rest}\n")
}

impl Cgroup {
    /// Starts `trimtab-load hotset` in it.
    pub fn hotset(&self, args: &str) -> Process {
        Process::ready(&self.enter(&format!("trimtab-load hotset {args}")))
    }
}

impl Process {
    /// Where a hot set's pages are, by its own look at them.
    pub fn placement(&mut self) -> Report {
        self.signal(Signal::USR2);
        serde_json::from_str(&self.line()).expect("a report")
    }

    /// Waits until its cold pages are away and its hot ones are not.
    #[track_caller]
    pub fn await_placed(&mut self) {
        let mut next_look = 0;
        wait_for("cold pages to leave, and hot ones to stay", || {
            // Looking is dear, and makes the workload miss a pass.
            next_look += 1;
            (next_look % 6 == 1)
                .then(|| self.placement())
                .filter(|report| report.cold_away > 0.95 && report.hot_away < 0.01)
        });
    }

    /// Ends a hot set, and checks that every page holds what was written.
    #[track_caller]
    pub fn verify(self) {
        assert_eq!(self.finish::<Report>().corrupt, 0);
    }
}
