//! `trimtab doctor`, on PREEMPT_RT and with `--self-test`.

use serde_json::Value;
use trimtab_tests::daemon::Daemon;
use trimtab_tests::guest::{self, AS_NOBODY, read, sh, write};
use trimtab_tests::limits::{App, config};

#[test(PREEMPT_RT)]
fn doctor_and_run_name_preempt_rt_and_the_other_subsystems_run() {
    let doctor = sh("trimtab doctor").refused("cannot run the scheduler").out;
    assert!(doctor.contains("MISSING  timers") && doctor.contains("PREEMPT_RT"), "{doctor}");
    sh("trimtab run").refused("PREEMPT_RT");
    sh("scx_trimtab").refused("PREEMPT_RT");
    let app = App::new(["a"]);
    let daemon = Daemon::with_config(&config(0.4, 512, "[sched]\n[wake]"));
    app.await_shrunk();
    sh("trimtab status").refused("PREEMPT_RT");
    daemon.stop();
}

#[test(PSTATES)]
fn the_self_test_reports_on_the_host_without_naming_it() {
    let daemon = Daemon::with_config("[wake]");
    sh("trimtab doctor --self-test").refused("daemon is running");
    daemon.stop();
    sh(&format!("{AS_NOBODY} trimtab doctor --self-test")).refused("sudo");

    sh("modprobe acpi_cpufreq").ok();
    write("/proc/sys/kernel/hostname", "payroll-db-7");
    let ran = sh("trimtab doctor --self-test --json");
    assert!(ran.err.starts_with("For about a minute this changes the scheduler"), "{ran:?}");
    assert!(!ran.out.contains("payroll") && !ran.out.contains(&read("/proc/sys/kernel/osrelease")));
    let report: Value = ran.json();
    assert_eq!(report["host"]["cpus"], 4);
    assert_eq!(report["host"]["frequency_drivers"][0], "acpi-cpufreq");
    for subsystem in report["subsystems"].as_array().unwrap() {
        let programs = subsystem["programs"].as_array().unwrap();
        assert!(subsystem["error"].is_null(), "{subsystem}");
        assert_eq!(programs.is_empty(), subsystem["subsystem"] == "place", "{subsystem}");
        assert!(programs.iter().all(|program| program["verified"].as_u64() > Some(0)));
    }
    let results = report["comparison"]["results"].as_array().unwrap();
    assert_eq!(results.len(), 6);
    assert!(results.iter().all(|result| result["summary"]["mean"].as_f64() > Some(0.0)));
    assert_eq!(guest::scheduler(), None);
    assert!(!std::path::Path::new("/sys/fs/bpf/trimtab").exists());
}
