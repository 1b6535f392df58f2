//! The wake policies on their bench.

use trimtab_policies::boost::{self, Boost};
use trimtab_policies::poll::{self, Poll};
use trimtab_policy::wake::{Bench, Decision, Irq, Load, Refusal, Wake};
use trimtab_policy::{CpuId, Params, Policy, Span};

const TICK: Span = Span::millis(100);
const IRQ: Irq = Irq(40);

/// Briefs a policy on four CPUs. It must answer with one plan that the host takes.
fn start<P: Policy<Subsystem = Wake>>(params: P::Params) -> Bench {
    let mut bench = Bench::new::<P>(params, 4);
    bench.run(Span::ZERO);
    assert_eq!(bench.said(), [Decision::Plan(bench.plan().clone().into())]);
    bench
}

fn both() -> [Bench; 2] {
    [start::<Boost>(Default::default()), start::<Poll>(Default::default())]
}

fn thread_on(cpu: u32) -> Load {
    Load { cpu: CpuId(cpu), pinned: true, irq: Some(IRQ), ..Load::default() }
}

fn ticks(bench: &mut Bench, count: u64) -> &[Decision] {
    bench.run(TICK * count);
    bench.said()
}

#[test]
fn an_interrupt_follows_only_threads_that_agree_and_stay() {
    for mut bench in both() {
        let thread = bench.add(thread_on(1));
        for cpu in [1, 2, 1, 2] {
            bench.load(thread).cpu = CpuId(cpu);
            assert_eq!(ticks(&mut bench, 4), []);
        }
        bench.load(thread).cpu = CpuId(1);
        let rival = bench.add(thread_on(0));
        assert_eq!(ticks(&mut bench, 20), []);
        bench.load(rival).rate = 0;
        assert_eq!(ticks(&mut bench, 6), [Decision::Steer(IRQ, CpuId(1))]);
        assert_eq!(ticks(&mut bench, 10), []);
        assert_eq!(bench.outcome(thread).same_cpu, 1000);
    }
    let mut bench = start::<Boost>(boost::Params { steer: false, ..Default::default() });
    let thread = bench.add(thread_on(1));
    assert_eq!(ticks(&mut bench, 20), []);
    assert_eq!(bench.outcome(thread).same_cpu, 0);
}

#[test]
fn an_interrupt_that_cannot_move_is_left_alone() {
    for mut bench in both() {
        bench.add(thread_on(1));
        bench.fix_irq(IRQ);
        bench.run(TICK * 6);
        assert_eq!(bench.refusals(), [Refusal::Fixed]);
        assert_eq!(ticks(&mut bench, 500), []);
    }
}

#[test]
fn plans_are_valid_and_poll_keeps_to_online_cpus() {
    let most = boost::Params::from_table(&"budget = 90\nperiod = '200ms'".parse().unwrap());
    assert_eq!(start::<Boost>(most.unwrap()).plan().budget, Span::millis(180));
    assert!(start::<Boost>(Default::default()).plan().poll.is_empty());
    let some = poll::Params { cpus: "2-9".parse().unwrap(), ..Default::default() };
    assert_eq!(start::<Poll>(some).plan().poll.to_string(), "2-3");
}

#[test]
fn poll_spares_the_shims_threads_their_interrupts_and_boost_does_not() {
    let counts = both().map(|mut bench| {
        let thread = bench.add(Load { shim: true, ..thread_on(1) });
        bench.run(TICK * 4);
        let outcome = bench.outcome(thread);
        [outcome.boosted, outcome.polled, outcome.same_cpu]
    });
    assert_eq!(counts, [[400, 0, 0], [400; 3]]);
}
