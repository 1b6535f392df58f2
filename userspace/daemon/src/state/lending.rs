//! Changes the top-level scheduler, for good or for as long as a client stays connected.

use anyhow::{Result, bail, ensure};
use tracing::error;
use trimtab_subsystem::Mode;
use trimtab_subsystem::choice::{Choice, KERNEL};
use trimtab_subsystem::control::Turn;

use super::State;
use crate::catalogue::DEFAULT;
use crate::config::Config;
use crate::service::Footing;

/// The last borrower of the top level, and what to go back to.
pub struct Loan {
    id: u64,
    original: Footing,
    /// What a trial compares that with.
    rival: Option<Footing>,
}

fn kernel() -> Choice {
    Choice { policy: KERNEL.to_owned(), ..Choice::default() }
}

/// What is in charge.
fn in_charge(footing: &Footing) -> Choice {
    footing.choice.clone().filter(|_| footing.mode != Mode::Observe).unwrap_or_else(kernel)
}

impl State {
    fn footing(&mut self) -> Result<Footing> {
        Ok(self.service(DEFAULT)?.footing())
    }

    fn stand(&mut self, footing: &Footing) -> Result<()> {
        let spare = Config::bare(self.catalogue)?;
        self.recorder.timeline.note(format!("{DEFAULT}: {} takes over", in_charge(footing).policy));
        self.service(DEFAULT)?.stand(footing, &spare)
    }

    /// The footing in which a choice is in charge.
    fn footing_for(&mut self, choice: &Choice) -> Result<Footing> {
        ensure!(
            !choice.is_kernel() || choice.params.is_empty(),
            "the kernel's scheduler takes no parameters"
        );
        Ok(match self.mode {
            _ if choice.is_kernel() => Footing { mode: Mode::Observe, ..self.footing()? },
            Mode::Observe => Footing { mode: Mode::Enforce, choice: Some(choice.clone()) },
            mode => Footing { mode, choice: Some(choice.clone()) },
        })
    }

    /// A daemon that observes goes on observing, and one that had stood aside for the kernel comes back.
    fn swap_top(&mut self, choice: &Choice) -> Result<Choice> {
        let present = self.footing()?;
        if choice.is_kernel() || (present.mode == Mode::Observe && self.mode != Mode::Observe) {
            let next = self.footing_for(choice)?;
            return self.stand(&next).map(|()| in_charge(&present));
        }
        self.service(DEFAULT)?.swap(None, choice)
    }

    pub fn swap(
        &mut self,
        subsystem: &str,
        enclave: Option<&str>,
        choice: &Choice,
    ) -> Result<Choice> {
        if subsystem != DEFAULT || enclave.is_some() {
            return self.service(subsystem)?.swap(enclave, choice);
        }
        // An operator's word outlasts a borrower's, and means the same on either side of a trial.
        if let Some(Loan { original, rival: Some(_), .. }) = &self.loan
            && original.mode == Mode::Observe
        {
            self.stand(&original.clone())?;
        }
        self.swap_top(choice).inspect(|_| self.loan = None)
    }

    fn open_loan(&mut self, present: Footing, rival: Option<Footing>) -> u64 {
        self.loans += 1;
        let original = self.loan.take().map_or(present, |earlier| earlier.original);
        self.loan = Some(Loan { id: self.loans, original, rival });
        self.loans
    }

    pub fn lend(&mut self, choice: &Choice) -> Result<u64> {
        let present = self.footing()?;
        self.swap_top(choice).map(|_| self.open_loan(present, None))
    }

    /// Changes nothing yet. Returns the loan, and what is in charge.
    pub fn begin_trial(&mut self, choice: &Choice) -> Result<(u64, Choice)> {
        ensure!(
            self.loan.is_none(),
            "another trial or scx_trimtab has the scheduler; stop that first"
        );
        let (present, rival) = (self.footing()?, self.footing_for(choice)?);
        Ok((self.open_loan(present.clone(), Some(rival)), in_charge(&present)))
    }

    pub fn take_turn(&mut self, id: u64, turn: Turn) -> Result<()> {
        let Some(Loan { original, rival: Some(rival), .. }) =
            self.loan.as_ref().filter(|it| it.id == id)
        else {
            bail!("someone has changed the policy meanwhile, and that stands");
        };
        let next = if turn == Turn::Present { original } else { rival }.clone();
        self.stand(&next).map(|()| _ = self.loan.take_if(|_| turn == Turn::Keep))
    }

    pub fn end_loan(&mut self, id: u64) {
        let loan = self.loan.take_if(|it| it.id == id);
        self.take_back(loan);
    }

    pub(super) fn take_back(&mut self, loan: Option<Loan>) {
        if let Some(Loan { original, .. }) = loan
            && let Err(cause) = self.stand(&original)
        {
            error!("cannot go back to {}: {cause:#}", in_charge(&original).policy);
        }
    }
}
