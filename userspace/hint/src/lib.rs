//! Lets a thread tell Trimtab the latency class or the deadline of the request that it is serving.
//!
//! A hint is one store to shared memory. Connecting needs no privilege, and without the daemon it
//! fails and the application carries on. A [`Baton`] hands a CPU from one thread to another, and
//! [`on_warm`] runs a hook just before an idle service is called.
//!
//! ```no_run
//! use trimtab_hint::{Class, Hints};
//!
//! let hints = Hints::connect()?; // once in a process
//! let thread = hints.thread()?; // once in a thread
//! thread.set(Class::Batch); // before a long request
//! thread.clear(); // after it
//! # std::io::Result::Ok(())
//! ```

mod baton;
mod warming;

use std::io::{self, IoSliceMut};
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::os::unix::net::UnixStream;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};

pub use baton::Baton;
pub use warming::{WARM_SOCKET, on_warm};

/// Where the daemon listens.
pub const SOCKET: &str = "/run/trimtab/hints.sock";

// Version 1 of the page, as in Trimtab's abi.h and in include/trimtab_hint.h.
const VERSION: u8 = 1;
const SLOTS: usize = 512;
const PROBES: usize = 32;

#[repr(C)]
struct Slot {
    tid: AtomicU32,
    class: AtomicU32,
}

#[repr(C)]
struct Page {
    slots: [Slot; SLOTS],
    /// A daemon that knows no deadlines shares only the slots.
    deadlines: [AtomicU64; SLOTS],
}

/// The classes of the `slo` policy. Under another policy with hints, its first three classes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Class {
    /// Runs first. The thread's cgroup must be allowed to claim it.
    Latency = 1,
    /// The default.
    Normal = 2,
    /// Runs when nothing else does.
    Batch = 3,
}

/// A process's page of hints. A second connection replaces the first, and a forked child needs its own.
pub struct Hints {
    page: NonNull<Page>,
    socket: UnixStream,
}

// SAFETY: the page belongs to no thread and holds only atomics.
unsafe impl Send for Hints {}
// SAFETY: as above.
unsafe impl Sync for Hints {}

impl Hints {
    /// Asks the daemon for this process's page.
    pub fn connect() -> io::Result<Self> {
        let socket = UnixStream::connect(SOCKET)?;
        socket.set_read_timeout(Some(Duration::from_secs(5)))?;
        let (mut version, mut space) =
            ([0], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let mut rights = RecvAncillaryBuffer::new(&mut space);
        recvmsg(
            &socket,
            &mut [IoSliceMut::new(&mut version)],
            &mut rights,
            RecvFlags::CMSG_CLOEXEC,
        )?;
        let fd = rights.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
            _ => None,
        });
        let fd = fd
            .filter(|_| version == [VERSION])
            .ok_or_else(|| io::Error::other("Trimtab gave no hint page"))?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice overlaps nothing of ours.
        let page = unsafe {
            mmap_anonymous(std::ptr::null_mut(), size_of::<Page>(), access, MapFlags::PRIVATE)
        }?;
        let hints =
            Self { page: NonNull::new(page.cast()).expect("mmap never returns null"), socket };
        // A mapping that fails may take the one under it away, so this tries elsewhere first.
        // SAFETY: as for the first, and it is removed before anything can refer to it.
        let has_deadlines = unsafe {
            mmap(std::ptr::null_mut(), size_of::<Page>(), access, MapFlags::SHARED, &fd, 0)
                .and_then(|trial| munmap(trial, size_of::<Page>()))
        };
        let bytes =
            if has_deadlines.is_ok() { size_of::<Page>() } else { size_of::<[Slot; SLOTS]>() };
        // SAFETY: this replaces part of our own mapping, to which nothing refers yet.
        unsafe { mmap(page, bytes, access, MapFlags::SHARED | MapFlags::FIXED, &fd, 0) }?;
        Ok(hints)
    }

    /// False once the daemon has exited. Hints are then harmless and unheard until a new connection.
    pub fn is_connected(&self) -> bool {
        rustix::net::recv(&self.socket, &mut [0; 1], RecvFlags::DONTWAIT)
            .is_err_and(|error| error == rustix::io::Errno::AGAIN)
    }

    /// Takes a slot for the calling thread. A page has room for about 500.
    pub fn thread(&self) -> io::Result<ThreadHint<'_>> {
        // SAFETY: the mapping lives as long as `self`, and any bits are valid atomics.
        let page = unsafe { self.page.as_ref() };
        let tid = rustix::thread::gettid().as_raw_pid() as u32;
        let places = || (0..PROBES).map(|probe| (tid as usize + probe) % SLOTS);
        let slots = || places().map(|place| (&page.slots[place], &page.deadlines[place]));
        let slot = slots().find(|(slot, _)| slot.tid.load(Ordering::Acquire) == tid);
        let slot = slot.or_else(|| {
            slots().find(|(slot, _)| {
                slot.tid.compare_exchange(0, tid, Ordering::AcqRel, Ordering::Acquire).is_ok()
            })
        });
        slot.map(|(slot, deadline)| ThreadHint { slot, deadline, same_thread: PhantomData })
            .ok_or_else(|| io::Error::other("the hint page is full"))
    }
}

impl Drop for Hints {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `connect` made, and every borrow of it has ended.
        let _ = unsafe { munmap(self.page.as_ptr().cast(), size_of::<Page>()) };
    }
}

/// One thread's hint. Dropping it gives the slot back.
pub struct ThreadHint<'a> {
    slot: &'a Slot,
    deadline: &'a AtomicU64,
    same_thread: PhantomData<*const ()>,
}

impl ThreadHint<'_> {
    /// Claims a class from now on.
    pub fn set(&self, class: Class) {
        self.slot.class.store(class as u32, Ordering::Relaxed);
    }

    /// Says when its request is due, which counts in a class that is ordered by deadline.
    pub fn set_deadline(&self, due: Instant) {
        let clock = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
        let (clock, now) = (Duration::try_from(clock).unwrap_or_default(), Instant::now());
        let due = clock.saturating_add(due - now).saturating_sub(now - due);
        self.deadline.store(due.as_nanos().clamp(1, i64::MAX as u128) as u64, Ordering::Relaxed);
    }

    /// Goes back to the class of the thread's cgroup, and to that class's deadline.
    pub fn clear(&self) {
        self.deadline.store(0, Ordering::Relaxed);
        self.slot.class.store(0, Ordering::Relaxed);
    }
}

impl Drop for ThreadHint<'_> {
    fn drop(&mut self) {
        self.clear();
        self.slot.tid.store(0, Ordering::Release);
    }
}
