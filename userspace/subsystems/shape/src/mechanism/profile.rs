//! What a resource can do, by request size and mix, and how that is stored.

use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::place::{Disk, Place};
use trimtab_machinery::{Doing, Result};

/// Where profiles are kept.
pub const FOLDER: &str = "/var/lib/trimtab/profiles";
const VERSION: u32 = 1;
const MAX_BYTES: u64 = 1 << 20;

/// One measurement.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Point {
    /// Of a request, or of a packet on the wire, in bytes.
    pub size: u64,
    /// The percentage that were reads. Packets are writes.
    pub reads: u8,
    /// How many were done in a second.
    pub per_second: f64,
}

/// A resource's capacity.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    version: u32,
    /// By mix, and then by size.
    points: Vec<Point>,
}

/// The value at `x` on the line through the two points around it, or else the nearest point's.
fn interpolate(points: impl Iterator<Item = (f64, f64)>, x: f64) -> f64 {
    let mut below: Option<(f64, f64)> = None;
    for (at, value) in points {
        if x <= at {
            return below
                .map_or(value, |(from, low)| low + (value - low) * (x - from) / (at - from));
        }
        below = Some((at, value));
    }
    below.map_or(f64::INFINITY, |(_, value)| value)
}

impl Profile {
    /// Fails unless there is a point, and each is of something.
    pub fn new(mut points: Vec<Point>) -> std::result::Result<Self, &'static str> {
        let is_sound = |point: &Point| {
            point.size > 0 && point.reads <= 100 && (1e-3..1e15).contains(&point.per_second)
        };
        if points.is_empty() || !points.iter().all(is_sound) {
            return Err(
                "it needs points, each with a size, a rate above 0, and reads from 0 to 100",
            );
        }
        points.sort_by_key(|point| (point.reads, point.size));
        points.dedup_by_key(|point| (point.reads, point.size));
        Ok(Self { version: VERSION, points })
    }

    /// Its measurements.
    pub fn points(&self) -> &[Point] {
        &self.points
    }

    /// The seconds of the resource's time that a request takes. Past the largest size measured that
    /// grows in proportion, and a mix that was not measured costs as the nearest does.
    pub fn cost(&self, size: f64, reads: f64) -> f64 {
        let by_mix = self.points.chunk_by(|a, b| a.reads == b.reads).map(|curve| {
            let costs = curve.iter().map(|point| (point.size as f64, 1.0 / point.per_second));
            let beyond = (size / curve[curve.len() - 1].size as f64).max(1.0);
            (f64::from(curve[0].reads) / 100.0, interpolate(costs, size) * beyond)
        });
        interpolate(by_mix, reads)
    }

    /// Where a resource's is kept.
    pub fn path(place: &Place) -> Result<PathBuf> {
        let name = match place {
            Place::Device(path) => format!("disk-{}", Disk::of(path)?.identity()),
            // What passes through an accelerator's tunnel is as fast as the accelerator.
            Place::Interface(_) => format!("net-{}", place.interfaces()[0]),
        };
        let safe = |c: char| if c.is_ascii_alphanumeric() || "-_.".contains(c) { c } else { '_' };
        Ok(Path::new(FOLDER).join(name.chars().take(200).map(safe).collect::<String>() + ".json"))
    }

    fn parse(bytes: &[u8]) -> std::result::Result<Self, String> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        match serde_json::from_slice(bytes).map_err(|error| error.to_string())? {
            Versioned { version: VERSION } => {}
            Versioned { version } => {
                return Err(format!("it has version {version} and this Trimtab has {VERSION}"));
            }
        }
        let read: Self = serde_json::from_slice(bytes).map_err(|error| error.to_string())?;
        Ok(Self::new(read.points)?)
    }

    /// `None` if the file does not exist.
    pub fn read(path: &Path) -> Result<Option<Self>> {
        let read = match fs::metadata(path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(None),
            Ok(file) if file.len() > MAX_BYTES => Err("it is over the limit of 1 MiB".to_owned()),
            _ => fs::read(path)
                .map_err(|error| error.to_string())
                .and_then(|bytes| Self::parse(&bytes)),
        };
        let read = read.map_err(|cause| format!("{cause}; `trimtab profile` makes it anew"));
        read.map(Some).doing(&format!("read the profile {}", path.display()))
    }

    /// Replaces any earlier one in one step.
    pub fn write(&self, path: &Path) -> Result<()> {
        let (draft, what) =
            (path.with_extension("new"), format!("write the profile {}", path.display()));
        path.parent().map(fs::create_dir_all).transpose().doing(&what)?;
        fs::write(&draft, serde_json::to_string_pretty(self).doing(&what)? + "\n").doing(&what)?;
        fs::File::open(&draft).and_then(|file| file.sync_all()).doing(&what)?;
        fs::rename(draft, path).doing(&what)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const FIRST: &str = r#"{"version": 1, "points": [
        {"size": 65536, "reads": 100, "per_second": 250.0},
        {"size": 4096, "reads": 100, "per_second": 1000.0},
        {"size": 4096, "reads": 0, "per_second": 500.0}]}"#;

    #[test]
    fn costs_follow_size_and_mix_and_survive_a_file() {
        let profile = Profile::parse(FIRST.as_bytes()).unwrap();
        let micros = |size: u32, reads| (profile.cost(size.into(), reads) * 1e6).round();
        assert_eq!(
            [512, 4096, 34816, 65536, 131072].map(|size| micros(size, 1.0)),
            [1e3, 1e3, 2.5e3, 4e3, 8e3]
        );
        assert_eq!([micros(4096, 0.0), micros(4096, 0.5)], [2e3, 1.5e3]);

        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/a.json");
        assert_eq!(Profile::read(&path).unwrap(), None);
        profile.write(&path).unwrap();
        assert_eq!(Profile::read(&path).unwrap(), Some(profile));
        assert!(Profile::parse(br#"{"version": 2}"#).unwrap_err().contains("version 2"));
        assert!(
            Profile::parse(FIRST.replace("250.0", "0").as_bytes()).unwrap_err().contains("above 0")
        );
    }

    proptest! {
        #[test]
        fn a_damaged_profile_is_refused_or_has_finite_costs(at in 0..FIRST.len(), byte: u8, size in 1.0..1e9) {
            let mut bytes = FIRST.as_bytes().to_vec();
            bytes[at] = byte;
            if let Ok(profile) = Profile::parse(&bytes) {
                prop_assert!(profile.cost(size, 0.3).is_normal());
            }
        }
    }
}
