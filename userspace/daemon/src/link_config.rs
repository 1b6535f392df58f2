//! The `[link]` section.

use serde::{Deserialize, Serialize};
use toml::Spanned;
use trimtab_link::window::Spec;
use trimtab_policy::Span;
use trimtab_subsystem::config::{Mistake, within};

const TIMEOUT: Span = Span::millis(500);

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Config {
    pub region: Spec,
    pub timeout: Span,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [link] section")]
pub struct Written {
    region: Spec,
    timeout: Option<Spanned<Span>>,
}

impl Written {
    pub fn check(self) -> Result<Config, Mistake> {
        Ok(Config {
            region: self.region,
            timeout: within(self.timeout, Span::millis(100)..=Span::secs(60))?.unwrap_or(TIMEOUT),
        })
    }
}

impl Config {
    /// With the region that a flag names.
    pub fn overridden(config: Option<Self>, region: &Spec) -> Self {
        Self { region: region.clone(), timeout: config.map_or(TIMEOUT, |config| config.timeout) }
    }
}
