//! IPsec tunnels whose packets are encrypted by QEMU's virtio-crypto, which has a capacity in real time.

use std::time::{Duration, Instant};

use serde_json::Value;

use crate::cgroup::Cgroup;
use crate::guest::{Process, read, sh, wait_until};

/// What the guest's device is throttled to.
pub const OPS: f64 = 1000.0;
pub const BYTES: f64 = 600_000.0;
/// The headers of IP and UDP.
const HEADERS: f64 = 28.0;
/// Each tenant's cgroup, tunnel and size of datagram, and its promise in datagrams a second.
pub const TENANTS: [(&str, u32, u32, f64); 3] =
    [("small", 1, 200, 100.0), ("large", 2, 1200, 150.0), ("greedy", 1, 1300, 0.0)];

/// `ipsec1` and `ipsec2`. Only what this host sends goes through the device.
pub struct Tunnels;

impl Tunnels {
    pub fn open() -> Self {
        let state = |id: u32| {
            format!(
                "xfrm state add src 10.89.0.1 dst 10.89.0.2 proto esp spi {id} reqid {id} mode tunnel if_id {id} enc 'cbc(aes)' 0x{:032x}",
                0x7472 + id
            )
        };
        let policy = |id: u32, way: &str| {
            format!(
                "xfrm policy add dir {way} if_id {id} tmpl src 10.89.0.1 dst 10.89.0.2 proto esp reqid {id} mode tunnel"
            )
        };
        sh("set -e; ip netns add peer; ip link add wire type veth peer name wire netns peer
            ip address add 10.89.0.1/24 dev wire; ip link set wire up
            ip -n peer address add 10.89.0.2/24 dev wire; ip -n peer link set wire up
            ip netns exec peer nft 'add table ip t; add chain ip t c { type filter hook input priority 0; }'").ok();
        for id in 1..=2 {
            for (ip, host, way) in [("ip", 1, "out"), ("ip -n peer", 2, "in")] {
                sh(&format!(
                    "set -e; {ip} link add ipsec{id} type xfrm dev wire if_id {id}
                     {ip} address add 10.89.{id}.{host}/24 dev ipsec{id}; {ip} link set ipsec{id} up; {ip} {}",
                    policy(id, way)
                )).ok();
            }
            sh(&format!("ip -n peer {}", state(id))).ok();
        }
        // A state keeps the driver that was best when it was made, so the peer's stay in software.
        sh("modprobe virtio_crypto").ok();
        wait_until("states that use the device", || {
            sh(&format!("set -e; ip xfrm state flush; ip {}; ip {}", state(1), state(2))).ok();
            read("/proc/crypto").contains(",virtio_crypto_aes_cbc))")
        });
        for (index, _) in TENANTS.iter().enumerate() {
            sh(&format!(
                "ip netns exec peer nft add rule ip t c udp dport {} counter drop",
                9000 + index
            ))
            .ok();
        }
        Self
    }

    pub fn config() -> String {
        let flow = |(name, _, size, iops): (&str, u32, u32, f64)| {
            let terms = match iops > 0.0 {
                true => format!("iops = {iops}\nsize = '{}B'", f64::from(size) + HEADERS),
                false => "class = 'opportunistic'".to_owned(),
            };
            format!(
                "[[shape.flow]]\nname = '{name}'\ncgroup = '{name}'\naccelerator = 'virtio_crypto'\n{terms}\n"
            )
        };
        format!(
            "[[shape.resource]]\naccelerator = 'virtio_crypto'\ninterfaces = ['ipsec1', 'ipsec2']\niops = {OPS}\nrate = '{BYTES}B'\n{}",
            TENANTS.map(flow).concat()
        )
    }

    /// Each tenant offers more than it is promised, and the greedy one more than the device can do.
    pub fn flood(&self) -> [(Process, Cgroup); 3] {
        std::array::from_fn(|index| {
            let (name, id, size, iops) = TENANTS[index];
            let (cgroup, offered) =
                (Cgroup::new(name), if iops > 0.0 { 1.5 * iops } else { 1.5 * OPS });
            let line = format!("trimtab-load flood 10.89.{id}.2:{} {size} {offered}", 9000 + index);
            (Process::ready(&cgroup.enter(&line)), cgroup)
        })
    }

    /// Each tenant's datagrams a second at the peer, and then the share of the device's bytes that all make.
    pub fn rates(&self, seconds: u64) -> [f64; 4] {
        // A reading is slow to start, so its time is that of its end.
        let (before, began) = (self.arrived(), Instant::now());
        std::thread::sleep(Duration::from_secs(seconds));
        let (after, window) = (self.arrived(), began.elapsed().as_secs_f64());
        std::array::from_fn(|index| (after[index] - before[index]) / window)
    }

    fn arrived(&self) -> [f64; 4] {
        let rules: Value = sh("ip netns exec peer nft -j list chain ip t c").json();
        let each = rules["nftables"].as_array().expect("a list").iter();
        let counts: Vec<f64> =
            each.filter_map(|it| it["rule"]["expr"][1]["counter"]["packets"].as_f64()).collect();
        let bytes = counts
            .iter()
            .zip(TENANTS)
            .map(|(count, (_, _, size, _))| count * (f64::from(size) + HEADERS));
        [counts[0], counts[1], counts[2], bytes.sum::<f64>() / BYTES]
    }
}

impl Drop for Tunnels {
    fn drop(&mut self) {
        sh(
            "ip xfrm state flush; ip xfrm policy flush; ip link del ipsec1; ip link del ipsec2; ip netns del peer",
        );
    }
}
