//! What sets the CPUs' frequencies.

use std::collections::BTreeSet;
use std::fs;

fn of_each_policy(file: &str) -> BTreeSet<String> {
    let policies = fs::read_dir("/sys/devices/system/cpu/cpufreq").into_iter().flatten().flatten();
    let read = policies.filter_map(|policy| fs::read_to_string(policy.path().join(file)).ok());
    read.map(|text| text.trim().to_owned()).collect()
}

/// The governors in use. There are none where the kernel does not set frequencies.
pub fn governors() -> BTreeSet<String> {
    of_each_policy("scaling_governor")
}

/// Likewise the drivers.
pub fn drivers() -> BTreeSet<String> {
    of_each_policy("scaling_driver")
}
