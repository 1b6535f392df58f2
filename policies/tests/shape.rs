//! The shape policies against a resource that divides itself by demand when it is overloaded.

use trimtab_policies::SHAPE;
use trimtab_policy::shape::{
    Allowance, Class, Decision, Event, Flow, FlowId, Reason, ResourceId, Shape, Usage,
};
use trimtab_policy::{Decisions, Instance, Span, Table, Time};

struct Tenant {
    flow: Flow,
    demand: f64,
    promise: f64,
    ceiling: f64,
    /// It waits all the time, as one that has a single request out does.
    serial: bool,
    used: f64,
    reason: Reason,
}

struct Bench {
    policy: Box<dyn Instance<Shape>>,
    now: Time,
    capacity: f64,
    tenants: Vec<Tenant>,
}

impl Bench {
    fn new(name: &str, flows: &[(Class, f64)]) -> Self {
        let tenant = |(id, &(class, admitted)): (u64, &(Class, f64))| Tenant {
            flow: Flow { id: FlowId(id), resource: ResourceId(0), class, admitted, allowed: 0.1 },
            demand: 9.0,
            promise: admitted,
            ceiling: admitted,
            serial: false,
            used: 0.0,
            reason: Reason::Promised,
        };
        let policy =
            SHAPE.iter().find(|entry| entry.name == name).unwrap().build(&Table::new(), 0).unwrap();
        let mut bench = Self {
            policy,
            now: Time(0),
            capacity: 1.0,
            tenants: (0..).zip(flows).map(tenant).collect(),
        };
        bench.step(bench.tenants.iter().map(|tenant| Event::Flow(tenant.flow)).collect());
        bench
    }

    fn step(&mut self, events: Vec<Event>) {
        let mut out = Decisions::default();
        self.policy.step(self.now, &events, &mut out);
        for decision in out.items() {
            let Decision::Allow(id, allowance, reason) = *decision else { continue };
            let tenant = &mut self.tenants[id.0 as usize];
            tenant.reason = reason;
            tenant.flow.allowed = match allowance {
                Allowance::Promise => tenant.promise,
                Allowance::Share(share) => share.max(0.002),
            };
        }
    }

    /// The percentage that each used, on average.
    fn run(&mut self, ticks: u32) -> Vec<u32> {
        let mut totals = vec![0.0; self.tenants.len()];
        for _ in 0..ticks {
            self.now = self.now + Span::millis(100);
            let offered = |tenant: &Tenant| tenant.demand.min(tenant.flow.allowed);
            let served = (self.capacity / self.tenants.iter().map(offered).sum::<f64>()).min(1.0);
            let mut events = Vec::new();
            for (tenant, total) in self.tenants.iter_mut().zip(&mut totals) {
                tenant.used = offered(tenant) * served;
                *total += tenant.used;
                let waiting = if served < 1.0 || tenant.serial { 1.0 } else { 0.5 };
                let Tenant { used, promise, ceiling, .. } = *tenant;
                let usage = Usage { flow: tenant.flow.id, used, promise, ceiling, waiting };
                events.extend((used > 0.0).then_some(Event::Usage(usage)));
            }
            events.push(Event::Tick(ResourceId(0), 0.0));
            self.step(events);
        }
        totals.iter().map(|total| (100.0 * total / f64::from(ticks)).round() as u32).collect()
    }

    fn settled(&mut self) -> Vec<u32> {
        self.run(40);
        self.run(10)
    }
}

const GREEDY: (Class, f64) = (Class::Opportunistic, 0.0);

#[test]
fn arcus_lends_what_is_idle_and_takes_it_back_and_static_does_not() {
    let flows = [(Class::Reserved, 0.5), GREEDY, GREEDY];
    let mut bench = Bench::new("arcus", &flows);
    assert_eq!(bench.settled(), [50, 23, 23]);
    bench.tenants[0].demand = 0.1;
    assert_eq!((bench.settled(), bench.tenants[0].reason), (vec![10, 43, 43], Reason::LowDemand));
    (bench.tenants[0].demand, bench.tenants[2].demand) = (0.0, 0.0);
    assert_eq!(bench.settled(), [0, 96, 0]);
    bench.tenants[0].demand = 9.0;
    bench.run(1);
    assert_eq!(bench.run(1), [50, 46, 0]);

    let mut bench = Bench::new("static", &flows);
    bench.tenants[0].demand = 0.0;
    assert_eq!(bench.settled(), [0, 25, 25]);
}

#[test]
fn a_profile_that_is_too_hopeful_costs_the_greedy_flow() {
    let mut bench = Bench::new("arcus", &[(Class::Reserved, 0.5), GREEDY]);
    bench.capacity = 0.7;
    bench.run(50);
    let used = bench.run(600);
    assert!(used[0] >= 49 && used[1] >= 12, "{used:?}");
}

#[test]
fn a_flow_that_holds_itself_back_does_not_silence_the_others() {
    let mut bench = Bench::new("arcus", &[(Class::Reserved, 0.5), GREEDY]);
    (bench.tenants[0].demand, bench.tenants[0].serial) = (0.2, true);
    bench.run(200);
    assert!(bench.run(600)[1] >= 65);
}

#[test]
fn costly_requests_and_bursts_come_only_out_of_what_is_spare() {
    let mut bench = Bench::new("arcus", &[(Class::Reserved, 0.6), (Class::Burst, 0.1), GREEDY]);
    bench.tenants[1].ceiling = 0.2;
    assert_eq!((bench.settled(), bench.tenants[1].reason), (vec![60, 20, 16], Reason::Burst));
    (bench.tenants[1].promise, bench.tenants[1].ceiling) = (0.8, 0.8);
    assert_eq!((bench.settled(), bench.tenants[1].reason), (vec![60, 36, 0], Reason::Oversize));
}

#[test]
fn on_demand_flows_take_turns_at_what_is_not_reserved() {
    let mut bench = Bench::new(
        "arcus",
        &[(Class::Reserved, 0.4), (Class::OnDemand, 0.5), (Class::OnDemand, 0.5)],
    );
    bench.tenants[1].demand = 0.0;
    assert_eq!(bench.settled(), [40, 0, 50]);
    bench.tenants[1].demand = 9.0;
    assert_eq!((bench.settled(), bench.tenants[1].reason), (vec![40, 6, 50], Reason::NoRoom));
    bench.tenants[2].demand = 0.0;
    assert_eq!(bench.settled(), [40, 50, 0]);
}
