//! What the daemon sees of a host whatever it runs: who waits for a CPU and for whom, and what has just
//! happened. It goes by the kernel's own tracepoints, and changes nothing.

trimtab_machinery::abi!();
pub mod losses;
mod perfetto;
mod protobuf;
pub mod subject;
mod timeline;
pub mod verdict;
mod watcher;

pub use timeline::{Flight, Happening, Show, Timeline};
pub use watcher::{Alarm, Tally, Watcher};
