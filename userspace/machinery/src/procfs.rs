//! Processes, threads and sockets, as /proc lists them.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

/// The folder of each process in /proc, or of each thread in a process's `task`.
pub fn numbered(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let is_number = |name: &str| name.parse::<u32>().is_ok();
    entries.filter(move |it| it.file_name().to_str().is_some_and(is_number)).map(|it| it.path())
}

/// The name of the one with this folder, or nothing if it has gone.
pub fn name_in(folder: &Path) -> String {
    let name = fs::read(folder.join("comm")).unwrap_or_default();
    String::from_utf8_lossy(name.strip_suffix(b"\n").unwrap_or(&name)).into_owned()
}

/// Names the network namespace of the one with this folder. A kernel that has none gives no name.
pub fn network_of(process: &Path) -> Option<PathBuf> {
    fs::read_link(process.join("ns/net")).ok()
}

/// Whether that is another than ours.
pub fn has_other_network(process: &Path) -> bool {
    network_of(process).is_some_and(|theirs| Some(theirs) != network_of(Path::new("/proc/self")))
}

/// One of TCP or UDP.
pub struct Socket {
    /// Its own.
    pub port: u16,
    /// What a descriptor names it by.
    pub inode: u64,
    /// It listens or, for UDP, is connected to no one peer.
    pub serves: bool,
}

fn table(process: &Path, kind: &'static str) -> impl Iterator<Item = Socket> + use<> {
    let file = File::open(process.join("net").join(kind)).into_iter();
    let lines = file.flat_map(|file| BufReader::new(file).lines().map_while(Result::ok));
    lines.filter_map(move |line| {
        let fields: Vec<&str> = line.split_whitespace().collect();
        let port = u16::from_str_radix(fields.get(1)?.rsplit_once(':')?.1, 16).ok()?;
        let serves = *fields.get(3)? == if kind.starts_with("tcp") { "0A" } else { "07" };
        Some(Socket {
            port,
            inode: fields.get(9).and_then(|it| it.parse().ok()).unwrap_or(0),
            serves,
        })
    })
}

/// Those of a process's network namespace.
pub fn sockets(process: &Path) -> impl Iterator<Item = Socket> {
    ["tcp", "tcp6", "udp", "udp6"].into_iter().flat_map(move |kind| table(process, kind))
}

/// Those of them that listen for TCP. The kernel lists these first, so its connections are not read.
pub fn listeners(process: &Path) -> impl Iterator<Item = Socket> {
    ["tcp", "tcp6"]
        .into_iter()
        .flat_map(move |kind| table(process, kind).take_while(|it| it.serves))
}

/// A process's descriptors for sockets, each with the socket's inode.
pub fn socket_descriptors(process: &Path) -> impl Iterator<Item = (i32, u64)> + use<> {
    numbered(&process.join("fd")).filter_map(|link| {
        let target = fs::read_link(&link).ok()?;
        let inode = target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?;
        Some((link.file_name()?.to_str()?.parse().ok()?, inode.parse().ok()?))
    })
}

/// The sockets for which a process has a descriptor.
pub fn socket_inodes(process: &Path) -> HashSet<u64> {
    socket_descriptors(process).map(|(_, inode)| inode).collect()
}
