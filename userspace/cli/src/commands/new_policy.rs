//! `trimtab new-policy`: a crate to start from.

use std::fs;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use toml::Value;
use trimtab_subsystem::text::{plain, report};

use crate::args::NewPolicy;

macro_rules! starter {
    ($subsystem:literal) => {
        (
            $subsystem,
            include_str!(concat!(
                "../../../../examples/gallery/src/bin/starter-",
                $subsystem,
                ".rs"
            )),
            "starter",
        )
    };
}

/// By subsystem, a program with its test, and the name that its policy has there.
const STARTERS: &[(&str, &str, &str)] = &[
    ("sched", include_str!("../../../../examples/my-policy/src/main.rs"), "strict"),
    starter!("limits"),
    starter!("memtier"),
    starter!("wake"),
    starter!("shape"),
    starter!("steer"),
    starter!("warm"),
    starter!("place"),
];

/// Cargo refuses these for a program, or for a crate that depends on Trimtab's.
const TAKEN: &[&str] =
    &["build", "deps", "examples", "incremental", "trimtab-engine", "trimtab-policy"];

/// A folder's name, as a crate and a policy can have it.
fn crate_name(folder: &str) -> String {
    let words =
        folder.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').filter(|it| !it.is_empty());
    let name: String =
        words.collect::<Vec<_>>().join("-").to_lowercase().chars().take(24).collect();
    match name.starts_with(|c: char| c.is_ascii_alphabetic()) && !TAKEN.contains(&&*name) {
        true => name,
        false => format!("policy-{name}").trim_end_matches('-').to_owned(),
    }
}

fn manifest(name: &str, git: &str, rev: Option<&str>) -> String {
    let rev = rev.map_or(String::new(), |rev| format!(", rev = {}", Value::from(rev)));
    let source = format!("{{ git = {}{rev} }}", Value::from(git));
    format!(
        "[package]\nname = \"{name}\"\nversion = \"0.1.0\"\nedition = \"2024\"\n\n\
         [dependencies]\ntrimtab-engine = {source}\ntrimtab-policy = {source}\n\n\
         # It belongs to no workspace, wherever it is.\n[workspace]\n"
    )
}

pub fn run(args: &NewPolicy, json: bool) -> Result<()> {
    let (folder, shown) = (&args.folder, args.folder.display());
    let starter = STARTERS.iter().find(|(subsystem, ..)| *subsystem == args.subsystem);
    let (subsystem, source, old_name) = starter.context("that subsystem has no starter")?;
    let unknown =
        "this build does not know where its source is; name Trimtab's repository with --git URL";
    let git = args.git.as_deref().or(option_env!("TRIMTAB_SOURCE")).context(unknown)?;
    ensure!(
        git.contains("://"),
        "{git} is no URL; for a folder, write file:// before its whole path"
    );
    let rev = args.rev.as_deref().or(option_env!("TRIMTAB_COMMIT").filter(|_| args.git.is_none()));

    let cannot = || format!("cannot make a crate in {shown}");
    fs::create_dir_all(folder).with_context(cannot)?;
    let mut entries = fs::read_dir(folder).with_context(cannot)?.flatten();
    ensure!(
        entries.all(|it| it.file_name() == ".git"),
        "{shown} is not empty; choose a new folder"
    );
    let whole = fs::canonicalize(folder).with_context(cannot)?;
    let name = crate_name(&whole.file_name().unwrap_or_default().to_string_lossy());
    let source = source
        .replace(&format!("NAME: &str = \"{old_name}\""), &format!("NAME: &str = \"{name}\""));
    fs::create_dir(folder.join("src")).with_context(cannot)?;
    for (file, text) in [
        ("Cargo.toml", &*manifest(&name, git, rev)),
        ("src/main.rs", &source),
        (".gitignore", "/target\n"),
    ] {
        fs::write(folder.join(file), text).with_context(cannot)?;
    }
    let facts = json!({ "folder": whole.to_string_lossy(), "name": name, "subsystem": subsystem, "git": git, "rev": rev });
    report(json, &facts, || {
        format!(
            "{}\n    cargo test\n    cargo build --release\n    sudo trimtab swap {subsystem} target/release/{name}",
            plain(&format!(
                "made the {subsystem} policy `{name}` in {shown}, on Trimtab from {git}. There, run:"
            ))
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_subsystem_has_a_starter_that_takes_a_name() {
        assert!(STARTERS.iter().map(|it| it.0).eq(trimtab_daemon::SUBSYSTEMS.iter().copied()));
        assert!(
            STARTERS
                .iter()
                .all(|(_, text, name)| text.contains(&format!("NAME: &str = \"{name}\"")))
        );
    }

    #[test]
    fn any_folder_gives_a_name_that_cargo_takes() {
        let names = ["My Policy (2)", "2nd", "политика", "deps"].map(crate_name);
        assert_eq!(names, ["my-policy-2", "policy-2nd", "policy", "policy-deps"]);
        let written: toml::Table = manifest("a", "file:///a \"b\"", Some("c")).parse().unwrap();
        assert_eq!(
            written["dependencies"]["trimtab-policy"]["git"].as_str(),
            Some("file:///a \"b\"")
        );
    }
}
