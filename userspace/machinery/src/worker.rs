//! A thread for calls that may block, so that the mechanism's own never does.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::JoinHandle;

use crate::bell;
use crate::crew;

type Job<S, R> = Box<dyn FnOnce(&mut S) -> R + Send>;

/// It does one job at a time on its own state, and rings the bell when that is done.
pub struct Worker<S, R> {
    jobs: Sender<Job<S, R>>,
    results: Receiver<R>,
    thread: JoinHandle<()>,
    busy: bool,
}

impl<S: Send + 'static, R: Send + 'static> Worker<S, R> {
    /// The bell is an eventfd.
    pub fn start(name: &str, nice: i32, mut state: S, bell: Arc<OwnedFd>) -> io::Result<Self> {
        let ((jobs, queue), (done, results)) = (mpsc::channel::<Job<S, R>>(), mpsc::channel());
        let thread = crew::spawn(name, move || {
            crew::set_nice(nice);
            for job in queue {
                crew::checkpoint();
                let _ = done.send(job(&mut state));
                bell::ring(&bell);
            }
        })?;
        Ok(Self { jobs, results, thread, busy: false })
    }

    /// Whether it has a job whose result has yet to be taken.
    pub fn is_busy(&self) -> bool {
        self.busy
    }

    /// Gives it a job.
    pub fn submit(&mut self, job: impl FnOnce(&mut S) -> R + Send + 'static) {
        self.busy = true;
        self.jobs.send(Box::new(job)).expect("a worker has panicked");
    }

    /// That of its job, once it is done.
    pub fn result(&mut self) -> Option<R> {
        assert!(!self.thread.is_finished(), "a worker has panicked");
        self.results.try_recv().ok().inspect(|_| self.busy = false)
    }

    /// Waits for its job, which merely dropping it does not.
    pub fn finish(self) {
        drop(self.jobs);
        let _ = self.thread.join();
    }
}
