//! How much of what was demoted has got only as far as the swap cache.
//!
//! Pages that are paged out to a disk stay there until the kernel next reclaims, when they are the
//! first to go. Asking it to reclaim more than that, or before they are written, would take pages in use.

#[derive(Debug)]
pub struct SwapCache {
    /// Demoted since the last reading.
    pub demoted: u64,
    ours: u64,
    /// What is there for other reasons, such as having been read back.
    others: u64,
    unwritten: u64,
}

impl SwapCache {
    pub fn new(cached: u64) -> Self {
        Self { demoted: 0, ours: 0, others: cached, unwritten: 0 }
    }

    pub fn note(&mut self, cached: u64, unwritten: u64) {
        let at_most = self.ours + std::mem::take(&mut self.demoted);
        self.ours = cached.saturating_sub(self.others).min(at_most);
        (self.others, self.unwritten) = (cached - self.ours, unwritten);
    }

    /// What can be freed now, if it is at least this much. No byte is offered twice.
    pub fn take_freeable(&mut self, least: u64) -> Option<u64> {
        let freeable = self.ours.checked_sub(self.unwritten).filter(|bytes| *bytes >= least)?;
        self.ours -= freeable;
        Some(freeable)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_own_written_pages_are_freed_and_only_once() {
        let mut cache = SwapCache::new(5);
        let mut reading = |demoted, cached, unwritten| {
            cache.demoted += demoted;
            cache.note(cached, unwritten);
            cache.take_freeable(2)
        };
        // zram frees at once, and a disk takes its time.
        assert_eq!(reading(16, 5, 0), None);
        assert_eq!(reading(16, 21, 16), None);
        assert_eq!(reading(0, 21, 0), Some(16));
        // As much again has come as was freed.
        assert_eq!(reading(16, 21, 6), Some(10));
        assert_eq!(reading(0, 11, 0), Some(6));
        // Pages that were read back.
        assert_eq!(reading(0, 40, 0), None);
    }
}
