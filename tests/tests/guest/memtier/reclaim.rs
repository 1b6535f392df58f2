//! What batches cannot part, floors, and what tiering really saves.

use trimtab_tests::cgroup::Cgroup;
use trimtab_tests::daemon::Daemon;
use trimtab_tests::guest::{read, sh, wait_until};
use trimtab_tests::limits::{MIB, blank_file};
use trimtab_tests::memtier::{Zram, reclaiming};

use super::{saving, status};
use crate::assert_near;

#[test(RECLAIM)]
fn scattered_cold_pages_and_cold_page_cache_go_and_the_saving_is_net() {
    let (_swap, db) = (Zram::new(256), Cgroup::new("db"));
    let mut process = db.hotset("40 --pages --unadvised --pause-ms 5");
    sh(&db.enter(&format!("cat {} >/dev/null", blank_file("archive", 40)))).ok();
    let daemon = Daemon::with_config(&reclaiming("swap", ""));
    wait_until("the cache to go", || db.number("memory.stat", "file") < 4.0 * MIB);
    wait_until("the cold pages to go", || db.mib("memory.swap.current") > 27.0);
    assert!(process.placement().hot_away < 0.1 && status()["targets"][0]["guard_trips"] == 0);
    assert!(sh("trimtab why db").ok().contains("of page cache reclaimed in all"));
    let zram =
        || read("/sys/block/zram0/mm_stat").split_whitespace().nth(2).unwrap().parse::<f64>();
    wait_until("the saving to agree with the kernel", || {
        (saving("saved_bytes") - db.mib("memory.swap.current") + zram().unwrap() / MIB).abs() < 0.3
    });
    assert!(saving("compressed_bytes") > 0.5);
    process.verify();
    daemon.stop();
}

#[test(RECLAIM)]
fn each_match_keeps_its_floor_and_noise_stays_out_of_zram() {
    let (_swap, _db) = (Zram::new(256), Cgroup::new("db"));
    let [large, noisy] = ["db/large", "db/noisy"].map(Cgroup::new);
    let processes = [large.hotset("30"), noisy.hotset("30 --noise")];
    let daemon =
        Daemon::with_config(&reclaiming("swap", "floor = '20MiB'").replace("'db'", "'db/*'"));
    let refused = |why: &str| status()["refused"][why].as_u64().unwrap_or(0);
    // Each has 96 cold batches, so this takes several epochs.
    wait_until("refusals", || refused("floor") > 150 && refused("incompressible") > 250);
    assert_near("what is left", large.mib("memory.current"), 20.3, 0.7);
    assert!(noisy.mib("memory.swap.current") < 2.0);
    assert_near("the noise", saving("incompressible_bytes"), 24.0, 1.5);
    assert!(sh("trimtab why db/noisy").ok().contains("zram could not shrink it"));
    processes.into_iter().for_each(|process| process.verify());
    daemon.stop();
}
