//! Lets a service refresh its connections and its data just before it is called.

use std::io::{self, ErrorKind, Read};
use std::os::unix::net::UnixStream;
use std::time::Duration;

/// Where the daemon listens while `warm` is on. It writes a byte each time that it warms the peer's cgroup.
pub const WARM_SOCKET: &str = "/run/trimtab/warm.sock";

/// How often a daemon that is away, or that does not warm this process, is asked again.
const RETRY: Duration = Duration::from_secs(5);

/// Runs a hook on a thread of its own each time that Trimtab has warmed this process.
///
/// The call may come while the hook runs, or never. Without the daemon the hook is never run.
///
/// ```no_run
/// trimtab_hint::on_warm(|| println!("reconnect, and read the cache again"))?;
/// # std::io::Result::Ok(())
/// ```
pub fn on_warm(mut hook: impl FnMut() + Send + 'static) -> io::Result<()> {
    let listen = move || {
        loop {
            let mut socket = UnixStream::connect(WARM_SOCKET).ok();
            // Several bytes at once are for one run, since it has fallen behind.
            while let Some(heard) = socket.as_mut().map(|it| it.read(&mut [0; 64])) {
                match heard.map_err(|error| error.kind()) {
                    Ok(1..) => hook(),
                    Err(ErrorKind::Interrupted) => {}
                    _ => socket = None,
                }
            }
            std::thread::sleep(RETRY);
        }
    };
    std::thread::Builder::new().name("trimtab-hook".into()).spawn(listen).map(drop)
}
