//! The wake program: its hooks, its reports and the maps of accepted decisions.

use std::collections::BTreeMap;
use std::os::fd::AsFd;

use libbpf_rs::skel::{OpenSkel, SkelBuilder};
use libbpf_rs::{Link, MapCore, MapFlags, MapHandle};
use zerocopy::IntoBytes;

use self::skeleton::{WakeSkel, WakeSkelBuilder};
use crate::abi::*;
use trimtab_machinery::bpf::{self, Pins, Records};
use trimtab_machinery::feed::{Feed, Partner, Side};
use trimtab_machinery::mapped::Mapped;
use trimtab_machinery::{Doing, Result, hooks};

#[allow(missing_docs, clippy::all, clippy::undocumented_unsafe_blocks)]
mod skeleton {
    include!(concat!(env!("OUT_DIR"), "/wake_skel.rs"));
}

/// Those in the kernel proper.
const HOOKS: [&str; 4] = ["trimtab_switch", "trimtab_irq_end", "trimtab_irq", "trimtab_waking"];
/// Without it, an interrupt that a network device shares may be moved.
const NAPI_HOOK: &str = "trimtab_napi";
/// Each module with its hooks. One that ends a note comes first, so that none is left standing.
pub const MODULES: [(&str, [&str; 2]); 4] = [
    ("ib_core", ["trimtab_cq_run", "trimtab_cq_due"]),
    ("ib_uverbs", ["trimtab_user_end", "trimtab_user"]),
    ("mlx5_ib", ["trimtab_devx_end", "trimtab_devx"]),
    ("rdma_rxe", ["trimtab_rxe_end", "trimtab_rxe"]),
];

/// For a module with no BTF, which fentry needs: the same hooks as kprobes.
fn as_kprobes(hooks: [&str; 2]) -> Option<[&'static str; 2]> {
    match hooks[1] {
        "trimtab_user" => Some(["trimtab_kuser_end", "trimtab_kuser"]),
        "trimtab_rxe" => Some(["trimtab_krxe_end", "trimtab_krxe"]),
        _ => None,
    }
}

/// A module's hooks.
pub struct Hooked {
    /// They also keep the module from being unloaded.
    pub _links: Vec<Link>,
    pub by_kprobes: bool,
}

pub struct Kernel {
    _links: Vec<Link>,
    _pins: Pins,
    _feed: Feed,
    skel: bpf::Loaded<WakeSkel<'static>>,
    reports: Records<tt_activity>,
    pub plan: Mapped<tt_wake_plan>,
    pub cpus: Mapped<tt_wake_cpu>,
    rules: BTreeMap<u64, u32>,
    /// [`Self::is_polled`] can tell.
    pub sees_polls: bool,
}

/// Loads and attaches these hooks, with these maps in place of new ones.
fn load(
    hooks: &[&str],
    maps: &[MapHandle],
) -> anyhow::Result<(bpf::Loaded<WakeSkel<'static>>, Vec<Link>)> {
    let mut skel = WakeSkelBuilder::default().open(bpf::storage())?;
    for mut program in skel.open_object_mut().progs_mut() {
        let wanted = hooks.iter().any(|hook| program.name() == *hook);
        program.set_autoload(wanted || (maps.is_empty() && program.name() == "trimtab_queues"));
    }
    for mut map in skel.open_object_mut().maps_mut() {
        if let Some(shared) = maps.iter().find(|shared| shared.name() == map.name()) {
            map.reuse_fd(shared.as_fd())?;
        }
    }
    let skel = skel.load()?;
    let object = libbpf_rs::skel::Skel::object(&skel);
    let programs = hooks.iter().flat_map(|hook| object.progs_mut().find(|p| p.name() == *hook));
    let links = programs.map(|program| program.attach()).collect::<libbpf_rs::Result<_>>()?;
    Ok((skel.into(), links))
}

impl Kernel {
    pub fn load() -> Result<Self> {
        Self::try_load().doing("load the wake program")
    }

    fn try_load() -> anyhow::Result<Self> {
        let ((mut skel, links), missing) = hooks::with_those_present(&[NAPI_HOOK], |more| {
            load(&[&HOOKS[..], more].concat(), &[])
        })?;
        let maps = &mut skel.maps;
        Ok(Self {
            _links: links,
            _feed: Feed::join(Partner::Wake, Side::Partner, &[&maps.wake_cpus])?,
            reports: Records::new(&maps.wake_reports)?,
            plan: Mapped::new(&maps.wake_plan)?,
            cpus: Mapped::new(&maps.wake_cpus)?,
            _pins: Pins::new(
                "wake",
                [
                    &mut maps.wake_plan,
                    &mut maps.wake_cpus,
                    &mut maps.wake_rules,
                    &mut maps.wake_irqs,
                    &mut maps.wake_polled,
                ],
            ),
            rules: BTreeMap::new(),
            sees_polls: missing.is_empty(),
            skel,
        })
    }

    /// What attaches a module's hooks. That takes long enough to want a thread of its own.
    pub fn hooker(
        &self,
        hooks: [&'static str; 2],
    ) -> impl FnOnce() -> anyhow::Result<Hooked> + Send + use<> {
        let maps = [&self.skel.maps.wake_cpus, &self.skel.maps.wake_queues];
        let maps: libbpf_rs::Result<Vec<_>> = maps.into_iter().map(MapHandle::try_from).collect();
        move || {
            let maps = maps?;
            let hook = |hooks: [&str; 2], by_kprobes| {
                load(&hooks, &maps).map(|(_, _links)| Hooked { _links, by_kprobes })
            };
            hook(hooks, false).or_else(|error| hook(as_kprobes(hooks).ok_or(error)?, true))
        }
    }

    pub fn take_reports(&self) -> Vec<tt_activity> {
        if let Err(error) = bpf::call(&self.skel.progs.trimtab_queues, 0u64) {
            tracing::debug!("wake: cannot read the queues: {error}");
        }
        self.reports.take()
    }

    /// Says how many did not fit.
    pub fn set_rules(&mut self, rules: BTreeMap<u64, u32>) -> usize {
        let (map, old) = (&self.skel.maps.wake_rules, std::mem::take(&mut self.rules));
        old.keys()
            .filter(|id| !rules.contains_key(id))
            .for_each(|id| _ = map.delete(id.as_bytes()));
        let (wanted, mut rules) = (rules.len(), rules);
        rules.retain(|id, rule| {
            old.get(id) == Some(rule)
                || map.update(id.as_bytes(), rule.as_bytes(), MapFlags::ANY).is_ok()
        });
        self.rules = rules;
        wanted - self.rules.len()
    }

    /// Whether a network device is polled after this interrupt.
    pub fn is_polled(&self, irq: u32) -> bool {
        self.skel
            .maps
            .wake_polled
            .lookup(irq.as_bytes(), MapFlags::ANY)
            .is_ok_and(|it| it.is_some())
    }

    /// For a number that has changed hands.
    pub fn forget_polls(&self, irq: u32) {
        let _ = self.skel.maps.wake_polled.delete(irq.as_bytes());
    }

    /// Says whether there was room.
    pub fn set_irq(&self, irq: u32, steering: Option<tt_steering>) -> bool {
        let map = &self.skel.maps.wake_irqs;
        match steering {
            Some(steering) => {
                map.update(irq.as_bytes(), steering.as_bytes(), MapFlags::ANY).is_ok()
            }
            None => {
                let _ = map.delete(irq.as_bytes());
                true
            }
        }
    }
}
