//! Finds one figure in what a command prints. docs/proving.md lists the forms.

use std::str::FromStr;

use anyhow::{Context, Result, anyhow, bail, ensure};
use regex_lite::Regex;
use serde_json::Value;

use super::units::{Quantity, Unit};

#[derive(Debug, Clone)]
pub enum Pick {
    /// The figure after this text or, failing that, under it.
    Label(String),
    Regex(Regex),
    /// A heading, and the start of a row.
    Column(String, Option<String>),
    /// Of the last line, from 1.
    Field(usize),
    /// A JSON pointer.
    Json(String),
}

fn pointer(path: &str) -> Result<String> {
    if path.starts_with('/') {
        return Ok(path.to_owned());
    }
    let step = Regex::new(r#""([^"]*)"|'([^']*)'|([^.\[\]]+)"#)?;
    let steps = step.captures_iter(path.strip_prefix('$').unwrap_or(path));
    let names = steps.filter_map(|step| Some(step.iter().skip(1).flatten().next()?.as_str()));
    Ok(names.map(|name| format!("/{}", name.replace('~', "~0").replace('/', "~1"))).collect())
}

impl FromStr for Pick {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        ensure!(!text.trim().is_empty(), "a metric cannot be empty");
        Ok(match text.split_once(':') {
            Some(("regex", pattern)) => {
                Self::Regex(Regex::new(pattern).with_context(|| format!("the metric {text}"))?)
            }
            Some(("json", path)) => Self::Json(pointer(path.trim())?),
            Some(("column", name)) => match (name.parse(), name.split_once('@')) {
                (Ok(0), _) => bail!("the first column is 1"),
                (Ok(index), _) => Self::Field(index),
                (_, Some((name, row))) => Self::Column(name.to_owned(), Some(row.to_owned())),
                _ => Self::Column(name.to_owned(), None),
            },
            _ => Self::Label(text.to_owned()),
        })
    }
}

/// The last unit that a text has in brackets, as fio's "clat (usec)" does.
fn bracketed(text: &str) -> Option<Unit> {
    text.rsplit('(').find_map(|piece| Unit::named(piece.split_once(')')?.0.trim()))
}

/// The unit at the end of a name such as `p99_latency_ms`.
fn suffixed(name: &str) -> Option<Unit> {
    Unit::named(name.rsplit_once('_')?.1).filter(|unit| unit.name.len() > 1 && unit.name != "min")
}

/// The figure at this place. A bare one takes the unit of its line, or of the heading over lines that begin with a bar.
fn figure_at(output: &str, at: usize) -> Option<Result<Quantity>> {
    let mut lines = output[..at].rsplit(['\n', '\r']);
    let heading = lines.find(|line| !line.trim_start().starts_with('|')).unwrap_or_default();
    let quantity = Quantity::leading(&output[at..])?;
    Some(quantity.map(|it| Quantity { unit: it.unit.or_else(|| bracketed(heading)), ..it }))
}

/// Each with the column at which it starts.
fn cells(line: &str) -> Vec<(usize, &str)> {
    let separator = [';', ',', '\t'].into_iter().find(|it| line.contains(*it)).unwrap_or(' ');
    let start = |cell: &str| cell.as_ptr() as usize - line.as_ptr() as usize;
    let each = line.split(separator).filter(|cell| separator != ' ' || !cell.is_empty());
    each.map(|cell| (start(cell), cell.trim().trim_matches('"'))).collect()
}

fn lines_of(output: &str) -> Vec<&str> {
    output.split(['\n', '\r']).filter(|line| !line.trim().is_empty()).collect()
}

/// `None` if no line has that heading.
fn column(output: &str, name: &str, row: Option<&str>) -> Option<Result<Quantity>> {
    let lines = lines_of(output);
    let place = |line: &str| cells(line).iter().position(|(_, cell)| *cell == name);
    let (top, index) =
        lines.iter().enumerate().rev().find_map(|(top, line)| Some((top, place(line)?)))?;
    let heading = cells(lines[top]);
    let width = cells(lines.get(top + 1)?).len();
    let rows = lines[top + 1..].iter().map(|line| cells(line)).take_while(|it| it.len() == width);
    let rows: Vec<_> = rows.filter(|it| row.is_none_or(|row| it[0].1.starts_with(row))).collect();
    let [row] = &rows[..] else {
        return Some(Err(anyhow!(
            "{} rows under {name:?} could be meant; name one by its start, as in column:{name}@GET",
            rows.len()
        )));
    };
    // A heading may have spaces in it, and then only the layout tells.
    let nearest = || row.iter().min_by_key(|(start, _)| start.abs_diff(heading[index].0));
    let (_, cell) = if width == heading.len() { row.get(index) } else { nearest() }?;
    let unit = suffixed(name).or_else(|| bracketed(lines[top.checked_sub(1)?]));
    let quantity = Quantity::leading(cell)
        .unwrap_or_else(|| Err(anyhow!("{cell:?} is under {name:?}, and is no number")));
    Some(quantity.map(|it| Quantity { unit: it.unit.or(unit), ..it }))
}

fn after_label(output: &str, label: &str) -> Result<Quantity> {
    ensure!(output.contains(label), "the command did not print {label:?}");
    // "p99" is not the start of "p999" or of "p99.9", and "99%" is not the end of "99.99%".
    let is_figure = |c: char| c.is_ascii_digit() || c == '.';
    let is_whole = |(at, _): &(usize, &str)| {
        let joins_before = label.starts_with(is_figure) && output[..*at].ends_with(is_figure);
        let after = &output[at + label.len()..];
        !(joins_before
            || label.ends_with(|c: char| c.is_ascii_digit()) && after.starts_with(is_figure))
    };
    let figure = |(at, _): (usize, &str)| {
        let rest = output[at + label.len()..].trim_start_matches([' ', '\t', ':', '=', '"', '[']);
        figure_at(output, output.len() - rest.len())
    };
    let found = output
        .rmatch_indices(label)
        .filter(is_whole)
        .find_map(figure)
        .or_else(|| column(output, label, None));
    found.with_context(|| format!("no number follows {label:?}, and none is under it"))?
}

/// Other lines may come before and after the JSON, as fio's notes do.
fn in_json(output: &str, pointer: &str) -> Result<Quantity> {
    let is_start = |(at, _): &(usize, &str)| *at == 0 || output[..*at].ends_with('\n');
    let mut documents = output.rmatch_indices(['{', '[']).filter(is_start).filter_map(|(at, _)| {
        serde_json::Deserializer::from_str(&output[at..]).into_iter::<Value>().next()?.ok()
    });
    let found = documents.find_map(|document| document.pointer(pointer).cloned());
    let value = found.with_context(|| format!("the command printed no JSON that has {pointer}"))?;
    let quantity =
        Quantity::leading(&value.as_str().map_or_else(|| value.to_string(), str::to_owned));
    quantity.with_context(|| format!("{pointer} is no number"))?
}

impl Pick {
    /// The last that the output has.
    pub fn find(&self, output: &str) -> Result<Quantity> {
        match self {
            Self::Label(label) => after_label(output, label),
            Self::Json(pointer) => in_json(output, pointer),
            Self::Column(name, row) => column(output, name, row.as_deref())
                .with_context(|| format!("the command printed no column {name:?}"))?,
            Self::Field(index) => {
                let line = lines_of(output).pop().context("the command printed nothing")?;
                let quantity =
                    cells(line).get(index - 1).and_then(|(_, cell)| Quantity::leading(cell));
                quantity.with_context(|| {
                    format!("column {index} of the last line is no number: {line:.80}")
                })?
            }
            Self::Regex(regex) => {
                let last = regex
                    .captures_iter(output)
                    .last()
                    .with_context(|| format!("nothing that the command printed matches {regex}"))?;
                let part = last.get(1).or(last.get(0)).context("the match is empty")?;
                // Alone first, since what follows may read as more of the number.
                let alone = Quantity::leading(part.as_str().trim()).with_context(|| {
                    format!("{regex} picks {:.40?}, which is no number", part.as_str())
                })??;
                let named = last.get(2).and_then(|it| Unit::named(it.as_str()));
                let around = || figure_at(output, part.start())?.ok()?.unit;
                Ok(Quantity { unit: alone.unit.or(named).or_else(around), ..alone })
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(output: &str, pick: &str) -> String {
        match pick.parse::<Pick>().and_then(|pick| pick.find(output)) {
            Ok(it) => format!("{}{}", it.number, it.unit.map_or(String::new(), |unit| unit.name)),
            Err(cause) => format!("{cause:#}"),
        }
    }

    #[test]
    fn reads_the_last_number_with_a_label_and_refuses_to_guess() {
        assert_eq!(read("p99: 1\n{\"p99\": 2.5e1, \"x\": 1}", "p99"), "25");
        assert_eq!(read("p99 1\np99.9 2\np999 3", "p99"), "1");
        assert_eq!(read("99% 1ms\n99.99% 2ms", "99%"), "1ms");
        assert_eq!(read("took 12.5ms.", "took"), "12.5ms");
        assert!(read("rate 1,234", "rate").contains("1,234"));
        assert!(read("", "rate").contains("did not print"));
        assert_eq!(read("a;7;x\n3;4;5\n", "column:2"), "4");
    }

    /// Each file is what that program printed in a guest.
    #[test]
    fn reads_what_real_programs_print() {
        for line in include_str!("outputs/expected").lines() {
            let [file, pick, expected] = line.split(" | ").collect::<Vec<_>>()[..] else {
                panic!("{line}")
            };
            let output = std::fs::read_to_string(format!("src/measure/outputs/{file}")).unwrap();
            assert_eq!(read(&output, pick), expected, "{line}");
        }
    }
}
