//! What runs on every kernel.

use std::path::Path;

use trimtab_tests::daemon::Daemon;
use trimtab_tests::guest::{sh, wait_until};
use trimtab_tests::wake::{ADDRESS, Pair, SHIM, await_hooks, latency, send_lat, soft_roce, status};

use super::{count, start, wakeups_from};
use crate::spin;

const PINGPONG: &str = "ibv_rc_pingpong -e -d rxe0 -g 1 -s 64 -n 300";

/// It is first in its boot, since a module cannot always be unloaded.
#[test(KERNELS)]
fn a_completions_thread_runs_at_once_from_when_the_modules_appear() {
    let scheduled = Path::new("/sys/kernel/sched_ext").exists();
    let daemon = if scheduled { start("fair", "") } else { Daemon::with_config("[wake]") };
    assert!(sh("trimtab status").ok().contains("none of RDMA's is loaded yet"));
    soft_roce();
    await_hooks();
    assert!(Pair::listen(PINGPONG).run().contains("300 iters"));
    wait_until("the queues' reports", || wakeups_from("user") > 200);
    assert!(sh("trimtab status").ok().contains("rxe0 cq "));
    if !scheduled {
        assert!(count("boosted") == 0 && status()["warnings"].to_string().contains("[sched]"));
        return daemon.stop();
    }

    // Under this policy a task that wakes waits for the spinner's whole slice, unless it is boosted.
    daemon.swap("fifo").ok();
    let beside_a_spinner = |rounds| {
        let pair = Pair::listen(&send_lat("", rounds));
        let _spinner = spin("");
        latency(&pair.run()).p50
    };
    let boosted = beside_a_spinner(200);
    sh("trimtab swap wake boost budget=0").ok();
    let plain = beside_a_spinner(20);
    assert!(boosted * 10.0 < plain, "{boosted} us with a boost, and {plain} without");

    daemon.swap("fair").ok();
    sh("trimtab swap wake poll").ok();
    assert!(Pair::listen(&format!("{SHIM} {PINGPONG}")).run().contains("300 iters"));
    wait_until("the dispatcher's hand-offs", || wakeups_from("handoff") > 50);
    daemon.finish();
}

#[test(KERNELS)]
fn the_kernels_own_queues_are_timed_through_the_tracepoints() {
    soft_roce();
    sh("modprobe mlx5_ib").ok();
    let daemon = Daemon::with_config("[wake]");
    assert_eq!(status()["modules"].as_array().unwrap().len(), 4, "hooks are part of starting");
    sh(&format!(
        "set -e; modprobe -a nvmet_rdma nvme_rdma; truncate -s 8M /var/tmp/disk
         mountpoint -q /sys/kernel/config || mount -t configfs configfs /sys/kernel/config
         cd /sys/kernel/config/nvmet; mkdir subsystems/s subsystems/s/namespaces/1 ports/1
         echo 1 >subsystems/s/attr_allow_any_host
         echo -n /var/tmp/disk >subsystems/s/namespaces/1/device_path
         echo 1 >subsystems/s/namespaces/1/enable
         cd ports/1; echo rdma >addr_trtype; echo ipv4 >addr_adrfam
         echo {ADDRESS} >addr_traddr; echo 4420 >addr_trsvcid; ln -s ../../subsystems/s subsystems/
         echo transport=rdma,traddr={ADDRESS},trsvcid=4420,nqn=s >/dev/nvme-fabrics"
    ))
    .ok();
    wait_until("the disk", || Path::new("/dev/nvme0n1").exists());
    let before = count("wakeups");
    sh("dd if=/dev/nvme0n1 of=/dev/null iflag=direct bs=4k count=200").ok();
    assert!(count("wakeups") >= before + 200);
    wait_until("the queues' reports", || wakeups_from("kernel") >= 200);
    assert_eq!(wakeups_from("user"), 0);
    sh("echo 1 >/sys/class/nvme/nvme0/delete_controller").ok();
    daemon.stop();
}
