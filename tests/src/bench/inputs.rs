//! Time and memory for each kind of input at a usual size, at ten times that, and past its limit.

use rustix::process::Signal;

use super::Table;
use super::cost::Cost;
use crate::cgroup::Cgroup;
use crate::daemon::{Daemon, sched};
use crate::guest::{Process, sh, wait_until, write};
use crate::limits::{App, config};

const FILE: &str = "/tmp/input";
const JOURNAL: &str = "/run/trimtab/journal/limits";

fn measure(table: &Table, what: &str, file: &str, args: &[&str], code: i32) {
    let bytes = std::fs::metadata(file).expect("the input").len();
    let cost = Cost::of(args, code);
    let figures = [bytes as f64 / 1024.0, cost.wall_ms, cost.peak_mib];
    table.row(what, Some(figures.map(|figure| format!("{figure:.0}")).to_vec()));
}

fn journal_of(members: usize) -> (Vec<Cgroup>, App<0>) {
    let app = App::new([]);
    let groups: Vec<Cgroup> = (0..members).map(|at| Cgroup::new(&format!("shop/{at}"))).collect();
    let daemon = Daemon::with_config(&config(100.0, 100_000, ""));
    wait_until("the limits", || groups.iter().all(|it| it.cpu_limit().is_finite()));
    daemon.process.signal(Signal::STOP);
    sh("pkill -KILL -x tt-guardian").ok();
    (groups, app)
}

pub fn run() {
    let table = Table::new("Inputs, instruction-counted", &["Input", "KiB", "ms", "Peak MiB"]);
    for apps in [100, 1000] {
        let app = |at: usize| config(1.5, 256, "").replace("shop", &format!("shop{at}"));
        write(FILE, &(0..apps).map(app).collect::<String>());
        measure(&table, &format!("A config of {apps} apps"), FILE, &["check", FILE], 0);
    }
    for seconds in [1, 10] {
        let daemon = Daemon::with_config(&sched("fifo", ""));
        let task = Process::ready("trimtab-load spin --threads 4 --nap-us 1000");
        sh(&format!("rm {FILE} && trimtab record --duration {seconds}s {FILE}")).ok();
        drop(task);
        daemon.finish();
        measure(&table, &format!("A recording of {seconds} s"), FILE, &["replay", FILE], 0);
    }
    for members in [100, 1000] {
        let _cgroups = journal_of(members);
        measure(&table, &format!("A journal of {members} members"), JOURNAL, &["restore"], 0);
    }
    sh(&format!(
        r"printf 'TTRECORD\1\0\0\0\377\377\377\377' >{FILE}; truncate -s 10G {FILE} {JOURNAL}"
    ))
    .ok();
    measure(&table, "Refusing a config", FILE, &["check", FILE], 1);
    measure(&table, "Refusing a recording", FILE, &["replay", FILE], 1);
    measure(&table, "Refusing a journal", JOURNAL, &["restore"], 1);
    sh(&format!("rm {FILE} {JOURNAL}")).ok();
}
