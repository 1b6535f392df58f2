//! Threads named batch hold a pthread mutex nearly all the time, and one named urgent needs it now and then.

use std::cell::UnsafeCell;
use std::ffi::CStr;

use super::{Latency, Work, now, sleep_until, small_thread};

#[derive(Clone, Copy, clap::ValueEnum)]
enum Kind {
    Plain,
    Robust,
    Inheriting,
}

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, default_value = "plain")]
    kind: Kind,
    #[arg(long, default_value_t = 1)]
    holders: usize,
    /// The critical section.
    #[arg(long, default_value_t = 1000)]
    hold_us: u64,
    /// It ends when the urgent thread has found the mutex held so many times.
    #[arg(long, default_value_t = 20)]
    waits: usize,
}

struct Mutex(UnsafeCell<libc::pthread_mutex_t>);

// SAFETY: a pthread mutex is made to be used from many threads.
unsafe impl Sync for Mutex {}

impl Mutex {
    fn leak(kind: Kind) -> &'static Self {
        // SAFETY: zeroes are a value of both types, and each is initialised before it is used. The mutex
        // stays where it is for ever.
        unsafe {
            let (mutex, mut how) =
                (Box::leak(Box::new(Self(std::mem::zeroed()))), std::mem::zeroed());
            libc::pthread_mutexattr_init(&raw mut how);
            match kind {
                Kind::Plain => 0,
                Kind::Robust => {
                    libc::pthread_mutexattr_setrobust(&raw mut how, libc::PTHREAD_MUTEX_ROBUST)
                }
                Kind::Inheriting => {
                    libc::pthread_mutexattr_setprotocol(&raw mut how, libc::PTHREAD_PRIO_INHERIT)
                }
            };
            libc::pthread_mutex_init(mutex.0.get(), &raw const how);
            mutex
        }
    }

    /// Does something with it held, and says whether it had to wait.
    fn hold(&self, work: impl FnOnce()) -> bool {
        // SAFETY: it is initialised and never moves, and this thread lets go of what it has taken.
        unsafe {
            let waits = libc::pthread_mutex_trylock(self.0.get()) != 0;
            assert!(!waits || libc::pthread_mutex_lock(self.0.get()) == 0);
            work();
            libc::pthread_mutex_unlock(self.0.get());
            waits
        }
    }
}

fn become_named(name: &CStr) {
    rustix::thread::set_name(name).expect("a name");
}

/// The urgent thread's waits for a mutex that was held.
pub fn run(args: &Args) -> Latency {
    let (mutex, work, hold) = (Mutex::leak(args.kind), Work::calibrate(), args.hold_us * 1000);
    become_named(c"urgent");
    for _ in 0..args.holders {
        small_thread(move || {
            become_named(c"batch");
            loop {
                mutex.hold(|| work.run(hold));
                work.run(hold / 20);
            }
        });
    }
    let wait = || {
        sleep_until(now() + 3_700_000);
        let (began, mut got) = (now(), 0);
        mutex.hold(|| got = now()).then(|| got - began)
    };
    std::iter::repeat_with(wait).flatten().take(args.waits).collect()
}
