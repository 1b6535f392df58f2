//! All that the host does with an agent's bytes before the mechanisms check them.

use std::sync::{Arc, Mutex};

use trimtab_engine::remote::decode;
use trimtab_link::window::{Bus, Inbox, Line, Producer, Ring};
use trimtab_policy::sched::{Decision, Sched};
use trimtab_policy::{
    CpuId, limits::Limits, memtier::Memtier, place::Place, shape::Shape, steer::Steer, wake::Wake,
    warm::Warm,
};

const RING: Ring = Ring { head: 0, first: 1, lines: 16 };

struct Memory(Mutex<[Line; 17]>);

impl Bus for Memory {
    fn read(&self, line: usize) -> Line {
        self.0.lock().unwrap()[line]
    }

    fn write(&self, line: usize, words: &Line) {
        self.0.lock().unwrap()[line] = *words;
    }

    fn flush(&self) {}
}

/// Takes the bytes as entries, each after a byte of length, from an agent that seals them truly.
/// Says how many were answers of some subsystem.
pub fn read_answers(mut bytes: &[u8]) -> usize {
    let bus = Arc::new(Memory(Mutex::default()));
    let (mut agent, mut host) =
        (Producer::new(Arc::clone(&bus), RING, 1), Inbox::new(bus, RING, 1, 1024));
    let mut answers = 0;
    while let Some((length, rest)) = bytes.split_first() {
        let entry;
        (entry, bytes) = rest.split_at(rest.len().min((*length).into()));
        let room = agent.reserve(entry.len()).expect("the host has read everything");
        agent.publish(room, entry);
        let Ok(arrived) = host.poll() else { break };
        let Some((_, message)) = arrived else { continue };
        let sched = decode::<Sched>(&message);
        for decision in sched.iter().flatten().flat_map(|decisions| decisions.items()) {
            if let Decision::Plan(plan) = decision {
                let _ = plan.check(&(0..4).map(CpuId).collect());
            }
        }
        answers += usize::from(
            sched.is_some()
                | decode::<Limits>(&message).is_some()
                | decode::<Memtier>(&message).is_some()
                | decode::<Wake>(&message).is_some()
                | decode::<Shape>(&message).is_some()
                | decode::<Warm>(&message).is_some()
                | decode::<Place>(&message).is_some()
                | decode::<Steer>(&message).is_some(),
        );
    }
    answers
}
