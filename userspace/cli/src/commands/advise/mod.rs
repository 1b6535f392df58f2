//! `trimtab advise`: watches the host, and drafts a config for it. It needs no daemon.

mod draft;
mod survey;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use trimtab_daemon::{Catalogue, Config};
use trimtab_machinery::topology::Topology;
use trimtab_policy::Span;
use trimtab_subsystem::text::report;

const LONGEST: Span = Span::secs(24 * 3600);

pub fn run(duration: Span, json: bool, catalogue: Catalogue) -> Result<()> {
    ensure!(duration >= Span::secs(1), "the duration must be at least 1s");
    ensure!(duration <= LONGEST, "the duration can be at most a day");
    let (cpus, stop) = (Topology::read()?.online().iter().count() as f64, super::interruption()?);
    if std::io::IsTerminal::is_terminal(&std::io::stderr()) {
        eprintln!("Watching for {duration}; Ctrl-C ends that sooner.");
    }
    let (watched, all) = survey::run(duration, cpus, &stop)?;
    let (policy, config) = draft::write(&all, watched, cpus);
    Config::of_text(&config, catalogue).context("the draft is not valid; please report this")?;
    let cgroups: Vec<_> = all
        .iter()
        .map(|it| json!({ "cgroup": it.cgroup, "kind": it.kind(), "evidence": it }))
        .collect();
    report(
        json,
        &json!({ "duration_ns": watched.0, "policy": policy, "cgroups": cgroups, "config": config }),
        || config.clone(),
    )
}
