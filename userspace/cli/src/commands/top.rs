//! `trimtab top`: a pane to each subsystem, and one for the cgroups.

use std::collections::HashMap;
use std::io::IsTerminal;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Result, ensure};
use crossterm::event::{self, Event, KeyCode, KeyModifiers};
use ratatui::layout::{Constraint, Layout};
use ratatui::style::Stylize;
use ratatui::widgets::{self, Block, Padding, Row};
use ratatui::{DefaultTerminal, Frame};
use trimtab_machinery::cgroups::Cgroup;
use trimtab_machinery::now;
use trimtab_policy::{Span, Time};

use trimtab_daemon::Status;
use trimtab_subsystem::control::{self, Request};
use trimtab_subsystem::report::Pane;
use trimtab_subsystem::text::{self, Table, plain};

const CGROUPS_SHOWN: usize = 60;
const PATH_WIDTH: usize = 56;

/// Turns each reading into panes, against the one before.
struct Sampler {
    at: Time,
    status: Status,
    /// Microseconds of CPU time, by cgroup id.
    usage: HashMap<u64, u64>,
}

impl Sampler {
    fn new() -> Result<Self> {
        let mut sampler =
            Self { at: now(), status: control::ask(&Request::Status)?, usage: HashMap::new() };
        sampler.cgroups(Span::secs(1));
        Ok(sampler)
    }

    fn panes(&mut self) -> Result<Vec<Pane>> {
        let status: Status = control::ask(&Request::Status)?;
        let window = now() - std::mem::replace(&mut self.at, now());
        let mut panes = status.panes(&self.status, window);
        panes.push(self.cgroups(window));
        self.status = status;
        Ok(panes)
    }

    fn cgroups(&mut self, window: Span) -> Pane {
        let root = Cgroup::root();
        let (mut pending, mut busy): (Vec<Cgroup>, Vec<(u64, Cgroup)>) =
            (root.iter().cloned().collect(), Vec::new());
        // Below a cgroup that has used nothing, nothing has changed, so most of a large tree is not read.
        while let Some(cgroup) = pending.pop() {
            let Some(usage) = cgroup.usage_usec() else { continue };
            let before = self.usage.insert(cgroup.id, usage);
            if before != Some(usage) {
                pending.extend(cgroup.children());
                busy.push((usage.saturating_sub(before.unwrap_or(usage)), cgroup));
            }
        }
        busy.sort_by(|(a, first), (b, second)| b.cmp(a).then_with(|| first.cmp(second)));

        let mut table = Table::new(&["CGROUP", "CPU%", "WEIGHT", "LIMIT%"]);
        for (used, cgroup) in busy.iter().filter(|(used, _)| *used > 0).take(CGROUPS_SHOWN) {
            let percent = |max: String| {
                let (quota, period) = max.trim().split_once(' ')?;
                Some(format!(
                    "{:.0}",
                    100.0 * quota.parse::<f64>().ok()? / period.parse::<f64>().ok()?
                ))
            };
            let excess = cgroup.path.chars().count().saturating_sub(PATH_WIDTH);
            table.row([
                format!(
                    "{}{}",
                    if excess > 0 { "…" } else { "/" },
                    cgroup.path.chars().skip(excess).collect::<String>()
                ),
                format!("{:.1}", *used as f64 * 1e5 / window.0 as f64),
                cgroup.read("cpu.weight").map_or("-".to_owned(), |weight| weight.trim().to_owned()),
                cgroup.read("cpu.max").and_then(percent).unwrap_or_else(|| "-".to_owned()),
            ]);
        }
        Pane {
            title: "cgroups".to_owned(),
            table,
            footer: root.err().map_or(String::new(), |error| error.to_string()),
        }
    }
}

fn draw(frame: &mut Frame<'_>, panes: &[Pane]) {
    let height = |(index, pane): (usize, &Pane)| match index + 1 == panes.len() {
        true => Constraint::Fill(1),
        false => Constraint::Length(pane.table.rows.len() as u16 + 3),
    };
    let areas = Layout::vertical(panes.iter().enumerate().map(height)).split(frame.area());
    for (pane, area) in panes.iter().zip(areas.iter()) {
        let spaced =
            |text: &str| if text.is_empty() { String::new() } else { format!(" {} ", plain(text)) };
        let block = Block::bordered()
            .padding(Padding::horizontal(1))
            .title(spaced(&pane.title).bold().cyan())
            .title_bottom(spaced(&pane.footer).dim());
        let widths =
            pane.table.widths().into_iter().map(|width| Constraint::Length(width.max(6) as u16));
        let rows = pane.table.rows.iter().map(|row| Row::new(row.clone()));
        let table = widgets::Table::new(rows, widths)
            .header(Row::new(pane.table.heading.clone()).bold())
            .column_spacing(2);
        frame.render_widget(table.block(block), *area);
    }
}

fn watch(
    terminal: &mut DefaultTerminal,
    mut sampler: Sampler,
    interval: Span,
    stop: &AtomicBool,
) -> Result<()> {
    let notice =
        |title: String| vec![Pane { title, table: Table::default(), footer: "q quits".to_owned() }];
    let (mut panes, mut due) =
        (notice("measuring".to_owned()), now() + interval.min(Span::millis(300)));
    while !stop.load(Ordering::Relaxed) {
        if due <= now() {
            // The daemon may be restarting; the view waits for it.
            panes = sampler.panes().unwrap_or_else(|error| notice(format!("{error:#}")));
            due = now() + interval;
        }
        terminal.draw(|frame| draw(frame, &panes))?;
        if event::poll(Duration::from((due - now()).min(Span::secs(1))))?
            && let Event::Key(key) = event::read()?
            && (matches!(key.code, KeyCode::Char('q') | KeyCode::Esc)
                || (key.code, key.modifiers) == (KeyCode::Char('c'), KeyModifiers::CONTROL))
        {
            break;
        }
    }
    Ok(())
}

pub fn run(interval: Span, once: bool, json: bool) -> Result<()> {
    ensure!(interval >= Span::millis(100), "the interval must be at least 100ms");
    let mut sampler = Sampler::new()?;
    if !once && !json && std::io::stdout().is_terminal() {
        let stop = Arc::new(AtomicBool::new(false));
        for signal in signal_hook::consts::TERM_SIGNALS {
            signal_hook::flag::register(*signal, Arc::clone(&stop))?;
        }
        let watched = watch(&mut ratatui::try_init()?, sampler, interval, &stop);
        ratatui::restore();
        return watched;
    }
    loop {
        std::thread::sleep(interval.into());
        let panes = sampler.panes()?;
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
