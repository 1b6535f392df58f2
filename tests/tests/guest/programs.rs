//! Every BPF program passes the verifier of every kernel that can run it.

use serde_json::Value;
use trimtab_tests::daemon::Daemon;
use trimtab_tests::guest::sh;
use trimtab_tests::memtier::{self, Zram};
use trimtab_tests::shape::{NullDisk, flow, tenant};
use trimtab_tests::wake::await_hooks;
use trimtab_tests::{limits, offload};

#[test(FOUR, STOCK, OTHERS, NO_SCHED_EXT)]
fn every_subsystem_loads_its_programs() {
    let _world = (Zram::new(16), NullDisk::new(8), tenant("db"));
    sh("modprobe -a ib_uverbs rdma_rxe").ok();
    let has_sched_ext = std::path::Path::new("/sys/kernel/sched_ext").exists();
    let sections: [&str; 6] = [
        &limits::config(1.0, 64, ""),
        &memtier::config("swap", "[wake]"),
        "[steer]\n[warm]\n",
        NullDisk::STATED,
        &flow("db", NullDisk::PATH, "iops = 100"),
        if has_sched_ext { "[sched]" } else { "" },
    ];
    let daemon = Daemon::with_config(&sections.concat());
    await_hooks();
    assert_eq!(offload::status()["failures"], serde_json::json!([]));
    let loaded = sh("bpftool -j prog show").json::<Vec<Value>>();
    let has =
        |name: &str| loaded.iter().any(|program| program["name"] == format!("trimtab_{name}"));
    for name in [
        "period", "charge", "access", "switch", "cq_run", "user", "rxe", "pace", "steer", "call",
        "window",
    ] {
        assert!(has(name), "{name}");
    }
    assert_eq!(has("enqueue"), has_sched_ext);
    daemon.stop();
}
