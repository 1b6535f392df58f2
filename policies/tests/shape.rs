//! The shape policies on their bench.

use trimtab_policies::arcus::Arcus;
use trimtab_policies::fixed::Static;
use trimtab_policy::shape::{Bench, Class, FlowId, Reason, Shape};
use trimtab_policy::{Policy, Span};

const TICK: Span = Span::millis(100);
const GREEDY: (Class, f64) = (Class::Opportunistic, 0.0);

fn disk<P: Policy<Subsystem = Shape>, const N: usize>(
    flows: [(Class, f64); N],
) -> (Bench, [FlowId; N]) {
    let mut bench = Bench::new::<P>(Default::default());
    let ids = flows.map(|(class, rate)| bench.add(class, rate));
    (bench, ids)
}

/// The percentage that each used, on average.
fn run<const N: usize>(bench: &mut Bench, ids: [FlowId; N], ticks: u64) -> [u32; N] {
    bench.run(TICK * ticks);
    ids.map(|id| (100.0 * bench.outcome(id).used).round() as u32)
}

fn settled<const N: usize>(bench: &mut Bench, ids: [FlowId; N]) -> [u32; N] {
    bench.run(TICK * 40);
    run(bench, ids, 10)
}

#[test]
fn arcus_lends_what_is_idle_and_takes_it_back_and_static_does_not() {
    let flows = [(Class::Reserved, 0.5), GREEDY, GREEDY];
    let (mut bench, ids @ [held, _, greedy]) = disk::<Arcus, _>(flows);
    assert_eq!(settled(&mut bench, ids), [50, 24, 24]);
    bench.load(held).offered = 0.1;
    assert_eq!(settled(&mut bench, ids), [10, 44, 44]);
    assert_eq!(bench.outcome(held).reason, Reason::LowDemand);
    (bench.load(held).offered, bench.load(greedy).offered) = (0.0, 0.0);
    assert_eq!(settled(&mut bench, ids), [0, 98, 0]);
    bench.load(held).offered = 9.0;
    bench.run(TICK);
    assert_eq!(run(&mut bench, ids, 1), [50, 48, 0]);

    let (mut bench, ids) = disk::<Static, _>(flows);
    bench.load(ids[0]).offered = 0.0;
    assert_eq!(settled(&mut bench, ids), [0, 25, 25]);
}

#[test]
fn a_profile_that_is_too_hopeful_costs_the_greedy_flow_under_arcus_and_the_promise_under_static() {
    let flows = [(Class::Reserved, 0.5), GREEDY];
    let [arcus, fixed] =
        [disk::<Arcus, _>(flows), disk::<Static, _>(flows)].map(|(mut bench, ids)| {
            bench.set_capacity(0.7);
            bench.run(TICK * 50);
            run(&mut bench, ids, 600)
        });
    assert!(arcus[0] >= 49 && arcus[1] >= 12, "{arcus:?}");
    assert_eq!(fixed, [35, 35]);
}

#[test]
fn a_flow_that_holds_itself_back_does_not_silence_the_others() {
    let (mut bench, ids @ [held, _]) = disk::<Arcus, _>([(Class::Reserved, 0.5), GREEDY]);
    (bench.load(held).offered, bench.load(held).serial) = (0.2, true);
    bench.run(TICK * 200);
    assert!(run(&mut bench, ids, 600)[1] >= 65);
}

#[test]
fn costly_requests_and_bursts_come_only_out_of_what_is_spare() {
    let (mut bench, ids @ [_, burst, _]) =
        disk::<Arcus, _>([(Class::Reserved, 0.6), (Class::Burst, 0.1), GREEDY]);
    assert_eq!(settled(&mut bench, ids), [60, 20, 18]);
    assert_eq!(bench.outcome(burst).reason, Reason::Burst);
    bench.load(burst).cost = 8.0;
    assert_eq!(settled(&mut bench, ids), [60, 38, 0]);
    assert_eq!(bench.outcome(burst).reason, Reason::Oversize);
}

#[test]
fn on_demand_flows_take_turns_at_what_is_not_reserved() {
    let (mut bench, ids @ [_, late, early]) =
        disk::<Arcus, _>([(Class::Reserved, 0.4), (Class::OnDemand, 0.5), (Class::OnDemand, 0.5)]);
    bench.load(late).offered = 0.0;
    assert_eq!(settled(&mut bench, ids), [40, 0, 50]);
    bench.load(late).offered = 9.0;
    assert_eq!(settled(&mut bench, ids), [40, 8, 50]);
    assert_eq!(bench.outcome(late).reason, Reason::NoRoom);
    bench.load(early).offered = 0.0;
    assert_eq!(settled(&mut bench, ids), [40, 50, 0]);
}

#[test]
fn a_guaranteed_flow_shares_what_is_spare_and_a_capped_one_wastes_none() {
    let flows = [(Class::Guaranteed, 0.4), (Class::Opportunistic, 0.1), GREEDY];
    let (mut bench, ids @ [_, capped, greedy]) = disk::<Arcus, _>(flows);
    assert_eq!(settled(&mut bench, ids), [64, 10, 24]);
    (bench.load(capped).offered, bench.load(greedy).offered) = (0.0, 0.0);
    assert_eq!(settled(&mut bench, ids), [98, 0, 0]);

    let (mut bench, ids) = disk::<Static, _>(flows);
    assert_eq!(settled(&mut bench, ids), [65, 10, 25]);
}
