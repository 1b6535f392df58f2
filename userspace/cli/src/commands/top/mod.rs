//! `trimtab top`: a pane to each subsystem, one for the cgroups and one for the threads.

mod sampler;
mod screen;

use std::io::IsTerminal;

use anyhow::{Result, ensure};
use trimtab_policy::Span;
use trimtab_subsystem::text::{self, plain};

use crate::args::Sort;
use sampler::Sampler;

pub fn run(interval: Span, once: bool, sort: Sort, json: bool) -> Result<()> {
    ensure!(interval >= Span::millis(100), "the interval must be at least 100ms");
    let mut sampler = Sampler::new()?;
    if !once && !json && std::io::stdout().is_terminal() {
        let stop = super::interruption()?;
        let watched = screen::watch(&mut ratatui::try_init()?, sampler, interval, sort, &stop);
        ratatui::restore();
        return watched;
    }
    loop {
        std::thread::sleep(interval.into());
        let mut reading = sampler.read()?;
        let lists = reading.lists(sort).map(|(pane, _)| pane);
        let panes: Vec<_> = reading.subsystems.iter().chain(&lists).collect();
        text::report(json, &panes, || {
            panes
                .iter()
                .map(|pane| {
                    format!("{}\n{}{}\n\n", plain(&pane.title), pane.table, plain(&pane.footer))
                })
                .collect()
        })?;
        if once {
            return Ok(());
        }
    }
}
