//! `trimtab record` and `trimtab replay`.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter};
use std::net::Shutdown;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;
use signal_hook::consts::{SIGINT, SIGTERM};
use trimtab_engine::recording::{self, Header};
use trimtab_policy::{Entry, Span, Subsystem};
use trimtab_subsystem::{Home, Policies};

use crate::args::{Record, Replay};
use trimtab_daemon::{Catalogue, DEFAULT, Status, Visitor};
use trimtab_machinery::{now, probe};
use trimtab_subsystem::choice::Choice;
use trimtab_subsystem::control::{self, Request};
use trimtab_subsystem::text::{self, Table, report, rough};
use trimtab_subsystem_sched::{Scheduling, mechanism};
use trimtab_tasks::format::{FORMAT, MAX_EVENTS, MAX_THREADS};
use trimtab_tasks::{Capture, Ending};

/// A recording of tasks stops by itself after this long.
const MAX_LENGTH: Span = Span::secs(3600);
/// How often a recording of tasks is taken from its ring.
const DRAIN_INTERVAL: Span = Span::millis(50);

pub fn create(path: &Path) -> Result<File> {
    let file = File::create_new(path).with_context(|| format!("cannot make {}", path.display()))?;
    if let Some((user, group)) = super::sudo::invoking_user() {
        // The file is of as much use if it stays root's.
        let _ = std::os::unix::fs::fchown(&file, Some(user), Some(group));
    }
    Ok(file)
}

pub fn record_tasks(args: &Record, json: bool) -> Result<()> {
    ensure!(args.subsystem == DEFAULT, "--tasks is for {DEFAULT}; leave --subsystem out");
    let (name, stopped) = (args.file.display(), super::interruption()?);
    let status = control::ask::<Status>(&Request::Status).ok();
    let policy =
        status.as_ref().and_then(|status| Some(status.of::<Scheduling>()?.top.policy.clone()));
    let scheduler = probe::attached_scheduler().map(|attached| policy.unwrap_or(attached));
    let scheduler = scheduler.unwrap_or_else(|| "the kernel's scheduler".to_owned());
    let (topology, file) = (mechanism::queue_topology()?, create(&args.file)?);
    let own = Vec::from_iter(status.map(|status| status.pid));
    let mut capture = Capture::start(BufWriter::new(&file), &topology, scheduler, &own)
        .inspect_err(|_| _ = std::fs::remove_file(&args.file))?;
    if args.duration.is_none() {
        eprintln!("Recording; Ctrl-C stops.");
    }
    let end = now() + args.duration.unwrap_or(MAX_LENGTH).min(MAX_LENGTH);
    let mut ending = None;
    while ending.is_none() && now() < end && !stopped.load(Ordering::SeqCst) {
        std::thread::sleep((end - now()).min(DRAIN_INTERVAL).into());
        let cannot = || format!("cannot go on writing {name}; what it has so far can be used");
        ending = capture.drain().with_context(cannot)?;
    }
    let (bytes, events) = (file.metadata()?.len(), capture.events);
    report(
        json,
        &json!({ "bytes": bytes, "events": events, "complete": ending.is_none() }),
        || text::plain(&format!("wrote {events} events, {bytes} bytes, to {name}")),
    )?;
    let cause = match ending {
        None => return Ok(()),
        Some(Ending::Overrun) => "the file was written too slowly".to_owned(),
        Some(Ending::Full) => format!("it may have {MAX_EVENTS} events and {MAX_THREADS} threads"),
    };
    bail!("the recording ended early, because {cause}; what it has can be used")
}

pub fn record(args: &Record, json: bool) -> Result<()> {
    let name = args.file.display();
    let mut signals = signal_hook::iterator::Signals::new([SIGINT, SIGTERM])?;
    let mut file = create(&args.file)?;
    let request =
        Request::Record { subsystem: args.subsystem.clone(), enclave: args.enclave.clone() };
    let ((), mut stream) =
        control::open(&request).inspect_err(|_| _ = std::fs::remove_file(&args.file))?;

    // Shutting down our side has the daemon finish on a whole step.
    let (socket, asked) = (stream.get_ref().try_clone()?, Arc::new(AtomicBool::new(false)));
    let stopping = Arc::clone(&asked);
    let stop = Arc::new(move || {
        stopping.store(true, Ordering::SeqCst);
        let _ = socket.shutdown(Shutdown::Write);
    });
    if let Some(duration) = args.duration {
        let stop = Arc::clone(&stop);
        std::thread::spawn(move || (std::thread::sleep(duration.into()), stop()));
    } else {
        eprintln!("Recording; Ctrl-C stops.");
    }
    std::thread::spawn(move || (signals.forever().next(), stop()));

    let bytes = io::copy(&mut stream, &mut file).with_context(|| {
        format!("cannot go on writing {name}; what it has so far can be replayed")
    })?;
    let complete = asked.load(Ordering::SeqCst);
    report(json, &json!({ "bytes": bytes, "complete": complete }), || {
        text::plain(&format!("wrote {bytes} bytes to {name}"))
    })?;
    ensure!(
        complete,
        "the recording ended early, because the policy was replaced or the file was written too slowly; what it has can be replayed"
    );
    Ok(())
}

pub fn replay(args: &Replay, json: bool, catalogue: Catalogue) -> Result<()> {
    let cannot = || format!("cannot replay {}", args.file.display());
    let mut reader = BufReader::new(File::open(&args.file).with_context(cannot)?);
    let has_tasks = reader.fill_buf().with_context(cannot)?.starts_with(&FORMAT.magic);
    ensure!(!has_tasks, "{}: it is a recording of tasks, which is for `trimtab predict`", cannot());
    let header = Header::read(&mut reader).with_context(cannot)?;
    let replayer = Replayer { header: &header, reader, args, json, result: None };
    let unknown = || bail!("{}: this Trimtab has no subsystem `{}`", cannot(), header.subsystem);
    catalogue.each(replayer).result.unwrap_or_else(unknown)
}

/// Replays as the subsystem that the header names.
struct Replayer<'a> {
    header: &'a Header,
    reader: BufReader<File>,
    args: &'a Replay,
    json: bool,
    result: Option<Result<()>>,
}

impl Visitor for Replayer<'_> {
    fn visit<H: Home>(&mut self, policies: Policies<H>) {
        if self.header.subsystem == H::NAME {
            self.result =
                Some(replay_as(policies, self.header, &mut self.reader, self.args, self.json));
        }
    }
}

fn replay_as<S: Subsystem>(
    catalogue: &[Entry<S>],
    header: &Header,
    reader: &mut impl io::Read,
    args: &Replay,
    json: bool,
) -> Result<()> {
    let recorded = Choice {
        policy: header.policy.clone(),
        params: header.params.parse().context("the recorded parameters are damaged")?,
    };
    // A file is data. It does not get to name a program to run.
    ensure!(
        args.policy.is_some() || !recorded.is_program(),
        "it was recorded with the program {}; name that or another policy after the file",
        recorded.policy
    );
    let mut choice = Choice::new(args.policy.as_deref().unwrap_or(&recorded.policy), &[])?;
    let same = choice.policy == recorded.policy;
    if same {
        choice.params = recorded.params.clone();
    }
    choice.set(&args.params);

    let mut printed = Ok(());
    let replay = recording::replay(
        reader,
        &mut *choice.engine(catalogue)?.driver,
        |at, events, decisions| {
            if args.trace && printed.is_ok() {
                printed = text::json(
                    &json!({ "at_ns": at, "events": events, "decisions": decisions.items() }),
                )
                .and_then(|line| text::print(&line));
            }
        },
    );
    printed?;
    let mut value = serde_json::to_value(&replay)?;
    (value["recorded_policy"], value["policy"]) = (json!(recorded.policy), json!(choice.policy));
    report(json, &value, || {
        let mut facts = Table::default();
        facts.row([
            "recording",
            &format!(
                "{} steps, {} events, {}",
                replay.steps,
                replay.events,
                rough(Span(replay.duration_ns))
            ),
        ]);
        facts.row([
            "recorded",
            &format!("{} decisions by {}", replay.recorded_decisions, recorded.policy),
        ]);
        facts.row(["replayed", &format!("{} decisions by {}", replay.decisions, choice.policy)]);
        let differing =
            |first| format!("{} steps differ, from step {first}", replay.differing_steps);
        facts.row([
            "result",
            &replay.first_difference.map_or("the same decisions".to_owned(), differing),
        ]);
        if replay.skipped > 0 {
            let unknown = "events and decisions of kinds that only a later Trimtab has";
            facts.row(["skipped", &format!("{} {unknown}", replay.skipped)]);
        }
        replay.fault.iter().for_each(|fault| facts.row(["fault", fault]));
        replay.damage.iter().for_each(|damage| {
            facts.row(["file", &format!("{damage} after these steps, which are intact")])
        });
        let caveat = "\nThe events answer the recorded decisions, not these. So this shows what the policy says and\nwhether it survives, but not the latency or throughput that it would give: use `trimtab compare`.";
        format!("{facts}{}", if choice == recorded { "" } else { caveat })
    })
}
