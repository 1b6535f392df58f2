//! How other threads get work done on the daemon's loop.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};

use anyhow::{Context, Result};
use rustix::event::{EventfdFlags, eventfd};

use super::Daemon;
use crate::status::Status;

pub type Job = Box<dyn FnOnce(&mut Daemon) + Send>;

#[derive(Clone)]
pub struct Desk {
    jobs: Sender<Job>,
    doorbell: Arc<OwnedFd>,
}

impl Desk {
    pub(super) fn new() -> Result<(Self, Receiver<Job>)> {
        let (jobs, queue) = mpsc::channel();
        Ok((
            Self {
                jobs,
                doorbell: Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?),
            },
            queue,
        ))
    }

    pub(super) fn doorbell(&self) -> &OwnedFd {
        &self.doorbell
    }

    pub(super) fn silence(&self) {
        let _ = rustix::io::read(self.doorbell(), &mut [0; 8]);
    }

    /// A job that is posted as the daemon stops is dropped.
    pub(super) fn post(&self, job: impl FnOnce(&mut Daemon) + Send + 'static) {
        let _ = self.jobs.send(Box::new(job));
        let _ = rustix::io::write(self.doorbell(), &1u64.to_ne_bytes());
    }

    pub(super) fn call<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Daemon) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (reply, answer) = mpsc::channel();
        self.post(move |daemon| _ = reply.send(job(daemon)));
        answer.recv().ok().context("the daemon is stopping")?
    }

    pub fn status(&self) -> Result<Status> {
        self.call(|daemon| Ok(daemon.status()))
    }
}
