//! What runs on every kernel.

use trimtab_tests::daemon::Daemon;
use trimtab_tests::guest::{rates, sh, wait_until};
use trimtab_tests::shape::{Link, NullDisk, flow, tenant};

use super::{GREEDY, await_rates};

#[test(KERNELS)]
fn a_disks_promise_holds_beside_a_greedy_flow_which_gets_all_that_is_idle() {
    let (_disk, [db, backup]) = (NullDisk::new(64), ["db", "backup"].map(tenant));
    let flows = flow("db", NullDisk::PATH, "iops = 1200") + &flow("backup", NullDisk::PATH, GREEDY);
    let daemon = Daemon::with_config(&format!("{}{flows}", NullDisk::STATED));
    let reads = || [db.io("rios"), backup.io("rios")];
    let _greedy = backup.fio("--iodepth 96");
    await_rates([0.0, 2500.0], 0.05, reads);
    let _reserved = db.fio("");
    await_rates([1200.0, 1300.0], 0.05, reads);
    daemon.stop();
    assert_eq!([db.get("io.max"), backup.get("io.max")], ["", ""]);
    wait_until("the greedy flow to crowd it out", || rates(0.5, reads)[0] < 900.0);
}

#[test(KERNELS)]
fn a_links_promise_holds_beside_a_greedy_flow_which_gets_all_that_is_idle() {
    let (_link, [db, backup]) = (Link::new(1), ["db", "backup"].map(tenant));
    let flows = flow("db", "out", "rate = '28Mbit'") + &flow("backup", "out", GREEDY);
    let daemon = Daemon::with_config(&format!("{}{flows}", Link::STATED));
    let greedy = backup.iperf("-P 4");
    await_rates([39.2], 0.06, || [greedy.mbit()]);
    let reserved = db.iperf("");
    await_rates([28.0, 11.2], 0.06, || [reserved.mbit(), greedy.mbit()]);
    daemon.stop();
    assert!(sh("tc qdisc show dev out").ok().starts_with("qdisc noqueue 0:"));
}
