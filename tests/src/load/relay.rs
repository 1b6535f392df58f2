//! Two threads that wake each other in turn, by one of several means.

use std::io::{PipeReader, PipeWriter, Read, Write};
use std::sync::atomic::{AtomicU32, Ordering::*};

use rustix::thread::futex::{self, Flags};
use trimtab_hint::Baton;

use super::{Latency, now, sleep_until};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Means {
    Baton,
    Futex,
    Pipe,
}

#[derive(clap::Args)]
pub struct Args {
    pub means: Means,
    #[arg(long, default_value_t = 2000)]
    pub rounds: usize,
}

enum Signal {
    Baton(Baton),
    Futex(AtomicU32),
    Pipe((PipeReader, PipeWriter)),
}

impl Signal {
    fn new(means: Means) -> Self {
        match means {
            Means::Baton => Self::Baton(Baton::new()),
            Means::Futex => Self::Futex(AtomicU32::new(0)),
            Means::Pipe => Self::Pipe(std::io::pipe().expect("a pipe")),
        }
    }

    fn send(&self) {
        match self {
            Self::Baton(baton) => baton.pass(),
            Self::Futex(word) => {
                word.store(1, Release);
                let _ = futex::wake(word, Flags::PRIVATE, 1);
            }
            Self::Pipe((_, pipe)) => { pipe }.write_all(&[0]).expect("a reader"),
        }
    }

    fn receive(&self) {
        match self {
            Self::Baton(baton) => baton.wait(),
            Self::Futex(word) => {
                while word.swap(0, Acquire) == 0 {
                    let _ = futex::wait(word, Flags::PRIVATE, 0, None);
                }
            }
            Self::Pipe((pipe, _)) => { pipe }.read_exact(&mut [0]).expect("a writer"),
        }
    }
}

/// Round trips to a thread that works for 20 µs, less that work. There is a nap after each.
pub fn run(args: &Args) -> Latency {
    const WORK: u64 = 20_000;
    let (there, back) = (Signal::new(args.means), Signal::new(args.means));
    let work = super::Work::calibrate();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for _ in 0..args.rounds {
                there.receive();
                work.run(WORK);
                back.send();
            }
        });
        let round = |_| {
            sleep_until(now() + 200_000);
            let began = now();
            there.send();
            back.receive();
            (now() - began).saturating_sub(WORK)
        };
        (0..args.rounds).map(round).collect()
    })
}
