//! How an operator names a region.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, io, str::FromStr};

use super::{Bus, Mapped, Model};

/// A 32-bit write that interrupts the other side.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Register {
    pub bar: u32,
    pub offset: u32,
    pub value: u32,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Device {
    pub address: String,
    pub bar: Option<u32>,
    pub doorbell: Option<Register>,
    pub irq: Option<PathBuf>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
enum Backing {
    File(PathBuf),
    Model(PathBuf),
    Pci(Device),
}

/// `file:PATH`, `model:PATH`, or `pci:ADDRESS` with any of `,bar=N`, `,doorbell=BAR:OFFSET:VALUE` and
/// `,irq=/dev/uioN`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Spec(String, Backing);

fn number(word: &str) -> Option<u32> {
    word.strip_prefix("0x")
        .map_or_else(|| word.parse().ok(), |hex| u32::from_str_radix(hex, 16).ok())
}

fn device(text: &str) -> Result<Device, String> {
    let mut words = text.split(',').map(str::trim);
    let address = words.next().unwrap_or_default().to_lowercase();
    let shape: String =
        address.chars().map(|c| if c.is_ascii_hexdigit() { 'x' } else { c }).collect();
    let mut device = match shape.trim_start_matches('x') {
        _ if shape == "xx:xx.x" => {
            Device { address: format!("0000:{address}"), ..Device::default() }
        }
        ":xx:xx.x" if !address.contains('x') => Device { address, ..Device::default() },
        _ => {
            return Err(format!(
                "{address:?} is no PCI address; write it as `lspci -D` does, as in 0000:03:00.0"
            ));
        }
    };
    for word in words {
        let wrong = || {
            format!(
                "{word:?} is not understood; write bar=N, doorbell=BAR:OFFSET:VALUE or irq=/dev/uioN"
            )
        };
        match word.split_once('=').ok_or_else(wrong)? {
            ("bar", bar) => {
                device.bar = Some(number(bar).filter(|bar| *bar < 6).ok_or_else(wrong)?)
            }
            ("irq", path) if !path.is_empty() => device.irq = Some(path.into()),
            ("doorbell", parts) => match parts.split(':').map(number).collect::<Vec<_>>()[..] {
                [Some(bar @ ..6), Some(offset), Some(value)] if offset % 4 == 0 => {
                    device.doorbell = Some(Register { bar, offset, value })
                }
                _ => return Err(wrong()),
            },
            _ => return Err(wrong()),
        }
    }
    Ok(device)
}

impl FromStr for Spec {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let backing = match text.split_once(':').filter(|(_, rest)| !rest.is_empty()) {
            Some(("file", path)) => Backing::File(path.into()),
            Some(("model", path)) => Backing::Model(path.into()),
            Some(("pci", rest)) => Backing::Pci(device(rest)?),
            _ => return Err(format!("{text:?} names no region; write file:PATH or pci:ADDRESS")),
        };
        Ok(Self(text.to_owned(), backing))
    }
}

impl fmt::Display for Spec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl serde::Serialize for Spec {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> serde::Deserialize<'de> for Spec {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

impl Spec {
    /// Its file, unless it is a device.
    pub fn file(&self) -> Option<&Path> {
        match &self.1 {
            Backing::File(path) | Backing::Model(path) => Some(path),
            Backing::Pci(_) => None,
        }
    }

    /// Whether both name one region, in whatever words.
    pub fn is_same_as(&self, other: &Self) -> bool {
        match (&self.1, &other.1) {
            (Backing::Pci(ours), Backing::Pci(theirs)) => ours.address == theirs.address,
            _ => self.file() == other.file(),
        }
    }

    /// Maps it. A file that is missing is made.
    pub fn open(&self) -> io::Result<Arc<dyn Bus>> {
        let opened: io::Result<Arc<dyn Bus>> = match &self.1 {
            Backing::File(path) => Mapped::file(path).map(|bus| Arc::new(bus) as _),
            Backing::Model(path) => {
                Mapped::file(path).map(|bus| Arc::new(Model::new(bus, super::nonce())) as _)
            }
            Backing::Pci(device) => {
                Mapped::pci(Path::new("/sys/bus/pci/devices"), device).map(|bus| Arc::new(bus) as _)
            }
        };
        opened.map_err(|error| {
            io::Error::new(error.kind(), format!("cannot open the region {self}: {error}"))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_addresses_and_options_and_names_what_is_wrong() {
        let read = device("3B:00.1, bar=2,doorbell=0:0xc:65536").unwrap();
        assert_eq!((&*read.address, read.bar), ("0000:3b:00.1", Some(2)));
        assert_eq!(read.doorbell, Some(Register { bar: 0, offset: 12, value: 65536 }));
        for (text, cause) in [
            ("/dev/shm/x", "names no region"),
            ("file:", "names no region"),
            ("pci:../x", "no PCI address"),
            ("pci:00:05.0,bar=6", "not understood"),
            ("pci:0000:00:05.0,doorbell=0:3:1", "not understood"),
        ] {
            assert!(text.parse::<Spec>().unwrap_err().contains(cause), "{text}");
        }
    }
}
