//! On two cores of two CPUs: 0-1 and 2-3.

use std::time::Duration;

use trimtab_tests::cgroup::Cgroup;
use trimtab_tests::daemon::{Daemon, sched};
use trimtab_tests::guest::{Process, rates};
use trimtab_tests::trace::{Stay, stays_during, tenant_overlap};

use super::rules;
use crate::{as_realtime, assert_near, pin, spin};

fn watch(millis: u64) -> Vec<Stay> {
    // A stay is traced only if it begins and ends meanwhile, so each CPU is made to switch at both ends.
    let visit = || as_realtime(|| (0..4).for_each(|cpu| pin(0, &[cpu]).unwrap()));
    stays_during(|| {
        visit();
        std::thread::sleep(Duration::from_millis(millis));
        visit();
    })
}

/// The CPU time that threads of a name had on some CPUs, in CPUs.
fn cpus_had(stays: &[Stay], name: &str, cpus: std::ops::Range<u32>) -> f64 {
    let window = stays.last().unwrap().to - stays[0].from;
    let theirs = stays.iter().filter(|stay| stay.name == name && cpus.contains(&stay.cpu));
    theirs.map(|stay| stay.to - stay.from).sum::<f64>() / window
}

#[test(SIBLINGS, NUMA)]
fn shares_are_of_all_the_cpus_together() {
    let daemon = Daemon::shared(&sched("fair", ""));
    let tasks = ["first", "second", "third"]
        .map(|name| spin(&format!("--name {name} --threads 4 --burst-us 500")));
    let classes = [
        ("tools", "threads = ['guest-tests', 'sh', 'trimtab']"),
        ("first", "threads = ['first']\nmax_share = '60%'"),
        ("second", "threads = ['second']"),
        ("third", "threads = ['third']\nmin_share = '15%'"),
    ];
    daemon.reload(&rules("", &classes)).ok();
    let had = rates(2.0, || tasks.each_ref().map(Process::cpu_time));
    for (had_by_one, expected) in had.iter().zip([0.6, 0.25, 0.15]) {
        assert_near("a share", had_by_one / had.iter().sum::<f64>(), expected, 0.03);
    }
    daemon.finish();
}

#[test(SIBLINGS)]
fn batch_work_stays_off_the_sibling_of_a_class_with_whole_cores_and_only_meanwhile() {
    let (service, batch) = (Cgroup::new("service"), Cgroup::new("batch").with("cpu.weight", "1"));
    let daemon = Daemon::shared(&sched("fair", ""));
    let _batch = batch.spin("--threads 4 --burst-us 200 --name tenant-batch");
    let task = service.spin("--burst-us 40000 --nap-us 40000 --name tenant-service");
    let class = |keys: &str| rules("", &[("service", &format!("cgroups = ['service']\n{keys}"))]);
    daemon.reload(&class("")).ok();
    let mixed = tenant_overlap(&watch(600));

    let check = |what: &str| {
        let stays = watch(1000);
        let [ours, theirs] =
            ["tenant-service", "tenant-batch"].map(|name| cpus_had(&stays, name, 0..4));
        let apart = tenant_overlap(&stays);
        println!(
            "{what}: {mixed:.3} and then {apart:.4} side by side; {ours:.2} and {theirs:.2} CPUs"
        );
        assert!(mixed > 0.1 && apart < mixed / 10.0 && ours > 0.2);
        assert_near(
            "the CPUs that are neither the service's nor their siblings",
            theirs,
            4.0 - 2.0 * ours,
            0.3,
        );
    };
    daemon.reload(&class("whole_cores = true")).ok();
    check("rules");
    daemon.swap("/usr/local/bin/quiet-siblings").ok();
    check("the example");
    drop(task);
    daemon.finish();
}

#[test(SIBLINGS)]
fn an_enclave_lends_its_idle_cpus_and_gets_them_back() {
    let web = Cgroup::new("web");
    let config = |policy: &str, lend: bool| {
        let enclave = "name = 'web'\ncpus = '2-3'\ncgroups = ['web']";
        sched("fair", &format!("[[sched.enclave]]\n{enclave}\npolicy = '{policy}'\nlend = {lend}"))
    };
    let daemon = Daemon::shared(&config("fair", false));
    let guests = spin("--threads 6 --burst-us 200 --name guest");
    assert_near("with no loan", cpus_had(&watch(300), "guest", 2..4), 0.0, 0.01);

    for policy in ["fair", "fifo"] {
        daemon.reload(&config(policy, true)).ok();
        assert_near("idle and lent", cpus_had(&watch(500), "guest", 2..4), 2.0, 0.2);
        let owners = web.spin("--threads 2 --burst-us 200 --name owner");
        let stays = watch(500);
        assert_near("wanted back", cpus_had(&stays, "guest", 2..4), 0.0, 0.05);
        assert_near("outside their enclave", cpus_had(&stays, "owner", 0..2), 0.0, 0.01);
        drop(owners);
    }
    // What guests do is the top level's.
    let ran = |enclave: &str| {
        daemon.status().pointer(&format!("{enclave}/classes/0/run_ns")).unwrap().as_f64().unwrap()
            / 1e9
    };
    let [top, lender, used] = rates(0.5, || [ran(""), ran("/enclaves/0"), guests.cpu_time()]);
    assert!(lender < 0.1 && (top - used).abs() < 0.4, "{top} {lender} {used}");
    daemon.finish();
}

#[test(LOCKSTEP)]
fn a_lenders_task_waits_no_longer_than_a_slice_for_its_cpu() {
    let web = Cgroup::new("web");
    let enclave = "name = 'web'\ncpus = '3'\ncgroups = ['web']\npolicy = 'fair'\nlend = true";
    let daemon = Daemon::shared(&sched("fair", &format!("[[sched.enclave]]\n{enclave}")));
    let _guests = spin("--threads 6 --burst-us 200 --name guest");
    let owner = web.spin("--nap-us 1300 --burst-us 100");
    assert!(cpus_had(&watch(150), "guest", 3..4) > 0.7);
    let report: trimtab_tests::load::spin::Report = owner.finish();
    println!("{report:?}");
    assert!(report.longest_gap_ms < 3.0);
    daemon.finish();
}
