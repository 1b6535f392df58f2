//! What running a policy across a bus costs. The agent shares the one CPU, so its work counts too.

use serde_json::Value;

use super::{Table, load};
use crate::daemon::Daemon;
use crate::guest::{self, read};
use crate::load::mix::Report;
use crate::offload::{REGION, agent, await_engines, status};

const SEEDS: u64 = 3;
/// What the model charges, in µs.
const READ: f64 = 0.75;
const WRITE: f64 = 0.05;

/// Runs a measurement under a policy: on the host, or on an agent behind the model bus.
fn placed<T>(policy: &str, remote: bool, measure: impl FnOnce(&Daemon) -> T) -> T {
    let link = if remote { format!("--link model:{REGION}") } else { String::new() };
    let daemon =
        Daemon::adopt(&format!("trimtab run {link} --sched {}", policy.replace(' ', " --set ")));
    let _agent = remote.then(agent);
    await_engines(if remote { "remote" } else { "local" });
    let result = measure(&daemon);
    assert_eq!(daemon.count("/fallbacks"), 0);
    daemon.finish();
    result
}

fn relay_time(daemon: &Daemon) -> f64 {
    let relays = daemon
        .process
        .threads()
        .into_iter()
        .filter(|tid| read(&format!("/proc/{tid}/comm")) == "trimtab-relay");
    relays
        .filter_map(|tid| {
            read(&format!("/proc/{tid}/schedstat")).split(' ').next()?.parse::<f64>().ok()
        })
        .sum::<f64>()
        / 1e9
}

fn plans() {
    let heading = [
        "Policy",
        "Requests/s at 150% load",
        "Short p99 at 50%, µs: least",
        "most",
        "Relay, % of a CPU",
        "Daemon, %",
    ];
    let table =
        Table::new("Plan policies on Wave's mix, with three seeds. Instruction-counted.", &heading);
    for (policy, remote) in
        ["shinjuku", "colocate"].into_iter().flat_map(|policy| [(policy, false), (policy, true)])
    {
        let cells = placed(policy, remote, |daemon| {
            let tails = (1..=SEEDS).map(|seed| {
                load::<Report>(&format!("mix --load 0.5 --seconds 1.5 --seed {seed}")).short.p99
            });
            let (least, most) = tails
                .fold((f64::MAX, 0.0), |(least, most), tail| (tail.min(least), tail.max(most)));
            let throughput = load::<Report>("mix --load 1.5 --seconds 2 --warm-up 1").throughput;
            let _task = guest::Process::ready("trimtab-load spin --nap-us 1000");
            let shares = guest::rates(3.0, || [relay_time(daemon), daemon.process.cpu_time()]);
            [throughput, least, most]
                .map(|figure| format!("{figure:.0}"))
                .into_iter()
                .chain(shares.map(|share| format!("{:.3}", 100.0 * share)))
                .collect()
        });
        table.row(&format!("{policy}, {}", if remote { "agent" } else { "host" }), Some(cells));
    }
}

fn transactions() {
    let heading = [
        "Staged",
        "Host, µs",
        "Agent, µs",
        "Reads an event",
        "Reads a decision",
        "Bus µs a decision",
    ];
    let table = Table::new("Hand-offs among 16 pairs under fifo. Instruction-counted.", &heading);
    for depth in [0, 1, 4] {
        let (policy, handoff) =
            (format!("fifo prestage={depth}"), || load::<f64>("handoff --tasks 32 --seconds 0.5"));
        let local = placed(&policy, false, |_| handoff());
        let (before, remote, after): (Value, _, Value) =
            placed(&policy, true, |_| (status(), handoff(), status()));
        let grown = |name: &str| {
            after["link"][name].as_f64().unwrap_or(0.0)
                - before["link"][name].as_f64().unwrap_or(0.0)
        };
        let (reads, decisions) =
            (grown("event_reads") + grown("decision_reads"), grown("decisions"));
        let figures = [
            (local, 2),
            (remote, 2),
            (grown("event_reads") / grown("events"), 4),
            (grown("decision_reads") / decisions, 2),
            ((reads * READ + grown("writes") * WRITE) / decisions, 2),
        ];
        table.row(
            &depth.to_string(),
            Some(figures.map(|(figure, digits)| format!("{figure:.digits$}")).into()),
        );
    }
}

pub fn run() {
    transactions();
    plans();
}
