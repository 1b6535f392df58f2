//! A disk and a link of finite capacity, and fio and iperf3 to load them.

use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use serde_json::Value;

use crate::cgroup::Cgroup;
use crate::guest::{Process, read, sh, wait_until, write};

/// The disk does 10 MiB a second, less what its 20 ms ticks cannot use.
pub const DISK_BYTES: f64 = 10.0 * 1048576.0;
pub const LINK_MBIT: f64 = 40.0;
pub const PEER: &str = "10.88.2.2";

pub fn status() -> Value {
    crate::offload::status()["shape"].take()
}

/// One flow's part of the status.
#[track_caller]
pub fn flow_status(name: &str) -> Value {
    let status = status();
    let resources = status["resources"].as_array().expect("resources").iter();
    let mut flows = resources.flat_map(|resource| resource["flows"].as_array().expect("flows"));
    flows.find(|flow| flow["name"] == name).expect("the flow").clone()
}

/// A `[[shape.flow]]` for the cgroup of the same name.
pub fn flow(name: &str, place: &str, rest: &str) -> String {
    let key = if place.contains('/') { "device" } else { "interface" };
    format!("[[shape.flow]]\nname = '{name}'\ncgroup = '{name}'\n{key} = '{place}'\n{rest}\n")
}

/// A cgroup with the io controller.
pub fn tenant(name: &str) -> Cgroup {
    write("/sys/fs/cgroup/cgroup.subtree_control", "+io");
    Cgroup::new(name)
}

/// A null_blk that lasts as long as a test.
pub struct NullDisk;

impl NullDisk {
    pub const PATH: &str = "/dev/nullb0";
    pub const STATED: &str = "[[shape.resource]]\ndevice = '/dev/nullb0'\nrate = '10MiB'\n";
    const FOLDER: &str = "/sys/kernel/config/nullb/nullb0";

    /// It keeps what is written to it.
    pub fn new(mib: u32) -> Self {
        Self::with_tags(mib, 256)
    }

    /// It takes this many requests at once.
    pub fn with_tags(mib: u32, tags: u32) -> Self {
        sh(&format!(
            "set -e; modprobe null_blk nr_devices=0
             mountpoint -q /sys/kernel/config || mount -t configfs configfs /sys/kernel/config
             mkdir {0}; cd {0}; echo {mib} >size; echo {tags} >hw_queue_depth; echo 10 >mbps; echo 1 >memory_backed; echo 1 >power",
            Self::FOLDER
        ))
        .ok();
        Self
    }

    /// Its major and minor numbers.
    pub fn number(&self) -> String {
        read("/sys/block/nullb0/dev")
    }

    /// The bytes that it has read and written.
    pub fn bytes(&self) -> f64 {
        let stat = read("/sys/block/nullb0/stat");
        let field = |at: usize| {
            stat.split_whitespace().nth(at).and_then(|it| it.parse().ok()).unwrap_or(0.0)
        };
        512.0 * (field(2) + field(6))
    }
}

impl Drop for NullDisk {
    fn drop(&mut self) {
        sh(&format!("echo 0 >{0}/power; rmdir {0}", Self::FOLDER));
    }
}

/// A line for fio that reads 4 KiB at random, unless `args` say otherwise.
fn fio_line(args: &str) -> String {
    let file = if args.contains("--filename") {
        String::new()
    } else {
        format!("--filename {}", NullDisk::PATH)
    };
    format!(
        "fio --name job --thread {file} --direct 1 --ioengine libaio --iodepth 32 --rw randread --bs 4k \
         --norandommap --time_based --runtime 600 --eta never --output /dev/null {args}"
    )
}

impl Cgroup {
    /// A total of its io.stat, over all disks.
    pub fn io(&self, key: &str) -> f64 {
        let text = self.get("io.stat");
        let value = |word: &str| word.strip_prefix(key)?.strip_prefix('=')?.parse::<f64>().ok();
        text.lines()
            .filter(|line| !line.starts_with(&read("/sys/block/vda/dev")))
            .flat_map(str::split_whitespace)
            .filter_map(value)
            .sum()
    }

    /// Starts fio in it, and waits until it is under way.
    pub fn fio(&self, args: &str) -> Process {
        let done = || self.io("rios") + self.io("wios");
        let (before, process) = (done(), Process::spawn(&self.enter(&fio_line(args))));
        wait_until("fio to begin", || done() > before + 2.0);
        process
    }

    /// The p99 in µs of 200 reads a second, one at a time, over so many seconds.
    pub fn read_p99(&self, seconds: u32) -> f64 {
        let args = format!(
            "--iodepth 1 --rate_iops 200 --rate_process poisson --runtime {seconds} --output-format json --lat_percentiles 1"
        );
        let report: Value =
            sh(&self.enter(&fio_line(&args).replace("--output /dev/null", ""))).json();
        report["jobs"][0]["read"]["lat_ns"]["percentile"]["99.000000"].as_f64().expect("a p99")
            / 1e3
    }

    /// Round trips of small requests to the peer.
    pub fn round_trips(&self, rounds: u32) -> crate::load::Latency {
        let _server = Process::ready(&format!("ip netns exec peer trimtab-load echo {PEER}:7"));
        sh(&self.enter(&format!("trimtab-load ask {PEER}:7 {rounds}"))).json()
    }

    /// Starts iperf3 in it, to a server of its own on the peer.
    pub fn iperf(&self, args: &str) -> Transfer {
        self.transfer(
            |port| self.enter(&format!("iperf3 -c {PEER} -p {port} -i 0 -t 600 {args}")),
            "iperf3 -s -i 0 --forceflush -p ",
        )
    }

    /// Starts a server on the peer, whose line ends in its port, and then the client that has this line.
    pub fn transfer(&self, client: impl Fn(u16) -> String, server: &str) -> Transfer {
        static PORT: AtomicU16 = AtomicU16::new(19000);
        let port = PORT.fetch_add(1, Relaxed);
        let mut server = Process::spawn(&format!("ip netns exec peer {server}{port} 2>&1"));
        let is_ready = |line: String| line.contains("istening") || line.contains("discarding");
        while !is_ready(server.line()) {}
        let count = format!(
            "tc -n peer filter add dev far ingress pref {port} protocol ip u32 match ip dport {port} 0xffff action ok"
        );
        sh(&count).ok();
        let client = Process::spawn(&format!("{} >/dev/null", client(port)));
        let transfer = Transfer { port, client, _server: server };
        wait_until("the transfer to begin", || transfer.mbit() > 0.1);
        transfer
    }
}

pub struct Transfer {
    pub port: u16,
    pub client: Process,
    _server: Process,
}

impl Transfer {
    /// What has reached the peer, with its headers, by the count of a filter there.
    pub fn mbit(&self) -> f64 {
        let text =
            sh(&format!("tc -n peer -s filter show dev far ingress pref {}", self.port)).ok();
        let words: Vec<&str> = text.split_once("Sent ").expect("a count").1.split(' ').collect();
        let [bytes, frames] = [0, 2].map(|at| words[at].parse::<f64>().expect("a number"));
        // The router has cut them into frames, and the filter sees each without Ethernet's header.
        (bytes + 14.0 * frames) / 125e3
    }
}

/// The interface `out`, then a router that passes 40 Mbit a second, then the peer.
pub struct Link;

impl Link {
    pub const STATED: &str = "[[shape.resource]]\ninterface = 'out'\nrate = '40Mbit'\n";

    /// As a veth, `out` has noqueue however many transmit queues it has.
    pub fn new(queues: u32) -> Self {
        sh(&format!(
            "set -e; ip netns add router; ip netns add peer
             ip link add out numtxqueues {queues} gso_max_segs 4 type veth peer name in numrxqueues {queues} netns router
             ip -n router link add near gso_max_segs 1 type veth peer name far netns peer
             ip -b - <<END\naddress add 10.88.1.1/24 dev out\nlink set out up\nroute add 10.88.2.0/24 via 10.88.1.2\nEND
             ip -n router -b - <<END\naddress add 10.88.1.2/24 dev in\naddress add 10.88.2.1/24 dev near\nlink set in up\nlink set near up\nEND
             ip -n peer -b - <<END\naddress add {PEER}/24 dev far\nlink set far up\nroute add default via 10.88.2.1\nEND
             ip netns exec router sh -c 'echo 1 >/proc/sys/net/ipv4/ip_forward'
             tc -n router qdisc add dev near root tbf rate {LINK_MBIT}mbit burst 32k latency 20ms
             tc -n peer qdisc add dev far clsact"
        ))
        .ok();
        Self
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        sh("ip link del out; ip netns del router; ip netns del peer");
    }
}
