//! The process that undoes a journal when the daemon dies or hangs.
//!
//! Its standard input is a pipe on which the subsystem's thread writes a byte now and then. The end
//! of the pipe is the daemon's death, and silence is a hang. A daemon that comes back from a hang
//! finds the original values in the files, and starts from them.

use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use trimtab_policy::{Span, Time};

use super::{Whose, recover};

/// Not beginning with "trimtab", so that a `pkill trimtab` leaves it to do its work.
const NAME: &std::ffi::CStr = c"tt-guardian";
const BEAT: Span = Span::millis(200);
const SILENCE: Timespec = Timespec { tv_sec: 1, tv_nsec: 400_000_000 };

pub(super) struct Guardian {
    command: Command,
    child: Child,
    beat_at: Time,
    /// What each beat says: whether quotas stay as they are in a hang.
    pub keeps_quotas: bool,
}

impl Guardian {
    /// Runs this program again, which must pass `guard JOURNAL OWNER` on to [`guard`].
    pub fn start(journal: &Path, owner: u64) -> io::Result<Self> {
        let mut command = Command::new("/proc/self/exe");
        command.arg0(&*NAME.to_string_lossy()).arg("guard").arg(journal).arg(owner.to_string());
        command.stdin(Stdio::piped()).stdout(Stdio::null()).process_group(0);
        Ok(Self {
            child: Self::spawn(&mut command)?,
            command,
            beat_at: Time(0),
            keeps_quotas: false,
        })
    }

    fn spawn(command: &mut Command) -> io::Result<Child> {
        let child = command.spawn()?;
        child.stdin.iter().try_for_each(|pipe| rustix::io::ioctl_fionbio(pipe, true))?;
        Ok(child)
    }

    /// Says that the daemon is alive, and replaces a guardian that is not.
    pub fn beat(&mut self, now: Time) -> io::Result<()> {
        if now < self.beat_at {
            return Ok(());
        }
        self.beat_at = now + BEAT;
        let word = [u8::from(self.keeps_quotas)];
        let sent = self.child.stdin.as_mut().map(|pipe| pipe.write(&word));
        if sent
            .is_some_and(|sent| sent.is_err_and(|error| error.kind() == io::ErrorKind::BrokenPipe))
        {
            let _ = self.child.wait();
            self.child = Self::spawn(&mut self.command)?;
            // It minds silence only once it has heard a beat, and the daemon may hang before the next.
            self.child.stdin.iter_mut().try_for_each(|pipe| pipe.write_all(&word))?;
            tracing::warn!("the guardian had gone; started another");
        }
        Ok(())
    }
}

impl Drop for Guardian {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// The whole of the guardian's process.
pub fn guard(journal: &Path, owner: u64) {
    let _ = rustix::thread::set_name(NAME);
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
        // SAFETY: ignoring a signal runs no code of ours.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
    let (pipe, mut armed, mut words) = (io::stdin(), false, [0]);
    loop {
        let heard = poll(&mut [PollFd::new(&pipe, PollFlags::IN)], armed.then_some(&SILENCE));
        let (whose, event) = match heard.map(|ready| ready > 0) {
            Ok(false) if words == [1] => (Whose::Starved(owner), "hangs"),
            Ok(false) => (Whose::Hung(owner), "hangs"),
            Ok(true) if rustix::io::read(&pipe, &mut words) == Ok(0) => {
                (Whose::Dead(owner), "died")
            }
            _ => {
                armed = true;
                continue;
            }
        };
        armed = false;
        match recover(journal, whose) {
            Ok(count) => tracing::warn!("the daemon {event}; restored {count} settings"),
            Err(error) => tracing::error!("the daemon {event}; {error}"),
        }
        if matches!(whose, Whose::Dead(_)) {
            return;
        }
    }
}
