//! Reads an enclave's events from BPF: the ring, and the listing that a briefing begins with.

use std::collections::HashMap;
use std::io::Read;
use std::mem::{MaybeUninit, offset_of};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex};

use libbpf_rs::{RingBuffer, RingBufferBuilder};
use rustix::event::{Timespec, epoll};
use trimtab_policy::sched::{Event, Task, TaskId, wire};
use trimtab_policy::{CpuId, CpuSet, Span};

use super::enclave::Enclave;
use crate::abi::*;
use trimtab_machinery::cgroups::Paths;
use trimtab_machinery::{Doing, Result, bell, lock};

/// The most records in one read, so that busy CPUs cannot keep the engine reading for ever.
const BATCH: usize = TT_EVENT_RING_BYTES as usize / size_of::<tt_event>();
const DOORBELL: u64 = u64::MAX;

/// BPF's records as events, with the paths of threads' cgroups.
struct Decoder(wire::Decoder, Paths);

impl Decoder {
    fn new(enclave: &Enclave) -> Self {
        Self(wire::Decoder::new(enclave.set), Paths::default())
    }

    fn decode(&mut self, bytes: &[u8]) -> Option<Event> {
        let mut event = self.0.decode(bytes);
        if let Some(Event::Thread(thread)) = &mut event {
            thread.cgroup_path = self.1.of(thread.cgroup.0, thread.id.0);
        }
        event
    }
}

pub struct Inbox {
    ring: RingBuffer<'static>,
    decoded: Arc<Mutex<Vec<Event>>>,
    pub doorbell: Arc<OwnedFd>,
}

impl Inbox {
    pub fn new(enclave: &Enclave) -> Result<Self> {
        let decoded = Arc::new(Mutex::new(Vec::new()));
        let (sink, mut decoder) = (Arc::clone(&decoded), Decoder::new(enclave));
        let mut builder = RingBufferBuilder::new();
        let on_record = move |bytes: &[u8]| {
            if let Some(event) = decoder.decode(bytes) {
                lock(&sink).push(event);
            }
            0
        };
        builder.add(&*enclave.ring, on_record).doing("open the event ring")?;
        let doorbell = bell::new();
        let inbox = Self {
            ring: builder.build().doing("open the event ring")?,
            decoded,
            doorbell: Arc::new(doorbell.doing("make a doorbell")?),
        };
        epoll::add(
            inbox.epoll(),
            &inbox.doorbell,
            epoll::EventData::new_u64(DOORBELL),
            epoll::EventFlags::IN,
        )
        .doing("watch the doorbell")?;
        Ok(inbox)
    }

    fn epoll(&self) -> BorrowedFd<'_> {
        // SAFETY: libbpf keeps this descriptor open for as long as the ring lives.
        unsafe { BorrowedFd::borrow_raw(self.ring.epoll_fd()) }
    }

    /// Watches the ring for as long as `patient` holds, and says whether an event came.
    pub fn poll(&self, enclave: &Enclave, mut patient: impl FnMut() -> bool) -> bool {
        // While this is set, BPF spares itself the wake-up.
        let awake = enclave.flag(offset_of!(tt_enclave, engine_awake));
        awake.store(1, SeqCst);
        while patient() {
            if self.ring.consume_raw_n(BATCH) > 0 {
                return true;
            }
            std::hint::spin_loop();
        }
        awake.store(0, SeqCst);
        self.ring.consume_raw_n(BATCH) > 0
    }

    /// Sleeps until BPF or the doorbell wakes us, a signal comes, or the time is up.
    pub fn wait(&self, enclave: &Enclave, limit: Option<Span>) {
        // BPF wakes us once until `read` clears this, and that wake-up may have come during the read.
        if enclave.flag(offset_of!(tt_enclave, engine_awake)).load(SeqCst) != 0 {
            return;
        }
        let limit = limit.map(|span| Timespec {
            tv_sec: (span.0 / 1_000_000_000) as _,
            tv_nsec: (span.0 % 1_000_000_000) as _,
        });
        let mut ready = [MaybeUninit::<epoll::Event>::uninit(); 2];
        if let Ok((ready, _)) = epoll::wait(self.epoll(), &mut ready, limit.as_ref())
            && ready.iter().any(|event| { event.data }.u64() == DOORBELL)
        {
            bell::silence(&*self.doorbell);
        }
    }

    /// Appends what is in the ring.
    pub fn read(&self, enclave: &Enclave, events: &mut Vec<Event>) {
        enclave.flag(offset_of!(tt_enclave, engine_awake)).store(0, SeqCst);
        enclave.flag(offset_of!(tt_enclave, urgent)).store(0, Relaxed);
        self.ring.consume_raw_n(BATCH);
        let mut decoded = lock(&self.decoded);
        if events.is_empty() {
            std::mem::swap(events, &mut decoded);
        } else {
            events.append(&mut decoded);
        }
    }

    /// Appends the tasks that wait for a transaction and the CPUs that are idle.
    ///
    /// BPF runs those tasks itself meanwhile, so nobody waits however many there are. The ring is
    /// read between pieces of the listing, and the later word on a task wins.
    pub fn brief(&self, enclave: &Enclave, events: &mut Vec<Event>) -> Result<()> {
        const RECORD: usize = size_of::<tt_pinned_event>();
        let kernel = &enclave.shared.kernel;
        let (mut tasks, mut decoder) = (Waiting::default(), Decoder::new(enclave));
        // A CPU says only once that it is free, and a thread who it is, so those words must not be dropped.
        let (mut heard, mut idle) = (Vec::new(), CpuSet::default());
        let mut read = |heard: &mut Vec<Event>| {
            self.read(enclave, heard);
            for event in heard {
                match event {
                    Event::Idle(cpu) => idle.insert(*cpu),
                    Event::Thread(_) | Event::Exited(_) => events.push(event.clone()),
                    _ => {}
                }
            }
        };
        read(&mut heard);
        heard.clear();
        enclave.flag(offset_of!(tt_enclave, overflowed)).store(0, SeqCst);

        let mut listing = libbpf_rs::Iter::new(&kernel.briefing).doing("list the waiting tasks")?;
        let mut piece = Vec::with_capacity(64 * RECORD);
        let mut done = false;
        while !done {
            piece.clear();
            done = listing
                .by_ref()
                .take(64 * RECORD as u64)
                .read_to_end(&mut piece)
                .doing("list the waiting tasks")?
                == 0;
            let ours = piece.chunks(RECORD).filter(|record| {
                usize::from(record[offset_of!(tt_event, enclave)]) == enclave.index
            });
            heard.extend(ours.filter_map(|record| decoder.decode(record)));
            read(&mut heard);
            heard.drain(..).for_each(|event| tasks.hear(event));
        }
        events.extend(tasks.into_events());
        let is_idle = |cpu: &CpuId| idle.contains(*cpu) || kernel.is_idle(*cpu);
        events.extend(enclave.set.iter().filter(is_idle).map(Event::Idle));
        Ok(())
    }
}

/// The latest word on each task, with the order in which it came. `None` is a task that has left.
#[derive(Default)]
struct Waiting {
    latest: HashMap<TaskId, (u32, usize, Option<Task>)>,
    heard: usize,
}

impl Waiting {
    fn hear(&mut self, event: Event) {
        let (ticket, task) = match event {
            Event::Runnable(task) => (task.ticket, Some(task)),
            Event::Gone(ticket) => (ticket, None),
            _ => return,
        };
        self.heard += 1;
        let known = self.latest.get(&ticket.task);
        let newer = known.map_or(1, |(seq, _, _)| ticket.seq.wrapping_sub(*seq) as i32);
        if newer > 0 || (newer == 0 && task.is_none()) {
            self.latest.insert(ticket.task, (ticket.seq, self.heard, task));
        }
    }

    fn into_events(self) -> impl Iterator<Item = Event> {
        let mut tasks: Vec<_> = self.latest.into_values().collect();
        tasks.sort_by_key(|(_, order, _)| *order);
        tasks.into_iter().filter_map(|(_, _, task)| task.map(Event::Runnable))
    }
}

#[cfg(test)]
mod tests {
    use trimtab_policy::sched::Ticket;

    use super::*;

    #[test]
    fn a_briefing_has_each_waiting_task_once_whatever_order_it_was_heard_in() {
        let ticket = |task, seq| Ticket { task: TaskId(task), seq };
        let runnable = |task, seq| {
            let mut waiting = Task::default();
            waiting.ticket = ticket(task, seq);
            Event::Runnable(waiting)
        };
        let mut waiting = Waiting::default();
        let heard = [
            runnable(1, 5),
            runnable(1, 5),
            Event::Gone(ticket(2, 7)),
            runnable(2, 7),
            runnable(3, 0),
            Event::Gone(ticket(3, u32::MAX)),
        ];
        heard.into_iter().for_each(|event| waiting.hear(event));
        assert_eq!(waiting.into_events().collect::<Vec<_>>(), [runnable(1, 5), runnable(3, 0)]);
    }
}
