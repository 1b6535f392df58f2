//! Faults that users of other sched_ext schedulers have hit.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rustix::process::{Pid, setpriority_process};
use serde_json::Value;
use trimtab_tests::cgroup::Cgroup;
use trimtab_tests::daemon::{Daemon, sched};
use trimtab_tests::guest::{self, Process, rates, read, sh, wait_until, write};
use trimtab_tests::limits;
use trimtab_tests::load::spin::Report;
use trimtab_tests::trace::longest_wait_during;

use crate::{as_realtime, assert_near, pin, spin};

#[test(FAULTS)]
fn nice_values_give_nine_to_one_and_follow_a_renice() {
    let daemon = Daemon::shared(&sched("fair", ""));
    let tasks =
        [spin("--cpus 1 --nice -5 --burst-us 500"), spin("--cpus 1 --nice 5 --burst-us 500")];
    let first_share = || {
        let [first, second] = rates(3.0, || tasks.each_ref().map(Process::cpu_time));
        first / (first + second)
    };
    assert_near("the share of nice -5", first_share(), 0.9, 0.03);
    for (task, nice) in tasks.iter().zip([5, -5]) {
        setpriority_process(Pid::from_raw(task.threads()[1] as i32), nice).unwrap();
    }
    assert_near("its share at nice 5", first_share(), 0.1, 0.03);
    daemon.finish();
}

#[test(FAULTS)]
fn nothing_waits_over_a_second_behind_favoured_tasks() {
    let favoured = Cgroup::new("favoured").with("cpu.weight", "10000");
    let daemon = Daemon::shared(&sched("fair", ""));
    let _hogs = favoured.spin("--threads 8 --burst-us 500");
    favoured.set("cgroup.freeze", "1");
    sh(&format!("renice -n -20 $(cat {}/cgroup.threads)", favoured.folder)).ok();
    for policy in ["fair", "slo latency=favoured", "shinjuku", "fifo"] {
        daemon.swap(policy).ok();
        let tasks =
            ["--cpus 1 --nice 19", "--fsync /var/tmp/one", "--fsync /var/tmp/two --nice 10"]
                .map(|args| spin(&format!("--name subject {args}")));
        let mut progress = [0.0; 3];
        let crowd_them = || {
            favoured.set("cgroup.freeze", "0");
            progress = rates(3.0, || tasks.each_ref().map(Process::cpu_time));
            favoured.set("cgroup.freeze", "1");
        };
        let longest = longest_wait_during("subject", || {
            // Real-time, or the test itself would get only the turns that it is checking for.
            as_realtime(crowd_them);
            // This ends any wait that is still going on.
            tasks.iter().for_each(|task| task.await_cpu_time(0.001));
        });
        assert!(
            progress.iter().all(|rate| *rate > 0.0) && longest < 1.0,
            "{policy}: {progress:?} {longest}"
        );
    }
    assert!(daemon.count("/rescues") > 0);
    daemon.finish();
}

#[test(FAULTS, FOUR_MORE)]
fn a_free_task_leaves_a_real_time_spinners_cpu_and_an_ejection_is_explained_and_mended() {
    // The variable is how every scx scheduler's stall timeout is shortened.
    let daemon = Daemon::launch("env SCX_TIMEOUT_MS=4000 trimtab run", &sched("fair", ""));
    write("/proc/sys/kernel/sched_rt_runtime_us", "-1");
    // A pipe's wake-up tells the kernel that the waker is about to sleep, which this one is not.
    sh("rm -f /tmp/pipe && mkfifo /tmp/pipe").ok();
    let woken =
        Process::ready("taskset -c 3 sh -c 'echo ready; read go <>/tmp/pipe; while :; do :; done'");
    wait_until("the reader", || {
        read(&format!("/proc/{}/wchan", woken.pid())).contains("pipe_read")
    });
    pin(woken.pid(), &[2, 3]).unwrap();
    let waker =
        Process::spawn("chrt --fifo 10 taskset -c 3 sh -c 'echo >/tmp/pipe; while :; do :; done'");
    woken.await_cpu_time(0.1);
    drop((woken, waker));

    let (pinned, free) = (spin("--cpus 3"), spin("--cpus 3"));
    let hog = spin("--cpus 3 --realtime");
    hog.await_cpu_time(0.1);
    pin(free.threads()[1], &[2, 3]).unwrap();
    free.await_cpu_time(0.5);
    daemon.assert_stayed_attached();

    // Newer kernels keep some of the CPU for us. Older ones starve the pinned task, and blame us.
    let starved = pinned.cpu_time();
    wait_until("a turn or an ejection", || {
        pinned.cpu_time() > starved + 0.2 || daemon.count("/ejections") > 0
    });
    drop(hog);
    write("/proc/sys/kernel/sched_rt_runtime_us", "950000");
    if daemon.count("/ejections") > 0 {
        let log = daemon.log();
        assert!(
            log.contains("the kernel ejected the scheduler: runnable task stall")
                && log.contains("attaching again in 1s"),
            "{log}"
        );
    }
    daemon.await_status("the policy", |status| {
        status["state"] == "attached" && status["engine"] == "local"
    });
    pinned.await_cpu_time(0.2);
    daemon.stop();
}

#[test(FAULTS)]
fn affinities_and_cpusets_that_change_every_millisecond_only_cause_refusals() {
    let (daemon, group) = (Daemon::start("fifo"), Cgroup::new("restless"));
    let task = group.spin("--threads 50 --nap-us 3000 --burst-us 200");
    let (threads, refused) = (task.threads(), daemon.count("/transactions/refused/stale"));
    // Real-time, so that the churn keeps its pace however long the queue is.
    as_realtime(|| {
        for round in 0..1500 {
            // It fails where the cpuset has just taken that CPU away.
            let _ = pin(threads[round % threads.len()], &[round % 4, round / 4 % 4]);
            if round % 50 == 0 {
                group.set("cpuset.cpus", ["0-3", "1-2", "3"][round / 50 % 3]);
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    });
    assert!(daemon.count("/transactions/refused/stale") > refused);
    assert!(task.finish::<Report>().longest_gap_ms < 2000.0);
    daemon.finish();
}

#[test(FAULTS)]
fn an_engine_that_page_faults_under_swap_pressure_is_covered_for_and_rejoins() {
    sh("modprobe zram && echo 256M >/sys/block/zram0/disksize && mkswap /dev/zram0 && swapon /dev/zram0").ok();
    let squeezed = Cgroup::new("squeezed");
    let daemon = Daemon::adopt(&squeezed.enter("trimtab run --sched fifo"));
    let task = spin("--threads 4 --nap-us 2000");
    wait_until("the engine to fault pages back in", || {
        // It fails when it cannot find that much, having pushed out all that it could.
        let _ =
            std::fs::write(format!("{}/memory.reclaim", squeezed.folder), "100M swappiness=200");
        squeezed.number("memory.stat", "pgmajfault") > 200.0
    });
    assert!(task.finish::<Report>().longest_gap_ms < 1000.0);
    daemon.await_status("the engine", |status| status["engine"] == "local");
    daemon.await_count("/transactions/committed", 10);
    daemon.finish();
    sh("swapoff /dev/zram0 && echo 1 >/sys/block/zram0/reset").ok();
}

#[test(FAULTS)]
fn cpus_go_offline_and_online_under_load() {
    let web = Cgroup::new("web");
    let daemon = Daemon::with_config(&sched(
        "fifo",
        "[[sched.enclave]]\nname = 'web'\ncpus = '3'\ncgroups = ['web']\npolicy = 'shinjuku'",
    ));
    let tasks = [
        spin("--threads 2 --nap-us 1000"),
        spin("--cpus 2,3 --nap-us 1000"),
        web.spin("--nap-us 1000"),
    ];
    for (online, enclave_cpus) in [("0", ""), ("1", "3")] {
        write("/sys/devices/system/cpu/cpu3/online", online);
        daemon.await_status("the policies", |status| {
            let web = &status["enclaves"][0];
            status["state"] == "attached"
                && status["engine"] == "local"
                && web["engine"] == "local"
                && web["cpus"] == enclave_cpus
        });
        assert!(guest::scheduler().is_some());
        tasks.iter().for_each(|task| task.await_cpu_time(0.05));
        daemon.await_count("/transactions/committed", 50);
    }
    assert_eq!(web.spin("").finish::<Report>().cpus.iter().find(|cpu| **cpu != 3), None);
    assert_eq!(daemon.count("/ejections"), 0);
    daemon.stop();
}

#[test(FAULTS)]
fn a_cpu_goes_offline_while_its_pinned_tasks_are_stopped_inside_rcu() {
    let daemon = Daemon::start("fair");
    // The kernel walks such a path under RCU, which is then most of what these do.
    let walker =
        format!("taskset -c 3 sh -c 'while [ -d /{} ]; do :; done'", "tmp/../".repeat(500));
    let walkers = [(); 4].map(|()| Process::spawn(&walker));
    walkers.iter().for_each(|it| it.await_cpu_time(0.05));
    write("/sys/devices/system/cpu/cpu3/online", "0");
    drop(walkers);
    daemon.await_status("the scheduler", |status| status["state"] == "attached");
    let ejections = daemon.count("/ejections");
    daemon.stop();
    write("/sys/devices/system/cpu/cpu3/online", "1");
    assert_eq!(ejections, 0);
}

#[test(FAULTS)]
fn sysrq_ejects_us_for_good_and_another_scheduler_is_left_alone() {
    let daemon = Daemon::start("fair");
    write("/proc/sysrq-trigger", "S");
    guest::await_detached();
    wait_until("the reason", || {
        daemon.log().contains("the kernel ejected the scheduler: disabled by sysrq-S")
    });
    let status: Value =
        serde_json::from_str(&sh("trimtab status --json").refused("sysrq-S").out).unwrap();
    assert_eq!(
        (&status["sched"]["state"], &status["sched"]["kernel_scheduler"]),
        (&"detached".into(), &Value::Null)
    );

    sh("bpftool struct_ops register /usr/local/bin/other-scheduler.o /sys/fs/bpf/other").ok();
    wait_until("the other scheduler", || guest::scheduler().is_some());
    let attachments = guest::enable_seq();
    sh("trimtab reload").refused("someone_else");
    sh("trimtab run").refused("someone_else");
    assert!(sh("trimtab status").refused("not attached").out.contains("someone_else"));
    assert!(
        guest::scheduler().unwrap().contains("someone_else") && guest::enable_seq() == attachments
    );

    sh("rm -r /sys/fs/bpf/other").ok();
    guest::await_detached();
    sh("trimtab reload && trimtab status").ok();
    daemon.stop();
}

#[test(FAULTS)]
fn three_thousand_cgroups_come_and_go_with_their_names_reused() {
    let parent = Cgroup::new("many").with("cgroup.subtree_control", "+cpu");
    let daemon = Daemon::with_config(&sched("slo", "params = { batch = ['many/*'] }"));
    let folder = |n: usize| format!("{}/{}", parent.folder, n % 3100);
    let rules = || {
        sh("bpftool -j map dump pinned /sys/fs/bpf/trimtab/sched_rules | grep -o '\"formatted\"' | wc -l").ok().trim().to_owned()
    };
    let slots = || {
        sh("bpftool -j map dump name sched_slots | grep -o '\"formatted\"' | wc -l")
            .ok()
            .trim()
            .parse::<u32>()
            .unwrap()
    };
    let descriptors =
        || std::fs::read_dir(format!("/proc/{}/fd", daemon.process.pid())).unwrap().count();

    let mut alive: VecDeque<usize> =
        (0..3000).inspect(|n| std::fs::create_dir(folder(*n)).unwrap()).collect();
    write(&format!("{}/cpu.max", folder(0)), "1000 100000");
    let (began, open) = (Instant::now(), descriptors());
    for (count, n) in (0..).zip(3000..3500) {
        std::fs::create_dir(folder(n)).unwrap();
        alive.push_back(n);
        std::fs::remove_dir(folder(alive.pop_front().unwrap())).unwrap();
        std::thread::sleep((Duration::from_millis(10) * count).saturating_sub(began.elapsed()));
    }
    wait_until("a rule and a slot for each", || rules() == "3000" && slots() == 3001);

    // The first name is in use again, without its old quota.
    let reused =
        Process::ready(&format!("echo $$ >{}/cgroup.procs && exec trimtab-load spin", folder(0)));
    assert!(rates(1.0, || [reused.cpu_time()])[0] > 0.3 && daemon.count("/classes/2/run_ns") > 0);
    drop(reused);
    alive.into_iter().for_each(|n| std::fs::remove_dir(folder(n)).unwrap());
    wait_until("no stale state", || rules() == "0" && slots() == 1 && descriptors() <= open);
    assert_eq!(daemon.count("/untracked_cgroups"), 0);
    daemon.finish();
}

#[test(FAULTS)]
fn cgroup_v1_a_missing_controller_and_a_namespace_each_get_one_message() {
    let config = sched("slo", "params = { batch = ['batch'] }");
    let inner = Cgroup::new("inner");
    let fresh_view = "unshare -m sh -c 'umount /sys/fs/cgroup && mount";
    for (hidden, words) in [
        (
            format!("exec {fresh_view} -t tmpfs none /sys/fs/cgroup && exec \"$@\"' sh"),
            "is not cgroup v2",
        ),
        (
            inner.enter(&format!(
                "unshare -C {fresh_view} -t cgroup2 none /sys/fs/cgroup && exec \"$@\"' sh"
            )),
            "shows only a cgroup namespace",
        ),
    ] {
        assert!(sh(&format!("{hidden} trimtab doctor")).ok().contains(words));
        let daemon = Daemon::launch(&format!("{hidden} trimtab run"), &config);
        assert_eq!(daemon.log().matches(words).count(), 1, "{}", daemon.log());
        daemon.await_count("/classes/1/dispatches", 5);
        daemon.finish();
    }
    drop(inner);

    // Without the cpu controller there is no cpu.max to enforce, and rules by cgroup still work.
    write("/sys/fs/cgroup/cgroup.subtree_control", "-cpu");
    std::fs::create_dir("/sys/fs/cgroup/batch").unwrap();
    let (daemon, batch) =
        (Daemon::with_config(&config), Cgroup { folder: "/sys/fs/cgroup/batch".into() });
    let _task = batch.spin("");
    daemon.await_count("/classes/2/run_ns", 100_000_000);
    assert_eq!(sh("trimtab why batch").ok().matches("has no cpu controller").count(), 1);
    assert!(!read("/sys/fs/cgroup/batch/cgroup.controllers").split(' ').any(|name| name == "cpu"));
    daemon.finish();
}

#[test(FAULTS)]
fn cgroups_are_followed_on_a_host_that_has_no_inotify_instance_left() {
    let (limit, parent) = ("/proc/sys/fs/inotify/max_user_instances", Cgroup::new("shop"));
    let usual = read(limit);
    write(limit, "0");
    let config = limits::config(0.5, 64, &sched("slo", "params = { batch = 'shop/*' }"));
    let daemon = Daemon::with_config(&config);
    let member = Cgroup::new("shop/late");
    let task = member.spin("--nap-us 1000");
    wait_until("its quota", || member.cpu_limit() <= 0.5);
    daemon.await_count("/classes/2/dispatches", 10);
    write(limit, &usual);
    assert_eq!(
        daemon.log().matches("fs.inotify.max_user_instances").count(),
        2,
        "{}",
        daemon.log()
    );
    drop((task, member, parent));
    daemon.finish();
}
