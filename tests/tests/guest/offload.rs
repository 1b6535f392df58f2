//! Policies on an agent: in the same guest over the model bus, and on an aarch64 guest over PCI.

use std::io::{Read, Write};

use rustix::process::Signal;
use trimtab_tests::cards::export;
use trimtab_tests::cgroup::Cgroup;
use trimtab_tests::daemon::{Daemon, sched};
use trimtab_tests::guest::{AS_NOBODY, Process, sh, wait_until, write};
use trimtab_tests::load::spin::Report;
use trimtab_tests::memtier::Zram;
use trimtab_tests::offload::{REGION, agent, await_engines, status};
use trimtab_tests::{limits, memtier, steer};

use crate::spin;

fn link(rest: &str) -> String {
    sh(&format!("rm -f {REGION}")).ok();
    format!("{rest}\n[link]\nregion = 'model:{REGION}'")
}

/// By the kernel's account, a member that starts to work gets more CPU, and loses it when it stops.
fn limits_follow(member: &Cgroup) {
    wait_until("an idle quota", || member.cpu_limit() < 0.1);
    let task = member.spin_within_limits("");
    wait_until("a busy quota", || member.cpu_limit() > 0.2);
    drop(task);
    wait_until("an idle quota", || member.cpu_limit() < 0.1);
}

#[test(ONE)]
fn the_host_covers_for_an_agent_that_dies_or_hangs_and_a_new_one_takes_control_back() {
    let app = limits::App::new(["a"]);
    let daemon = Daemon::with_config(&link(&limits::config(0.3, 256, "[sched]\npolicy = 'fifo'")));
    let task = spin("--threads 3 --nap-us 4000");
    let decided = |engine: &str| {
        await_engines(engine);
        let before = status()["link"]["decisions"].as_u64();
        daemon.await_count("/transactions/committed", 200);
        assert_eq!(status()["link"]["decisions"].as_u64() > before, engine == "remote");
        limits_follow(&app.members[0]);
    };
    decided("local");
    let mut first = agent();
    decided("remote");
    first.signal(Signal::STOP);
    decided("local");
    assert!(
        daemon.count("/fallbacks") > 0 && status()["link"]["last_loss"] == "it has gone silent"
    );
    first.signal(Signal::CONT);
    await_engines("remote");

    let second = agent();
    assert!(first.wait().success(), "it gives way to the upgrade");
    wait_until("the second agent", || status()["link"]["connections"] == 3);
    decided("remote");
    drop(second);
    decided("local");
    // The clock counts instructions, so this shows that BPF covered and did not wait for the link.
    assert!(task.finish::<Report>().longest_gap_ms < 100.0);
    daemon.finish();
}

#[test(ONE)]
fn an_agent_on_the_hosts_own_cpus_is_run_first_or_status_says_why_not() {
    let daemon = Daemon::with_config(&link(&sched("fifo", "")));
    let _load = [spin("--threads 4 --burst-us 500"), spin("--threads 2 --nap-us 2000")];
    let line = format!("trimtab-agent --link file:{REGION} 2>/dev/null");
    let agent = Process::spawn(&line);
    await_engines("remote");
    let decisions = || status()["link"]["decisions"].as_u64().unwrap();
    let (fallbacks, before) = (daemon.count("/fallbacks"), decisions());
    daemon.await_count("/transactions/committed", 500);
    assert_eq!(daemon.count("/fallbacks"), fallbacks);
    assert!(decisions() > before + 400);
    drop(agent);

    sh(&format!("chmod 666 {REGION}")).ok();
    let _stranger = Process::spawn(&format!("{AS_NOBODY} {line}"));
    wait_until("a warning", || {
        status()["link"]["warnings"].to_string().contains("is not run first")
    });
    daemon.finish();
}

#[test(ONE)]
fn swaps_recordings_and_reloads_work_as_they_do_locally() {
    let config = link(&sched("fair", "[limits]"));
    let (daemon, _agent) = (Daemon::testbed(&config), agent());
    await_engines("remote");
    daemon.swap("shinjuku slice=70us").ok();
    sh("trimtab swap limits escra").ok();
    daemon.swap("shinjuku slice=1ns").refused("out of range");
    assert_eq!([&status()["sched"]["engine"], &status()["limits"]["engine"]], ["remote"; 2]);
    assert!(sh("bpftool map dump pinned /sys/fs/bpf/trimtab/sched_plans").ok().contains("70000"));
    assert!(sh("trimtab status").ok().contains("with an agent"));
    sh("rm -f /tmp/remote.rec; trimtab record --duration 200ms /tmp/remote.rec").ok();
    assert!(sh("trimtab replay /tmp/remote.rec").ok().contains("the same decisions"));

    daemon.swap("puppet act=fifo").ok();
    assert_eq!(daemon.status()["engine"], "local");
    assert!(sh("trimtab status").ok().contains("it has no sched policy `puppet`"));
    daemon.reload(&sched("fair", "")).refused("[link] cannot change");
    daemon.reload(&config).ok();
    await_engines("remote");
    daemon.finish();
}

#[test(ONE_MORE)]
fn noise_in_the_region_harms_nothing_and_another_version_is_refused() {
    let app = limits::App::new(["a"]);
    let daemon = Daemon::with_config(&link(&limits::config(0.3, 256, "[sched]\npolicy = 'fifo'")));
    let (task, honest) = (spin("--threads 2 --nap-us 4000"), agent());
    await_engines("remote");
    let noise = Process::spawn(&format!(
        "head -c 2M /dev/urandom >/tmp/noise; exec sh -c 'while sleep 0.05; do dd if=/tmp/noise of={REGION} bs=1M count=1 conv=notrunc status=none; done'"
    ));
    wait_until("the agent to be lost", || !status()["link"]["last_loss"].is_null());
    limits_follow(&app.members[0]);
    drop(noise);
    await_engines("remote");
    assert!(task.finish::<Report>().longest_gap_ms < 100.0);

    drop(honest);
    sh(&format!(r"printf 'TTWINDOW\11\0\0\0\0\0\0\0' | dd of={REGION} bs=64 seek=1 conv=notrunc"))
        .ok();
    wait_until("the refusal", || {
        sh("trimtab status").err.contains("the agent has version 9 of the link")
    });
    await_engines("local");
    daemon.finish();
    sh("trimtab run --link file:/etc/passwd").refused("it holds something else");
    sh("trimtab-agent --link pci:00:1f.7").refused("no such device");
}

/// This is also `make demo-offload`.
#[test(CARD)]
fn an_arm_guest_schedules_limits_and_tiers_this_one_and_can_lose_its_power() {
    write("/host/card", "");
    let (_swap, db, app) = (Zram::new(256), Cgroup::new("db"), limits::App::new(["web"]));
    let link = [
        "[link]\nregion = 'pci:00:05.0'\ntimeout = '3s'\n[[card]]\nname = 'arm'\n",
        &export("www", ""),
        &export("desk", "writable = true"),
        "[[card.server]]\nservice = 'web'\naddress = '127.0.0.1:80'\n",
        &steer::config(steer::ADDRESS, ""),
    ]
    .concat();
    sh("head -c 1M /dev/urandom >/srv/www/file").ok();
    let fetch = || {
        steer::await_backends(1);
        let mut socket = std::net::TcpStream::connect(steer::ADDRESS).unwrap();
        socket.write_all(b"GET /file HTTP/1.0\r\n\r\n").unwrap();
        let mut reply = Vec::new();
        socket.read_to_end(&mut reply).unwrap();
        assert!(reply.ends_with(&std::fs::read("/srv/www/file").unwrap()));
    };
    // The card is a second emulator, whose clock cannot be counted with this one's.
    let fifo = sched("fifo", &format!("deadline = '1s'\n{link}"));
    let rest = memtier::config("swap", &fifo).replace("'2s'", "'6s'");
    let daemon = Daemon::with_config(&limits::config(0.3, 256, &rest));
    let show = |what: &str| println!("\n=== {what}\n\n{}", sh("trimtab status").out);
    let task = spin("--threads 2 --nap-us 20000");

    await_engines("remote");
    let mut store = db.hotset("20 --pause-ms 20");
    limits_follow(&app.members[0]);
    store.await_placed();
    daemon.await_count("/transactions/committed", 100);
    assert!(status()["link"]["decisions"].as_u64() > Some(100));
    fetch();
    show(
        "An aarch64 guest decides, across a PCI BAR. Its web server has sent one of the host's files through the host's port",
    );

    sh("rm /host/card").ok();
    await_engines("local");
    daemon.await_count("/transactions/committed", 100);
    limits_follow(&app.members[0]);
    assert_eq!(sh("cat /srv/desk/note").ok(), "aarch64\n");
    show(
        "It has lost its power. The host's own engines have taken over, and the file that it synced is whole",
    );

    write("/host/card", "");
    await_engines("remote");
    daemon.swap("shinjuku").ok();
    await_engines("remote");
    fetch();
    show("It has booted again and taken control back, and the scheduling policy has been swapped");
    store.verify();
    assert!(task.finish::<Report>().longest_gap_ms < 5000.0);
    daemon.finish();
}
