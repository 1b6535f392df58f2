//! The engine and every policy, for a SmartNIC's cores. It keeps no state that matters, so any signal
//! may end it.

#![forbid(unsafe_code)]

use std::process::ExitCode;
use std::sync::atomic::AtomicBool;

use lexopt::prelude::*;
use trimtab_engine::Engines;
use trimtab_link::window::{Farewell, Spec, VERSION, attend};
use trimtab_policy::{Entry, Subsystem};

const HELP: &str = "\
Runs Trimtab's policies for the host at the other end of a region. The host chooses them.
To upgrade it, start the new one: this one then exits.

Usage: trimtab-agent --link SPEC

Options:
      --link SPEC  file:PATH, or pci:ADDRESS[,bar=N][,doorbell=BAR:OFFSET:VALUE][,irq=/dev/uioN]
  -h, --help       Print help
  -V, --version    Print version";

/// `None` if there is nothing more to do.
fn arguments() -> Result<Option<Spec>, lexopt::Error> {
    let (mut parser, mut spec) = (lexopt::Parser::from_env(), None);
    while let Some(argument) = parser.next()? {
        match argument {
            Long("link") => spec = Some(parser.value()?.parse()?),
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
    spec.ok_or("--link SPEC is required".into()).map(Some)
}

struct Stock(Engines);

impl trimtab_policies::Shelf for Stock {
    fn stock<S: Subsystem>(&mut self, policies: &'static [Entry<S>]) {
        self.0 = std::mem::take(&mut self.0).with(policies);
    }
}

fn serve(spec: &Spec) -> Result<(), String> {
    let bus = spec.open().map_err(|error| error.to_string())?;
    eprintln!("waiting for a host on {spec}");
    let engines = || {
        eprintln!("a host has accepted this agent");
        let mut stock = Stock(Engines::default());
        trimtab_policies::stock(&mut stock);
        stock.0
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
