//! Hooks the RDMA modules as they appear.

use std::path::Path;
use std::thread::JoinHandle;

use super::kernel::{Hooked, Kernel, MODULES};

#[derive(Default)]
enum State {
    #[default]
    Absent,
    Loading(JoinHandle<anyhow::Result<Hooked>>),
    Hooked(Hooked),
    Failed(String),
}

#[derive(Default)]
pub struct Modules([State; MODULES.len()]);

/// One that is built in has no state, and without parameters no folder either.
fn is_live(module: &str) -> bool {
    let folder = Path::new("/sys/module").join(module);
    let is_built_in = || match module {
        "ib_uverbs" => Path::new("/sys/class/infiniband_verbs").exists(),
        _ => folder.join("parameters").exists(),
    };
    std::fs::read_to_string(folder.join("initstate"))
        .map_or_else(|_| is_built_in(), |state| state.trim() == "live")
}

impl Modules {
    /// Returns once those that are loaded now have their hooks.
    pub fn present(kernel: &Kernel) -> Self {
        let mut modules = Self::default();
        modules.follow(kernel, true);
        modules.advance(kernel, false, true);
        modules
    }

    /// With `look`, it also looks for new ones.
    pub fn follow(&mut self, kernel: &Kernel, look: bool) {
        self.advance(kernel, look, false);
    }

    fn advance(&mut self, kernel: &Kernel, look: bool, wait: bool) {
        for ((module, hooks), state) in MODULES.into_iter().zip(&mut self.0) {
            *state = match std::mem::take(state) {
                State::Absent if look && is_live(module) => {
                    let hook = kernel.hooker(hooks);
                    let work = || {
                        trimtab_machinery::crew::set_nice(trimtab_machinery::station::bulk_nice());
                        hook()
                    };
                    let started = trimtab_machinery::crew::spawn("trimtab-hook", work);
                    started.map_or(State::Absent, State::Loading)
                }
                State::Loading(thread) if wait || thread.is_finished() => {
                    match thread.join().unwrap_or_else(|_| Err(anyhow::anyhow!("a panic"))) {
                        Ok(hooked) => {
                            tracing::info!("wake: watching {module}");
                            State::Hooked(hooked)
                        }
                        Err(error) => {
                            let failure = format!("cannot hook the module {module}: {error:#}");
                            tracing::warn!("wake: {failure}");
                            State::Failed(failure)
                        }
                    }
                }
                State::Failed(_) if look && !is_live(module) => State::Absent,
                same => same,
            };
        }
    }

    pub fn hooked(&self) -> Vec<String> {
        let hooked = MODULES.iter().zip(&self.0).filter(|(_, s)| matches!(s, State::Hooked(_)));
        hooked.map(|((module, _), _)| (*module).to_owned()).collect()
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        MODULES.iter().zip(&self.0).filter_map(|((module, _), state)| match state {
            State::Hooked(Hooked { by_kprobes: true, .. }) => Some(format!(
                "the module {module} takes no fentry hooks, as happens without BTF, so it has kprobes, which cost more"
            )),
            State::Failed(cause) => Some(cause.clone()),
            _ => None,
        })
    }
}
