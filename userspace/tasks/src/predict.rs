//! Runs a workload on the bench's machine, under one policy.

use std::collections::HashMap;
use std::process::Command;

use serde::Serialize;
use trimtab_policy::sched::machine::{Control, Decide, Machine, Newcomer, Script, Setup, Usage};
use trimtab_policy::sched::wire::{bucket_bound, quantile};
use trimtab_policy::sched::{Cpu, TaskId};
use trimtab_policy::{CpuId, CpuSet, Span, Time};

use crate::workload::{Act, State, Task, Workload};

/// A switch is taken to cost as much as the recording's quickest wake-ups took, up to this.
const DEAREST_SWITCH: Span = Span::micros(10);
/// A step of the engine, in switches.
const ENGINE_STEP: u64 = 3;

/// A policy, with the config's `deadline`, `max_wait` and `lag`.
pub struct Trial {
    /// Takes its steps.
    pub policy: Decide,
    /// In that order.
    pub bounds: [Span; 3],
}

/// How a cgroup's own tasks fared. A wait is from wanting a CPU to having one.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Standing {
    pub cgroup: String,
    /// Of all the CPUs' time.
    pub cpu_share: f64,
    pub waits: u64,
    pub wait_mean_ns: Option<u64>,
    /// This and the next are at most a quarter too high, up to 3 s.
    pub wait_p50_ns: Option<u64>,
    pub wait_p99_ns: Option<u64>,
}

/// What happened, or would happen, under one scheduler.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Outcome {
    /// The time that it covers. A prediction ends early when a busy task has done all that it was seen to do.
    pub duration_ns: u64,
    /// When the built-in plan took over, because the policy owed a decision for too long.
    pub fallback_ns: Option<u64>,
    /// What the policy's plan names, and the recording does not have.
    pub warnings: Vec<String>,
    /// In the same order for every scheduler.
    pub cgroups: Vec<Standing>,
}

fn percentile(counts: &[u64], share: f64) -> Option<Span> {
    quantile(counts.iter().enumerate().map(|(bucket, count)| (bucket_bound(bucket), *count)), share)
}

impl Workload {
    fn standing(&self, path: &str, usage: &Usage, duration: Span) -> Standing {
        let waits = usage.waits.iter().sum();
        // The last bucket has no end, so its waits are given all of the time that was waited.
        let (last, longest) =
            (bucket_bound(usage.waits.len().saturating_sub(1)), usage.waits.last());
        let open_ended = || usage.waited.0.checked_div(*longest?).map(|mean| mean.max(last));
        let bounded = |share| {
            percentile(&usage.waits, share)
                .and_then(|it| if it.0 < last { Some(it.0) } else { open_ended() })
        };
        Standing {
            cgroup: format!("/{path}"),
            cpu_share: usage.ran.0 as f64 / duration.0.max(1) as f64 / self.host.cpus.len() as f64,
            waits,
            wait_mean_ns: usage.waited.0.checked_div(waits),
            wait_p50_ns: bounded(0.5),
            wait_p99_ns: bounded(0.99),
        }
    }

    /// What the recording itself shows.
    pub fn as_recorded(&self) -> Outcome {
        let each = self.cgroups.iter().map(|(path, usage)| self.standing(path, usage, self.length));
        Outcome {
            duration_ns: self.length.0,
            fallback_ns: None,
            warnings: Vec::new(),
            cgroups: each.collect(),
        }
    }

    fn switch_cost(&self) -> Span {
        percentile(&self.wake_waits, 0.01).unwrap_or(DEAREST_SWITCH).min(DEAREST_SWITCH)
    }

    fn setup(&self, bounds: [Span; 3]) -> Setup {
        let cpu = |&[id, core, domain, node]: &[u32; 4]| {
            let mut cpu = Cpu::default();
            (cpu.id, cpu.core, cpu.domain, cpu.node) = (CpuId(id), CpuId(core), domain, node);
            cpu
        };
        let (cpus, switch) = (self.host.cpus.iter().map(cpu).collect(), self.switch_cost());
        let (tick, engine) = (self.host.tick, Some(switch * ENGINE_STEP));
        Setup { cpus, tick, switch, engine, bounds, users: self.users.clone() }
    }

    /// What a task does once it has done all that it was seen to do.
    fn finish(&self, task: &Task, script: &mut Script) {
        let length = self.length.0;
        let is_ready = matches!(task.state, State::Running(_) | State::Waiting(_));
        let last_burst = task.acts.iter().rev().map_while(|act| match act {
            Act::Sleep(_) | Act::SleepUntil(_) | Act::Await => None,
            Act::Run(burst, _) => Some(*burst),
            _ => Some(0),
        });
        // It wanted all the time that it could get.
        if is_ready && 2 * last_burst.sum::<u64>() >= task.ran && task.begins == Some(0) {
            return script.push(b'r', u64::MAX);
        }
        if task.state == State::Exited {
            return;
        }
        // What followed would be the doing of a host that lacks it.
        if task.ran >= length / 50 && (is_ready || task.active >= length - length / 20) {
            script.push(b'f', 0);
        }
        script.push(b's', u64::MAX);
    }

    fn script(&self, task: &Task, first: TaskId, machine: &mut Machine) -> Script {
        let (mut script, switch) = (Script::default(), self.switch_cost());
        for act in &task.acts {
            match *act {
                // The machine adds the cost of the preemptions that come about there.
                Act::Run(burst, preemptions) => {
                    script.push(b'r', burst - (switch.0 * u64::from(preemptions)).min(burst / 2))
                }
                Act::Sleep(span) => script.push(b's', span),
                Act::SleepUntil(time) => script.sleep_until(Time(time)),
                Act::Await => script.push(b'a', 0),
                Act::Wake(other, sync) => {
                    script.push(if sync { b'y' } else { b'w' }, (first.0 + other).into())
                }
                Act::Request(port) => script.push(b'q', port.into()),
                Act::Rename(name) => script.rename(&self.names[name as usize]),
                Act::Move(place) => {
                    script.push(b'm', machine.cgroup(&self.cgroups[place as usize].0))
                }
            }
        }
        self.finish(task, &mut script);
        script
    }

    fn populate(&self, machine: &mut Machine) {
        for (path, it) in &self.controls {
            machine
                .control(path, Control { weight: it.weight, quota: it.quota, period: it.period });
        }
        let online: CpuSet = self.host.cpus.iter().map(|cpu| CpuId(cpu[0])).collect();
        let (mut leaders, mut ids) = (HashMap::new(), Vec::new());
        for Task { thread, first: (name, place), .. } in &self.tasks {
            let name = &self.names[*name as usize];
            let process_name =
                if thread.id == thread.process { name } else { &thread.process_name };
            let cpus =
                thread.cpus.as_ref().map(|cpus| **cpus & online).filter(|cpus| !cpus.is_empty());
            let id = machine.add_task(&Newcomer {
                name,
                process: (leaders.get(&thread.process).copied(), process_name),
                cgroup: &self.cgroups[*place as usize].0,
                nice: thread.nice,
                weight: (100.0 / 1.25f64.powi(thread.nice.clamp(-20, 19))).round().max(1.0) as u32,
                policy: thread.policy,
                user: thread.user,
                kernel: thread.kernel,
                cpus: cpus.unwrap_or(online),
            });
            leaders.entry(thread.process).or_insert(id);
            ids.push(id);
        }
        for (task, id) in self.tasks.iter().zip(&ids) {
            let script = self.script(task, ids[0], machine);
            machine.set_script(*id, &script);
            task.begins.into_iter().for_each(|at| machine.begin(*id, Time(at)));
        }
    }

    /// `program` starts the bench's machine.
    pub fn predict(&self, program: Command, trial: Trial) -> Result<Outcome, String> {
        let mut machine = Machine::start(program, self.setup(trial.bounds), trial.policy)?;
        self.populate(&mut machine);
        machine.run(Time(self.length.0))?;
        machine.end_waits();
        let duration = Span(machine.now().0);
        let each = self
            .cgroups
            .iter()
            .map(|(path, _)| Ok(self.standing(path, &machine.usage(path)?, duration)));
        let cgroups = each.collect::<Result<_, String>>()?;
        Ok(Outcome {
            duration_ns: duration.0,
            fallback_ns: machine.fell_back().map(|at| at.0),
            warnings: self.unmatched(machine.plan()),
            cgroups,
        })
    }
}
