//! Finds the sockets on which a cgroup's processes listen.
//!
//! We hold a descriptor for one only for a moment, or it would stay open when its server closes it.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use trimtab_machinery::board::StandIn;
use trimtab_machinery::cgroups::Cgroup;
use trimtab_machinery::{Error, Result, procfs};

use crate::abi::{TT_TAKES_IPV4, TT_TAKES_IPV6};
use crate::config::Spec;

/// A process's descriptor for a listening socket.
#[derive(Debug, Clone, Copy)]
pub struct Holder {
    pub pid: i32,
    fd: i32,
    pub inode: u64,
}

/// Where a socket listens, and for which kinds of address.
#[derive(Debug, Clone, Copy)]
pub struct Reach {
    pub address: SocketAddr,
    pub takes: u32,
}

impl Reach {
    pub fn of(address: SocketAddr, only_ipv6: bool) -> Self {
        let address = SocketAddr::new(address.ip().to_canonical(), address.port());
        let takes = match address.ip() {
            IpAddr::V4(_) => TT_TAKES_IPV4,
            IpAddr::V6(ip) if ip.is_unspecified() && !only_ipv6 => TT_TAKES_IPV4 | TT_TAKES_IPV6,
            IpAddr::V6(_) => TT_TAKES_IPV6,
        };
        Self { address, takes }
    }

    /// Whether some connection could be for either.
    pub fn overlaps(self, other: Self) -> bool {
        let ips = [self, other].map(|it| it.address.ip());
        self.address.port() == other.address.port()
            && self.takes & other.takes != 0
            && (ips[0] == ips[1] || ips.iter().any(IpAddr::is_unspecified))
    }
}

impl Holder {
    pub fn of(stand_in: &StandIn) -> Self {
        Self { pid: std::process::id().cast_signed(), fd: stand_in.fd, inode: stand_in.inode }
    }

    /// Fails with `NotFound` if the descriptor is no longer that socket's.
    pub fn take(self) -> io::Result<OwnedFd> {
        let pid = Pid::from_raw(self.pid).ok_or(io::ErrorKind::NotFound)?;
        let taken = pidfd_open(pid, PidfdFlags::empty())
            .and_then(|process| pidfd_getfd(process, self.fd, PidfdGetfdFlags::empty()));
        match taken {
            Ok(socket) if rustix::fs::fstat(&socket)?.st_ino == self.inode => Ok(socket),
            Ok(_) | Err(rustix::io::Errno::SRCH | rustix::io::Errno::BADF) => {
                Err(io::ErrorKind::NotFound.into())
            }
            Err(error) => Err(error.into()),
        }
    }

    pub fn reach(self) -> io::Result<Reach> {
        let socket = self.take()?;
        let address = SocketAddr::try_from(rustix::net::getsockname(&socket)?)?;
        Ok(Reach::of(address, address.is_ipv6() && rustix::net::sockopt::ipv6_v6only(&socket)?))
    }

    /// The connections that its server has yet to accept.
    pub fn queued(self) -> io::Result<u64> {
        let socket = self.take()?;
        // For a listener, the kernel has the count in `tcpi_unacked`, which is the seventh word of `tcp_info`.
        let mut words = [0u32; 7];
        let mut length = size_of_val(&words) as libc::socklen_t;
        // SAFETY: the kernel writes at most `length` bytes to `words`, and any bytes make a `u32`.
        let status = unsafe {
            libc::getsockopt(
                socket.as_raw_fd(),
                libc::IPPROTO_TCP,
                libc::TCP_INFO,
                words.as_mut_ptr().cast(),
                &raw mut length,
            )
        };
        if status == 0 { Ok(words[6].into()) } else { Err(io::Error::last_os_error()) }
    }
}

/// The ports of the sockets that listen in our network namespace, by inode.
pub struct Listening(HashMap<u64, u16>);

fn folder(pid: i32) -> std::path::PathBuf {
    Path::new("/proc").join(pid.to_string())
}

impl Listening {
    pub fn now() -> Self {
        Self(procfs::listeners(Path::new("/proc/self")).map(|it| (it.inode, it.port)).collect())
    }

    /// One holder of each, with its port.
    fn held_by(&self, pids: impl IntoIterator<Item = i32>) -> Vec<(u16, Holder)> {
        let mut found = BTreeMap::new();
        for pid in pids {
            for (fd, inode) in procfs::socket_descriptors(&folder(pid)) {
                if let Some(port) = self.0.get(&inode) {
                    found.entry(inode).or_insert((*port, Holder { pid, fd, inode }));
                }
            }
        }
        found.into_values().collect()
    }

    /// All that a cgroup and those below it have.
    pub fn in_cgroup(&self, cgroup: &Cgroup) -> Vec<(u16, Holder)> {
        self.held_by(cgroup.processes().into_iter().map(u32::cast_signed))
    }

    /// Says who has a socket that overlaps a service's address, but for the sockets that are its own.
    pub fn intruder(&self, spec: &Spec, is_own: impl Fn(u64) -> bool) -> Option<String> {
        let is_suspect =
            |(inode, port): (&u64, &u16)| *port == spec.listen.port() && !is_own(*inode);
        let suspects = Self(
            self.0
                .iter()
                .filter(|it| is_suspect(*it))
                .map(|(inode, port)| (*inode, *port))
                .collect(),
        );
        if suspects.0.is_empty() {
            return None;
        }
        let pids = procfs::numbered(Path::new("/proc"))
            .filter_map(|it| it.file_name()?.to_str()?.parse().ok());
        suspects.held_by(pids).into_iter().find_map(|(_, holder)| {
            let reach =
                holder.reach().ok().filter(|it| it.overlaps(Reach::of(spec.listen, false)))?;
            let name = procfs::name_in(&folder(holder.pid));
            Some(format!("{name:?} (process {}) listens on {}", holder.pid, reach.address))
        })
    }
}

/// Whether a cgroup's processes are in another network namespace than ours.
pub fn is_elsewhere(cgroup: &Cgroup) -> bool {
    cgroup.processes().into_iter().any(|pid| procfs::has_other_network(&folder(pid.cast_signed())))
}

/// Those of a cgroup's sockets that a service is to use, or why that cannot be told.
pub fn choose(spec: &Spec, all: &[(u16, Holder)]) -> std::result::Result<Vec<Holder>, String> {
    let mut ports: Vec<u16> = all.iter().map(|it| it.0).collect();
    ports.sort_unstable();
    ports.dedup();
    let list = || ports.iter().map(u16::to_string).collect::<Vec<_>>().join(", ");
    let port = match (spec.port, &ports[..]) {
        (_, []) => return Ok(Vec::new()),
        (Some(port), _) if ports.contains(&port) => port,
        (Some(port), _) => return Err(format!("listens on {} and not on {port}", list())),
        (None, [only]) => *only,
        (None, _) if ports.contains(&spec.listen.port()) => spec.listen.port(),
        (None, _) => {
            return Err(format!("listens on several ports ({}); say which with `port`", list()));
        }
    };
    Ok(all.iter().filter(|it| it.0 == port).map(|it| it.1).collect())
}

/// Fails if a server that is none of a service's has its address, since that would lose its clients.
pub fn require_port(spec: &Spec) -> Result<()> {
    let (listening, root) = (Listening::now(), Cgroup::root()?);
    let cgroups = spec.cgroups.0.iter().flat_map(|pattern| root.matching(pattern));
    let own: Vec<u64> =
        cgroups.flat_map(|it| listening.in_cgroup(&it)).map(|it| it.1.inode).collect();
    listening.intruder(spec, |inode| own.contains(&inode)).map_or(Ok(()), |who| {
        Err(Error(format!(
            "the port of the service `{}` is in use: {who}; stop that, add its cgroup, or choose another port",
            spec.name
        )))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_overlap_where_one_connection_could_be_for_both() {
        let reach = |text: &str| {
            Reach::of(text.trim_end_matches('!').parse().unwrap(), text.ends_with('!'))
        };
        for (a, b, expected) in [
            ("0.0.0.0:80", "10.0.0.1:80", true),
            ("0.0.0.0:80", "[::]:80", true),
            ("10.0.0.1:80", "[::ffff:10.0.0.1]:80", true),
            ("0.0.0.0:80", "[::]:80!", false),
            ("10.0.0.1:80", "10.0.0.2:80", false),
            ("0.0.0.0:80", "0.0.0.0:81", false),
        ] {
            assert_eq!(reach(a).overlaps(reach(b)), expected, "{a} {b}");
        }
    }
}
