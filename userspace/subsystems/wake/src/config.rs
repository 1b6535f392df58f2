//! The `[wake]` section.

use std::path::Path;

use serde::{Deserialize, Serialize};
use toml::Spanned;
use trimtab_policy::{Entry, wake::Wake};
use trimtab_subsystem::choice::{Choice, WrittenParams};
use trimtab_subsystem::config::Mistake;

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Config {
    #[serde(flatten)]
    choice: Choice,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub irqs: Vec<String>,
}

trimtab_subsystem::one_seat!(Config);

/// The section as it is in the file.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [wake] section")]
pub struct Written {
    policy: Option<Spanned<String>>,
    #[serde(default)]
    params: WrittenParams,
    #[serde(default)]
    irqs: Vec<Spanned<String>>,
}

impl Written {
    pub fn check(self, folder: &Path, catalogue: &[Entry<Wake>]) -> Result<Config, Mistake> {
        let choice = Choice::check(self.policy.as_ref(), &self.params, folder, catalogue)?;
        let is_no_name =
            |name: &&Spanned<String>| name.get_ref().trim().chars().all(|c| c.is_ascii_digit());
        if let Some(name) = self.irqs.iter().find(is_no_name) {
            return Err(Mistake::at(
                name,
                "give an interrupt by its name in /proc/interrupts; numbers change between boots",
            ));
        }
        let irqs = self.irqs.iter().map(|name| name.get_ref().trim().to_owned()).collect();
        Ok(Config { choice, irqs })
    }
}
