//! Different policies on different CPUs.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;

use serde_json::Value;
use trimtab_tests::cgroup::Cgroup;
use trimtab_tests::daemon::{Daemon, sched};
use trimtab_tests::guest::{Process, rates, sh, wait_until};
use trimtab_tests::load::spin::Report;

use crate::spin;

fn enclave(name: &str, cpus: &str, policy: &str) -> String {
    format!(
        "[[sched.enclave]]\nname = '{name}'\ncpus = '{cpus}'\ncgroups = ['{name}*']\npolicy = '{policy}'\n"
    )
}

fn cpus_used(task: Process) -> Vec<u32> {
    task.await_cpu_time(0.5);
    task.finish::<Report>().cpus
}

#[test(FOUR)]
fn each_enclave_runs_its_own_policy_on_its_own_cpus_and_affinity_wins() {
    let daemon = Daemon::with_config(&sched(
        "shinjuku",
        &(enclave("web", "2", "fair") + &enclave("db", "3", "fifo")),
    ));
    // Made after the start, and matched by a pattern.
    let (web, db) = (Cgroup::new("web.slice"), Cgroup::new("db.slice"));
    wait_until("the rules", || {
        sh("bpftool -j map dump pinned /sys/fs/bpf/trimtab/sched_rules").json::<Vec<Value>>().len()
            == 2
    });

    // fair heeds nice and fifo does not, at the same time.
    let tasks =
        [web.spin("--nice -5"), web.spin("--nice 5"), db.spin("--nice -5"), db.spin("--nice 5")];
    let shares = rates(3.0, || tasks.each_ref().map(Process::cpu_time));
    assert!(shares[0] > 5.0 * shares[1] && shares[2] < 2.0 * shares[3], "{shares:?}");
    assert_eq!(tasks.map(|task| task.finish::<Report>().cpus), [[2], [2], [3], [3]]);
    assert_eq!(cpus_used(spin("--threads 4")), [0, 1]);
    assert_eq!(cpus_used(web.spin("--cpus 0")), [0]);
    let _busy = web.spin("--threads 2");
    assert_eq!(cpus_used(spin("--cpus 2")), [2]);

    daemon.swap("slo --enclave db").ok();
    let status = daemon.status();
    assert_eq!(
        [&status["policy"], &status["enclaves"][0]["policy"], &status["enclaves"][1]["policy"]],
        ["shinjuku", "fair", "slo"]
    );

    // A reload moves one enclave and drops the other, under load.
    let (moved, freed) = (web.spin("--threads 2"), db.spin("--threads 3"));
    daemon.reload(&sched("fair", &enclave("web", "1", "fifo"))).ok();
    assert_eq!(cpus_used(web.spin("")), [1]);
    assert!(!cpus_used(db.spin("--threads 4")).contains(&1));
    assert!(
        [moved, freed].map(|task| task.finish::<Report>().longest_gap_ms < 1000.0) == [true; 2]
    );
    daemon.finish();
}

#[test(FOUR)]
fn a_policy_can_neither_see_nor_touch_the_tasks_of_another() {
    let web = Cgroup::new("web.slice");
    let daemon = Daemon::testbed(&sched(
        "fifo",
        &format!("max_wait = '5s'\n{}", enclave("web", "3", "fifo")),
    ));
    let (inside, outside) = (web.spin("--threads 2 --nap-us 1000"), spin("--threads 5"));
    let trace = sh("rm -f /tmp/web; trimtab record --enclave web --duration 1s /tmp/web >/dev/null && trimtab replay --trace --json /tmp/web").ok();
    let steps = trace.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let seen: BTreeSet<u64> = steps
        .flat_map(|step| step["events"].as_array().cloned())
        .flatten()
        .filter_map(|event| event["Runnable"]["cgroup"].as_u64())
        .collect();
    assert_eq!(seen, [std::fs::metadata(&web.folder).unwrap().ino()].into());
    drop((inside, outside));

    // The victims wait for the top level's transactions, and may run on any CPU.
    let victims = spin("--threads 5");
    let committed = daemon.count("/enclaves/0/transactions/committed");
    daemon.swap(&format!("puppet act=rogue number={} --enclave web", victims.threads()[1])).ok();
    daemon.await_count("/enclaves/0/transactions/refused/stale", 3000);
    let status = daemon.status()["enclaves"][0].take();
    for refusal in ["foreign", "slice", "group", "full"] {
        assert!(
            status["transactions"]["refused"][refusal].as_u64() > Some(0),
            "{refusal}: {status}"
        );
    }
    assert!(status["plans_refused"].as_u64() > Some(0));
    assert_eq!(status["transactions"]["committed"], committed);
    assert_eq!(victims.finish::<Report>().cpus, [0, 1, 2]);

    // An enclave that falls back takes no other with it.
    let _task = web.spin("--nap-us 1000");
    daemon
        .await_status("the enclave to fall back", |status| status["enclaves"][0]["fallbacks"] != 0);
    assert_eq!(daemon.count("/fallbacks"), 0);
    daemon.finish();
}

#[test(FOUR)]
fn a_transaction_against_a_tasks_affinity_is_refused() {
    let subjects = Cgroup::new("subjects");
    let daemon = Daemon::testbed(&sched("fair", ""));
    let task = subjects.spin("--cpus 2 --threads 3");
    daemon.swap("puppet act=misplace cgroups=subjects").ok();
    daemon.await_count("/transactions/refused/affinity", 10);
    daemon.swap("fair").ok();
    assert_eq!(cpus_used(task), [2]);
    daemon.finish();
}

#[test(FOUR, LOCKSTEP)]
fn several_engines_share_an_enclaves_tasks_and_are_swapped_together() {
    let daemon = Daemon::with_config(&sched("fifo", "engines = 2"));
    let engines = format!("grep -lx trimtab-sched /proc/{}/task/*/comm", daemon.process.pid());
    assert_eq!(sh(&engines).ok().lines().count(), 2);
    let line = "fifo on CPUs [0-3], in 2 engines";
    assert!(sh("trimtab status").ok().contains(line));
    assert_eq!(daemon.status()["enclaves"], serde_json::json!([]));

    // They start in one part, and are then free to go.
    let tasks = spin("--threads 6 --cpus 0,1 --burst-us 500");
    assert_eq!(cpus_used(spin("--cpus 3")), [3]);
    sh(&format!("taskset -a -p f {}", tasks.pid())).ok();
    daemon.await_count("/transactions/committed", 100);
    assert_eq!(cpus_used(tasks), [0, 1, 2, 3]);
    assert_eq!(daemon.count("/fallbacks"), 0);

    sh("trimtab record --duration 100ms /tmp/split.rec").refused("engines = 1");
    daemon.swap("fair").ok();
    let committed = daemon.count("/transactions/committed");
    assert_eq!(cpus_used(spin("--threads 6")), [0, 1, 2, 3]);
    assert_eq!(daemon.count("/transactions/committed"), committed);
    daemon.reload(&sched("fifo", "engines = 9")).refused("at most 8 engines");
    daemon.reload(&sched("fifo", "")).ok();
    wait_until("one engine", || sh(&engines).ok().lines().count() == 1);
    daemon.finish();
}
