//! A policy in a process of its own, whose standard input is its link.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, ExitCode, Stdio};
use std::sync::{Arc, Mutex, PoisonError};

use trimtab_link::Step;
use trimtab_link::codec::Codec;
use trimtab_link::frame::FrameError;
use trimtab_link::stream::{Offer, Stream};
use trimtab_policy::{Decisions, Entry, Policy, Subsystem, Table};

use crate::{Driver, Fault, Local};

/// The whole `main` of a policy's program, which `trimtab swap` starts.
pub fn serve<P: Policy>() -> ExitCode {
    let socket = io::stdin().as_fd().try_clone_to_owned().map(UnixStream::from);
    let Some(socket) = socket.ok().filter(|socket| socket.peer_addr().is_ok()) else {
        let program = std::env::args().next().unwrap_or_default();
        eprintln!("{}: {}", P::NAME, P::PURPOSE);
        for param in Entry::of::<P>().params(&Table::new()).unwrap_or_default() {
            eprintln!("  {} = {}  {}", param.name, param.value, param.help);
        }
        eprintln!(
            "This is a Trimtab policy. Start it with: sudo trimtab swap {} {program}",
            P::Subsystem::NAME
        );
        return ExitCode::from(2);
    };
    // The daemon starts us by descriptor, which leaves a number where `ps` shows the name.
    let _ = std::fs::write("/proc/self/comm", P::NAME);
    match serve_on(Entry::of::<P>(), socket) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{}: cannot talk to Trimtab: {error}", P::NAME);
            ExitCode::FAILURE
        }
    }
}

fn serve_on<S: Subsystem>(entry: Entry<S>, socket: UnixStream) -> Result<(), FrameError> {
    let mut stream = Stream::open(socket)?;
    let (offer, schema) = stream.hear::<Offer>()?;
    let driver = match offer.params.parse::<Table>() {
        _ if offer.subsystem != S::NAME => {
            Err(format!("it is a {} policy, not a {} one", S::NAME, offer.subsystem))
        }
        Ok(params) => Local::new(entry, params).map_err(|error| error.to_string()),
        Err(error) => Err(error.to_string()),
    };
    let agreed = driver.and_then(|driver| {
        let codec = Codec::<S>::new(schema.as_deref());
        Ok((driver, codec.map_err(|misfit| format!("it cannot follow this daemon: {misfit}"))?))
    });
    stream.greet::<S>(&agreed.as_ref().map(|_| entry.name))?;
    if let Ok((mut driver, codec)) = agreed {
        stream.agree(codec);
        crate::run(&mut stream, &mut driver);
    }
    Ok(())
}

/// Reaches a policy's process from any thread, even while the policy hangs.
#[derive(Clone, Default)]
pub struct Handle(Arc<Mutex<Slot>>);

#[derive(Default)]
struct Slot {
    child: Option<Child>,
    name: Option<String>,
    stopped: bool,
}

impl Handle {
    /// Kills and reaps the process, for good.
    pub fn stop(&self) {
        self.lock().stopped = true;
        self.reap();
    }

    /// Kills the process, which the next briefing starts anew.
    pub fn interrupt(&self) {
        self.lock().child.iter_mut().for_each(|child| _ = child.kill());
    }

    /// The process's id, while it runs.
    pub fn pid(&self) -> Option<u32> {
        self.lock().child.as_ref().map(Child::id)
    }

    /// What the policy calls itself, once it has started.
    pub fn name(&self) -> Option<String> {
        self.lock().name.clone()
    }

    fn lock(&self) -> std::sync::MutexGuard<'_, Slot> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn reap(&self) -> Option<std::process::ExitStatus> {
        let mut child = self.lock().child.take()?;
        let _ = child.kill();
        child.wait().ok()
    }
}

type Prepare = Box<dyn FnMut() -> io::Result<Command> + Send>;

/// The daemon's end. It starts the program, and starts it anew for a briefing if it has died.
pub struct Process {
    prepare: Prepare,
    params: Table,
    handle: Handle,
    stream: Option<Stream>,
}

impl Process {
    /// `prepare` makes the command for each start. Nothing runs until the first briefing.
    pub fn new(
        prepare: impl FnMut() -> io::Result<Command> + Send + 'static,
        params: Table,
    ) -> Self {
        Self { prepare: Box::new(prepare), params, handle: Handle::default(), stream: None }
    }

    /// A handle on the process.
    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }

    fn start<S: Subsystem>(&mut self) -> Result<Stream, Fault> {
        let failed =
            |error: io::Error| Fault(format!("cannot start the policy's program: {error}"));
        let (ours, theirs) = UnixStream::pair().map_err(failed)?;
        {
            let mut slot = self.handle.lock();
            if slot.stopped {
                return Err(Fault("the policy has been stopped".to_owned()));
            }
            let mut command = (self.prepare)().map_err(failed)?;
            slot.child =
                Some(command.stdin(Stdio::from(OwnedFd::from(theirs))).spawn().map_err(failed)?);
        }
        let offer = Offer { subsystem: S::NAME.to_owned(), params: self.params.to_string() };
        let greeted = Stream::open(ours).and_then(|mut stream| {
            stream.greet::<S>(&offer)?;
            Ok((stream.hear::<Result<String, String>>()?, stream))
        });
        let ((name, schema), mut stream) = greeted.map_err(|error| match error {
            FrameError::Version { .. } => {
                Fault(format!("cannot use the policy's program: {error}"))
            }
            _ => Fault(
                "the program is not a Trimtab policy; its main must call trimtab_engine::serve"
                    .to_owned(),
            ),
        })?;
        self.handle.lock().name = Some(name.map_err(Fault)?);
        let misfit = |misfit| Fault(format!("cannot use the policy's program: {misfit}"));
        stream.agree(Codec::<S>::new(schema.as_deref()).map_err(misfit)?);
        Ok(stream)
    }
}

impl<S: Subsystem> Driver<S> for Process {
    fn step(
        &mut self,
        step: Step,
        events: &[S::Event],
        out: &mut Decisions<S>,
    ) -> Result<(), Fault> {
        let mut stream = match self.stream.take() {
            Some(stream) => stream,
            None => self.start::<S>().inspect_err(|_| _ = self.handle.reap())?,
        };
        let reply = stream.ask::<S>(step, events);
        let reply = reply.map_err(|error| match (error, self.handle.reap()) {
            (FrameError::Damaged, _) => {
                Fault("the policy's process sent a damaged message".to_owned())
            }
            (_, Some(status)) => Fault(format!("the policy's process ended ({status})")),
            (error, None) => Fault(format!("lost the policy's process: {error}")),
        })?;
        self.stream = Some(stream);
        *out = reply.map_err(Fault)?;
        Ok(())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.handle.stop();
    }
}
