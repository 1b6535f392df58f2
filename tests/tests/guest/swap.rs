//! Swaps and reloads.

use rustix::process::Signal;
use trimtab_tests::daemon::{CONFIG, Daemon, sched};
use trimtab_tests::guest::{self, AS_NOBODY, sh, wait_until, write};
use trimtab_tests::load::spin::Report;

use crate::{POLICIES, spin};

#[test(CGROUPS)]
fn every_policy_replaces_every_other_under_load() {
    let daemon = Daemon::start("fair");
    let tasks = [spin("--threads 6"), spin("--threads 4 --nap-us 2000"), spin("--cpus 1")];
    for (index, first) in POLICIES.iter().enumerate() {
        for policy in POLICIES[index..].iter().flat_map(|second| [first, second]) {
            daemon.swap(policy).ok();
            let status = daemon.status();
            assert_eq!(
                (&status["policy"], &status["engine"]),
                (&(*policy).into(), &"local".into())
            );
        }
    }
    for task in tasks {
        let gap = task.finish::<Report>().longest_gap_ms;
        assert!(gap < 1000.0, "{gap}");
    }
    assert_eq!(daemon.count("/fallbacks"), 0);
    daemon.finish();
}

#[test(TWO)]
fn a_bad_swap_or_reload_changes_nothing() {
    let daemon = Daemon::testbed(&sched("shinjuku", ""));
    let plans = || sh("bpftool map dump pinned /sys/fs/bpf/trimtab/sched_plans").ok();
    let before = plans();
    daemon.swap("shinjuko").refused("did you mean `shinjuku`");
    daemon.swap("fifo slise=1ms").refused("did you mean `slice`");
    daemon.swap("fifo slice=1ns").refused("out of range");
    daemon.swap("fifo --enclave web").refused("no enclave `web`");
    daemon.swap("puppet act=panic-at-start").refused("too soon");
    daemon.swap("puppet act=no-plan").refused("no plan");
    daemon.swap("puppet act=foreign").refused("outside its enclave");
    daemon.swap("/usr/bin/true").refused("not a Trimtab policy");
    assert_eq!(daemon.swap("fifo slice").code, Some(2));
    sh(&format!("{AS_NOBODY} trimtab swap sched fifo")).refused("permission denied");

    daemon
        .reload("[sched]\npolicy = 'fifo'\ndedline = '1s'")
        .refused("trimtab.toml:3: unknown key `dedline`");
    daemon
        .reload(&sched(
            "fifo",
            "[[sched.enclave]]\nname = 'far'\ncpus = '900'\ncgroups = ['a']\npolicy = 'fair'",
        ))
        .refused("has CPUs 900");
    let _taken = std::net::TcpListener::bind("127.0.0.1:9477").unwrap();
    daemon.reload(&sched("fifo", "[metrics]")).refused("cannot serve metrics");
    daemon.process.signal(Signal::HUP);
    wait_until("SIGHUP to be refused", || {
        daemon.log().matches("cannot serve metrics").count() == 2
    });
    assert_eq!(plans(), before);
    assert_eq!(daemon.status()["policy"], "shinjuku");
    daemon.finish();
}

#[test(TWO)]
fn sighup_follows_the_file_and_a_subsystem_can_be_switched_off_and_on() {
    let daemon = Daemon::start("fair");
    write(CONFIG, &sched("fifo", ""));
    daemon.process.signal(Signal::HUP);
    daemon.await_status("fifo", |status| status["policy"] == "fifo");
    daemon.await_count("/transactions/committed", 3);
    daemon.assert_stayed_attached();

    daemon.reload("").ok();
    assert_eq!(guest::scheduler(), None);
    sh("trimtab status").ok();
    daemon.reload(&sched("slo", "")).ok();
    assert!(guest::scheduler().is_some());
    daemon.stop();
}

#[test(TWO)]
fn observing_attaches_no_scheduler() {
    let attachments = guest::enable_seq();
    let daemon = Daemon::launch("trimtab run --observe", &sched("fair", ""));
    daemon.swap("slo").ok();
    let status = daemon.status();
    assert_eq!(
        (&status["state"], &status["classes"][0]["name"]),
        (&"observing".into(), &"latency".into())
    );
    assert!(sh("trimtab why /").ok().contains("would run at the top level"));
    daemon.stop();
    assert_eq!(guest::enable_seq(), attachments);
}
