//! The steer policies on their bench.

use trimtab_policies::hash::Hash;
use trimtab_policies::least_loaded::LeastLoaded;
use trimtab_policy::steer::{BackendId, Bench, Method};
use trimtab_policy::{Policy, Span};

fn four<P: Policy<Subsystem = trimtab_policy::steer::Steer>>() -> (Bench, [BackendId; 4]) {
    let mut bench = Bench::new::<P>(Default::default());
    let ids = [(); 4].map(|()| bench.add());
    bench.server(ids[0]).wait = Span::millis(3);
    bench.run(Span::secs(1));
    (bench, ids)
}

fn first_share(bench: &mut Bench, ids: [BackendId; 4]) -> f64 {
    bench.run(Span::secs(20));
    let counts = ids.map(|id| bench.server(id).connections);
    counts[0] as f64 / counts.iter().sum::<u64>() as f64
}

#[test]
fn a_backend_that_waits_is_only_tried_now_and_then_and_has_its_share_once_it_is_well() {
    let (mut bench, ids) = four::<LeastLoaded>();
    let slowed = first_share(&mut bench, ids);
    assert!(slowed > 0.0 && slowed < 0.01, "{slowed}");
    bench.server(ids[0]).wait = Span::ZERO;
    bench.run(Span::secs(6));
    assert_eq!(first_share(&mut bench, ids), 0.25);
    assert!(bench.said().is_empty() && bench.refusals().is_empty());
}

#[test]
fn hash_keeps_clients_where_they_are_whatever_the_load() {
    let (mut bench, ids) = four::<Hash>();
    assert_eq!((first_share(&mut bench, ids), bench.plan().method), (0.25, Method::Hash));
}
