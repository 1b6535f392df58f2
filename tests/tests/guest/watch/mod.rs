//! Who waited for whom, the flight recorder, advice and trials.

mod advice;
mod blame;
mod reloads;
mod traces;
mod trials;

use serde_json::Value;
use trimtab_tests::daemon::{Daemon, sched};
use trimtab_tests::guest::sh;

/// A daemon that observes, and then one that schedules where the kernel lets it. Both have this config too.
fn under_each(config: &str, test: impl Fn(&Daemon)) {
    let can_schedule = std::path::Path::new("/sys/kernel/sched_ext").exists();
    for command in
        ["trimtab run --observe"].into_iter().chain(can_schedule.then_some("trimtab run"))
    {
        println!("{command}");
        let daemon = Daemon::launch(command, &sched("fair", config));
        test(&daemon);
        daemon.stop();
    }
}

/// The first note of `why`.
#[track_caller]
fn verdict(what: &str) -> Value {
    sh(&format!("trimtab why --json {what}")).json::<Value>()[0].take()
}

#[track_caller]
fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is no number"))
}
