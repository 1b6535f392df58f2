//! Lends the mechanism's thread a real-time priority for the turn in which it hears of a start.
//!
//! A program may read its limits within a millisecond, and the kernel's scheduler can keep an ordinary
//! thread waiting for longer. Having that priority for every turn would delay the members' own work.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::Pid;
use trimtab_machinery::bpf::Records;
use trimtab_machinery::{bell, crew, lock};

/// The mechanism's thread, and how many starts it has yet to finish a turn for.
type Loan = Mutex<(Option<Pid>, u64)>;

pub struct Herald {
    loan: Arc<Loan>,
    stop: Arc<OwnedFd>,
    thread: Option<JoinHandle<()>>,
}

/// With no thread, for this one. A host may refuse it, and then a start is heard of as anything else is.
fn set_realtime(thread: Option<Pid>, on: bool) {
    let policy = if on { libc::SCHED_FIFO | libc::SCHED_RESET_ON_FORK } else { libc::SCHED_OTHER };
    let parameters = libc::sched_param { sched_priority: on.into() };
    // SAFETY: the kernel only reads the parameters.
    unsafe { libc::sched_setscheduler(Pid::as_raw(thread), policy, &raw const parameters) };
}

impl Herald {
    /// The ring has a record at each urgent start, and the descriptor is that ring's.
    pub fn start((alarms, bell): (Records<u64>, OwnedFd)) -> io::Result<Self> {
        let (loan, stop) = (Arc::<Loan>::default(), Arc::new(bell::new()?));
        let (lent, stopped) = (Arc::clone(&loan), Arc::clone(&stop));
        let thread = crew::spawn("trimtab-herald", move || {
            set_realtime(None, true);
            let mut bells = [&bell, &*stopped].map(|it| PollFd::new(it, PollFlags::IN));
            while poll(&mut bells, None).is_err() || bells[1].revents().is_empty() {
                let (heard, mut lent) = (alarms.take_at_most(usize::MAX).len(), lock(&lent));
                if heard > 0 && lent.0.is_some() {
                    lent.1 += 1;
                    set_realtime(lent.0, true);
                }
            }
        })?;
        Ok(Self { loan, stop, thread: Some(thread) })
    }

    /// On the mechanism's thread. Returns what [`Self::end_turn`] takes.
    pub fn begin_turn(&self) -> u64 {
        let mut loan = lock(&self.loan);
        loan.0.get_or_insert_with(rustix::thread::gettid);
        loan.1
    }

    pub fn end_turn(&self, starts: u64) {
        let mut loan = lock(&self.loan);
        loan.1 -= starts;
        if starts > 0 && loan.1 == 0 {
            drop(loan);
            set_realtime(None, false);
        }
    }
}

impl Drop for Herald {
    fn drop(&mut self) {
        bell::ring(&self.stop);
        self.thread.take().map(JoinHandle::join);
    }
}
