//! The shape subsystem, on the instruction-counted clock.

mod disks;
mod kernels;
mod links;
mod profiles;

use trimtab_tests::guest::{rates, wait_until};
use trimtab_tests::shape::flow_status;

const GREEDY: &str = "class = 'opportunistic'";

/// Waits until each total grows at its rate, within this part of it, over one second.
#[track_caller]
fn await_rates<const N: usize>(expected: [f64; N], part: f64, totals: impl Fn() -> [f64; N]) {
    let mut seen = Vec::new();
    for _ in 0..8 {
        let measured = rates(1.0, &totals);
        if measured.iter().zip(expected).all(|(rate, goal)| (rate - goal).abs() <= part * goal) {
            return;
        }
        seen.push(measured);
    }
    panic!(
        "the rates never came to {expected:?}: {seen:.1?}\n{:#}",
        trimtab_tests::shape::status()
    );
}

#[track_caller]
fn await_note(flow: &str, words: &str) {
    wait_until(words, || flow_status(flow)["notes"].to_string().contains(words));
}
