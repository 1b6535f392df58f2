//! Says which boots to make, on the host, and runs a boot's tests, in its guest.

use std::panic::catch_unwind;
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use trimtab_tests::daemon::Daemon;

use crate::boots::{self, Boot};

/// What `#[test(BOOT)]` declares.
pub struct Test {
    pub module: &'static str,
    pub name: &'static str,
    pub line: u32,
    pub boots: &'static [&'static Boot],
    pub body: fn(),
}

inventory::collect!(Test);

impl Test {
    /// By module, and then as they are written.
    fn all() -> Vec<&'static Self> {
        let mut all: Vec<_> = inventory::iter::<Self>.into_iter().collect();
        all.sort_by_key(|test| (test.module, test.line));
        all
    }

    fn path(&self) -> String {
        format!("{}::{}", self.module.trim_start_matches("guest::"), self.name)
    }
}

#[derive(Parser)]
enum Command {
    /// Prints a line for each boot: its kernel, name, files, machine and tests, with bars between
    Plan {
        /// Each picks the tests whose "PART KERNEL BOOT PATH" has it. "more" is every part but main
        #[arg(default_value = boots::MAIN)]
        words: Vec<String>,
    },
    /// Runs these tests, one at a time
    Run {
        #[arg(required = true)]
        paths: Vec<String>,
    },
}

fn plan(words: &[String]) -> Result<(), String> {
    let (mut unused, mut lines): (Vec<&String>, _) = (words.iter().collect(), Vec::new());
    let parts: Vec<&str> = boots::ALL.iter().flat_map(|boot| boot.runs).map(|run| run.1).collect();
    for (boot, (kernel, part)) in
        boots::ALL.iter().flat_map(|it| it.runs.iter().map(move |run| (it, run)))
    {
        let has_boot = |test: &&Test| test.boots.iter().any(|other| other.name == boot.name);
        let mut paths: Vec<String> =
            Test::all().into_iter().filter(has_boot).map(Test::path).collect();
        paths.retain(|path| {
            let picks = |word: &String| match word.as_str() {
                "more" => *part != boots::MAIN,
                word if parts.contains(&word) => word == *part,
                word => format!("{part} {kernel} {} {path}", boot.name).contains(word),
            };
            unused.retain(|word| !picks(word));
            words.iter().any(picks)
        });
        if !paths.is_empty() {
            let (machine, paths) = (boot.machine.join(" "), paths.join(" "));
            lines.push(format!("{kernel}|{}|{}|{machine}|{paths}", boot.name, boot.files));
        }
    }
    match unused.first() {
        Some(word) => Err(format!("no part, kernel, boot or test has {word:?} in its name")),
        None => {
            println!("{}", lines.join("\n"));
            Ok(())
        }
    }
}

fn run(paths: &[String]) -> Result<(), String> {
    let (all, mut failed) = (Test::all(), Vec::new());
    let find = |path: &String| {
        all.iter().find(|test| test.path() == *path).ok_or(format!("there is no test {path}"))
    };
    let tests: Vec<_> = paths.iter().map(find).collect::<Result<_, _>>()?;
    for (index, test) in tests.iter().enumerate() {
        let (began, ends_module) =
            (Instant::now(), tests.get(index + 1).is_none_or(|next| next.module != test.module));
        let passed = catch_unwind(test.body).is_ok()
            & (!ends_module || catch_unwind(Daemon::stop_shared).is_ok());
        println!(
            "test {} ... {} ({:.1} s)",
            test.path(),
            if passed { "ok" } else { "FAILED" },
            began.elapsed().as_secs_f64()
        );
        failed.extend((!passed).then(|| test.path()));
    }
    println!("{} passed, {} failed", tests.len() - failed.len(), failed.len());
    if failed.is_empty() { Ok(()) } else { Err(format!("these failed: {}", failed.join(" "))) }
}

pub fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Plan { words } => plan(&words),
        Command::Run { paths } => run(&paths),
    };
    result
        .inspect_err(|cause| eprintln!("error: {cause}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
