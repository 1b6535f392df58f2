//! The subcommands of `trimtab`. The short ones are here.

mod advise;
mod check;
mod compare;
mod contest;
mod exercises;
mod loader;
mod new_policy;
mod predict;
mod record;
mod reload;
mod self_test;
pub mod sudo;
mod top;
mod trace;
mod trial;
mod why;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Result, anyhow, bail, ensure};
use clap::{ArgMatches, CommandFactory, FromArgMatches, Subcommand};
use serde_json::json;
use trimtab_policy::Param;

use crate::args::{self, Cli, Command, Run};
use trimtab_daemon::Status;
use trimtab_daemon::{Catalogue, DEFAULT, Daemon, SUBSYSTEMS, Source, Visitor, doctor};
use trimtab_subsystem::choice::{Choice, Setting};
use trimtab_subsystem::control::{self, Request};
use trimtab_subsystem::text::{Table, plain, report};
use trimtab_subsystem::{Home, Mode, Policies};

/// Runs the command if it is a subsystem's own.
struct Dispatcher<'a>(&'a ArgMatches, Option<Result<()>>);

impl Visitor for Dispatcher<'_> {
    fn visit<H: Home>(&mut self, _: Policies<H>) {
        if self.0.subcommand_name().is_some_and(H::Command::has_subcommand) {
            let command = H::Command::from_arg_matches(self.0).map_err(Into::into);
            self.1 = Some(command.and_then(|command| H::run(command, self.0.get_flag("json"))));
        }
    }
}

pub fn run(matches: &ArgMatches, catalogue: Catalogue) -> Result<()> {
    if let Some(result) = catalogue.each(Dispatcher(matches, None)).1 {
        return result;
    }
    let Cli { command, json } = Cli::from_arg_matches(matches)?;
    match command {
        Command::Run(Run { config, sched, set, link, observe, verbose }) => {
            crate::logging::start(verbose);
            let mode = if observe { Mode::Observe } else { Mode::Enforce };
            Daemon::start(
                Source { file: config, policy: sched, settings: set, link },
                mode,
                catalogue,
            )?
            .serve()
        }
        Command::Status => status(json),
        Command::Swap { subsystem, policy, params, enclave } => {
            let choice = Choice::new(&policy, &params)?;
            ensure!(
                choice.is_program()
                    || !Path::new(&policy).is_file()
                    || listings(catalogue)?.iter().any(|listing| listing.name == policy),
                "for the program {policy}, write ./{policy}"
            );
            let (swapped, chosen) = (subsystem.clone(), choice.clone());
            let old: Choice =
                control::ask(&Request::Swap { subsystem: swapped, enclave, choice: chosen })?;
            let said = format!("{} replaces {}", choice.policy, old.policy);
            report_change(
                json,
                json!({ "from": old, "to": choice }),
                &said,
                Some(&subsystem),
                Vec::new(),
            )
        }
        Command::Reload { dry_run } => reload::run(dry_run, json),
        Command::Check { file, live } => check::run(&file, live, json, catalogue),
        Command::Doctor { self_test: false } => doctor(json),
        Command::Doctor { self_test: true } => self_test::run(json, catalogue),
        Command::Policies => policies(json, catalogue),
        Command::Top { interval, once, sort } => top::run(interval, once, sort, json),
        Command::Why { what } => why::run(&what, json),
        Command::Advise { duration } => advise::run(duration, json, catalogue),
        Command::Trial(args) => trial::run(&args, json, catalogue),
        Command::Trace { file, duration } => trace::run(&file, duration, json),
        Command::Record(args) if args.tasks => record::record_tasks(&args, json),
        Command::Record(args) => record::record(&args, json),
        Command::Replay(args) => record::replay(&args, json, catalogue),
        Command::Predict(args) => predict::run(&args, json, catalogue),
        Command::NewPolicy(args) => new_policy::run(&args, json),
        Command::Machine => trimtab_tasks::serve_machine(),
        Command::Compare(args) => compare::run(&args, json, catalogue),
        Command::Loader(command) => loader::run(&command, json),
        Command::Restore => trimtab_daemon::restore().and_then(|settings| {
            report(json, &json!({ "restored": true, "settings": settings }), || {
                format!("settings put back: {settings}; nothing of Trimtab's is left")
            })
        }),
        Command::Guard { journal, owner } => {
            crate::logging::start(false);
            trimtab_machinery::journal::guard(&journal, owner);
            Ok(())
        }
        Command::Export { folder, user, writable } => {
            trimtab_daemon::serve_export(&folder, &user, writable)
        }
        Command::Generate { folder } => generate(&folder),
    }
}

/// Set once the user has asked the command to end.
fn interruption() -> Result<Arc<AtomicBool>> {
    let stop = Arc::new(AtomicBool::new(false));
    for signal in signal_hook::consts::TERM_SIGNALS {
        signal_hook::flag::register(*signal, Arc::clone(&stop))?;
    }
    Ok(stop)
}

/// A policy with any parameters in the same word. The path of a program may have spaces.
fn policy_in(word: &str) -> Result<Choice> {
    let words: Vec<&str> =
        if Path::new(word).is_file() { vec![word] } else { word.split_whitespace().collect() };
    let settings =
        words.iter().skip(1).map(|word| word.parse().map_err(|cause| anyhow!("{word}: {cause}")));
    Choice::new(words.first().unwrap_or(&""), &settings.collect::<Result<Vec<Setting>>>()?)
}

/// How many decimals give a number four figures.
fn decimals(number: f64) -> usize {
    (3 - number.abs().max(1e-6).log10().floor() as i32).max(0) as usize
}

fn warn(warnings: &[impl AsRef<str>]) {
    warnings.iter().for_each(|warning| eprintln!("warning: {}", plain(warning.as_ref())));
}

/// Says what a swap or a reload has done, and warns of harm and of what it names that matches nothing.
fn report_change(
    json: bool,
    mut value: serde_json::Value,
    said: &str,
    subsystem: Option<&str>,
    harms: Vec<String>,
) -> Result<()> {
    // The change is made, whether or not the daemon answers again.
    let mut warnings = control::ask::<Status>(&Request::Status).unwrap_or_default().warnings;
    warnings.retain(|warning| warning.starts_with(subsystem.unwrap_or_default()));
    let warnings = [harms, warnings].concat();
    warn(&warnings);
    value["warnings"] = warnings.into();
    report(json, &value, || plain(said))
}

fn status(json: bool) -> Result<()> {
    let status: Status = control::ask(&Request::Status)?;
    report(json, &status, || {
        let mut summaries = status.summaries();
        summaries.extend(status.warnings.iter().map(|it| format!("warning: {}", plain(it))));
        if summaries.is_empty() {
            "the daemon runs, with every subsystem off".to_owned()
        } else {
            summaries.join("\n")
        }
    })?;
    ensure!(status.failures.is_empty(), "{}", status.failures.join("; "));
    Ok(())
}

fn doctor(json: bool) -> Result<()> {
    let findings = doctor::examine();
    let can_run = |name: &&str| {
        findings.iter().all(|finding| finding.ok || !finding.needed_by.contains(name))
    };
    let (ready, able): (_, Vec<&str>) =
        (can_run(&DEFAULT), SUBSYSTEMS.iter().copied().filter(can_run).collect());
    report(json, &json!({ "ready": ready, "subsystems": able, "findings": findings }), || {
        let mut table = Table::default();
        for finding in &findings {
            table.row([
                if finding.ok {
                    "ok"
                } else if !finding.needed_by.is_empty() {
                    "MISSING"
                } else {
                    "warning"
                },
                finding.name,
                &finding.detail,
            ]);
        }
        format!(
            "{table}\nthis host can run: {}",
            if able.is_empty() { "nothing".to_owned() } else { able.join(", ") }
        )
    })?;
    if !ready {
        bail!("this host cannot run the scheduler yet; `make demo` runs it in a guest");
    }
    Ok(())
}

#[derive(serde::Serialize)]
struct Listing {
    subsystem: &'static str,
    name: &'static str,
    default: bool,
    purpose: &'static str,
    params: Vec<Param>,
}

fn listings(catalogue: Catalogue) -> Result<Vec<Listing>> {
    struct Lister(Vec<Result<Listing>>);

    impl Visitor for Lister {
        fn visit<H: Home>(&mut self, policies: Policies<H>) {
            self.0.extend(policies.iter().enumerate().map(|(index, entry)| {
                let (name, purpose, params) =
                    (entry.name, entry.purpose, entry.params(&Default::default())?);
                Ok(Listing { subsystem: H::NAME, name, default: index == 0, purpose, params })
            }));
        }
    }
    catalogue.each(Lister(Vec::new())).0.into_iter().collect()
}

fn policies(json: bool, catalogue: Catalogue) -> Result<()> {
    let listings = listings(catalogue)?;
    let describe = |Listing { subsystem, name, default, purpose, params }: &Listing| {
        let mut table = Table::default();
        for param in params {
            table.row(["", &format!("{} = {}", param.name, param.value), param.help]);
        }
        format!(
            "{subsystem} {name}{}: {purpose}\n{table}\n",
            if *default { " (the default)" } else { "" }
        )
    };
    report(json, &listings, || listings.iter().map(describe).collect())
}

fn generate(folder: &Path) -> Result<()> {
    use clap_complete::Shell::{Bash, Fish, Zsh};

    std::fs::create_dir_all(folder)?;
    for mut command in [args::command(), crate::scx::Cli::command()] {
        let name = command.get_name().to_owned();
        for shell in [Bash, Zsh, Fish] {
            clap_complete::generate_to(shell, &mut command, &name, folder)?;
        }
    }
    clap_mangen::generate_to(args::command(), folder)?;
    Ok(clap_mangen::generate_to(crate::scx::Cli::command(), folder)?)
}
