//! A host and agents in one process, over a file.

mod hostile;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use proptest::prelude::*;
use trimtab_engine::recording::Header;
use trimtab_engine::remote::Offloaded;
use trimtab_engine::{Driver, Engines, Fault, Local};
use trimtab_link::Step;
use trimtab_link::window::{Bus, Desk, Farewell, Mapped, Model, Relay, Reply, attend};
use trimtab_policy::{Decisions, Entry, Policy, Subsystem, Table, Time};

struct Sums;

impl Subsystem for Sums {
    const NAME: &str = "sums";
    type Event = u64;
    type Decision = u64;
}

/// Answers each event with the total so far. At 0 it panics, and at 1 it hangs.
struct Total(u64);

impl Policy for Total {
    type Subsystem = Sums;
    type Params = ();
    const NAME: &str = "total";
    const PURPOSE: &str = "";

    fn new((): (), _: u64) -> Self {
        Self(0)
    }

    fn event(&mut self, _: Time, event: &u64, out: &mut Decisions<Sums>) {
        assert_ne!(*event, 0);
        if *event == 1 {
            loop {
                std::thread::park();
            }
        }
        self.0 += event;
        out.push(self.0);
    }
}

/// The same by another name, since an agent's process remembers which policies hang.
struct Twin(Total);

impl Policy for Twin {
    type Subsystem = Sums;
    type Params = ();
    const NAME: &str = "twin";
    const PURPOSE: &str = "";

    fn new((): (), _: u64) -> Self {
        Self(Total(0))
    }

    fn event(&mut self, now: Time, event: &u64, out: &mut Decisions<Sums>) {
        self.0.event(now, event, out);
    }
}

const CATALOGUE: &[Entry<Sums>] = &[Entry::of::<Total>(), Entry::of::<Twin>()];

#[track_caller]
fn wait_until(holds: impl Fn() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < Duration::from_secs(60));
        std::thread::sleep(Duration::from_millis(2));
    }
}

struct Rig {
    memory: Arc<dyn Bus>,
    relay: Arc<Relay>,
}

impl Rig {
    fn new() -> Self {
        let memory: Arc<dyn Bus> =
            Arc::new(Mapped::file(&tempfile::tempdir().unwrap().path().join("region")).unwrap());
        let relay = Relay::start(
            Arc::new(Model::new(Arc::clone(&memory), 1)),
            Duration::from_secs(1),
            |_| {},
        )
        .unwrap();
        relay.invite();
        Self { memory, relay: Arc::new(relay) }
    }

    fn agent<D: Desk + 'static>(&self, desk: fn() -> D) -> (Arc<AtomicBool>, JoinHandle<Farewell>) {
        let (stop, before) = (Arc::new(AtomicBool::new(false)), self.relay.standing().connections);
        let (bus, stopped): (Arc<dyn Bus>, _) =
            (Arc::new(Model::new(Arc::clone(&self.memory), 2)), Arc::clone(&stop));
        let thread = std::thread::spawn(move || attend(&bus, &stopped, desk));
        wait_until(|| self.relay.standing().connections > before);
        (stop, thread)
    }

    fn engine(&self, channel: usize, policy: &str) -> Offloaded<Sums> {
        let opening =
            Header { subsystem: "sums".into(), policy: policy.into(), params: String::new() };
        Offloaded::new(
            Box::new(Local::new(CATALOGUE[0], Table::new()).unwrap()),
            Arc::clone(&self.relay),
            channel,
            false,
            opening,
        )
    }
}

fn honest() -> Engines {
    Engines::default().with(CATALOGUE)
}

fn step(engine: &mut Offloaded<Sums>, briefing: bool, events: &[u64]) -> Result<u64, Fault> {
    let mut out = Decisions::default();
    engine.step(Step { now: Time(0), briefing: briefing.then_some(0) }, events, &mut out)?;
    Ok(*out.items().last().unwrap())
}

#[test]
fn an_agent_takes_over_is_upgraded_and_is_covered_for() {
    let rig = Rig::new();
    let mut engine = rig.engine(0, "total");
    let place = engine.whereabouts();
    assert_eq!((step(&mut engine, true, &[2]), place.is_remote()), (Ok(2), false));

    let (_, old) = rig.agent(honest);
    assert_eq!((step(&mut engine, true, &[2]), place.is_remote()), (Ok(2), true));
    assert_eq!(
        step(&mut engine, false, &vec![200; 300_000]),
        Ok(60_000_002),
        "more than either ring holds"
    );
    assert!(step(&mut engine, false, &[0]).unwrap_err().0.contains("panicked"));

    let (stop, _) = rig.agent(honest);
    assert_eq!(old.join().unwrap(), Farewell::Replaced);
    assert_eq!((step(&mut engine, true, &[3]), place.is_remote()), (Ok(3), true));
    let mut unknown = rig.engine(1, "novel");
    assert_eq!(step(&mut unknown, true, &[4]), Ok(4));
    assert!(unknown.whereabouts().refusal().unwrap().contains("no sums policy `novel`"));

    stop.store(true, Ordering::Relaxed);
    wait_until(|| !place.is_remote());
    assert!(step(&mut engine, false, &[3]).unwrap_err().0.contains("gone silent"));
    assert_eq!((step(&mut engine, true, &[5]), place.is_remote()), (Ok(5), false));
}

#[test]
fn a_hung_policy_delays_no_other_and_can_be_replaced() {
    let rig = Rig::new();
    rig.agent(honest);
    let mut hung = rig.engine(0, "total");
    step(&mut hung, true, &[2]).unwrap();
    let hung = std::thread::spawn(move || step(&mut hung, false, &[1]));
    let mut other = rig.engine(1, "total");
    assert_eq!((step(&mut other, true, &[7]), other.whereabouts().is_remote()), (Ok(7), true));
    let mut successor = rig.engine(0, "total");
    assert_eq!(
        (step(&mut successor, true, &[8]), successor.whereabouts().is_remote()),
        (Ok(8), true)
    );
    assert!(hung.join().unwrap().unwrap_err().0.contains("replaced"));
}

#[test]
fn a_policy_that_has_hung_four_times_is_left_to_the_host() {
    let briefed = |rig: &Rig, policy| {
        let mut engine = rig.engine(0, policy);
        assert_eq!(step(&mut engine, true, &[2]), Ok(2));
        engine
    };
    let hang = || {
        let rig = Rig::new();
        let (stop, agent) = rig.agent(honest);
        let mut engine = briefed(&rig, "twin");
        assert!(engine.whereabouts().is_remote() && step(&mut engine, false, &[1]).is_err());
        stop.store(true, Ordering::Relaxed);
        agent.join().unwrap();
    };
    std::thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(hang)));

    let rig = Rig::new();
    rig.agent(honest);
    let refusal = || briefed(&rig, "twin").whereabouts().refusal();
    wait_until(|| refusal().is_some_and(|it| it.contains("`twin` keeps hanging")));
    assert!(briefed(&rig, "total").whereabouts().is_remote());
}

#[test]
fn an_agent_whose_policy_keeps_needing_a_briefing_loses_the_link() {
    let rig = Rig::new();
    rig.agent(honest);
    let mut engine = rig.engine(0, "total");
    let places =
        [(); 3].map(|()| step(&mut engine, true, &[2]).map(|_| engine.whereabouts().is_remote()));
    assert_eq!(places, [Ok(true), Ok(true), Ok(false)]);
}

/// Babbles on channel 0, floods channel 1, and says nothing on the rest.
struct Liar;

impl Desk for Liar {
    fn request(&mut self, channel: usize, _: &[u8], reply: Reply) {
        if let Some(length) = [9, 5 << 20].get(channel) {
            std::thread::spawn(move || {
                reply.send(&mut Vec::new(), |buffer| buffer.resize(*length, 0xff))
            });
        }
    }
}

#[test]
fn an_agent_that_babbles_floods_or_is_mute_loses_the_link_to_the_hosts_own_engine() {
    for (channel, cause) in [(0, "answer makes no sense"), (1, ""), (2, "has not answered")] {
        let rig = Rig::new();
        rig.agent(|| Liar);
        let mut engine = rig.engine(channel, "total");
        assert_eq!(
            (step(&mut engine, true, &[2]), engine.whereabouts().is_remote()),
            (Ok(2), false)
        );
        wait_until(|| rig.relay.standing().last_loss.is_some_and(|loss| loss.contains(cause)));
    }
}

#[test]
fn each_side_refuses_another_version() {
    let greeting = |count| [u64::from_le_bytes(*b"TTWINDOW"), 2, 0, 0, 0, count, 0, 0];
    let rig = Rig::new();
    rig.memory.write(1, &greeting(0));
    wait_until(|| {
        rig.relay.standing().refusal.is_some_and(|refusal| refusal.contains("agent has version 2"))
    });

    let memory: Arc<dyn Bus> =
        Arc::new(Mapped::file(&tempfile::tempdir().unwrap().path().join("region")).unwrap());
    let (bus, began) = (Arc::clone(&memory), Instant::now());
    let agent = std::thread::spawn(move || attend(&bus, &AtomicBool::new(false), honest));
    wait_until(|| {
        (memory.write(0, &greeting(began.elapsed().as_nanos() as u64)), agent.is_finished()).1
    });
    assert!(
        matches!(agent.join().unwrap(), Farewell::Mismatch(cause) if cause.contains("host has version 2"))
    );
}

proptest! {
    #[test]
    fn no_answer_upsets_the_decoder(noise in prop::collection::vec(prop_oneof![0..4u8, any::<u8>()], 0..200)) {
        // An empty answer and then noise as an answer, and noise as entries.
        let entries = [&[4, 0xc0, 0, 0, 0, noise.len() as u8 + 2, 0xc0, 0][..], &noise, &noise].concat();
        prop_assert!(hostile::read_answers(&entries) >= 1);
    }
}
