//! Keeps count of an agent's threads that have hung in a policy.
//!
//! Nothing can end such a thread, and the host briefs the policy again each time that the link returns.

use std::sync::{Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// A policy with this many is not started again.
const MOST: usize = 4;
/// A thread has hung if it lasts this long after its channel has closed.
const GRACE: Duration = Duration::from_secs(2);

/// A subsystem's name, and its policy's.
type Policy = (&'static str, &'static str);

/// Each with the time at which it was let go. They outlast the connection that they served.
static LET_GO: Mutex<Vec<(Policy, JoinHandle<()>, Instant)>> = Mutex::new(Vec::new());

/// An engine's thread, which should end once this is dropped.
pub struct Thread(Policy, Option<JoinHandle<()>>);

impl Drop for Thread {
    fn drop(&mut self) {
        let mut all = LET_GO.lock().unwrap_or_else(PoisonError::into_inner);
        all.extend(self.1.take().map(|thread| (self.0, thread, Instant::now())));
    }
}

pub fn spawn(
    subsystem: &'static str,
    name: &'static str,
    engine: impl FnOnce() + Send + 'static,
) -> Result<Thread, String> {
    let policy = (subsystem, name);
    let mut all = LET_GO.lock().unwrap_or_else(PoisonError::into_inner);
    all.retain(|(_, thread, _)| !thread.is_finished());
    if all.iter().filter(|(it, _, since)| *it == policy && since.elapsed() > GRACE).count() >= MOST
    {
        return Err(format!("its {subsystem} policy `{name}` keeps hanging; restart the agent"));
    }
    let thread = std::thread::Builder::new().name(name.to_owned()).spawn(engine);
    Ok(Thread(policy, Some(thread.map_err(|error| error.to_string())?)))
}
