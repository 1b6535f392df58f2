//! One call, from its request to its status.

use std::io;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use h2::RecvStream;
use h2::server::SendResponse;
use http::Request;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::SemaphorePermit;
use tokio::time::{Instant, timeout_at};
use trimtab_worker::wire::{CallHead, HEAD, LONGEST, ReplyHead};
use trimtab_worker::{Code, Status};

use crate::grpc;
use crate::pool::{Pool, too_late};

/// For a call that has no deadline.
const EVER: Duration = Duration::from_secs(1 << 28);

/// A call that has its worker, and is as the worker will read it.
struct Ready<'a> {
    worker: UnixStream,
    bytes: Vec<u8>,
    deadline: Instant,
    _memory: Vec<SemaphorePermit<'a>>,
}

async fn read_body<'a>(
    stream: &mut RecvStream,
    pool: &'a Pool,
) -> Result<(Vec<u8>, Vec<SemaphorePermit<'a>>), Status> {
    let exhausted = |cause: &str| Status::new(Code::ResourceExhausted, cause);
    let (mut body, mut held) = (Vec::new(), Vec::<SemaphorePermit<'a>>::new());
    while let Some(chunk) = stream.data().await {
        let chunk = chunk.map_err(|error| Status::new(Code::Cancelled, error.to_string()))?;
        if body.len() + chunk.len() > grpc::PREFIX + LONGEST {
            return Err(exhausted("the request is over 4 MiB"));
        }
        let permit = pool.memory.try_acquire_many(chunk.len() as u32);
        let mut permit = permit.map_err(|_| exhausted("the card holds too many requests"))?;
        held.drain(..).for_each(|earlier| permit.merge(earlier));
        held.push(permit);
        body.extend_from_slice(&chunk);
        let _ = stream.flow_control().release_capacity(chunk.len());
    }
    Ok((body, held))
}

async fn prepare<'a>(
    request: &mut Request<RecvStream>,
    pool: &'a Pool,
) -> Result<Ready<'a>, Status> {
    let header = |name: &str| request.headers().get(name).map(http::HeaderValue::as_bytes);
    if !header("content-type").is_some_and(|kind| kind.starts_with(b"application/grpc")) {
        return Err(Status::new(Code::InvalidArgument, "this port serves only gRPC"));
    }
    let unreadable = || Status::new(Code::InvalidArgument, "grpc-timeout is not understood");
    let timeout = header("grpc-timeout").map(|it| grpc::timeout(it).ok_or_else(unreadable));
    let timeout = timeout.transpose()?;
    let deadline = Instant::now() + timeout.unwrap_or(EVER);
    let patience = deadline.min(Instant::now() + pool.longest_transfer);
    let reading = timeout_at(patience, read_body(request.body_mut(), pool));
    let (body, _memory) = reading.await.map_err(|_| match patience < deadline {
        true => Status::new(Code::DeadlineExceeded, "the request has not ended in a minute"),
        false => too_late(),
    })??;
    let (method, message) = (request.uri().path(), grpc::message(&body)?);

    let class = pool.class_of(method);
    let worker = pool.acquire(class, deadline).await?;
    let timeout = timeout.map(|_| deadline - Instant::now());
    if timeout == Some(Duration::ZERO) {
        pool.release(worker);
        return Err(too_late());
    }
    // The limit on headers keeps the name's length within its field.
    let head = CallHead { class, timeout, method: method.len() as u16, request: message.len() };
    let bytes = [&head.to_bytes()[..], method.as_bytes(), message].concat();
    Ok(Ready { worker, bytes, deadline, _memory })
}

async fn exchange(worker: &mut UnixStream, call: &[u8]) -> io::Result<(ReplyHead, Vec<u8>)> {
    worker.write_all(call).await?;
    let (mut worker, mut head) = (BufReader::with_capacity(512, worker), [0; HEAD]);
    worker.read_exact(&mut head).await?;
    let head = ReplyHead::read(head).ok_or(io::ErrorKind::InvalidData)?;
    let mut reply = vec![0; head.length];
    worker.read_exact(&mut reply).await?;
    Ok((head, reply))
}

fn fail(client: &mut SendResponse<Bytes>, Status { code, message }: Status) {
    grpc::refuse(client, code as u8, message.as_bytes());
}

async fn deliver(client: &mut SendResponse<Bytes>, reply: Vec<u8>, pool: &Pool) {
    let held = reply.len().saturating_sub(grpc::SMALL) as u32;
    let Ok(_memory) = pool.memory.try_acquire_many(held) else {
        let cause = "the call has run, but the card holds too many replies";
        return fail(client, Status::new(Code::ResourceExhausted, cause));
    };
    // A stream that is dropped unfinished is reset.
    let _ = timeout_at(Instant::now() + pool.longest_transfer, grpc::reply(client, reply)).await;
}

/// Gives up on the work as soon as the client cancels its call or goes away.
async fn while_wanted<T>(
    client: &mut SendResponse<Bytes>,
    work: impl Future<Output = T>,
) -> Option<T> {
    let mut work = std::pin::pin!(work);
    std::future::poll_fn(|task| match client.poll_reset(task) {
        Poll::Ready(_) => Poll::Ready(None),
        Poll::Pending => work.as_mut().poll(task).map(Some),
    })
    .await
}

pub async fn answer(
    mut request: Request<RecvStream>,
    mut client: SendResponse<Bytes>,
    pool: Arc<Pool>,
) {
    let prepared = while_wanted(&mut client, prepare(&mut request, &pool)).await;
    let Ready { mut worker, bytes, deadline, _memory } = match prepared {
        Some(Ok(ready)) => ready,
        Some(Err(status)) => return fail(&mut client, status),
        None => return,
    };
    let outcome = {
        let mut exchange = std::pin::pin!(exchange(&mut worker, &bytes));
        match timeout_at(deadline, &mut exchange).await {
            Ok(outcome) => outcome,
            // The worker is busy until it answers, whether or not anyone listens.
            Err(_) => (fail(&mut client, too_late()), exchange.await).1,
        }
    };
    let Ok((head, reply)) = outcome else {
        pool.lose();
        let cause = "the worker was lost, and may have run the call";
        return fail(&mut client, Status::new(Code::Unavailable, cause));
    };
    if head.code == 0 {
        pool.learn(request.uri().path(), head.cost);
    }
    pool.release(worker);
    drop((bytes, _memory));
    match head.code {
        0 => deliver(&mut client, reply, &pool).await,
        code => grpc::refuse(&mut client, code, &reply),
    }
}
