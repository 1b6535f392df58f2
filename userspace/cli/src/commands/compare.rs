//! `trimtab compare`: the user's own workload under the kernel's scheduler and under policies.

use std::io::Read;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use trimtab_daemon::Catalogue;
use trimtab_subsystem::choice::{Choice, Setting};
use trimtab_subsystem::text::report;

use crate::args::Compare;

const MEASURES: [&str; 3] = ["wall time (s)", "CPU time (s)", "context switches"];

/// The CPU seconds and context switches of the children that have been waited for.
fn children_usage() -> [f64; 2] {
    // SAFETY: rusage is plain integers, so zeroes are a value, and getrusage writes only within it.
    let usage = unsafe {
        let mut usage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_CHILDREN, &raw mut usage);
        usage
    };
    let seconds = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 / 1e6;
    [seconds(usage.ru_utime) + seconds(usage.ru_stime), (usage.ru_nvcsw + usage.ru_nivcsw) as f64]
}

/// The number after the last occurrence of a label. A comma could be a decimal or a thousands mark.
fn number_after(output: &str, label: &str) -> Result<f64> {
    let (_, rest) =
        output.rsplit_once(label).ok_or_else(|| anyhow!("the command did not print {label:?}"))?;
    let rest = rest.trim_start_matches([' ', '\t', ':', '=', '"']);
    let word: String =
        rest.chars().take_while(|c| c.is_ascii_digit() || ".,-+eE".contains(*c)).collect();
    let word = word.trim_end_matches(|c: char| !c.is_ascii_digit());
    word.parse().map_err(|_| {
        anyhow!(
            "{label:?} is followed by {:?}, which is no plain number",
            rest.split_whitespace().next().unwrap_or("")
        )
    })
}

fn measure(args: &Compare) -> Result<Vec<f64>> {
    let (mut reader, writer) = std::io::pipe()?;
    let mut command = Command::new(&args.command[0]);
    command
        .args(&args.command[1..])
        .stdin(Stdio::null())
        .stdout(writer.try_clone()?)
        .stderr(writer);
    if let Some((user, group)) = super::sudo::invoking_user() {
        command.uid(user).gid(group);
    }
    let (before, began) = (children_usage(), Instant::now());
    let mut child =
        command.spawn().with_context(|| format!("cannot run {}", args.command[0].display()))?;
    drop(command);
    // Only the end is kept, however much it prints.
    let mut output = Vec::new();
    while reader.by_ref().take(1 << 20).read_to_end(&mut output)? > 0 {
        output.drain(..output.len().saturating_sub(1 << 20));
    }
    let (status, wall, after) = (child.wait()?, began.elapsed(), children_usage());
    let output = String::from_utf8_lossy(&output);
    let last: Vec<&str> = output.lines().rev().take(5).collect();
    ensure!(
        status.success(),
        "the command failed ({status})\n{}",
        last.into_iter().rev().collect::<Vec<_>>().join("\n")
    );
    let own = [wall.as_secs_f64(), after[0] - before[0], after[1] - before[1]].map(Ok);
    own.into_iter().chain(args.metric.iter().map(|label| number_after(&output, label))).collect()
}

pub fn run(args: &Compare, json: bool, catalogue: Catalogue) -> Result<()> {
    for policy in &args.policy {
        let words: Vec<&str> = policy.split_whitespace().collect();
        let settings: Vec<Setting> = words
            .iter()
            .skip(1)
            .map(|word| word.parse().map_err(|cause| anyhow!("{word}: {cause}")))
            .collect::<Result<_>>()?;
        Choice::new(words.first().unwrap_or(&""), &settings)?.engine(catalogue.sched)?;
    }
    let titles: Vec<&str> =
        MEASURES.into_iter().chain(args.metric.iter().map(String::as_str)).collect();
    let (results, text) = super::contest::run(&args.policy, args.runs, &titles, || measure(args))?;
    report(json, &results, || text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_last_number_with_a_label_and_refuses_to_guess() {
        assert_eq!(number_after("p99: 1\n{\"p99\": 2.5e1, \"x\": 1}", "p99").unwrap(), 25.0);
        assert_eq!(number_after("took 12.5ms.", "took").unwrap(), 12.5);
        assert!(number_after("rate 1,234", "rate").unwrap_err().to_string().contains("1,234"));
        assert!(number_after("", "rate").is_err());
    }
}
