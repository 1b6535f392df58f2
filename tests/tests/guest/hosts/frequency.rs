//! On CPUs with three frequencies, by the kernel's `time_in_state`.

use trimtab_tests::daemon::{Daemon, sched};
use trimtab_tests::guest::{rates, read, sh, wait_until};

use super::share_on;
use crate::spin;

const POLICY: &str = "/sys/devices/system/cpu/cpufreq/policy";
/// Each on CPU 1. A CPU that runs nothing at all is never asked, so the idle one has a trickle.
const LOADS: [(&str, &str); 4] = [
    ("idle", "--burst-us 20 --nap-us 100000"),
    ("busy", "--burst-us 1000"),
    ("half busy in turns of 5 ms", "--burst-us 5000 --nap-us 5000"),
    ("half busy in turns of 50 ms", "--burst-us 50000 --nap-us 50000"),
];

fn govern(governor: &str) {
    let each = format!("for it in {POLICY}*; do echo {governor} >$it/scaling_governor; done");
    sh(&format!("set -e; modprobe -a acpi_cpufreq cpufreq_ondemand; {each}")).ok();
}

/// The percent of a second that CPU 1 spends at 3,000, 2,000 and 800 MHz.
fn states() -> [f64; 3] {
    rates(1.0, || {
        let text = read(&format!("{POLICY}1/stats/time_in_state"));
        let mut ticks = text.lines().map(|line| line.split_once(' ').unwrap().1.parse().unwrap());
        std::array::from_fn(|_| ticks.next().unwrap())
    })
}

/// Each starts after full load, since what a governor chooses depends on where it was.
fn states_under_each_load(governor: &str) -> [[f64; 3]; 4] {
    govern(governor);
    LOADS.map(|(_, load)| {
        // It times its work as it starts, and counted CPUs are slower while another is busy.
        let _task = spin(&format!("--cpus 1 {load}"));
        spin("--cpus 1 --burst-us 1000").await_cpu_time(0.2);
        states();
        states()
    })
}

#[test(PSTATES)]
fn governors_choose_as_they_do_under_the_kernels_scheduler() {
    const GOVERNORS: [&str; 2] = ["ondemand", "schedutil"];
    let kernel = GOVERNORS.map(states_under_each_load);
    let daemon = Daemon::shared(&sched("fair", ""));
    let (ours, mut worst) = (GOVERNORS.map(states_under_each_load), 0.0f64);
    for (governor, (kernel, ours)) in GOVERNORS.iter().zip(kernel.iter().zip(ours)) {
        assert!(kernel[0][2] > 90.0 && kernel[1][0] > 90.0, "{governor} does not act: {kernel:?}");
        for ((load, _), (kernel, ours)) in LOADS.iter().zip(kernel.iter().zip(ours)) {
            println!("{governor}, {load}: {ours:.0?} against the kernel's {kernel:.0?}");
            worst = kernel.iter().zip(ours).map(|(a, b)| (a - b).abs()).fold(worst, f64::max);
        }
    }
    assert!(worst <= 10.0, "{worst} points apart");
    daemon.finish();
}

#[test(PSTATES)]
fn a_class_can_ask_for_a_floor_and_hears_if_the_governor_will_not_heed_it() {
    govern("schedutil");
    let daemon = Daemon::shared(&sched("fair", ""));
    let _task = spin("--cpus 1 --burst-us 2000 --nap-us 20000");
    wait_until("the lowest frequency", || states()[2] > 90.0);
    daemon.swap("fair min_speed=100").ok();
    wait_until("the floor", || states()[0] > 90.0);
    assert_eq!(daemon.status()["warnings"], serde_json::json!([]));
    govern("ondemand");
    assert!(sh("trimtab status").ok().contains("governor is schedutil"));
    daemon.swap("fair min_speed=80 max_speed=50").refused("a min_speed no higher");
    daemon.finish();
}

#[test(PSTATES)]
fn powersave_packs_light_work_and_caps_the_frequency() {
    govern("schedutil");
    let daemon = Daemon::shared(&sched("fair", ""));
    let sleepers =
        [1, 2, 3].map(|cpu| spin(&format!("--cpus {cpu} --burst-us 200 --nap-us {cpu}1000")));
    let hog = spin("--cpus 1 --burst-us 1000 --name hog");
    wait_until("the highest frequency", || states()[0] > 90.0);

    let _mode = trimtab_tests::guest::Process::spawn("scx_trimtab --mode powersave 2>/dev/null");
    daemon.await_status("the mode", |status| status["params"]["pack"] == true);
    sleepers.iter().for_each(|it| _ = sh(&format!("taskset -p f {}", it.threads()[1])).ok());
    hog.await_cpu_time(0.1);
    let (packed, states) = (share_on("spinner", &[0], 0.5), states());
    assert!(packed > 0.9 && states[0] < 5.0, "{packed} on one CPU, at {states:?}");
    daemon.finish();
}
