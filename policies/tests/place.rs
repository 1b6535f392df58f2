//! The place policies on their bench.

use trimtab_policies::place::{Greedy, Solver};
use trimtab_policy::place::{Bench, Bond, Nodes};
use trimtab_policy::{Bytes, Cpus, Span};

const SMALL: Bytes = Bytes::mib(100);

/// Four nodes, each with four CPUs and a GiB.
fn both() -> [Bench; 2] {
    let (cpus, memory) = (Cpus::millis(4000), Bytes::mib(1024));
    [
        Bench::new::<Greedy>(Default::default(), 4, cpus, memory),
        Bench::new::<Solver>(Default::default(), 4, cpus, memory),
    ]
}

#[test]
fn a_workload_grows_at_once_shrinks_back_later_and_does_not_flap() {
    for mut bench in both() {
        let id = bench.add(Cpus::ONE, SMALL, Bond::Free);
        let mut count_after = |cpu, memory, seconds| {
            bench.resize(id, Cpus::millis(cpu), memory);
            bench.run(Span::secs(seconds));
            bench.nodes(id).len()
        };
        assert_eq!(count_after(4000, SMALL, 60), 1);
        assert_eq!(count_after(7000, SMALL, 3), 2);
        for _ in 0..20 {
            assert_eq!([count_after(1000, SMALL, 10), count_after(7000, SMALL, 5)], [2; 2]);
        }
        assert_eq!(count_after(1000, Bytes::mib(2500), 3), 3);
        assert_eq!(count_after(1000, SMALL, 60), 1);
        assert_eq!(bench.changes(id), 5);
    }
}

#[test]
fn bonds_hold_and_one_too_many_to_be_apart_is_left_free() {
    for mut bench in both() {
        let apart = [(); 5].map(|()| bench.add(Cpus::millis(100), SMALL, Bond::Apart(0)));
        let near = [(); 3].map(|()| bench.add(Cpus::ONE, SMALL, Bond::Near(1)));
        bench.run(Span::secs(60));
        let nodes = apart.map(|id| bench.nodes(id));
        assert_eq!(
            (nodes.iter().map(|it| it.len()).sum(), nodes.into_iter().reduce(|a, b| a | b)),
            (4, Some(Nodes(15)))
        );
        assert!(
            near.iter()
                .all(|id| bench.nodes(*id) == bench.nodes(near[0]) && bench.nodes(*id).len() == 1)
        );
        assert!(bench.refusals().is_empty());
    }
}

#[test]
fn no_workload_is_kept_waiting_while_other_nodes_have_room() {
    for mut bench in both() {
        let ids = [(); 6].map(|()| bench.add(Cpus::millis(100), SMALL, Bond::Free));
        bench.run(Span::secs(5));
        ids.iter().for_each(|id| bench.resize(*id, Cpus::millis(2400), SMALL));
        bench.run(Span::secs(60));
        assert!(bench.overload().0 <= Cpus::millis(400), "{:?}", bench.overload());
        bench.run(Span::secs(600));
        assert!(bench.said().is_empty(), "{:?}", bench.said());
    }
}

#[test]
fn one_that_has_grown_makes_room_for_another_that_is_to_be_apart() {
    for mut bench in both() {
        let grown = [11_000, 1000].map(|cpu| bench.add(Cpus::millis(cpu), SMALL, Bond::Apart(0)));
        bench.run(Span::secs(30));
        assert_eq!(grown.map(|id| bench.nodes(id).len()), [3, 1]);
        let late = bench.add(Cpus::ONE, SMALL, Bond::Apart(0));
        bench.run(Span::secs(60));
        let nodes = [grown[0], grown[1], late].map(|id| bench.nodes(id));
        assert_eq!(nodes.map(|it| it.len()), [2, 1, 1]);
        assert_eq!((nodes[0] | nodes[1] | nodes[2], bench.changes(late)), (Nodes(15), 1));
    }
}
