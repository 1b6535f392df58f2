//! The `[metrics]` and `[trace]` sections.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use toml::Spanned;
use trimtab_policy::{Bytes, Patterns, Span, did_you_mean};
use trimtab_subsystem::config::{Mistake, number, within};

pub const KEEP: std::ops::RangeInclusive<Span> = Span::secs(2)..=Span::secs(600);
pub const FALLBACK: &str = "fallback";
pub const EJECTION: &str = "ejection";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [metrics] section")]
pub struct Metrics {
    pub listen: SocketAddr,
    #[serde(skip_serializing_if = "is_empty")]
    pub cgroups: Patterns,
}

fn is_empty(list: &Patterns) -> bool {
    list.0.is_empty()
}

impl Default for Metrics {
    fn default() -> Self {
        Self { listen: ([127, 0, 0, 1], 9477).into(), cgroups: Patterns::default() }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Trace {
    pub keep: Span,
    pub memory: Bytes,
    pub folder: PathBuf,
    pub files: usize,
    pub on: Vec<&'static str>,
    #[serde(rename = "wait", skip_serializing_if = "Vec::is_empty")]
    pub waits: Vec<LongWait>,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct LongWait {
    pub cgroups: Patterns,
    pub over: Span,
}

impl Default for Trace {
    fn default() -> Self {
        let (keep, memory, folder) =
            (Span::secs(5), Bytes::mib(16), "/var/lib/trimtab/traces".into());
        Self { keep, memory, folder, files: 16, on: vec![FALLBACK, EJECTION], waits: Vec::new() }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [trace] section")]
pub struct WrittenTrace {
    keep: Option<Spanned<Span>>,
    memory: Option<Spanned<Bytes>>,
    folder: Option<Spanned<PathBuf>>,
    #[serde(default, deserialize_with = "number")]
    files: Option<Spanned<usize>>,
    on: Option<Vec<Spanned<String>>>,
    #[serde(default)]
    wait: Vec<WrittenWait>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[trace.wait]] section")]
struct WrittenWait {
    cgroups: Spanned<Patterns>,
    over: Spanned<Span>,
}

fn check_trigger(word: &Spanned<String>) -> Result<&'static str, Mistake> {
    let (known, text) = ([FALLBACK, EJECTION], word.get_ref());
    let unknown = || {
        Mistake::at(word, format!("there is no trigger `{text}`; {}", did_you_mean(text, &known)))
    };
    known.into_iter().find(|it| it.eq_ignore_ascii_case(text.trim())).ok_or_else(unknown)
}

impl WrittenWait {
    fn check(self) -> Result<LongWait, Mistake> {
        if is_empty(self.cgroups.get_ref()) {
            return Err(Mistake::at(
                &self.cgroups,
                "a trigger needs at least one cgroup; \"/\" is all of them",
            ));
        }
        let over = within(Some(self.over), Span::micros(100)..=Span::secs(30))?.unwrap_or_default();
        Ok(LongWait { cgroups: self.cgroups.into_inner(), over })
    }
}

impl WrittenTrace {
    /// `start` is where a relative path starts.
    pub fn check(self, start: &Path) -> Result<Trace, Mistake> {
        let usual = Trace::default();
        let whole = |path: Spanned<PathBuf>| {
            std::path::absolute(start.join(path.get_ref()))
                .map_err(|cause| Mistake::at(&path, cause))
        };
        Ok(Trace {
            keep: within(self.keep, KEEP)?.unwrap_or(usual.keep),
            memory: within(self.memory, Bytes::mib(1)..=Bytes::mib(512))?.unwrap_or(usual.memory),
            folder: self.folder.map_or(Ok(usual.folder), whole)?,
            files: within(self.files, 1..=1000)?.unwrap_or(usual.files),
            on: self.on.map_or(Ok(usual.on), |words| words.iter().map(check_trigger).collect())?,
            waits: self.wait.into_iter().map(WrittenWait::check).collect::<Result<_, _>>()?,
        })
    }
}
