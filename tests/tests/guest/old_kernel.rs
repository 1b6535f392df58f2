//! On a kernel without sched_ext.

use serde_json::Value;
use trimtab_tests::daemon::{Daemon, sched};
use trimtab_tests::guest::{AS_NOBODY, sh};

#[test(NO_SCHED_EXT)]
fn doctor_and_run_name_what_is_missing_and_the_remedy() {
    let doctor = sh("trimtab doctor").refused("cannot run the scheduler").out;
    assert!(
        doctor.contains("MISSING  sched_ext") && doctor.contains("trixie-backports"),
        "{doctor}"
    );
    assert_eq!(
        serde_json::from_str::<Value>(&sh("trimtab doctor --json").out).unwrap()["ready"],
        false
    );
    sh("trimtab run").refused("has no sched_ext").refused("6.12 or newer");
    sh("scx_trimtab").refused("has no sched_ext");
    sh(&format!("{AS_NOBODY} trimtab run")).refused("sudo").refused("has no sched_ext");
    sh("unshare -m sh -c 'mount -t tmpfs none /sys/kernel/btf && trimtab run'")
        .refused("CONFIG_DEBUG_INFO_BTF");
    sh("trimtab status").refused("not running");
}

#[test(NO_SCHED_EXT)]
fn observing_needs_no_sched_ext() {
    let daemon = Daemon::launch("trimtab run --observe", &sched("slo", ""));
    assert_eq!(daemon.status()["classes"][2]["name"], "batch");
}
