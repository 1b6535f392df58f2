//! `trimtab loader`: borrows one of the names that the stock scx_loader knows.
//!
//! A drop-in puts a link of that name first on the loader's PATH, and shows the loader a copy of its
//! config with our mode arguments in that name's place. None of the user's files is written to.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use serde_json::json;
use trimtab_policy::{Table, Value, did_you_mean};

use crate::args::Loader;
use crate::scx::LoaderMode;
use trimtab_subsystem::text::report;

/// Those of scx_loader 1.1.3.
const NAMES: &[&str] = &[
    "scx_beerland",
    "scx_bpfland",
    "scx_cake",
    "scx_cosmos",
    "scx_flash",
    "scx_flow",
    "scx_forge",
    "scx_lavd",
    "scx_mlfq",
    "scx_p2dq",
    "scx_pandemonium",
    "scx_rustland",
    "scx_rusty",
    "scx_tickless",
];
/// In the order in which the loader looks.
const CONFIGS: [&str; 4] = [
    "/etc/scx_loader/config.toml",
    "/etc/scx_loader.toml",
    "/usr/share/scx_loader/config.toml",
    "/usr/share/scx_loader.toml",
];
const UNIT: &str = "scx_loader.service";
const DROP_IN: &str = "/etc/systemd/system/scx_loader.service.d/zz-trimtab.conf";
const CONFIG_FOLDER: &str = "/etc/scx_loader";
const STATE: &str = "/var/lib/trimtab/loader";
const SYSTEMD_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin";

fn state(name: &str) -> PathBuf {
    Path::new(STATE).join(name)
}

fn systemctl(args: &[&str]) -> Result<String> {
    let output = Command::new("systemctl").args(args).output().context("cannot run systemctl")?;
    ensure!(
        output.status.success(),
        "systemctl {} failed: {}",
        args.join(" "),
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

/// The name that is borrowed now. The link is the only record of it.
fn borrowed() -> Option<&'static str> {
    NAMES.iter().copied().find(|name| state("bin").join(name).is_symlink())
}

fn merge(config: &str, name: &str) -> Result<String> {
    let mut config: Table = config.parse()?;
    let modes = LoaderMode::value_variants().iter().map(|mode| {
        (format!("{}_mode", mode.name()), Value::from(vec!["--mode".to_owned(), mode.name()]))
    });
    let scheds = config
        .entry("scheds")
        .or_insert(Table::new().into())
        .as_table_mut()
        .context("`scheds` is not a table")?;
    scheds.insert(name.to_owned(), modes.collect::<Table>().into());
    Ok(config.to_string())
}

fn merged_config(name: &str) -> Result<String> {
    let Some(path) = CONFIGS.into_iter().find(|path| Path::new(path).exists()) else {
        return merge("default_mode = 'Auto'", name);
    };
    fs::read_to_string(path)
        .map_err(Into::into)
        .and_then(|config| merge(&config, name))
        .with_context(|| format!("cannot read the loader's config {path}"))
}

fn lend(name: &str) -> Result<()> {
    ensure!(
        NAMES.contains(&name),
        "scx_loader knows no scheduler `{name}`; {}",
        did_you_mean(name, NAMES)
    );
    ensure!(
        rustix::process::geteuid().is_root(),
        "changing the loader's unit needs root; run it with sudo"
    );
    ensure!(
        systemctl(&["show", "--value", "--property=LoadState", UNIT])? == "loaded",
        "{UNIT} is not installed; install scx_loader first"
    );
    let trimtab = std::env::current_exe()?;
    let scheduler = trimtab.with_file_name("scx_trimtab");
    ensure!(scheduler.is_file(), "{} is missing; install it beside trimtab", scheduler.display());
    // The loader's sandbox may hide home folders.
    ensure!(
        !["/home", "/root", "/tmp"].iter().any(|hidden| trimtab.starts_with(hidden)),
        "the loader may not be able to see {}; install Trimtab first, with `sudo make install`",
        scheduler.display()
    );
    let config = merged_config(name)?;

    remove()?;
    systemctl(&["daemon-reload"])?;
    let environment = systemctl(&["show", "--value", "--property=Environment", UNIT])?;
    let path = environment
        .split_whitespace()
        .filter_map(|word| word.strip_prefix("PATH="))
        .next_back()
        .unwrap_or(SYSTEMD_PATH);

    fs::create_dir_all(state("bin"))?;
    fs::create_dir_all(state("etc"))?;
    std::os::unix::fs::symlink(&scheduler, state("bin").join(name))?;
    fs::write(state("etc/config.toml"), config)?;
    if !Path::new(CONFIG_FOLDER).exists() {
        fs::write(state("made-config-folder"), "")?;
        fs::create_dir(CONFIG_FOLDER)?;
    }
    fs::create_dir_all(Path::new(DROP_IN).with_file_name(""))?;
    let drop_in = format!(
        "# Trimtab has borrowed the name {name}. `trimtab loader return` gives it back.\n\
         [Service]\n\
         ExecStartPre=-+\"{}\" loader refresh\n\
         Environment=\"PATH={STATE}/bin:{path}\"\n\
         BindReadOnlyPaths={STATE}/etc:{CONFIG_FOLDER}\n\
         ReadWritePaths=-{}\n",
        trimtab.display(),
        trimtab_subsystem::control::FOLDER,
    );
    fs::write(DROP_IN, drop_in)?;
    restart()
}

/// Removes all that `lend` made, however far it came.
fn remove() -> Result<()> {
    let gone = |result: std::io::Result<()>| {
        result
            .or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
    };
    gone(fs::remove_file(DROP_IN))
        .with_context(|| format!("cannot remove {DROP_IN}; run it with sudo"))?;
    // These succeed only on an empty folder.
    let _ = fs::remove_dir(Path::new(DROP_IN).with_file_name(""));
    if state("made-config-folder").exists() {
        let _ = fs::remove_dir(CONFIG_FOLDER);
    }
    gone(fs::remove_dir_all(STATE))?;
    let _ = fs::remove_dir(Path::new(STATE).with_file_name(""));
    Ok(())
}

fn restart() -> Result<()> {
    if Path::new("/run/systemd/system").exists() {
        systemctl(&["daemon-reload"])?;
        if systemctl(&["is-active", UNIT]).is_ok() {
            systemctl(&["restart", UNIT])?;
        }
    }
    Ok(())
}

pub fn run(command: &Loader, json: bool) -> Result<()> {
    let before = borrowed();
    let message = match command {
        Loader::Lend { name } => {
            let name = format!("scx_{}", name.strip_prefix("scx_").unwrap_or(name));
            lend(&name)?;
            format!(
                "{name} now starts Trimtab; try: scxctl start --sched {} --mode lowlatency",
                &name[4..]
            )
        }
        Loader::Return if !Path::new(STATE).exists() && !Path::new(DROP_IN).exists() => {
            "no name is borrowed".to_owned()
        }
        Loader::Return => {
            remove()?;
            restart()?;
            format!("{} is the loader's own again", before.unwrap_or("every name"))
        }
        Loader::Refresh => {
            return Ok(fs::write(
                state("etc/config.toml"),
                merged_config(before.context("no name is borrowed")?)?,
            )?);
        }
    };
    report(json, &json!({ "borrowed": borrowed() }), || message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_borrowed_names_arguments_change() {
        let theirs = "default_sched = 'scx_lavd'\n[scheds.scx_lavd]\nauto_mode = ['-x']\n[scheds.scx_flash]\ngaming_mode = ['-y']";
        let merged: Table = merge(theirs, "scx_flash").unwrap().parse().unwrap();
        assert_eq!(merged["default_sched"].as_str(), Some("scx_lavd"));
        assert_eq!(merged["scheds"]["scx_lavd"]["auto_mode"], Value::from(vec!["-x"]));
        assert_eq!(
            merged["scheds"]["scx_flash"]["gaming_mode"],
            Value::from(vec!["--mode", "gaming"])
        );
        assert_eq!(merged["scheds"]["scx_flash"].as_table().unwrap().len(), 5);
    }
}
