//! `trimtab heatmap`: addresses across, and time down.

use std::io::IsTerminal;

use crate::mechanism::{Cell, Heat};
use anyhow::Result;
use crossterm::style::{Color, Stylize};
use serde::{Deserialize, Serialize};
use trimtab_policy::{Bytes, Span};

use trimtab_subsystem::control;
use trimtab_subsystem::text::{plain, report, rough};

const MARGIN: usize = 9;
const ADDRESS_EVERY: usize = 16;
const SHADES: [char; 5] = ['.', '░', '▒', '▓', '█'];

#[derive(clap::Subcommand)]
pub enum Command {
    /// Draw which of a tiered process's addresses were in use when, and in which tier
    Heatmap {
        /// A target's cgroup, or one below it
        cgroup: String,
        /// The process [default: the cgroup's largest]
        #[arg(long)]
        pid: Option<u32>,
    },
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "request", rename_all = "lowercase")]
pub enum Request {
    Heat { cgroup: String, pid: Option<u32>, width: usize },
}

fn shade(cell: &Cell) -> (char, Color) {
    let mostly_slow = cell.slow * 2 > cell.batches;
    match (cell.batches, cell.used) {
        (0, _) => (' ', Color::Reset),
        (_, 0) if mostly_slow => ('_', Color::Blue),
        (batches, used) => {
            let shade = SHADES[((used * 4).div_ceil(batches) as usize).min(4)];
            (
                shade,
                if mostly_slow {
                    Color::Blue
                } else if used > 0 {
                    Color::Red
                } else {
                    Color::Reset
                },
            )
        }
    }
}

fn draw(heat: &Heat, colour: bool) -> String {
    let mut text = format!(
        "process {} ({}), in batches of {}\n",
        heat.pid,
        plain(&heat.command),
        Bytes(heat.batch_bytes)
    );
    if heat.rows.is_empty() {
        return text + &format!("the first row comes within {}", rough(Span(heat.row_ns)));
    }
    let labels = heat
        .addresses
        .iter()
        .step_by(ADDRESS_EVERY)
        .map(|address| format!("|{address:<0$x}", ADDRESS_EVERY - 1));
    text += &format!("{:MARGIN$}{}\n", "", labels.collect::<String>().trim_end());
    for (age, row) in (0..heat.rows.len() as u64).rev().zip(&heat.rows) {
        let when = if age == 0 {
            "now".to_owned()
        } else {
            format!("-{}", rough(Span(heat.row_ns * age)))
        };
        let paint = |(shade, tint): (char, Color)| {
            if colour { shade.with(tint).to_string() } else { shade.to_string() }
        };
        text += &format!(
            "{when:>0$} {1}\n",
            MARGIN - 1,
            row.iter().map(shade).map(paint).collect::<String>()
        );
    }
    text + "_ idle in the slow tier   . idle in DRAM   ░▒▓█ a quarter to all of it in use"
}

pub fn run(cgroup: String, pid: Option<u32>, json: bool) -> Result<()> {
    let terminal = std::io::stdout().is_terminal();
    let columns = crossterm::terminal::size()
        .ok()
        .filter(|(columns, _)| terminal && *columns > 0)
        .map_or(80, |(columns, _)| usize::from(columns));
    let width = (columns.saturating_sub(MARGIN) / ADDRESS_EVERY).max(1) * ADDRESS_EVERY;
    let heat: Heat = control::ask(&Request::Heat { cgroup, pid, width })?;
    report(json, &heat, || draw(&heat, terminal && std::env::var_os("NO_COLOR").is_none()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cells_show_use_and_tier() {
        let row = [(8, 8, 0), (8, 1, 7), (8, 0, 0), (8, 0, 8)].map(|(batches, used, slow)| Cell {
            batches,
            used,
            slow,
        });
        let heat = Heat {
            pid: 7,
            command: "a\n".into(),
            batch_bytes: 1 << 18,
            row_ns: 9_600_000_000,
            addresses: vec![0x1000; 4],
            rows: vec![row.to_vec(); 2],
        };
        let expected = "process 7 (a\\n), in batches of 256KiB\n         |1000\n   -9.6s █░._\n     now █░._\n";
        assert!(draw(&heat, false).starts_with(expected), "{}", draw(&heat, false));
    }
}
