//! A client that fills a memcached and then reads it with Zipf's skew, newest keys most.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;

use rand::{Rng, SeedableRng, rngs::SmallRng};
use rand_distr::Zipf;

use super::memory::Flusher;
use super::shop::CACHE_SOCKET;

const VALUE_BYTES: usize = 1000;
const KEYS_A_GET: usize = 100;
const SKEW: f64 = 1.2;

pub struct Client {
    server: BufReader<UnixStream>,
    keys: u64,
    random: SmallRng,
    flusher: Flusher,
}

impl Client {
    pub fn fill(keys: u64) -> Self {
        let mut server = UnixStream::connect(CACHE_SOCKET).expect("memcached");
        for first in (0..keys).step_by(KEYS_A_GET) {
            let set =
                |key| format!("set {key} 0 0 {VALUE_BYTES} noreply\r\n{key:VALUE_BYTES$}\r\n");
            server
                .write_all(
                    (first..first + KEYS_A_GET as u64).map(set).collect::<String>().as_bytes(),
                )
                .expect("memcached");
        }
        Self {
            server: BufReader::with_capacity(1 << 17, server),
            keys,
            random: SmallRng::seed_from_u64(1),
            flusher: Flusher::default(),
        }
    }

    /// One request for many keys. Checks the values, and says how many there were.
    pub fn get(&mut self) -> usize {
        let ranks = Zipf::new(self.keys as f64, SKEW).expect("a skew");
        let keys: String = (0..KEYS_A_GET)
            .map(|_| format!(" {}", self.keys - self.random.sample(ranks) as u64))
            .collect();
        self.server.get_mut().write_all(format!("get{keys}\r\n").as_bytes()).expect("memcached");
        let (mut line, mut value) = (String::new(), [0; VALUE_BYTES + 2]);
        for key in keys.split_whitespace() {
            self.server
                .read_line(&mut line)
                .and_then(|_| self.server.read_exact(&mut value))
                .expect("memcached");
            assert!(value[..VALUE_BYTES].ends_with(key.as_bytes()), "{key}");
        }
        self.server.read_line(&mut line).expect("memcached");
        self.flusher.flush();
        KEYS_A_GET
    }
}
