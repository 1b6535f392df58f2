//! Hosts that are unlike the plain guest.

mod anchored;
mod capacity;
mod doctor;
mod frequency;
mod hooks;
mod ticks;

use trimtab_tests::trace::{Stay, stays_during};

/// The part of their CPU time, in a window of these seconds, that the threads of a name have on these CPUs.
fn share_on(name: &str, cpus: &[u32], seconds: f64) -> f64 {
    let mut stays =
        stays_during(|| std::thread::sleep(std::time::Duration::from_secs_f64(seconds)));
    stays.retain(|stay| stay.name == name);
    let length = |stay: &Stay| stay.to - stay.from;
    let there: f64 = stays.iter().filter(|stay| cpus.contains(&stay.cpu)).map(length).sum();
    there / stays.iter().map(length).sum::<f64>()
}
