//! Which of a plan's names, users and ports nothing on this host answers to.

use std::collections::HashSet;
use std::path::Path;

use trimtab_machinery::procfs::{name_in, network_of, numbered, sockets};
use trimtab_policy::Pattern;
use trimtab_policy::sched::{Name, Plan, Ports, User};

/// The id of a user, as the host's name service has it.
pub fn find_user(user: &User) -> Option<u32> {
    let named = || nix::unistd::User::from_name(&user.to_string()).ok()?;
    user.id().or_else(|| Some(named()?.uid.as_raw()))
}

/// Every cgroup pattern of a plan, with where it is used.
pub fn patterns(enclave: &str, plan: &Plan) -> Vec<(String, Pattern)> {
    let classes = plan.classes.iter().flat_map(|class| {
        let name = &class.name;
        [(format!("class {name}"), &class.cgroups), (format!("may claim {name}"), &class.claimants)]
    });
    let lists = [("tenants".to_owned(), &plan.tenants)].into_iter().chain(classes);
    let each = lists.flat_map(|(place, list)| {
        list.0.iter().map(move |pattern| (format!("{enclave}: {place}"), pattern.clone()))
    });
    each.collect()
}

enum Sought<'a> {
    Thread(&'a Name),
    Process(&'a Name),
    Ports(Ports),
}

/// Crosses off what is found under /proc, and reads no further than it must.
fn search<T>(proc: &Path, sought: &mut Vec<(T, Sought<'_>)>) {
    let mut namespaces = HashSet::new();
    for process in numbered(proc) {
        if sought.iter().any(|(_, it)| matches!(it, Sought::Process(_))) {
            let name = name_in(&process);
            sought.retain(|(_, it)| !matches!(it, Sought::Process(it) if it.matches(&name)));
        }
        if sought.iter().any(|(_, it)| matches!(it, Sought::Thread(_))) {
            for name in numbered(&process.join("task")).map(|thread| name_in(&thread)) {
                sought.retain(|(_, it)| !matches!(it, Sought::Thread(it) if it.matches(&name)));
            }
        }
        if sought.iter().any(|(_, it)| matches!(it, Sought::Ports(_)))
            && namespaces.insert(network_of(&process))
        {
            for port in sockets(&process).filter(|it| it.serves).map(|it| it.port) {
                let has = |ports: &Ports| (ports.first..=ports.last).contains(&port);
                sought.retain(|(_, it)| !matches!(it, Sought::Ports(it) if has(it)));
            }
        }
        if sought.is_empty() {
            return;
        }
    }
}

/// A warning for each, but for its cgroups. `id_of` has the users as the plan in force does.
pub fn unmatched(
    enclave: &str,
    plan: &Plan,
    proc: &Path,
    id_of: impl Fn(&User) -> Option<u32>,
) -> Vec<String> {
    let (mut sought, mut warnings) = (Vec::new(), Vec::new());
    for class in &plan.classes {
        let place = format!("{enclave}: class {}", class.name);
        let threads = class.threads.0.iter().map(Sought::Thread);
        let processes = class.processes.0.iter().map(Sought::Process);
        let ports = class.ports.0.iter().copied().map(Sought::Ports);
        sought.extend(threads.chain(processes).chain(ports).map(|it| (place.clone(), it)));
        let unknown = class.users.0.iter().filter(|user| id_of(user).is_none());
        warnings.extend(unknown.map(|user| {
            format!("{place}: the user `{user}` matches nothing; once it exists, reload")
        }));
    }
    search(proc, &mut sought);
    warnings.extend(sought.into_iter().map(|(place, it)| match it {
        Sought::Thread(name) => format!("{place}: the thread name `{name}` matches nothing yet"),
        Sought::Process(name) => format!("{place}: the process name `{name}` matches nothing yet"),
        Sought::Ports(ports) => format!("{place}: the port {ports} matches nothing yet"),
    }));
    warnings
}

#[cfg(test)]
mod tests {
    use trimtab_policy::Span;
    use trimtab_policy::sched::{Class, Order};

    use std::fs;

    use super::*;

    #[test]
    fn only_what_no_thread_process_user_or_listener_answers_to_is_warned_of() {
        let proc = tempfile::tempdir().unwrap();
        let tcp = "sl local remote st\n0: 00:1F90 00:0000 0A\n1: 00:1F91 00:0050 01\n";
        for (file, text) in [
            ("7/comm", "db\n"),
            ("7/task/8/comm", "worker-1\n"),
            ("7/net/tcp", tcp),
            ("7/ns/x", ""),
        ] {
            let path = proc.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        std::os::unix::fs::symlink("net:[1]", proc.path().join("7/ns/net")).unwrap();
        let class = Class::new("a", Order::Fifo, Span::millis(1))
            .threads(&"worker-*, db".parse().unwrap())
            .processes(&"db, worker-*".parse().unwrap())
            .users(&"root, 12345, no-such-user".parse().unwrap())
            .ports(&"8000-8080, 8081".parse().unwrap());
        assert_eq!(
            unmatched("top", &Plan::new([class]), proc.path(), find_user),
            [
                "top: class a: the user `no-such-user` matches nothing; once it exists, reload",
                "top: class a: the thread name `db` matches nothing yet",
                "top: class a: the process name `worker-*` matches nothing yet",
                "top: class a: the port 8081 matches nothing yet",
            ]
        );
    }
}
