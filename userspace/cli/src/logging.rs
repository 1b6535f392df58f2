//! The daemon's log, on standard error.

use tracing_subscriber::{filter::Targets, prelude::*};

pub fn start(verbose: bool) {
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
