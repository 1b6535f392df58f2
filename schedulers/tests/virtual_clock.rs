//! Each policy on the virtual clock.

use trimtab_policy::Span;
use trimtab_policy::sched::{Bench, Job};
use trimtab_schedulers::{colocate, fair, fifo, shinjuku, slo, tableau};

const FOR_EVER: Span = Span::secs(1000);

fn ms(count: u64) -> Span {
    Span::millis(count)
}

fn us(count: u64) -> Span {
    Span::micros(count)
}

#[test]
fn fair_shares_by_weight_and_lets_a_sleeper_in_at_once() {
    // Released programs may name every field, so this struct can gain none.
    let params = fair::Params { slice: Span::millis(3), preempt: true };
    let mut bench = Bench::new::<fair::Fair>(params, 1, 1);
    let [heavy, light] = [300, 100].map(|weight| bench.add(Job::new(FOR_EVER).weight(weight)));
    let sleeper = bench.add(Job::new(us(100)).after(us(50_500)));
    bench.run(ms(400));
    assert!((ms(294)..=ms(306)).contains(&bench.received(heavy)), "{}", bench.received(heavy));
    assert!(bench.received(light) >= ms(93));
    assert_eq!(bench.latency(sleeper), Some(us(100)));
}

#[test]
fn fifo_runs_tasks_in_order_and_staging_closes_the_gaps_between_them() {
    let last_latency = |prestage| {
        let mut bench =
            Bench::new::<fifo::Fifo>(fifo::Params { prestage, ..Default::default() }, 1, 1);
        let jobs: Vec<_> = (0..20).map(|_| bench.add(Job::new(us(100)))).collect();
        bench.run(ms(5));
        let latencies: Vec<Span> = jobs.iter().map(|job| bench.latency(*job).unwrap()).collect();
        assert!(latencies.is_sorted());
        latencies[19]
    };
    assert_eq!(last_latency(4), ms(2));
    assert!(last_latency(0) > ms(2));
}

#[test]
fn fifo_heeds_affinity_and_takes_a_staged_task_back_for_an_idle_cpu() {
    let mut bench = Bench::new::<fifo::Fifo>(Default::default(), 2, 1);
    let long = bench.add(Job::new(ms(3)).on("0".parse().unwrap()));
    bench.add(Job::new(us(500)).on("1".parse().unwrap()));
    let staged = bench.add(Job::new(us(100)).after(us(100)));
    bench.run(us(200));
    assert_eq!(bench.running()[0], Some(long));
    bench.run(ms(1));
    assert!(bench.latency(staged).unwrap() < us(600));
}

#[test]
fn shinjuku_keeps_short_requests_from_waiting_and_long_ones_finish() {
    let mut bench = Bench::new::<shinjuku::Shinjuku>(Default::default(), 1, 1);
    let long = [0, 3].map(|start| bench.add(Job::new(ms(10)).after(ms(start))));
    let short: Vec<_> =
        (0..100).map(|n| bench.add(Job::new(us(10)).after(us(5 + n * 200)))).collect();
    bench.run(ms(22));
    assert!(short.iter().all(|job| bench.longest_wait(*job) <= us(30)));
    assert!(long.iter().all(|job| bench.latency(*job).is_some()));
}

#[test]
fn slo_orders_by_cgroup_and_by_the_hints_that_a_cgroup_may_give() {
    let patterns = |text: &str| text.parse().unwrap();
    let params = slo::Params {
        latency: patterns("web"),
        batch: patterns("jobs"),
        may_claim_latency: patterns("api"),
        ..Default::default()
    };
    let mut bench = Bench::new::<slo::Slo>(params, 1, 1);
    let mut add = |job: fn(Job) -> Job| bench.add(job(Job::new(ms(1))));
    let last = [add(|job| job.cgroup("jobs/a")), add(|job| job.cgroup("web").hint(2))];
    let middle = [add(|job| job), add(|job| job.cgroup("other").hint(0))];
    let first = [add(|job| job.cgroup("web")), add(|job| job.cgroup("api").hint(0))];
    bench.run(ms(6));
    for (jobs, by) in [(first, 2), (middle, 4), (last, 6)] {
        assert!(
            jobs.iter().all(|job| (ms(by - 1)..=ms(by)).contains(&bench.latency(*job).unwrap())),
            "by {by} ms"
        );
    }
}

#[test]
fn colocate_clears_cpus_while_services_queue_and_lends_them_again() {
    let mut bench = Bench::new::<colocate::Colocate>(
        colocate::Params { batch: "batch".parse().unwrap(), ..Default::default() },
        4,
        1,
    );
    let lent = |bench: &Bench| bench.plan().classes[1].cpus.unwrap().len();
    let batch = [(); 4].map(|()| bench.add(Job::new(FOR_EVER).cgroup("batch")));
    // Bursts that keep two CPUs busy on average, and queue on four.
    for burst in 0..20 {
        (0..40).for_each(|_| _ = bench.add(Job::new(us(50)).after(ms(10 + burst))));
    }
    bench.run(ms(10));
    assert_eq!(lent(&bench), 4);
    bench.run(ms(19));
    assert_eq!(lent(&bench), 2);
    bench.run(ms(21));
    assert_eq!(lent(&bench), 4);
    assert!(bench.running().iter().all(|job| batch.contains(&job.unwrap())));
}

#[test]
fn tableau_shares_cores_by_tenant_with_a_bounded_wait_and_never_mixes_them() {
    let params = tableau::Params::default();
    let bound = params.max_wait + params.quantum;
    let mut bench = Bench::new::<tableau::Tableau>(params, 2, 2);
    let tenants = [("a", 6), ("b", 2), ("c", 2)].map(|(name, vcpus)| -> Vec<_> {
        (0..vcpus)
            .map(|_| bench.add(Job::new(FOR_EVER).cgroup(&format!("machine.slice/{name}"))))
            .collect()
    });
    let tenant = |job| tenants.iter().position(|jobs| jobs.contains(&job));
    for _ in 0..6000 {
        bench.run(us(50));
        for core in bench.running().chunks(2) {
            assert!(core[0].zip(core[1]).is_none_or(|(one, other)| tenant(one) == tenant(other)));
        }
    }
    for jobs in &tenants {
        let received = jobs.iter().fold(Span::ZERO, |sum, job| sum + bench.received(*job));
        assert!((ms(370)..=ms(430)).contains(&received), "{received}");
    }
    assert!(tenants[1..].iter().flatten().all(|job| bench.longest_wait(*job) <= bound));
}
