//! The scheduling subsystem's part in the daemon and the commands.

mod config;
mod explain;
mod launch;
mod report;
mod service;

pub use config::{Config, Written};
pub use report::SchedStatus;
pub use service::SchedService;
