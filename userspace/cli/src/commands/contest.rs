//! One workload under the kernel's scheduler and under policies, in turns.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use rustix::process::{Pid, Signal};
use serde::Serialize;
use serde_json::{Value, json};
use trimtab_daemon::Status;
use trimtab_machinery::probe;
use trimtab_subsystem::Home;
use trimtab_subsystem::choice::KERNEL;
use trimtab_subsystem::control::{self, Request};
use trimtab_subsystem::text::Table;
use trimtab_subsystem_sched::{SchedStatus, Scheduling};

use crate::measure::statistics::reach;

/// A daemon of our own, which cannot outlive us.
struct Attached(Child);

impl Attached {
    fn start(policy: &str) -> Result<Self> {
        let words: Vec<&str> = policy.split_whitespace().collect();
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
            100.0 * reach(0.95, freedom) * ((variance + other) / n).sqrt() / baseline.mean.abs()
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

/// Each policy is a name and any parameters. `measure` gives a figure for each title. Returns the
/// results as JSON and as text.
pub fn run(
    policies: &[String],
    rounds: u32,
    titles: &[&str],
    mut measure: impl FnMut() -> Result<Vec<f64>>,
) -> Result<(Value, String)> {
    trimtab_daemon::doctor::require(Scheduling::NAME)?;
    ensure!(
        probe::attached_scheduler().is_none(),
        "Trimtab is running, and the comparison needs the kernel's scheduler too; stop it first, or use `trimtab trial`"
    );
    let names: Vec<&str> =
        [KERNEL].into_iter().chain(policies.iter().map(String::as_str)).collect();

    let progress = ProgressBar::new(1 + u64::from(rounds) * names.len() as u64)
        .with_style(ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}")?);
    progress.set_message("warming up");
    measure()?;
    let (mut runs, mut lapses) = (vec![Vec::new(); names.len()], vec![0; names.len()]);
    // In turns, each round starting one later, so that drift and order favour nobody.
    for index in (0..rounds as usize)
        .flat_map(|round| (0..names.len()).map(move |turn| round + turn))
        .map(|turn| turn % names.len())
    {
        progress.inc(1);
        progress.set_message(names[index].to_owned());
        let daemon = (index > 0).then(|| Attached::start(names[index])).transpose()?;
        runs[index].push(measure().with_context(|| format!("under {}", names[index]))?);
        lapses[index] += u32::from(daemon.is_some() && !Attached::held()?);
    }
    progress.finish_and_clear();

    let (mut table, mut results) = (
        Table::new(&["MEASURE", "SCHEDULER", "MEAN", "STDDEV", "AGAINST THE KERNEL (95%)"]),
        Vec::new(),
    );
    for (column, title) in titles.iter().copied().enumerate() {
        let samples = |index: usize| runs[index].iter().map(|run| run[column]).collect();
        let baseline = Summary::new(samples(0), None);
        let decimals = super::decimals(baseline.mean);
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
    Ok((json!({ "runs": rounds, "results": results }), format!("{table}{warnings}")))
}

#[cfg(test)]
mod tests {
    use super::*;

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
