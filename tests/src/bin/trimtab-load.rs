//! Runs a workload and prints its report as JSON, or runs a benchmark.

use std::net::SocketAddr;

use clap::Parser;
use serde_json::json;
use trimtab_tests::{bench, guest, load};

#[derive(Parser)]
enum Command {
    Spin(load::spin::Args),
    Handoff(load::handoff::Args),
    Frames(load::frames::Args),
    Forks { work_us: u64 },
    Meet { seconds: f64 },
    Append { path: String },
    Relay(load::relay::Args),
    Mix(load::mix::Args),
    Locker(load::locker::Args),
    Cache(load::cache::Args),
    Allocate(load::memory::Allocate),
    Reread { path: String },
    Api { cached_mib: usize },
    Crowd { members: u64 },
    Hotset(load::hotset::Args),
    Echo { address: SocketAddr },
    Ask { address: SocketAddr, rounds: u32 },
    Flood { address: SocketAddr, bytes: usize, per_second: u64 },
    Workers(load::calls::Serve),
    Calls(load::calls::Args),
    Files,
    Function(load::function::Args),
    Bench(bench::Args),
}

fn main() {
    let command = Command::parse();
    guest::require_guest();
    let report = match command {
        Command::Spin(args) => json!(load::spin::run(&args)),
        Command::Handoff(args) => json!(load::handoff::run(&args)),
        Command::Frames(args) => json!(load::frames::run(&args)),
        Command::Forks { work_us } => load::frames::forks(work_us),
        Command::Meet { seconds } => json!(load::meet::run(seconds)),
        Command::Append { path } => load::append::run(&path),
        Command::Relay(args) => json!(load::relay::run(&args)),
        Command::Mix(args) => json!(load::mix::run(&args)),
        Command::Locker(args) => json!(load::locker::run(&args)),
        Command::Cache(args) => json!(load::cache::run(&args)),
        Command::Allocate(args) => load::memory::allocate(&args),
        Command::Reread { path } => load::memory::reread(&path),
        Command::Api { cached_mib } => load::shop::api(cached_mib),
        Command::Crowd { members } => load::shop::crowd(members),
        Command::Hotset(args) => json!(load::hotset::run(&args)),
        Command::Echo { address } => load::packets::echo(address),
        Command::Ask { address, rounds } => json!(load::packets::ask(address, rounds)),
        Command::Flood { address, bytes, per_second } => {
            load::packets::flood(address, bytes, per_second)
        }
        Command::Workers(args) => load::calls::serve(&args),
        Command::Calls(args) => json!(load::calls::run(&args)),
        Command::Function(args) => load::function::run(&args),
        Command::Files => bench::cards::serve_over_tcp(),
        Command::Bench(args) => return bench::run(&args),
    };
    println!("{report}");
}
