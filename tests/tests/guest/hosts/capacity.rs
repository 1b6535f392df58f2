//! CPUs 0 and 1 are little, and 2 and 3 are big.

use trimtab_tests::cgroup::Cgroup;
use trimtab_tests::daemon::{Daemon, sched};
use trimtab_tests::guest::{Process, read, sh, wait_until};

use super::share_on;
use crate::spin;

const BIG: &[u32] = &[2, 3];

fn cpu_of(task: &Process) -> u32 {
    let stat = read(&format!("/proc/{}/stat", task.threads()[1]));
    stat.split(' ').nth(38).unwrap().parse().unwrap()
}

#[test(BIG_LITTLE)]
fn a_long_running_task_leaves_a_little_core_when_a_big_one_is_free() {
    assert_eq!(read("/sys/devices/system/cpu/cpu1/cpu_capacity"), "446");
    let daemon = Daemon::shared(&sched("fair", ""));
    let (first, _second) = (spin("--cpus 2 --burst-us 500"), spin("--cpus 3 --burst-us 500"));
    let third = spin("--cpus 0 --burst-us 500 --name third");
    sh(&format!("taskset -p f {}", third.threads()[1])).ok();
    third.await_cpu_time(0.1);
    let stays = trimtab_tests::trace::stays_during(|| {
        // Only a stay that begins in the trace is in it.
        sh("taskset -c 2 true").ok();
        first.await_cpu_time(0.02);
        drop(first);
        third.await_cpu_time(0.2);
        // A stay is in the trace once it has ended.
        assert_eq!(cpu_of(&third), 2);
        sh(&format!("taskset -p 1 {}", third.threads()[1])).ok();
    });
    let ends =
        stays.iter().filter(|stay| stay.name == "spinner" && stay.cpu == 2).map(|stay| stay.to);
    let freed = ends.reduce(f64::max).expect("the first task's stay");
    let arrivals =
        stays.iter().filter(|stay| stay.name == "third" && stay.cpu == 2 && stay.to > freed);
    let delay = arrivals.map(|stay| stay.from - freed).fold(f64::MAX, f64::min);
    assert!(delay < 0.02, "it took {delay} s to move");
    daemon.finish();
}

#[test(BIG_LITTLE)]
fn an_urgent_task_takes_a_big_core_from_batch_work() {
    let (service, bulk) = (Cgroup::new("service"), Cgroup::new("bulk").with("cpu.weight", "1"));
    let daemon = Daemon::shared(&sched("fair", ""));
    daemon.swap("slo latency=service batch=bulk").ok();
    let _hogs = bulk.spin("--threads 2 --burst-us 500 --name hog");
    let _urgent = service.spin("--burst-us 200 --nap-us 5000 --name urgent");
    let share = share_on("urgent", BIG, 0.5);
    assert!(share > 0.9, "{share}");
    daemon.finish();
}

#[test(BIG_LITTLE)]
fn packed_work_keeps_to_the_little_cores() {
    let daemon = Daemon::shared(&sched("fair", ""));
    daemon.swap("fair pack=true").ok();
    let _light = spin("--threads 3 --burst-us 200 --nap-us 7000 --name light");
    wait_until("light work to gather", || share_on("light", BIG, 0.3) < 0.1);
    daemon.finish();
}
