//! One interface while packets are paced on it.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::Duration;

use trimtab_machinery::journal::{Journal, Part, Setting};
use trimtab_machinery::{Result, crew, qdisc};

use super::kernel::Kernel;
use super::place::in_the_way;

/// A NIC may take seconds over its queues, and the mechanism waits only this long for them.
const PATIENCE: Duration = Duration::from_millis(50);

pub struct Link {
    name: String,
    pub index: u32,
    _programs: Vec<OwnedFd>,
    /// The outcome of giving it fq, while a thread does that.
    grafting: Option<Receiver<io::Result<()>>>,
}

impl Link {
    /// With `inbound`, what it receives is counted too.
    pub fn attach(kernel: &Kernel, (name, index): (&str, u32), inbound: bool) -> io::Result<Self> {
        let _programs = kernel.pace(index, inbound)?;
        Ok(Self { name: name.to_owned(), index, _programs, grafting: None })
    }

    fn root_qdisc(&self) -> Setting {
        Setting::new(Path::new(&format!("the root qdisc of {}", self.name)), None)
            .part(Part::Qdisc(self.index))
    }

    /// Says why not, if it does not pace yet.
    pub fn make_it_pace(&mut self, journal: &mut Journal) -> Result<Option<String>> {
        let failure =
            |error: io::Error| format!("{} cannot be given the qdisc fq: {error}", self.name);
        let grafting = match self.grafting.take().ok_or_else(|| qdisc::read(self.index)) {
            Ok(grafting) => grafting,
            Err(Err(error)) => return Ok(Some(failure(error))),
            Err(Ok(root)) if root.paces => return Ok(None),
            Err(Ok(root)) if root.is_in_the_way() => {
                return Ok(Some(in_the_way(&self.name, &root).to_string()));
            }
            Err(Ok(_)) => {
                let (setting, (done, outcome)) = (self.root_qdisc(), channel());
                journal.intend(&setting, qdisc::DEFAULT, qdisc::OURS)?;
                let graft = move || _ = done.send(setting.write(qdisc::OURS, true));
                if let Err(error) = crew::spawn("trimtab-qdisc", graft) {
                    return Ok(Some(failure(error)));
                }
                outcome
            }
        };
        Ok(match grafting.recv_timeout(PATIENCE) {
            Err(RecvTimeoutError::Timeout) => {
                self.grafting = Some(grafting);
                Some(format!("{} is still being given the qdisc fq", self.name))
            }
            outcome => outcome.ok().and_then(io::Result::err).map(failure),
        })
    }

    pub fn restore(self, journal: &mut Option<Journal>) -> Result<()> {
        let setting = self.root_qdisc();
        drop(self);
        journal.as_mut().map_or(Ok(()), |journal| journal.restore(&[&setting]))
    }
}

/// A restore must not be overtaken by a graft.
impl Drop for Link {
    fn drop(&mut self) {
        self.grafting.take().map(|outcome| outcome.recv());
    }
}
