//! What the policies do when a CPU's stage is full.

use trimtab_policy::sched::{Cpu, Decision, Event, Refusal, STAGE_DEPTH, Task, Txn};
use trimtab_policy::{CpuId, Decisions, Policy, Time};
use trimtab_schedulers::fifo::Fifo;

fn step(policy: &mut Fifo, event: Event) -> Vec<Txn> {
    let mut out = Decisions::default();
    policy.event(Time(0), &event, &mut out);
    policy.decide(Time(0), &mut out);
    let txn =
        |decision: &Decision| if let Decision::Run(txn) = decision { Some(*txn) } else { None };
    out.items().iter().filter_map(txn).collect()
}

fn fifo_on_two_busy_cpus() -> Fifo {
    let cpu = |id| {
        let mut cpu = Cpu::default();
        cpu.id = CpuId(id);
        cpu
    };
    let mut policy = Fifo::default();
    step(&mut policy, Event::Start(vec![cpu(0), cpu(1)]));
    policy
}

fn runnable(seq: u32) -> Event {
    let mut task = Task::default();
    task.ticket.seq = seq;
    Event::Runnable(task)
}

#[test]
fn fifo_stages_a_refused_task_again_unless_it_has_moved_on() {
    for refusal in Refusal::ALL {
        let mut policy = fifo_on_two_busy_cpus();
        let txn = step(&mut policy, runnable(7))[0];
        let again = step(&mut policy, Event::Refused(txn.ticket, txn.cpu, *refusal));
        let expected = if *refusal == Refusal::Stale { vec![] } else { vec![txn.ticket] };
        assert_eq!(again.iter().map(|txn| txn.ticket).collect::<Vec<_>>(), expected, "{refusal:?}");
    }
}

#[test]
fn fifo_counts_what_it_took_back_from_behind_a_long_task_against_that_stage() {
    let (mut policy, mut staged) = (fifo_on_two_busy_cpus(), [0, 0]);
    // CPU 0 never gets to its stage, and CPU 1 runs every task.
    for seq in 0..100 {
        let mut txns = step(&mut policy, runnable(seq));
        txns.extend(step(&mut policy, Event::Idle(CpuId(1))));
        for txn in txns {
            staged[txn.cpu.0 as usize] += 1;
            if txn.cpu == CpuId(1) {
                step(&mut policy, Event::Committed(txn.ticket, txn.cpu));
            }
        }
    }
    assert_eq!(staged, [STAGE_DEPTH, 100]);
}
