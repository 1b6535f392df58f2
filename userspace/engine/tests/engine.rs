//! The engine on a subsystem of its own, which shows that it knows nothing of scheduling.

use std::collections::VecDeque;
use std::sync::mpsc::sync_channel;

use trimtab_engine::recording::{Header, Recorder, replay};
use trimtab_engine::{Driver, Local, Process, run};
use trimtab_link::{Closed, Link, Step};
use trimtab_policy::{Decisions, Entry, Policy, Subsystem, Table, Time, params};

struct Sums;

impl Subsystem for Sums {
    const NAME: &str = "sums";
    type Event = u64;
    type Decision = u64;
}

params! {
    struct Params {
        /// Multiplies each event.
        factor: u64 = 1,
    }
}

struct Adder(Params, u64);

impl Policy for Adder {
    type Subsystem = Sums;
    type Params = Params;
    const NAME: &str = "adder";
    const PURPOSE: &str = "Adds to its seed.";

    fn new(params: Params, seed: u64) -> Self {
        Self(params, seed)
    }

    fn event(&mut self, _: Time, event: &u64, out: &mut Decisions<Sums>) {
        assert_ne!(*event, 13, "unlucky");
        self.1 += event * self.0.factor;
        out.push(self.1);
    }
}

struct Script(VecDeque<(Option<u64>, u64)>, Vec<Result<Vec<u64>, String>>);

impl Link<Sums> for Script {
    fn receive(&mut self, events: &mut Vec<u64>) -> Result<Step, Closed> {
        let (briefing, event) = self.0.pop_front().ok_or(Closed)?;
        events.push(event);
        Ok(Step { now: Time(self.1.len() as u64), briefing })
    }

    fn send(&mut self, decisions: &Decisions<Sums>) -> Result<(), Closed> {
        self.1.push(Ok(decisions.items().to_vec()));
        Ok(())
    }

    fn fail(&mut self, cause: &str) -> Result<(), Closed> {
        self.1.push(Err(cause.to_owned()));
        Ok(())
    }
}

fn adder(params: &str) -> Local<Sums> {
    Local::new(Entry::of::<Adder>(), params.parse().unwrap()).unwrap()
}

fn play(driver: &mut dyn Driver<Sums>) -> Vec<Result<Vec<u64>, String>> {
    let mut script =
        Script([(Some(100), 1), (None, 2), (None, 13), (Some(200), 3), (None, 4)].into(), vec![]);
    run(&mut script, driver);
    script.1
}

fn recording(room: usize) -> Vec<u8> {
    let (frames, recorded) = sync_channel(room);
    assert_eq!(play(&mut Recorder::new(Box::new(adder("")), frames)).len(), 5);
    recorded.iter().flatten().collect()
}

#[test]
fn a_policy_that_panics_is_reported_and_a_briefing_makes_a_new_one() {
    let replies = play(&mut adder(""));
    assert_eq!(replies[..2], [Ok(vec![101]), Ok(vec![103])]);
    assert!(replies[2].as_ref().unwrap_err().contains("unlucky"));
    assert_eq!(replies[3..], [Ok(vec![203]), Ok(vec![207])]);
}

#[test]
fn the_same_policy_replays_to_the_same_decisions_and_another_does_not() {
    let same = replay(&mut &recording(9)[..], &mut adder(""), |_, _, _| ());
    assert_eq!((same.steps, same.decisions, same.differing_steps, same.damage), (5, 4, 0, None));
    let other = replay(&mut &recording(9)[..], &mut adder("factor = 2"), |_, _, _| ());
    assert_eq!((other.differing_steps, other.first_difference), (4, Some(1)));
}

#[test]
fn a_recording_cut_anywhere_yields_its_whole_steps() {
    let bytes = recording(9);
    let mut last = 0;
    for length in 0..bytes.len() {
        let report = replay(&mut &bytes[..length], &mut adder(""), |_, _, _| ());
        assert_eq!(report.damage.is_none(), length == 0 || report.steps > last);
        assert_eq!(report.differing_steps, 0);
        last = report.steps;
    }
    assert_eq!(last, 4);
}

#[test]
fn a_slow_reader_ends_the_recording_and_not_the_policy() {
    assert_eq!(replay(&mut &recording(2)[..], &mut adder(""), |_, _, _| ()).steps, 2);
}

#[test]
fn a_header_reads_back() {
    let header =
        Header { subsystem: "sums".into(), policy: "adder".into(), params: "factor = 2".into() };
    assert_eq!(Header::read(&mut &header.encode().unwrap()[..]).unwrap(), header);
}

#[test]
fn a_program_that_is_no_policy_is_named_as_such() {
    let mut process = Process::new(|| Ok(std::process::Command::new("true")), Table::new());
    assert!(play(&mut process)[0].as_ref().unwrap_err().contains("not a Trimtab policy"));
}
