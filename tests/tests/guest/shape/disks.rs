//! Classes, reloads, failures, and the ways to name a disk.

use rustix::process::Signal;
use trimtab_tests::daemon::Daemon;
use trimtab_tests::guest::{Process, rates, sh, wait_until, write};
use trimtab_tests::offload::{REGION, agent, await_engines};
use trimtab_tests::shape::{NullDisk, flow, flow_status, status, tenant};

use super::{GREEDY, await_note, await_rates};
use crate::{assert_near, metrics};

const DISK: &str = NullDisk::PATH;

#[test(DISKS)]
fn a_device_with_less_than_is_stated_costs_the_greedy_flow_and_low_demand_does_not() {
    // The greedy flow can hold every tag, so the other waits with nothing in flight.
    let (_disk, [db, backup]) = (NullDisk::with_tags(64, 64), ["db", "backup"].map(tenant));
    let flows = flow("db", DISK, "iops = 1200") + &flow("backup", DISK, GREEDY);
    let daemon = Daemon::with_config(&(NullDisk::STATED.replace("10MiB", "20MiB") + &flows));
    let (_greedy, reserved) = (backup.fio("--iodepth 96"), db.fio(""));
    await_rates([1200.0], 0.03, || [db.io("rios")]);
    assert!(flow_status("db")["violations"].as_u64() > Some(0));
    sh("trimtab swap shape static").ok();
    wait_until("the promise to be broken", || rates(0.5, || [db.io("rios")])[0] < 1000.0);

    drop(reserved);
    daemon.reload(&format!("{}{flows}", NullDisk::STATED)).ok();
    let _modest = db.fio("--rate_iops 300");
    await_rates([300.0, 2150.0], 0.06, || [db.io("rios"), backup.io("rios")]);
    wait_until("the verdict", || sh("trimtab why db").ok().contains("asks for less than its rate"));
    daemon.stop();
}

#[test(DISKS)]
fn a_request_that_the_kernel_splits_is_one_operation() {
    let (_disk, db) = (NullDisk::new(64), tenant("db"));
    write("/sys/block/nullb0/queue/max_sectors_kb", "4");
    write("/sys/block/nullb0/queue/iostats", "0");
    let flow = flow("db", DISK, "iops = 100\nsize = '16KiB'");
    let daemon = Daemon::with_config(&(NullDisk::STATED.to_owned() + &flow));
    let _job = db.fio("--bs 16k --iodepth 4");
    await_rates([100.0], 0.05, || [db.io("rbytes") / 16384.0]);
    await_note("db", "iostats off");
    daemon.stop();
}

#[test(DISKS)]
fn credit_commitments_and_costly_requests_keep_to_their_classes() {
    let (_disk, [a, b, c]) = (NullDisk::new(64), ["a", "b", "c"].map(tenant));
    let start =
        |flows: &[String]| Daemon::with_config(&(NullDisk::STATED.to_owned() + &flows.concat()));
    let daemon = start(&[flow("a", DISK, "iops = 400\nclass = 'burst'\npeak = 4\ncredit = '7s'")]);
    let job = a.fio("");
    await_rates([1600.0], 0.08, || [a.io("rios")]);
    await_rates([400.0], 0.03, || [a.io("rios")]);
    drop(job);
    wait_until("credit to build up", || flow_status("a")["credit_seconds"].as_f64() > Some(0.3));
    daemon.stop();

    let on_demand = "iops = 1500\nclass = 'on-demand'";
    let daemon = start(&[
        flow("a", DISK, on_demand),
        flow("b", DISK, on_demand),
        flow("c", DISK, "iops = 500"),
    ]);
    let reads = || [a.io("rios"), b.io("rios")];
    let (first, _second) = (b.fio(""), a.fio(""));
    await_rates([1008.0, 1500.0], 0.06, reads);
    drop(first);
    await_rates([1500.0, 0.0], 0.03, reads);
    // Sixteen times the size that it was admitted for.
    wait_until("the commitment", || flow_status("a")["reason"] == "promised");
    let _large = c.fio("--bs 64k");
    await_rates([1500.0, 60.0], 0.15, || [a.io("rios"), c.io("rios")]);
    assert_eq!(flow_status("c")["reason"], "oversize");
    daemon.stop();
}

#[test(DISKS)]
fn flows_come_and_go_without_touching_the_rest_and_show_in_every_tool() {
    let (disk, [db, late]) = (NullDisk::new(64), ["db", "late"].map(tenant));
    let base = format!(
        "[metrics]\n[link]\nregion = 'file:{REGION}'\n{}{}",
        NullDisk::STATED,
        flow("db", DISK, "iops = 1000\nreads = 70")
    );
    let own = format!("{} rbps=max wbps=max riops=300 wiops=max", disk.number());
    late.set("io.max", &own);
    let daemon = Daemon::with_config(&base);
    let mixed = db.fio("--rw randrw --rwmixread 70");
    await_rates([1000.0], 0.08, || [db.io("rios") + db.io("wios")]);
    drop(mixed);
    let _jobs = (db.fio(""), late.fio(""));
    await_rates([1000.0], 0.02, || [db.io("rios")]);

    let line = db.get("io.max");
    daemon
        .reload(&(base.clone() + &flow("late", DISK, "iops = 1561")))
        .refused("60.9% is left, which is 1560 IOPS");
    daemon.reload(&(base.clone() + &flow("late", DISK, "iops = 200"))).ok();
    await_rates([1000.0, 200.0], 0.03, || [db.io("rios"), late.io("rios")]);
    daemon.reload(&(base.clone() + &flow("late", DISK, GREEDY))).ok();
    await_rates([1000.0, 300.0], 0.03, || [db.io("rios"), late.io("rios")]);
    daemon.reload(&base).ok();
    assert_eq!([db.get("io.max"), late.get("io.max")], [line.clone(), own]);

    assert_near("achieved", flow_status("db")["achieved_iops"].as_f64().unwrap(), 1000.0, 110.0);
    for command in ["status", "top --once --interval 100ms", "why db"] {
        assert!(sh(&format!("trimtab {command}")).ok().contains("1000 IOPS"), "{command}");
    }
    assert!(metrics().contains(r#"trimtab_shape_iops{flow="db",kind="promised"} 1000"#));
    assert!(
        sh("bpftool map lookup pinned /sys/fs/bpf/trimtab/shape_flows key 1 0 0 0")
            .ok()
            .contains("\"ops_per_second\": 1000")
    );
    sh("trimtab record --subsystem shape --duration 300ms /tmp/shape.rec && trimtab replay /tmp/shape.rec").ok();
    let _agent = agent();
    await_engines("remote");
    daemon.reload(&(base + &flow("late", DISK, GREEDY))).ok();
    wait_until("the agent's decision", || late.get("io.max").contains("riops=300"));
    assert_eq!(db.get("io.max"), line);
    daemon.stop();
}

#[test(DEVICES)]
fn a_wrong_policy_a_dead_daemon_and_an_operator_each_leave_sane_limits() {
    let (disk, [db, backup]) = (NullDisk::new(64), ["db", "backup"].map(tenant));
    let flows = flow("db", DISK, "iops = 1280") + &flow("backup", DISK, GREEDY);
    let config = format!("{}{flows}", NullDisk::STATED);
    let observer = Daemon::launch("trimtab run --observe", &config);
    wait_until("a decision", || flow_status("backup")["allowed_share"].as_f64() > Some(0.4));
    assert_eq!([db.get("io.max"), backup.get("io.max")], ["", ""]);
    observer.stop();

    let daemon = Daemon::testbed(&config);
    sh("trimtab swap shape puppet").ok();
    wait_until("refusals", || {
        ["floor", "ceiling", "unknown"]
            .iter()
            .all(|why| status()["refused"][why].as_u64() > Some(0))
    });
    assert!(db.get("io.max").contains("riops=1280"));
    // It then panics, and the host divides the disk as `static` would.
    wait_until("the host to cover", || backup.get("io.max").contains("rbps=5242880"));

    sh("trimtab swap shape arcus").ok();
    daemon.process.signal(Signal::STOP);
    wait_until("the guardian", || db.get("io.max").is_empty());
    daemon.process.signal(Signal::CONT);
    wait_until("the limit", || db.get("io.max").contains("riops=1280"));
    let theirs = format!("{} rbps=max wbps=max riops=77 wiops=max", disk.number());
    db.set("io.max", &theirs);
    await_note("db", "someone else has set its io.max");
    daemon.process.signal(Signal::KILL);
    wait_until("the guardian", || backup.get("io.max").is_empty());
    assert_eq!(db.get("io.max"), theirs);
    drop(daemon);
    sh("trimtab restore").ok();
}

#[test(DISKS)]
fn partitions_volumes_and_buffered_writes_hold_the_rate_or_say_that_they_do_not() {
    let (disk, db) = (NullDisk::new(64), tenant("db"));
    sh("echo , | sfdisk -q /dev/nullb0 && modprobe dm_mod").ok();
    let config =
        |path: &str, rest: &str| NullDisk::STATED.replace(DISK, path) + &flow("db", path, rest);
    let daemon = Daemon::with_config(&config("/dev/nullb0p1", "iops = 500"));
    let job = db.fio("--filename /dev/nullb0p1");
    await_rates([500.0], 0.03, || [db.io("rios")]);
    await_note("db", "covers all of nullb0");
    drop(job);

    sh("dmsetup create --noudevsync volume --table '0 100000 linear /dev/nullb0p1 0' && dmsetup mknodes").ok();
    daemon.reload(&config("/dev/mapper/volume", "rate = '2MiB'\nreads = 0")).ok();
    assert!(!db.get("io.max").contains("riops=500"));
    sh("mkfs.ext4 -q -O ^has_journal -E nodiscard,lazy_itable_init=0 /dev/mapper/volume && mount /dev/mapper/volume /mnt").ok();
    let before = disk.bytes();
    let writer = Process::spawn(
        &db.enter("dd if=/dev/zero of=/mnt/file bs=1M count=10 conv=fsync status=none"),
    );
    // Writeback comes in lumps of a second's worth, so the time runs from one lump to a later one.
    let written = |mib: f64| {
        wait_until("writeback", || disk.bytes() > before + mib * 1048576.0);
        (disk.bytes() / 1048576.0, std::time::Instant::now())
    };
    let ((first, began), (last, ended)) = (written(2.5), written(8.5));
    let rate = (last - first) / (ended - began).as_secs_f64();
    assert!((rate - 2.0).abs() <= 0.15 * 2.0, "{rate} MiB a second");
    drop(writer);
    sh("umount /mnt").ok();

    write("/sys/fs/cgroup/cgroup.subtree_control", "-memory");
    await_note("db", "buffered writes are not enforced");
    write("/sys/fs/cgroup/cgroup.subtree_control", "-io");
    await_note("db", "not enforced: it has no io controller");
    write("/sys/fs/cgroup/cgroup.subtree_control", "+io");
    wait_until("the limit", || db.get("io.max").contains("wbps=20971"));
    daemon.stop();
    sh("dmsetup remove --noudevsync volume").ok();
}
