//! Inside the packaged unit's sandbox.

use trimtab_tests::cgroup::Cgroup;
use trimtab_tests::guest::{AS_NOBODY, Process, sh, wait_until, write};
use trimtab_tests::memtier::config;

use super::damon_is_as_found;

#[test(SYSTEMD)]
fn the_unit_may_tier_another_users_process_to_a_swap_file() {
    sh("fallocate -l 128M /swap && chmod 600 /swap && mkswap -q /swap && swapon /swap").ok();
    let db = Cgroup::new("db");
    let process = Process::ready(&db.enter(&format!("{AS_NOBODY} trimtab-load hotset 40")));
    sh("dpkg -i /usr/local/bin/trimtab_*-1_amd64.deb && mkdir -p /etc/trimtab").ok();
    write("/etc/trimtab/trimtab.toml", &config("swap", ""));
    sh("systemctl start trimtab").ok();
    wait_until("cold pages to leave DRAM", || {
        db.mib("memory.swap.current") > 25.0 && db.mib("memory.current") < 20.0
    });
    process.verify();
    sh("swapoff /swap && dpkg -r trimtab && rm /etc/trimtab/trimtab.toml").ok();
    assert!(damon_is_as_found());
}
