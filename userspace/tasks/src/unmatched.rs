//! Which of a plan's conditions nothing in a recording answers to.

use std::collections::BTreeSet;

use trimtab_machinery::bpf::c_text;
use trimtab_policy::sched::{Class, Plan};

use crate::workload::{Act, Workload};

impl Workload {
    pub(crate) fn unmatched(&self, plan: &Plan) -> Vec<String> {
        let threads: BTreeSet<String> = self.names.iter().map(|name| c_text(name)).collect();
        let processes: BTreeSet<String> =
            self.tasks.iter().map(|it| c_text(&it.thread.process_name)).collect();
        let users: BTreeSet<u32> = self.tasks.iter().map(|it| it.thread.user).collect();
        let port = |act: &Act| if let Act::Request(port) = act { Some(*port) } else { None };
        let ports: BTreeSet<u16> =
            self.tasks.iter().flat_map(|it| &it.acts).filter_map(port).collect();
        let of = |class: &Class| {
            let cgroups = class
                .cgroups
                .0
                .iter()
                .filter(|it| self.cgroups.iter().all(|(path, _)| it.covers(path).is_none()));
            let threads =
                class.threads.0.iter().filter(|it| !threads.iter().any(|name| it.matches(name)));
            let processes = class
                .processes
                .0
                .iter()
                .filter(|it| !processes.iter().any(|name| it.matches(name)));
            let users = class.users.0.iter().filter(|it| {
                it.id()
                    .or_else(|| self.users.get(&it.to_string()).copied())
                    .is_none_or(|id| !users.contains(&id))
            });
            let ports =
                class.ports.0.iter().filter(|it| ports.range(it.first..=it.last).next().is_none());
            let each = (cgroups.map(|it| format!("cgroup `{it}`")))
                .chain(threads.map(|it| format!("thread name `{it}`")))
                .chain(processes.map(|it| format!("process name `{it}`")))
                .chain(users.map(|it| format!("user `{it}`")))
                .chain(ports.map(|it| format!("port {it}")));
            each.map(|what| {
                format!("class {}: the {what} matches nothing in the recording", class.name)
            })
            .collect::<Vec<_>>()
        };
        plan.classes.iter().flat_map(of).collect()
    }
}
