//! The example for systemd services, with the packaged unit.

use trimtab_tests::cgroup::Cgroup;
use trimtab_tests::guest::{sh, wait_until, write};

use super::{await_warning, status};

#[test(SYSTEMD)]
fn services_stay_managed_across_restarts_and_reloads_of_systemd() {
    let unit =
        "[Service]\nSlice=shop.slice\nCPUWeight=100\nCPUQuota=80%\nExecStart=/bin/sleep infinity\n";
    for name in ["shop-web", "shop-db"] {
        write(&format!("/etc/systemd/system/{name}.service"), unit);
    }
    sh("dpkg -i /usr/local/bin/trimtab_*-1_amd64.deb && mkdir -p /etc/trimtab &&
        cp /usr/share/doc/trimtab/examples/systemd.toml /etc/trimtab/trimtab.toml &&
        systemctl start shop-web shop-db trimtab")
    .ok();
    let [web, db] = ["web", "db"].map(|name| {
        std::mem::ManuallyDrop::new(Cgroup {
            folder: format!("/sys/fs/cgroup/shop.slice/shop-{name}.service"),
        })
    });
    for step in ["true", "systemctl restart shop-web", "systemctl daemon-reload"] {
        sh(step).ok();
        wait_until(step, || {
            web.cpu_limit() <= 0.1 && db.cpu_limit() == 0.25 && db.mib("memory.high") == 256.0
        });
    }
    sh("systemctl set-property --runtime shop-db CPUQuota=60%").ok();
    await_warning("has its cpu.max from someone else");
    assert_eq!(status()["failed_writes"], 0);

    // With the guardian killed too, it is left to the unit.
    sh("pkill -STOP -x trimtab && pkill -KILL -x tt-guardian && pkill -KILL -x trimtab; systemctl stop trimtab").ok();
    wait_until("the units' own values", || web.cpu_limit() == 0.8);
    assert_eq!([db.get("cpu.max"), db.get("memory.high")], ["60000 100000", "max"]);
    sh("systemctl stop shop-web shop-db && dpkg -r trimtab && rm /etc/trimtab/trimtab.toml").ok();
}
