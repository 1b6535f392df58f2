//! A policy as an operator names it, and how to make an engine of it.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use toml::Spanned;
use trimtab_engine::recording::Header;
use trimtab_engine::{Driver, Handle, Local, Process};
use trimtab_policy::{Entry, Subsystem, Table, Value, did_you_mean};

use crate::config::Mistake;

/// Stands for the kernel's own scheduler, in a swap or a trial.
pub const KERNEL: &str = "kernel";
const NOBODY: u32 = 65534;

/// Parameters as they are in a config.
pub type WrittenParams = BTreeMap<Spanned<String>, Value>;

/// `KEY=VALUE`. A value that is not TOML is a string, so `slice=50us` needs no quotes.
#[derive(Debug, Clone)]
pub struct Setting(String, Value);

impl FromStr for Setting {
    type Err = String;

    fn from_str(word: &str) -> Result<Self, String> {
        let (key, value) = word.split_once('=').ok_or("write a parameter as KEY=VALUE")?;
        Ok(Self(
            key.trim().to_owned(),
            value.parse().unwrap_or_else(|_| Value::String(value.to_owned())),
        ))
    }
}

/// A policy of the catalogue or, with a slash in its name, a program, and its parameters.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Choice {
    /// Its name, or its program's path.
    pub policy: String,
    /// Its parameters.
    #[serde(default, skip_serializing_if = "Table::is_empty")]
    pub params: Table,
}

/// A policy that is ready to be briefed.
pub struct Engine<S: Subsystem> {
    /// What runs it.
    pub driver: Box<dyn Driver<S>>,
    /// Its process, if it is a program.
    pub process: Option<Handle>,
}

impl Choice {
    /// A program's path is made absolute, since the daemon has another working folder.
    pub fn new(policy: &str, settings: &[Setting]) -> Result<Self> {
        let mut choice = Self { policy: policy.to_owned(), params: Table::new() };
        if choice.is_program() {
            choice.policy = std::path::absolute(policy)?.to_string_lossy().into_owned();
        }
        choice.set(settings);
        Ok(choice)
    }

    /// What a config says, with every default filled in. `folder` is where a program's path starts.
    pub fn check<S: Subsystem>(
        policy: Option<&Spanned<String>>,
        params: &WrittenParams,
        folder: &Path,
        catalogue: &[Entry<S>],
    ) -> Result<Self, Mistake> {
        let default = Spanned::new(0..0, catalogue[0].name.to_owned());
        let policy = policy.unwrap_or(&default);
        let here = |error: anyhow::Error| Mistake::at(policy, error);
        let table =
            params.iter().map(|(key, value)| (key.get_ref().clone(), value.clone())).collect();
        let mut choice = Self { policy: policy.get_ref().clone(), params: table };
        if choice.is_program() {
            // Checking a file runs nobody's program; the daemon tries it before it changes anything.
            choice.policy = Self::new(&folder.join(&choice.policy).to_string_lossy(), &[])
                .map_err(here)?
                .policy;
            return choice.open_program().map(|_| choice).map_err(here);
        }
        choice.respell(catalogue);
        let described =
            choice.entry(catalogue).map_err(here)?.params(&choice.params).map_err(|error| {
                let key = params.keys().find(|key| *key.get_ref() == error.key);
                Mistake::at(key.unwrap_or(policy), error)
            })?;
        choice.params =
            described.into_iter().map(|param| (param.name.to_owned(), param.value)).collect();
        Ok(choice)
    }

    /// What a recording of it begins with.
    pub fn header(&self, subsystem: &str) -> Header {
        Header {
            subsystem: subsystem.to_owned(),
            policy: self.policy.clone(),
            params: self.params.to_string(),
        }
    }

    /// Sets some parameters.
    pub fn set(&mut self, settings: &[Setting]) {
        self.params.extend(settings.iter().map(|Setting(key, value)| (key.clone(), value.clone())));
    }

    /// Spells its name as the catalogue does, whatever its case.
    pub fn respell<S: Subsystem>(&mut self, catalogue: &[Entry<S>]) {
        if let Ok(entry) = self.entry(catalogue) {
            entry.name.clone_into(&mut self.policy);
        }
    }

    /// Its parameters with every default filled in, where those can be known.
    pub fn all_params<S: Subsystem>(&self, catalogue: &[Entry<S>]) -> Table {
        let described =
            self.entry(catalogue).ok().and_then(|entry| entry.params(&self.params).ok());
        described.map_or_else(
            || self.params.clone(),
            |all| all.into_iter().map(|it| (it.name.to_owned(), it.value)).collect(),
        )
    }

    /// Whether it is [`KERNEL`].
    pub fn is_kernel(&self) -> bool {
        self.policy.eq_ignore_ascii_case(KERNEL)
    }

    /// Whether it is a path.
    pub fn is_program(&self) -> bool {
        self.policy.contains('/')
    }

    fn entry<S: Subsystem>(&self, catalogue: &[Entry<S>]) -> Result<Entry<S>> {
        let alike =
            catalogue.iter().filter(|entry| entry.name.eq_ignore_ascii_case(self.policy.trim()));
        alike.min_by_key(|entry| entry.name != self.policy).copied().ok_or_else(|| {
            let names: Vec<&str> = catalogue.iter().map(|entry| entry.name).collect();
            let advice = match Path::new(&self.policy).is_file() {
                true => format!("for the program, write ./{}", self.policy),
                false => did_you_mean(&self.policy, &names),
            };
            anyhow!("there is no {} policy `{}`; {advice}", S::NAME, self.policy)
        })
    }

    fn open_program(&self) -> Result<File> {
        let cannot = || format!("cannot use the policy's program {}", self.policy);
        let metadata = std::fs::metadata(&self.policy).with_context(cannot)?;
        ensure!(
            metadata.is_file() && metadata.permissions().mode() & 1 != 0,
            "{}: it runs as nobody, so it must be a file that all may execute",
            cannot()
        );
        File::open(&self.policy).with_context(cannot)
    }

    /// Checks all that can be checked without running the policy.
    pub fn engine<S: Subsystem>(&self, catalogue: &[Entry<S>]) -> Result<Engine<S>> {
        if !self.is_program() {
            let local = Local::new(self.entry(catalogue)?, self.params.clone())
                .with_context(|| self.policy.clone())?;
            return Ok(Engine { driver: Box::new(local), process: None });
        }
        // By descriptor, so that a restart runs the same build and `nobody` need not reach its folder.
        let (program, path) = (self.open_program()?, self.policy.clone());
        let prepare = move || {
            let mut command = Command::new(format!("/proc/self/fd/{}", program.as_raw_fd()));
            command.arg0(&path).env_clear().current_dir("/").process_group(0);
            if rustix::process::geteuid().is_root() {
                command.uid(NOBODY).gid(NOBODY);
            }
            Ok(command)
        };
        let process = Process::new(prepare, self.params.clone());
        Ok(Engine { process: Some(process.handle()), driver: Box::new(process) })
    }
}
