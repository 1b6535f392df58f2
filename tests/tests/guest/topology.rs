//! On two NUMA nodes, each a socket with one core of two CPUs: 0-1 and 2-3.

use std::time::Duration;

use trimtab_tests::cgroup::Cgroup;
use trimtab_tests::daemon::{Daemon, sched};
use trimtab_tests::guest::{Process, rates, read, sh};
use trimtab_tests::load::spin::Report;
use trimtab_tests::trace::{Stay, stays_during, tenant_overlap};

use crate::{assert_near, spin};

fn watch(seconds: u64) -> Vec<Stay> {
    stays_during(|| std::thread::sleep(Duration::from_secs(seconds)))
}

#[test(NUMA)]
fn a_waking_task_takes_an_idle_core_before_a_busy_ones_sibling() {
    assert_eq!(read("/sys/devices/system/cpu/cpu0/topology/thread_siblings_list"), "0-1");
    let daemon = Daemon::shared(&sched("fair", ""));
    let _hog = spin("--cpus 0 --burst-us 500");
    // It starts on the hog's sibling, and is then free to go.
    let sleeper = spin("--cpus 1 --nap-us 5000 --name sleeper");
    sh(&format!("taskset -p f {}", sleeper.threads()[1])).ok();
    let stays = watch(2);
    let [beside, apart] = [0, 1].map(|core| {
        stays.iter().filter(|stay| stay.name == "sleeper" && stay.cpu / 2 == core).count()
    });
    assert!(apart > 4 * beside, "{apart} apart, {beside} beside");
    daemon.finish();
}

#[test(NUMA)]
fn each_cache_domain_has_queues_of_its_own_and_work_still_spreads() {
    let daemon = Daemon::shared(&sched("fair", ""));
    let tasks = spin("--threads 8 --cpus 0,1 --burst-us 500");
    sh(&format!("taskset -a -p f {}", tasks.pid())).ok();
    let mut stays = watch(3);
    stays.retain(|stay| stay.name == "spinner");
    let time = |domain: u32| {
        stays
            .iter()
            .filter(|stay| stay.cpu / 2 == domain)
            .map(|stay| stay.to - stay.from)
            .sum::<f64>()
    };
    assert_near("the second domain's share", time(1) / (time(0) + time(1)), 0.5, 0.1);
    assert!(daemon.count("/steals") > 0);

    // With one queue for both domains, half of all switches would cross between them.
    let mut domains = std::collections::HashMap::new();
    let crossed = |stay: &&Stay| {
        domains.insert(stay.tid, stay.cpu / 2).is_some_and(|last| last != stay.cpu / 2)
    };
    let crossings = stays.iter().filter(crossed).count();
    assert!(stays.len() > 200 && crossings * 10 < stays.len(), "{crossings} of {}", stays.len());
    daemon.finish();
}

#[test(NUMA)]
fn tableau_keeps_tenants_off_each_others_cores_and_shares_fairly() {
    let groups = ["tenant-a", "tenant-b", "tenant-c"].map(|name| (name, Cgroup::new(name)));
    let daemon = Daemon::shared(&sched("fifo", ""));
    let tenants = groups.each_ref().map(|(name, group)| {
        group.spin(&format!(
            "--threads {} --burst-us 200 --name {name}",
            if *name == "tenant-a" { 6 } else { 2 }
        ))
    });
    let mixed = tenant_overlap(&watch(1));

    daemon.swap("tableau tenants=tenant-*").ok();
    let apart = tenant_overlap(&watch(3));
    assert!(mixed > 0.3 && apart < 0.03, "{mixed} under fifo, {apart} under tableau");
    let shares = rates(3.0, || tenants.each_ref().map(Process::cpu_time));
    assert_near(
        "the share of the tenant with most threads",
        shares[0] / shares.iter().sum::<f64>(),
        0.333,
        0.08,
    );
    assert!(shares.iter().sum::<f64>() > 2.0, "{shares:?}");
    assert!(tenants.map(|tenant| tenant.finish::<Report>().longest_gap_ms < 1000.0) == [true; 3]);
    assert_eq!(daemon.count("/fallbacks"), 0);
    daemon.finish();
}

#[test(NUMA)]
fn colocate_takes_cpus_from_batch_work_while_services_queue_and_gives_them_back() {
    let (service, batch) = (Cgroup::new("service"), Cgroup::new("batch").with("cpu.weight", "1"));
    let daemon = Daemon::shared(&sched(
        "colocate",
        "params = { batch = 'batch', target = '1us', interval = '50ms' }",
    ));
    let _work = batch.spin("--threads 6 --burst-us 500 --name batch");
    let batch_time = |stays: &[Stay], cpu: u32| {
        stays
            .iter()
            .filter(|stay| stay.name == "batch" && stay.cpu == cpu)
            .map(|stay| stay.to - stay.from)
            .sum::<f64>()
    };

    // The service is elsewhere, so only the plan can be keeping batch work off CPU 0.
    let load = service.spin("--threads 2 --cpus 3 --burst-us 2000 --nap-us 500");
    daemon.await_status("a CPU to be taken back", |status| status["classes"][1]["cpus"] != "0-3");
    let stays = watch(2);
    assert!(
        batch_time(&stays, 0) < 0.3 && batch_time(&stays, 2) > 0.8,
        "{} {}",
        batch_time(&stays, 0),
        batch_time(&stays, 2)
    );

    drop(load);
    daemon
        .await_status("the CPUs to be lent again", |status| status["classes"][1]["cpus"] == "0-3");
    assert!(batch_time(&watch(2), 0) > 0.8);
    daemon.finish();
}
