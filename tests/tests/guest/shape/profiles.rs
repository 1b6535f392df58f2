//! `trimtab profile`.

use serde_json::Value;
use trimtab_tests::daemon::{CONFIG, Daemon};
use trimtab_tests::guest::{Process, read, sh, write};
use trimtab_tests::shape::{DISK_BYTES, LINK_MBIT, Link, NullDisk, PEER, flow};

use crate::assert_near;

fn bytes_a_second(point: &Value) -> f64 {
    point["size"].as_f64().unwrap() * point["per_second"].as_f64().unwrap()
}

#[test(DISKS)]
fn a_disk_is_measured_never_written_while_it_holds_data_and_admits_by_its_profile() {
    let _disk = NullDisk::new(8);
    let config = |iops: u32| flow("db", NullDisk::PATH, &format!("iops = {iops}\nsize = '16KiB'"));
    write(CONFIG, &config(500));
    sh(&format!("trimtab run --config {CONFIG}"))
        .refused("measure it with `trimtab profile /dev/nullb0`");

    let writes = || read("/sys/block/nullb0/stat").split_whitespace().nth(4).unwrap().to_owned();
    let last_byte = |byte: &str| {
        sh(&format!("printf '{byte}' | dd of=/dev/nullb0 bs=1 seek=8388607 conv=fsync")).ok()
    };
    last_byte("x");
    let before = writes();
    sh("trimtab profile /dev/nullb0 --write").refused("it holds data, 7MiB from its start");
    let measured: Value = sh("trimtab profile /dev/nullb0 --time 400ms --json").json();
    assert_eq!(writes(), before);
    assert_near(
        "4 KiB reads",
        bytes_a_second(&measured["profile"]["points"][0]) / DISK_BYTES,
        1.0,
        0.06,
    );

    let daemon = Daemon::with_config(&config(500));
    daemon.reload(&config(700)).refused("the flow `db` is refused");
    sh("trimtab profile /dev/nullb0").refused("has flows");
    daemon.stop();

    last_byte("\\0");
    let measured: Value = sh("trimtab profile /dev/nullb0 --time 400ms --write --json").json();
    assert!(measured["profile"]["points"].as_array().unwrap().len() == 15 && writes() != before);
    sh("cmp -n 8388608 /dev/nullb0 /dev/zero").ok();
}

#[test(DISKS)]
fn an_interface_is_measured_only_against_a_named_peer() {
    let _link = Link::new(1);
    sh("trimtab profile out").refused("it needs a peer");
    let mut peer =
        Process::spawn(&format!("ip netns exec peer trimtab profile --listen {PEER}:7000"));
    assert!(peer.line().starts_with("discarding"));
    let measured: Value =
        sh(&format!("trimtab profile out --peer {PEER}:7000 --time 600ms --json")).json();
    for point in measured["profile"]["points"].as_array().unwrap() {
        assert_near("Mbit a second", bytes_a_second(point) / 125e3, LINK_MBIT, 4.0);
    }
    let daemon = Daemon::with_config(&flow("db", "out", "rate = '30Mbit'"));
    daemon.reload(&flow("db", "out", "rate = '50Mbit'")).refused("the flow `db` is refused");
    daemon.stop();
}
