//! The soak's host: its devices, cgroups and workloads, and what must hold of them throughout.

use trimtab_tests::cards::{CALLS, Card};
use trimtab_tests::cgroup::Cgroup;
use trimtab_tests::daemon::{Daemon, sched};
use trimtab_tests::guest::{Process, read, sh, wait_for, write};
use trimtab_tests::limits::{self, App};
use trimtab_tests::load::spin::Report;
use trimtab_tests::memtier::{self, DAMON_STAT, KDAMONDS, Zram};
use trimtab_tests::offload::REGION;
use trimtab_tests::shape::{Link, NullDisk, Transfer, tenant};
use trimtab_tests::wake::soft_roce;
use trimtab_tests::{place, steer, warm};

/// Which of limits, memtier, wake, shape, steer, warm, place and the card are on.
pub const ALL: [bool; 8] = [true; 8];

const EXPORT: &str = "[[card.export]]\nname = 'docs'\nfolder = '/usr/share/doc/bash'\n";

/// They come and go.
const JOBS: &str = "shop/job *";

pub const WITH_ENCLAVE: u32 = 2;

/// `variant` changes a number in each section.
pub fn config(linked: bool, on: [bool; 8], variant: u32) -> String {
    let flow = |name: &str, cgroup: &str, rest: &str| {
        format!("[[shape.flow]]\nname = '{name}'\ncgroup = '{cgroup}'\n{rest}\n")
    };
    let disk = format!("device = '{}'", NullDisk::PATH);
    let shape = [
        NullDisk::STATED,
        Link::STATED,
        &flow("db", "shop/db", &format!("{disk}\niops = {}", 200 + 100 * variant)),
        &flow("web", "shop/web", "interface = 'out'\nrate = '2Mbit'"),
        &flow("rest", "outsider", &format!("{disk}\nclass = 'opportunistic'")),
    ];
    let sections = [
        limits::config(1.0 + f64::from(variant) / 4.0, 320 + 32 * variant, ""),
        memtier::config("swap", &format!("rate = '{}MiB'", 16 << variant))
            .replace("'db'", "'shop/db'")
            + &memtier::config("swap", "").replace("'db'", &format!("'{JOBS}'")),
        "[wake]\nirqs = ['virtio*-input']\n".to_owned(),
        shape.concat(),
        steer::config(steer::ADDRESS, "").replace("web/*", &format!("shop/web', '{JOBS}")),
        warm::config("shop/web", &format!("most = '{}MiB'", 8 << variant))
            + &warm::config(JOBS, ""),
        place::config(JOBS, "")
            + &place::config("shop/db", &format!("[place]\nrate = '{}MiB'", 16 << variant)),
        format!("[[card]]\nname = 'nic'\nregion = 'file:/dev/shm/nic'\n{EXPORT}{CALLS}"),
    ];
    let enclave =
        "[[sched.enclave]]\nname = 'web'\ncpus = '1'\ncgroups = ['shop/web']\npolicy = 'fifo'";
    let link = format!("[link]\nregion = 'file:{REGION}'\ntimeout = '2s'\n");
    let sections = sections.into_iter().zip(on).filter_map(|(section, on)| on.then_some(section));
    let sched = sched("fair", if variant == WITH_ENCLAVE { enclave } else { "" });
    sections.chain([sched]).chain(linked.then_some(link)).collect()
}

/// Dropped in this order: what uses a thing, and then the thing.
pub struct World {
    /// They nap and wake: in a member, on each CPU, and anywhere.
    witnesses: Vec<Process>,
    store: Process,
    pub interrupted: Process,
    _reads: Process,
    _servers: [Process; 2],
    pub card: Card,
    _transfer: Transfer,
    pub app: App<2>,
    pub outsider: Cgroup,
    _devices: (Zram, NullDisk, Link),
    affinity: String,
}

impl World {
    pub fn new() -> Self {
        sh(&format!("rm -f {REGION} && modprobe virtio_rng")).ok();
        // Huge pages would make the daemon's memory jump by megabytes.
        write("/sys/kernel/mm/transparent_hugepage/enabled", "madvise");
        let _devices = (Zram::new(512), NullDisk::new(64), Link::new(1));
        soft_roce();
        let affinity = wait_for("the interrupt", || {
            let all = read("/proc/interrupts");
            let number = all.lines().find(|line| line.ends_with("-input"))?.split(':').next()?;
            Some(format!("/proc/irq/{}/smp_affinity_list", number.trim()))
        });
        write(&affinity, "0");
        let (outsider, app) =
            (tenant("outsider").with("memory.max", "32M"), App::new(["db", "web"]));
        let [db, web] = &app.members;
        app.parent.set("cgroup.subtree_control", "+io");
        db.set("memory.max", "300M");
        web.set("cpu.max", "25000 50000");
        let nap = "--nap-us 20000";
        let pinned = ["", "--cpus 0", "--cpus 1"].map(|cpus| crate::spin(&format!("{nap} {cpus}")));
        Self {
            witnesses: pinned.into_iter().chain([web.spin(nap)]).collect(),
            store: db.hotset("20 --pause-ms 50"),
            interrupted: Process::spawn("dd if=/dev/hwrng of=/dev/null bs=64"),
            _servers: [
                web.function(7000, "--mib 2"),
                Process::ready("trimtab-load workers --workers 2"),
            ],
            card: Card::new("nic"),
            _reads: db.fio("--rate_iops 20"),
            _transfer: web.iperf("-b 1M"),
            app,
            outsider,
            _devices,
            affinity,
        }
    }

    /// Every kind of file that Trimtab writes, and the qdiscs.
    pub fn settings(&self) -> String {
        let cgroups = "/sys/fs/cgroup/shop /sys/fs/cgroup/shop/db /sys/fs/cgroup/shop/web /sys/fs/cgroup/outsider";
        sh(&format!(
            "for at in {cgroups}; do grep -H '' $at/cpu.max* $at/memory.high $at/memory.max $at/io.max $at/cpuset.*.effective; done
             grep -H '' {DAMON_STAT} {KDAMONDS}/nr_kdamonds {}; tc qdisc show dev out; ls /run/trimtab/journal",
            self.affinity
        ))
        .out
    }

    pub fn check(&self, daemon: &Daemon) {
        for task in self.witnesses.iter().chain([&self.store]) {
            task.await_cpu_time(0.0002);
        }
        assert_eq!(daemon.count("/ejections"), 0);
        assert_eq!(self.app.parent.oom_kills(), 0.0);
    }

    pub fn finish(self) {
        let gaps = self.witnesses.into_iter().map(|task| task.finish::<Report>().longest_gap_ms);
        println!("The longest that a task waited: {:.0} ms", gaps.fold(0.0, f64::max));
        self.store.verify();
    }
}
