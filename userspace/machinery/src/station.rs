//! Runs a mechanism on a thread of its own, and links it to whichever engine has the subsystem.
//!
//! The mechanism never waits for the engine. When a policy panics or is late, the mechanism covers
//! for it, and the policy is briefed afresh after a pause that grows while this keeps happening.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::event::{Timespec, epoll};
use rustix::process::{Pid, setpriority_process};
use trimtab_link::{Closed, Link, Step};
use trimtab_policy::{Decisions, Span, Subsystem, Time};

use crate::cgroups::Watch;
use crate::{Backoff, Doing, Error, Result, bell, crew, lock, now};

/// The events of a mechanism's subsystem.
pub type Event<M> = <<M as Mechanism>::Subsystem as Subsystem>::Event;
/// Its decisions.
pub type Decision<M> = <<M as Mechanism>::Subsystem as Subsystem>::Decision;

/// A station that always has work still lets others take its lock.
const LEAST_PAUSE: Span = Span::micros(200);

/// The nice value for bulk work, which is just enough not to run first under Trimtab's scheduler.
pub fn bulk_nice() -> i32 {
    rustix::process::getpriority_process(Some(rustix::process::getpid())).unwrap_or(0) + 1
}

/// Puts one of our threads behind ordinary work. Under Trimtab's scheduler it stops running first.
pub fn demote(thread: Pid) {
    let _ = setpriority_process(Some(thread), 19);
}

/// The host's half of a subsystem. Dropping it leaves the host as it was found.
pub trait Mechanism: Send + 'static {
    /// What it shares out.
    type Subsystem: Subsystem;
    /// How long a policy may take over a step.
    const DEADLINE: Span;
    /// The nice value of its thread and of its engine's.
    const NICE: i32;

    /// Gets a wake-up when [`Self::tend`] should run before it is due.
    fn doorbell(&self) -> Option<impl AsFd>;
    /// Likewise when cgroups that this follows come or go.
    fn cgroups(&self) -> Option<&Watch> {
        None
    }
    /// Reads the kernel and does what is due, without blocking. Says when it next has work.
    fn tend(&mut self, now: Time, events: &mut Vec<Event<Self>>) -> Time;
    /// Tells the present state as events.
    fn brief(&mut self, now: Time, events: &mut Vec<Event<Self>>);
    /// Checks a step's decisions, and takes on those that pass. [`Self::tend`] follows at once.
    fn submit(&mut self, now: Time, decisions: &[Decision<Self>], events: &mut Vec<Event<Self>>);
    /// Whether it is to manage without a policy.
    fn cover(&mut self, covering: bool);
}

/// How the policy is doing.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Standing {
    /// The mechanism is covering for it.
    pub fallback: bool,
    /// How often that has happened.
    pub fallbacks: u64,
    /// Why it last did.
    pub last_fallback: Option<String>,
    /// It has yet to answer a step that is past its deadline.
    pub hung: bool,
}

type Reply<M> = std::result::Result<(Vec<Decision<M>>, Option<Time>), String>;

struct Engine<M: Mechanism> {
    id: u64,
    policy: String,
    steps: Sender<(Step, Vec<Event<M>>)>,
    thread: Option<Pid>,
    /// When it was handed the step that it has yet to answer.
    owed: Option<Time>,
    reply: Option<Reply<M>>,
    /// Until a briefing begins at this time, it hears nothing and its answers are void.
    resting: Option<Time>,
    wake: Option<Time>,
    backoff: Backoff,
    /// How its first step ended.
    started: Option<std::result::Result<(), String>>,
}

struct State<M: Mechanism> {
    mechanism: M,
    engine: Option<Engine<M>>,
    events: Vec<Event<M>>,
    standing: Standing,
    /// The mechanism has had no turn, and gets none until it is first changed.
    dormant: bool,
    stopping: bool,
}

struct Shared<M: Mechanism> {
    /// `None` once the station has stopped. A hung engine may hold on to the rest for ever.
    state: Mutex<Option<State<M>>>,
    started: Condvar,
    bell: OwnedFd,
}

impl<M: Mechanism> Shared<M> {
    fn ring(&self) {
        bell::ring(&self.bell);
    }
}

/// Held by a station's thread. However that ends, nobody goes on waiting for it.
struct Presence<M: Mechanism>(Arc<Shared<M>>);

impl<M: Mechanism> Drop for Presence<M> {
    fn drop(&mut self) {
        lock(&self.0.state).iter_mut().for_each(|state| state.stopping = true);
        self.0.started.notify_all();
    }
}

impl<M: Mechanism> Engine<M> {
    fn set_nice(&self, nice: i32) {
        self.thread.iter().for_each(|thread| _ = setpriority_process(Some(*thread), nice));
    }
}

impl<M: Mechanism> State<M> {
    fn lose_policy(&mut self, cause: String, now: Time) {
        let Some(engine) = &mut self.engine else { return };
        let pause = engine.backoff.next(now);
        tracing::warn!(
            "{}: {}: {}; the host covers, and the policy starts afresh in {pause}",
            M::Subsystem::NAME,
            engine.policy,
            cause.escape_debug()
        );
        engine.resting = Some(now + pause);
        engine.started.get_or_insert(Err(cause.clone()));
        self.standing.fallbacks += u64::from(!self.standing.fallback);
        (self.standing.fallback, self.standing.last_fallback) = (true, Some(cause));
        self.mechanism.cover(true);
    }

    fn take_reply(&mut self, now: Time) {
        let Some(engine) = &mut self.engine else { return };
        let Some(reply) = engine.reply.take() else {
            if !self.standing.hung && engine.owed.is_some_and(|at| now - at > M::DEADLINE) {
                engine.thread.into_iter().for_each(demote);
                self.standing.hung = true;
                self.lose_policy(format!("the policy owed a decision for {}", M::DEADLINE), now);
            }
            return;
        };
        engine.owed = None;
        if std::mem::take(&mut self.standing.hung) {
            engine.set_nice(M::NICE);
        }
        match reply {
            _ if engine.resting.is_some() => {}
            Err(cause) => self.lose_policy(cause, now),
            Ok((decisions, wake)) => {
                engine.wake = wake;
                engine.started.get_or_insert(Ok(()));
                if std::mem::take(&mut self.standing.fallback) {
                    self.mechanism.cover(false);
                }
                self.mechanism.submit(now, &decisions, &mut self.events);
            }
        }
    }

    /// One turn of the loop. Says when the next is due.
    fn turn(&mut self, now: Time) -> Time {
        crew::checkpoint();
        if self.dormant {
            return now + Span::secs(3600);
        }
        self.take_reply(now);
        let due = self.mechanism.tend(now, &mut self.events);
        let Some(engine) = &mut self.engine else {
            self.events.clear();
            return due;
        };
        if engine.resting.is_some() {
            self.events.clear();
        }
        // It cannot answer during a turn, which with thousands of cgroups may be long.
        engine.owed = engine.owed.map(|since| since + (crate::now() - now));
        let briefing = match (engine.owed, engine.resting) {
            (Some(_), _) if self.standing.hung => return due,
            (Some(since), _) => return due.min(since + M::DEADLINE + LEAST_PAUSE),
            (None, Some(until)) if now < until => return due.min(until),
            (None, Some(_)) => {
                self.mechanism.brief(now, &mut self.events);
                Some(now.0)
            }
            (None, None) if self.events.is_empty() && engine.wake.is_none_or(|wake| now < wake) => {
                return engine.wake.map_or(due, |wake| due.min(wake));
            }
            (None, None) => None,
        };
        (engine.owed, engine.resting) = (Some(crate::now()), None);
        // An engine that has gone never answers, which the deadline deals with.
        let _ = engine.steps.send((Step { now, briefing }, std::mem::take(&mut self.events)));
        due.min(now + M::DEADLINE)
    }
}

/// A running mechanism. Dropping it stops the mechanism and closes its engine's link.
pub struct Station<M: Mechanism> {
    shared: Arc<Shared<M>>,
    thread: Option<JoinHandle<()>>,
    engines: u64,
}

impl<M: Mechanism> Station<M> {
    /// Starts it with no engine.
    pub fn start(mechanism: M) -> Result<Self> {
        Self::try_start(mechanism, false).doing(&format!("start {}", M::Subsystem::NAME))
    }

    /// The same, but the mechanism does nothing until the first [`Self::change`].
    pub fn dormant(mechanism: M) -> Result<Self> {
        Self::try_start(mechanism, true).doing(&format!("start {}", M::Subsystem::NAME))
    }

    fn try_start(mechanism: M, dormant: bool) -> std::io::Result<Self> {
        let bell = bell::new()?;
        // By edge, since a ring buffer is also readable with reports that were meant to wait.
        let waiter = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let (nothing, edge) =
            (epoll::EventData::new_u64(0), epoll::EventFlags::IN | epoll::EventFlags::ET);
        epoll::add(&waiter, &bell, nothing, edge)?;
        if let Some(doorbell) = mechanism.doorbell() {
            epoll::add(&waiter, doorbell, nothing, edge)?;
        }
        if let Some(watch) = mechanism.cgroups() {
            epoll::add(&waiter, watch.doorbell(), nothing, edge)?;
        }
        let (events, standing) = Default::default();
        let state = State { mechanism, engine: None, events, standing, dormant, stopping: false };
        let shared =
            Arc::new(Shared { state: Mutex::new(Some(state)), started: Condvar::new(), bell });
        let presence = Presence(Arc::clone(&shared));
        let work = move || {
            let ours = &presence.0;
            crew::set_nice(M::NICE);
            let mut woken = Vec::with_capacity(3);
            loop {
                let due = match &mut *lock(&ours.state) {
                    Some(state) if !state.stopping => state.turn(now()),
                    _ => return,
                };
                ours.started.notify_all();
                let pause = Timespec::try_from(Duration::from((due - now()).max(LEAST_PAUSE)));
                woken.clear();
                let room = rustix::buffer::spare_capacity(&mut woken);
                // Whatever ends the wait, the next turn looks at everything.
                let _ = epoll::wait(&waiter, room, pause.ok().as_ref());
            }
        };
        let name = format!("trimtab-{}", M::Subsystem::NAME);
        Ok(Self { shared, thread: Some(crew::spawn(&name, work)?), engines: 0 })
    }

    fn enter<T>(&self, work: impl FnOnce(&mut State<M>) -> T) -> T {
        work(lock(&self.shared.state).as_mut().expect("only dropping takes the state"))
    }

    /// Whether its thread has panicked.
    pub fn has_failed(&self) -> bool {
        self.thread.as_ref().is_some_and(JoinHandle::is_finished)
    }

    /// Looks at the mechanism between two of its turns.
    pub fn look<T>(&self, look: impl FnOnce(&M, &Standing) -> T) -> T {
        self.enter(|state| look(&state.mechanism, &state.standing))
    }

    /// Changes the mechanism between two of its turns. Unless `change` says that it has changed
    /// nothing, the policy is then briefed afresh.
    pub fn change<E>(
        &self,
        change: impl FnOnce(&mut M) -> std::result::Result<bool, E>,
    ) -> std::result::Result<(), E> {
        let result = self.enter(|state| {
            state.dormant = false;
            let changed = change(&mut state.mechanism);
            if !matches!(changed, Ok(false)) {
                state.engine.iter_mut().for_each(|engine| engine.resting = Some(Time(0)));
            }
            changed.map(drop)
        });
        self.shared.ring();
        result
    }

    /// Gives the subsystem to a new engine, and closes the old one's link.
    pub fn open(&mut self, policy: &str) -> Port<M> {
        self.engines += 1;
        let (steps, inbox) = mpsc::channel();
        let engine = Engine {
            id: self.engines,
            policy: policy.to_owned(),
            steps,
            thread: None,
            owed: None,
            reply: None,
            resting: Some(Time(0)),
            wake: None,
            backoff: Backoff::new(Span::secs(1), Span::secs(60)),
            started: None,
        };
        self.enter(|state| (state.engine, state.standing.hung) = (Some(engine), false));
        self.shared.ring();
        Port { shared: Arc::clone(&self.shared), id: self.engines, inbox, introduced: false }
    }

    /// Waits until the newest engine has answered its briefing, or has failed to.
    pub fn await_start(&self) -> Result<()> {
        let started = |state: &Option<State<M>>| state.as_ref()?.engine.as_ref()?.started.clone();
        let (state, _) = (self.shared.started)
            .wait_timeout_while(lock(&self.shared.state), (M::DEADLINE * 10).into(), |state| {
                started(state).is_none() && state.as_ref().is_some_and(|state| !state.stopping)
            })
            .unwrap_or_else(PoisonError::into_inner);
        started(&state)
            .unwrap_or_else(|| Err("the policy was never briefed".to_owned()))
            .map_err(Error)
    }
}

impl<M: Mechanism> Drop for Station<M> {
    fn drop(&mut self) {
        self.enter(|state| state.stopping = true);
        self.shared.ring();
        self.thread.take().map(JoinHandle::join);
        let state = lock(&self.shared.state).take();
        drop(state);
    }
}

/// The engine's end of its link to a [`Station`].
pub struct Port<M: Mechanism> {
    shared: Arc<Shared<M>>,
    id: u64,
    inbox: Receiver<(Step, Vec<Event<M>>)>,
    introduced: bool,
}

impl<M: Mechanism> Port<M> {
    fn tell(&self, tell: impl FnOnce(&mut Engine<M>)) -> std::result::Result<(), Closed> {
        let mut state = lock(&self.shared.state);
        let engine = state.as_mut().and_then(|state| state.engine.as_mut());
        tell(engine.filter(|engine| engine.id == self.id).ok_or(Closed)?);
        drop(state);
        self.shared.ring();
        Ok(())
    }
}

impl<M: Mechanism> Link<M::Subsystem> for Port<M> {
    fn receive(&mut self, events: &mut Vec<Event<M>>) -> std::result::Result<Step, Closed> {
        if !std::mem::replace(&mut self.introduced, true) {
            self.tell(|engine| {
                engine.thread = Some(rustix::thread::gettid());
                engine.set_nice(M::NICE);
            })?;
        }
        let (step, mut batch) = self.inbox.recv().map_err(|_| Closed)?;
        events.append(&mut batch);
        Ok(step)
    }

    fn send(&mut self, decisions: &Decisions<M::Subsystem>) -> std::result::Result<(), Closed> {
        let reply = (decisions.items().to_vec(), decisions.wake());
        self.tell(|engine| engine.reply = Some(Ok(reply)))
    }

    fn fail(&mut self, cause: &str) -> std::result::Result<(), Closed> {
        self.tell(|engine| engine.reply = Some(Err(cause.to_owned())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Broken;

    impl Mechanism for Broken {
        type Subsystem = trimtab_policy::wake::Wake;
        const DEADLINE: Span = Span::secs(3600);
        const NICE: i32 = 0;

        fn doorbell(&self) -> Option<impl AsFd> {
            None::<OwnedFd>
        }
        fn tend(&mut self, now: Time, _: &mut Vec<Event<Self>>) -> Time {
            now + Span::secs(1)
        }
        fn brief(&mut self, _: Time, _: &mut Vec<Event<Self>>) {
            panic!("at every briefing");
        }
        fn submit(&mut self, _: Time, _: &[Decision<Self>], _: &mut Vec<Event<Self>>) {}
        fn cover(&mut self, _: bool) {}
    }

    #[test]
    fn nobody_waits_for_a_station_that_has_panicked() {
        let crew = crew::Crew::new(|| {});
        let mut station = crew.enter(|| Station::start(Broken)).unwrap().unwrap();
        for _ in 0..2 {
            let _port = station.open("any");
            assert_eq!(station.await_start().unwrap_err().0, "the policy was never briefed");
        }
        drop(station);
        assert_eq!(crew.panic(), Some("at every briefing"));
    }
}
