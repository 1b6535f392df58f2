//! Predictions from recordings that are written here.

use proptest::prelude::*;
use trimtab_link::frame;
use trimtab_policy::sched::{machine, wire::DEFAULT_BOUNDS};
use trimtab_policy::{Span, Table};
use trimtab_schedulers::CATALOGUE;
use trimtab_tasks::format::{Entry, Event, FORMAT, Host, Kind, Kind::*, Thread};
use trimtab_tasks::{Outcome, Trial, Workload};

const MS: u64 = 1_000_000;
const KINDS: [Kind; 10] = [
    WasRunning,
    WasWaiting,
    Forked,
    Woken,
    WokenByData,
    Preempted,
    Sleeps,
    SleepsToTime,
    Exits,
    TakesRequest,
];

/// Of one CPU, with threads 1 to 3 in the cgroups `a` to `c`.
fn file(events: Vec<Event>, length: u64) -> Vec<u8> {
    let host =
        Host { cpus: vec![[0; 4]], tick: Span::millis(1), scheduler: "x".into(), own: vec![] };
    let (mut bytes, buffer) = (FORMAT.preamble(), &mut Vec::new());
    frame::write(&mut bytes, &host, buffer).unwrap();
    let threads = (1..).zip(["a", "b", "c"]).flat_map(|(id, path)| {
        let thread = Thread { id, process: id, cgroup: id.into(), ..Thread::default() };
        [
            Entry::Cgroup { id: id.into(), path: path.into(), control: None },
            Entry::Thread(0, thread),
        ]
    });
    for entry in threads.chain([Entry::Events(events), Entry::Reached(length)]) {
        frame::write(&mut bytes, &entry, buffer).unwrap();
    }
    bytes
}

fn predict(workload: &Workload, name: &str, params: &str) -> Outcome {
    let entry = CATALOGUE.iter().find(|entry| entry.name == name).unwrap();
    let mut policy = entry.build(&params.parse::<Table>().unwrap(), 0).unwrap();
    let policy: machine::Decide = Box::new(move |now, events, out| {
        policy.step(now, events, out);
        Ok(())
    });
    workload.predict(machine::command().unwrap(), Trial { policy, bounds: DEFAULT_BOUNDS }).unwrap()
}

/// Every 10 ms the network wakes 1, which waits for 4 ms behind the hog 3, works for 1 ms and then has
/// 2 work for another.
fn pipeline() -> Vec<u8> {
    let round = |at: u64| {
        [
            Event(at, 1, WokenByData, 0),
            Event(at + 4 * MS, 3, Preempted, 1),
            Event(at + 5 * MS, 2, Woken, 1),
            Event(at + 5 * MS, 1, Sleeps, 2),
            Event(at + 6 * MS, 2, Sleeps, 3),
        ]
    };
    let rounds = (0..100).flat_map(|turn| round((10 * turn + 1) * MS));
    file([Event(0, 3, WasRunning, 0)].into_iter().chain(rounds).collect(), 1000 * MS)
}

#[test]
fn work_follows_its_waker_and_a_hog_takes_what_is_left() {
    let workload = Workload::read(&mut &pipeline()[..]).unwrap();
    let recorded = workload.as_recorded();
    assert!((4 * MS..=5 * MS).contains(&recorded.cgroups[0].wait_p99_ns.unwrap()));

    let first = predict(&workload, "slo", "latency = 'a,b'");
    let shares: Vec<f64> = first.cgroups.iter().map(|it| (it.cpu_share * 100.0).round()).collect();
    assert_eq!(shares, [10.0, 10.0, 80.0]);
    assert!(first.cgroups[0].wait_p99_ns < Some(MS / 10));
    // What 1 never gets to do, it never asks of 2.
    let last = predict(&workload, "slo", "latency = 'b,c'");
    assert!(last.cgroups[1].waits < 3 && last.cgroups[2].cpu_share > 0.99, "{last:?}");
    assert!(last.cgroups[0].wait_p99_ns > Some(200 * MS));
}

#[test]
fn a_file_that_is_cut_short_gives_what_it_has_and_says_so() {
    let bytes = pipeline();
    let workload = Workload::read(&mut &bytes[..bytes.len() - 3]).unwrap();
    assert_eq!((workload.damage.as_deref(), workload.events), (Some("it is cut short"), 501));
    let refusal = |bytes: &[u8]| Workload::read(&mut &bytes[..]).err().unwrap().to_string();
    assert_eq!(refusal(b"[sched]"), "it is not a recording of tasks");
    assert_eq!(refusal(&file(vec![], 0)), "it has no events");
    assert!(refusal(&file(vec![], u64::MAX)).contains("past the limit"));
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(ProptestConfig::default().cases / 4))]

    #[test]
    fn events_in_any_order_give_a_prediction_that_fits_the_machine(
        events in prop::collection::vec((0..50 * MS, 0..5u32, 0..KINDS.len(), 0..5u32), 0..60),
        policy in prop::sample::select(&["fair", "fifo", "shinjuku", "colocate", "tableau"][..]),
    ) {
        let events = events.into_iter().map(|(at, pid, kind, other)| Event(at, pid, KINDS[kind], other));
        let workload = Workload::read(&mut &file(events.collect(), 50 * MS)[..]).unwrap();
        let total: f64 = predict(&workload, policy, "").cgroups.iter().map(|it| it.cpu_share).sum();
        prop_assert!(total <= 1.0 + 1e-9, "{}", total);
    }
}
