//! What users get from the kernel's scheduler, and must keep under ours.

use trimtab_tests::cgroup::Cgroup;
use trimtab_tests::daemon::{Daemon, sched};
use trimtab_tests::guest::{Process, rates, read, sh};
use trimtab_tests::load::frames::Report;

use crate::{assert_near, spin};

/// Those that order tasks by what they have had. fifo and tableau give each its turn.
const BY_SERVICE: [&str; 4] = ["fair", "shinjuku", "slo", "colocate"];
const HOG: &str = "--burst-us 1000";

fn under_each(policies: &[&str], mut check: impl FnMut(&str)) {
    let daemon = Daemon::shared(&sched("fair", ""));
    for policy in policies {
        daemon.swap(policy).ok();
        check(policy);
    }
    daemon.finish();
}

fn frames(group: &Cgroup, args: &str) -> Report {
    let report = sh(&group.enter(&format!("trimtab-load frames {args}"))).json();
    println!("{report:?}");
    report
}

#[test(MANNERS)]
fn a_service_is_not_one_task_among_its_neighbours_many() {
    let (service, batch) = (Cgroup::new("service"), Cgroup::new("batch"));
    let _hogs = batch.spin(&format!("{HOG} --threads 8"));
    // It needs 30% of the CPU, where one task in nine would have 11%.
    under_each(&["fair"], |_| assert_eq!(frames(&service, "300 1000 500").missed, 0));
}

#[test(MANNERS)]
fn work_in_an_idle_cgroup_delays_nobody_at_any_depth() {
    let _pods = Cgroup::new("pods");
    let (service, idle) =
        (Cgroup::new("pods/service"), Cgroup::new("pods/idle").with("cpu.idle", "1"));
    let hogs = idle.spin(&format!("{HOG} --threads 8"));
    under_each(&crate::POLICIES, |policy| {
        let median = frames(&service, "20000 50000 7").frames.p50;
        assert_near(&format!("20 ms of work under {policy}"), median / 1e3, 20.0, 1.0);
        assert!(rates(0.1, || [hogs.cpu_time()])[0] > 0.9, "{policy} left the CPU idle");
    });
}

#[test(MANNERS)]
fn sched_idle_tasks_get_next_to_nothing_beside_a_normal_one() {
    let group = Cgroup::new("mixed");
    let idle =
        Process::ready(&group.enter(&format!("chrt --idle 0 trimtab-load spin {HOG} --threads 8")));
    let normal = group.spin(HOG);
    under_each(&crate::POLICIES, |policy| {
        normal.await_cpu_time(0.1);
        let [normal, idle] = rates(1.4, || [&normal, &idle].map(Process::cpu_time));
        println!("{policy}: {normal:.3} against {idle:.3}");
        assert!(normal / (normal + idle) > 0.96 && idle > 0.0, "{policy}: {normal} {idle}");
    });
}

#[test(MANNERS)]
fn sched_batch_tasks_do_not_preempt_when_they_wake() {
    let _hog = spin(HOG);
    under_each(&BY_SERVICE, |policy| {
        let [normal, batch] = ["--other", "--batch"].map(|class| {
            sh(&format!("chrt {class} 0 trimtab-load frames 10 5300 15"))
                .json::<Report>()
                .frames
                .p50
        });
        assert!(normal < 200.0 && batch > 500.0, "{policy}: {normal} and {batch} µs");
    });
}

#[test(MANNERS)]
fn being_new_earns_a_task_nothing_that_its_parent_lacked() {
    let group = Cgroup::new("desktop");
    let _loops = [(); 2].map(|()| Process::ready(&group.enter("trimtab-load forks 1000")));
    under_each(&BY_SERVICE, |policy| {
        assert_eq!(frames(&group, "8000 33000 20").missed, 0, "{policy}");
    });
}

#[test(MANNERS)]
fn threads_that_yield_to_one_another_keep_their_share_beside_a_spinner() {
    let _hog = spin(HOG);
    let rounds = || sh("trimtab-load meet 0.3").json::<f64>();
    Daemon::stop_shared();
    let kernel = rounds();
    under_each(&BY_SERVICE, |policy| {
        let ours = rounds();
        println!("{policy}: {ours:.0} rounds a second, and the kernel {kernel:.0}");
        assert!(ours > 0.95 * kernel.min(556.0), "{policy}");
    });
}

#[test(MANNERS)]
fn a_task_that_is_out_of_quota_is_not_held_with_a_lock_of_the_kernels() {
    let (service, capped) =
        (Cgroup::new("service"), Cgroup::new("capped").with("cpu.max", "5000 100000"));
    let job = Process::ready(&capped.enter("trimtab-load append /tmp/shared.log"));
    under_each(&["fair", "shinjuku", "fifo"], |policy| {
        // More than it can have before a new limit takes effect.
        job.await_cpu_time(0.06);
        let (used, began) = (capped.usage(), std::time::Instant::now());
        let late = frames(&service, "10 5000 400 --log /tmp/shared.log").missed;
        assert!(late <= 2, "{late} lines were late under {policy}");
        let share = (capped.usage() - used) / began.elapsed().as_secs_f64();
        assert_near(&format!("its use under {policy}"), share, 0.05, 0.025);
    });
}

#[test(TWO)]
fn nice_holds_among_pinned_tasks_whatever_is_pinned_elsewhere() {
    let daemon = Daemon::shared(&sched("fair", ""));
    let pair = ["-5", "5"].map(|nice| spin(&format!("{HOG} --cpus 0 --nice {nice}")));
    // The other CPU's virtual time runs far faster than this one's, and then far slower.
    for elsewhere in ["--nice 19", "--threads 100"] {
        let _others = spin(&format!("{HOG} --cpus 1 {elsewhere}"));
        let [keen, meek] = rates(2.0, || pair.each_ref().map(Process::cpu_time));
        assert_near(
            &format!("the share of nice -5 beside {elsewhere}"),
            keen / (keen + meek),
            0.9,
            0.03,
        );
    }
    daemon.finish();
}

#[test(TWO)]
fn a_pinned_service_has_its_cgroups_share_beside_work_that_is_free_to_move() {
    let daemon = Daemon::shared(&sched("fair", ""));
    let (service, batch) = (Cgroup::new("service").with("cpu.weight", "200"), Cgroup::new("batch"));
    let _hogs = batch.spin(&format!("{HOG} --threads 3"));
    let worker = service.spin(&format!("{HOG} --cpus 0"));
    worker.await_cpu_time(0.02);
    // Soon enough that the scheduler's order must do this, and not its later corrections.
    let [share] = rates(0.1, || [worker.cpu_time()]);
    assert!(share > 0.85, "{share} of its CPU");
    daemon.finish();
}

#[test(MANNERS)]
fn tasks_that_hand_a_cpu_to_and_fro_do_not_keep_it_from_a_third() {
    let hog = spin(HOG);
    let pair = Process::spawn("trimtab-load handoff --seconds 1000");
    under_each(&["fair"], |_| {
        pair.await_cpu_time(0.05);
        // Only one of the pair can run at a time, so half is due.
        assert_near("the third's share", rates(0.6, || [hog.cpu_time()])[0], 0.5, 0.15);
    });
}

#[test(MANNERS)]
fn a_reader_that_is_fed_through_a_pipe_takes_many_writes_in_a_turn() {
    let switches = || -> u64 {
        read("/proc/stat")
            .lines()
            .find_map(|line| line.strip_prefix("ctxt ")?.parse().ok())
            .unwrap()
    };
    under_each(&BY_SERVICE, |policy| {
        let before = switches();
        sh("dd if=/dev/zero bs=100 count=10000 | cat >/dev/null").ok();
        let switches = switches() - before;
        assert!(switches < 1000, "{policy}: {switches} switches for 10,000 writes");
    });
}
