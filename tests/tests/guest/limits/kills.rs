//! Whom a budget kills, beside what `memory.max` on the parent does.

use rustix::process::Signal;
use trimtab_tests::daemon::Daemon;
use trimtab_tests::guest::{Process, sh, wait_until, write};
use trimtab_tests::limits::App;

use super::{await_warning, memory_only};

/// One member holds 78 MiB of 128, and then the other asks for more. Returns each one's kills, and `why`.
fn contest(
    by_kernel: bool,
    adjustments: [i32; 2],
    mib: u32,
    protection: &str,
) -> ([f64; 2], String) {
    let app = App::new(["steady", "worker"]);
    let [steady, worker] = &app.members;
    let mut processes = [steady.allocator("78"), worker.allocator(&format!("{mib} --small"))];
    for (process, adjustment) in processes.iter().zip(adjustments) {
        write(&format!("/proc/{}/oom_score_adj", process.pid()), &adjustment.to_string());
    }
    worker.set("memory.low", protection);
    processes[0].allocate().unwrap();
    let daemon = (!by_kernel).then(|| Daemon::with_config(&memory_only(128, "")));
    match by_kernel {
        true => app.parent.set("memory.max", "128M"),
        false => app.members.iter().for_each(|it| wait_until("a limit", || it.slack_mib() < 64.0)),
    }
    processes[1].allocate();
    wait_until("memory.max to be put back", || {
        app.members.iter().all(|it| it.get("memory.max") == "max")
    });
    let why = daemon.as_ref().map(|_| sh("trimtab why 'shop/*'").ok()).unwrap_or_default();
    daemon.into_iter().for_each(Daemon::stop);
    ([steady.oom_kills(), worker.oom_kills()], why)
}

#[test(KILLS)]
fn it_kills_where_the_kernel_would_by_adjustment_then_protection_then_growth() {
    for (adjustments, mib, low, [kernel, ours], words) in [
        ([-900, 1000], 70, "0", [[0.0, 1.0]; 2], "it has grown most"),
        ([0, -900], 70, "0", [[1.0, 0.0]; 2], "its oom_score_adj of 0 puts it first"),
        ([0, 0], 70, "0", [[1.0, 0.0], [0.0, 1.0]], "it has grown most"),
        ([0, 0], 70, "80M", [[1.0, 0.0]; 2], "protects a likelier member"),
        ([0, 0], 45, "0", [[0.0, 0.0]; 2], "shares the budget"),
    ] {
        assert_eq!(contest(true, adjustments, mib, low).0, kernel, "{adjustments:?} {mib} {low}");
        let (kills, why) = contest(false, adjustments, mib, low);
        assert!(
            kills == ours && why.contains(words),
            "{adjustments:?} {mib} {low}: {kills:?} {why}"
        );
    }
}

#[test(KILLS)]
fn nobody_is_killed_for_a_member_that_fills_tmpfs() {
    let app = App::new(["steady", "hoarder"]);
    let [steady, hoarder] = &app.members;
    let mut holder = steady.allocator("40");
    holder.allocate().unwrap();
    let daemon = Daemon::with_config(&memory_only(128, ""));
    let line = "dd if=/dev/zero of=/dev/shm/hoard bs=64k count=4000 status=none";
    let mut writer = Process::spawn(&hoarder.enter(line));
    await_warning("its memory is in tmpfs");
    let breaches = hoarder.number("memory.events", "high");
    wait_until("it to go on trying", || hoarder.number("memory.events", "high") > breaches + 3.0);
    assert_eq!(app.parent.oom_kills(), 0.0);
    assert!(holder.exited().is_none() && writer.exited().is_none());
    writer.signal(Signal::KILL);
    sh("rm /dev/shm/hoard").ok();
    daemon.stop();
}
