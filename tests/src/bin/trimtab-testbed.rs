//! `trimtab`, with more policies: ones that show what the mechanism does, and ones that misbehave.

use trimtab_policy::sched::{Class, Event, Order, Plan, Sched, Task, TaskId, Txn};
use trimtab_policy::{CpuId, Decisions, Entry, Patterns, Policy, Span, Time, params};
use trimtab_tests::puppets;

const SLICE: Span = Span::millis(50);

params! {
    struct Params {
        /// What to do: one of the names in `Puppet::event`.
        act: String = String::new(),
        /// The cgroups to do it to.
        cgroups: Patterns = Patterns::default(),
        /// How many tasks to gather, or the id of a victim.
        number: u32 = 0,
    }
}

#[derive(Default)]
struct Puppet {
    params: Params,
    cpu: CpuId,
    held: Vec<Task>,
    guess: u32,
    next_round: Time,
}

impl Puppet {
    fn plan(&self) -> Plan {
        let subjects = |name, order| Class::new(name, order, SLICE).cgroups(&self.params.cgroups);
        if self.params.act == "curious" {
            let mut plan = Plan::built_in();
            (plan.threads, plan.watch, plan.percentiles) = (true, true, true);
            plan.feedback = Some(Span::millis(20));
            return plan;
        }
        let first = match self.params.act.as_str() {
            "fifo" => subjects("subjects", Order::Fifo),
            "deadline" => subjects("subjects", Order::Deadline(Span::millis(1))),
            "foreign" => subjects("subjects", Order::Fifo).on("1023".parse().unwrap_or_default()),
            _ => subjects("subjects", Order::Transactions),
        };
        let mut plan =
            Plan::new([first, Class::new("others", Order::VirtualTime, Span::millis(3))]);
        plan.default_class = usize::from(!self.params.cgroups.0.is_empty());
        plan
    }

    /// Tries every kind of bad transaction, and guesses at the victim's sequence number.
    fn misbehave(&mut self, out: &mut Decisions<Sched>) {
        let mut victim = Task::default();
        victim.ticket.task = TaskId(self.params.number);
        out.run(Txn::next(&victim, CpuId(1023)));
        out.run(Txn::next(&victim, self.cpu).slice(Span::secs(9)));
        out.run_group([Txn::next(&victim, self.cpu), Txn::next(&victim, CpuId(1023))]);
        for _ in 0..40 {
            self.guess = (self.guess + 1) % 500;
            victim.ticket.seq = self.guess;
            out.run(Txn::now(&victim, self.cpu));
        }
        out.plan(Plan::new([]));
    }
}

impl Policy for Puppet {
    type Subsystem = Sched;
    type Params = Params;
    const NAME: &str = "puppet";
    const PURPOSE: &str = "Does as a test says.";

    fn new(params: Params, _seed: u64) -> Self {
        Self { params, ..Self::default() }
    }

    fn event(&mut self, _now: Time, event: &Event, out: &mut Decisions<Sched>) {
        match (self.params.act.as_str(), event) {
            ("panic-at-start", _) => panic!("too soon"),
            ("no-plan", _) => {}
            (_, Event::Start(cpus)) => {
                self.cpu = cpus[0].id;
                out.plan(self.plan());
            }
            ("panic", Event::Runnable(_)) => panic!("on purpose"),
            ("hang", Event::Runnable(_)) => loop {
                // A `pause` instruction would have a counted guest crawl.
                trimtab_tests::load::nops();
            },
            ("misplace", Event::Runnable(task)) => {
                out.run(Txn::next(task, self.cpu));
                out.run(Txn::next(task, task.cpu));
            }
            // Gathers a number of wake-ups, and runs them in their order or against it.
            (act @ ("forwards" | "backwards"), Event::Runnable(task)) => {
                self.held.push(task.clone());
                if !task.woke {
                    self.held.pop().iter().for_each(|task| out.run(Txn::next(task, self.cpu)));
                } else if self.held.len() == self.params.number as usize {
                    if act == "backwards" {
                        self.held.reverse();
                    }
                    out.run_group(self.held.drain(..).map(|task| Txn::next(&task, self.cpu)));
                }
            }
            // Anything else, "mute" among them, owes decisions and never makes one.
            _ => {}
        }
    }

    fn decide(&mut self, now: Time, out: &mut Decisions<Sched>) {
        if self.params.act == "rogue" {
            if self.next_round <= now {
                self.next_round = now + Span::millis(20);
                self.misbehave(out);
            }
            out.wake_at(self.next_round);
        }
    }
}

fn main() -> std::process::ExitCode {
    let mut catalogue = trimtab::Catalogue::BUILT_IN;
    catalogue.sched = [catalogue.sched, &[Entry::of::<Puppet>()]].concat().leak();
    catalogue.limits = [catalogue.limits, &[Entry::of::<puppets::Limits>()]].concat().leak();
    catalogue.memtier = [catalogue.memtier, &[Entry::of::<puppets::Memtier>()]].concat().leak();
    catalogue.steer = [catalogue.steer, &[Entry::of::<puppets::Steer>()]].concat().leak();
    catalogue.wake = [catalogue.wake, &[Entry::of::<puppets::Wake>()]].concat().leak();
    catalogue.shape = [catalogue.shape, &[Entry::of::<puppets::Shape>()]].concat().leak();
    catalogue.warm = [catalogue.warm, &[Entry::of::<puppets::Warm>()]].concat().leak();
    catalogue.place = [catalogue.place, &[Entry::of::<puppets::Place>()]].concat().leak();
    trimtab_tests::saboteur::install();
    trimtab_tests::heap::install();
    trimtab::main(catalogue)
}
