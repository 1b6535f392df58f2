//! `top` on a terminal: what is drawn, and what the keys do.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Result;
use crossterm::event::{self, Event, KeyCode, KeyModifiers};
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::widgets::{self, Block, Padding, Paragraph, Row, TableState, Wrap};
use ratatui::{DefaultTerminal, Frame};
use trimtab_machinery::now;
use trimtab_policy::Span;
use trimtab_subsystem::report::Pane;
use trimtab_subsystem::text::plain;

use super::sampler::{Reading, Sampler};
use crate::args::Sort;
use crate::commands::why;

struct Screen {
    /// Or why there is none.
    reading: Result<Reading, String>,
    lists: Vec<(Pane, Vec<String>)>,
    sort: Sort,
    /// The list and the row that Enter opens.
    cursor: (usize, usize),
    /// A cgroup's path, and its `why`.
    opened: Option<(String, String)>,
}

fn block(title: &str, footer: &str) -> Block<'static> {
    let spaced =
        |text: &str| if text.is_empty() { String::new() } else { format!(" {} ", plain(text)) };
    Block::bordered()
        .padding(Padding::horizontal(1))
        .title(spaced(title).bold().cyan())
        .title_bottom(spaced(footer).dim())
}

fn draw_pane(frame: &mut Frame<'_>, area: Rect, pane: &Pane, chosen: Option<usize>) {
    let widths =
        pane.table.widths().into_iter().map(|width| Constraint::Length(width.max(6) as u16));
    let rows = pane.table.rows.iter().map(|row| Row::new(row.clone()));
    let table = widgets::Table::new(rows, widths)
        .header(Row::new(pane.table.heading.clone()).bold())
        .row_highlight_style(Style::new().reversed())
        .column_spacing(2);
    frame.render_stateful_widget(
        table.block(block(&pane.title, &pane.footer)),
        area,
        &mut TableState::new().with_selected(chosen),
    );
}

impl Screen {
    fn draw(&self, frame: &mut Frame<'_>) {
        let reading = match (&self.opened, &self.reading) {
            (Some((path, text)), _) => {
                let text = Paragraph::new(text.as_str()).wrap(Wrap { trim: false });
                return frame.render_widget(
                    text.block(block(&format!("why {path}"), "Esc goes back")),
                    frame.area(),
                );
            }
            (None, Err(notice)) => {
                return frame.render_widget(block(notice, "q quits"), frame.area());
            }
            (None, Ok(reading)) => reading,
        };
        let fixed = reading
            .subsystems
            .iter()
            .map(|pane| Constraint::Length(pane.table.rows.len() as u16 + 3));
        let areas = Layout::vertical(fixed.chain([
            Constraint::Fill(1),
            Constraint::Fill(1),
            Constraint::Length(1),
        ]))
        .split(frame.area());
        let lists =
            self.lists.iter().enumerate().map(|(index, (pane, _))| {
                (pane, (index == self.cursor.0).then_some(self.cursor.1))
            });
        for ((pane, chosen), area) in
            reading.subsystems.iter().map(|pane| (pane, None)).chain(lists).zip(areas.iter())
        {
            draw_pane(frame, *area, pane, chosen);
        }
        let other = if self.sort == Sort::Use { "w sorts by wait" } else { "u sorts by use" };
        frame.render_widget(
            format!(" {other}, Tab and arrows choose, Enter says why, q quits").dim(),
            areas[areas.len() - 1],
        );
    }

    fn arrange(&mut self) {
        self.lists = self.reading.iter_mut().flat_map(|reading| reading.lists(self.sort)).collect();
    }

    fn open(&mut self, path: String) {
        let text = why::ask(&path)
            .map_or_else(|error| plain(&format!("{error:#}")), |notes| why::describe(&notes));
        self.opened = Some((path, text));
    }

    /// Returns whether to go on.
    fn press(&mut self, key: KeyCode) -> bool {
        let (list, row) = self.cursor;
        let paths = self.lists.get(list).map_or(&[][..], |(_, paths)| paths);
        let last = paths.len().saturating_sub(1);
        match key {
            KeyCode::Esc | KeyCode::Enter if self.opened.is_some() => self.opened = None,
            KeyCode::Char('q') | KeyCode::Esc => return false,
            KeyCode::Char(key @ ('u' | 'w')) => {
                self.sort = if key == 'w' { Sort::Wait } else { Sort::Use };
                self.arrange();
            }
            KeyCode::Tab => self.cursor = (1 - list, 0),
            KeyCode::Up | KeyCode::Char('k') => self.cursor.1 = row.min(last).saturating_sub(1),
            KeyCode::Down | KeyCode::Char('j') => self.cursor.1 = (row + 1).min(last),
            KeyCode::Enter => {
                paths.get(row.min(last)).cloned().into_iter().for_each(|path| self.open(path))
            }
            _ => {}
        }
        true
    }
}

pub fn watch(
    terminal: &mut DefaultTerminal,
    mut sampler: Sampler,
    interval: Span,
    sort: Sort,
    stop: &AtomicBool,
) -> Result<()> {
    let mut screen = Screen {
        reading: Err("measuring".to_owned()),
        lists: Vec::new(),
        sort,
        cursor: (0, 0),
        opened: None,
    };
    let mut due = now() + interval.min(Span::millis(300));
    while !stop.load(Ordering::Relaxed) {
        if due <= now() {
            // The daemon may be restarting; the view waits for it.
            screen.reading = sampler.read().map_err(|error| format!("{error:#}"));
            screen.arrange();
            screen.opened.take().into_iter().for_each(|(path, _)| screen.open(path));
            due = now() + interval;
        }
        terminal.draw(|frame| screen.draw(frame))?;
        if event::poll(Duration::from((due - now()).min(Span::secs(1))))?
            && let Event::Key(key) = event::read()?
            && ((key.code, key.modifiers) == (KeyCode::Char('c'), KeyModifiers::CONTROL)
                || !screen.press(key.code))
        {
            break;
        }
    }
    Ok(())
}
