//! Workloads, benchmarks, and what guest tests share. Nothing here runs outside a guest.
#![allow(missing_docs)]

pub mod bench;
pub mod cards;
pub mod cgroup;
pub mod daemon;
pub mod guest;
pub mod heap;
pub mod limits;
pub mod load;
pub mod memtier;
pub mod offload;
pub mod place;
pub mod puppets;
pub mod released;
pub mod saboteur;
pub mod shape;
pub mod steer;
pub mod trace;
pub mod tunnel;
pub mod wake;
pub mod warm;
