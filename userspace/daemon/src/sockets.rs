//! The serving end of the control socket.

use std::io::{BufReader, BufWriter, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{Receiver, TryRecvError, sync_channel};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use trimtab_policy::Span;
use trimtab_subsystem::control::{self, Request, SOCKET, Turn};

use crate::state::State;

type Desk = crate::desk::Desk<State>;

/// Steps that may wait for a slow reader before a recording is ended.
const RECORDING_BACKLOG: usize = 16384;
/// How long a recorder that is off is turned on for, unless the client says.
const USUAL_TRACE: Span = Span::secs(2);

/// Serves each client on a thread of its own, for as long as the process lasts.
pub fn listen(desk: Desk) -> Result<()> {
    let control = control::listen(SOCKET, 0o600)?;
    std::thread::Builder::new().name("trimtab-control".into()).spawn(move || {
        for client in control.incoming() {
            let desk = desk.clone();
            let served = client.and_then(|client| {
                std::thread::Builder::new().spawn(move || _ = serve(client, &desk))
            });
            if let Err(error) = served {
                tracing::warn!("cannot serve a command: {error}");
                std::thread::sleep(Duration::from_millis(100));
            }
        }
    })?;
    Ok(())
}

fn reply<T: Serialize>(mut client: &UnixStream, result: &Result<T>) -> Result<()> {
    control::write_line(&mut client, &result.as_ref().map_err(|cause| format!("{cause:#}")))
}

fn serve(mut client: UnixStream, desk: &Desk) -> Result<()> {
    // The socket's mode says the same, but there is a moment between binding and setting it.
    ensure!(rustix::net::sockopt::socket_peercred(&client)?.uid.is_root(), "not root");
    client.set_read_timeout(Some(Duration::from_secs(10)))?;
    let request = match control::read_request(&mut BufReader::new(&client)) {
        Ok(request) => request,
        Err(cause) => return reply::<()>(&client, &Err(cause)),
    };
    match Request::deserialize(&request) {
        Err(cause) => {
            let answer = desk.call(move |daemon| {
                let unknown = || Err(anyhow::Error::new(cause).context(control::NOT_UNDERSTOOD));
                daemon.answer(&request).unwrap_or_else(unknown)
            });
            reply(&client, &answer.and_then(|json| Ok(RawValue::from_string(json)?)))
        }
        Ok(Request::Status) => reply(&client, &desk.call(|daemon| Ok(daemon.status()))),
        Ok(Request::Reload) => reply(&client, &desk.call(State::reload)),
        Ok(Request::Swap { subsystem, enclave, choice }) => reply(
            &client,
            &desk.call(move |daemon| daemon.swap(&subsystem, enclave.as_deref(), &choice)),
        ),
        Ok(Request::Why { cgroup }) => {
            reply(&client, &desk.call(move |daemon| daemon.explain(&cgroup)))
        }
        Ok(Request::Preview { thorough }) => {
            reply(&client, &desk.call(move |daemon| daemon.preview(thorough)))
        }
        Ok(Request::Waits { cgroups, threads }) => {
            reply(&client, &desk.call(move |daemon| daemon.waits(&cgroups, &threads)))
        }
        Ok(Request::Trace { duration }) => {
            let trace = trace(&client, desk, duration);
            reply(
                &client,
                &trace
                    .as_ref()
                    .map(|(length, bytes)| (length, bytes.len()))
                    .map_err(|cause| anyhow!("{cause:#}")),
            )?;
            Ok(client.write_all(&trace?.1)?)
        }
        Ok(Request::Try { choice, patience }) => {
            match desk.call(move |daemon| daemon.begin_trial(&choice)) {
                Err(cause) => reply::<()>(&client, &Err(cause)),
                Ok((loan, present)) => {
                    let _ = reply(&client, &Ok(present))
                        .and_then(|()| take_turns(&client, desk, loan, patience));
                    end_loan(desk, loan)
                }
            }
        }
        Ok(Request::Borrow { choice }) => {
            let loan = desk.call(move |daemon| daemon.lend(&choice));
            if reply(&client, &loan).is_ok()
                && loan.is_ok()
                && client.set_read_timeout(None).is_ok()
            {
                let _ = client.read_exact(&mut [0]);
            }
            end_loan(desk, loan?)
        }
        Ok(Request::Record { subsystem, enclave }) => {
            let (frames, recorded) = sync_channel(RECORDING_BACKLOG);
            match desk
                .call(move |daemon| daemon.service(&subsystem)?.record(enclave.as_deref(), frames))
            {
                Err(cause) => reply::<()>(&client, &Err(cause)),
                Ok(end) => {
                    let sent = reply(&client, &Ok(())).and_then(|()| forward(&recorded, &client));
                    end();
                    sent
                }
            }
        }
    }
}

fn end_loan(desk: &Desk, loan: u64) -> Result<()> {
    desk.call(move |daemon| {
        daemon.end_loan(loan);
        Ok(())
    })
}

/// Ends, with an error, when the client does or is silent for too long.
fn take_turns(mut client: &UnixStream, desk: &Desk, loan: u64, patience: Span) -> Result<()> {
    client.set_read_timeout(Some(patience.into()))?;
    loop {
        let mut byte = [0];
        client.read_exact(&mut byte)?;
        let turn =
            [Turn::Present, Turn::New, Turn::Keep].into_iter().find(|turn| *turn as u8 == byte[0]);
        let turn = turn.context(control::NOT_UNDERSTOOD)?;
        reply(client, &desk.call(move |daemon| daemon.take_turn(loan, turn)))?;
    }
}

/// Whether the client has shut down its side within this time.
fn leaves_within(client: &UnixStream, span: Span) -> bool {
    let limit = Timespec::try_from(Duration::from(span)).unwrap_or_default();
    poll(&mut [PollFd::new(client, PollFlags::RDHUP)], Some(&limit)) == Ok(1)
}

fn trace(client: &UnixStream, desk: &Desk, duration: Option<Span>) -> Result<(Span, Vec<u8>)> {
    let has_past = desk.call(move |daemon| daemon.begin_trace(duration.unwrap_or_default()))?;
    leaves_within(client, duration.unwrap_or(if has_past { Span::ZERO } else { USUAL_TRACE }));
    let (flight, mut bytes) = (desk.call(State::end_trace)?, Vec::new());
    crate::recorder::step_back();
    flight.write(&mut bytes)?;
    Ok((flight.length(), bytes))
}

/// In bursts, because waking the reader makes events of its own.
fn forward(recorded: &Receiver<Vec<u8>>, client: &UnixStream) -> Result<()> {
    let mut writer = BufWriter::with_capacity(256 << 10, client);
    loop {
        let done = leaves_within(client, Span::millis(50));
        for _ in 0..RECORDING_BACKLOG {
            match recorded.try_recv() {
                Ok(frame) => writer.write_all(&frame)?,
                Err(TryRecvError::Empty) => break,
                Err(TryRecvError::Disconnected) => return Ok(writer.flush()?),
            }
        }
        writer.flush()?;
        if done {
            return Ok(());
        }
    }
}
