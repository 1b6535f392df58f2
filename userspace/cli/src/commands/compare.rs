//! `trimtab compare`: the user's own workload under the kernel's scheduler and under policies.

use std::io::Read;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use rustix::process::{Pid, Signal};
use serde::Serialize;
use serde_json::json;
use trimtab_machinery::probe;

use crate::args::Compare;
use trimtab_daemon::Catalogue;
use trimtab_daemon::Status;
use trimtab_subsystem::Home;
use trimtab_subsystem::choice::{Choice, Setting};
use trimtab_subsystem::control::{self, Request};
use trimtab_subsystem::text::{Table, report};
use trimtab_subsystem_sched::{SchedStatus, Scheduling};

const BASELINE: &str = "kernel";
const MEASURES: [&str; 3] = ["wall time (s)", "CPU time (s)", "context switches"];

/// A daemon of our own, which cannot outlive us.
struct Attached(Child);

impl Attached {
    fn start(words: &[&str]) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command
            .args(["run", "--config", "/dev/null", "--sched", words[0]])
            .args(words[1..].iter().flat_map(|word| ["--set", word]));
        // SAFETY: the closure makes one system call, and allocates and locks nothing.
        unsafe {
            command.pre_exec(|| {
                Ok(rustix::process::set_parent_process_death_signal(Some(Signal::TERM))?)
            })
        };
        let log = rustix::fs::memfd_create("log", rustix::fs::MemfdFlags::CLOEXEC)?;
        let mut daemon = Self(command.stdin(Stdio::null()).stderr(log.try_clone()?).spawn()?);
        while control::ask::<Status>(&Request::Status).is_err() {
            if daemon.0.try_wait()?.is_some() {
                let log = std::fs::read_to_string(format!(
                    "/proc/self/fd/{}",
                    std::os::fd::AsRawFd::as_raw_fd(&log)
                ))?;
                bail!("{}", log.rsplit("error: ").next().unwrap_or_default().trim());
            }
            std::thread::sleep(Duration::from_millis(20));
        }
        Ok(daemon)
    }

    /// Whether the policy was in charge the whole time.
    fn held() -> Result<bool> {
        let status: Status = control::ask(&Request::Status)?;
        let undisturbed =
            |sched: &SchedStatus| sched.ejections == 0 && sched.top.stats.fallbacks == 0;
        Ok(status.of::<Scheduling>().is_some_and(undisturbed))
    }
}

impl Drop for Attached {
    fn drop(&mut self) {
        if let Ok(None) = self.0.try_wait() {
            let _ = rustix::process::kill_process(Pid::from_child(&self.0), Signal::TERM);
            let _ = self.0.wait();
        }
    }
}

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

#[derive(Debug, Serialize)]
struct Summary {
    samples: Vec<f64>,
    mean: f64,
    stddev: f64,
    /// From the kernel's mean, in percent of it.
    change_percent: Option<f64>,
    /// Half the width of that change's 95% interval, by Welch's method.
    margin_percent: Option<f64>,
}

impl Summary {
    fn new(samples: Vec<f64>, baseline: Option<&Self>) -> Self {
        let n = samples.len() as f64;
        let mean = samples.iter().sum::<f64>() / n;
        let variance =
            samples.iter().map(|sample| (sample - mean).powi(2)).sum::<f64>() / (n - 1.0);
        let baseline = baseline.filter(|baseline| baseline.mean != 0.0);
        let margin = |baseline: &Self| {
            let other = baseline.stddev.powi(2);
            let freedom = (n - 1.0) * (variance + other).powi(2)
                / (variance.powi(2) + other.powi(2)).max(f64::MIN_POSITIVE);
            // Student's t at 97.5%, with the degrees of freedom rounded down.
            let table = [
                (30.0, 2.04),
                (15.0, 2.13),
                (10.0, 2.23),
                (8.0, 2.31),
                (6.0, 2.45),
                (5.0, 2.57),
                (4.0, 2.78),
                (3.0, 3.18),
                (2.0, 4.30),
            ];
            let t =
                table.into_iter().find(|(least, _)| freedom >= *least).map_or(12.71, |(_, t)| t);
            100.0 * t * ((variance + other) / n).sqrt() / baseline.mean.abs()
        };
        let change_percent =
            baseline.map(|baseline| 100.0 * (mean - baseline.mean) / baseline.mean.abs());
        Self {
            samples,
            mean,
            stddev: variance.sqrt(),
            change_percent,
            margin_percent: baseline.map(margin),
        }
    }

    fn verdict(&self) -> String {
        let Some((change, margin)) = self.change_percent.zip(self.margin_percent) else {
            return String::new();
        };
        format!(
            "{change:+.1}% ± {margin:.1}%{}",
            if change.abs() <= margin { " (within the spread)" } else { "" }
        )
    }
}

pub fn run(args: &Compare, json: bool, catalogue: Catalogue) -> Result<()> {
    let mut contenders = vec![Vec::new()];
    for policy in &args.policy {
        let words: Vec<&str> = policy.split_whitespace().collect();
        let settings: Vec<Setting> = words
            .iter()
            .skip(1)
            .map(|word| word.parse().map_err(|cause| anyhow!("{word}: {cause}")))
            .collect::<Result<_>>()?;
        Choice::new(words.first().unwrap_or(&""), &settings)?.engine(catalogue.sched)?;
        contenders.push(words);
    }
    trimtab_daemon::doctor::require(Scheduling::NAME)?;
    ensure!(
        probe::attached_scheduler().is_none(),
        "Trimtab is running, and the comparison needs the kernel's scheduler too; stop it first"
    );
    let names: Vec<&str> =
        [BASELINE].into_iter().chain(args.policy.iter().map(String::as_str)).collect();

    let progress = ProgressBar::new(1 + u64::from(args.runs) * names.len() as u64)
        .with_style(ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}")?);
    progress.set_message("warming up");
    measure(args)?;
    let (mut runs, mut lapses) = (vec![Vec::new(); names.len()], vec![0; names.len()]);
    // In turns, each round starting one later, so that drift and order favour nobody.
    for index in (0..args.runs as usize)
        .flat_map(|round| (0..contenders.len()).map(move |turn| round + turn))
        .map(|turn| turn % names.len())
    {
        progress.inc(1);
        progress.set_message(names[index].to_owned());
        let daemon = (index > 0).then(|| Attached::start(&contenders[index])).transpose()?;
        runs[index].push(measure(args).with_context(|| format!("under {}", names[index]))?);
        lapses[index] += u32::from(daemon.is_some() && !Attached::held()?);
    }
    progress.finish_and_clear();

    let (mut table, mut results) = (
        Table::new(&["MEASURE", "SCHEDULER", "MEAN", "STDDEV", "AGAINST THE KERNEL (95%)"]),
        Vec::new(),
    );
    for (column, title) in
        MEASURES.into_iter().chain(args.metric.iter().map(String::as_str)).enumerate()
    {
        let samples = |index: usize| runs[index].iter().map(|run| run[column]).collect();
        let baseline = Summary::new(samples(0), None);
        let decimals = (3 - baseline.mean.abs().max(1e-6).log10().floor() as i32).max(0) as usize;
        for (index, name) in names.iter().enumerate() {
            let summary = Summary::new(samples(index), (index > 0).then_some(&baseline));
            table.row([
                if index == 0 { title } else { "" },
                name,
                &format!("{:.decimals$}", summary.mean),
                &format!("{:.decimals$}", summary.stddev),
                &summary.verdict(),
            ]);
            results.push(json!({ "measure": title, "scheduler": name, "summary": summary, "runs_with_fallback": lapses[index] }));
        }
    }
    let lapsed = names.iter().zip(&lapses).filter(|(_, count)| **count > 0);
    let warnings: String = lapsed.map(|(name, count)| format!("\n{name} fell back or was ejected in {count} runs, so its figures are not its alone.")).collect();
    report(json, &json!({ "runs": args.runs, "results": results }), || format!("{table}{warnings}"))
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

    #[test]
    fn a_change_is_told_from_noise() {
        let kernel = Summary::new(vec![9.0, 10.0, 11.0], None);
        assert_eq!(Summary::new(vec![4.0, 5.0, 6.0], Some(&kernel)).verdict(), "-50.0% ± 22.7%");
        assert_eq!(
            Summary::new(vec![10.0, 11.0, 12.0], Some(&kernel)).verdict(),
            "+10.0% ± 22.7% (within the spread)"
        );
    }
}
