//! The shape subsystem, on the instruction-counted clock.

mod disks;
mod kernels;
mod links;
mod profiles;

use trimtab_tests::guest::{rates, wait_until};
use trimtab_tests::shape::flow_status;

const GREEDY: &str = "class = 'opportunistic'";

/// Each total grows at its rate, within this part of it. It waits for the rates to come near, and then
/// one new window of a second decides, so that no lucky window can pass for them.
#[track_caller]
fn await_rates<const N: usize>(expected: [f64; N], part: f64, totals: impl Fn() -> [f64; N]) {
    let within = |measured: [f64; N], part: f64| {
        measured.iter().zip(expected).all(|(rate, goal)| (rate - goal).abs() <= part * goal)
    };
    let (mut seen, status) = (Vec::new(), trimtab_tests::shape::status);
    let mut settling =
        (0..12).map(|_| rates(0.5, &totals)).inspect(|measured| seen.push(*measured));
    let settled = settling.any(|measured| within(measured, 2.0 * part));
    assert!(settled, "the rates never came near {expected:?}: {seen:.1?}\n{:#}", status());
    let measured = rates(1.0, &totals);
    assert!(
        within(measured, part),
        "after {seen:.1?}, {measured:.1?} is not {expected:?}\n{:#}",
        status()
    );
}

#[track_caller]
fn await_note(flow: &str, words: &str) {
    wait_until(words, || flow_status(flow)["notes"].to_string().contains(words));
}
