//! The programs `trimtab` and `scx_trimtab`.
//!
//! A subsystem plugs in at four places: a section of `config::Config`, a `daemon::Service`, a field
//! of `status::Status` that is a `status::Report`, and its catalogue. `limits/` has all
//! four, and leaves the service to `daemon::Stationed`.

mod args;
#[cfg(test)]
mod bad_input;
mod catalogue;
mod choice;
mod commands;
mod config;
mod control;
mod daemon;
mod limits;
mod memtier;
mod metrics;
mod offload;
mod sched;
mod scx;
mod shape;
mod status;
mod text;
mod trial;
mod wake;

use std::process::ExitCode;

use clap::Parser;
use tracing_subscriber::{filter::Targets, prelude::*};

pub use catalogue::Catalogue;

/// All of `trimtab`.
pub fn main(catalogue: Catalogue) -> ExitCode {
    finish(commands::run(args::Cli::parse(), catalogue))
}

/// All of `scx_trimtab`.
pub fn scx_main(catalogue: Catalogue) -> ExitCode {
    finish(scx::run(&scx::Cli::parse(), catalogue))
}

fn finish(result: anyhow::Result<()>) -> ExitCode {
    let Err(error) = result else { return ExitCode::SUCCESS };
    // A reader such as `head` that has had enough is no error of ours.
    if error.is::<text::ReaderGone>() {
        return ExitCode::SUCCESS;
    }
    let lines: Vec<String> = format!("{error:#}").lines().map(text::plain).collect();
    eprintln!("error: {}", lines.join("\n"));
    ExitCode::FAILURE
}

fn start_logging(verbose: bool) {
    let level = if verbose { tracing::Level::DEBUG } else { tracing::Level::INFO };
    let log = tracing_subscriber::fmt()
        .with_max_level(level)
        .with_target(false)
        .with_writer(std::io::stderr);
    // A log that cannot be written must not stop the scheduler, and the journal has its own clock.
    let log = log.log_internal_errors(false).with_ansi(false);
    let ours = Targets::new().with_target("trimtab", level).with_default(tracing::Level::WARN);
    match std::env::var_os("JOURNAL_STREAM") {
        Some(_) => log.without_time().finish().with(ours).init(),
        None => log.finish().with(ours).init(),
    }
}
