//! The daemon's state, which `status`, `top` and the metrics all draw from.

use std::any::Any;
use std::collections::BTreeMap;

use serde::de::Error as _;
use serde::ser::SerializeMap;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;
use trimtab_cards::CardsStatus;
use trimtab_policy::Span;
use trimtab_subsystem::report::{Pane, Report};
use trimtab_subsystem::samples::{Sample, Samples};
use trimtab_subsystem::{Home, Policies};

use crate::catalogue::{Catalogue, Visitor};
use crate::cgroup_status::{self, CgroupStatus};
use crate::link_status::LinkStatus;

const LINK: &str = "link";
const CARDS: &str = "cards";

/// A [`Report`] of any type.
trait Part: Any + Send + erased_serde::Serialize {
    fn summary(&self) -> String;
    fn pane(&self, earlier: Option<&dyn Any>, window: Span) -> Pane;
    fn samples(&self) -> Vec<Sample>;
}

erased_serde::serialize_trait_object!(Part);

impl<R: Report> Part for R {
    fn summary(&self) -> String {
        Report::summary(self)
    }

    fn pane(&self, earlier: Option<&dyn Any>, window: Span) -> Pane {
        Report::pane(self, earlier.and_then(<dyn Any>::downcast_ref).unwrap_or(self), window)
    }

    fn samples(&self) -> Vec<Sample> {
        Report::samples(self)
    }
}

/// How a subsystem's mechanism has held up.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
struct Health {
    panics: u64,
    restarting: bool,
}

/// In JSON, each subsystem that is on is a field of its own name.
#[derive(Default)]
pub struct Status {
    /// The daemon's.
    pub version: String,
    /// Likewise.
    pub pid: u32,
    /// Empty when every subsystem that should run does.
    pub failures: Vec<String>,
    /// Names and patterns that match nothing on this host.
    pub warnings: Vec<String>,
    pub(crate) cgroups: Vec<CgroupStatus>,
    health: BTreeMap<String, Health>,
    /// The link and the cards, if there are any, and then the subsystems.
    parts: Vec<(&'static str, Box<dyn Part>)>,
}

impl Status {
    pub(crate) fn new(failures: Vec<String>) -> Self {
        let version = env!("CARGO_PKG_VERSION").to_owned();
        Self { version, pid: std::process::id(), failures, ..Self::default() }
    }

    pub(crate) fn add(&mut self, name: &'static str, report: impl Report) {
        self.parts.push((name, Box::new(report)));
    }

    pub(crate) fn add_link(&mut self, link: LinkStatus) {
        self.add(LINK, link);
    }

    pub(crate) fn add_cards(&mut self, cards: CardsStatus) {
        self.add(CARDS, cards);
    }

    pub(crate) fn link_mut(&mut self) -> Option<&mut LinkStatus> {
        (&mut *self.parts.first_mut()?.1 as &mut dyn Any).downcast_mut()
    }

    pub(crate) fn note_panics(&mut self, subsystem: &str, panics: u64, restarting: bool) {
        self.health.insert(subsystem.to_owned(), Health { panics, restarting });
    }

    fn part(&self, name: &str) -> Option<&dyn Any> {
        self.parts.iter().find(|(other, _)| *other == name).map(|(_, part)| &**part as &dyn Any)
    }

    /// One subsystem's part, if it is on.
    pub fn of<H: Home>(&self) -> Option<&H::Status> {
        self.part(H::NAME)?.downcast_ref()
    }

    /// For `trimtab status`: one for each part.
    pub fn summaries(&self) -> Vec<String> {
        self.parts.iter().map(|(_, part)| part.summary()).collect()
    }

    /// For `trimtab top`, with rates since an earlier reading.
    pub fn panes(&self, earlier: &Self, window: Span) -> Vec<Pane> {
        self.parts.iter().map(|(name, part)| part.pane(earlier.part(name), window)).collect()
    }

    pub(crate) fn samples(&self) -> Vec<Sample> {
        let mut own = Samples::of("mechanism");
        for (name, Health { panics, restarting }) in &self.health {
            let labels = [("subsystem", name.as_str())];
            own.counter(
                "panics",
                "Times that a subsystem's mechanism panicked.",
                &labels,
                *panics as f64,
            );
            let help = "Whether a subsystem is off until it restarts after a panic.";
            own.gauge("restarting", help, &labels, u8::from(*restarting).into());
        }
        self.parts
            .iter()
            .flat_map(|(_, part)| part.samples())
            .chain(Vec::from(own))
            .chain(cgroup_status::samples(&self.cgroups))
            .collect()
    }
}

impl Serialize for Status {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("version", &self.version)?;
        map.serialize_entry("pid", &self.pid)?;
        map.serialize_entry("failures", &self.failures)?;
        map.serialize_entry("warnings", &self.warnings)?;
        self.parts.iter().try_for_each(|(name, part)| map.serialize_entry(name, part))?;
        map.serialize_entry("cgroups", &self.cgroups)?;
        map.serialize_entry("mechanisms", &self.health)?;
        map.end()
    }
}

/// Takes the fields that it knows, and leaves those of a later daemon.
struct Reader {
    fields: BTreeMap<String, Box<RawValue>>,
    status: serde_json::Result<Status>,
}

impl Reader {
    fn field<T: serde::de::DeserializeOwned>(
        &mut self,
        name: &str,
        keep: impl FnOnce(&mut Status, T),
    ) {
        if let (Some(raw), Ok(status)) = (self.fields.get(name), &mut self.status) {
            match serde_json::from_str(raw.get()) {
                Ok(value) => keep(status, value),
                Err(error) => self.status = Err(error),
            }
        }
    }
}

impl Visitor for Reader {
    fn visit<H: Home>(&mut self, _: Policies<H>) {
        self.field(H::NAME, |status, part: H::Status| status.add(H::NAME, part));
    }
}

impl<'de> Deserialize<'de> for Status {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let fields = Deserialize::deserialize(deserializer)?;
        let mut reader = Reader { fields, status: Ok(Self::default()) };
        reader.field("version", |status, version| status.version = version);
        reader.field("pid", |status, pid| status.pid = pid);
        reader.field("failures", |status, failures| status.failures = failures);
        reader.field("warnings", |status, warnings| status.warnings = warnings);
        reader.field("cgroups", |status, cgroups| status.cgroups = cgroups);
        reader.field("mechanisms", |status, health| status.health = health);
        reader.field(LINK, Self::add_link);
        reader.field(CARDS, Self::add_cards);
        Catalogue::BUILT_IN.each(reader).status.map_err(D::Error::custom)
    }
}
