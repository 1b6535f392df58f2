//! Wave's mix: open-loop Poisson arrivals of mostly short and a few long requests, served by a pool
//! of threads on one semaphore or on TCP connections. The generator is real-time, and latency counts from the due time.

use std::cell::UnsafeCell;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use rand::{Rng, SeedableRng, rngs::SmallRng};
use rand_distr::Exp1;
use serde::{Deserialize, Serialize};
use trimtab_hint::{Class, Hints};

use super::{Latency, Work, become_realtime, now, sleep_until, small_thread, sockets};

const DRAIN_NS: u64 = 500_000_000;

#[derive(clap::Args)]
pub struct Args {
    /// The work offered, in CPUs. The cost of scheduling comes on top.
    #[arg(long)]
    pub load: f64,
    #[arg(long, default_value_t = 3.0)]
    pub seconds: f64,
    /// Seconds of arrivals before those that count.
    #[arg(long, default_value_t = 0.1)]
    pub warm_up: f64,
    #[arg(long, default_value_t = 10)]
    pub short_us: u64,
    #[arg(long, default_value_t = 10_000)]
    pub long_us: u64,
    #[arg(long, default_value_t = 0.005)]
    pub long_share: f64,
    /// Workers wait in the latency class, and step down to batch for a long request.
    #[arg(long)]
    pub hints: bool,
    #[arg(long, default_value_t = 64)]
    pub workers: usize,
    /// Requests arrive so many at a time.
    #[arg(long, default_value_t = 1)]
    pub burst: usize,
    #[arg(long)]
    pub tcp: bool,
    /// Long requests come by a port of their own.
    #[arg(long, requires = "tcp")]
    pub two_ports: bool,
    /// What carrying a request is taken to cost, which counts in the load.
    #[arg(long, default_value_t = 0.0)]
    pub overhead_us: f64,
    #[arg(long, default_value_t = 1)]
    pub seed: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    /// A request that never finished counts with the time that it had waited by the end.
    pub short: Latency,
    pub long: Latency,
    /// Requests a second that finished while arrivals lasted.
    pub throughput: f64,
    /// The long ones among them.
    pub long_finished: u64,
}

struct Request {
    due: u64,
    long: bool,
    done: AtomicU64,
}

struct Semaphore(UnsafeCell<libc::sem_t>);

// SAFETY: a POSIX semaphore is made to be used from many threads.
unsafe impl Sync for Semaphore {}

impl Semaphore {
    fn leak() -> &'static Self {
        // SAFETY: zeroes are a value of sem_t, and it is initialised where it will stay for ever.
        unsafe {
            let semaphore = Box::leak(Box::new(Self(UnsafeCell::new(std::mem::zeroed()))));
            libc::sem_init(semaphore.0.get(), 0, 0);
            semaphore
        }
    }

    fn post(&self) {
        // SAFETY: it is initialised and never moves.
        unsafe { libc::sem_post(self.0.get()) };
    }

    fn wait(&self) {
        // SAFETY: as in `post`.
        while unsafe { libc::sem_wait(self.0.get()) } != 0 {}
    }
}

fn arrivals(args: &Args, length: u64) -> Vec<Request> {
    let mean_ns = 1e3
        * (args.short_us as f64 * (1.0 - args.long_share)
            + args.long_us as f64 * args.long_share
            + args.overhead_us);
    let (mut random, mut at) = (SmallRng::seed_from_u64(args.seed), 0.0);
    let next = |index: usize| {
        if index.is_multiple_of(args.burst) {
            at += random.sample::<f64, _>(Exp1) * mean_ns * args.burst as f64 / args.load;
        }
        Request {
            due: at as u64,
            long: random.random_bool(args.long_share),
            done: AtomicU64::new(0),
        }
    };
    (0..).map(next).take_while(|request| request.due < length).collect()
}

/// The workers go on until the process exits.
pub fn run(args: &Args) -> Report {
    static TAKEN: AtomicUsize = AtomicUsize::new(0);
    let warm_up = (args.warm_up * 1e9) as u64;
    let length = warm_up + (args.seconds * 1e9) as u64;
    let requests: &[Request] = arrivals(args, length).leak();
    let hints: Option<&Hints> =
        args.hints.then(|| &*Box::leak(Box::new(Hints::connect().expect("a daemon"))));
    let (work, pending, started, sizes) =
        (Work::calibrate(), Semaphore::leak(), Semaphore::leak(), [args.short_us, args.long_us]);
    let (server, mut client) = args.tcp.then(sockets::connect).unzip();
    let server = server.map(|server| &*Box::leak(Box::new(server)));
    for _ in 0..args.workers {
        small_thread(move || {
            let hint = hints.map(|hints| hints.thread().expect("a slot"));
            let claim = |class| hint.iter().for_each(|hint| hint.set(class));
            started.post();
            let serve = |index: usize| {
                let request = &requests[index];
                if request.long {
                    claim(Class::Batch);
                }
                work.run(sizes[usize::from(request.long)] * 1000);
            };
            loop {
                claim(Class::Latency);
                let served = server.map_or_else(
                    || {
                        pending.wait();
                        Some(TAKEN.fetch_add(1, Relaxed)).inspect(|index| serve(*index))
                    },
                    |server| server.serve(serve),
                );
                served.into_iter().for_each(|index| requests[index].done.store(now(), Relaxed));
            }
        });
    }
    (0..args.workers).for_each(|_| started.wait());

    become_realtime();
    let start = now() + 20_000_000;
    for (index, request) in requests.iter().enumerate() {
        if now() < start + request.due {
            sleep_until(start + request.due);
        }
        let is_done = |earlier: usize| requests[earlier].done.load(Relaxed) != 0;
        match &mut client {
            Some(client) => {
                client.send(usize::from(args.two_ports && request.long), index, is_done)
            }
            None => pending.post(),
        }
    }
    let end = start + length;
    while now() < end + DRAIN_NS
        && requests.iter().rev().any(|request| request.done.load(Relaxed) == 0)
    {
        sleep_until(now() + 20_000_000);
    }

    let gave_up = now();
    let done = |request: &Request| {
        Some(request.done.load(Relaxed)).filter(|at| *at != 0).unwrap_or(gave_up)
    };
    let latency = |long| {
        requests
            .iter()
            .filter(|request| request.due >= warm_up && request.long == long)
            .map(|request| done(request) - (start + request.due))
            .collect()
    };
    let in_time =
        || requests.iter().filter(|request| (start + warm_up..end).contains(&done(request)));
    Report {
        short: latency(false),
        long: latency(true),
        throughput: in_time().count() as f64 / args.seconds,
        long_finished: in_time().filter(|request| request.long).count() as u64,
    }
}
