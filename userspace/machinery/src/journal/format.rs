//! A journal on disk: lines of a CRC-32 in hex, a space, and JSON.
//!
//! The first line is the [`Header`]. Each later one is a whole [`Record`] and replaces any earlier
//! one for the same file, so a damaged line costs only itself. A line is written before the change
//! that it describes.

use std::collections::HashMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

pub const VERSION: u32 = 1;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Header {
    pub version: u32,
    /// The kernel's boot id. Cgroup ids and values mean nothing in another boot.
    #[serde(default)]
    pub boot: String,
    /// Tells this journal from a later daemon's.
    #[serde(default)]
    pub owner: u64,
}

/// Text where it can be, since a cgroup's name is any bytes.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(untagged)]
enum Name {
    Text(String),
    Bytes(Vec<u8>),
}

/// What a setting is, where it is not the whole of its file.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Part {
    /// The line that begins with this key, and what its absence means.
    #[allow(missing_docs)]
    Line { key: String, absent: String },
    /// The root qdisc of the interface with this index. The path is only for messages.
    Qdisc(u32),
}

/// A file of the kernel's.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Setting {
    path: Name,
    /// The id of the cgroup that it belongs to, since a later one may have the same path.
    pub(super) cgroup: Option<u64>,
    /// A folder with its inode number. Once that has gone or been made anew, the file is not ours.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    witness: Option<(PathBuf, u64)>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) part: Option<Part>,
}

pub fn inode(folder: &Path) -> Option<u64> {
    Some(folder.metadata().ok()?.ino())
}

impl Setting {
    /// `cgroup` is the id of the cgroup whose file it is, if it is one's.
    pub fn new(path: &Path, cgroup: Option<u64>) -> Self {
        let bytes = || Name::Bytes(path.as_os_str().as_encoded_bytes().to_vec());
        Self {
            path: path.to_str().map_or_else(bytes, |text| Name::Text(text.to_owned())),
            cgroup,
            witness: None,
            part: None,
        }
    }

    /// Narrows it to a part.
    #[must_use]
    pub fn part(self, part: Part) -> Self {
        Self { part: Some(part), ..self }
    }

    /// Makes it ours only for as long as this very folder lasts.
    #[must_use]
    pub fn while_there_is(self, folder: &Path) -> Self {
        Self { witness: Some((folder.to_owned(), inode(folder).unwrap_or(0))), ..self }
    }

    /// Whether that folder, if it has one, is still there.
    pub fn is_witnessed(&self) -> bool {
        self.witness.as_ref().is_none_or(|(folder, number)| inode(folder) == Some(*number))
    }

    /// Where it is.
    pub fn path(&self) -> PathBuf {
        match &self.path {
            Name::Text(text) => text.into(),
            Name::Bytes(bytes) => OsString::from_vec(bytes.clone()).into(),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Record {
    #[serde(flatten)]
    pub setting: Setting,
    /// Its place among first changes, which are undone in reverse.
    pub order: u64,
    pub original: String,
    /// The values before and after the latest write. Any other is the operator's. With none, the
    /// file is no longer ours to restore.
    pub ours: Vec<String>,
}

pub fn line(item: &impl Serialize) -> String {
    let json = serde_json::to_string(item).expect("plain data");
    format!("{:08x} {json}\n", crc32fast::hash(json.as_bytes()))
}

fn parse<T: DeserializeOwned>(line: &[u8]) -> Option<T> {
    let (crc, json) = str::from_utf8(line).ok()?.strip_suffix('\n')?.split_once(' ')?;
    (u32::from_str_radix(crc, 16).ok()? == crc32fast::hash(json.as_bytes()))
        .then(|| serde_json::from_str(json).ok())?
}

pub struct Contents {
    pub header: Option<Header>,
    pub records: Vec<Record>,
    /// The lines that are unreadable or cut short. With any, what the rest say may be out of date.
    pub damage: Vec<Vec<u8>>,
}

pub fn read(bytes: &[u8]) -> Contents {
    let mut lines = bytes.split_inclusive(|byte| *byte == b'\n').peekable();
    let header = lines.peek().copied().and_then(parse);
    lines.next_if(|_| header.is_some());
    let (mut latest, mut damage) =
        (HashMap::new(), Vec::from_iter(bytes.is_empty().then(Vec::new)));
    for line in lines {
        match parse::<Record>(line) {
            Some(record) => _ = latest.insert(record.setting.clone(), record),
            None => damage.push(line.to_vec()),
        }
    }
    let records = latest.into_values().filter(|record| !record.ours.is_empty()).collect();
    Contents { header, records, damage }
}

/// The file that a damaged line seems to be of.
pub fn legible_path(line: &[u8]) -> Option<String> {
    Some(String::from_utf8_lossy(line).split_once(r#""path":""#)?.1.split('"').next()?.to_owned())
}
