//! Memory passing between members.

use trimtab_tests::daemon::Daemon;
use trimtab_tests::guest::{Process, sh, wait_until};
use trimtab_tests::limits::{App, blank_file, config};

use super::{await_warning, memory_only, status};

#[test(BUDGETS)]
fn a_backup_never_takes_a_working_set_and_gives_its_cache_up_on_demand() {
    let app = App::new(["db", "backup", "job"]);
    let [db, backup, job] = &app.members;
    let _reader =
        Process::ready(&db.enter(&format!("trimtab-load reread {}", blank_file("db", 160))));
    let daemon = Daemon::with_config(&memory_only(400, ""));
    // Twice, since the second time is all refaults.
    let archive = blank_file("archive", 400);
    sh(&backup.enter(&format!("cat {archive} {archive} >/dev/null"))).ok();
    assert!(backup.mib("memory.current") > 50.0);
    job.allocator("120").allocate().expect("cache makes way");
    assert!(
        db.mib("memory.current") >= 160.0 && db.refaulted_mib() == 0.0,
        "it has {} MiB, and has refaulted {}: {}",
        db.mib("memory.current"),
        db.refaulted_mib(),
        sh("trimtab why shop/db; trimtab status").ok()
    );
    assert_eq!(app.parent.oom_kills(), 0.0);
    daemon.stop();
}

#[test(BUDGETS)]
fn a_member_that_refaults_while_it_is_shrunk_gets_its_cache_back() {
    let app = App::new(["looper", "stale"]);
    let [looper, stale] = &app.members;
    let _reader =
        Process::ready(&looper.enter(&format!("trimtab-load reread {}", blank_file("db", 120))));
    sh(&stale.enter(&format!("cat {} >/dev/null", blank_file("archive", 120)))).ok();
    let mut holder = looper.allocator("20");
    holder.allocate().unwrap();
    let daemon = Daemon::with_config(&memory_only(250, ""));
    wait_until("the unused cache to go", || stale.mib("memory.current") < 110.0);
    // Only pinned memory can take a working set's room.
    let mut grower = stale.allocator("130");
    grower.allocate().unwrap();
    wait_until("the looper to refault", || looper.refaulted_mib() > 0.0);
    drop(grower);
    wait_until("the refaults to end", || {
        trimtab_tests::guest::rates(1.0, || [looper.refaulted_mib()]) == [0.0]
            && looper.mib("memory.current") >= 140.0
    });
    assert!(sh("trimtab why shop/stale").ok().contains("had memory.high set to"));
    daemon.stop();
}

#[test(BUDGETS)]
fn an_application_that_is_over_its_budget_already_is_reported_and_not_killed() {
    let app = App::new(["a"]);
    let mut holder = app.members[0].allocator("120");
    holder.allocate().unwrap();
    let daemon = Daemon::with_config(&memory_only(64, ""));
    await_warning("was over its memory budget already");
    app.members[0].allocator("8").allocate().unwrap();
    assert!(holder.exited().is_none() && app.members[0].mib("memory.high") < 200.0);
    drop(holder);
    wait_until("the budget to hold", || app.members[0].mib("memory.high") <= 64.0);
    assert_eq!(status()["hard_limits"], 0);
    daemon.stop();
}

#[test(BUDGETS)]
fn a_runtime_that_starts_in_a_shrunk_member_sees_its_declared_allowance() {
    let app = App::new(["a"]);
    app.members[0].set("memory.max", "300M");
    let daemon = Daemon::with_config(&config(1.0, 1024, ""));
    app.await_shrunk();
    let seen =
        sh(&app.members[0].enter("cat /sys/fs/cgroup/$(cut -d: -f3 /proc/self/cgroup)/memory.max"))
            .ok();
    assert_eq!(seen.trim(), (300 << 20).to_string());
    app.members[0].allocator("280").allocate().unwrap();
    assert!(app.members[0].allocator("320").allocate().is_none(), "it is a ceiling");
    daemon.stop();
}

#[test(BUDGETS)]
fn cache_that_the_kernel_protects_is_granted_and_does_not_make_a_member_crawl() {
    let app = App::new(["a", "b", "c"]);
    let inner = trimtab_tests::cgroup::Cgroup::new("shop/a/inner").with("memory.min", "max");
    let daemon = Daemon::with_config(&memory_only(300, ""));
    let mut reader =
        Process::spawn(&inner.enter(&format!("cat {} >/dev/null", blank_file("archive", 220))));
    assert!(reader.wait().success() && app.parent.oom_kills() == 0.0);
    daemon.stop();
}
