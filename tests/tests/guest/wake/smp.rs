//! Two CPUs, and a virtio device whose interrupt stands for a NIC's. It is slow enough that its reader
//! sleeps for each interrupt, and keeps within the budget for boosts.

use rustix::process::Signal;
use trimtab_tests::guest::{Process, read, sh, wait_for, wait_until, write};
use trimtab_tests::trace::stays_during;
use trimtab_tests::wake::status;

use super::{count, start};
use crate::pin;

#[test(TWO_MORE)]
fn a_thread_comes_to_its_interrupt_or_the_interrupt_to_it_and_goes_back() {
    sh("modprobe virtio_rng").ok();
    let line = || {
        wait_for("the interrupt", || {
            let line =
                read("/proc/interrupts").lines().find(|line| line.ends_with("-input"))?.to_owned();
            Some(line.split([' ', ':']).filter_map(|word| word.parse().ok()).collect::<Vec<u64>>())
        })
    };
    let affinity = format!("/proc/irq/{}/smp_affinity_list", line()[0]);
    write(&affinity, "0");
    let daemon = start("fair", "irqs = ['virtio*-input']");
    let reader = Process::spawn("dd if=/dev/hwrng of=/dev/null bs=64");

    // A thread that may run anywhere comes to the interrupt, wherever it was.
    let share_on = |cpu: u32| {
        let goal = count("wakeups") + 100;
        let stays = stays_during(|| wait_until("wake-ups", || count("wakeups") > goal));
        let ours: Vec<_> = stays.iter().filter(|stay| stay.tid == reader.pid()).collect();
        ours.iter().filter(|stay| stay.cpu == cpu).count() as f64 / ours.len() as f64
    };
    for cpu in [1, 0] {
        write(&affinity, &cpu.to_string());
        wait_until("the reader to follow", || share_on(cpu) > 0.9);
    }
    assert_eq!(count("steerings"), 0);

    pin(reader.pid(), &[1]).unwrap();
    wait_until("the interrupt to follow", || read(&affinity) == "1");
    let taken_by_1 = line()[2];
    wait_until("CPU 1 to take it", || line()[2] > taken_by_1 + 100);
    daemon.process.signal(Signal::STOP);
    wait_until("the guardian", || read(&affinity) == "0");
    daemon.process.signal(Signal::CONT);
    wait_until("the interrupt to follow again", || read(&affinity) == "1");
    daemon.finish();
    assert_eq!(read(&affinity), "0");

    // As irqbalance would.
    let daemon = start("fair", "irqs = ['virtio*-input']");
    write(&affinity, "0-1");
    let make_it_ours = || {
        for cpu in [0, 1] {
            wait_until("the CPU", || pin(reader.pid(), &[cpu]).is_ok());
            wait_until("the interrupt to be there", || {
                read(&affinity.replace("smp", "effective")) == cpu.to_string()
            });
        }
        wait_until("it to be ours", || read(&affinity) == "1");
    };
    make_it_ours();
    write("/sys/devices/system/cpu/cpu1/online", "0");
    wait_until("it to be put back when its CPU goes", || read(&affinity) == "0-1");
    write("/sys/devices/system/cpu/cpu1/online", "1");
    make_it_ours();

    // No device here has NAPI, so the map is written as its hook would.
    let key = format!("pinned /sys/fs/bpf/trimtab/wake_polled key {} 0 0 0", line()[0]);
    sh(&format!("bpftool map update {key} value 1 0 0 0")).ok();
    wait_until("a network's interrupt to be put back", || read(&affinity) == "0-1");
    assert_eq!(status()["irqs"][0]["obstacle"], "shared");
    sh(&format!("bpftool map delete {key} && trimtab reload")).ok();
    make_it_ours();
    write(&affinity, "0");
    wait_until("it to be left alone", || status()["irqs"][0]["obstacle"] == "taken");
    daemon.stop();
    assert_eq!(read(&affinity), "0");
}
