//! Weights, and what members are said to need.

use trimtab_tests::daemon::{CONFIG, Daemon, sched};
use trimtab_tests::guest::{sh, wait_until, write};
use trimtab_tests::limits::{App, MIB, config};

use super::{is_untouched, status, use_of};
use crate::{assert_near, metrics};

fn need(pointer: &str) -> f64 {
    status()["needs"][0].pointer(pointer).and_then(|it| it.as_f64()).unwrap_or(0.0)
}

#[test(BUDGETS)]
fn a_contended_budget_follows_cpu_weight_and_the_demand_is_not_clipped() {
    for scheduler in [String::new(), sched("fair", "")] {
        let app = App::new(["heavy", "light"]);
        let [heavy, light] = &app.members;
        let daemon = Daemon::with_config(&config(0.4, 512, &format!("[metrics]\n{scheduler}")));
        let _first = heavy.spin("");
        wait_until("the budget", || heavy.cpu_limit() > 0.3 && heavy.cpu_limit() < 0.4);
        wait_until("a demand of a whole CPU", || {
            (0.9..1.2).contains(&need("/members/0/cpu/demand"))
        });
        assert!(
            need("/cpu/needed") > 1.0
                && sh("trimtab why shop/heavy").ok().contains("needs a budget of 1.")
        );
        assert!(
            metrics().contains(r#"member_demand_cpus{app="shop",member="shop/heavy",kind="peak"}"#)
        );

        let _second = light.spin("");
        heavy.set("cpu.weight", "300");
        // It must last, since the limits can pass through that ratio on their way to equal parts.
        let is_split = || (2.5..3.1).contains(&(heavy.cpu_limit() / light.cpu_limit()));
        wait_until("a split by weight", || {
            let [more, less] = use_of(1.0, [heavy, light]);
            more > 2.4 * less && is_split()
        });
        let used = use_of(2.0, [heavy, light]);
        assert_near("the heavy one's share", used[0] / (used[0] + used[1]), 0.74, 0.06);
        daemon.stop();
    }
}

#[test(BUDGETS)]
fn observing_needs_no_budget_and_says_what_it_should_be() {
    let (app, unbudgeted) =
        (App::new(["a"]), "[[limits.app]]\nname = 'shop'\ncgroups = ['shop/*']");
    let [member] = &app.members;
    write(CONFIG, unbudgeted);
    sh(&format!("trimtab run --config {CONFIG}")).refused("needs a budget");
    let daemon = Daemon::launch("trimtab run --observe", unbudgeted);
    let (_task, mut holder) =
        (member.spin("--burst-us 3000 --nap-us 7000"), member.allocator("100"));
    holder.allocate().unwrap();
    wait_until("the demand", || need("/memory/demand") > 100.0 * MIB && need("/cpu/demand") > 0.28);
    drop(holder);
    wait_until("the demand to fall", || need("/memory/demand") < 30.0 * MIB);
    assert_near("the budget of memory", need("/memory/needed") / MIB, 130.0, 12.0);
    assert_near("that of CPU", need("/cpu/needed"), 0.4, 0.1);
    assert!(is_untouched(member));
    daemon.stop();
}

#[test(BUDGETS)]
fn a_program_is_shown_its_allowance_and_then_the_sum_holds_again() {
    let app = App::new(["original", "capped", "plain"]);
    let [original, capped, plain] = &app.members;
    original.set("cpu.max", "70000");
    original.set("memory.max", "300M");
    let bounds = "[[limits.app.member]]\ncgroups = ['shop/capped']\ncpu_ceiling = 0.5\nmemory_ceiling = '200Mi'";
    let daemon = Daemon::with_config(&config(0.9, 512, bounds));
    for (member, cpu, mib) in [(original, 70, 300), (capped, 50, 200), (plain, 90, 512)] {
        app.await_shrunk();
        let seen =
            sh(&member
                .enter(&format!("cat {}/cpu.max {0}/memory.high {0}/memory.max", member.folder)))
            .ok();
        assert_eq!(seen, format!("{cpu}000 100000\n{0}\n{0}\n", mib << 20));
    }
    app.await_shrunk();
    assert_eq!([plain.get("memory.max"), capped.get("memory.max")], ["max"; 2]);
    let _sleeper = trimtab_tests::guest::Process::spawn(&plain.enter("sleep 1000"));
    wait_until("an opening", || plain.get("memory.max") != "max");
    assert!(sh("trimtab why shop/plain").ok().contains("shown its whole allowance"));
    daemon.stop();
    assert!(is_untouched(plain));
}
