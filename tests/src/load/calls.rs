//! Wave's mix as gRPC calls: the workers, and a client that sends on time whatever is outstanding.

use std::io::Write;
use std::net::{SocketAddr, TcpListener};
use std::os::unix::net::UnixStream;
use std::sync::mpsc;
use std::time::Duration;

use bytes::Bytes;
use h2::client::SendRequest;
use rand::{Rng, SeedableRng, rngs::SmallRng};
use rand_distr::Exp1;
use serde::{Deserialize, Serialize};
use trimtab_front::Front;
use trimtab_worker::{Call, Code, Status, Workers};

use super::{Latency, Work, become_realtime, now, sleep_until, small_thread};

const WARM_UP: u64 = 50_000_000;
const CONNECTIONS: usize = 4;

#[derive(clap::Args)]
pub struct Serve {
    #[arg(long, default_value_t = 32)]
    workers: usize,
    /// Runs the front end in this process, with no card.
    #[arg(long)]
    front: Option<SocketAddr>,
}

fn handle(call: &Call<'_>, work: Work) -> Result<Vec<u8>, Status> {
    match call.method {
        "/t/Short" => work.run(10_000),
        "/t/Long" => work.run(10_000_000),
        "/t/Echo" => return Ok(call.request.to_vec()),
        "/t/Hold" => {
            println!("holds {}", String::from_utf8_lossy(call.request));
            while std::path::Path::new("/tmp/hold").exists() {
                std::thread::sleep(Duration::from_millis(5));
            }
        }
        _ => return Err(Status::new(Code::Unimplemented, "no such méthod, 100%")),
    }
    Ok(format!("{:?} {}", call.class, call.deadline.is_some()).into_bytes())
}

pub fn serve(args: &Serve) -> ! {
    let (workers, work) = (&*Box::leak(Box::new(Workers::new("kv"))), Work::calibrate());
    let front = args.front.map(|address| {
        let listener = TcpListener::bind(address).expect("a free port");
        Front::start(listener, Duration::from_micros(500)).expect("a front end")
    });
    for _ in 0..args.workers {
        let socket = front.as_ref().map(|front| {
            let (ours, theirs) = UnixStream::pair().expect("sockets");
            front.hire(theirs).map(|()| ours).expect("a worker")
        });
        small_thread(move || match socket {
            Some(socket) => _ = workers.serve_on(&socket, |call| handle(call, work)),
            None => panic!("{}", workers.serve(|call| handle(call, work))),
        });
    }
    println!("ready");
    std::io::stdout().flush().expect("a reader");
    loop {
        std::thread::park();
    }
}

#[derive(clap::Args)]
pub struct Args {
    address: SocketAddr,
    /// Calls a second.
    #[arg(long)]
    rate: f64,
    #[arg(long, default_value_t = 0.3)]
    seconds: f64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    pub short: Latency,
    pub long: Latency,
    pub failed: usize,
}

/// Whether it ends with a status of 0.
async fn call(server: SendRequest<Bytes>, method: &str) -> Result<bool, h2::Error> {
    let request = http::Request::post(format!("http://card/t/{method}"))
        .header("content-type", "application/grpc")
        .header("grpc-timeout", "1S");
    let (response, mut body) =
        server.ready().await?.send_request(request.body(()).expect("a request"), false)?;
    body.send_data(Bytes::from_static(b"\0\0\0\0\x08some key"), true)?;
    let mut reply = response.await?.into_body();
    while let Some(chunk) = reply.data().await {
        let length = chunk?.len();
        reply.flow_control().release_capacity(length)?;
    }
    Ok(reply.trailers().await?.is_some_and(|it| it["grpc-status"] == "0"))
}

pub fn run(args: &Args) -> Report {
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_io().build().expect("threads");
    let connect = async || {
        let socket = tokio::net::TcpStream::connect(args.address).await.expect("a front end");
        socket.set_nodelay(true).expect("TCP");
        let (server, connection) = h2::client::handshake(socket).await.expect("HTTP/2");
        tokio::spawn(connection);
        server
    };
    let servers = [(); CONNECTIONS].map(|()| runtime.block_on(connect()));
    for method in ["Short", "Long"] {
        runtime.block_on(call(servers[0].clone(), method)).expect("a first call");
    }

    become_realtime();
    let (mut random, (results, gathered)) = (SmallRng::seed_from_u64(1), mpsc::channel());
    let start = now() + WARM_UP;
    let (mut due, end) = (now(), start + (args.seconds * 1e9) as u64);
    // Every two hundredth is long, so that each run has the same share of them.
    for (index, server) in servers.iter().cycle().enumerate() {
        due += (random.sample::<f64, _>(Exp1) * 1e9 / args.rate) as u64;
        if due >= end {
            break;
        }
        sleep_until(due);
        let (server, results, long) = (server.clone(), results.clone(), index % 200 == 199);
        runtime.spawn(async move {
            let passed = call(server, if long { "Long" } else { "Short" }).await;
            let _ =
                (due >= start).then(|| results.send((long, passed.unwrap_or(false), now() - due)));
        });
    }
    drop(results);
    let all: Vec<(bool, bool, u64)> = gathered.into_iter().collect();
    let latency = |long| all.iter().filter(|it| it.0 == long).map(|it| it.2).collect();
    Report {
        short: latency(false),
        long: latency(true),
        failed: all.iter().filter(|it| !it.1).count(),
    }
}
