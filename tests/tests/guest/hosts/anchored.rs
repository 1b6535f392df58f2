//! Tasks that are preempted with migration disabled.

use trimtab_tests::cgroup::Cgroup;
use trimtab_tests::daemon::Daemon;
use trimtab_tests::guest::rates;
use trimtab_tests::load::spin::Report;

use crate::{assert_near, spin};

#[test(NOHZ_FULL)]
fn a_task_with_migration_disabled_keeps_to_its_quota_and_its_class() {
    let (service, bulk) = (Cgroup::new("service"), Cgroup::new("bulk").with("cpu.weight", "1"));
    let daemon = Daemon::start("fair");
    let anchored = bulk.spin("--anchored --threads 2");
    bulk.set("cpu.max", "20000 100000");
    // By then it has paid for the time that it took to catch it.
    anchored.await_cpu_time(0.4);
    assert_near("use under a quota", rates(2.0, || [bulk.usage()])[0], 0.2, 0.03);

    bulk.set("cpu.max", "max");
    // The class is tried beside the root's tasks, which no weight can put behind it. A weight
    // is paid out in bursts, so the window is long.
    for (policy, rival, most) in [("slo batch=bulk", None, 0.02), ("fifo", Some(&service), 0.1)] {
        daemon.swap(policy).ok();
        let busy = "--threads 2 --burst-us 1000";
        let hogs = rival.map_or_else(|| spin(busy), |group| group.spin(busy));
        hogs.await_cpu_time(1.0);
        let [used] = rates(3.0, || [bulk.usage()]);
        println!("{used:.3} CPUs under {policy}");
        assert!(used < most);
    }
    daemon.finish();
}

#[test(NOHZ_FULL)]
fn a_task_with_migration_disabled_gives_way_when_its_slice_ends() {
    for policy in ["fair", "fifo"] {
        let daemon = Daemon::start(policy);
        for cpu in [0, 1] {
            let anchored = spin(&format!("--anchored --cpus {cpu}"));
            anchored.await_cpu_time(0.1);
            let other = spin(&format!("--cpus {cpu}"));
            other.await_cpu_time(0.3);
            let gap = other.finish::<Report>().longest_gap_ms;
            assert!(gap < 25.0, "{gap} ms on CPU {cpu} under {policy}");
        }
        daemon.finish();
    }
}
