//! The front end and its workers, with Python's gRPC as the client.

use trimtab_tests::cards::{CALLS, Card};
use trimtab_tests::daemon::Daemon;
use trimtab_tests::guest::{AS_NOBODY, Process, sh, wait_until, write};
use trimtab_tests::load::calls::Report;

fn await_workers(card: &Card, count: u64) {
    wait_until("the workers", || card.status()["services"][0]["open"] == count);
}

/// It prints the end of each call in turn.
fn client(card: &Card, calls: &str) -> Process {
    let script = format!(
        "import grpc
channel = grpc.insecure_channel('127.0.0.1:50051')
def call(method, request=b'', timeout=None):
    try:
        reply = channel.unary_unary('/t/' + method)(request, timeout=timeout)
        print('echo' if request and reply == request else reply.decode(), flush=True)
    except grpc.RpcError as error:
        print(error.code().name, error.details(), flush=True)
{calls}"
    );
    write("/tmp/client.py", &script);
    Process::spawn(&card.enter("python3 /tmp/client.py"))
}

#[test(CARDS)]
fn calls_reach_the_workers_of_the_user_that_the_config_names() {
    let card = Card::new("nic");
    let (daemon, _agent) = (Daemon::with_config(&card.config(CALLS)), card.agent());
    card.await_ready();
    let mut stranger =
        Process::spawn(&format!("{AS_NOBODY} trimtab-load workers --workers 1 2>&1"));
    assert!((0..4).any(|_| stranger.line().contains("Permission denied")));
    daemon.reload(&card.config(&format!("{CALLS}user = 'nobody'"))).ok();
    let workers = Process::ready(&format!("{AS_NOBODY} trimtab-load workers --workers 2"));
    await_workers(&card, 2);
    let load = "trimtab-load calls 127.0.0.1:50051 --rate 1000 --seconds 0.3";
    let report: Report = sh(&card.enter(load)).json();
    assert!(report.failed == 0 && report.short.count > 200 && report.long.count > 0, "{report:?}");
    drop(workers);
    await_workers(&card, 0);
    daemon.stop();
}

#[test(GRPC)]
fn a_stock_client_gets_replies_classes_deadlines_and_statuses() {
    let card = Card::new("nic");
    let (daemon, _agent) = (Daemon::with_config(&card.config(CALLS)), card.agent());
    card.await_ready();
    assert!(client(&card, "call('Echo')").line().starts_with("UNAVAILABLE no worker"));
    let _workers = Process::ready("trimtab-load workers --workers 2");
    await_workers(&card, 2);
    write("/tmp/hold", "");
    let calls = "call('Echo', bytes(range(256)) * 4096); call('Echo', bytes(5 << 20)); call('None')\n\
        call('Short'); call('Short', timeout=60); call('Long'); call('Long'); call('Hold', timeout=0.2)";
    let said = client(&card, calls).rest();
    let expected = [
        "echo",
        "RESOURCE_EXHAUSTED the request is over 4 MiB",
        "UNIMPLEMENTED no such méthod, 100%",
        "Normal false",
        "Latency true",
        "Normal false",
        "Batch false",
        "DEADLINE_EXCEEDED",
    ];
    assert!(
        said.lines().count() == 8 && said.lines().zip(expected).all(|(a, b)| a.starts_with(b)),
        "{said}"
    );
    sh("rm /tmp/hold").ok();
    daemon.stop();
}

#[test(GRPC)]
fn a_call_in_flight_fails_cleanly_when_the_card_the_host_or_the_worker_dies_and_never_runs_again() {
    let card = Card::new("nic");
    let (mut daemon, mut agent) =
        (Some(Daemon::with_config(&card.config(CALLS))), Some(card.agent()));
    let mut workers = Process::ready("trimtab-load workers --workers 2");
    for victim in ["card", "host"] {
        await_workers(&card, 2);
        write("/tmp/hold", "");
        let mut caller = client(&card, &format!("call('Hold', b'{victim}')"));
        assert_eq!(workers.line(), format!("holds {victim}"));
        if victim == "card" {
            agent.take();
            agent = Some(card.agent());
        } else {
            daemon.take();
            daemon = Some(Daemon::with_config(&card.config(CALLS)));
        }
        assert!(caller.line().starts_with("UNAVAILABLE"));
        sh("rm /tmp/hold").ok();
        wait_until("a new session", || card.status()["services"][0]["received_bytes"] == 0);
    }
    await_workers(&card, 2);
    assert_eq!(client(&card, "call('Hold', b'last')").line(), "Normal false");
    assert_eq!(workers.line(), "holds last");

    write("/tmp/hold", "");
    let mut caller = client(&card, "call('Hold', b'worker')");
    assert_eq!(workers.line(), "holds worker");
    drop(workers);
    assert!(caller.line().starts_with("UNAVAILABLE the worker was lost"));
    sh("rm /tmp/hold").ok();
    daemon.into_iter().for_each(Daemon::stop);
}
