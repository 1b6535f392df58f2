//! The programs `trimtab` and `scx_trimtab`: arguments in, text out.

mod args;
mod commands;
mod logging;
mod measure;
mod scx;

use std::process::ExitCode;

use clap::Parser;
use trimtab_subsystem::text;

pub use trimtab_daemon::Catalogue;

/// All of `trimtab`.
pub fn main(catalogue: Catalogue) -> ExitCode {
    finish(commands::run(&args::command().get_matches(), catalogue))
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
