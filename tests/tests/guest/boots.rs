//! The machines that tests can ask for, and the kernels on which each is booted.
//!
//! All but four count instructions, so that a deadline of 20 ms means there what it does on a real host.

/// The part that `make test` runs. `make test-more` runs the others.
pub const MAIN: &str = "main";

pub struct Boot {
    pub name: &'static str,
    /// Each a kernel, with the part to which that boot belongs.
    pub runs: &'static [(&'static str, &'static str)],
    /// Options of scripts/guest.sh.
    pub machine: &'static [&'static str],
    /// What scripts/test-files.sh must add for it.
    pub files: &'static str,
}

/// Page-table isolation has the emulator flush its TLB at each system call, and retpolines slow its
/// jumps. A boot keeps those mitigations unless it has this.
const QUICK: &str = "--append pti=off --append spectre_v2=off";
/// One CPU at 1 ns an instruction, as in the benchmarks.
const EXACT: &str = "--icount";
/// Half as much to emulate for each second. Several CPUs take turns, and share that speed.
const COUNTED: &str = "--icount --instruction-ns 2";
const TWO_AND_A_DEVICE: &str = "--cpus 2 --device virtio-rng-pci,max-bytes=64,period=10";
const SMALL_NODE: &str = "--node 1920M,cpus=0 --node 128M";
/// Two small ones with a CPU each, and a third with none.
const THREE_NODES: &str =
    "--cpus 2,sockets=2 --memory 1G --node 576M,cpus=0 --node 384M,cpus=1 --node 64M";

macro_rules! boots {
    ($($(#[$doc:meta])* $name:ident: $runs:expr, $machine:expr $(, $files:literal)?;)+) => {
        $($(#[$doc])* pub static $name: Boot = {
            assert!(!$runs.is_empty(), "a boot needs a kernel");
            Boot { name: stringify!($name), runs: &$runs, machine: &$machine, files: concat!($($files)?) }
        };)+

        /// The longest come first, so that the last to finish is a short one.
        pub static ALL: &[&Boot] = &[$(&$name,)+];
    };
}

boots! {
    /// Under random faults. Its CPUs really run at once.
    SOAK: [("6.18", "soak")], ["--cpus 4,sockets=2 --node 1G,cpus=0-1 --node 1G,cpus=2-3 --device virtio-rng-pci,max-bytes=256,period=100"];
    /// With a device that interrupts.
    TWO: [("6.18", MAIN)], [COUNTED, QUICK, TWO_AND_A_DEVICE];
    /// The same, for what is no subsystem's main job.
    TWO_MORE: [("6.18", "details")], [COUNTED, QUICK, TWO_AND_A_DEVICE];
    /// For bounds in microseconds.
    ONE: [("6.18", MAIN)], [EXACT, QUICK];
    /// The same, for what is no subsystem's main job.
    ONE_MORE: [("6.18", "details")], [EXACT, QUICK];
    /// For what users get from the kernel's own scheduler.
    MANNERS: [("6.18", MAIN), ("6.12-ext", "lts"), ("6.16", "kernels"), ("newest", "kernels")], [EXACT, QUICK];
    /// For classes by rule, which read the kernel's tasks, sockets and registers.
    RULES: [("6.18", "details"), ("6.12-ext", "lts"), ("6.18-arm64", "arm64"), ("6.16", "kernels"), ("newest", "kernels")], [EXACT, QUICK];
    /// For the watch on waits, which reads the kernel's runqueues.
    WATCH: [("6.18", MAIN), ("6.12", "kernels"), ("6.18-arm64", "arm64"), ("6.16", "kernels"), ("newest", "kernels")], [EXACT, QUICK];
    /// For the commands that are built on it.
    BLAME: [("6.18", "details")], [EXACT, QUICK];
    TRIALS: [("6.18", "trials")], [COUNTED, QUICK];
    /// For limits.
    BUDGETS: [("6.18", MAIN)], [EXACT, QUICK];
    /// For shaping and wake-ups.
    DEVICES: [("6.18", "devices")], [EXACT, QUICK];
    /// For whose a packet is, which is read from the kernel's sockets.
    SENDERS: [("6.18", "details"), ("6.12", "kernels"), ("6.16", "kernels"), ("newest", "kernels")], [EXACT, QUICK];
    /// For servers that share a port.
    STEERING: [("6.18", MAIN)], [EXACT, QUICK];
    /// For the main job of that, which reads the kernel's sockets.
    PORTS: [("6.18", "kernels"), ("6.12", "kernels"), ("6.16", "kernels"), ("newest", "kernels")], [EXACT, QUICK];
    /// For what cards get from the host.
    CARDS: [("6.18", MAIN), ("6.12", "kernels"), ("newest", "kernels")], [EXACT, QUICK];
    /// For services that go cold.
    WARMING: [("6.18", "warming")], [EXACT, QUICK];
    /// For workloads that are given nodes.
    PLACING: [("6.18", "topology"), ("6.12", "kernels"), ("newest", "kernels")], [COUNTED, QUICK, THREE_NODES];
    /// For the main job of that.
    APART: [("6.18", MAIN), ("6.12", "kernels"), ("newest", "kernels")], [COUNTED, QUICK, THREE_NODES];
    /// For more of a thing than its limit. Each port of the serial device has two interrupts.
    CROWDED: [("6.18", "details")], [COUNTED, QUICK, THREE_NODES, "--device virtio-serial-pci,max_ports=132,vectors=267"];
    /// With a stock gRPC client.
    GRPC: [("6.18", "runtimes")], [EXACT, QUICK, "--servers"];
    /// For how flows share what is spare.
    SHARING: [("6.18", "disks")], [EXACT, QUICK];
    /// With a crypto engine that is throttled in real time.
    ACCELERATOR: [("6.18", "accelerator")], [QUICK, "--cpus 1 --crypto"];
    /// For what a disk gives over many seconds.
    DISKS: [("6.18", "disks")], [EXACT, QUICK];
    /// With a second node that has no CPU.
    TIERED: [("6.18", "details")], [EXACT, QUICK, SMALL_NODE];
    /// For the kernel's own reclaim.
    RECLAIM: [("6.18", "kernels"), ("6.12", "kernels"), ("6.16", "kernels"), ("newest", "kernels")], [EXACT, QUICK];
    /// For whom a budget kills.
    KILLS: [("6.18", "details"), ("6.12", "kernels"), ("newest", "kernels")], [EXACT, QUICK];
    /// With Node, a JVM and a Go program.
    RUNTIMES: [("6.18", "runtimes")], [COUNTED, QUICK, "--servers --cpus 4"], "runtimes";
    /// Two nodes with a CPU each, and a third with none.
    NODES: [("6.18", "topology")], [COUNTED, QUICK, "--cpus 2,sockets=2 --node 1G,cpus=0 --node 896M,cpus=1 --node 128M"];
    /// As TIERED, for each subsystem's main job.
    KERNELS: [("6.18", MAIN), ("6.18-arm64", "arm64"), ("6.12", "kernels"), ("6.16", "kernels"), ("newest", "kernels")], [EXACT, QUICK, SMALL_NODE];
    /// For what the kernels do differently with cgroups.
    CGROUPS: [("6.18", "details"), ("6.12-ext", "lts"), ("6.16", "kernels"), ("newest", "kernels")], [COUNTED, QUICK, "--cpus 2"];
    FOUR: [("6.18", MAIN)], [COUNTED, QUICK, "--cpus 4"];
    /// The same, as two cores.
    SIBLINGS: [("6.18", "topology")], [COUNTED, QUICK, "--cpus 4,threads=2"];
    /// As FOUR, for the faults that other schedulers' users have hit.
    FAULTS: [("6.18", "faults")], [COUNTED, QUICK, "--cpus 4"];
    /// The same on the other kernels.
    FOUR_MORE: [("6.12-ext", "lts"), ("6.18-arm64", "arm64"), ("6.16", "kernels"), ("newest", "kernels")], [COUNTED, QUICK, "--cpus 4"];
    /// Two NUMA nodes, each a socket with one core of two CPUs.
    NUMA: [("6.18", "topology")], [COUNTED, QUICK, "--cpus 4,sockets=2,threads=2 --node 1G,cpus=0-1 --node 1G,cpus=2-3"];
    /// Every kernel with sched_ext, at its defaults.
    STOCK: [("6.16", "kernels"), ("6.18", "kernels"), ("newest", "kernels")], [COUNTED];
    /// For their verifiers.
    OTHERS: [("6.16", MAIN), ("newest", MAIN)], [COUNTED, QUICK];
    NO_SCHED_EXT: [("6.12", MAIN)], [COUNTED, QUICK];
    /// Four CPUs that really run at once. Any of them can lose its host CPU for longer than a deadline.
    /// QEMU can then run code that the kernel has just patched away, so `make test` has no such boot.
    RACING: [("6.18", "soak"), ("newest", "kernels")], [QUICK, "--cpus 4"];
    /// Two sockets of two CPUs, each of which has a whole instruction a nanosecond.
    LOCKSTEP: [("6.18", "lockstep")], ["--lockstep", QUICK, "--cpus 4,sockets=2"];
    LARGE: [("6.18", "topology")], [COUNTED, QUICK, "--cpus 2,maxcpus=512,sockets=256,cores=2"];
    /// With three frequencies.
    PSTATES: [("6.18", "hosts")], [COUNTED, QUICK, "--cpus 4 --pstates"];
    /// Two little cores and two big ones.
    BIG_LITTLE: [("6.18-arm64", "arm64")], ["--icount --instruction-ns 4 --cpus 4 --capacities 446,446,1024,1024"];
    /// With a CPU that may stop its tick, and a kernel that can be preempted anywhere.
    NOHZ_FULL: [("6.18", "hosts"), ("6.12-ext", "lts"), ("newest", "hosts")], [COUNTED, QUICK, "--cpus 2 --append nohz_full=1 --append preempt=full"];
    /// In which nothing else has run.
    AT_REST: [("6.18", "hosts")], [COUNTED, QUICK, "--cpus 2"];
    /// For a kernel that lacks hooks. Its tests alter the modules.
    HOOKLESS: [("6.18", "hosts")], [EXACT, QUICK];
    PREEMPT_RT: [("6.18-rt", "hosts")], [COUNTED, QUICK];
    SYSTEMD: [("6.18", "packages")], [COUNTED, QUICK, "--cpus 2 --systemd"], "packages";
    LOADER: [("6.18", "loader")], [COUNTED, QUICK, "--cpus 2 --systemd"], "packages loader";
    CARGO: [("6.18", "cargo")], [COUNTED, QUICK, "--cpus 2"], "cargo";
    /// Beside an aarch64 guest, so in real time.
    CARD: [("6.18", "card")], [QUICK, "--cpus 1 --card"];
}
