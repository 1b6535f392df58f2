//! `trimtab predict`: what a recording's tasks would get under other policies.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::json;
use trimtab_daemon::{Catalogue, Config, DEFAULT};
use trimtab_engine::recording;
use trimtab_link::Step;
use trimtab_policy::sched::wire::DEFAULT_BOUNDS;
use trimtab_policy::{CpuId, CpuSet, Span, Value};
use trimtab_subsystem::choice::{Choice, Setting};
use trimtab_subsystem::text::{Table, plain, report, rough};
use trimtab_tasks::{Outcome, Standing, Trial, Workload};

use crate::args::Predict;

/// The text leaves out the cgroups after these.
const CGROUPS_SHOWN: usize = 12;

/// A policy as it was asked for.
struct Entrant {
    label: String,
    choice: Choice,
    bounds: [Span; 3],
}

#[derive(Serialize)]
struct Prediction {
    /// As it was typed.
    label: String,
    #[serde(flatten)]
    choice: Choice,
    #[serde(flatten)]
    outcome: Outcome,
}

fn from_config(path: &str, catalogue: Catalogue) -> Result<(Choice, [Span; 3])> {
    #[derive(Deserialize)]
    struct Section {
        #[serde(flatten)]
        choice: Choice,
        class: Option<Value>,
        enclave: Option<Value>,
        deadline: Span,
        max_wait: Span,
        lag: Span,
    }

    let config = Value::try_from(Config::read(Path::new(path), catalogue)?)?;
    let section = config.get(DEFAULT).with_context(|| format!("{path} has no [sched] section"))?;
    let mut it: Section = section.clone().try_into()?;
    ensure!(
        it.enclave.is_none(),
        "{path} has enclaves, and a prediction is of one policy on every CPU"
    );
    it.choice.params.extend(it.class.map(|classes| ("class".to_owned(), classes)));
    Ok((it.choice, [it.deadline, it.max_wait, it.lag]))
}

/// A parameter belongs to the policy before it, in the same word or not.
fn entrants(words: &[String], catalogue: Catalogue) -> Result<Vec<Entrant>> {
    let mut all: Vec<Entrant> = Vec::new();
    let is_file = |word: &str| Path::new(word).is_file();
    let pieces = words.iter().flat_map(|word| {
        match is_file(word) || word.split(' ').next().is_some_and(|it| it.contains('=')) {
            true => vec![word.as_str()],
            false => word.split_whitespace().collect(),
        }
    });
    for word in pieces {
        if word.contains('=') && !is_file(word) {
            let last = all.last_mut().with_context(|| format!("{word} must follow its policy"))?;
            last.choice.set(&[word.parse::<Setting>().map_err(|cause| anyhow!(cause))?]);
            last.label += &format!(" {word}");
        } else {
            let (choice, bounds) = match word.to_lowercase().ends_with(".toml") {
                true => from_config(word, catalogue)?,
                false => (Choice::new(word, &[])?, DEFAULT_BOUNDS),
            };
            all.push(Entrant { label: word.to_owned(), choice, bounds });
        }
    }
    ensure!(!all.is_empty(), "name a policy to predict");
    for Entrant { choice, .. } in &all {
        choice.engine(catalogue.sched)?;
        let is_empty = choice.policy == "rules" && !choice.params.contains_key("class");
        ensure!(
            !is_empty,
            "`rules` has its classes from a config; name that file, as in rules.toml"
        );
    }
    Ok(all)
}

fn read(path: &Path) -> Result<Workload> {
    let mut reader = BufReader::new(File::open(path)?);
    if reader.fill_buf()?.starts_with(&recording::FORMAT.magic) {
        bail!("it has a policy's events, which are for `trimtab replay`; record with --tasks");
    }
    Workload::read(&mut reader)
}

fn predict(workload: &Workload, entrant: Entrant, catalogue: Catalogue) -> Result<Prediction> {
    let Entrant { label, choice, bounds } = entrant;
    let present: CpuSet = workload.host.cpus.iter().map(|cpu| CpuId(cpu[0])).collect();
    let classes = choice.params.get("class").and_then(Value::as_array).into_iter().flatten();
    for cpus in classes.filter_map(|class| class.get("cpus")?.clone().try_into::<CpuSet>().ok()) {
        ensure!(
            (cpus - present).is_empty(),
            "{label}: a class has CPUs {cpus}, but the recording has {present}"
        );
    }
    let (mut driver, mut seed) = (choice.engine(catalogue.sched)?.driver, Some(0));
    let policy = Box::new(move |now, events: &_, out: &mut _| {
        driver.step(Step { now, briefing: seed.take() }, events, out).map_err(|fault| fault.0)
    });
    let mut program = Command::new("/proc/self/exe");
    program.arg("machine");
    let outcome = workload.predict(program, Trial { policy, bounds });
    Ok(Prediction { outcome: outcome.map_err(|cause| anyhow!("{label}: {cause}"))?, label, choice })
}

fn describe(workload: &Workload, recorded: &Outcome, predictions: &[Prediction]) -> String {
    let (host, length) = (&workload.host, workload.length);
    let mut lines = vec![format!(
        "Simulated from {} of {} threads on {} CPUs, which ran under {}.\n",
        rough(length),
        workload.threads(),
        host.cpus.len(),
        plain(&host.scheduler)
    )];
    let weight = |it: &Standing| {
        it.cpu_share + it.wait_mean_ns.unwrap_or(0) as f64 * it.waits as f64 / length.0 as f64
    };
    let mut order: Vec<usize> = (0..recorded.cgroups.len()).collect();
    order.sort_by(|a, b| weight(&recorded.cgroups[*b]).total_cmp(&weight(&recorded.cgroups[*a])));
    let mut table = Table::new(&["CGROUP", "POLICY", "CPU SHARE", "WAITS", "MEAN", "P50", "P99"]);
    for index in order.iter().take(CGROUPS_SHOWN) {
        let predicted = predictions.iter().map(|it| (it.label.as_str(), &it.outcome));
        for (row, (label, outcome)) in
            [("as recorded", recorded)].into_iter().chain(predicted).enumerate()
        {
            let it = &outcome.cgroups[*index];
            let waits = [it.wait_mean_ns, it.wait_p50_ns, it.wait_p99_ns];
            let cells = [
                if row == 0 { it.cgroup.clone() } else { String::new() },
                label.to_owned(),
                format!("{:.1}%", 100.0 * it.cpu_share),
                it.waits.to_string(),
            ];
            table.row(
                cells
                    .into_iter()
                    .chain(waits.map(|ns| ns.map_or("-".to_owned(), |ns| rough(Span(ns))))),
            );
        }
    }
    lines.push(table.to_string());
    if order.len() > CGROUPS_SHOWN {
        lines.push(format!("--json has {} quieter cgroups too.", order.len() - CGROUPS_SHOWN));
    }
    for Prediction { label, outcome, .. } in predictions {
        let (label, covered) = (plain(label), Span(outcome.duration_ns));
        if covered.0 < length.0 - length.0 / 10 {
            lines.push(format!(
                "{label} covers {}: by then a busy thread had done all that was recorded of it.",
                rough(covered)
            ));
        }
        lines.extend(outcome.warnings.iter().map(|it| format!("warning: {label}: {}", plain(it))));
        lines.extend(outcome.fallback_ns.map(|at| {
            format!(
                "{label} owed a decision for too long, and the built-in plan took over after {}.",
                rough(Span(at))
            )
        }));
    }
    lines.extend(
        workload
            .damage
            .iter()
            .map(|it| format!("This is from the start of the file alone, since {it}.")),
    );
    lines.join("\n")
}

pub fn run(args: &Predict, json: bool, catalogue: Catalogue) -> Result<()> {
    let entrants = entrants(&args.policies, catalogue)?;
    let workload =
        read(&args.file).with_context(|| format!("cannot use {}", args.file.display()))?;
    let each = entrants.into_iter().map(|entrant| predict(&workload, entrant, catalogue));
    let (predictions, recorded) = (each.collect::<Result<Vec<_>>>()?, workload.as_recorded());
    let value = json!({
        "cpus": workload.host.cpus.len(),
        "threads": workload.threads(),
        "events": workload.events,
        "damage": workload.damage,
        "recorded_policy": workload.host.scheduler,
        "recorded": recorded,
        "predictions": predictions,
    });
    report(json, &value, || describe(&workload, &recorded, &predictions))
}
