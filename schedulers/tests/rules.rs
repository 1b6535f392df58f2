//! Classes by rule, on the virtual clock.

use proptest::prelude::*;
use trimtab_policy::sched::Step::*;
use trimtab_policy::sched::{Bench, Cpu, Job, JobId, Name};
use trimtab_policy::{Params as _, Span};
use trimtab_schedulers::rules::{Params, Rules};

const FOR_EVER: Span = Span::secs(1000);

fn ms(count: u64) -> Span {
    Span::millis(count)
}

fn us(count: u64) -> Span {
    Span::micros(count)
}

/// Each class is the inside of an inline table, but for its name.
fn params(classes: &[&str]) -> Result<Params, String> {
    let each =
        classes.iter().enumerate().map(|(index, keys)| format!("{{ name = 'c{index}', {keys} }}"));
    let table = format!("class = [{}]", each.collect::<Vec<_>>().join(","));
    Params::from_table(&table.parse().unwrap()).map_err(|error| error.cause)
}

fn bench(classes: &[&str], cores: u32, threads: u32) -> Bench {
    Bench::new::<Rules>(params(classes).unwrap(), cores, threads)
}

fn spinners(bench: &mut Bench, name: &str, count: usize) -> Vec<JobId> {
    (0..count).map(|_| bench.add(Job::new(FOR_EVER).named(name).cgroup(name))).collect()
}

/// Each group's percentage of the CPUs' time in the next two seconds.
fn shares<const N: usize>(bench: &mut Bench, groups: [&[JobId]; N]) -> [f64; N] {
    let had = |bench: &Bench| {
        groups.map(|jobs| jobs.iter().map(|job| bench.received(*job).0).sum::<u64>())
    };
    let before = had(bench);
    bench.run(ms(2000));
    let (after, cpus) = (had(bench), bench.running().len() as f64);
    std::array::from_fn(|index| (after[index] - before[index]) as f64 / 2e7 / cpus)
}

#[track_caller]
fn assert_shares<const N: usize>(had: [f64; N], expected: [f64; N]) {
    assert!(
        had.iter().zip(expected).all(|(had, expected)| (had - expected).abs() <= 3.0),
        "{had:.1?}"
    );
}

#[test]
fn classes_that_cannot_mean_what_they_say_are_refused() {
    for (classes, cause) in [
        (&["threads = []"][..], "`threads` is empty"),
        (&["slice = '1ms'", "users = 0"], "put that one last"),
        (&["deadline = '1ms'"], "no effect without order"),
        (&["order = 'fiffo'"], "did you mean `fifo`?"),
        (&["max_share = 80"], "a percentage"),
        (&["users = 0, min_share = '60%'", "min_share = '50%'"], "more than 100%"),
        (&["users = 0"; 8], "at most 7 classes"),
    ] {
        let error = params(classes).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
    assert!(params(&[&["users = 0"; 7][..], &["order = 'Least Service'"]].concat()).is_ok());
}

#[test]
fn all_that_a_class_gives_must_match_and_the_first_match_wins() {
    let classes = [
        "threads = 'worker-*', processes = 'db', users = 'pg'",
        "cgroups = 'a'",
        "cgroups = 'a/b'",
    ];
    let mut bench = bench(&classes, 1, 1);
    let job = |name, process, user| Job::new(ms(1)).named(name).process(process).user(user);
    let mut add = |job: Job| bench.add(job);
    let last =
        [job("main", "db", "pg"), job("worker-1", "web", "pg"), job("worker-1", "db", "root")]
            .map(&mut add);
    let [second, first] =
        [Job::new(ms(1)).cgroup("a/b/c"), job("worker-1", "db", "pg").cgroup("a")].map(add);
    bench.run(ms(6));
    assert_eq!([first, second].map(|job| bench.latency(job)), [Some(ms(1)), Some(ms(2))]);
    assert!(last.iter().all(|job| bench.latency(*job) > Some(ms(2))));
}

#[test]
fn a_thread_leaves_its_class_within_ten_milliseconds_of_a_change() {
    for change in [Rename("other"), Move("elsewhere")] {
        let mut bench = bench(&["threads = 'worker', cgroups = 'web'", "threads = 'hog'"], 1, 1);
        spinners(&mut bench, "hog", 1);
        let job =
            bench.add(Job::of([Run(ms(20)), change, Run(FOR_EVER)]).named("worker").cgroup("web"));
        bench.run(ms(200));
        assert!((ms(20)..ms(30)).contains(&bench.received(job)), "{}", bench.received(job));
    }
}

#[test]
fn shares_hold_on_any_machine_and_whatever_the_number_of_threads() {
    let classes =
        ["threads = 'a', max_share = '50%'", "threads = 'b'", "threads = 'c', min_share = '12.5%'"];
    for (cores, to_a_cache) in [(1, 1), (4, 4), (4, 2), (32, 8)] {
        for threads in [1, 4] {
            let mut cpus = Cpu::uniform(cores, 1);
            cpus.iter_mut().for_each(|cpu| cpu.domain = cpu.id.0 / to_a_cache);
            let mut bench = Bench::on::<Rules>(params(&classes).unwrap(), cpus);
            let [a, b, c] =
                ["a", "b", "c"].map(|name| spinners(&mut bench, name, threads * cores as usize));
            assert_shares(shares(&mut bench, [&a, &b, &c]), [50.0, 37.5, 12.5]);
        }
    }
}

#[test]
fn a_class_past_its_share_takes_only_what_nobody_else_wants() {
    let mut bench = bench(&["threads = 'a', max_share = '20%'"], 4, 1);
    let capped = spinners(&mut bench, "a", 4);
    assert_shares(shares(&mut bench, [&capped]), [100.0]);
    let one = spinners(&mut bench, "b", 1);
    assert_shares(shares(&mut bench, [&capped, &one]), [75.0, 25.0]);
}

#[test]
fn a_class_that_sleeps_often_still_gets_its_least_share() {
    let mut bench = bench(&["threads = 'a'", "min_share = '30%'"], 1, 1);
    let first = spinners(&mut bench, "a", 1);
    let napper = bench.add(Job::of([Run(us(100)), Sleep(us(100))]).forever());
    assert_shares(shares(&mut bench, [&first, &[napper]]), [70.0, 30.0]);
}

#[test]
fn weights_and_quotas_outrank_shares() {
    let mut bench = bench(&["threads = 'a', min_share = '80%'"], 2, 1);
    let [a, b] = ["a", "b"].map(|name| spinners(&mut bench, name, 2));
    // The kernel's own threads are in the root, and want a little now and then.
    bench.add(Job::of([Run(us(20)), Sleep(ms(7))]).forever());
    for (weight, expected) in [(300, 25.0), (1, 99.0)] {
        bench.set_weight("b", weight);
        bench.run(ms(500));
        assert_shares(shares(&mut bench, [&a, &b]), [expected, 100.0 - expected]);
    }
    bench.set_quota("a", ms(20), ms(100));
    assert_shares(shares(&mut bench, [&a, &b]), [10.0, 90.0]);
}

#[test]
fn whole_cores_are_never_shared_even_while_weights_or_shares_divide_them() {
    for (later, weight, expected) in
        [("", None, 0.0), ("min_share = '20%'", None, 20.0), ("", Some(100), 33.3)]
    {
        let later = format!("slice = '3ms'{}{later}", if later.is_empty() { "" } else { ", " });
        let mut bench = bench(&["threads = 'a', whole_cores = true", &later], 2, 2);
        let (service, batch) = (spinners(&mut bench, "a", 2), spinners(&mut bench, "b", 4));
        weight.into_iter().for_each(|weight| bench.set_weight("b", weight));
        let mut mixed = 0;
        for _ in 0..2000 {
            bench.run(us(170));
            let classes = |core: &[Option<JobId>]| {
                Some(service.contains(&core[0]?) != service.contains(&core[1]?))
            };
            mixed += bench.running().chunks(2).filter(|core| classes(core) == Some(true)).count();
        }
        // A task that has waited for max_wait has its turn all the same.
        assert!(mixed <= 8, "{later}: {mixed}");
        // Batch work gets more if the service's threads come to share a core.
        let had = shares(&mut bench, [&batch, &service]);
        assert!(had[0] >= expected - 3.0 && had[1] >= 30.0, "{later} {weight:?}: {had:?}");
    }
}

#[test]
fn a_request_has_its_ports_class_and_its_own_deadline() {
    let mut bench =
        bench(&["ports = 80, order = 'deadline', slice = '100us'", "threads = 'hog'"], 1, 1);
    let request = |port, due| Job::of([Request(port), Due(ms(due)), Sleep(ms(1)), Run(ms(1))]);
    let [late, soon, other] =
        [(80, 9), (80, 2), (81, 1)].map(|(port, due)| bench.add(request(port, due)));
    bench.add(Job::new(FOR_EVER).named("hog").after(us(500)));
    bench.run(ms(20));
    assert!(bench.latency(soon).unwrap() <= us(2100));
    assert_eq!([late, other].map(|job| bench.latency(job)), [Some(ms(3)), None]);
}

#[test]
fn a_loan_follows_a_chain_of_locks_and_ends_with_the_wait() {
    let mut bench = bench(&["threads = 'urgent'", "threads = 'hog'"], 1, 1);
    let thread = |steps: Vec<_>| Job::of(steps).process("db");
    let inner =
        bench.add(thread(vec![Lock(1), Sleep(ms(2)), Run(ms(3)), Unlock(1), Run(FOR_EVER)]));
    bench.add(
        thread(vec![Lock(0), Lock(1), Run(ms(1)), Unlock(1), Unlock(0), Run(FOR_EVER)])
            .after(us(100)),
    );
    bench.add(Job::new(FOR_EVER).named("hog").after(ms(1)));
    let urgent = bench.add(thread(vec![Lock(0), Unlock(0)]).named("urgent").after(ms(10)));
    bench.run(ms(100));
    assert_eq!((bench.latency(urgent), bench.received(inner)), (Some(ms(4)), ms(3)));
}

#[test]
fn a_task_that_is_pinned_outside_its_class_is_rescued_and_keeps_off_a_whole_core() {
    let pinned = |name, cpus: &str| Job::new(FOR_EVER).named(name).on(cpus.parse().unwrap());
    let mut starved = bench(&["threads = 'a'", "cpus = '0'"], 2, 1);
    let [_, misfit] = ["a", "b"].map(|name| starved.add(pinned(name, "1")));
    starved.run(ms(2000));
    assert!(starved.received(misfit) >= ms(1) && starved.longest_wait(misfit) < ms(400));

    let mut shared = bench(&["threads = 'a', whole_cores = true", "cpus = '0-1'"], 2, 2);
    let [_, misfit] = [pinned("a", "2").after(ms(10)), pinned("b", "3")].map(|job| shared.add(job));
    shared.run(ms(200));
    assert!((ms(10)..ms(11)).contains(&shared.received(misfit)), "{}", shared.received(misfit));
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(ProptestConfig::default().cases / 4))]

    #[test]
    fn bpf_and_the_host_agree_on_what_a_pattern_matches(
        pattern in "[abя*?]{1,7}",
        names in prop::collection::vec("[abя]{1,7}", 12),
    ) {
        let mut bench = bench(&[&format!("threads = '{pattern}'"), "users = 7"], 1, 1);
        bench.add(Job::new(FOR_EVER).named("").user("7").after(us(1)));
        let jobs = names.iter().map(|name| bench.add(Job::new(us(10)).named(name).after(ms(1))));
        let jobs: Vec<JobId> = jobs.collect();
        bench.run(ms(20));
        for (name, job) in names.iter().zip(jobs) {
            prop_assert_eq!(bench.latency(job).is_some(), pattern.parse::<Name>().unwrap().matches(name), "{}", name);
        }
    }
}
