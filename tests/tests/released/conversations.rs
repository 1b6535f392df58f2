//! Each side of today's links, against the bytes that the release's other side sent.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use trimtab_daemon::{Catalogue, Visitor};
use trimtab_engine::recording::{Header, Recorded, Steps};
use trimtab_engine::remote::{Failure, Offloaded};
use trimtab_engine::{Driver, Engines, Local};
use trimtab_link::Link;
use trimtab_link::codec::{self, Codec};
use trimtab_link::stream::{Offer, Stream};
use trimtab_link::window::{Bus, Desk, Mapped, Relay, Reply, attend};
use trimtab_policy::sched::{Decision, Event, Sched};
use trimtab_policy::{Decisions, Schema, Span, Subsystem};
use trimtab_subsystem::{Home, Policies};
use trimtab_tests::released;

use crate::FOLDER;

const PATIENCE: Duration = Duration::from_secs(60);

fn recording<S: Subsystem>() -> (Header, Vec<Recorded<S>>) {
    let file = std::fs::read(format!("{FOLDER}/recordings/{}.rec", S::NAME)).unwrap();
    let (reader, mut steps) = (&mut &file[..], Steps::default());
    (Header::read(reader).unwrap(), std::iter::from_fn(|| steps.read(reader).ok()).collect())
}

/// Has `talk` use a stream whose other side says these bytes, and gives what that side was told.
fn converse(said: &'static [u8], talk: impl FnOnce(&mut Stream)) -> Vec<u8> {
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    theirs.write_all(said).unwrap();
    theirs.shutdown(std::net::Shutdown::Write).unwrap();
    let listener = std::thread::spawn(move || {
        let mut heard = Vec::new();
        theirs.read_to_end(&mut heard).map(|_| heard).unwrap()
    });
    talk(&mut Stream::open(ours).unwrap());
    listener.join().unwrap()
}

/// The preamble, the body of the first frame, and the rest.
fn parts(bytes: &[u8]) -> [&[u8]; 3] {
    let end = 20 + u32::from_le_bytes(bytes[12..16].try_into().unwrap()) as usize;
    [&bytes[..12], &bytes[20..end], &bytes[end..]]
}

/// The same, but for a schema at the end of the first frame, where version 1 does not look.
#[track_caller]
fn assert_same_talk(now: &[u8], then: &[u8]) {
    let ([preamble, first, rest], then) = (parts(now), parts(then));
    assert_eq!([preamble, &first[..then[1].len()], rest], then);
}

#[test]
fn its_policy_program_is_told_exactly_what_it_was_told_then_and_is_understood() {
    let (mut steps, mut answers) = (recording::<Sched>().1, Vec::new());
    let Event::Start(cpus) = &mut steps[0].1[0] else { panic!("no start") };
    cpus[0].capacity = Some(1024);
    let told = converse(released!("conversations/from-program"), |stream| {
        stream
            .greet::<Sched>(&Offer {
                subsystem: "sched".into(),
                params: "slice = \"7ms\"\n".into(),
            })
            .unwrap();
        assert_eq!(stream.hear::<Result<String, String>>().unwrap(), (Ok("strict".into()), None));
        stream.agree(Codec::<Sched>::new(None).unwrap());
        answers.extend(
            steps
                .iter()
                .map(|(step, events, _)| stream.ask::<Sched>(*step, events).unwrap().unwrap()),
        );
    });
    assert_same_talk(&told, released!("conversations/to-program"));
    let Decision::Plan(plan) = &answers[0].items()[0] else { panic!("no plan") };
    assert_eq!(plan.classes[0].slice, Span::millis(7));
    assert_eq!(answers.iter().map(|answer| answer.items().len()).sum::<usize>(), 20);

    // And today's program, under the release's daemon.
    let told = converse(released!("conversations/to-program"), |stream| {
        assert_eq!(stream.hear::<Offer>().unwrap().1, None);
        stream.greet::<Sched>(&Ok::<_, ()>("strict")).unwrap();
        for ((step, expected, _), answer) in recording::<Sched>().1.into_iter().zip(&answers) {
            let mut events = Vec::new();
            assert_eq!(
                (Link::<Sched>::receive(stream, &mut events), &events),
                (Ok(step), &expected)
            );
            stream.send(answer).unwrap();
        }
    });
    assert_same_talk(&told, released!("conversations/from-program"));
}

type Script = Vec<[Vec<u8>; 2]>;

/// Answers as the release's agent did, and keeps the requests.
struct Parrot(Script, Arc<Mutex<Vec<Vec<u8>>>>);

impl Desk for Parrot {
    fn request(&mut self, _: usize, request: &[u8], reply: Reply) {
        let mut heard = self.1.lock().unwrap();
        reply.send(&mut Vec::new(), |out| match codec::take::<Option<Header>>(&mut &*request) {
            Some(Some(opening)) if !trimtab_daemon::SUBSYSTEMS.contains(&&*opening.subsystem) => {
                codec::put(&Err::<(), _>(Failure::Unable("it has no such subsystem".into())), out)
            }
            _ => {
                out.extend(&self.0[heard.len()][1]);
                heard.push(request.to_vec());
            }
        });
    }
}

fn region() -> Arc<dyn Bus> {
    Arc::new(Mapped::file(&tempfile::tempdir().unwrap().path().join("region")).unwrap())
}

fn with_agent<D: Desk>(desk: impl FnMut() -> D + Send, host: impl FnOnce(Arc<Relay>)) {
    let (bus, stop, began) = (region(), Arc::new(AtomicBool::new(false)), Instant::now());
    let relay = Relay::start(Arc::clone(&bus), Duration::from_secs(2), |_| {}).unwrap();
    relay.invite();
    std::thread::scope(|scope| {
        scope.spawn(|| attend(&bus, &stop, desk));
        let hosting = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            while relay.session().is_none() {
                assert!(began.elapsed() < PATIENCE);
                std::thread::sleep(Duration::from_millis(5));
            }
            host(Arc::new(relay))
        }));
        stop.store(true, Ordering::Relaxed);
        hosting.unwrap();
    });
}

struct EachAgent(usize);

impl Visitor for EachAgent {
    fn visit<H: Home>(&mut self, policies: Policies<H>) {
        let Ok(text) = std::fs::read_to_string(format!("{FOLDER}/conversations/{}.agent", H::NAME))
        else {
            return;
        };
        let unhex = |hex: &str| {
            (0..hex.len())
                .step_by(2)
                .map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap())
                .collect()
        };
        let script: Script = text
            .lines()
            .map(|line| <[&str; 2]>::from(line.split_once(' ').unwrap()).map(unhex))
            .collect();
        let ((header, steps), heard) = (recording::<H::Subsystem>(), Arc::default());
        with_agent(
            || Parrot(script.clone(), Arc::clone(&heard)),
            |relay| {
                let local = Box::new(Local::new(policies[0], Default::default()).unwrap());
                let mut engine = Offloaded::new(local, relay, 0, false, header);
                for (step, events, decided) in &steps[..script.len()] {
                    let mut out = Decisions::default();
                    engine.step(*step, events, &mut out).unwrap();
                    assert!(
                        engine.whereabouts().is_remote() && Some(&out) == decided.as_ref(),
                        "{}",
                        H::NAME
                    );
                }
            },
        );
        assert!(
            heard.lock().unwrap().iter().eq(script.iter().map(|[request, _]| request)),
            "{}",
            H::NAME
        );

        // And today's agent, under the release's daemon.
        with_agent(
            || Engines::default().with(policies),
            |relay| {
                let (session, claim) = (relay.session().unwrap(), relay.claim(0));
                let mut codec = Codec::<H::Subsystem>::new(None).unwrap();
                for [request, _] in &script {
                    let take = |mut bytes: &[u8]| {
                        matches!(codec.take_answer::<Failure>(&mut bytes), Some(Ok(_)))
                            && bytes.is_empty()
                    };
                    assert_eq!(
                        session.exchange(claim, false, PATIENCE, |out| out.extend(request), take),
                        Ok(true)
                    );
                }
            },
        );
        self.0 += 1;
    }
}

#[test]
fn its_agent_is_asked_exactly_what_it_was_asked_then_and_is_understood() {
    assert_eq!(Catalogue::BUILT_IN.each(EachAgent(0)).0, 5);
}

#[test]
fn its_agents_greeting_is_offered_a_session() {
    let (words, _) = released!("conversations/hellos").as_chunks::<8>();
    let [host, agent] =
        [0, 8].map(|at| std::array::from_fn::<_, 8, _>(|n| u64::from_le_bytes(words[at + n])));
    let (bus, began) = (region(), Instant::now());
    bus.write(1, &agent);
    let relay = Relay::start(Arc::clone(&bus), Duration::from_millis(100), |_| {}).unwrap();
    relay.invite();
    // The magic, the version, and the agent that is accepted.
    while bus.read(0)[..3] != host[..3] {
        assert!(began.elapsed() < PATIENCE, "{:x?}", bus.read(0));
        std::thread::sleep(Duration::from_millis(5));
    }
}

#[derive(Default)]
struct Names(Vec<&'static str>);

impl Visitor for Names {
    fn visit<H: Home>(&mut self, _: Policies<H>) {
        Schema::of::<H::Subsystem>().unwrap();
        // Its own schema must be within the limits that it holds others' to.
        Codec::<H::Subsystem>::new(Some(&format!("{} ", codec::schema::<H::Subsystem>()))).unwrap();
        self.0.push(H::NAME);
    }
}

impl trimtab_policies::Shelf for Names {
    fn stock<S: Subsystem>(&mut self, _: &'static [trimtab_policy::Entry<S>]) {
        self.0.push(S::NAME);
    }
}

#[test]
fn every_subsystem_has_a_schema_and_its_policies_on_the_agent() {
    let mut on_agent = Names::default();
    trimtab_policies::stock(&mut on_agent);
    assert_eq!(on_agent.0, Catalogue::BUILT_IN.each(Names::default()).0);
}
