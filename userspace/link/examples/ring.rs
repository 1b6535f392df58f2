//! Moves 64-byte messages between two threads, and prints a table of docs/performance.md.

use std::hint::{black_box, spin_loop};
use std::sync::Arc;
use std::time::Instant;

use crossbeam_queue::ArrayQueue;
use trimtab_link::window::{Bus, Consumer, Mapped, Model, Producer, Ring};

/// As many messages as crossbeam's queue holds.
const CAPACITY: usize = 1024;
const RING: Ring = Ring { head: 0, first: 2 * CAPACITY, lines: 2 * CAPACITY };
const RUNS: usize = 7;

/// Millions of messages a second. Each closure tries once, and says whether it got anywhere.
fn rate(
    count: u64,
    mut push: impl FnMut(&[u8; 64]) -> bool + Send,
    mut pop: impl FnMut() -> Option<u8>,
) -> f64 {
    let began = Instant::now();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            for index in 0..count {
                while !push(black_box(&[index as u8; 64])) {
                    spin_loop();
                }
            }
        });
        for index in 0..count {
            let last =
                std::iter::repeat_with(|| pop().or_else(|| (spin_loop(), None).1)).flatten().next();
            assert_eq!(last, Some(index as u8));
        }
    });
    count as f64 / began.elapsed().as_secs_f64() / 1e6
}

/// An eager ring has its head written and read again for each message.
fn ring(count: u64, (writer, reader): (impl Bus, impl Bus), session: u64, eager: bool) -> f64 {
    let writer = Arc::new(writer);
    let (mut producer, mut consumer) =
        (Producer::new(Arc::clone(&writer), RING, session), Consumer::new(reader, RING, session));
    let push = move |message: &[u8; 64]| {
        if eager {
            producer.refresh();
        }
        producer
            .reserve(message.len())
            .map(|room| (producer.publish(room, message), writer.flush()))
            .is_some()
    };
    let pop = || {
        let last = consumer.poll().ok()??[63];
        if eager {
            consumer.tell();
        }
        Some(last)
    };
    rate(count, push, pop)
}

fn main() -> std::io::Result<()> {
    let folder = tempfile::tempdir_in("/dev/shm")?;
    let memory = Arc::new(Mapped::file(&folder.path().join("region"))?);
    let plain = || (Arc::clone(&memory), Arc::clone(&memory));
    let costly = || (Model::new(Arc::clone(&memory), 1), Arc::clone(&memory));
    let cases: [(&str, &dyn Fn(u64) -> f64); 5] = [
        ("crossbeam's ArrayQueue", &|_| {
            let queue = ArrayQueue::new(CAPACITY);
            rate(
                5_000_000,
                |message| queue.push(*message).is_ok(),
                || queue.pop().map(|message| message[63]),
            )
        }),
        ("The ring", &|session| ring(5_000_000, plain(), session, false)),
        ("The ring, eager", &|session| ring(5_000_000, plain(), session, true)),
        ("With Wave's bus costs", &|session| ring(300_000, costly(), session, false)),
        ("With them, eager", &|session| ring(300_000, costly(), session, true)),
    ];
    // In turn, so that whatever else the machine does falls on each alike.
    let (mut rates, mut sessions) = ([[0.0; RUNS]; 5], 1..);
    for run in 0..RUNS {
        cases
            .iter()
            .zip(&mut rates)
            .zip(&mut sessions)
            .for_each(|(((_, case), rates), session)| rates[run] = case(session));
    }
    println!(
        "\n64-byte messages between two cores, in millions a second. Native.\n\n| Queue | Median | Least | Most |\n|---|--:|--:|--:|"
    );
    for ((name, _), mut rates) in cases.iter().zip(rates) {
        rates.sort_by(f64::total_cmp);
        println!("| {name} | {:.1} | {:.1} | {:.1} |", rates[RUNS / 2], rates[0], rates[RUNS - 1]);
    }
    Ok(())
}
