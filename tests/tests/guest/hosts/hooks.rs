//! Kernels that lack a hook. To BPF, a function that was inlined is one whose name is not in the BTF.

use trimtab_tests::cgroup::Cgroup;
use trimtab_tests::daemon::Daemon;
use trimtab_tests::guest::{rates, sh, wait_until};
use trimtab_tests::limits::{App, config};
use trimtab_tests::offload::status;
use trimtab_tests::wake::{self, Pair};

use crate::assert_near;

const BTF: &str = "/sys/kernel/btf/vmlinux";

fn without(names: &[&str], config: &str) -> Daemon {
    let mut types = std::fs::read(BTF).unwrap();
    for name in names {
        let whole = format!("\0{name}\0");
        let at = types.windows(whole.len()).position(|it| it == whole.as_bytes()).expect(name);
        types[at + 1] = b'X';
    }
    std::fs::write("/tmp/btf", types).unwrap();
    let run = format!("mount --bind /tmp/btf {BTF} && exec trimtab run \"$@\"");
    Daemon::launch(&format!("exec unshare -m sh -c '{run}' -"), config)
}

#[test(HOOKLESS)]
fn limits_do_their_job_without_any_one_hook() {
    for name in [
        "sched_cfs_period_timer",
        "throttle_cfs_rq",
        "__refill_cfs_bandwidth_runtime",
        "page_counter_try_charge",
        "btf_trace_mark_victim",
    ] {
        let app = App::new(["a"]);
        let [member] = &app.members;
        let daemon = without(&[name], &config(0.4, 256, ""));
        let said = sh("trimtab status").ok();
        assert!(
            said.contains(&format!("{} cannot be hooked", name.trim_start_matches("btf_trace_"))),
            "{said}"
        );
        assert_eq!(said.matches("cannot be hooked").count(), 1, "{said}");
        app.await_shrunk();
        let task = member.spin_within_limits("--burst-us 1000");
        wait_until("the whole budget", || (0.3..=0.4).contains(&member.cpu_limit()));
        drop(task);
        member.allocator("160").allocate().expect("memory within the budget");
        assert!(member.allocator("400").allocate().is_none(), "memory past the budget");
        app.await_shrunk();
        daemon.stop();
    }
}

#[test(HOOKLESS)]
fn quotas_hold_without_the_schedulers_hooks() {
    const USUAL: &str = "__traceiter_sched_entry_tp";
    let group = Cgroup::new("capped").with("cpu.max", "20000 100000");
    for (names, warnings) in [(&[USUAL][..], 0), (&[USUAL, "rcu_note_context_switch"], 1)] {
        let daemon = without(names, "[sched]");
        let task = group.spin("--burst-us 1000");
        task.await_cpu_time(0.1);
        assert_near("use", rates(1.0, || [group.usage()])[0], 0.2, 0.02);
        assert_eq!(daemon.status()["warnings"].as_array().unwrap().len(), warnings);
        daemon.finish();
    }
}

#[test(HOOKLESS)]
fn wake_says_when_it_cannot_tell_which_interrupts_a_network_device_shares() {
    for (names, warnings) in [(&[][..], 0), (&["napi_schedule_prep"], 1)] {
        let daemon = without(names, "[wake]");
        assert_eq!(sh("trimtab status").ok().matches("a network device shares").count(), warnings);
        daemon.stop();
    }
}

#[test(HOOKLESS)]
fn wake_takes_kprobes_for_modules_that_have_no_btf() {
    // With its signature's marker changed too, the kernel takes each as unsigned.
    sh(r#"set -e
        for file in $(modprobe -a --show-depends rdma_rxe ib_uverbs | awk '!seen[$2]++ && $1 == "insmod" { print $2 }'); do
            name=$(basename $file .ko.xz)
            [ ! -e /sys/module/$name ] || continue
            /usr/lib/apt/apt-helper cat-file $file | LC_ALL=C sed 's/\.BTF\x00/.XTF\x00/; s/~Module signature/~Xodule signature/' >/tmp/$name.ko
            insmod /tmp/$name.ko
        done"#)
    .ok();
    assert!(!std::path::Path::new("/sys/kernel/btf/ib_uverbs").exists());
    wake::soft_roce();
    let daemon = Daemon::with_config("[sched]\n[wake]");
    wake::await_hooks();
    assert!(sh("trimtab status").ok().contains("so it has kprobes"));
    assert!(
        Pair::listen("ibv_rc_pingpong -e -d rxe0 -g 1 -s 64 -n 300").run().contains("300 iters")
    );
    wait_until("boosts", || {
        ["wakeups", "boosted"].iter().all(|it| status()["wake"][it].as_u64() > Some(200))
    });
    daemon.finish();
}
