//! What the daemon's loop owns, and what each request does to it.

mod inquiry;
mod lending;

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use anyhow::{Context, Result};
use sd_notify::NotifyState;
use tracing::{error, info, warn};
use trimtab_cards::Cards;
use trimtab_link::window::CHANNELS;
use trimtab_machinery::{heap, journal, now};
use trimtab_policy::{Pattern, Time, did_you_mean};
use trimtab_subsystem::text::plain;
use trimtab_subsystem::{Home, Mode, Policies, Seats, unmatched};
use trimtab_watch::Watcher;

use crate::catalogue::{Catalogue, DEFAULT, SUBSYSTEMS, Visitor};
use crate::cgroup_status::Ledger;
use crate::config::{Config, Source};
use crate::desk::Desk;
use crate::metrics::Endpoint;
use crate::offload::Offload;
use crate::recorder::Recorder;
use crate::service::{Service, Surroundings};
use crate::status::Status;
use crate::supervisor::Supervisor;
use crate::watch_config::Metrics;
use inquiry::watching;
use lending::Loan;

pub struct State {
    /// In the order of the list.
    services: Vec<Box<dyn Service>>,
    pub stopping: bool,
    /// For each, why the host cannot run it although the config names it.
    lacks: Vec<Option<String>>,
    offload: Offload,
    cards: Cards,
    source: Source,
    catalogue: Catalogue,
    desk: Desk<Self>,
    metrics: Option<Endpoint>,
    metrics_config: Option<Metrics>,
    /// Those of the sections that are no subsystem's.
    own_patterns: Vec<(String, Pattern)>,
    ledger: Ledger,
    mode: Mode,
    /// Or why this host cannot have one.
    watcher: Result<Watcher, String>,
    recorder: Recorder,
    loan: Option<Loan>,
    loans: u64,
}

/// The fallbacks and the ejections so far.
fn lapses(services: &[Box<dyn Service>]) -> [u64; 2] {
    services.iter().map(|it| it.lapses()).fold([0; 2], |sum, it| [sum[0] + it[0], sum[1] + it[1]])
}

pub fn tell_systemd(states: &[NotifyState<'_>]) {
    let _ = sd_notify::notify(false, states);
}

/// Gives each subsystem a supervisor, and its channels on the link.
struct Hiring(Surroundings, Vec<Result<Box<dyn Service>>>);

impl Visitor for Hiring {
    fn visit<H: Home>(&mut self, policies: Policies<H>) {
        let supervisor = Supervisor::<H>::new(policies, self.0.clone());
        self.1.push(supervisor.map(|supervisor| Box::new(supervisor) as _));
        self.0.channel += H::Mechanism::MOST;
        assert!(self.0.channel <= CHANNELS, "the link has no channel left for {}", H::NAME);
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.services.drain(..).rev().for_each(drop);
    }
}

impl State {
    /// Returns with every subsystem of the config running.
    pub fn start(
        (source, config): (Source, Config),
        catalogue: Catalogue,
        (mode, has_folder): (Mode, bool),
        desk: Desk<Self>,
    ) -> Result<Self> {
        let (told, alarmed) = (desk.clone(), desk.clone());
        let offload = Offload::open(config.link.as_ref(), move || told.post(Self::relocate))?;
        let told = desk.clone();
        let cards = Cards::new(offload.relay(), move || told.post(|state| state.cards.follow()));
        let alarm = Arc::new(move || alarmed.post(|_| {}));
        let (mut watcher, recorder) =
            (Watcher::start().map_err(|cause| format!("{cause:#}")), Recorder::new());
        match &mut watcher {
            Ok(watcher) if has_folder => watcher.pin(),
            Ok(_) => {}
            Err(cause) => warn!("{cause}"),
        }
        watcher.iter().try_for_each(Watcher::share)?;
        let timeline = Arc::clone(&recorder.timeline);
        let around = Surroundings {
            mode,
            has_folder,
            offload: offload.clone(),
            channel: 0,
            alarm,
            timeline,
        };
        let services =
            catalogue.each(Hiring(around, Vec::new())).1.into_iter().collect::<Result<_>>()?;
        let (stopping, lacks, metrics, metrics_config, own_patterns, ledger, loan, loans) =
            Default::default();
        let mut state = Self {
            services,
            stopping,
            lacks,
            offload,
            cards,
            source,
            catalogue,
            desk,
            metrics,
            metrics_config,
            own_patterns,
            ledger,
            mode,
            watcher,
            recorder,
            loan,
            loans,
        };
        state.configure(config)?;
        state.offload.invite();
        Ok(state)
    }

    /// A subsystem that the host cannot run is left out while another can run. A reload may not add
    /// one, though.
    fn screen(&mut self, config: &mut Config) -> Result<Vec<Option<String>>> {
        let mut lacks = Vec::new();
        for (index, service) in self.services.iter_mut().enumerate() {
            match service.screen(config) {
                Err(cause) if self.lacks.get(index).is_some_and(Option::is_none) => {
                    return Err(cause);
                }
                screened => lacks.push(screened.err().map(|cause| format!("{cause:#}"))),
            }
        }
        let mut causes: Vec<&str> = lacks.iter().flatten().map(String::as_str).collect();
        causes.dedup();
        anyhow::ensure!(causes.is_empty() || !config.names().is_empty(), "{}", causes.join("\n"));
        Ok(lacks)
    }

    fn failures(&self) -> Vec<String> {
        let describe = |(name, lack): (&&str, &Option<String>)| {
            Some(format!("{name} is off: {}", lack.as_ref()?))
        };
        SUBSYSTEMS.iter().zip(&self.lacks).filter_map(describe).collect()
    }

    /// Checks a config against this host, changing nothing. Returns what the host lacks, and the cards.
    fn prepare(
        &mut self,
        config: &mut Config,
    ) -> Result<(Vec<Option<String>>, trimtab_cards::Prepared)> {
        anyhow::ensure!(
            config.link.as_ref() == self.offload.config(),
            "[link] cannot change while Trimtab runs; restart it"
        );
        if config.trace.is_some() {
            watching(&mut self.watcher).context("[trace] cannot work")?;
        }
        let lacks = self.screen(config)?;
        self.services.iter_mut().try_for_each(|service| service.prepare(config))?;
        // An observer gives nobody anything.
        let cards = if self.mode == Mode::Observe { &[] } else { &config.cards[..] };
        Ok((lacks, self.cards.prepare(cards)?))
    }

    fn configure(&mut self, mut config: Config) -> Result<()> {
        let desk = self.desk.clone();
        let status = move || desk.call(|daemon| Ok(daemon.status()));
        let wanted = config.metrics.as_ref().map(|metrics| metrics.listen);
        let moved = wanted != self.metrics.as_ref().map(|endpoint| endpoint.address);
        let open = |prepared| {
            Ok((
                prepared,
                wanted
                    .filter(|_| moved)
                    .map(|address| Endpoint::open(address, status))
                    .transpose()?,
            ))
        };
        let ((lacks, cards), endpoint) = (self.prepare(&mut config).and_then(open))
            .inspect_err(|_| self.services.iter_mut().for_each(|service| service.abandon()))?;

        self.lacks = lacks;
        self.failures().iter().for_each(|failure| error!("{failure}"));
        let (loan, lapses) = (self.loan.take(), lapses(&self.services));
        let recording = self
            .watcher
            .iter_mut()
            .try_for_each(|it| self.recorder.configure(config.trace.clone(), it, lapses));
        self.recorder.timeline.note("the config is read");
        let mut applied = recording;
        let mut unsettled = loan;
        for service in &mut self.services {
            let result = service.apply();
            unsettled.take_if(|_| result.is_ok() && service.name() == DEFAULT);
            applied = applied.and(result);
        }
        self.take_back(unsettled);
        self.cards.apply(cards);
        applied?;
        if moved {
            self.metrics = endpoint;
        }
        (self.metrics_config, self.own_patterns) = (config.metrics.clone(), config.own_patterns());
        heap::trim();
        config.idleness().into_iter().for_each(|warning| warn!("{warning}"));
        Ok(())
    }

    /// Does every chore, and says when there are more. An error ends the daemon.
    pub fn tend(&mut self) -> Result<Option<Time>> {
        let mut due = None::<Time>;
        for service in &mut self.services {
            due = due.into_iter().chain(service.tend()?).min();
        }
        let recorder = self
            .watcher
            .iter_mut()
            .filter_map(|it| self.recorder.tend(it, || lapses(&self.services)));
        Ok(recorder.chain(due).min())
    }

    /// Each is readable when [`Self::tend`] has work.
    pub fn doorbells(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.services
            .iter()
            .filter_map(|service| service.doorbell())
            .chain(self.watcher.iter().map(Watcher::doorbell))
    }

    pub fn reload(&mut self) -> Result<()> {
        tell_systemd(&[
            NotifyState::Reloading,
            NotifyState::MonotonicUsec((now().0 / 1000).into()),
        ]);
        let result =
            Config::of(&self.source, self.catalogue).and_then(|config| self.configure(config));
        match &result {
            Ok(()) => info!("reloaded"),
            Err(cause) => error!(
                "the reload is refused: {}",
                plain(&format!("{cause:#}").replace("\n   ", ":"))
            ),
        }
        tell_systemd(&[NotifyState::Ready]);
        result
    }

    fn relocate(&mut self) {
        self.cards.follow();
        for cause in self.services.iter_mut().filter_map(|service| service.relocate().err()) {
            error!("link: cannot move a policy: {}", plain(&format!("{cause:#}")));
        }
    }

    pub fn service(&mut self, subsystem: &str) -> Result<&mut dyn Service> {
        let missing = || {
            format!("there is no subsystem `{subsystem}`; {}", did_you_mean(subsystem, SUBSYSTEMS))
        };
        Ok(&mut **self
            .services
            .iter_mut()
            .find(|it| it.name() == subsystem)
            .with_context(missing)?)
    }

    pub fn status(&mut self) -> Status {
        let mut status = Status::new(self.failures());
        self.offload.report(&mut status);
        if let Some(cards) = self.cards.status() {
            status.failures.extend(cards.failures());
            status.add_cards(cards);
        }
        self.services.iter_mut().for_each(|service| service.report(&mut status));
        status.warnings.extend(
            self.watcher.as_ref().err().cloned().into_iter().chain(self.recorder.failure()),
        );
        status.warnings.extend(unmatched::cgroups(&self.own_patterns));
        status.warnings.extend(journal::set_aside());
        if let Some(Metrics { cgroups, .. }) =
            self.metrics_config.as_ref().filter(|it| !it.cgroups.0.is_empty())
        {
            let throttling =
                self.services.iter_mut().flat_map(|service| service.throttling()).collect();
            status.cgroups = self.ledger.read(
                cgroups,
                self.watcher.as_ref().ok(),
                &throttling,
                &mut status.warnings,
            );
        }
        status
    }

    /// The answer of the subsystem whose request this is, if it is one's.
    pub fn answer(&mut self, request: &serde_json::Value) -> Option<Result<String>> {
        self.services.iter_mut().find_map(|service| service.answer(request))
    }
}
