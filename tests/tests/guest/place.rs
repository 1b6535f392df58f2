//! The place subsystem, on two nodes with a CPU each and a third with none.

use rustix::process::Signal;
use trimtab_replicas::{Replicated, Sequential};
use trimtab_tests::cgroup::Cgroup;
use trimtab_tests::daemon::Daemon;
use trimtab_tests::guest::{Process, sh, wait_until, write};
use trimtab_tests::limits::App;
use trimtab_tests::memtier;
use trimtab_tests::offload::{REGION, agent, await_engines, status};
use trimtab_tests::place::{config, migrated_mib};

/// Its memory is all on node 0, and the kernel does not move it.
fn store(cgroup: &Cgroup, args: &str) -> Process {
    write("/proc/sys/kernel/numa_balancing", "0");
    let store = Process::ready(
        &cgroup.enter(&format!("taskset -c 0 trimtab-load hotset {args} --pause-ms 100")),
    );
    crate::pin(store.pid(), &[0, 1]).unwrap();
    store
}

fn is_free(cgroup: &Cgroup) -> bool {
    [cgroup.get("cpuset.cpus.effective"), cgroup.get("cpuset.mems.effective")] == ["0-1", "0-2"]
}

#[test(APART)]
fn workloads_that_are_apart_get_a_node_each_and_their_memory_follows_at_the_rate() {
    let app = App::new(["a", "b", "theirs"]);
    let [a, b, theirs] = &app.members;
    theirs.set("cpuset.cpus", "1");
    let stores = [store(a, "20"), store(b, "20"), theirs.hotset("5 --pause-ms 100")];
    let config = config("shop/*", "apart = true\n[place]\nrate = '8MiB'\n[metrics]");
    let (mut daemon, before) = (Daemon::with_config(&config), migrated_mib());
    wait_until("the first pages", || migrated_mib() > before + 1.0);
    let [rate] = trimtab_tests::guest::rates(1.0, || [migrated_mib()]);
    assert!((4.0..11.0).contains(&rate), "{rate}");
    assert_eq!(a.await_gathered() + b.await_gathered(), 1);
    assert!(migrated_mib() - before < 25.0 && theirs.get("cpuset.cpus") == "1");
    assert!(
        sh("trimtab status").ok().contains("/shop/theirs has a cpuset that someone else has set")
    );
    assert!(sh("trimtab why shop/a").ok().contains("got the nodes"));
    assert!(sh("trimtab top --once --interval 100ms").ok().contains("place: greedy"));
    assert!(crate::metrics().contains("trimtab_place_local_bytes{cgroup=\"/shop/a\"}"));
    sh("trimtab record --subsystem place --duration 1500ms /tmp/place.rec && trimtab replay /tmp/place.rec").ok();

    // An operator's value stays, and the other comes back after a crash. The next daemon takes that up again.
    let other = (1 - b.await_gathered()).to_string();
    b.set("cpuset.cpus", &other);
    daemon.process.signal(Signal::KILL);
    daemon.process.wait();
    wait_until("the guardian", || is_free(a));
    let daemon = Daemon::with_config(&config);
    a.await_gathered();
    daemon.stop();
    assert!(is_free(a) && b.get("cpuset.cpus") == other);
    stores.into_iter().for_each(Process::verify);
}

#[test(PLACING)]
fn a_workload_grows_and_shrinks_back_under_a_solver_on_an_agent_and_is_freed_when_that_fails() {
    let db = Cgroup::new("db");
    let _store = store(&db, "5");
    sh(&format!("rm -f {REGION}")).ok();
    let rest = format!(
        "[place]\npolicy = 'solver'\nparams = {{ settle = '5s' }}\n[link]\nregion = 'file:{REGION}'"
    );
    let (daemon, _agent) = (Daemon::testbed(&config("db", &rest)), agent());
    await_engines("remote");
    db.await_gathered();
    let load = db.spin("--threads 2");
    wait_until("a second node", || db.get("cpuset.cpus") == "0-1");
    drop(load);
    db.await_gathered();
    assert_eq!(status()["place"]["changes"], 3);

    sh("trimtab swap place puppet").ok();
    wait_until("the host to cover", || status()["place"]["fallbacks"] != 0 && is_free(&db));
    assert!(["unknown", "bounds"].iter().all(|it| status()["place"]["refused"][it].is_u64()));
    daemon.stop();
}

#[test(PLACING)]
fn memory_is_bound_to_a_node_only_while_that_has_room_for_all_that_it_may_take() {
    let app = App::new(["capped", "greedy"]);
    let ([capped, greedy], outsider) = (&app.members, Cgroup::new("outsider"));
    capped.set("memory.max", "48M");
    let (stores, daemon) =
        ([store(capped, "5"), store(greedy, "5")], Daemon::with_config(&config("shop/*", "")));
    let node = capped.await_gathered();
    wait_until("it to be bound", || {
        capped.get("cpuset.mems") == format!("{node}{}2", [",", "-"][node])
    });
    assert_eq!(greedy.get("cpuset.mems"), "");

    outsider.set("cpuset.cpus", &node.to_string());
    let mut filler = outsider.allocator(["480", "300"][node]);
    assert!(filler.allocate().is_some());
    wait_until("it to be let go", || capped.get("cpuset.mems.effective") == "0-2");
    assert!(capped.allocator("30").allocate().is_some());
    drop(filler);
    assert!(greedy.allocator("400").allocate().is_some() && app.parent.oom_kills() == 0.0);
    daemon.stop();
    stores.into_iter().for_each(Process::verify);
}

#[test(PLACING)]
fn pinned_children_partitions_and_huge_pages_are_respected_and_an_observer_changes_nothing() {
    let app = App::new(["pod"]);
    let (pod, inner) = (&app.members[0], Cgroup::new("shop/pod/inner"));
    pod.set("memory.max", "48M");
    let (_store, config) = (store(&inner, "5"), config("shop/*", ""));
    let says = |words: &str| wait_until(words, || sh("trimtab status").out.contains(words));
    let observer = Daemon::launch("trimtab run --observe", &config);
    wait_until("a choice", || status()["place"]["changes"] != 0);
    assert_eq!(pod.get("cpuset.cpus"), "");
    observer.stop();

    inner.set("cpuset.cpus", "1");
    write("/proc/sys/vm/nr_hugepages", "2");
    let daemon = Daemon::with_config(&config);
    says("/shop/pod has a cpuset that someone else has set");
    assert_eq!(inner.get("cpuset.cpus.effective"), "1");
    inner.set("cpuset.cpus", "0-1");
    pod.await_gathered();
    let [narrowed] = trimtab_tests::guest::rates(3.0, || [pod.get("cpuset.mems").len() as f64]);
    assert!(narrowed == 0.0 && pod.get("cpuset.mems").is_empty());
    write("/proc/sys/vm/nr_hugepages", "0");
    wait_until("it to be bound", || !pod.get("cpuset.mems").is_empty());

    let isolated = Cgroup::new("isolated").with("cpuset.cpus", "1");
    isolated.set("cpuset.cpus.partition", "isolated");
    daemon.reload(&config.replace("shop/*", "shop")).ok();
    says("/shop is beside a cpuset partition");
    daemon.stop();
    assert_eq!(isolated.get("cpuset.cpus.partition"), "isolated");
    isolated.set("cpuset.cpus.partition", "member");
}

#[test(NODES)]
fn it_keeps_off_an_enclaves_cpus_and_leaves_what_is_in_a_slow_tier_there() {
    let (db, web) = (Cgroup::new("db"), Cgroup::new("web"));
    let (mut store, _server) = (store(&db, "20"), web.spin("--nap-us 10000"));
    let enclave = "[[sched.enclave]]\nname = 'web'\ncpus = '0'\ncgroups = 'web'\npolicy = 'fair'\n";
    let sections = [config("db", ""), config("web", ""), memtier::config("node:2", enclave)];
    let daemon = Daemon::with_config(&sections.concat());
    wait_until("the open node", || db.get("cpuset.cpus") == "1");
    wait_until("hot pages there, and cold ones in the tier", || {
        db.spread()[0] < 0.05 && db.spread()[2] > 0.6
    });
    assert_eq!(store.placement().corrupt, 0);
    assert!(
        web.get("cpuset.cpus").is_empty()
            && sh("trimtab status").ok().contains("/web is in an enclave")
    );
    daemon.finish();
}

/// So many that the allocator maps each copy afresh.
const ENTRIES: usize = 5 << 20;

#[derive(Clone)]
struct Table(Vec<u64>);

impl Sequential for Table {
    type Write = usize;
    type Output = u64;

    fn apply(&mut self, index: &usize) -> u64 {
        self.0[*index] += 1;
        self.0[*index]
    }
}

/// The node that has all pages of the replica that a CPU reads.
fn home_of(table: &Replicated<Table>, cpu: usize) -> Option<usize> {
    let look = || {
        crate::pin(0, &[cpu]).unwrap();
        table.read(|it| it.0.as_ptr() as usize)
    };
    let start = std::thread::scope(|scope| scope.spawn(look).join().unwrap());
    let pages: Vec<usize> = (start..start + 8 * ENTRIES).step_by(4096).collect();
    let mut nodes = vec![-1i32; pages.len()];
    // SAFETY: each array has an element for every page, and with no nodes named nothing is moved.
    unsafe {
        libc::syscall(
            libc::SYS_move_pages,
            0,
            pages.len(),
            pages.as_ptr(),
            0,
            nodes.as_mut_ptr(),
            0,
        )
    };
    nodes.iter().all(|it| *it == nodes[0]).then_some(nodes[0] as usize)
}

#[test(PLACING)]
fn replicas_follow_a_cpuset_and_each_has_its_pages_on_its_node() {
    let cgroup = Cgroup::new("db").with("cpuset.cpus", "0");
    write("/proc/sys/kernel/numa_balancing", "0");
    cgroup.set("cgroup.procs", "0");
    let outcome = std::panic::catch_unwind(|| {
        let (table, mut writes) = (Replicated::new(Table(vec![1; ENTRIES])).unwrap(), 1);
        for (cpus, nodes) in [("0-1", &[0, 1][..]), ("1", &[1]), ("0-1", &[0, 1])] {
            cgroup.set("cpuset.cpus", cpus);
            wait_until("the replicas", || {
                writes += 1;
                assert_eq!(table.write(7), writes);
                table.nodes() == nodes
            });
            nodes.iter().for_each(|node| assert_eq!(home_of(&table, *node), Some(*node), "{cpus}"));
        }
    });
    write("/sys/fs/cgroup/cgroup.procs", "0");
    outcome.unwrap();
}

#[test(CROWDED)]
fn workloads_past_the_limit_fail_the_status_and_the_others_are_still_placed() {
    let app = App::new(["a"]);
    let _store = store(&app.members[0], "5");
    let crowd = Cgroup::new("crowd");
    let folders: Vec<_> = (0..4098).map(|index| format!("{}/{index}", crowd.folder)).collect();
    folders.iter().for_each(|folder| std::fs::create_dir(folder).unwrap());
    let daemon = Daemon::with_config(&(config("crowd/*", "") + &config("shop/*", "")));
    sh("trimtab status").refused("3 cgroups are left out, since there can be at most 4096");
    app.members[0].await_gathered();
    folders.iter().for_each(|folder| std::fs::remove_dir(folder).unwrap());
    wait_until("the status to pass", || sh("trimtab status").code == Some(0));
    daemon.stop();
}
