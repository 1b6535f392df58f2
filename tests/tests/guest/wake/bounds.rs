//! Who may be boosted, and what a boost cannot override.

use serde_json::Value;
use trimtab_tests::cgroup::Cgroup;
use trimtab_tests::daemon::sched;
use trimtab_tests::guest::{Process, rates, sh, wait_until};
use trimtab_tests::load::Latency;
use trimtab_tests::offload::{REGION, agent, await_engines};
use trimtab_tests::wake::{Pair, await_hooks, soft_roce, status};

use super::{count, start};
use crate::{assert_near, metrics, spin};

#[test(DEVICES)]
fn a_storm_keeps_to_the_budget_and_to_cpu_max() {
    soft_roce();
    let (storm, daemon) = (Cgroup::new("storm"), start("fair", "params.budget = 10"));
    await_hooks();
    // At this nice value the pair has next to nothing but its boosts.
    let pair =
        Pair::listen(&storm.enter("nice -n 19 ibv_rc_pingpong -e -d rxe0 -g 1 -s 1 -n 100000000"));
    sh("echo -cpu >/sys/fs/cgroup/cgroup.subtree_control").ok();
    let _client = pair.start();
    wait_until("the storm", || count("wakeups") > 1000);
    let [woken, boosted] = rates(0.2, || ["wakeups", "boosted"].map(|it| count(it) as f64));
    assert!(boosted < woken / 4.0, "{boosted} boosts for {woken} wake-ups, with nobody in the way");
    let spinner = spin("");
    wait_until("the budget to run out", || count("over_budget") > 0);
    // The spinner shares the rest with however many kernel workers run.
    let [taken, left] = rates(0.5, || [storm.usage(), spinner.cpu_time()]);
    assert!(taken < 0.17 && left > 0.15, "the pair has {taken}, and the spinner {left}");
    // It is the budget that holds the pair back: the storm has not died down.
    let refusals = count("over_budget");
    wait_until("it to run out beside the spinner", || count("over_budget") > refusals);
    drop(spinner);

    sh("trimtab swap wake boost budget=30").ok();
    sh("echo +cpu >/sys/fs/cgroup/cgroup.subtree_control").ok();
    storm.set("cpu.max", "2000 20000");
    wait_until("throttling", || daemon.count("/throttled") > 0);
    assert_near("CPUs", rates(0.6, || [storm.usage()])[0], 0.1, 0.04);
    daemon.finish();
}

#[test(DEVICES)]
fn a_baton_passes_the_cpu_only_where_the_plan_allows_and_it_shows_in_every_tool() {
    let [web, other] = ["web", "other"].map(Cgroup::new);
    let link = format!("params.handoff = 'web'\n[metrics]\n[link]\nregion = 'file:{REGION}'");
    let daemon = start("fifo", &link);
    let round_trip = |cgroup: &Cgroup| {
        let _spinner = Process::ready(&cgroup.enter("trimtab-load spin"));
        sh(&cgroup.enter("trimtab-load relay baton --rounds 20")).json::<Latency>().p50
    };
    let (allowed, plain) = (round_trip(&web), round_trip(&other));
    assert!(allowed * 10.0 < plain, "{allowed} us where it is allowed, and {plain} elsewhere");

    assert!(sh("trimtab status").ok().contains("100% on the same CPU"));
    assert!(sh("trimtab top --once --interval 100ms").ok().contains("wake: boost"));
    assert!(sh("trimtab why web").ok().contains("may hand CPUs over"));
    assert!(!sh("trimtab why other").ok().contains("may hand CPUs over"));
    let total = format!("trimtab_wake_latency_seconds_count{{}} {}\n", count("wakeups"));
    assert!(metrics().contains(&total), "{}", metrics());
    assert!(
        sh("bpftool map dump pinned /sys/fs/bpf/trimtab/wake_plan")
            .ok()
            .contains("\"slice_ns\": 200000")
    );
    sh("trimtab record --subsystem wake --duration 200ms /tmp/wake.rec && trimtab replay /tmp/wake.rec").ok();

    // A plan that is out of bounds leaves nobody favoured.
    sh("trimtab swap wake puppet").ok();
    wait_until("a refusal", || status()["refused"]["unknown"].as_u64() > Some(0));
    assert!(status()["refused"]["bounds"] == 1 && status()["boosting"] == false);

    let _agent = agent();
    sh("trimtab swap wake boost handoff=other").ok();
    await_engines("remote");
    assert!(round_trip(&other) * 10.0 < plain);
    daemon.finish();
}

#[test(CROWDED)]
fn interrupts_past_the_limit_are_counted_in_a_warning_until_there_is_room() {
    let named = sh("grep -cE 'virtio.*put$' /proc/interrupts").ok().trim().parse::<u32>().unwrap();
    assert!(named > 256, "the guest has only {named}");
    let daemon = start("fair", "irqs = ['virtio*put']");
    let warning = format!("{} interrupts are past the limit of 256", named - 256);
    wait_until("the warning", || sh("trimtab status").out.contains(&warning));

    daemon.reload(&sched("fair", "[wake]\nirqs = ['virtio*output']")).ok();
    wait_until("room", || !sh("trimtab status").out.contains("past the limit"));
    let followed: Vec<Value> = sh("bpftool -j map dump name wake_irqs").json();
    let outputs = sh("grep -cE 'virtio.*output$' /proc/interrupts").ok();
    assert_eq!(followed.len().to_string(), outputs.trim());
    daemon.stop();
}
