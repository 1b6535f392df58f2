//! Figures of a user's workload, for `compare` and `trial`: where they come from, and what they show.

pub mod command;
pub mod pick;
pub mod prometheus;
pub mod source;
pub mod statistics;
pub mod units;
