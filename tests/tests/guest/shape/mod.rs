//! The shape subsystem, on the instruction-counted clock.

mod accelerator;
mod containers;
mod disks;
mod kernels;
mod links;
mod profiles;
mod sharing;

use std::time::{Duration, Instant};

use trimtab_tests::guest::wait_until;
use trimtab_tests::shape::flow_status;

const GREEDY: &str = "class = 'opportunistic'";

/// The slope of the line that best fits each total over a window. `io.max` lets requests through in ten
/// lumps a second, so the two ends of a window alone could be a tenth out.
fn slopes<const N: usize>(seconds: u64, totals: impl Fn() -> [f64; N]) -> [f64; N] {
    let (began, mut samples) = (Instant::now(), Vec::new());
    while began.elapsed() < Duration::from_secs(seconds) {
        let reading = Instant::now();
        samples.push((totals(), began.elapsed().as_secs_f64()));
        std::thread::sleep((3 * reading.elapsed()).max(Duration::from_millis(5)));
    }
    let middle = samples.iter().map(|(_, at)| at).sum::<f64>() / samples.len() as f64;
    let spread: f64 = samples.iter().map(|(_, at)| (at - middle).powi(2)).sum();
    std::array::from_fn(|index| {
        let grown = |totals: &[f64; N]| totals[index] - samples[0].0[index];
        samples.iter().map(|(totals, at)| (at - middle) * grown(totals)).sum::<f64>() / spread
    })
}

/// Each total grows at its rate, within this part of it. It waits for the rates to get there, and then
/// one new and longer window decides, so that no lucky window can pass for them.
#[track_caller]
fn await_rates<const N: usize>(expected: [f64; N], part: f64, totals: impl Fn() -> [f64; N]) {
    let within = |measured: [f64; N]| {
        measured.iter().zip(expected).all(|(rate, goal)| (rate - goal).abs() <= part * goal)
    };
    let (mut seen, status) = (Vec::new(), trimtab_tests::shape::status);
    // Twice running, since a rate may pass its goal on the way to making up for lost time.
    let settled = (0..12).any(|_| {
        seen.push(slopes(1, &totals));
        matches!(seen[..], [.., before, last] if within(before) && within(last))
    });
    assert!(settled, "the rates never came to {expected:?}: {seen:.1?}\n{:#}", status());
    let measured = slopes(2, &totals);
    println!("after {seen:.1?}: {measured:.1?} for {expected:?}");
    assert!(within(measured), "{measured:.1?} is not {expected:?}\n{:#}", status());
}

#[track_caller]
fn await_note(flow: &str, words: &str) {
    wait_until(words, || flow_status(flow)["notes"].to_string().contains(words));
}
