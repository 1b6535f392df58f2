//! The figures of docs/performance.md.

use std::time::{Duration, Instant};

use futures_util::{StreamExt, future, stream};
use kube::Api;
use serde_json::json;
use trimtab_kube::api::{BudgetLeaseSpec, Each, Share};
use trimtab_kube::node::{self, Host, Usage};

use crate::plane::{Plane, is_renewal, pod, wait_until};
use crate::{await_enforced, await_limits, boot, enforce};

const PODS_A_NODE: usize = 10;
/// Two renewals.
const WINDOW: Duration = Duration::from_secs(40);

#[test]
#[ignore = "a benchmark"]
fn starved() {
    let plane = Plane::start("Metadata");
    let _controller = plane.controller("controller", "");
    let nodes = boot(&plane);
    let pods = nodes.each_ref().map(|node| node.start_pod(&plane, "shop", node.name));
    enforce(&plane, false);
    await_enforced(pods.each_ref());
    pods[0].set_busy(true);
    let mut seconds = [0, 1, 0, 1, 0, 1, 0, 1, 0].map(|from| {
        let pair = [&pods[from], &pods[1 - from]];
        await_limits("the share has moved", pair, |[from, _]| from >= 0.3);
        // The busy node's share is spare once it has been idle for the 2 s that use is averaged over.
        pair[0].set_busy(false);
        std::thread::sleep(Duration::from_secs(3));
        crate::move_load(pair[0], pair[1]).as_secs_f64()
    });
    seconds.sort_by(f64::total_cmp);
    println!("\nFrom a pod turning busy to its limit being 75% of the budget. Emulated.\n");
    println!("| Least, s | Median, s | Most, s |\n|--:|--:|--:|");
    println!("| {:.1} | {:.1} | {:.1} |", seconds[0], seconds[4], seconds[8]);
}

/// A machine whose pods use what they are told to, within their share.
struct Simulated<'a>(&'a std::cell::Cell<(u64, u64)>);

impl Host for Simulated<'_> {
    async fn enforce(
        &mut self,
        _: &BudgetLeaseSpec,
        _: tokio::time::Instant,
    ) -> anyhow::Result<Option<String>> {
        Ok(None)
    }

    fn measure(&mut self, _: &str, share: &Share) -> Usage {
        let limits = Each::from_fn(|resource| share.grants[resource].map_or(0, |it| it.share));
        let (wanted, _) = self.0.get();
        self.0.set((wanted, limits.cpu));
        let memory = 1 << 30;
        Usage { cpu: wanted.min(limits.cpu), memory, working_set: memory, pinned: memory, limits }
    }
}

#[test]
#[ignore = "a benchmark"]
fn scale() {
    let count: usize = std::env::var("NODES").map_or(1000, |it| it.parse().unwrap());
    let plane = Plane::start("Metadata");
    let names: Vec<String> = (0..count).map(|at| format!("node-{at}")).collect();
    let api = Api::namespaced(plane.client("admin"), "shop");
    let create = async |at: usize| {
        let pod = pod("shop", &format!("web-{at}"), &names[at % count]);
        api.create(&Default::default(), &pod).await.unwrap();
    };
    plane.runtime.block_on(stream::iter(0..count * PODS_A_NODE).for_each_concurrent(16, create));
    plane.budget(json!({ "cpu": count, "memory": format!("{}Gi", 4 * count) })).unwrap();

    plane.write_config("simulated", "simulated");
    let client = plane.client("simulated");
    let machines = vec![std::cell::Cell::new((300, 0)); count];
    let serve = async |(name, machine): (&String, _)| {
        node::run(client.clone(), name, &mut Simulated(machine), future::pending()).await.unwrap();
    };
    let mut nodes =
        Box::pin(stream::iter(names.iter().zip(&machines)).for_each_concurrent(None, serve));
    let mut run_for = |span| {
        let _ = plane.runtime.block_on(async { tokio::time::timeout(span, &mut nodes).await });
    };
    let mut run_until = |what: &str, holds: &dyn Fn() -> bool| {
        let began = Instant::now();
        wait_until(what, || {
            (0..200).any(|_| {
                run_for(Duration::from_millis(50));
                holds()
            })
        });
        began.elapsed().as_secs_f64()
    };
    // An API server on two cores cannot take a thousand nodes' renewals at the default pace.
    let controller = plane.controller("controller", "--lease-seconds 60");
    let shared = run_until("every node has a share", &|| machines.iter().all(|it| it.get().1 > 0));
    let mut hold = |span| {
        let began = Instant::now();
        run_until("a window passes", &|| began.elapsed() >= span);
    };
    hold(WINDOW / 2);
    let (before, began) = (controller.cpu_seconds(), plane.folder.sh("wc -l <audit"));
    hold(WINDOW);
    let (cpu, ended) = (controller.cpu_seconds() - before, plane.folder.sh("wc -l <audit"));

    machines[0].set((5000, 0));
    let fed = run_until("a starved node is fed", &|| machines[0].get().1 >= 5000);
    let window = plane.audit().take(ended.parse().unwrap()).skip(began.parse().unwrap());
    let kinds: Vec<Option<bool>> = window.map(|request| is_renewal(&request)).collect();
    println!(
        "| {count} | {} | {shared:.1} | {:.1} | {} | {fed:.1} | {:.1} | {:.0} |",
        count * PODS_A_NODE,
        kinds.len() as f64 / WINDOW.as_secs_f64(),
        kinds.iter().filter(|kind| **kind == Some(false)).count(),
        100.0 * cpu / WINDOW.as_secs_f64(),
        controller.mib("VmHWM"),
    );
}
