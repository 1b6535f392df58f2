//! The config file. A mistake is reported with its line, its cause and the nearest valid spelling.

use std::io::Read;
use std::net::SocketAddr;
use std::ops::{Range, RangeInclusive};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use toml::Spanned;
use trimtab_policy::{Pattern, did_you_mean};

use crate::args::Run;
use crate::{Catalogue, limits, memtier, offload, sched, shape, wake};

pub const DEFAULT_PATH: &str = "/etc/trimtab/trimtab.toml";
const VERSION: u32 = 1;
const MAX_BYTES: u64 = 1 << 20;

/// A checked config, with every default filled in. A subsystem that it does not name is off.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Config {
    version: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sched: Option<sched::Config>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limits: Option<limits::Config>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memtier: Option<memtier::Config>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wake: Option<wake::Config>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shape: Option<shape::Config>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub link: Option<offload::Config>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metrics: Option<Metrics>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [metrics] section")]
pub struct Metrics {
    pub listen: SocketAddr,
}

impl Default for Metrics {
    fn default() -> Self {
        Self { listen: ([127, 0, 0, 1], 9477).into() }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    #[serde(rename = "version")]
    _version: Option<u32>,
    sched: Option<sched::Written>,
    limits: Option<limits::Written>,
    memtier: Option<memtier::Written>,
    wake: Option<wake::Written>,
    shape: Option<shape::Written>,
    link: Option<offload::Written>,
    metrics: Option<Metrics>,
}

/// Read first and alone, since another version's keys may mean anything.
#[derive(Deserialize)]
struct Versioned {
    version: Option<Spanned<u32>>,
}

/// What is wrong, and at which bytes of the file.
pub struct Mistake(pub Range<usize>, pub String);

impl Mistake {
    pub fn at<T>(place: &Spanned<T>, cause: impl std::fmt::Display) -> Self {
        Self(place.span(), format!("{cause:#}"))
    }
}

/// A value that the file may leave out, but not put outside this range.
pub fn within<T: PartialOrd + std::fmt::Display>(
    written: Option<Spanned<T>>,
    range: RangeInclusive<T>,
) -> Result<Option<T>, Mistake> {
    match written {
        Some(value) if !range.contains(value.get_ref()) => {
            let (least, most) = range.into_inner();
            Err(Mistake::at(
                &value,
                format!("{} is out of range; choose from {least} to {most}", value.get_ref()),
            ))
        }
        written => Ok(written.map(Spanned::into_inner)),
    }
}

/// A name goes into commands, logs and metrics.
pub fn check_name(name: &Spanned<String>, whose: &str) -> Result<(), Mistake> {
    let text = name.get_ref();
    match (1..=63).contains(&text.len())
        && text.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c))
    {
        true => Ok(()),
        false => Err(Mistake::at(
            name,
            format!("{whose}'s name is up to 63 letters, digits, -, _ and dots"),
        )),
    }
}

impl From<toml::de::Error> for Mistake {
    fn from(error: toml::de::Error) -> Self {
        // serde's wording is "unknown field `a`, expected one of `b`, `c`".
        let message = error.message();
        let cause = match message
            .strip_prefix("unknown field `")
            .and_then(|rest| rest.rsplit_once("`, expected"))
        {
            Some((key, known)) => format!(
                "unknown key `{key}`; {}",
                did_you_mean(key, &known.split('`').skip(1).step_by(2).collect::<Vec<_>>())
            ),
            None => message.replace("missing field", "missing key"),
        };
        Self(error.span().unwrap_or_default(), cause)
    }
}

impl Config {
    /// `folder` is where a relative path to a policy's program starts.
    fn parse(text: &str, folder: &Path, catalogue: Catalogue) -> Result<Self, Mistake> {
        if let Some(version) = toml::from_str::<Versioned>(text)?
            .version
            .filter(|version| *version.get_ref() != VERSION)
        {
            return Err(Mistake::at(
                &version,
                format!(
                    "this Trimtab reads version {VERSION} of the config; upgrade it for a newer one"
                ),
            ));
        }
        let written: Written = toml::from_str(text)?;
        let sched = written.sched.map(|sched| sched.check(folder, catalogue)).transpose()?;
        let limits =
            written.limits.map(|limits| limits.check(folder, catalogue.limits)).transpose()?;
        let memtier =
            written.memtier.map(|memtier| memtier.check(folder, catalogue.memtier)).transpose()?;
        let wake = written.wake.map(|wake| wake.check(folder, catalogue.wake)).transpose()?;
        let shape = written.shape.map(|shape| shape.check(folder, catalogue.shape)).transpose()?;
        let link = written.link.map(offload::Written::check).transpose()?;
        Ok(Self {
            version: VERSION,
            sched,
            limits,
            memtier,
            wake,
            shape,
            link,
            metrics: written.metrics,
        })
    }

    /// Whether it names no subsystem.
    pub fn is_empty(&self) -> bool {
        self.sched.is_none() && !self.has_station()
    }

    /// Whether it names any subsystem but the scheduler.
    pub fn has_station(&self) -> bool {
        self.limits.is_some()
            || self.memtier.is_some()
            || self.wake.is_some()
            || self.shape.is_some()
    }

    /// Every cgroup pattern that can be known, with where it is used.
    pub fn patterns(&self, catalogue: Catalogue) -> Result<Vec<(String, Pattern)>> {
        let mut found =
            self.sched.as_ref().map_or(Ok(Vec::new()), |sched| sched.patterns(catalogue))?;
        found.extend(self.limits.iter().flat_map(limits::Config::patterns));
        let targets = self.memtier.iter().flat_map(|memtier| &memtier.targets);
        found.extend(targets.map(|target| ("memtier target".to_owned(), target.cgroup.clone())));
        let flows = self.shape.iter().flat_map(|shape| &shape.flows);
        found.extend(flows.map(|flow| (format!("flow {}", flow.name), flow.cgroup.clone())));
        Ok(found)
    }

    fn from_bytes(bytes: &[u8], path: &Path, catalogue: Catalogue) -> Result<Self> {
        let name = path.display();
        let located = |at: usize, cause: &str| {
            let number = bytes[..at].iter().filter(|byte| **byte == b'\n').count();
            let line = String::from_utf8_lossy(
                bytes.split(|byte| *byte == b'\n').nth(number).unwrap_or_default(),
            );
            anyhow!(
                "{name}:{}: {cause}\n    {}",
                number + 1,
                line.trim().chars().take(120).collect::<String>()
            )
        };
        ensure!(bytes.len() as u64 <= MAX_BYTES, "{name} is over the limit of 1 MiB");
        ensure!(
            !bytes.starts_with(&[0xff, 0xfe]) && !bytes.starts_with(&[0xfe, 0xff]),
            "{name} is in UTF-16; save it as UTF-8"
        );
        let text = str::from_utf8(bytes).map_err(|error| {
            located(error.valid_up_to(), "this line is not UTF-8; save the file as UTF-8")
        })?;
        Self::parse(text, path.parent().unwrap_or(Path::new("/")), catalogue)
            .map_err(|Mistake(span, cause)| located(span.start.min(bytes.len()), &cause))
    }

    pub fn read(path: &Path, catalogue: Catalogue) -> Result<Self> {
        let mut bytes = Vec::new();
        let read = std::fs::File::open(path)
            .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
        read.with_context(|| format!("cannot read {}", path.display()))?;
        Self::from_bytes(&bytes, path, catalogue)
    }

    /// What `trimtab run` is to do: the file, with the flags laid over it.
    pub fn for_run(run: &Run, catalogue: Catalogue) -> Result<Self> {
        let mut config = match run
            .config
            .as_deref()
            .or(Some(Path::new(DEFAULT_PATH)).filter(|path| path.exists()))
        {
            Some(path) => Self::read(path, catalogue)?,
            None => Self::from_bytes(b"[sched]", Path::new(DEFAULT_PATH), catalogue)?,
        };
        if let Some(region) = &run.link {
            config.link = Some(offload::Config::overridden(config.link, region));
        }
        if run.sched.is_some() || !run.set.is_empty() {
            config.sched.get_or_insert_with(|| sched::Config::new(catalogue)).override_policy(
                run.sched.as_deref(),
                &run.set,
                catalogue,
            )?;
        }
        Ok(config)
    }
}

#[cfg(test)]
pub mod tests {
    use proptest::prelude::*;

    use super::*;

    const SAMPLE: &str = include_str!("../../../policies/enclave.toml");

    pub fn read(bytes: impl AsRef<[u8]>) -> Result<Config, String> {
        Config::from_bytes(bytes.as_ref(), Path::new("t.toml"), Catalogue::BUILT_IN)
            .map_err(|error| error.to_string())
    }

    #[test]
    fn the_normal_form_reads_back_the_same() {
        let config = read(SAMPLE).unwrap();
        assert_eq!(config.sched.as_ref().unwrap().enclaves[0].territory().cpus.len(), 2);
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
        assert_eq!(read("").unwrap().sched, None);
        assert_eq!(read("[sched]").unwrap().sched.unwrap().choice.policy, "fair");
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
            (enclave("a b", "0", "a"), "2: an enclave's name"),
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
