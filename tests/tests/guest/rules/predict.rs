//! `trimtab record --tasks` and `trimtab predict`.

use serde_json::Value;
use trimtab_tests::cgroup::Cgroup;
use trimtab_tests::daemon::{Daemon, sched};
use trimtab_tests::guest::{AS_NOBODY, Process, rates, sh, write};

use crate::assert_near;

fn record(name: &str) {
    sh(&format!("rm -f /tmp/{name}; trimtab record --tasks --duration 500ms /tmp/{name}")).ok();
}

fn predict(args: &str) -> Value {
    sh(&format!("{AS_NOBODY} trimtab predict --json /tmp/{args}")).json()
}

fn figure(outcome: &Value, cgroup: &str, key: &str) -> f64 {
    let mut cgroups = outcome["cgroups"].as_array().unwrap().iter();
    cgroups.find(|it| it["cgroup"] == cgroup).unwrap()[key].as_f64().unwrap()
}

#[test(RULES)]
fn a_recording_under_one_policy_predicts_what_others_then_do() {
    let (service, batch) = (Cgroup::new("service"), Cgroup::new("batch"));
    let daemon = Daemon::shared(&sched("fair", ""));
    let _tasks = [
        Process::spawn(&service.enter("trimtab-load frames 300 3300 1000000")),
        batch.spin("--threads 3 --burst-us 1000"),
    ];
    record("fair");
    write(
        "/tmp/last.toml",
        &super::rules("max_wait = '40ms'", &[("batch", "cgroups = ['batch']")]),
    );
    let predicted = predict("fair fair fifo slice=8ms 'slo latency=service' /tmp/last.toml");
    for (index, policy) in ["fair", "fifo slice=8ms", "slo latency=service"].into_iter().enumerate()
    {
        daemon.swap(policy).ok();
        record("real");
        let (real, said) = (predict("real fair"), &predicted["predictions"][index]);
        let waits = [said, &real["recorded"]].map(|it| figure(it, "/service", "wait_p99_ns"));
        println!("{policy}: a p99 of {} ns for {} ns", waits[0], waits[1]);
        // Of 150 prompt wake-ups, the p99 is whichever one met the recorder's own work.
        let medians = [said, &real["recorded"]].map(|it| figure(it, "/service", "wait_p50_ns"));
        let is_prompt = waits[0].max(waits[1]) < 1e6 && medians[0].max(medians[1]) < 50e3;
        assert!(is_prompt || (0.5..=2.0).contains(&(waits[0] / waits[1])), "{medians:?}");
        let kernels = rates(0.5, || [batch.usage()])[0];
        assert_near("the batch share", figure(said, "/batch", "cpu_share"), kernels, 0.03);
    }
    assert!(figure(&predicted["predictions"][3], "/service", "wait_p99_ns") > 30e6);
    assert!(sh("trimtab predict /tmp/fair shinjuku").ok().contains("/service"));
    sh("trimtab replay /tmp/fair").refused("trimtab predict");
    sh("rm -f /tmp/events; trimtab record --duration 10ms /tmp/events && trimtab predict /tmp/events fair").refused("--tasks");
    sh(&format!("{AS_NOBODY} trimtab record --tasks /tmp/unprivileged")).refused("root");
    daemon.finish();
}

#[test(NO_SCHED_EXT)]
fn a_host_with_no_sched_ext_can_record_and_predict() {
    let groups = [Cgroup::new("capped").with("cpu.max", "20000 100000"), Cgroup::new("free")];
    let _tasks = groups.each_ref().map(|group| group.spin("--burst-us 1000"));
    record("kernel");
    let it = predict("kernel shinjuku");
    assert_eq!(it["recorded_policy"], "the kernel's scheduler");
    for outcome in [&it["recorded"], &it["predictions"][0]] {
        assert_near("a quota of a fifth", figure(outcome, "/capped", "cpu_share"), 0.2, 0.06);
    }
}
