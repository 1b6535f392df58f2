//! What one run of `trimtab` takes.

use std::process::{Command, Stdio};

use crate::guest::read;
use crate::load::now;

const ERRORS: &str = "/tmp/errors";

pub struct Cost {
    pub wall_ms: f64,
    pub cpu_ms: f64,
    pub peak_mib: f64,
}

impl Cost {
    /// It must exit with `code`.
    pub fn of(args: &[&str], code: i32) -> Self {
        let (began, mut command) = (now(), Command::new("trimtab"));
        let errors = std::fs::File::create(ERRORS).expect("a file");
        let child = command.args(args).stdout(Stdio::null()).stderr(errors).spawn();
        let (pid, mut status) = (child.expect("trimtab").id() as i32, 0);
        // SAFETY: zeros are a valid rusage, and both pointers are valid for the length of the call.
        let usage = unsafe {
            let mut usage: libc::rusage = std::mem::zeroed();
            libc::wait4(pid, &raw mut status, 0, &raw mut usage);
            usage
        };
        assert_eq!(status, code << 8, "{args:?}: {}", read(ERRORS));
        let ms = |time: libc::timeval| time.tv_sec as f64 * 1e3 + time.tv_usec as f64 / 1e3;
        Self {
            wall_ms: (now() - began) as f64 / 1e6,
            cpu_ms: ms(usage.ru_utime) + ms(usage.ru_stime),
            peak_mib: usage.ru_maxrss as f64 / 1024.0,
        }
    }
}
