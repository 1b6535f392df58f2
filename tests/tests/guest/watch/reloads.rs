//! What `reload`, `swap`, `status` and `check` tell an operator.

use serde_json::Value;
use trimtab_tests::cgroup::Cgroup;
use trimtab_tests::daemon::{CONFIG, Daemon, sched};
use trimtab_tests::guest::{self, sh, write};
use trimtab_tests::limits::{App, config};

use super::number;
use crate::assert_near;

#[test(BLAME)]
fn a_dry_run_changes_nothing_and_warns_as_the_reload_does() {
    let app = App::new(["a"]);
    let daemon = Daemon::with_config(&config(2.0, 512, ""));
    let (member, mut allocator) = (&app.members[0], app.members[0].allocator("40"));
    allocator.allocate().unwrap();
    member.spin("").await_cpu_time(0.3);
    let busy = member.spin("");
    busy.await_cpu_time(0.1);
    let same = sh("trimtab reload --dry-run");
    assert_eq!((&*same.out, &*same.err), ("a reload would change nothing\n", ""));

    write(CONFIG, &(config(0.2, 32, "") + &sched("slo", "params = { batch = 'bacth' }")));
    let dry = sh("trimtab reload --dry-run");
    for line in
        ["~ limits.app[shop].memory = \"32MiB\" (now \"512MiB\")", "+ sched.policy = \"slo\""]
    {
        assert!(dry.out.contains(line), "{dry:#?}");
    }
    assert!(guest::scheduler().is_none() && member.cpu_limit() > 0.5 && member.oom_kills() == 0.0);
    for said in [dry.err, sh("trimtab reload").err] {
        assert!(
            ["0.2 CPUs, below the", "a process could be killed", "`bacth` matches nothing"]
                .iter()
                .all(|it| said.contains(it)),
            "{said}"
        );
    }
    write(CONFIG, "[shed]");
    sh("trimtab reload --dry-run").refused("did you mean `sched`");
    daemon.stop();
}

#[test(BLAME)]
fn a_swap_starts_the_counts_afresh_and_status_has_the_parameters() {
    let (daemon, task) = (Daemon::start("fair"), crate::spin("--nap-us 100 --burst-us 1000"));
    task.await_cpu_time(0.3);
    assert!(number(&daemon.status()["classes"][0]["run_ns"]) > 0.25e9);
    daemon.swap("SLO latency_slice=70us").ok();
    assert!(number(&daemon.status()["classes"][0]["run_ns"]) < 0.02e9);
    assert!(sh("trimtab status").ok().contains("latency_slice=70us slice=3ms"));
    daemon.swap("kernel").ok();
    assert!(
        guest::scheduler().is_none()
            && sh("trimtab status").ok().contains("the kernel's scheduler is in charge")
    );
    daemon.swap("fair").ok();
    assert!(guest::scheduler().is_some());
    daemon.stop();
}

#[test(BLAME)]
fn a_deep_cgroup_keeps_its_quota_and_one_past_the_limit_is_counted() {
    let (daemon, mut chain) = (Daemon::start("fair"), Vec::new());
    chain.extend((1..=128).map(|depth| Cgroup::new(&vec!["d"; depth].join("/"))));
    assert_eq!(daemon.count("/untracked_cgroups"), 0);
    chain.push(Cgroup::new(&["d"; 129].join("/")));
    assert_eq!(daemon.count("/untracked_cgroups"), 1);
    chain[40].set("cpu.max", "2000 10000");
    let task = chain[128].spin("");
    task.await_cpu_time(0.02);
    assert_near("its use", guest::rates(0.5, || [task.cpu_time()])[0], 0.2, 0.03);
    drop(task);
    chain.into_iter().rev().for_each(drop);
    daemon.finish();
}

#[test(BLAME)]
fn what_keeps_trimtab_from_doing_anything_is_named() {
    assert!(sh("trimtab check /dev/null").err.contains("nothing runs"));
    let read_only = "mkdir -p /run/trimtab && mount -t tmpfs -o ro none /run/trimtab";
    for command in ["run", "restore"] {
        let refusal = sh(&format!("unshare -m sh -c '{read_only} && trimtab {command}'"))
            .refused("Read-only file system");
        assert!(!refusal.err.contains("sudo"));
    }
    let _rdma = Cgroup::new("rdma");
    write(CONFIG, "[wake]\nirqs = ['virtio*']\nparams = { cgroups = 'rd*' }");
    let live: Value = sh(&format!("trimtab check --live --json {CONFIG}")).json();
    assert_eq!(live["matches"][0]["cgroups"][0], "/rdma");
    assert!(live["other_matches"][0]["matches"][0].as_str().unwrap().contains("virtio"));
}
