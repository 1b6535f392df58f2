//! The limits policies on their bench.

use trimtab_policies::escra::Escra;
use trimtab_policies::headroom::Headroom;
use trimtab_policy::limits::{Bench, Limits, Load, MemberId, Share};
use trimtab_policy::{Bytes, Cpus, Policy, Span};

const PERIOD: Span = Span::millis(100);

/// A budget of 2 CPUs and 1,000 MiB. Each member has 0.5 CPU, this much pinned, and 10 MiB more.
fn app<P: Policy<Subsystem = Limits>, const N: usize>(pinned: [u64; N]) -> (Bench, [MemberId; N]) {
    let mut bench = Bench::new::<P>(Default::default(), Cpus::millis(2000), Bytes::mib(1000));
    let ids = pinned.map(|mib| {
        bench.add_with(
            Load { pinned: Bytes::mib(mib), ..Load::default() },
            Share { floor: Cpus::millis(10), ceiling: Cpus(u64::MAX), limit: Cpus::millis(500) },
            Share { floor: Bytes(0), ceiling: Bytes(u64::MAX), limit: Bytes::mib(mib + 10) },
        )
    });
    bench.run(Span::ZERO);
    (bench, ids)
}

/// A member's limit, in thousandths of a CPU, after it has wanted so many for a while.
fn compute(bench: &mut Bench, id: MemberId, millis: u64, span: Span) -> u64 {
    bench.load(id).cpu = Cpus::millis(millis);
    bench.run(span);
    (bench.outcome(id).cpu_limit.0 + 500) / 1000
}

fn mib<const N: usize>(bench: &Bench, ids: [MemberId; N]) -> [u64; N] {
    ids.map(|id| bench.outcome(id).memory_limit.0 >> 20)
}

#[test]
fn escra_follows_the_papers_formulas() {
    let (mut bench, ids @ [id, other]) = app::<Escra, _>([100, 700]);
    bench.load(other).cpu = Cpus::millis(450);
    assert_eq!(compute(&mut bench, id, 450, PERIOD), 500, "under gamma unused");
    assert_eq!(compute(&mut bench, id, 250, PERIOD), 500 - (50 + 250) / 2 * 8 / 10);
    assert_eq!(compute(&mut bench, id, 500, PERIOD), 1500, "all that was unallocated");

    bench.load(id).files = Bytes::mib(20);
    bench.run(PERIOD);
    assert_eq!(mib(&bench, ids), [142, 710]);
    bench.load(other).pinned = Bytes::mib(300);
    bench.run(Span::secs(5));
    assert_eq!(mib(&bench, ids), [142, 350]);
}

#[test]
fn headroom_sits_above_steady_use_and_answers_within_the_period() {
    let (mut bench, [id]) = app::<Headroom, _>([100]);
    let settled = compute(&mut bench, id, 200, PERIOD * 6);
    assert!((201..=230).contains(&settled), "{settled}");
    for used in [195, 200, 190, 200] {
        assert_eq!(compute(&mut bench, id, used, PERIOD), settled, "noise costs no write");
    }
    assert!(compute(&mut bench, id, 500, Span::millis(50)) > 500);
    assert!(compute(&mut bench, id, 0, Span::secs(1)) <= 20);
}

#[test]
fn headroom_grants_ahead_of_growth_and_takes_it_back() {
    let (mut bench, ids) = app::<Headroom, _>([10, 10]);
    assert_eq!(mib(&bench, ids), [34, 34]);
    // The growth ends just as the host takes a sample, so that the policy has heard of it all.
    bench.run(Span::millis(20));
    bench.load(ids[0]).pinned = Bytes::mib(40);
    bench.run(Span::millis(30));
    assert!(mib(&bench, ids)[0] > 40 + 24 + 3 * 30, "{:?}", mib(&bench, ids));
    bench.run(Span::secs(3));
    assert!(mib(&bench, ids)[0] <= 40 + 24 + 8);
}

#[test]
fn a_stream_gets_only_what_is_free_and_is_the_first_to_give_way() {
    let (mut bench, ids @ [reader, backup, grower]) = app::<Headroom, _>([10, 10, 10]);
    bench.load(reader).files = Bytes::mib(500);
    bench.run(Span::secs(2));
    let limits = mib(&bench, ids);
    assert!(limits[0] >= 510, "refaults earn cache: {limits:?}");
    bench.load(backup).stream = true;
    bench.run(Span::secs(1));
    let limits = mib(&bench, ids);
    assert!(limits[0] >= 510 && limits[1] < 200, "{limits:?}");
    bench.load(grower).pinned = Bytes::mib(440);
    bench.run(Span::millis(500));
    let limits = mib(&bench, ids);
    assert!(limits[0] >= 510 && limits[1] < 30 && limits[2] >= 455, "{limits:?}");
    assert!(limits.iter().sum::<u64>() <= 1000);
}

#[test]
fn a_burst_is_throttled_for_most_of_a_period_under_escra_and_hardly_under_headroom() {
    let apps = [app::<Headroom, _>([100]), app::<Escra, _>([100])];
    let [headroom, escra] = apps.map(|(mut bench, [id])| {
        compute(&mut bench, id, 100, Span::secs(5));
        compute(&mut bench, id, 1000, Span::secs(1));
        bench.outcome(id).throttled
    });
    assert!(headroom < Span::millis(10) && escra > Span::millis(80), "{headroom} {escra}");
}

#[test]
fn a_member_that_changes_its_app_keeps_nothing_of_the_old_ones_budget() {
    use trimtab_policy::limits::{AppId, Decision, Event, Member, Usage};
    use trimtab_policy::{Decisions, Time};

    let joins = |id, app| {
        let memory = Share { floor: Bytes(0), ceiling: Bytes::mib(100), limit: Bytes::mib(50) };
        let (id, app) = (MemberId(id), AppId(app));
        Event::Member(Member { id, app, period: PERIOD, cpu: None, memory: Some(memory) })
    };
    let holds = |id| {
        let (total, pinned) = (Bytes::mib(48), Bytes::mib(48));
        Event::Memory(MemberId(id), Usage { total, pinned, ..Usage::default() })
    };
    let budget = |app| Event::Budget(AppId(app), Cpus::ONE, Bytes::mib(100));
    let (mut policy, mut out) = (Headroom::new(Default::default(), 0), Decisions::default());
    for event in [budget(0), budget(1), joins(1, 0), holds(1), joins(1, 1), joins(2, 0), holds(2)] {
        policy.event(Time(0), &event, &mut out);
    }
    policy.decide(Time(0), &mut out);
    let is_raise =
        |it: &_| matches!(it, Decision::Memory(MemberId(2), limit, _) if *limit > Bytes::mib(55));
    assert!(out.items().iter().any(is_raise), "{:?}", out.items());
}
