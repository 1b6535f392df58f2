//! Release dabb856's programs under today's daemon, and the names that it offered.

use std::collections::BTreeSet;

use serde_json::Value;
use trimtab_tests::daemon::{Daemon, sched};
use trimtab_tests::guest::{Process, rates, read, sh, wait_for, wait_until};
use trimtab_tests::limits::App;
use trimtab_tests::memtier::Zram;
use trimtab_tests::offload::{REGION, await_engines, status};
use trimtab_tests::released;
use trimtab_tests::released::{json, names};
use trimtab_tests::shape::{NullDisk, tenant};
use trimtab_tests::wake::{Pair, await_hooks, send_lat, soft_roce};

use crate::spin;

#[test(TWO)]
fn its_example_policy_swaps_in_as_built_then_and_as_built_now() {
    let daemon = Daemon::shared(&sched("fair", ""));
    let tasks = [spin("--cpus 1 --nice 1 --threads 2"), spin("--cpus 1 --nice 2")];
    for program in ["released-policy", "rebuilt-policy"] {
        daemon.swap(&format!("/usr/local/bin/{program} slice=10ms")).ok();
        let [first, second] = rates(1.0, || tasks.each_ref().map(Process::cpu_time));
        assert!(first > 20.0 * second, "{program}: {first} {second}");
        assert_eq!(daemon.count("/fallbacks"), 0);
    }

    // The field that it lacks is there, and says what the kernel does.
    let trace = sh(
        "rm -f /tmp/new; trimtab record --duration 100ms /tmp/new >/dev/null && trimtab replay --trace --json /tmp/new fifo | head -n 1",
    );
    let capacity = &trace.json::<Value>()["events"][0]["Start"][0]["capacity"];
    assert_eq!(capacity.to_string(), read("/sys/devices/system/cpu/cpu0/cpu_capacity"));
    daemon.finish();
}

#[test(TWO)]
fn its_flags_are_all_there() {
    for line in str::from_utf8(released!("flags.txt")).unwrap().lines() {
        let (command, flags) = line.split_once(": ").unwrap();
        let help = sh(&format!("{command} -h")).ok();
        let words: Vec<&str> = help.split([' ', ',', ']', '\n']).collect();
        flags.split(' ').for_each(|flag| assert!(words.contains(&flag), "{command} {flag}"));
    }
}

/// A map's part of `maps.txt`, from the kernel's own copy of its types.
fn describe_map(name: &str) -> Vec<String> {
    fn walk(types: &[Value], id: &Value, path: &str, lines: &mut Vec<String>) {
        let Some(it) = types.iter().find(|it| it["id"] == *id) else { return };
        for member in it["members"].as_array().into_iter().flatten() {
            let path = format!("{path}.{}", member["name"].as_str().unwrap());
            lines.push(format!("{path} at {}", member["bits_offset"].as_u64().unwrap() / 8));
            walk(types, &member["type_id"], &path, lines);
        }
        for value in it["values"].as_array().into_iter().flatten() {
            lines.push(format!(
                "{path} may be {} = {}",
                value["name"].as_str().unwrap(),
                value["val"]
            ));
        }
        walk(types, &it["type_id"], path, lines);
    }
    let bpftool = |verb: &str, rest: &str| {
        sh(&format!("bpftool -j {verb} pinned /sys/fs/bpf/trimtab/{name} {rest}")).json::<Value>()
    };
    let (map, all, pair) =
        (bpftool("map show", ""), bpftool("btf dump map", "all"), bpftool("btf dump map", "kv"));
    let mut lines =
        vec![format!("{name}: {}, keys of {}", map["type"].as_str().unwrap(), map["bytes_key"])];
    for (part, root) in ["key", "value"].iter().zip(pair["types"].as_array().unwrap()) {
        walk(all["types"].as_array().unwrap(), &root["id"], &format!("{name}.{part}"), &mut lines);
    }
    lines
}

/// Fields that are there only after something has happened, such as a count for each kind of refusal.
fn is_incidental(name: &str) -> bool {
    [
        "limits.refused.",
        "memtier.refused.",
        "shape.refused.",
        "wake.refused.",
        ".irqs[]",
        ".irq:",
        "[]: text",
        "last_fallback:",
    ]
    .iter()
    .any(|part| name.contains(part))
}

#[test(TWO)]
fn its_agent_runs_every_subsystem_and_its_json_fields_and_maps_are_all_there() {
    let _devices = (Zram::new(64), NullDisk::new(8), trimtab_tests::shape::Link::new(1));
    let (_outsider, app) = (tenant("outsider"), App::new(["db", "web"]));
    app.parent.set("cgroup.subtree_control", "+io");
    let [db, web] = &app.members;
    let _work = (db.hotset("20 --pause-ms 50"), web.spin("--nap-us 5000"));
    soft_roce();
    // Its own config, at the usual deadline.
    let config = str::from_utf8(released!("config.toml")).unwrap().replace("deadline = '1s'", "");
    sh(&format!("rm -f {REGION}")).ok();
    let daemon = Daemon::testbed(&config);
    let _agent =
        Process::spawn(&format!("chrt --fifo 5 released-agent --link file:{REGION} 2>/dev/null"));
    await_engines("remote");
    wait_until("the enclave", || daemon.status()["enclaves"][0]["engine"] == "remote");
    daemon.await_count("/enclaves/0/transactions/committed", 50);
    wait_until("a quota from the agent", || db.cpu_limit() < 0.5);
    await_hooks();
    Pair::listen(&send_lat("", 20)).run();

    // What it lacks runs on the host.
    sh("trimtab swap wake puppet").ok();
    assert_eq!(status()["wake"]["engine"], "local");
    assert!(sh("trimtab status").ok().contains("it has no wake policy `puppet`"));
    sh("trimtab reload").ok();

    for (command, old) in [
        ("status", released!("json/status.json")),
        ("why shop/db", released!("json/why.json")),
        ("top --once", released!("json/top.json")),
        ("heatmap shop/db", released!("json/heatmap.json")),
        ("doctor", released!("json/doctor.json")),
        ("policies", released!("json/policies.json")),
        ("check --live /tmp/trimtab.toml", released!("json/check.json")),
        ("record --duration 10ms $(mktemp -u)", released!("json/record.json")),
        ("swap sched fifo", released!("json/swap.json")),
        ("reload", released!("json/reload.json")),
    ] {
        let (mut missing, mut tries) = (names(&json(old)), 0..20);
        missing.retain(|name| !is_incidental(name) && !name.starts_with(".from.params"));
        wait_for(command, || {
            let printed = serde_json::from_str(&sh(&format!("trimtab {command} --json")).out);
            missing = &missing - &names(&printed.unwrap_or_default());
            assert!(tries.next().is_some(), "{command} lacks {missing:?}");
            missing.is_empty().then_some(())
        });
    }
    let old = str::from_utf8(released!("maps.txt")).unwrap();
    let maps = old.lines().filter_map(|line| line.split_once(": "));
    let now: BTreeSet<String> = maps.flat_map(|(name, _)| describe_map(name)).collect();
    old.lines().for_each(|line| assert!(now.contains(line), "{line}"));
    daemon.finish();

    for (command, old) in [
        ("restore --json", released!("json/restore.json")),
        (
            "profile --json --time 400ms /dev/nullb0 && rm -r /var/lib/trimtab/profiles",
            released!("json/profile.json"),
        ),
        ("compare --json --runs 2 --policy fair -- true", released!("json/compare.json")),
    ] {
        let missing = &names(&json(old)) - &names(&sh(&format!("trimtab {command}")).json());
        assert!(missing.is_empty(), "{command} lacks {missing:?}");
    }
}
