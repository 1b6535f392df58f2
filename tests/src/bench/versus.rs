//! Every program of programs.rs under every scheduler, as the median and range of several seeds.

use std::collections::BTreeMap;
use std::panic::catch_unwind;
use std::time::{Duration, Instant};

use serde_json::json;

use super::programs::{self, PROGRAMS, Program, Run};
use super::{PEERS, Table, field, under};
use crate::cgroup::Cgroup;
use crate::daemon::request;
use crate::guest::write;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
enum Company {
    Alone,
    /// A spinner for each CPU, in a sibling cgroup of equal weight.
    Batch,
    /// The same with cpu.idle, which is how an operator would tune the kernel.
    Idle,
}

#[derive(clap::Args)]
#[group(id = "versus")]
pub struct Args {
    /// For versus: the schedulers, in place of the kernel's, the peers, fair, shinjuku and fifo.
    #[arg(long, value_delimiter = ',')]
    under: Vec<String>,
    /// For versus: only the programs whose name has one of these words.
    #[arg(long, value_delimiter = ',')]
    only: Vec<String>,
    #[arg(long, value_delimiter = ',', default_value = "alone,batch,idle")]
    company: Vec<Company>,
    #[arg(long, default_value_t = 3)]
    seeds: u64,
}

/// By program, company and measure, the row's title and each scheduler's figures.
type Rows<'a> = BTreeMap<(usize, Company, usize), (String, BTreeMap<&'a str, Vec<f64>>)>;

/// The dispatches that were made in a policy's place, and all of them. A peer has neither.
fn dispatches() -> Option<[f64; 2]> {
    let status = request(&json!({ "request": "status" }))?;
    let count = |pointer| status["sched"].pointer(pointer)?.as_f64();
    let fallbacks = count("/fallback_dispatches")?;
    let others =
        count("/plan_dispatches")? + count("/transactions/committed")? + count("/rescues")?;
    Some([fallbacks, fallbacks + others])
}

fn rounded(figure: f64) -> String {
    format!("{figure:.*}", usize::from(figure < 100.0) + usize::from(figure < 10.0))
}

fn spread(figures: Option<&Vec<f64>>) -> String {
    let Some(mut sorted) = figures.cloned() else { return String::new() };
    sorted.sort_by(f64::total_cmp);
    let Some((least, most)) = sorted.first().zip(sorted.last()) else { return "failed".to_owned() };
    format!("{} ({}-{})", rounded(sorted[sorted.len() / 2]), rounded(*least), rounded(*most))
}

struct Contest<'a> {
    args: &'a Args,
    programs: Vec<&'static Program>,
    cpus: u64,
    service: Cgroup,
    batch: Cgroup,
    rows: Rows<'a>,
    /// By scheduler, the highest percentage of fallbacks in any program.
    fallbacks: BTreeMap<&'a str, f64>,
}

impl<'a> Contest<'a> {
    /// A program's figures, and then the CPUs that batch work had meanwhile.
    fn once(&self, program: &Program, seed: u64) -> Option<Vec<f64>> {
        // Programs that take no seed at least start at another point between two ticks.
        std::thread::sleep(Duration::from_micros(1300 * seed));
        let (run, used, began) =
            (Run { cpus: self.cpus, seed }, self.batch.usage(), Instant::now());
        let mut figures = catch_unwind(|| (program.run)(&run)).ok()?;
        figures.push((self.batch.usage() - used) / began.elapsed().as_secs_f64());
        Some(figures)
    }

    fn measure(&mut self, scheduler: &'a str, company: Company) {
        // That is a way to tune the kernel, which Trimtab must match. It is no baseline for a peer.
        if company == Company::Idle && PEERS.contains(&scheduler) {
            return;
        }
        self.batch.set("cpu.idle", if company == Company::Idle { "1" } else { "0" });
        let alone = company == Company::Alone;
        let _spinners =
            (!alone).then(|| self.batch.spin(&format!("--threads {} --burst-us 1000", self.cpus)));
        for (index, program) in self.programs.clone().into_iter().enumerate() {
            if !alone && !program.in_company {
                continue;
            }
            match alone && program.server.is_none() {
                true => write("/sys/fs/cgroup/cgroup.procs", "0"),
                false => self.service.set("cgroup.procs", "0"),
            }
            let before = dispatches();
            let runs: Option<Vec<_>> =
                (1..=self.args.seeds).map(|seed| self.once(program, seed)).collect();
            let runs = runs.unwrap_or_default();
            let share =
                before.zip(dispatches()).map(|(a, b)| 100.0 * (b[0] - a[0]) / (b[1] - a[1]));
            if let Some(share) = share {
                let worst = self.fallbacks.entry(scheduler).or_default();
                *worst = worst.max(share);
            }
            let beside = ["", " beside batch", " beside cpu.idle"][company as usize];
            let measures = program.measures.iter().chain((!alone).then_some(&"batch CPUs"));
            for (at, measure) in measures.enumerate() {
                let title = format!("{}{beside}: {measure}", program.name);
                let row = self.rows.entry((index, company, at)).or_insert((title, BTreeMap::new()));
                row.1.insert(scheduler, runs.iter().map(|figures| figures[at]).collect());
                let fallbacks = share
                    .filter(|share| *share > 0.0)
                    .map(|share| format!(", {share:.1}% fallbacks"));
                eprintln!(
                    "{scheduler}: {} {}{}",
                    row.0,
                    spread(row.1.get(scheduler)),
                    fallbacks.unwrap_or_default()
                );
            }
        }
        write("/sys/fs/cgroup/cgroup.procs", "0");
    }
}

pub fn run(args: &Args) {
    let wanted = |program: &&Program| {
        args.only.is_empty() || args.only.iter().any(|word| program.name.contains(word))
    };
    let mut contest = Contest {
        args,
        programs: PROGRAMS.iter().filter(wanted).collect(),
        cpus: std::thread::available_parallelism().expect("CPUs").get() as u64,
        service: Cgroup::new("service"),
        batch: Cgroup::new("batch"),
        rows: Rows::new(),
        fallbacks: BTreeMap::new(),
    };
    programs::start(&contest.programs, &contest.service, contest.cpus);
    let schedulers = match args.under.is_empty() {
        true => field(&["fair", "shinjuku", "fifo"]),
        false => args.under.iter().map(String::as_str).collect(),
    };
    let each = schedulers.iter().map(|scheduler| {
        let all = || args.company.iter().for_each(|company| contest.measure(scheduler, *company));
        under(scheduler, all).map_or("no", |()| "yes").to_owned()
    });
    let lasted = each.collect();

    let title = format!("{} CPUs: the median and range of {} seeds", contest.cpus, args.seeds);
    let columns = schedulers.iter().map(|name| format!("{name:>19}"));
    let heading: Vec<_> = [format!("{:52}", "Work")].into_iter().chain(columns).collect();
    let table = Table::new(&title, &heading.iter().map(String::as_str).collect::<Vec<_>>());
    for (title, figures) in contest.rows.values() {
        table.row(title, Some(schedulers.iter().map(|name| spread(figures.get(name))).collect()));
    }
    let share = |name| contest.fallbacks.get(name).map_or(String::new(), |it| format!("{it:.1}%"));
    table.row("Dispatches by fallback, at worst", Some(schedulers.iter().map(share).collect()));
    table.row("In charge throughout", Some(lasted));
}
