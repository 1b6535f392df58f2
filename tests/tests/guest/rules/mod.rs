//! Classes by rule: who is in them, their shares, their cores, their requests and their locks.

mod classes;
mod cores;
mod hearing;
mod locks;
mod predict;
mod requests;

use trimtab_tests::daemon::sched;

/// A config of classes, each a name and its other keys. `rest` goes in the `[sched]` section.
fn rules(rest: &str, classes: &[(&str, &str)]) -> String {
    let section =
        |(name, keys): &(&str, &str)| format!("[[sched.class]]\nname = '{name}'\n{keys}\n");
    sched("rules", &format!("{rest}\n{}", classes.iter().map(section).collect::<String>()))
}
