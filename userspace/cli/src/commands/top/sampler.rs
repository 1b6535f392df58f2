//! Turns each reading of the host into panes, against the one before.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use anyhow::Result;
use trimtab_daemon::Status;
use trimtab_machinery::cgroups::Cgroup;
use trimtab_machinery::{Waits, now, procfs};
use trimtab_policy::{Span, Time};
use trimtab_subsystem::control::{self, Request};
use trimtab_subsystem::report::Pane;
use trimtab_subsystem::text::{Table, rough};
use trimtab_watch::Tally;

use crate::args::Sort;

const ROWS_SHOWN: usize = 60;
const PATH_WIDTH: usize = 56;
/// A reading looks at no more threads than this.
const MAX_THREADS: usize = 20_000;

/// A cgroup's or a thread's CPU time and waits, so far or in a window.
#[derive(Clone, Default)]
struct Figures {
    ran: Span,
    waits: Waits,
}

/// One that has run in the window.
pub struct Line {
    cgroup: Cgroup,
    thread: Option<u32>,
    ran: Span,
    wait_p99: Option<Span>,
}

pub struct Reading {
    pub subsystems: Vec<Pane>,
    /// Cgroups, then threads.
    lines: [Vec<Line>; 2],
    window: Span,
    footer: String,
}

pub struct Sampler {
    at: Time,
    status: Status,
    /// By cgroup id, with its own threads'.
    known: HashMap<u64, (Figures, HashMap<u32, Figures>)>,
    /// When it knows more than this, it forgets the cgroups that have gone.
    room: usize,
}

fn time_of_thread(id: u32) -> Option<Span> {
    let text = std::fs::read_to_string(format!("/proc/{id}/schedstat")).ok()?;
    text.split(' ').next()?.parse().ok().map(Span)
}

impl Sampler {
    pub fn new() -> Result<Self> {
        let mut sampler = Self {
            at: now(),
            status: control::ask(&Request::Status)?,
            known: HashMap::new(),
            room: 1024,
        };
        let _ = sampler.lines();
        Ok(sampler)
    }

    pub fn read(&mut self) -> Result<Reading> {
        let status: Status = control::ask(&Request::Status)?;
        let window = now() - std::mem::replace(&mut self.at, now());
        let subsystems = status.panes(&self.status, window);
        self.status = status;
        let (lines, footer) =
            self.lines().unwrap_or_else(|error| (Default::default(), format!("{error:#}")));
        Ok(Reading { subsystems, lines, window, footer })
    }

    /// With why they have no waits, if so.
    fn lines(&mut self) -> Result<([Vec<Line>; 2], String)> {
        let (mut pending, mut busy, mut threads) = (vec![Cgroup::root()?], Vec::new(), Vec::new());
        // Below a cgroup that has used nothing, nothing has changed, so most of a large tree is not read.
        while let Some(cgroup) = pending.pop() {
            let Some(ran) = cgroup.usage_usec().map(Span::micros) else { continue };
            if self.known.get(&cgroup.id).is_none_or(|(before, _)| before.ran != ran) {
                pending.extend(cgroup.children());
                let list = cgroup.read("cgroup.threads").unwrap_or_default();
                let own: Vec<u32> = list
                    .lines()
                    .filter_map(|id| id.parse().ok())
                    .take(MAX_THREADS - threads.len())
                    .collect();
                threads.extend(&own);
                busy.push((cgroup, ran, own));
            }
        }
        let asked = control::ask(&Request::Waits {
            cgroups: busy.iter().map(|(it, ..)| it.id).collect(),
            threads,
        });
        let footer =
            asked.as_ref().err().map_or(String::new(), |cause| format!("no waits: {cause:#}"));
        let (tallies, waits): (Vec<Tally>, Vec<Waits>) = asked.unwrap_or_default();
        let (mut tallies, mut waits, mut lines) =
            (tallies.into_iter(), waits.into_iter(), [Vec::new(), Vec::new()]);
        for (cgroup, ran, own) in busy {
            let figures = Figures { ran, waits: tallies.next().unwrap_or_default().waits };
            let own = own.into_iter().filter_map(|id| {
                let waits = waits.next().unwrap_or_default();
                Some((id, Figures { ran: time_of_thread(id)?, waits }))
            });
            let present = (figures, own.collect::<HashMap<_, _>>());
            if let Some((before, threads)) = self.known.get(&cgroup.id) {
                let line = |thread, now: &Figures, before: &Figures| {
                    let (ran, wait_p99) =
                        (now.ran - before.ran, now.waits.since(&before.waits).quantile(0.99));
                    (ran > Span::ZERO).then(|| Line {
                        cgroup: cgroup.clone(),
                        thread,
                        ran,
                        wait_p99,
                    })
                };
                lines[0].extend(line(None, &present.0, before));
                lines[1].extend(
                    present.1.iter().filter_map(|(id, now)| line(Some(*id), now, threads.get(id)?)),
                );
            }
            self.known.insert(cgroup.id, present);
        }
        if self.known.len() > self.room {
            let alive: HashSet<u64> =
                Cgroup::root()?.descendants().iter().map(|it| it.id).collect();
            self.known.retain(|id, _| alive.contains(id));
            self.room = 2 * alive.len();
        }
        Ok((lines, footer))
    }
}

impl Line {
    fn cells(&self, window: Span) -> Vec<String> {
        let (cgroup, dash) = (&self.cgroup, || "-".to_owned());
        let excess = cgroup.path.chars().count().saturating_sub(PATH_WIDTH);
        let path = [if excess > 0 { '…' } else { '/' }]
            .into_iter()
            .chain(cgroup.path.chars().skip(excess))
            .collect();
        let (cpu, wait) = (
            format!("{:.1}", self.ran.0 as f64 * 100.0 / window.0 as f64),
            self.wait_p99.map_or_else(dash, rough),
        );
        if let Some(id) = self.thread {
            return vec![
                id.to_string(),
                procfs::name_in(&Path::new("/proc").join(id.to_string())),
                cpu,
                wait,
                path,
            ];
        }
        let percent = |quota| format!("{:.0}", 100.0 * f64::from(quota));
        let weight = cgroup.read("cpu.weight").map_or_else(dash, |weight| weight.trim().to_owned());
        vec![path, cpu, weight, cgroup.quota().map_or_else(dash, percent), wait]
    }
}

impl Reading {
    /// The panes of cgroups and of threads, each with the path of each row's cgroup.
    pub fn lists(&mut self, sort: Sort) -> [(Pane, Vec<String>); 2] {
        let headings = [
            ["CGROUP", "CPU%", "WEIGHT", "LIMIT%", "WAIT P99"],
            ["THREAD", "NAME", "CPU%", "WAIT P99", "CGROUP"],
        ];
        std::array::from_fn(|index| {
            let (lines, mut table) = (&mut self.lines[index], Table::new(&headings[index]));
            let key = |it: &Line| (it.wait_p99.filter(|_| sort == Sort::Wait), it.ran);
            lines.sort_by(|a, b| {
                key(b).cmp(&key(a)).then_with(|| (&a.cgroup, a.thread).cmp(&(&b.cgroup, b.thread)))
            });
            let shown = &lines[..lines.len().min(ROWS_SHOWN)];
            shown.iter().for_each(|line| table.row(line.cells(self.window)));
            let pane = Pane {
                title: ["cgroups", "threads"][index].to_owned(),
                table,
                footer: self.footer.clone(),
            };
            (pane, shown.iter().map(|line| format!("/{}", line.cgroup.path)).collect())
        })
    }
}
