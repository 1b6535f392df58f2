//! `trimtab trial`: the present scheduler and another in turns, on live traffic.
//!
//! The daemon lends the scheduler to this connection, and takes it back however the connection ends.

use std::io::{BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;
use serde_json::json;
use signal_hook::consts::{SIGINT, SIGTERM};
use trimtab_daemon::{Catalogue, Status};
use trimtab_machinery::now;
use trimtab_policy::Span;
use trimtab_subsystem::choice::Choice;
use trimtab_subsystem::control::{self, PATIENCE, Request, Turn};
use trimtab_subsystem::report::EngineKind;
use trimtab_subsystem::text::{Table, plain, report};
use trimtab_subsystem_sched::Scheduling;

use crate::args::{Better, Trial};
use crate::measure::command;
use crate::measure::source::Source;
use crate::measure::statistics::Difference;

const CONFIDENCE: f64 = 0.99;
/// Stopping early needs more, since it is considered after every pair.
const EARLY_CONFIDENCE: f64 = 0.999;
/// A trial goes on until it has tried so many pairs, however long they take.
const LEAST_PAIRS: usize = 4;
const MOST_SILENCES: i32 = 3;
const USUAL_SLICES: u64 = 40;
const SLICES: std::ops::RangeInclusive<Span> = Span::millis(250)..=Span::secs(3600);
/// Over a week of the longest usual slice.
const MOST_SLICES: u64 = 25_000;
/// One part in this many of a slice is left for the last policy's queues to drain.
const SETTLING: u64 = 5;

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Better,
    Worse,
    Unclear,
}

struct Loan(BufReader<UnixStream>);

impl Loan {
    fn turn(&mut self, turn: Turn) -> Result<()> {
        self.0
            .get_ref()
            .write_all(&[turn as u8])
            .context("the daemon has ended the trial, or has gone away")?;
        control::read_reply(&mut self.0, PATIENCE)
    }
}

/// The daemon closes its side once it has its own policy back.
fn give_back(mut socket: &UnixStream) {
    let _ = socket.shutdown(Shutdown::Write).and_then(|()| socket.read_to_end(&mut Vec::new()));
}

impl Drop for Loan {
    fn drop(&mut self) {
        give_back(self.0.get_ref());
    }
}

fn stop_on_signals(loan: &Loan) -> Result<()> {
    let (mut signals, socket) =
        (signal_hook::iterator::Signals::new([SIGINT, SIGTERM])?, loan.0.get_ref().try_clone()?);
    std::thread::spawn(move || {
        signals.forever().next();
        give_back(&socket);
        command::abandon();
        eprintln!("error: interrupted; the scheduler is as it was");
        std::process::exit(1)
    });
    Ok(())
}

/// Why the policy that was given the top level does not have it, if so.
fn lapse() -> Result<Option<String>> {
    let status: Status = control::ask(&Request::Status)?;
    let lost = status.of::<Scheduling>().filter(|it| it.top.engine == EngineKind::Fallback);
    Ok(lost
        .map(|it| it.top.stats.last_fallback.clone().or(it.last_exit.clone()).unwrap_or_default()))
}

fn judge(pairs: &[[f64; 2]], confidence: f64, better: Better) -> Verdict {
    match Difference::of(pairs, confidence)
        .filter(|_| pairs.len() >= LEAST_PAIRS)
        .and_then(|it| it.rises())
    {
        None => Verdict::Unclear,
        Some(rises) if rises == (better == Better::Higher) => Verdict::Better,
        Some(_) => Verdict::Worse,
    }
}

fn slice(args: &Trial) -> Span {
    let usual = Span(args.duration.0 / USUAL_SLICES).clamp(*SLICES.start(), Span::secs(30));
    args.slice.unwrap_or(usual)
}

/// Returns the figures of the present and the new side, and whether it stopped early.
fn alternate(
    args: &Trial,
    sides: [&Choice; 2],
    loan: &mut Loan,
    source: &mut Source,
) -> Result<(Vec<[f64; 2]>, bool)> {
    let (slice, began, better) = (slice(args), now(), args.better.unwrap_or(Better::Lower));
    let (choice, patience) = (sides[1], source.patience(slice));
    let progress = ProgressBar::new(args.duration.0)
        .with_style(ProgressStyle::with_template("{bar:30} {percent}% {msg}")?);
    let (mut pairs, mut tried, mut silences) = (Vec::new(), 0, 0);
    while tried < LEAST_PAIRS || now() - began + slice < args.duration {
        // Neither the order nor the length can keep in step with the load.
        let length = Span(fastrand::u64(slice.0 * 3 / 4..=slice.0 * 5 / 4));
        let (first, mut figures) = (usize::from(fastrand::bool()), [None; 2]);
        for side in [first, 1 - first] {
            loan.turn([Turn::Present, Turn::New][side])?;
            std::thread::sleep(Span(length.0 / SETTLING).into());
            figures[side] = source.measure(
                Span(length.0 - length.0 / SETTLING),
                patience,
                args.percentile / 100.0,
            )?;
            if let Some(cause) = (!sides[side].is_kernel()).then(lapse).transpose()?.flatten() {
                bail!("{} has failed, so the trial is over: {cause}", sides[side].policy);
            }
            progress.set_position((now() - began).0);
        }
        tried += 1;
        // Such a pair is left out, which must not hide that the new side stalls the service.
        silences += i32::from(figures[1].is_none()) - i32::from(figures[0].is_none());
        ensure!(
            silences < MOST_SILENCES.max(tried as i32 / 4),
            "the metric keeps having nothing to count under {}, so the trial is over; if traffic is just sparse, lengthen --slice",
            choice.policy
        );
        pairs.extend(figures[0].zip(figures[1]).map(<[f64; 2]>::from));
        ensure!(
            tried < LEAST_PAIRS || !pairs.is_empty(),
            "the metric has had nothing to count; is there traffic, and is --slice long enough?"
        );
        if judge(&pairs, EARLY_CONFIDENCE, better) == Verdict::Worse {
            return Ok((pairs, true));
        }
        progress.set_message(
            Difference::of(&pairs, CONFIDENCE).map_or(String::new(), |it| in_words(&it)),
        );
    }
    // So that a swap by someone else in the last slice is not missed.
    loan.turn(Turn::Present).map(|()| (pairs, false))
}

fn in_words(
    Difference { change_percent, interval_percent: [low, high], .. }: &Difference,
) -> String {
    format!("{change_percent:+.1}% (99% interval {low:+.1}% to {high:+.1}%)")
}

pub fn run(args: &Trial, json: bool, catalogue: Catalogue) -> Result<()> {
    let mut choice = super::policy_in(&args.policy)?;
    choice.set(&args.params);
    choice.respell(catalogue.sched);
    if !choice.is_kernel() {
        choice.engine(catalogue.sched)?;
    }
    ensure!(
        args.slice.is_none_or(|it| SLICES.contains(&it)),
        "choose a slice from {} to {}",
        SLICES.start(),
        SLICES.end()
    );
    ensure!(
        args.duration.0 / slice(args).0 <= MOST_SLICES,
        "a trial can have at most {MOST_SLICES} slices; shorten --duration, or lengthen --slice"
    );
    ensure!(
        0.0 < args.percentile && args.percentile < 100.0,
        "choose a percentile between 0 and 100"
    );
    let mut source = Source::open(args.metric.as_deref(), &args.command, args.better.is_some())?;
    // A slice can have two readings, and the time between them.
    let patience = source.patience(slice(args)) * 3;
    let (present, connection): (Choice, _) =
        control::open(&Request::Try { choice: choice.clone(), patience })?;
    let mut loan = Loan(connection);
    stop_on_signals(&loan)?;
    let (pairs, stopped_early) = alternate(args, [&present, &choice], &mut loan, &mut source)?;

    let better = args.better.unwrap_or(Better::Lower);
    let (verdict, difference) =
        (judge(&pairs, CONFIDENCE, better), Difference::of(&pairs, CONFIDENCE));
    let difference =
        difference.context("only one pair of slices has had traffic; try for longer")?;
    let kept = args.keep && verdict == Verdict::Better;
    if kept {
        loan.turn(Turn::Keep)?;
    }
    drop(loan);

    let side = |index: usize, choice: &Choice| {
        let samples: Vec<f64> = pairs.iter().map(|pair| pair[index]).collect();
        json!({ "policy": choice.policy, "params": choice.params, "mean": difference.means[index], "samples": samples })
    };
    let value = json!({
        "present": side(0, &present), "new": side(1, &choice), "unit": source.unit(), "pairs": pairs.len(),
        "change_percent": difference.change_percent, "interval_percent": difference.interval_percent, "confidence": CONFIDENCE,
        "verdict": verdict, "stopped_early": stopped_early, "kept": kept,
    });
    report(json, &value, || {
        let (old, new, mut table) =
            (plain(&present.policy), plain(&choice.policy), Table::default());
        for (index, (role, name)) in [("present", &old), ("new", &new)].into_iter().enumerate() {
            let mean = difference.means[index];
            table.row([
                role,
                name,
                &format!("{mean:.0$}{1}", super::decimals(mean), source.unit()),
            ]);
        }
        let direction = if better == Better::Higher { "higher" } else { "lower" };
        let outcome = match verdict {
            Verdict::Better if kept => format!(
                "{new} is better, and is in charge until the next reload. Put it in the config to keep it."
            ),
            Verdict::Better => {
                format!("{new} is better. {old} is back in charge; --keep would have kept {new}.")
            }
            Verdict::Worse if stopped_early => format!(
                "{new} is clearly worse, so the trial stopped early. {old} is back in charge."
            ),
            Verdict::Worse => format!("{new} is worse. {old} is back in charge."),
            Verdict::Unclear => format!("There is no clear difference. {old} is back in charge."),
        };
        format!(
            "{table}{} over {} pairs of slices; {direction} is better.\n{outcome}",
            in_words(&difference),
            pairs.len()
        )
    })
}
