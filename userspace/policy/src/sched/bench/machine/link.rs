//! Lines to the machine's program, and back. `bpf/bench/machine.c` has the other end.

use std::io::{BufRead, BufReader, BufWriter, Write};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};

use zerocopy::{Immutable, IntoBytes};

pub struct Link {
    child: Child,
    to: BufWriter<ChildStdin>,
    from: BufReader<ChildStdout>,
    line: String,
}

/// A structure of the ABI, as it travels.
pub fn words(it: &(impl IntoBytes + Immutable + ?Sized)) -> impl Iterator<Item = u64> {
    it.as_bytes().chunks(8).map(|bytes| {
        let mut word = 0u64;
        word.as_mut_bytes()[..bytes.len()].copy_from_slice(bytes);
        word
    })
}

impl Link {
    pub fn open(mut command: Command) -> Result<Self, String> {
        let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let program = command.get_program().display();
        let mut child = spawned
            .map_err(|error| format!("cannot start the bench's machine, {program}: {error}"))?;
        let (to, from) =
            (child.stdin.take().expect("a pipe"), child.stdout.take().expect("a pipe"));
        Ok(Self { child, to: BufWriter::new(to), from: BufReader::new(from), line: String::new() })
    }

    /// If the machine has ended, the next question says so.
    pub fn tell(&mut self, command: &str, numbers: impl IntoIterator<Item = u64>) {
        let _ = write!(self.to, "{command}");
        numbers.into_iter().for_each(|number| _ = write!(self.to, " {number}"));
        let _ = writeln!(self.to);
    }

    /// Fails unless the reply has at least so many numbers.
    pub fn ask(
        &mut self,
        command: &str,
        numbers: impl IntoIterator<Item = u64>,
        least: usize,
    ) -> Result<Vec<u64>, String> {
        self.tell(command, numbers);
        self.line.clear();
        let _ = self.to.flush().and_then(|()| self.from.read_line(&mut self.line));
        let reply =
            self.line.split_ascii_whitespace().map(str::parse).collect::<Result<Vec<_>, _>>();
        reply.ok().filter(|reply| reply.len() >= least && self.line.ends_with('\n')).ok_or_else(
            || format!("the bench's machine did not answer `{command}`; is it of this release?"),
        )
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
