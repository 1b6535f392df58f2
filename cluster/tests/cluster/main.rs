//! Two guests under a real API server. `make test-cluster` runs this, and `make bench` the figures.

mod bench;
mod guest;
mod plane;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use guest::{Booting, Guest, Layout, Pod};
use plane::{CONTROLLER, MANIFESTS, Plane, is_renewal, wait_until};
use serde_json::json;
use trimtab_kube::api::{BudgetLeaseSpec, Each, RESOURCES};

const CPU: f64 = 0.4;
const BUDGET: Each<u64> = Each { cpu: 400, memory: 512 << 20 };
const WINDOW: Duration = Duration::from_secs(3);
const SHORT_LEASES: &str = "--lease-seconds 5";

/// One node of each layout. The second also schedules.
fn boot(plane: &Plane) -> [Guest; 2] {
    let (a, b) = (Booting::new(plane, "a", 2), Booting::new(plane, "b", 3));
    let sched = "[sched]\npolicy = 'slo'";
    [a.join(plane, Layout::Cgroupfs, ""), b.join(plane, Layout::Systemd, sched)]
}

fn enforce(plane: &Plane, observe: bool) {
    plane.budget(json!({ "cpu": "400m", "memory": "0.5Gi", "observe": observe })).unwrap();
}

/// Waits for the kernels' CPU limits to be so, and checks at each look that they are within the budget.
#[track_caller]
fn await_limits(what: &str, pods: [&Pod; 2], holds: impl Fn([f64; 2]) -> bool) -> Duration {
    wait_until(what, || {
        // The two cannot be read at one instant, so one is read on both sides of the other.
        let [first, other, again] = [0, 1, 0].map(|at| pods[at].cpu_limit());
        assert!(first.min(again) + other <= CPU + 1e-6, "{first} {other} {again}");
        holds([again, other])
    })
}

#[track_caller]
fn move_load(from: &Pod, to: &Pod) -> Duration {
    from.set_busy(false);
    to.set_busy(true);
    await_limits("the budget follows the load", [from, to], |[_, to]| to >= 0.75 * CPU)
}

fn await_enforced(pods: [&Pod; 2]) {
    wait_until("the budget is in force", || pods[0].cpu_limit() + pods[1].cpu_limit() <= CPU);
}

/// What the pods use between them, by their kernels' account.
fn cpus_used(pods: [&Pod; 2]) -> f64 {
    let (began, before) = (Instant::now(), pods.map(Pod::cpu_seconds));
    std::thread::sleep(WINDOW);
    let after = pods.map(Pod::cpu_seconds);
    (after[0] + after[1] - before[0] - before[1]) / began.elapsed().as_secs_f64()
}

fn refuses_bad_budgets_and_overreach(plane: &Plane) {
    assert!(plane.budget(json!({})).unwrap_err().contains("needs cpu, memory or both"));
    assert!(plane.budget(json!({ "memory": "2 GiB" })).unwrap_err().contains("spec.memory"));
    for act in ["get pods -A", "patch budgetlease a --type merge -p '{\"spec\":{}}'"] {
        let said = plane.folder.try_sh(&format!("kubectl --kubeconfig a.conf {act}")).unwrap_err();
        assert!(said.contains("forbidden"), "{said}");
    }
    let leases = kube::Api::<trimtab_kube::api::BudgetLease>::all(plane.client("a"));
    let patch = kube::api::Patch::Merge(json!({ "status": { "renewal": 0 } }));
    let answer = plane.runtime.block_on(leases.patch_status("b", &Default::default(), &patch));
    assert!(answer.unwrap_err().to_string().contains("only its own lease"));
}

fn comes_to_rest(plane: &Plane) {
    wait_until("twenty renewals pass with no other write", || {
        let writes: Vec<bool> = plane.audit().filter_map(|it| is_renewal(&it)).collect();
        writes.iter().rev().take_while(|renewal| **renewal).count() >= 20
    });
}

/// Goes through every write of a share that the API server took.
fn shares_never_summed_past_the_budget(plane: &Plane) {
    let (mut specs, mut writes) = (BTreeMap::<String, BudgetLeaseSpec>::new(), 0);
    for request in plane.audit() {
        let object = &request["objectRef"];
        if request["user"]["username"] != CONTROLLER
            || object["resource"] != "budgetleases"
            || is_renewal(&request).is_none()
            || request["responseStatus"]["code"].as_u64() >= Some(300)
        {
            continue;
        }
        let spec = serde_json::from_value(request["requestObject"]["spec"].clone());
        specs.insert(object["name"].to_string(), spec.unwrap_or_default());
        for resource in RESOURCES {
            let shares = specs.values().flat_map(|spec| spec.shares.values());
            let sum: u64 = shares.filter_map(|it| it.grants[resource]).map(|it| it.share).sum();
            assert!(sum <= BUDGET[resource], "{specs:#?}");
        }
        writes += 1;
    }
    assert!(writes > 20, "{writes}");
}

fn outlasts_failures(plane: &mut Plane, a: &Pod, b: &Pod) -> plane::Process {
    let at_floors = |limits: [f64; 2]| limits.iter().all(|limit| *limit <= CPU / 2.0);
    // The standby takes over from a leader that is killed, and with neither the shares stand.
    let [first, second] = ["first", "second"].map(|name| plane.controller(name, SHORT_LEASES));
    let leads = |name: &str| plane.folder.try_sh(&format!("grep leading, {name}.log")).is_ok();
    wait_until("another controller leads", || leads("first") || leads("second"));
    let (leader, standby) = if leads("first") { (first, second) } else { (second, first) };
    drop(leader);
    move_load(a, b);
    drop(standby);
    a.set_busy(true);
    assert!(cpus_used([a, b]) <= CPU * 1.15);
    assert!(b.cpu_limit() > CPU / 2.0, "a node renews with no controller");

    let controller = plane.controller("third", SHORT_LEASES);
    plane.server = None;
    await_limits("without the API server, nodes fall to their floors", [a, b], at_floors);
    assert!(cpus_used([a, b]) <= CPU * 1.15);
    plane.start_server();
    move_load(b, a);

    plane.folder.sh("ip link set tap-a down");
    b.set_busy(true);
    await_limits("a cut-off node's share goes to the other", [a, b], |limits| {
        at_floors(limits) && limits[1] >= 0.45 * CPU
    });
    wait_until("the status names it", || {
        plane.status().warnings == ["the node a: its lease has run out"]
    });
    assert!(cpus_used([a, b]) <= CPU * 1.15);
    plane.folder.sh("ip link set tap-a up");
    move_load(b, a);
    controller
}

fn follows_a_resize(plane: &Plane, pod: &Pod, other: &Pod) {
    for cpus in [0.1, guest::OWN_LIMIT] {
        let limits =
            json!({ "name": "web", "resources": { "limits": { "cpu": cpus.to_string() } } });
        let patch = json!({ "spec": { "containers": [limits] } });
        plane
            .folder
            .sh(&format!("kubectl -n shop patch pod on-a --subresource resize -p '{patch}'"));
        pod.write_own_limit(cpus);
        if cpus < CPU {
            other.set_busy(true);
            await_limits("what a resized pod cannot use goes elsewhere", [pod, other], |limits| {
                limits[0] <= cpus && limits[1] >= 0.6 * CPU
            });
        }
    }
    await_enforced([pod, other]);
    move_load(other, pod);
}

#[test]
fn a_budget_follows_its_load_and_outlasts_failures() {
    let mut plane = Plane::start("Request");
    let controller = plane.controller("controller", SHORT_LEASES);
    let nodes = boot(&plane);
    let a = nodes[0].start_pod(&plane, "shop", "on-a");
    let b = nodes[1].start_pod(&plane, "shop", "on-b");
    let stranger = nodes[0].start_pod(&plane, "default", "stranger");

    enforce(&plane, true);
    a.set_busy(true);
    wait_until("an observed budget reports use", || {
        let status = plane.status();
        (status.pods, status.node_count) == (2, 2) && status.cpu.is_some_and(|it| it.used != "0")
    });
    assert!(a.has_own_limits() && b.has_own_limits());
    refuses_bad_budgets_and_overreach(&plane);

    enforce(&plane, false);
    await_enforced([&a, &b]);
    move_load(&b, &a);
    move_load(&a, &b);
    wait_until("the starved pod uses over half", || cpus_used([&a, &b]) > CPU / 2.0);
    b.set_busy(false);
    // Each is more than half of the budget.
    a.allocate(320);
    b.allocate(320);
    comes_to_rest(&plane);
    assert!(stranger.has_own_limits());

    move_load(&b, &a);
    drop(controller);
    let _controller = outlasts_failures(&mut plane, &a, &b);
    follows_a_resize(&plane, &a, &b);

    let latency_ns = || {
        let status: serde_json::Value =
            serde_json::from_str(&nodes[1].sh("trimtab status --json")).unwrap();
        status["sched"]["classes"][0]["run_ns"].as_f64().unwrap()
    };
    // Kernel threads' time is counted in the first class too.
    let runs_as_latency = || {
        let (before, cpus) = (latency_ns(), cpus_used([&a, &b]));
        (latency_ns() - before) / 1e9 > cpus * WINDOW.as_secs_f64() * 0.8
    };
    move_load(&a, &b);
    wait_until("a pod with no annotation runs as normal", || !runs_as_latency());
    plane.folder.sh("kubectl -n shop annotate pod on-b trimtab.dev/class=latency");
    wait_until("an annotated pod runs in its class", runs_as_latency);

    // A rolling update of Trimtab, and then of the application.
    nodes[0].stop_trimtab();
    assert!(a.has_own_limits());
    nodes[0].start_trimtab();
    await_enforced([&a, &b]);
    let next = nodes[1].start_pod(&plane, "shop", "next");
    b.remove(&plane, "on-b");
    await_enforced([&a, &next]);
    move_load(&a, &next);

    a.remove(&plane, "on-a");
    wait_until("a drained node gives everything back", || {
        plane.folder.sh("kubectl get budgetleases -o name") == "budgetlease.trimtab.dev/b"
    });
    plane.folder.sh("kubectl -n shop delete budget web");
    wait_until("a deleted budget's pods have their own limits", || next.has_own_limits());
    enforce(&plane, false);
    wait_until("a new budget is in force", || next.cpu_limit() <= CPU);
    shares_never_summed_past_the_budget(&plane);

    plane.folder.sh(&format!("kubectl delete -k {MANIFESTS} --wait=false"));
    nodes.iter().for_each(Guest::stop_trimtab);
    for pod in [next, stranger] {
        assert!(pod.has_own_limits());
        pod.assert_unharmed();
    }
}
