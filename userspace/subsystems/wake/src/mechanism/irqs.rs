//! The interrupts that carry completions, and moving them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use trimtab_policy::wake::{Irq, Refusal};
use trimtab_policy::{CpuId, Pattern, Span, Time};

use super::Waker;
use crate::abi::tt_steering;
use trimtab_machinery::Result;
use trimtab_machinery::journal::Setting;

const DWELL: Span = Span::millis(500);

#[derive(Default)]
pub struct Interrupt {
    pub name: String,
    pub named: bool,
    /// Where we last put it, and when.
    pub steered: Option<(CpuId, Time)>,
    /// Why it is not ours to move.
    pub obstacle: Option<Refusal>,
    /// BPF had no room for it.
    pub is_left_out: bool,
}

fn affinity(irq: Irq) -> Setting {
    let folder = format!("/proc/irq/{}", irq.0);
    Setting::new(&Path::new(&folder).join("smp_affinity_list"), None)
}

/// The handlers' names, as in /proc/interrupts.
pub fn name_of(irq: Irq) -> String {
    let actions = std::fs::read_to_string(format!("/sys/kernel/irq/{}/actions", irq.0));
    actions.unwrap_or_default().trim().to_owned()
}

fn matching(patterns: &[String]) -> BTreeSet<Irq> {
    let folders = patterns.first().and_then(|_| std::fs::read_dir("/sys/kernel/irq").ok());
    let all = folders.into_iter().flatten().flatten();
    all.filter_map(|folder| folder.file_name().to_str()?.parse().ok().map(Irq))
        .filter(|irq| {
            let is_named = |name| patterns.iter().any(|glob| Pattern::level_matches(glob, name));
            name_of(*irq).split(',').any(is_named)
        })
        .collect()
}

/// The number and the name of each interrupt that a pattern matches.
pub fn interrupts_named(pattern: &str) -> Vec<String> {
    matching(&[pattern.to_owned()])
        .into_iter()
        .map(|irq| format!("{} {}", irq.0, name_of(irq)))
        .collect()
}

pub type Interrupts = BTreeMap<Irq, Interrupt>;

impl Waker {
    pub(super) fn note_irq(&mut self, irq: Irq) -> &mut Interrupt {
        let new = || Interrupt { name: name_of(irq), ..Interrupt::default() };
        self.irqs.entry(irq).or_insert_with(new)
    }

    fn publish_irq(&mut self, irq: Irq) {
        let shown = self.irqs.get(&irq).filter(|it| it.named || it.steered.is_some());
        let steering = shown.map(|it| tt_steering {
            named: it.named.into(),
            steered: it.steered.is_some().into(),
            cpu: it.steered.map_or(0, |(cpu, _)| cpu.0),
            pad: 0,
        });
        let fits = self.kernel.set_irq(irq.0, steering);
        self.irqs.entry(irq).and_modify(|it| it.is_left_out = !fits);
    }

    /// Finds the interrupts that the config names, and forgets any whose number has changed hands.
    pub(super) fn follow_irqs(&mut self) -> Result<()> {
        let (named, known) = (matching(&self.named), self.irqs.keys().copied().collect());
        for irq in named.union(&known) {
            if self.irqs.get(irq).is_some_and(|it| it.name != name_of(*irq)) {
                self.irqs.remove(irq);
                self.kernel.forget_polls(irq.0);
                self.custody
                    .journal
                    .iter_mut()
                    .try_for_each(|journal| journal.restore(&[&affinity(*irq)]))?;
            }
            if let Some(it) = self.irqs.get_mut(irq).filter(|_| self.kernel.is_polled(irq.0)) {
                it.obstacle = Some(Refusal::Shared);
                if let (Some(_), Some(journal)) = (it.steered.take(), &mut self.custody.journal) {
                    journal.restore(&[&affinity(*irq)])?;
                }
            }
            if named.contains(irq) || self.irqs.contains_key(irq) {
                self.note_irq(*irq).named = named.contains(irq);
            }
            self.publish_irq(*irq);
        }
        Ok(())
    }

    /// The kernel rewrites the affinity of an interrupt whose only CPU goes, and never puts it back.
    pub(super) fn release_offline_irqs(&mut self) -> Result<()> {
        let known: Vec<Irq> = self.irqs.keys().copied().collect();
        for irq in known {
            let steered = self.irqs.get_mut(&irq).map(|it| &mut it.steered);
            let left = steered.and_then(|it| it.take_if(|(cpu, _)| !self.online.contains(*cpu)));
            let Some((cpu, _)) = left else { continue };
            let setting = affinity(irq);
            if let (Some(journal), Ok(present)) = (&mut self.custody.journal, setting.read()) {
                journal.intend(&setting, &cpu.0.to_string(), &present)?;
                journal.restore(&[&setting])?;
            }
            self.publish_irq(irq);
        }
        Ok(())
    }

    pub(super) fn steer(&mut self, irq: Irq, cpu: CpuId, now: Time) -> Result<Option<Refusal>> {
        let Some(it) = self.irqs.get_mut(&irq) else { return Ok(Some(Refusal::Unknown)) };
        if !self.online.contains(cpu) {
            return Ok(Some(Refusal::Offline));
        }
        it.obstacle = it.obstacle.or(self.kernel.is_polled(irq.0).then_some(Refusal::Shared));
        if it.obstacle.is_some() || it.steered.is_some_and(|(_, at)| now - at < DWELL) {
            return Ok(it.obstacle.or(Some(Refusal::TooSoon)));
        }
        if let Some(journal) = &mut self.custody.journal {
            let (setting, after) = (affinity(irq), cpu.0.to_string());
            let Ok(before) = setting.read() else { return Ok(Some(Refusal::Unknown)) };
            // The guardian puts the original back while we hang.
            let is_ours = |(ours, _): (CpuId, Time)| {
                before == ours.0.to_string() || journal.original(&setting) == Some(&before)
            };
            if it.steered.is_none_or(is_ours) {
                journal.intend(&setting, &before, &after)?;
                if setting.write(&after, false).is_err() {
                    // A CPU may also be out of vectors, but then an earlier move has worked.
                    it.obstacle = it.steered.is_none().then_some(Refusal::Fixed);
                    return Ok(Some(Refusal::Fixed));
                }
            } else {
                journal.forget(&setting)?;
                (it.steered, it.obstacle) = (None, Some(Refusal::Taken));
                self.publish_irq(irq);
                return Ok(Some(Refusal::Taken));
            }
        }
        it.steered = Some((cpu, now));
        self.steerings += 1;
        self.publish_irq(irq);
        Ok(None)
    }
}
