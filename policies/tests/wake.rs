//! The wake policies on a virtual clock.

use trimtab_policies::WAKE;
use trimtab_policy::wake::{Activity, Decision, Event, Irq, QueueId, Refusal, Source, Wake};
use trimtab_policy::{CpuId, Decisions, Instance, Span, Time};

struct Bench(Box<dyn Instance<Wake>>, Time);

impl Bench {
    fn new(name: &str, params: &str) -> Self {
        let entry = WAKE.iter().find(|entry| entry.name == name).unwrap();
        Self(entry.build(&params.parse().unwrap(), 0).unwrap(), Time(0))
    }

    fn ticks(&mut self, count: usize, events: &[Event]) -> Vec<Decision> {
        let mut out = Decisions::default();
        for _ in 0..count {
            self.1 = self.1 + Span::millis(100);
            self.0.step(self.1, events, &mut out);
        }
        out.items().to_vec()
    }
}

fn thread_on(cpu: u32, same_cpu: u64) -> Event {
    Event::Activity(Activity {
        queue: QueueId(cpu.into()),
        source: Source::User,
        wakeups: 100,
        same_cpu,
        latency: Span::micros(9),
        thread_cpu: Some(CpuId(cpu)),
        irq: Some(Irq(40)),
    })
}

#[test]
fn an_interrupt_follows_only_threads_that_agree_and_stay() {
    for name in ["boost", "poll"] {
        let mut bench = Bench::new(name, "");
        for cpu in [1, 2, 1, 2] {
            assert_eq!(bench.ticks(4, &[thread_on(cpu, 0)]), []);
        }
        assert_eq!(bench.ticks(20, &[thread_on(0, 100), thread_on(1, 0)]), []);
        assert_eq!(bench.ticks(6, &[thread_on(1, 0)]), [Decision::Steer(Irq(40), CpuId(1))]);
        bench.ticks(1, &[Event::Refused(Irq(40), Refusal::Fixed)]);
        assert_eq!(bench.ticks(500, &[thread_on(1, 0)]), []);
    }
    assert_eq!(Bench::new("boost", "steer = false").ticks(20, &[thread_on(1, 0)]), []);
}

#[test]
fn plans_are_valid_and_poll_keeps_to_online_cpus() {
    let plan = |name, params| match &Bench::new(name, params)
        .ticks(1, &[Event::Cpus("0-3".parse().unwrap())])[..]
    {
        [Decision::Plan(plan)] if plan.is_valid() => plan.clone(),
        other => panic!("{other:?}"),
    };
    assert_eq!(plan("boost", "budget = 90\nperiod = '200ms'").budget, Span::millis(180));
    assert!(plan("boost", "").poll.is_empty());
    assert_eq!(plan("poll", "cpus = '2-9'").poll.to_string(), "2-3");
}
