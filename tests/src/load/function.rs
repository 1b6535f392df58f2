//! A service that touches its memory at each call, and says what that cost.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::memory::PAGE;

#[derive(clap::Args)]
pub struct Args {
    address: SocketAddr,
    /// What a call touches. It holds as much again that none does.
    #[arg(long, default_value_t = 4)]
    mib: usize,
    /// Each call goes on to this service, after 250 ms.
    #[arg(long)]
    next: Option<SocketAddr>,
    /// What it sends there.
    #[arg(long, default_value_t = 1)]
    bytes: usize,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Report {
    /// The pages that it had to wait for.
    pub major_faults: i64,
    /// How often its hook has run.
    pub hooks: u64,
    /// The congestion window with which its connection to the next began.
    pub window: u32,
}

fn major_faults() -> i64 {
    // SAFETY: zeroes are a value of the structure, which the kernel only fills in.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &raw mut usage);
        usage.ru_majflt
    }
}

fn window(socket: &TcpStream) -> u32 {
    // SAFETY: as above, and the kernel writes at most `length` bytes.
    unsafe {
        let (mut info, mut length): (libc::tcp_info, _) =
            (std::mem::zeroed(), size_of::<libc::tcp_info>() as u32);
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            (&raw mut info).cast(),
            &raw mut length,
        );
        info.tcpi_snd_cwnd
    }
}

/// The report of each stage, from this one on.
pub fn call(mut socket: TcpStream, bytes: usize) -> Vec<Report> {
    socket
        .write_all(&vec![0; bytes])
        .and_then(|()| socket.shutdown(Shutdown::Write))
        .expect("a service");
    serde_json::from_str(&std::io::read_to_string(socket).expect("a reply")).expect("JSON")
}

pub fn run(args: &Args) -> ! {
    static HOOKS: AtomicU64 = AtomicU64::new(0);
    trimtab_hint::on_warm(|| _ = HOOKS.fetch_add(1, Relaxed)).expect("a thread");
    let mut memory = vec![0u8; args.mib << 21];
    memory.chunks_mut(PAGE).for_each(|page| page[..2].copy_from_slice(&[1, 2]));
    let listener = TcpListener::bind(args.address).expect("a free port");
    println!("ready");
    loop {
        let (mut client, _) = listener.accept().expect("a client");
        while client.read(&mut [0; PAGE]).is_ok_and(|length| length > 0) {}
        let before = major_faults();
        for page in memory[..args.mib << 20].chunks_mut(PAGE) {
            assert_eq!(std::hint::black_box(&page)[1], 2);
            page[0] = page[0].wrapping_add(1);
        }
        let mut reports = vec![Report {
            major_faults: major_faults() - before,
            hooks: HOOKS.load(Relaxed),
            window: 0,
        }];
        if let Some(next) = args.next {
            std::thread::sleep(Duration::from_millis(250));
            let socket = TcpStream::connect(next).expect("the next");
            reports[0].window = window(&socket);
            reports.extend(call(socket, args.bytes));
        }
        let _ = client.write_all(&serde_json::to_vec(&reports).expect("JSON"));
    }
}
