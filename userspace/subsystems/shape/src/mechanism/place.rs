//! Disks and interfaces: what the config calls them, and what the kernel does.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use serde::{Serialize, Serializer};

use crate::abi::TT_DISK_KEY;
use trimtab_machinery::qdisc;
use trimtab_machinery::{Doing, Error, Result};

const INTERFACES: &str = "/sys/class/net";

/// A resource as an operator names it.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    /// A block device, by any path to it.
    Device(PathBuf),
    /// A network interface's egress, or what [`Place::accelerator`] makes of several.
    Interface(String),
}

impl Serialize for Place {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        let key = match self {
            Self::Device(_) => "device",
            _ if self.engine().is_some() => "accelerator",
            Self::Interface(_) => "interface",
        };
        serializer.collect_map([(key, self.to_string())])
    }
}

impl std::fmt::Display for Place {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Device(path) => path.display().fmt(f),
            Self::Interface(name) => self.engine().unwrap_or(name).fmt(f),
        }
    }
}

/// A whole disk, which is all that io.max knows.
#[derive(Debug, Clone, PartialEq)]
pub struct Disk {
    /// Its folder in sysfs.
    folder: PathBuf,
    /// The kernel's name for it.
    pub name: String,
    /// Its major and minor numbers, with a colon between them.
    pub number: String,
    /// It was named by one of its partitions.
    pub by_partition: bool,
}

fn text(path: impl AsRef<Path>) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned()).filter(|text| !text.is_empty())
}

impl Disk {
    /// The disk that a device is, or is a partition of.
    pub fn of(path: &Path) -> Result<Self> {
        let what = format!("use the device {}", path.display());
        let node = fs::metadata(path).doing(&what)?;
        if !node.file_type().is_block_device() {
            return Err("it is no block device; `lsblk` lists them").doing(&what);
        }
        let (major, minor) = (rustix::fs::major(node.rdev()), rustix::fs::minor(node.rdev()));
        let mut folder =
            fs::canonicalize(format!("/sys/dev/block/{major}:{minor}")).doing(&what)?;
        let by_partition = folder.join("partition").exists() && folder.pop();
        let name = folder.file_name().unwrap_or_default().to_string_lossy().into_owned();
        Ok(Self {
            number: text(folder.join("dev")).unwrap_or_default(),
            name,
            by_partition,
            folder,
        })
    }

    /// What stays the same when the kernel names it anew: its serial number, or failing that its name.
    pub fn identity(&self) -> String {
        let files = ["wwid", "device/wwid", "serial", "device/serial", "dm/uuid", "dm/name"];
        files
            .iter()
            .find_map(|file| text(self.folder.join(file)))
            .unwrap_or_else(|| self.name.clone())
    }

    /// Whether the kernel knows of any partition on it.
    pub fn has_partitions(&self) -> bool {
        let mut entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        entries.any(|entry| entry.path().join("partition").exists())
    }

    /// Whether it only passes requests on, as device-mapper does, so that their waits cannot be seen.
    pub(super) fn is_stacked(&self) -> bool {
        !self.folder.join("mq").exists()
    }

    /// One of its queue's settings.
    pub(super) fn queue(&self, file: &str) -> Option<u64> {
        text(self.folder.join("queue").join(file))?.parse().ok()
    }

    /// Whether it or one of its partitions is swap.
    pub(super) fn has_swap(&self) -> bool {
        let swaps = text("/proc/swaps").unwrap_or_default();
        let mut paths = swaps.lines().skip(1).filter_map(|line| line.split(' ').next());
        paths.any(|path| Self::of(Path::new(path)).is_ok_and(|disk| disk.number == self.number))
    }

    pub(super) fn key(&self) -> u64 {
        let number = |part: Option<&str>| part.and_then(|part| part.parse().ok()).unwrap_or(0u64);
        let mut parts = self.number.split(':');
        TT_DISK_KEY | number(parts.next()) << 20 | number(parts.next())
    }
}

/// An interface's index, if it exists.
pub fn interface_index(name: &str) -> Option<u32> {
    text(Path::new(INTERFACES).join(name).join("ifindex"))?.parse().ok()
}

/// Those that are up, but for the loopback.
pub(super) fn interfaces_up() -> Vec<String> {
    let is_up = |folder: &fs::DirEntry| {
        let flags = text(folder.path().join("flags"));
        let flags =
            flags.and_then(|flags| i32::from_str_radix(flags.trim_start_matches("0x"), 16).ok());
        flags.is_some_and(|flags| flags & (libc::IFF_UP | libc::IFF_LOOPBACK) == libc::IFF_UP)
    };
    let folders = fs::read_dir(INTERFACES).into_iter().flatten().flatten().filter(is_up);
    let mut names: Vec<_> =
        folders.map(|folder| folder.file_name().to_string_lossy().into_owned()).collect();
    names.sort();
    names
}

pub(super) fn in_the_way(interface: &str, root: &qdisc::Root) -> Error {
    Error(format!(
        "{interface} has the qdisc {}, which does not pace and is not Trimtab's to replace; remove it with `tc qdisc del dev {interface} root`, or make it fq",
        root.kind
    ))
}

/// Whether the kernel has a crypto driver or module of this name.
pub(super) fn has_engine(name: &str) -> bool {
    let plain = |name: &str| name.trim().replace('-', "_");
    let all = text("/proc/crypto").unwrap_or_default();
    let mut fields = all.lines().filter_map(|line| line.split_once(':'));
    fields.any(|(key, value)| {
        ["driver", "module"].contains(&key.trim()) && plain(value) == plain(name)
    })
}

impl Place {
    /// A crypto engine, which traffic reaches through these IPsec interfaces.
    pub fn accelerator(engine: &str, interfaces: &[String]) -> Self {
        // No interface's name has a colon.
        Self::Interface(format!("{}:{engine}", interfaces.join(" ")))
    }

    /// Its name, if it is an accelerator.
    pub fn engine(&self) -> Option<&str> {
        let Self::Interface(name) = self else { return None };
        Some(name.split_once(':')?.1)
    }

    /// Those on which its packets are paced.
    pub fn interfaces(&self) -> Vec<&str> {
        let Self::Interface(name) = self else { return Vec::new() };
        name.split_once(':').map_or(&**name, |(list, _)| list).split(' ').collect()
    }

    /// The same for every way to name one resource.
    pub fn canonical(&self) -> Result<Self> {
        Ok(match self {
            Self::Device(path) => Self::Device(Path::new("/dev").join(Disk::of(path)?.name)),
            Self::Interface(_) => self.clone(),
        })
    }

    /// Fails for an interface that has a qdisc which is in the way.
    pub fn check(&self) -> Result<()> {
        self.interfaces().into_iter().try_for_each(|name| {
            let root =
                interface_index(name).map(qdisc::read).transpose().doing("read the qdiscs")?;
            root.filter(qdisc::Root::is_in_the_way)
                .map_or(Ok(()), |root| Err(in_the_way(name, &root)))
        })
    }
}
