//! Keeps the scheduler attached, and offers each of its enclaves as a seat.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixListener;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use tracing::{error, info, warn};
use trimtab_machinery::board::{ENCLAVES, Notice, Reserve};
use trimtab_machinery::station::Standing;
use trimtab_machinery::topology::Topology;
use trimtab_machinery::{Backoff, crew, now};
use trimtab_policy::sched::{Plan, Sched, User};
use trimtab_policy::{Span, Time};
use trimtab_subsystem::text::plain;
use trimtab_subsystem::trial::{PATIENCE, Tried};
use trimtab_subsystem::{Mode, Seats};

use crate::census::find_user;
use crate::config::Division;
use crate::favouring::Favouring;
use crate::mechanism::{Bounds, Enclave, Exit, HintPages, MAX_ENCLAVES, Scheduler, Territory};
use crate::rehearsal::first_plan;

/// What lasts while the subsystem is off, or restarts.
#[derive(Default)]
pub struct History {
    pub hint_socket: Option<UnixListener>,
    hints: Option<HintPages>,
    pub attachments: u64,
    pub ejections: u64,
    /// Why the scheduler was last taken off or could not come back.
    pub last_exit: Option<String>,
}

pub struct Attachment {
    pub mode: Mode,
    pub history: Rc<RefCell<History>>,
    pub scheduler: Option<Scheduler>,
    /// By seat, the name and the first plan of the policy that was last given it.
    pub seated: BTreeMap<usize, (String, Plan)>,
    division: Option<(Bounds, Division)>,
    _reserves: Vec<Notice<Reserve>>,
    backoff: Backoff,
    retry_at: Option<Time>,
}

impl Attachment {
    pub fn new(mode: Mode, history: Rc<RefCell<History>>) -> Self {
        let (scheduler, seated, division, retry_at) = Default::default();
        let backoff = Backoff::new(Span::secs(1), Span::secs(60));
        Self {
            mode,
            history,
            scheduler,
            seated,
            division,
            _reserves: Vec::new(),
            backoff,
            retry_at,
        }
    }

    pub fn enclave(&self, index: usize) -> Option<&Arc<Enclave>> {
        self.scheduler.as_ref()?.enclaves().get(index)
    }

    /// The last plan of a seat's policy.
    pub fn plan(&self, seat: usize) -> Option<Plan> {
        let revised = self.enclave(seat).and_then(|enclave| Some(enclave.plan()?.0));
        revised.or_else(|| Some(self.seated.get(&seat)?.1.clone()))
    }

    /// As it was when a seat's policy first named the user.
    pub fn user_id(&self, seat: usize, user: &User) -> Option<u32> {
        self.enclave(seat).and_then(|it| it.user_id(user)).unwrap_or_else(|| find_user(user))
    }

    pub fn topology(&self) -> Result<Topology> {
        let attached = self.scheduler.as_ref().map(|scheduler| scheduler.topology().clone());
        Ok(attached.map_or_else(Topology::read, Ok)?)
    }

    pub fn configure(&mut self, bounds: Bounds, division: Division) -> Result<()> {
        let same = self.division.as_ref().is_some_and(|(_, old)| old.seats_like(&division));
        match &mut self.scheduler {
            Some(scheduler) if !same => {
                scheduler.divide_among(&division.enclaves, &division.engines)?
            }
            None if self.mode != Mode::Observe => self.attach(bounds, &division)?,
            _ => {}
        }
        for scheduler in self.scheduler.iter() {
            scheduler.set_bounds(bounds);
            scheduler.set_lenders(&division.lenders);
        }
        let enclaves = division.enclaves.iter().filter(|_| self.mode != Mode::Observe);
        let post =
            |it: &Territory| ENCLAVES.post(Reserve { cgroups: it.cgroups.clone(), cpus: it.cpus });
        self._reserves = enclaves.map(post).collect();
        self.division = Some((bounds, division));
        Ok(())
    }

    fn attach(&mut self, bounds: Bounds, division: &Division) -> Result<()> {
        let history = &mut *self.history.borrow_mut();
        let mut scheduler = Scheduler::attach(bounds, &division.enclaves, history.hints.as_ref())?;
        if division.engines.iter().any(|count| *count > 1) {
            scheduler.divide_among(&division.enclaves, &division.engines)?;
        }
        scheduler.set_lenders(&division.lenders);
        if history.hints.is_none() {
            let pages = scheduler.hint_pages()?;
            if let Some(socket) = history.hint_socket.take() {
                let pages = pages.try_clone()?;
                // In no crew, since it outlasts each.
                let thread = std::thread::Builder::new().name("trimtab-hints".into());
                thread.spawn(move || pages.serve(&socket))?;
            }
            history.hints = Some(pages);
        }
        (self.scheduler, self.retry_at) = (Some(scheduler), None);
        history.attachments += 1;
        Ok(())
    }

    fn reattach(&mut self) {
        let Some((bounds, division)) = self.division.clone() else { return };
        match self.attach(bounds, &division) {
            Ok(()) => info!("the scheduler is attached again"),
            Err(cause) => {
                let pause = self.backoff.next(now());
                warn!("{cause:#}; trying again in {pause}");
                self.history.borrow_mut().last_exit = Some(format!("{cause:#}"));
                self.retry_at = Some(now() + pause);
            }
        }
    }

    fn on_exit(&mut self, exit: &Exit) -> Result<()> {
        (self.scheduler, self.seated) = Default::default();
        let history = &mut *self.history.borrow_mut();
        history.last_exit = Some(exit.reason.clone());
        if exit.restart {
            info!("the kernel detached the scheduler: {}", exit.reason);
            self.retry_at = Some(now());
            return Ok(());
        }
        history.ejections += 1;
        exit.dump
            .lines()
            .take(200)
            .filter(|line| !line.is_empty())
            .for_each(|line| warn!("  {}", plain(line)));
        let ejected = format!("the kernel ejected the scheduler: {}", plain(&exit.reason));
        if self.mode == Mode::Scx {
            bail!(ejected);
        } else if exit.fault {
            let pause = self.backoff.next(now());
            error!("{ejected}; attaching again in {pause}");
            self.retry_at = Some(now() + pause);
        } else {
            error!("{ejected}; someone asked for that, so it stays off until `trimtab reload`");
        }
        Ok(())
    }
}

impl Seats<Sched> for Attachment {
    type Link = Favouring;
    const MOST: usize = MAX_ENCLAVES;
    const URGENT: bool = true;
    const THREAD: &str = "trimtab-sched";

    fn seating(&self) -> Result<u64, &'static str> {
        match self.scheduler.is_some() || self.mode == Mode::Observe {
            true => Ok(self.history.borrow().attachments),
            false => Err("the scheduler is not attached"),
        }
    }

    fn open(
        &mut self,
        seat: usize,
        tried: &Tried<Sched>,
        recording: bool,
    ) -> Result<Option<Favouring>> {
        let plan = first_plan(tried)?;
        self.seated.insert(seat, (tried.name.clone(), plan.clone()));
        if self.mode == Mode::Observe {
            return Ok(None);
        }
        let enclave = Arc::clone(self.enclave(seat).context("the scheduler has no such enclave")?);
        let (session, process) =
            (enclave.open(&tried.name, recording)?, tried.program.handle().cloned());
        Ok(Some(Favouring::new(session, enclave, process, tried.name.clone())))
    }

    fn await_start(&self, seat: usize) -> Result<()> {
        self.enclave(seat).map_or(Ok(()), |enclave| enclave.await_start(PATIENCE))?;
        // So that the hooks which its plan needs are there when a swap returns.
        self.scheduler.iter().for_each(Scheduler::take_notices);
        Ok(())
    }

    /// The rest of it is in the enclave's own figures.
    fn standing(&self, seat: usize) -> Standing {
        let mut standing = Standing::default();
        standing.fallback = self.enclave(seat).is_some_and(|enclave| enclave.is_fallback());
        standing.fallbacks = self.enclave(seat).map_or(0, |enclave| enclave.fallbacks());
        standing
    }

    fn ejections(&self) -> u64 {
        self.history.borrow().ejections
    }

    fn gives_up_on(&self, seat: usize) -> bool {
        let hangs = self.enclave(seat).is_some_and(|enclave| enclave.abandon_if_hung(PATIENCE));
        if let Some((name, _)) = self.seated.get(&seat).filter(|_| hangs) {
            warn!("{name}: the policy hangs; the built-in plan runs");
        }
        hangs
    }

    fn is_outdated(&self, seat: usize) -> bool {
        let classes = self.plan(seat).into_iter().flat_map(|plan| plan.classes);
        classes
            .flat_map(|class| class.users.0)
            .any(|user| self.user_id(seat, &user) != find_user(&user))
    }

    fn is_dormant(&self) -> bool {
        self.scheduler.as_ref().is_some_and(|it| it.enclaves().iter().all(|it| it.is_silent()))
    }

    fn after_recording(&self, seat: usize) -> Result<Box<dyn FnOnce() + Send>> {
        let enclave = self.enclave(seat).context("there is nothing to record while observing")?;
        let enclave = Arc::downgrade(enclave);
        Ok(Box::new(move || enclave.upgrade().iter().for_each(|enclave| enclave.stop_watching())))
    }

    fn doorbell(&self) -> Option<BorrowedFd<'_>> {
        self.scheduler.as_ref().map(Scheduler::notices)
    }

    fn tend(&mut self) -> Result<Option<Time>> {
        crew::checkpoint();
        self.scheduler.iter().for_each(Scheduler::take_notices);
        if let Some(exit) = self.scheduler.as_ref().and_then(Scheduler::exit) {
            self.on_exit(&exit)?;
        }
        if self.retry_at.is_some_and(|at| at <= now()) {
            self.reattach();
        }
        let Some(scheduler) = &self.scheduler else { return Ok(self.retry_at) };
        if scheduler.follow_at().is_some_and(|at| at <= now())
            && let Err(cause) = scheduler.follow_cgroups()
        {
            warn!("{cause}");
        }
        Ok(scheduler.follow_at())
    }
}
