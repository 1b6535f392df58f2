//! A client for a memcached or a redis on a Unix socket: Poisson arrivals, with latency from the due time.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use rand::{Rng, SeedableRng, rngs::SmallRng};
use rand_distr::Exp1;

use super::{Latency, become_realtime, now, sleep_until};

const KEYS: u32 = 1000;

#[derive(clap::Args)]
pub struct Args {
    pub socket: String,
    /// Gets a second.
    #[arg(long, default_value_t = 5000.0)]
    pub rate: f64,
    #[arg(long, default_value_t = 1.0)]
    pub seconds: f64,
    #[arg(long)]
    pub redis: bool,
    #[arg(long, default_value_t = 1)]
    pub seed: u64,
}

pub fn run(args: &Args) -> Latency {
    let mut server = UnixStream::connect(&args.socket).expect("a server");
    let mut ask = |request: String, end: &str| {
        server.write_all(request.as_bytes()).expect("a server");
        let (mut reply, mut length) = ([0; 512], 0);
        while !reply[..length].ends_with(end.as_bytes()) {
            let more = server.read(&mut reply[length..]).expect("a server");
            assert!(more > 0, "the server hung up");
            length += more;
        }
    };
    become_realtime();
    let (keys, end) = if args.redis { (KEYS / 10, " \r\n") } else { (KEYS, " \r\nEND\r\n") };
    for key in 0..keys {
        match args.redis {
            true => ask(format!("set {key} '{:100}'\r\n", ""), "OK\r\n"),
            false => ask(format!("set {key} 0 0 100\r\n{:100}\r\n", ""), "STORED\r\n"),
        }
    }
    let (mut random, mut due) = (SmallRng::seed_from_u64(args.seed), now());
    let get = |_| {
        due += (random.sample::<f64, _>(Exp1) * 1e9 / args.rate) as u64;
        sleep_until(due);
        ask(format!("get {}\r\n", random.random_range(0..keys)), end);
        now() - due
    };
    (0..(args.rate * args.seconds) as u64).map(get).collect()
}
