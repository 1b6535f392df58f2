//! The rings over a bus that delays, reorders and tears writes, and under loom's memory model.

use std::collections::VecDeque;
use std::sync::Arc;

use loom::sync::atomic::{AtomicU64, Ordering, fence};
use proptest::prelude::*;
use trimtab_link::window::{Bus, Consumer, Inbox, Line, Mapped, Model, Outbox, Producer, Ring};

const SMALL: Ring = Ring { head: 0, first: 8, lines: 8 };

fn region() -> Arc<Mapped> {
    Arc::new(Mapped::file(&tempfile::tempdir().unwrap().path().join("region")).unwrap())
}

proptest! {
    #[test]
    fn entries_arrive_whole_and_in_order_whatever_the_bus_does(
        seed: u64,
        script in prop::collection::vec((0..6u8, 0..=224usize), 0..400),
    ) {
        let memory = region();
        let [out, back] = [seed, !seed].map(|seed| Arc::new(Model::held(Arc::clone(&memory), seed)));
        // An earlier session has left lines at the same positions.
        let mut earlier = Producer::new(Arc::clone(&memory), SMALL, 1);
        while let Some(room) = earlier.reserve(3) {
            earlier.publish(room, b"old");
        }
        let (mut producer, mut consumer) = (Producer::new(Arc::clone(&out), SMALL, 2), Consumer::new(Arc::clone(&back), SMALL, 2));
        let (mut reserved, mut expected) = (Vec::new(), VecDeque::new());
        let drain = [(1, 0); 8].into_iter().chain([(2, 999)]).chain([(5, 0); 9]);
        for (step, (act, size)) in script.into_iter().chain(drain).enumerate() {
            match act {
                0 => reserved.extend(producer.reserve(size).map(|room| {
                    expected.push_back((0..size).map(|at| (at * step + 1) as u8).collect::<Vec<_>>());
                    (room, expected.back().unwrap().clone())
                })),
                1 if !reserved.is_empty() => {
                    let (room, entry) = reserved.swap_remove(size % reserved.len());
                    producer.publish(room, &entry);
                }
                2 => out.deliver(if size == 999 { usize::MAX } else { size % 8 }),
                3 => back.deliver(size % 4),
                _ => {
                    if let Some(entry) = consumer.poll().unwrap() {
                        prop_assert_eq!(Some(entry.to_vec()), expected.pop_front());
                    }
                }
            }
        }
        prop_assert!(expected.is_empty());
    }

    #[test]
    fn no_bytes_in_the_region_are_taken_for_an_entry_or_for_room(lines: [Line; 16]) {
        let memory = region();
        lines.iter().enumerate().for_each(|(index, line)| memory.write(index, line));
        let mut consumer = Consumer::new(Arc::clone(&memory), SMALL, 2);
        prop_assert_eq!(consumer.poll(), Ok(None));
        let mut producer = Producer::new(memory, SMALL, 2);
        prop_assert_eq!(std::iter::from_fn(|| producer.reserve(1)).take(99).count(), 8);
    }
}

#[test]
fn many_threads_share_a_ring_and_sending_seldom_reads_the_bus() {
    const RING: Ring = Ring { head: 0, first: 256, lines: 256 };
    let (memory, message) = (region(), |channel: usize, index: usize| {
        vec![(channel + index) as u8; if index == 7 { 50_000 } else { index % 40 }]
    });
    let bus = Arc::new(Model::new(Arc::clone(&memory), 1));
    let (outbox, mut inbox) =
        (Outbox::new(Arc::clone(&bus), RING, 1, 2), Inbox::new(memory, RING, 2, 1 << 20));
    std::thread::scope(|scope| {
        for channel in 0..4 {
            let outbox = &outbox;
            scope.spawn(move || {
                (0..2000).for_each(|index| {
                    assert!(outbox.send(channel, &message(channel, index), || true))
                })
            });
        }
        let mut counts = [0; 4];
        while counts != [2000; 4] {
            match inbox.poll().unwrap() {
                Some((channel, bytes)) => {
                    assert_eq!(bytes, message(channel, counts[channel]));
                    counts[channel] += 1;
                }
                None => std::thread::yield_now(),
            }
        }
    });
    assert_eq!(outbox.traffic().0, bus.traffic().0, "its own count is the bus's");

    let before = bus.traffic().0;
    for _ in 0..1000 {
        outbox.send(0, b"event", || true);
        inbox.poll().unwrap().unwrap();
    }
    assert!(bus.traffic().0 - before <= 6);
}

/// Each line has a word of payload and its validity word, with the fences of a file's backing.
struct Weak(Vec<[AtomicU64; 2]>);

impl Bus for Weak {
    fn read(&self, line: usize) -> Line {
        let [payload, validity] = self.0[line].each_ref().map(|word| word.load(Ordering::Relaxed));
        fence(Ordering::Acquire);
        [payload, 0, 0, 0, 0, 0, 0, validity]
    }

    fn write(&self, line: usize, words: &Line) {
        fence(Ordering::Release);
        self.0[line][0].store(words[0], Ordering::Relaxed);
        self.0[line][1].store(words[7], Ordering::Relaxed);
    }

    fn flush(&self) {}
}

/// Runs a producer on a thread beside a consumer. Each tries only a few times, to keep the model finite.
fn model(produce: fn(&mut Producer<Arc<Weak>>) -> u8) {
    const TINY: Ring = Ring { head: 2, first: 0, lines: 2 };
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(move || {
        let bus = Arc::new(Weak((0..3).map(|_| Default::default()).collect()));
        let (mut producer, mut consumer) =
            (Producer::new(Arc::clone(&bus), TINY, 2), Consumer::new(bus, TINY, 2));
        let thread = loom::thread::spawn(move || produce(&mut producer));
        let mut poll = |_| consumer.poll().unwrap().map(|entry| entry[0]);
        let mut seen: Vec<u8> = (0..2).filter_map(&mut poll).collect();
        let sent = thread.join().unwrap();
        seen.extend((0..3).map_while(poll));
        assert_eq!(seen, Vec::from_iter(1..=sent));
    });
}

#[test]
fn loom_a_slot_is_not_reused_before_it_is_read() {
    model(|producer| {
        (1..=3)
            .map_while(|value| producer.reserve(1).map(|room| producer.publish(room, &[value])))
            .count() as u8
    });
}

#[test]
fn loom_publishing_out_of_order_keeps_the_order_of_reserving() {
    model(|producer| {
        let [first, second] = [(); 2].map(|()| producer.reserve(1).unwrap());
        producer.publish(second, &[2]);
        producer.publish(first, &[1]);
        2
    });
}
