//! The workers, the calls that wait for one, and what each method is known to cost.

use std::collections::{BTreeMap, HashMap};
use std::io::ErrorKind;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::net::UnixStream;
use tokio::sync::{Semaphore, oneshot};
use tokio::time::{Instant, timeout_at};
use trimtab_worker::{Class, Code, Status};

const MOST_WAITING: usize = 4096;
/// Clients choose the names, so only so many are remembered.
const MOST_METHODS: usize = 1024;
/// Of all the requests and large replies that are held.
const MOST_BYTES: usize = 256 << 20;
/// A client that takes longer to send a request or to read a reply may have vanished.
const LONGEST_TRANSFER: Duration = Duration::from_secs(60);
/// How much of a method's cost stays with each call.
const KEPT: f64 = 0.8;

/// By when a call should have a worker, and then as they came.
type Place = (Instant, u64);

#[derive(Default)]
struct State {
    /// The last has worked most recently, and is taken first.
    idle: Vec<UnixStream>,
    workers: usize,
    waiting: BTreeMap<Place, oneshot::Sender<UnixStream>>,
    arrivals: u64,
    costs: HashMap<String, Duration>,
}

pub struct Pool {
    short: Duration,
    state: Mutex<State>,
    /// A permit for each byte.
    pub memory: Semaphore,
    pub longest_transfer: Duration,
}

/// A call's wait. However that ends, its place is freed, and a worker that it did not take is passed on.
struct Turn<'a> {
    pool: &'a Pool,
    place: Place,
    worker: oneshot::Receiver<UnixStream>,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.pool.state().waiting.remove(&self.place);
        self.worker.try_recv().into_iter().for_each(|worker| self.pool.release(worker));
    }
}

pub fn too_late() -> Status {
    Status::new(Code::DeadlineExceeded, "the deadline has passed")
}

/// An idle worker has nothing to say, unless that it has gone.
fn is_there(worker: &UnixStream) -> bool {
    worker.try_read(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
}

impl Pool {
    pub fn new(short: Duration) -> Self {
        Self {
            short,
            state: Mutex::default(),
            memory: Semaphore::new(MOST_BYTES),
            longest_transfer: LONGEST_TRANSFER,
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Short calls run first, and long ones give way to everything else.
    pub fn class_of(&self, method: &str) -> Class {
        match self.state().costs.get(method) {
            None => Class::Normal,
            Some(cost) if *cost <= self.short => Class::Latency,
            Some(_) => Class::Batch,
        }
    }

    /// One slow call counts for little, or it would put those after it behind the long ones.
    pub fn learn(&self, method: &str, cost: Duration) {
        let (costs, cost) = (&mut self.state().costs, cost.min(self.short * 3));
        if let Some(known) = costs.get_mut(method) {
            *known = known.mul_f64(KEPT) + cost.mul_f64(1.0 - KEPT);
        } else if costs.len() < MOST_METHODS {
            costs.insert(method.to_owned(), cost);
        }
    }

    pub fn hire(&self, worker: UnixStream) {
        self.state().workers += 1;
        self.release(worker);
    }

    /// Lets go of idle workers that have gone, each of which still has one of the link's streams.
    pub fn sweep(&self) {
        let state = &mut *self.state();
        state.workers -= state.idle.extract_if(.., |worker| !is_there(worker)).count();
    }

    pub fn release(&self, mut worker: UnixStream) {
        let mut state = self.state();
        while let Some((_, waiter)) = state.waiting.pop_first() {
            match waiter.send(worker) {
                Ok(()) => return,
                Err(unwanted) => worker = unwanted,
            }
        }
        state.idle.push(worker);
    }

    /// For a worker that is not released. With the last, the calls that wait fail.
    pub fn lose(&self) {
        let mut state = self.state();
        state.workers -= 1;
        if state.workers == 0 {
            state.waiting.clear();
        }
    }

    /// A longer call is overtaken for a while, but not for ever, nor once its deadline is the nearest.
    pub async fn acquire(&self, class: Class, deadline: Instant) -> Result<UnixStream, Status> {
        let nobody = || Status::new(Code::Unavailable, "no worker is connected on the host");
        let mut turn = {
            let mut state = self.state();
            while let Some(worker) = state.idle.pop() {
                if is_there(&worker) {
                    return Ok(worker);
                }
                state.workers -= 1;
            }
            if state.workers == 0 {
                return Err(nobody());
            } else if state.waiting.len() >= MOST_WAITING {
                return Err(Status::new(Code::ResourceExhausted, "too many calls are waiting"));
            }
            let slack = Duration::from_millis(match class {
                Class::Latency => 0,
                Class::Batch => 100,
                _ => 10,
            });
            state.arrivals += 1;
            let place = (deadline.min(Instant::now() + slack), state.arrivals);
            let (waiter, worker) = oneshot::channel();
            state.waiting.insert(place, waiter);
            Turn { pool: self, place, worker }
        };
        let worker = timeout_at(deadline, &mut turn.worker).await.map_err(|_| too_late())?;
        worker.map_err(|_| nobody())
    }
}
