//! The config file: a section for each subsystem that is to be on, and the daemon's own.

use std::any::Any;
use std::fmt::Debug;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};
use toml::Spanned;
use trimtab_link::window::Spec;
use trimtab_policy::Pattern;
use trimtab_subsystem::choice::{Choice, Setting};
use trimtab_subsystem::config::{Document, Mistake};
use trimtab_subsystem::{Home, Policies, Section};

use crate::catalogue::{Catalogue, DEFAULT, SUBSYSTEMS, Visitor};
use crate::link_config;
use crate::watch_config::{Metrics, Trace, WrittenTrace};

const DEFAULT_PATH: &str = "/etc/trimtab/trimtab.toml";
const VERSION: u32 = 1;
const MAX_BYTES: u64 = 1 << 20;

/// Where a daemon's config comes from: a file, and flags that are laid over it.
#[derive(Clone, Default)]
pub struct Source {
    /// By default `/etc/trimtab/trimtab.toml` if there is one, or else just the scheduler.
    pub file: Option<PathBuf>,
    /// The top-level scheduling policy, whatever the file says.
    pub policy: Option<String>,
    /// Parameters of that policy.
    pub settings: Vec<Setting>,
    /// The region that is shared with an agent.
    pub link: Option<Spec>,
}

/// A [`Section`] of any type, with the policies that it may choose from.
trait Part: Any + Debug {
    fn value(&self) -> &dyn erased_serde::Serialize;
    fn patterns(&self) -> Result<Vec<(String, Pattern)>>;
    fn other_matches(&self) -> Vec<(String, String, Vec<String>)>;
    fn cautions(&self) -> Vec<String>;
    /// The file's parameters are kept only if the policy stays the same.
    fn override_policy(&mut self, policy: Option<&str>, settings: &[Setting]) -> Result<()>;
}

struct Checked<H: Home>(H::Config, Policies<H>);

impl<H: Home> Debug for Checked<H> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

impl<H: Home> Part for Checked<H> {
    fn value(&self) -> &dyn erased_serde::Serialize {
        &self.0
    }

    fn patterns(&self) -> Result<Vec<(String, Pattern)>> {
        H::patterns(&self.0, self.1)
    }

    fn other_matches(&self) -> Vec<(String, String, Vec<String>)> {
        H::other_matches(&self.0)
    }

    fn cautions(&self) -> Vec<String> {
        H::cautions(&self.0)
    }

    fn override_policy(&mut self, policy: Option<&str>, settings: &[Setting]) -> Result<()> {
        let mut choice = self.0.choice().clone();
        if let Some(policy) = policy {
            let mut named = Choice::new(policy, &[])?;
            named.respell(self.1);
            choice = if named.policy == choice.policy { choice } else { named };
        }
        choice.set(settings);
        self.0.complete(0, &mut choice)?;
        choice.engine(self.1)?;
        *self.0.choice_mut(0) = choice;
        Ok(())
    }
}

/// Each with its subsystem's name.
type Sections = Vec<(&'static str, Box<dyn Part>)>;

/// A checked config, with every default filled in. A subsystem that it does not name is off.
#[derive(Debug)]
pub struct Config {
    sections: Sections,
    pub(crate) link: Option<link_config::Config>,
    pub(crate) cards: Vec<trimtab_cards::Config>,
    pub(crate) metrics: Option<Metrics>,
    pub(crate) trace: Option<Trace>,
}

impl Serialize for Config {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("version", &VERSION)?;
        self.sections
            .iter()
            .try_for_each(|(name, part)| map.serialize_entry(name, part.value()))?;
        self.link.iter().try_for_each(|link| map.serialize_entry("link", link))?;
        if !self.cards.is_empty() {
            map.serialize_entry("card", &self.cards)?;
        }
        self.metrics.iter().try_for_each(|metrics| map.serialize_entry("metrics", metrics))?;
        self.trace.iter().try_for_each(|trace| map.serialize_entry("trace", trace))?;
        map.end()
    }
}

/// Checks each subsystem's section, up to the first mistake.
struct Checker<'a, 'text> {
    document: &'a mut Document<'text>,
    /// Where a relative path to a policy's program starts.
    folder: &'a Path,
    sections: Result<Sections, Mistake>,
}

impl Visitor for Checker<'_, '_> {
    fn visit<H: Home>(&mut self, policies: Policies<H>) {
        let Ok(sections) = &mut self.sections else { return };
        match self.document.section::<H>(self.folder, policies) {
            Ok(None) => {}
            Ok(Some(section)) => {
                sections.push((H::NAME, Box::new(Checked::<H>(section, policies))))
            }
            Err(mistake) => self.sections = Err(mistake),
        }
    }
}

impl Config {
    /// With `schedule`, the scheduler is on whether or not the text names it.
    fn parse(
        text: &str,
        folder: &Path,
        catalogue: Catalogue,
        schedule: bool,
    ) -> Result<Self, Mistake> {
        let mut document = Document::parse(text)?;
        // First and alone, since another version's keys may mean anything.
        let version = document.take::<Spanned<u32>>("version")?;
        if let Some(version) = version.filter(|version| *version.get_ref() != VERSION) {
            let cause = format!(
                "this Trimtab reads version {VERSION} of the config; upgrade it for a newer one"
            );
            return Err(Mistake::at(&version, cause));
        }
        document.expect_only(
            &[&["version"], SUBSYSTEMS, &["link", "card", "metrics", "trace"]].concat(),
        )?;
        if schedule {
            document.ensure(DEFAULT);
        }
        let checker = Checker { document: &mut document, folder, sections: Ok(Vec::new()) };
        Ok(Self {
            sections: catalogue.each(checker).sections?,
            link: document.take("link")?.map(link_config::Written::check).transpose()?,
            cards: trimtab_cards::check(document.take("card")?.unwrap_or_default(), folder)?,
            metrics: document.take("metrics")?,
            trace: document
                .take::<WrittenTrace>("trace")?
                .map(|it| it.check(folder))
                .transpose()?,
        })
    }

    fn from_bytes(bytes: &[u8], path: &Path, catalogue: Catalogue, schedule: bool) -> Result<Self> {
        let name = path.display();
        ensure!(bytes.len() as u64 <= MAX_BYTES, "{name} is over the limit of 1 MiB");
        ensure!(
            !bytes.starts_with(&[0xff, 0xfe]) && !bytes.starts_with(&[0xfe, 0xff]),
            "{name} is in UTF-16; save it as UTF-8"
        );
        let text = str::from_utf8(bytes).map_err(|error| {
            let cause = "this line is not UTF-8; save the file as UTF-8".to_owned();
            Mistake(error.valid_up_to()..bytes.len(), cause)
        });
        let folder = path.parent().unwrap_or(Path::new("/"));
        let config = text.and_then(|text| Self::parse(text, folder, catalogue, schedule));
        config.map_err(|mistake| mistake.locate(path, bytes))
    }

    fn from_file(path: &Path, catalogue: Catalogue, schedule: bool) -> Result<Self> {
        let mut bytes = Vec::new();
        let read = std::fs::File::open(path)
            .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
        read.with_context(|| format!("cannot read {}", path.display()))?;
        Self::from_bytes(&bytes, path, catalogue, schedule)
    }

    /// Reads and checks a file.
    pub fn read(path: &Path, catalogue: Catalogue) -> Result<Self> {
        Self::from_file(path, catalogue, false)
    }

    /// Checks a text that is in no file yet.
    pub fn of_text(text: &str, catalogue: Catalogue) -> Result<Self> {
        Self::from_bytes(text.as_bytes(), Path::new("the config"), catalogue, false)
    }

    /// The scheduler at its defaults, and nothing else.
    pub(crate) fn bare(catalogue: Catalogue) -> Result<Self> {
        Self::from_bytes(b"", Path::new(DEFAULT_PATH), catalogue, true)
    }

    /// A warning, if it turns no subsystem on.
    pub fn idleness(&self) -> Option<&'static str> {
        (self.sections.is_empty() && self.cards.is_empty()).then_some("the config names no subsystem, so nothing runs but the watch on waits; add a [sched] section")
    }

    /// That warning, and those of its sections.
    pub fn cautions(&self) -> Vec<String> {
        let own = self.idleness().map(str::to_owned);
        self.sections.iter().flat_map(|(_, part)| part.cautions()).chain(own).collect()
    }

    /// What a daemon is to do.
    pub(crate) fn of(source: &Source, catalogue: Catalogue) -> Result<Self> {
        let (usual, overridden) =
            (Path::new(DEFAULT_PATH), source.policy.is_some() || !source.settings.is_empty());
        let mut config = match source.file.as_deref().or(usual.exists().then_some(usual)) {
            Some(path) => Self::from_file(path, catalogue, overridden)?,
            None => Self::bare(catalogue)?,
        };
        if let Some(region) = &source.link {
            config.link = Some(link_config::Config::overridden(config.link, region));
        }
        for (_, section) in
            config.sections.iter_mut().filter(|(name, _)| overridden && *name == DEFAULT)
        {
            section.override_policy(source.policy.as_deref(), &source.settings)?;
        }
        Ok(config)
    }

    /// The subsystems that it turns on.
    pub(crate) fn names(&self) -> Vec<&'static str> {
        self.sections.iter().map(|(name, _)| *name).collect()
    }

    pub(crate) fn section<H: Home>(&self) -> Option<&H::Config> {
        let mut parts = self.sections.iter().map(|(_, part)| &**part as &dyn Any);
        parts.find_map(|part| part.downcast_ref::<Checked<H>>()).map(|checked| &checked.0)
    }

    pub(crate) fn remove(&mut self, subsystem: &str) {
        self.sections.retain(|(name, _)| *name != subsystem);
    }

    /// Every cgroup pattern that can be known, with where it is used.
    pub fn patterns(&self) -> Result<Vec<(String, Pattern)>> {
        let each = self.sections.iter().map(|(_, section)| section.patterns());
        Ok(each.chain([Ok(self.own_patterns())]).collect::<Result<Vec<_>>>()?.concat())
    }

    /// Those of the sections that are no subsystem's.
    pub(crate) fn own_patterns(&self) -> Vec<(String, Pattern)> {
        let waits = self.trace.iter().flat_map(|it| &it.waits).map(|it| ("trace", &it.cgroups));
        let lists = self.metrics.iter().map(|it| ("metrics", &it.cgroups)).chain(waits);
        lists
            .flat_map(|(place, list)| list.0.iter().map(move |it| (place.to_owned(), it.clone())))
            .collect()
    }

    /// Each pattern of something else than cgroups: where it is used, itself, and its matches on this host.
    pub fn other_matches(&self) -> Vec<(String, String, Vec<String>)> {
        self.sections.iter().flat_map(|(_, section)| section.other_matches()).collect()
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use proptest::prelude::*;
    use trimtab_subsystem_sched::Scheduling;

    use super::*;

    const SAMPLE: &str = include_str!("../../../policies/enclave.toml");

    impl PartialEq for Config {
        fn eq(&self, other: &Self) -> bool {
            format!("{self:?}") == format!("{other:?}")
        }
    }

    fn sched(config: &Config) -> &<Scheduling as Home>::Config {
        config.section::<Scheduling>().unwrap()
    }

    pub fn read(bytes: impl AsRef<[u8]>) -> Result<Config, String> {
        Config::from_bytes(bytes.as_ref(), Path::new("t.toml"), Catalogue::BUILT_IN, false)
            .map_err(|error| error.to_string())
    }

    #[test]
    fn values_are_read_as_they_were_meant() {
        let text = |[policy, class, iops, budget, steer]: [&str; 5]| {
            let flow = format!(
                "name = 'Café shop'\ncgroup = 'a'\ndevice = '/dev/a'\nclass = '{class}'\niops = {iops}"
            );
            format!(
                "[sched]\npolicy = '{policy}'\n[wake]\nparams = {{ budget = {budget}, steer = {steer} }}\n[[shape.flow]]\n{flow}"
            )
        };
        let read =
            |words| Config::of_text(&text(words), Catalogue::BUILT_IN).map_err(|it| it.to_string());
        assert_eq!(
            read(["SLO", "On_Demand", "'300000'", "' 20'", "'False'"]).unwrap(),
            read(["slo", "on-demand", "300000", "20", "false"]).unwrap()
        );
        assert!(
            read(["slo", "burst", "'300,000'", "20", "true"])
                .unwrap_err()
                .ends_with("iops = '300,000'")
        );
    }

    #[test]
    fn the_normal_form_reads_back_the_same() {
        let config = read(SAMPLE).unwrap();
        assert_eq!(sched(&config).enclaves[0].territory().cpus.len(), 2);
        for example in std::fs::read_dir("../../policies").unwrap().flatten() {
            if example.path().extension().is_some_and(|kind| kind == "toml")
                && example.file_name() != "Cargo.toml"
            {
                let config = read(std::fs::read(example.path()).unwrap()).unwrap();
                assert_eq!(read(toml::to_string(&config).unwrap()).unwrap(), config);
            }
        }
    }

    #[test]
    fn a_file_saved_on_windows_reads_the_same() {
        assert_eq!(read(format!("\u{feff}{}", SAMPLE.replace('\n', "\r\n"))), read(SAMPLE));
        assert!(read(b"\xff\xfe[\0").unwrap_err().contains("UTF-16"));
        assert!(read(b"\n# caf\xe9").unwrap_err().starts_with("t.toml:2: this line is not UTF-8"));
        assert!(read("#".repeat(1 << 21)).unwrap_err().contains("1 MiB"));
    }

    #[test]
    fn a_subsystem_that_is_not_named_is_off() {
        assert_eq!(read("").unwrap().section::<Scheduling>(), None);
        assert_eq!(sched(&read("[sched]").unwrap()).choice.policy, "fair");
        assert!(read("[metrics]").unwrap().metrics.unwrap().listen.ip().is_loopback());
    }

    #[test]
    fn each_mistake_has_its_line_and_the_way_out() {
        let enclave = |name: &str, cpus: &str, cgroup: &str| {
            format!(
                "[[sched.enclave]]\nname = '{name}'\ncpus = '{cpus}'\ncgroups = ['{cgroup}']\npolicy = 'fair'\n"
            )
        };
        let two = |second: String| enclave("a", "0-1", "a") + &second;
        for (text, expected) in [
            ("[shed]".to_owned(), "1: unknown key `shed`; did you mean `sched`?"),
            ("[sched]\npolcy = 'fair'".into(), "2: unknown key `polcy`; did you mean `policy`?"),
            (
                "[sched]\npolicy = 'Shinjuko'".into(),
                "2: there is no sched policy `Shinjuko`; did you mean `shinjuku`?",
            ),
            (
                "[sched]\n\ndeadline = 20".into(),
                "3: invalid type: integer `20`, expected a length of time with its unit",
            ),
            ("[sched]\ndeadline = '1h'".into(), "2: 3600s is out of range; choose from 1ms to 10s"),
            (
                "[sched.params]\n\nslise = '1ms'".into(),
                "3: parameter `slise`: unknown; did you mean `slice`?",
            ),
            ("[sched.params]\nslice = '1ns'".into(), "2: parameter `slice`: 1ns is out of range"),
            (
                "[sched]\npolicy = 'slo'\nparams = { batch = 'a', latency = '/a' }".into(),
                "2: slo: the cgroup \"a\" is in two classes",
            ),
            ("[sched]\npolicy = '/no/such'".into(), "2: cannot use the policy's program /no/such"),
            ("version = 2\nnovelty = 1".into(), "1: this Trimtab reads version 1"),
            (two(enclave("a", "2", "b")), "7: another enclave is named `a`"),
            (two(enclave("b", "1-2", "b")), "8: the enclave `a` has CPU 1 already"),
            (two(enclave("b", "2", "/a/")), "9: the enclave `a` has the cgroup a already"),
            (enclave("a/b", "0", "a"), "2: an enclave's name"),
            (enclave("a", "", "a"), "3: an enclave needs at least one CPU"),
            (
                (0..8)
                    .map(|n| enclave(&format!("e{n}"), &n.to_string(), &format!("e{n}")))
                    .collect(),
                "37: there can be at most 7 enclaves",
            ),
        ] {
            let error = read(&text).unwrap_err();
            assert!(error.starts_with(&format!("t.toml:{expected}")), "{text}\ngave {error}");
        }
    }

    proptest! {
        #[test]
        fn a_damaged_file_is_read_or_refused_with_a_line(at in 0..SAMPLE.len(), byte: u8) {
            let mut bytes = SAMPLE.as_bytes().to_vec();
            bytes[at] = byte;
            if let Err(error) = read(bytes) {
                prop_assert!(error.starts_with("t.toml:"), "{}", error);
            }
        }
    }
}
