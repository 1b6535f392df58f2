//! `trimtab trace`: saves what the daemon's flight recorder has.

use std::io::{self, Read};
use std::net::Shutdown;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use signal_hook::consts::{SIGINT, SIGTERM};
use trimtab_policy::Span;
use trimtab_subsystem::control::{self, PATIENCE, Request};
use trimtab_subsystem::text::{plain, report, rough, size};

const LONGEST: Span = Span::secs(600);

fn fetch(duration: Option<Span>, into: &mut impl io::Write) -> Result<(Span, u64)> {
    let mut connection = control::send(&Request::Trace { duration })?;
    let (mut signals, socket) = (
        signal_hook::iterator::Signals::new([SIGINT, SIGTERM])?,
        connection.get_ref().try_clone()?,
    );
    // The daemon then sends what it has.
    std::thread::spawn(move || signals.forever().next().map(|_| socket.shutdown(Shutdown::Write)));
    let (length, bytes) = control::read_reply(
        &mut connection,
        PATIENCE + Duration::from(duration.unwrap_or_default()),
    )?;
    ensure!(
        io::copy(&mut connection.take(bytes), into)? == bytes,
        "the daemon went away meanwhile"
    );
    Ok((length, bytes))
}

pub fn run(path: &Path, duration: Option<Span>, json: bool) -> Result<()> {
    ensure!(duration.is_none_or(|it| it <= LONGEST), "the duration can be at most {LONGEST}");
    let (name, mut file) = (path.display(), super::record::create(path)?);
    let fetched = fetch(duration, &mut file).inspect_err(|_| _ = std::fs::remove_file(path));
    let (length, bytes) = fetched.with_context(|| format!("cannot save {name}"))?;
    report(json, &json!({ "bytes": bytes, "duration_ns": length.0 }), || {
        plain(&format!(
            "wrote the last {}, {}, to {name}; it opens in Perfetto",
            rough(length),
            size(bytes)
        ))
    })
}
