//! What people read. Names of cgroups, tasks and policies come from others, and stay text here.

use std::io::{ErrorKind, Write};

use serde::Serialize;
use trimtab_policy::Span;

/// In characters.
const WIDEST: usize = 60;

/// Standard output was closed.
#[derive(Debug, thiserror::Error)]
#[error("nobody is reading")]
pub struct ReaderGone;

fn is_hidden(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{061c}' | '\u{feff}')
}

/// Spells out the characters that would steer a terminal or turn a line around.
pub fn plain(text: &str) -> String {
    text.chars()
        .map(|c| if is_hidden(c) { c.escape_default().to_string() } else { c.to_string() })
        .collect()
}

/// Takes the middle out of a name that would not fit in a column.
pub fn fit(name: &str) -> String {
    let length = name.chars().count();
    if length <= WIDEST {
        return name.to_owned();
    }
    name.chars()
        .take(WIDEST / 3)
        .chain(['…'])
        .chain(name.chars().skip(length + 1 + WIDEST / 3 - WIDEST))
        .collect()
}

/// Like `println!`, but a closed pipe is no panic.
pub fn print(text: &str) -> anyhow::Result<()> {
    match writeln!(std::io::stdout(), "{}", text.trim_end_matches('\n')) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Err(ReaderGone.into()),
        written => Ok(written?),
    }
}

/// One line of JSON. JSON itself escapes only the lowest control characters; this does the rest.
pub fn json(value: &impl Serialize) -> anyhow::Result<String> {
    let escape =
        |c: char| if is_hidden(c) { format!("\\u{:04x}", c as u32) } else { c.to_string() };
    Ok(serde_json::to_string(value)?.chars().map(escape).collect())
}

/// Prints a result in the form that was asked for.
pub fn report(
    as_json: bool,
    value: &impl Serialize,
    human: impl FnOnce() -> String,
) -> anyhow::Result<()> {
    print(&if as_json { json(value)? } else { human() })
}

/// A length of time, to three figures.
pub fn rough(span: Span) -> String {
    let unit = 10u64.pow(span.0.checked_ilog10().unwrap_or(0).saturating_sub(2));
    Span(span.0.saturating_add(unit / 2) / unit * unit).to_string()
}

/// An amount of memory, rounded.
pub fn size(bytes: u64) -> String {
    format!("{:.1}", trimtab_policy::Bytes(bytes))
}

/// Rows under a heading.
#[derive(Debug, Default, Serialize)]
pub struct Table {
    /// The columns' titles, if they have any.
    pub heading: Vec<String>,
    /// The cells, which are plain.
    pub rows: Vec<Vec<String>>,
}

impl Table {
    /// With no rows.
    pub fn new(heading: &[&str]) -> Self {
        Self { heading: heading.iter().map(|title| plain(title)).collect(), rows: Vec::new() }
    }

    /// Adds a row, and makes its cells plain.
    pub fn row<S: AsRef<str>>(&mut self, cells: impl IntoIterator<Item = S>) {
        self.rows.push(cells.into_iter().map(|cell| plain(cell.as_ref())).collect());
    }

    /// Adds a row of two cells, unless there is nothing to say.
    pub fn fact(&mut self, title: &str, text: &str) {
        if !text.is_empty() {
            self.row([title, text]);
        }
    }

    /// As text, with another table below it unless that has no rows.
    pub fn above(&self, other: &Self) -> String {
        if other.rows.is_empty() { self.to_string() } else { format!("{self}\n{other}") }
    }

    /// Each column's, in characters.
    pub fn widths(&self) -> Vec<usize> {
        let columns = self.lines().map(Vec::len).max().unwrap_or(0);
        let width = |column: usize| {
            self.lines().filter_map(|row| row.get(column)).map(|cell| cell.chars().count()).max()
        };
        (0..columns).filter_map(width).collect()
    }

    fn lines(&self) -> impl Iterator<Item = &Vec<String>> {
        [&self.heading].into_iter().filter(|heading| !heading.is_empty()).chain(&self.rows)
    }
}

impl std::fmt::Display for Table {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let widths = self.widths();
        for row in self.lines() {
            // The last column pushes nothing aside, and may be a sentence.
            let pad = |(index, cell): (usize, &String)| match index + 1 < widths.len() {
                true => format!("{:1$}", fit(cell), widths[index].min(WIDEST)),
                false => cell.clone(),
            };
            let cells: Vec<String> = row.iter().enumerate().map(pad).collect();
            writeln!(f, "{}", cells.join("  ").trim_end())?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_cannot_steer_a_terminal() {
        let name = "a\x1b[2J\u{9b}\u{202e}я";
        assert_eq!(plain(name), r"a\u{1b}[2J\u{9b}\u{202e}я");
        assert_eq!(json(&name).unwrap(), r#""a\u001b[2J\u009b\u202eя""#);
        assert_eq!(serde_json::from_str::<String>(&json(&name).unwrap()).unwrap(), name);
    }

    #[test]
    fn a_long_name_keeps_its_ends_and_widens_no_row() {
        let mut table = Table::new(&["NAME", "N"]);
        table.row([format!("a{}z", "я".repeat(253)), "1".into()]);
        assert!(table.to_string().lines().all(|line| line.chars().count() == WIDEST + 3));
        assert!(table.to_string().contains("\naя") && table.to_string().ends_with("яz  1\n"));
    }

    #[test]
    fn times_keep_three_figures() {
        assert_eq!(
            [0, 999, 12_345, 1_999_999].map(|ns| rough(Span(ns))),
            ["0s", "999ns", "12.3us", "2ms"]
        );
    }
}
