//! Requests from sockets, and locks.

use super::{EEVDF, Table, field, load, under, under_config};
use crate::daemon::sched;
use crate::guest::Process;
use crate::load::{Latency, mix::Report};

const SLO: &str = "slo may_claim_latency=/";
/// What TCP and the generator add to each request under the kernel's scheduler. It counts as load.
const OVERHEAD: &str = "--overhead-us 28";
const BY_PORT: &str = "[[sched.class]]\nname = 'short'\nports = [7001]\norder = 'least_service'\n";

pub fn requests() {
    let table = Table::new(
        "Wave's mix over TCP, instruction-counted",
        &[
            "Scheduler",
            "50%: short p99, µs",
            "70%: short p99, µs",
            "70%: long p50, ms",
            "Short requests/ms, flat out",
        ],
    );
    let measure = |how: &str| {
        let mix = |args: &str| load::<Report>(&format!("mix --tcp {OVERHEAD} {how} {args}"));
        let [half, more] = ["--load 0.5", "--load 0.7"].map(mix);
        let most = mix("--load 1.3 --long-share 0 --seconds 0.3").throughput / 1e3;
        let tails = [half.short.p99, more.short.p99].map(|p99| format!("{p99:.0}"));
        [&tails[..], &[format!("{:.1}", more.long.p50 / 1e3), format!("{most:.2}")]].concat()
    };
    for scheduler in field(&["fair", "shinjuku requests=false", "shinjuku"]) {
        table.row(scheduler, under(scheduler, || measure("")));
    }
    table.row("slo with hints", under(SLO, || measure("--hints")));
    table.row("rules, by port", under_config(&sched("rules", BY_PORT), || measure("--two-ports")));
}

pub fn locks() {
    const CLASSES: &str = "[[sched.class]]\nname = 'urgent'\nthreads = ['urgent']\n\
        [[sched.class]]\nname = 'middle'\nthreads = ['spinner']\n";
    let table = Table::new(
        "The p99 wait, in µs, for a mutex that a batch thread holds beside spinners, instruction-counted",
        &["Scheduler", "Held for 100 µs", "Held for 1 ms", "Held for 10 ms"],
    );
    let measure = |waits: u32| {
        let _spinners = Process::ready("trimtab-load spin --threads 2 --burst-us 1000");
        let p99 = |hold| load::<Latency>(&format!("locker --hold-us {hold} --waits {waits}")).p99;
        [100, 1000, 10_000].map(|hold| format!("{:.0}", p99(hold))).to_vec()
    };
    table.row(EEVDF, under(EEVDF, || measure(100)));
    // Each wait with no loan takes seconds.
    for (name, params, waits) in
        [("rules loan=0s", "params = { loan = '0s' }", 2), ("rules", "", 100)]
    {
        let config = sched("rules", &format!("max_wait = '20ms'\n{params}\n{CLASSES}"));
        table.row(name, under_config(&config, || measure(waits)));
    }
}
