//! What the warm mechanism has seen and done. The JSON's fields are a contract.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use trimtab_machinery::cgroups::Cgroup;
use trimtab_machinery::{Remark, now};
use trimtab_policy::Span;
use trimtab_policy::warm::Refusal;

use super::Warmer;
use super::target::Target;

trimtab_machinery::counters! {
    /// Over all targets.
    pub struct Counters {
        /// Calls to idle targets.
        calls,
        /// Those that were expected.
        expected_calls,
        /// Guesses that were acted on.
        guesses,
        /// Those after which no call came.
        wrong_guesses,
        /// What was brought back.
        fetched_bytes,
        /// The part of that which was sent away again unused.
        wasted_bytes,
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TargetStats {
    pub cgroup: String,
    pub state: String,
    pub calls: u64,
    pub expected: u64,
    pub wrong: u64,
    pub known_bytes: u64,
    /// What it had mapped at the last look.
    pub resident_bytes: Option<u64>,
    pub hooks: u64,
    /// Connections that began with a remembered window.
    pub windows: u64,
    /// Why it was last not wholly warmed.
    pub failure: Option<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct WarmStats {
    #[serde(flatten)]
    pub counters: Counters,
    pub refused: BTreeMap<Refusal, u64>,
    pub left_out: Vec<String>,
    /// By cgroup.
    pub targets: Vec<TargetStats>,
}

/// How far the warming of some targets has come.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    pub busy: bool,
    pub known_bytes: u64,
    pub fetched_bytes: u64,
    pub failure: Option<String>,
}

impl Progress {
    pub(super) fn of<'a>(targets: impl Iterator<Item = &'a Target>) -> Self {
        targets.fold(Self::default(), |sum, it| Self {
            busy: sum.busy || it.is_fetching(),
            known_bytes: sum.known_bytes + it.known.0,
            fetched_bytes: sum.fetched_bytes + it.warmed.map_or(0, |(_, bytes)| bytes.0),
            failure: sum.failure.or_else(|| it.failure.clone()),
        })
    }
}

impl Target {
    fn is_unpredictable(&self) -> bool {
        self.credit.refusal(Span::ZERO, now()).is_some()
    }

    fn state(&self) -> &'static str {
        match () {
            () if self.is_fetching() => "warming",
            () if self.expectation.is_some() => "expecting",
            () if self.is_called => "called",
            () if self.is_unpredictable() => "unpredictable",
            () => "idle",
        }
    }
}

impl Warmer {
    /// For `status`.
    pub fn stats(&self) -> WarmStats {
        let describe = |it: &Target| TargetStats {
            cgroup: format!("/{}", it.cgroup.path),
            state: it.state().to_owned(),
            calls: it.calls,
            expected: it.expected,
            wrong: it.wrong,
            known_bytes: it.known.0,
            resident_bytes: it.resident.map(|it| it.0),
            hooks: it.hooks.len() as u64,
            windows: self.kernel.targets.read(it.slot as usize).windows,
            failure: it.failure.clone(),
        };
        let mut targets: Vec<TargetStats> = self.targets.values().map(describe).collect();
        targets.sort_by(|a, b| a.cgroup.cmp(&b.cgroup));
        let (counters, refused, left_out) =
            (self.counters.clone(), self.refused.clone(), self.left_out.clone());
        WarmStats { counters, refused, left_out, targets }
    }

    /// For `why`.
    pub fn explain(&self, cgroup: &Cgroup) -> Vec<Remark> {
        let Some(it) = self.targets.values().find(|it| it.cgroup.holds(&cgroup.path)) else {
            return Vec::new();
        };
        let record = format!(
            "of its {} calls, {} were expected, and {} guesses were wrong; its calls touch {:.1}",
            it.calls, it.expected, it.wrong, it.known
        );
        let decision = match it.is_unpredictable() {
            true => "is warmed only on request for now",
            false if self.observing => "would be warmed when a call is expected",
            false => "is warmed when a call is expected",
        };
        let last = it.warmed.map(|(at, bytes)| {
            let reason = it.failure.as_deref().unwrap_or("a call was expected");
            Remark::new(Some(at), format!("got {bytes:.1} back"), reason)
        });
        [Remark::new(None, decision, record)].into_iter().chain(last).collect()
    }
}
