//! The threads of one subsystem's mechanism. A panic on any of them is that subsystem's alone.
//!
//! The supervisor calls into a mechanism through [`Crew::enter`], and whatever is started from there
//! with [`spawn`] belongs to the same crew.

use std::any::Any;
use std::cell::RefCell;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;

struct Shared {
    panic: OnceLock<String>,
    alarm: Box<dyn Fn() + Send + Sync>,
}

/// See the module. After a panic it is spent, and a new mechanism gets a new crew.
#[derive(Clone)]
pub struct Crew(Arc<Shared>);

thread_local! {
    static CURRENT: RefCell<Option<Crew>> = const { RefCell::new(None) };
}

impl Crew {
    /// `alarm` is called after a panic, on the thread that had it.
    pub fn new(alarm: impl Fn() + Send + Sync + 'static) -> Self {
        Self(Arc::new(Shared { panic: OnceLock::new(), alarm: Box::new(alarm) }))
    }

    /// Does some work as one of the crew. After an error, whatever that touched is fit only to be
    /// dropped.
    pub fn enter<T>(&self, work: impl FnOnce() -> T) -> Result<T, Box<dyn Any + Send>> {
        let outer = CURRENT.replace(Some(self.clone()));
        let result = catch_unwind(AssertUnwindSafe(work));
        CURRENT.set(outer);
        result.inspect_err(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let message = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
            self.0.panic.get_or_init(|| message.to_owned());
            (self.0.alarm)();
        })
    }

    /// The message of its first panic, if it has had one.
    pub fn panic(&self) -> Option<&str> {
        self.0.panic.get().map(String::as_str)
    }
}

/// Starts a thread in the caller's crew, if the caller has one.
pub fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    let crew = CURRENT.with_borrow(Clone::clone);
    std::thread::Builder::new().name(name.to_owned()).spawn(move || {
        crate::heap::start_afresh();
        match crew {
            Some(crew) => crew.enter(work).unwrap_or_else(|panic| resume_unwind(panic)),
            None => work(),
        }
    })
}

static SABOTEUR: OnceLock<fn()> = OnceLock::new();

/// Sets the calling thread's nice value, if it may.
pub fn set_nice(nice: i32) {
    let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), nice);
}

/// For a test's own build of the daemon: has every [`checkpoint`] call this, which may panic.
#[doc(hidden)]
pub fn sabotage(saboteur: fn()) {
    SABOTEUR.get_or_init(|| saboteur);
}

/// Where a test can make a mechanism panic. Each of a mechanism's loops has one.
#[inline]
pub fn checkpoint() {
    SABOTEUR.get().iter().for_each(|saboteur| saboteur());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_on_a_threads_thread_is_its_crews_and_no_others() {
        let (alarms, heard) = std::sync::mpsc::channel();
        let (ours, other) = (Crew::new(move || alarms.send(()).unwrap()), Crew::new(|| {}));
        let start = || spawn("outer", || spawn("inner", || panic!("{} deep", 2)).unwrap().join());
        let outer = ours.enter(start).unwrap().unwrap();
        assert_eq!(other.enter(|| 7).unwrap(), 7);
        assert!(outer.join().unwrap().is_err());
        assert_eq!(
            (ours.panic(), other.panic(), heard.try_iter().count()),
            (Some("2 deep"), None, 1)
        );
    }
}
