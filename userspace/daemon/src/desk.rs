//! How other threads get work done on the daemon's loop.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};

use anyhow::{Context, Result};
use trimtab_machinery::bell;

pub type Job<D> = Box<dyn FnOnce(&mut D) + Send>;

pub struct Desk<D> {
    jobs: Sender<Job<D>>,
    doorbell: Arc<OwnedFd>,
}

impl<D> Clone for Desk<D> {
    fn clone(&self) -> Self {
        Self { jobs: self.jobs.clone(), doorbell: Arc::clone(&self.doorbell) }
    }
}

impl<D> Desk<D> {
    pub fn new() -> Result<(Self, Receiver<Job<D>>)> {
        let (jobs, queue) = mpsc::channel();
        Ok((Self { jobs, doorbell: Arc::new(bell::new()?) }, queue))
    }

    pub fn doorbell(&self) -> &OwnedFd {
        &self.doorbell
    }

    pub fn silence(&self) {
        bell::silence(self.doorbell());
    }

    /// A job that is posted as the daemon stops is dropped.
    pub fn post(&self, job: impl FnOnce(&mut D) + Send + 'static) {
        let _ = self.jobs.send(Box::new(job));
        bell::ring(self.doorbell());
    }

    pub fn call<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut D) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (reply, answer) = mpsc::channel();
        self.post(move |daemon| _ = reply.send(job(daemon)));
        answer.recv().ok().context("the daemon is stopping")?
    }
}
