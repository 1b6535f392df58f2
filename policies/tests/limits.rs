//! The limits policies against a host that grants whatever they ask.

use trimtab_policies::LIMITS;
use trimtab_policy::limits::{AppId, Decision, Event, Limits, Member, MemberId, Share, Usage};
use trimtab_policy::{Bytes, Cpus, Decisions, Instance, Span, Table, Time};

const PERIOD: Span = Span::millis(100);

struct Bench {
    policy: Box<dyn Instance<Limits>>,
    now: Time,
    cpu: Vec<u64>,
    mib: Vec<u64>,
}

fn memory(member: u64, pinned: u64, cache: u64) -> (MemberId, Usage) {
    let usage =
        Usage { total: Bytes::mib(pinned + cache), pinned: Bytes::mib(pinned), ..Usage::default() };
    (MemberId(member), usage)
}

impl Bench {
    /// A budget of 2 CPUs and 1,000 MiB. Each member has 0.5 CPU, and this pinned memory and cache.
    fn new(name: &str, members: &[(u64, u64)]) -> Self {
        let entry = LIMITS.iter().find(|entry| entry.name == name).unwrap();
        let mib: Vec<u64> = members.iter().map(|(pinned, cache)| pinned + cache + 10).collect();
        let mut events = vec![Event::Budget(AppId(0), Cpus::millis(2000), Bytes::mib(1000))];
        for (id, (pinned, cache)) in (0..).zip(members) {
            events.push(Event::Member(Member {
                id: MemberId(id),
                app: AppId(0),
                period: PERIOD,
                cpu: Some(Share {
                    floor: Cpus::millis(10),
                    ceiling: Cpus(u64::MAX),
                    limit: Cpus::millis(500),
                }),
                memory: Some(Share {
                    floor: Bytes(0),
                    ceiling: Bytes(u64::MAX),
                    limit: Bytes::mib(mib[id as usize]),
                }),
            }));
            events.push(Event::Memory(MemberId(id), memory(id, *pinned, *cache).1));
        }
        let policy = entry.build(&Table::new(), 0).unwrap();
        let mut bench = Self { policy, now: Time(0), cpu: vec![500; members.len()], mib };
        bench.step(Span::ZERO, &events);
        bench
    }

    fn step(&mut self, after: Span, events: &[Event]) {
        self.now = self.now + after;
        let mut out = Decisions::default();
        self.policy.step(self.now, events, &mut out);
        let grant = |decision: &Decision| match *decision {
            Decision::Cpu(id, limit, _) => {
                self.cpu[id.0 as usize] = (limit.0 + 500) / 1000;
                Event::CpuLimit(id, limit)
            }
            Decision::Memory(id, limit, _) => {
                self.mib[id.0 as usize] = limit.0 >> 20;
                Event::MemoryLimit(id, limit)
            }
            _ => unreachable!(),
        };
        let granted: Vec<Event> = out.items().iter().map(grant).collect();
        if !granted.is_empty() {
            self.step(Span::ZERO, &granted);
        }
    }

    fn period(&mut self, millis: u64, throttled: bool) {
        self.step(
            PERIOD,
            &[Event::Period { member: MemberId(0), used: Cpus::millis(millis), throttled }],
        );
    }

    fn memory(&mut self, (member, usage): (MemberId, Usage)) {
        self.step(Span::millis(10), &[Event::Memory(member, usage)]);
    }

    fn rest(&mut self, seconds: u64) {
        (0..seconds * 10).for_each(|_| self.step(PERIOD, &[]));
    }
}

#[test]
fn escra_follows_the_papers_formulas() {
    let mut bench = Bench::new("escra", &[(100, 0), (700, 0)]);
    bench.period(450, false);
    assert_eq!(bench.cpu[0], 500, "under gamma unused");
    bench.period(250, false);
    assert_eq!(bench.cpu[0], 500 - (50 + 250) / 2 * 8 / 10);
    bench.period(380, true);
    assert_eq!(bench.cpu[0], 1500, "all that was unallocated");

    let (member, usage) = memory(0, 110, 0);
    bench.memory((member, Usage { breached: true, ..usage }));
    assert_eq!(bench.mib, [142, 710]);
    bench.memory(memory(1, 300, 0));
    bench.rest(5);
    assert_eq!(bench.mib, [142, 350]);
}

#[test]
fn headroom_sits_above_steady_use_and_answers_within_the_period() {
    let mut bench = Bench::new("headroom", &[(100, 0)]);
    (0..6).for_each(|_| bench.period(200, false));
    let settled = bench.cpu[0];
    assert!((201..=230).contains(&settled), "{settled}");
    for used in [195, 200, 190, 200] {
        bench.period(used, false);
        assert_eq!(bench.cpu[0], settled, "noise costs no write");
    }
    bench.step(Span::millis(40), &[Event::Exhausted(MemberId(0), Cpus::millis(500))]);
    assert!(bench.cpu[0] > 500);
    bench.rest(1);
    assert!(bench.cpu[0] <= 20);
}

#[test]
fn headroom_grants_ahead_of_growth_and_takes_it_back() {
    let mut bench = Bench::new("headroom", &[(10, 0), (10, 0)]);
    assert_eq!(bench.mib, [74, 74]);
    bench.memory(memory(0, 40, 0));
    assert!(bench.mib[0] > 200);
    bench.rest(3);
    assert!(bench.mib[0] <= 40 + 64 + 8);
}

#[test]
fn a_stream_gets_only_what_is_free_and_is_the_first_to_give_way() {
    let mut bench = Bench::new("headroom", &[(10, 0), (10, 0), (10, 0)]);
    let fill = |bench: &mut Bench, member: u64, refaulted: u64| {
        for _ in 0..30 {
            let (id, usage) = memory(member, 10, (bench.mib[member as usize] - 10).min(500));
            bench.memory((id, Usage { refaulted: Bytes::mib(refaulted), breached: true, ..usage }));
        }
    };
    fill(&mut bench, 0, 20);
    assert!(bench.mib[0] >= 510, "refaults earn cache: {:?}", bench.mib);
    fill(&mut bench, 1, 0);
    assert!(bench.mib[0] >= 510 && bench.mib[1] < 200, "{:?}", bench.mib);
    bench.memory(memory(2, 400, 0));
    assert!(bench.mib[0] >= 510 && bench.mib[1] < 30 && bench.mib[2] >= 430, "{:?}", bench.mib);
    assert!(bench.mib.iter().sum::<u64>() <= 1000);
}
