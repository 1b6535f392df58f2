//! The engine, every policy and the card's end of the streams, for a SmartNIC's cores. It keeps no state
//! that matters, so any signal may end it.

#![forbid(unsafe_code)]

mod listening;
mod services;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::atomic::AtomicBool;

use lexopt::prelude::*;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use trimtab_engine::Engines;
use trimtab_link::window::{Desk, Farewell, Plug, Pump, Reply, Spec, VERSION, attend};
use trimtab_policy::{Entry, Subsystem};

const HELP: &str = "\
Runs Trimtab's policies for the host at the other end of a region. The host chooses them,
and says which of its folders and ports the card may use.
To upgrade it, start the new one: this one then exits.

Usage: trimtab-agent --link SPEC [--folder DIR]

Options:
      --link SPEC   file:PATH, or pci:ADDRESS[,bar=N][,doorbell=BAR:OFFSET:VALUE][,irq=/dev/uioN]
      --folder DIR  Where the sockets for mounting go [default: /run/trimtab-agent]
  -h, --help        Print help
  -V, --version     Print version";

/// `None` if there is nothing more to do.
fn arguments() -> Result<Option<(Spec, PathBuf)>, lexopt::Error> {
    let (mut parser, mut spec) = (lexopt::Parser::from_env(), None);
    let mut folder = PathBuf::from("/run/trimtab-agent");
    while let Some(argument) = parser.next()? {
        match argument {
            Long("link") => spec = Some(parser.value()?.parse()?),
            Long("folder") => folder = parser.value()?.into(),
            Short('h') | Long("help") => return Ok((println!("{HELP}"), None).1),
            Short('V') | Long("version") => {
                println!(
                    "trimtab-agent {}, with version {VERSION} of the link",
                    env!("CARGO_PKG_VERSION")
                );
                return Ok(None);
            }
            _ => return Err(argument.unexpected()),
        }
    }
    spec.ok_or("--link SPEC is required".into()).map(|spec| Some((spec, folder)))
}

struct Stock(Engines);

impl trimtab_policies::Shelf for Stock {
    fn stock<S: Subsystem>(&mut self, policies: &'static [Entry<S>]) {
        self.0 = std::mem::take(&mut self.0).with(policies);
    }
}

struct Session<'a> {
    engines: Engines,
    folder: &'a Path,
    pump: Option<Pump>,
}

impl Desk for Session<'_> {
    fn request(&mut self, channel: usize, request: &[u8], reply: Reply) {
        self.engines.request(channel, request, reply);
    }

    fn plug(&mut self, plug: Plug) {
        let started = plug.start(services::Services::new(self.folder));
        self.pump =
            started.inspect_err(|cause| eprintln!("cannot start the streams: {cause}")).ok();
    }
}

fn serve((spec, folder): &(Spec, PathBuf)) -> Result<(), String> {
    let bus = spec.open().map_err(|error| error.to_string())?;
    // Each stream and each client has a descriptor.
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    eprintln!("waiting for a host on {spec}");
    let engines = || {
        eprintln!("a host has accepted this agent");
        let mut stock = Stock(Engines::default());
        trimtab_policies::stock(&mut stock);
        Session { engines: stock.0, folder, pump: None }
    };
    match attend(&bus, &AtomicBool::new(false), engines) {
        Farewell::Mismatch(cause) => return Err(cause),
        Farewell::Replaced | Farewell::Stopped => eprintln!("a newer agent has taken over"),
    }
    Ok(())
}

fn main() -> ExitCode {
    let (cause, code) = match arguments().map(|spec| spec.as_ref().map_or(Ok(()), serve)) {
        Ok(Ok(())) => return ExitCode::SUCCESS,
        Ok(Err(cause)) => (cause, 1),
        Err(usage) => (format!("{usage}; see --help"), 2),
    };
    eprintln!("error: {cause}");
    ExitCode::from(code)
}
