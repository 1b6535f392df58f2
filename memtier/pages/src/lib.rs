//! The kernel's side of memory tiering: DAMON's sysfs interface, and finding and moving pages.
//!
//! Calls here can block, for as long as another process holds its address space or a disk takes.

mod compression;
pub mod damon;
mod maps;
mod migrate;
mod pagemap;
mod residence;
mod survey;
mod tier;
mod tlb;

use std::ops::Range;

pub use compression::{Swap, incompressible};
pub use migrate::{Direction, Moved, Mover, Order, origins};
pub use residence::{Gathered, Residence, evict, fetch, gather, includes};
pub use survey::{Census, Immovable, Layout, Survey, survey};
pub use tier::{Tier, node_memory, unused_memory};
pub use tlb::flush_tlb;

/// Addresses in a process.
pub type Addresses = Range<u64>;

/// In bytes.
pub fn page_size() -> u64 {
    rustix::param::page_size() as u64
}

/// The bytes on the line of /proc/meminfo, or of a file like it, that has this key.
fn kib_field(text: &str, key: &str) -> Option<u64> {
    let value = text.lines().find_map(|line| line.split_once(key)?.1.strip_prefix(':'))?;
    Some(value.split_whitespace().next()?.parse::<u64>().ok()? << 10)
}

fn read(path: impl AsRef<std::path::Path>) -> std::io::Result<String> {
    Ok(String::from_utf8_lossy(&std::fs::read(path)?).into_owned())
}
